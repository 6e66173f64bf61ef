// A tile of 16 FP8 rows in shared memory, and one warp's slice of 128 channels of it.
//
//   [ a swizzled panel of codes for each warp | a panel of the bfloat16 channels | each warp's
//   scales ]
#pragma once

#include <array>
#include <cstddef>

#include "device/pairs.cuh"
#include "ops/attention/key_tile.cuh"
#include "ops/attention/row_formats.h"

namespace onepass {

template <onepass_row_format kFormat>
struct Fp8Tile {
  static constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  static constexpr int kTeamWarps = kFewRowsWarps;
  static constexpr int kGroupChannels = kLayout.group_channels;
  static constexpr int kGroups = kMaxSlice / kGroupChannels;  // Of a slice.
  static constexpr int kGroupSteps = kGroupChannels / 16;

  // The bfloat16 channels either lie beyond the values, and each warp takes 16, or end the last
  // slice.
  static constexpr bool kSharesPlain = kLayout.channels() > kMaxValueSize;
  static constexpr bool kEndsPlain = kLayout.coded_channels < kMaxValueSize;

  SharedAddress keys;
  SharedAddress values;  // The same.

  __device__ static int slice() { return warp_index(); }

  __device__ static bool is_plain(int group) {
    return kEndsPlain && group == kGroups - 1 && uniform_warp_index() == kTeamWarps - 1;
  }

  // Starts copying the warp's slice of 16 rows. `scales` is read only where they lie apart.
  __device__ void gather(const std::byte* const* bodies, const std::byte* const* scales) const {
    constexpr int kCodes = kLayout.coded_channels;
    constexpr int kPlainOffset = kLayout.plain_offset;
    const int byte = lane_index() % 8 * 16;
    const int own = lane_index() % kTileKeys;
    std::array<const std::byte*, kTileKeys / 4> rows;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) rows[i] = bodies[4 * i + lane_index() / 8];
    const std::byte* own_body = bodies[own];
    const std::byte* own_scales = kEndsPlain ? scales[own] : own_body + kCodes;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      const uint32_t place = swizzled(4 * i + lane_index() / 8, byte / 2);
      if (!kEndsPlain || slice() * kMaxSlice + byte < kCodes)
        copy_async(codes() + place, rows[i] + slice() * kMaxSlice + byte);
      if (is_plain(kGroups - 1)) copy_async(plain() + place, rows[i] + kPlainOffset + byte);
    }
    if constexpr (kSharesPlain) {
      const int channel = slice() * 16 + lane_index() / kTileKeys * kVectorSize;
      copy_async(plain() + swizzled(own, channel), own_body + kPlainOffset + 2 * channel);
    }
    // A word holds one float scale, or the exponents of two slices.
    if (lane_index() < kTileKeys)
      copy_word_async(scale_word(own), own_scales + slice() / kGroups * 4);
  }

  [[nodiscard]] __device__ float scale(int key, int group) const {
    const uint32_t word = load_shared_word(scale_word(key));
    if constexpr (kGroups == 1) return float_of(word);
    return is_plain(group) ? 1.0F
                           : float_of(__byte_perm(word, 0, 0x4440 + slice() % 2 * 2 + group) << 23);
  }

  // For the steps 2 * `pair` and the next. With keys on the rows, a lane has the channels 4 (l % 4)
  // to 4 (l % 4) + 3 of a step.
  [[nodiscard]] __device__ std::array<FragmentA, 2> key_fragments(int pair) const {
    const FragmentA words = load_fragment_a(code_rows(pair));
    const auto step = [](uint32_t top, uint32_t bottom) -> FragmentA {
      const uint2 upper = widen_codes(top);
      const uint2 lower = widen_codes(bottom);
      return {upper.x, lower.x, upper.y, lower.y};
    };
    return {step(words[0], words[1]), step(words[2], words[3])};
  }

  // With channels on the rows, the top half has a step's even channels and the bottom its odd ones.
  [[nodiscard]] __device__ std::array<FragmentA, 2> value_fragments(int pair) const {
    const FragmentA words = load_fragment_a_transposed(code_rows(pair));
    const auto step = [](uint32_t left, uint32_t right) -> FragmentA {
      const uint2 first = widen_codes(__byte_perm(left, 0, 0x3120));
      const uint2 second = widen_codes(__byte_perm(right, 0, 0x3120));
      return {first.x, first.y, second.x, second.y};
    };
    return {step(words[0], words[1]), step(words[2], words[3])};
  }

  [[nodiscard]] __device__ FragmentA plain_keys(int step) const {
    return load_fragment_a(plain() + blocks_down<kTileKeys>(0, step * 16));
  }

  [[nodiscard]] __device__ FragmentA plain_values(int step) const {
    return load_fragment_a_transposed(plain() + blocks_across<kTileKeys>(0, step * 16));
  }

 private:
  [[nodiscard]] __device__ SharedAddress codes() const { return keys + slice() * kPanelBytes; }
  [[nodiscard]] __device__ SharedAddress plain() const { return keys + kTeamWarps * kPanelBytes; }

  [[nodiscard]] __device__ SharedAddress code_rows(int pair) const {
    return (codes() + blocks_down<kTileKeys>(0, 0)) ^ pair * 32;
  }

  [[nodiscard]] __device__ SharedAddress scale_word(int key) const {
    return plain() + kPanelBytes + (slice() * kTileKeys + key) * 4;
  }
};

}  // namespace onepass
