// Matrix operands from 16 rows of 8-bit codes. `rows` is what blocks_down gives for 32 of their
// bytes, which make two steps, and widen(word) turns four codes into two 16-bit pairs.
#pragma once

#include <array>

#include "device/mma.cuh"

namespace onepass {

// With keys on the rows, a lane has the channels 4 (l % 4) to 4 (l % 4) + 3 of a step.
template <typename Widen>
__device__ std::array<FragmentA, 2> coded_key_fragments(SharedAddress rows, Widen widen) {
  const FragmentA words = load_fragment_a(rows);
  const auto step = [&](uint32_t top, uint32_t bottom) -> FragmentA {
    const uint2 upper = widen(top);
    const uint2 lower = widen(bottom);
    return {upper.x, lower.x, upper.y, lower.y};
  };
  return {step(words[0], words[1]), step(words[2], words[3])};
}

// With channels on the rows, the top half has a step's even channels and the bottom its odd ones.
template <typename Widen>
__device__ std::array<FragmentA, 2> coded_value_fragments(SharedAddress rows, Widen widen) {
  const FragmentA words = load_fragment_a_transposed(rows);
  const auto step = [&](uint32_t left, uint32_t right) -> FragmentA {
    const uint2 first = widen(__byte_perm(left, 0, 0x3120));
    const uint2 second = widen(__byte_perm(right, 0, 0x3120));
    return {first.x, first.y, second.x, second.y};
  };
  return {step(words[0], words[1]), step(words[2], words[3])};
}

}  // namespace onepass
