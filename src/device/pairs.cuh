// Arithmetic on two 16-bit values in one word. NaN passes through all of it.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "device/arch.cuh"
#include "device/vector.cuh"

namespace onepass {

inline constexpr uint32_t kSignBits = 0x80008000;

template <typename T>
__device__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <typename T>
__device__ uint32_t multiply_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else if constexpr (kHasSm90) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    result = fma_pair<T>(a, b, kSignBits);  // Adding -0 keeps the sign of a zero product.
  }
  return result;
}

template <typename T>
__device__ uint32_t min_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("min.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("min.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

template <typename T>
__device__ uint32_t max_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// Limits x to [-limit, limit].
template <typename T>
__device__ uint32_t clamp_magnitude_pair(uint32_t x, uint32_t limit) {
  uint32_t result;
  if constexpr (!kHasXorSign) {
    result = min_pair<T>(x & ~kSignBits, limit) | (x & kSignBits);
  } else if constexpr (std::is_same_v<T, Float16>) {
    asm("min.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(limit));
  } else {
    asm("min.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(x), "r"(limit));
  }
  return result;
}

// The first or last two of four e4m3 codes, with their fields under a float16's top exponent bit.
// That is their value over 256, except that NaN has become a number.
template <int kPair>
__device__ uint32_t place_e4m3_pair(uint32_t codes) {
  uint32_t extended;  // Each half is a code with its sign extended.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(kPair == 0 ? 0x9180 : 0xB3A2));
  return extended << 7 & 0xBF80BF80;
}

// Four e4m3 codes as two pairs of float16.
__device__ inline uint2 dequantize_e4m3(uint32_t codes) {
  if constexpr (kHasFp8) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
  } else {
    const auto finish = [](uint32_t placed) {
      // Only NaN's fields carry into the top exponent bit, which makes them a float16 NaN.
      const uint32_t nan_bits = (placed + 0x00800080) & 0x40004000;
      return multiply_pair<Float16>(placed | nan_bits, 0x5C005C00);
    };
    return {finish(place_e4m3_pair<0>(codes)), finish(place_e4m3_pair<1>(codes))};
  }
}

// The same for four int8 codes, by way of 1152 + code, whose low byte is 128 + code.
__device__ inline uint2 dequantize_int8(uint32_t codes) {
  const auto pair = [biased = codes ^ 0x80808080](uint32_t selector) {
    uint32_t word;
    asm("sub.rn.f16x2 %0, %1, %2;"
        : "=r"(word)
        : "r"(__byte_perm(biased, 0x64, selector)), "r"(0x64806480));
    return word;
  };
  return {pair(0x4140), pair(0x4342)};
}

// Calls body(widen), where widen(word) gives four codes of an 8-bit `dtype` exactly, as pairs of T.
template <typename T, typename Body>
__device__ void with_dequantizer(onepass_dtype dtype, Body body) {
  const auto convert = [](uint2 halves) -> uint2 {
    if constexpr (std::is_same_v<T, Float16>) return halves;
    const Floats values = unpack(Vector<Float16>{{halves.x, halves.y, 0, 0}});
    const auto tops = [&](int i) {
      return __byte_perm(bits_of(values[i]), bits_of(values[i + 1]), 0x7632);
    };
    return {tops(0), tops(2)};
  };
  if (dtype == ONEPASS_INT8) {
    body([=](uint32_t codes) { return convert(dequantize_int8(codes)); });
  } else {
    body([=](uint32_t codes) { return convert(dequantize_e4m3(codes)); });
  }
}

}  // namespace onepass
