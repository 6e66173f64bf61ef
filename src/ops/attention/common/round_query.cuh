// Rounds float32 queries to the type of the keys.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/vector.cuh"

namespace onepass {

// A value beyond the type's range becomes NaN, as x * 0 + x. An infinity could make every score
// -inf, or vanish in a softcap, and either would give a plausible result.
template <typename T>
__device__ Vector<T> round_query(const Vector<float>& query) {
  Vector<T> rounded = pack<T>(unpack(query));
#pragma unroll
  // NOLINTNEXTLINE(misc-const-correctness): the instruction writes it.
  for (uint32_t& pair : rounded.words) {
    if constexpr (std::is_same_v<T, Float16>) {
      asm("fma.rn.f16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
    }
  }
  return rounded;
}

}  // namespace onepass
