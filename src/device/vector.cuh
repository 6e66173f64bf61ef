// The units in which a thread loads, computes and stores: mostly eight consecutive values, and
// sometimes four.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "core/views.h"
#include "math/rounding.h"

namespace onepass {

inline constexpr int kVectorSize = 8;

using Floats = std::array<float, kVectorSize>;

// As stored. Keeping values in this form until they are needed halves their registers, and lets a
// load stay in flight.
template <typename T>
struct alignas(16) Vector {
  std::array<uint32_t, kVectorSize * sizeof(T) / 4> words;
};

// For a 16-bit type.
template <typename T>
__device__ Vector<T> to_vector(uint4 words) {
  return {{words.x, words.y, words.z, words.w}};
}

// Rounds two floats into one word, `low` in the low half.
template <typename T>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <typename T>
__device__ Vector<T> pack(const Floats& values) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < kVectorSize / 2; ++i) {
    vector.words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  return vector;
}

template <typename T>
__device__ Floats unpack(const Vector<T>& vector) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = float_of(vector.words[i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const uint32_t word = vector.words[i / 2];
      values[i] = float_of(i % 2 == 0 ? word << 16 : word & 0xFFFF0000);
    } else {
      values[i] = to_float(Float16{static_cast<uint16_t>(vector.words[i / 2] >> i % 2 * 16)});
    }
  }
  return values;
}

template <typename T>
__device__ Floats round_vector(const Floats& values) {
  return unpack(pack<T>(values));
}

__device__ inline float sum_of_squares(const Floats& values, float sum = 0) {
#pragma unroll
  for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

// Stores to global memory. An assignment may be split into one store for each word.
template <typename Words>
__device__ void store_words(void* destination, Words words) {
  __stwb(static_cast<Words*>(destination), words);
}

__device__ inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// To save registers, the compiler may delay a load until after the use of an earlier one, which
// puts two trips to memory in a row. It moves no load past this.
__device__ inline void issue_loads_now() { __syncwarp(); }

// Elements that lie `stride` apart, moved one at a time.
template <typename T>
__device__ Vector<T> gather_vector(const T* source, int64_t stride) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < static_cast<int>(vector.words.size()); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      vector.words[i] = bits_of(source[i * stride]);
    } else {
      const T* pair = source + 2 * stride * i;
      vector.words[i] = pair[0].bits | uint32_t{pair[stride].bits} << 16;
    }
  }
  return vector;
}

template <typename T>
__device__ void scatter_vector(T* destination, int64_t stride, const Vector<T>& vector) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    destination[i * stride].bits = static_cast<uint16_t>(vector.words[i / 2] >> i % 2 * 16);
  }
}

// With kAligned, the address is a multiple of 16.
template <bool kAligned = true, typename T>
__device__ Vector<T> load_vector(const T* source) {
  if constexpr (!kAligned) {
    return gather_vector(source, 1);
  } else if constexpr (std::is_same_v<T, float>) {
    const uint4 low = reinterpret_cast<const uint4*>(source)[0];
    const uint4 high = reinterpret_cast<const uint4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  } else {
    const uint4 all = *reinterpret_cast<const uint4*>(source);
    return {{all.x, all.y, all.z, all.w}};
  }
}

// For an aligned 16-bit vector that the kernel reads once and never writes. It bypasses L1.
//
// No kernel uses ld.global.nc. That promises data that is constant for the kernel's whole life,
// which under dependent launch begins while the previous kernel still writes.
template <typename T>
__device__ Vector<T> stream_vector(const T* source) {
  Vector<T> vector;
  auto& words = vector.words;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source));
  return vector;
}

__device__ inline uint2 stream_words(const uint2* source) {
  uint2 words;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(source));
  return words;
}

__device__ inline uint4 stream_words(const uint4* source) {
  const auto words = stream_vector(reinterpret_cast<const BFloat16*>(source)).words;
  return {words[0], words[1], words[2], words[3]};
}

template <bool kAligned = true, typename T>
__device__ void store_vector(T* destination, const Vector<T>& vector) {
  if constexpr (kAligned) {
    const auto& words = vector.words;
    store_words(destination, uint4{words[0], words[1], words[2], words[3]});
  } else {
    scatter_vector(destination, 1, vector);
  }
}

// For data that nothing will read soon, which should leave the caches first.
template <typename T>
__device__ void store_streaming(T* destination, const Vector<T>& vector) {
  const auto& words = vector.words;
  __stcs(reinterpret_cast<uint4*>(destination), uint4{words[0], words[1], words[2], words[3]});
}

// Four consecutive values.
using Quad = std::array<float, 4>;

template <typename T>
using StoredQuad = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

template <typename T>
__device__ Quad unpack_quad(StoredQuad<T> words) {
  if constexpr (std::is_same_v<T, float>) {
    return {float_of(words.x), float_of(words.y), float_of(words.z), float_of(words.w)};
  } else {
    const Floats values = unpack(Vector<T>{{words.x, words.y, 0, 0}});
    return {values[0], values[1], values[2], values[3]};
  }
}

template <typename T>
__device__ uint2 pack_quad(const Quad& quad) {
  return {pack_pair<T>(quad[0], quad[1]), pack_pair<T>(quad[2], quad[3])};
}

// In memory, a quad is aligned as a whole.
template <typename T>
__device__ Quad load_quad(const T* source) {
  if constexpr (std::is_same_v<T, float>) {
    const float4 quad = *reinterpret_cast<const float4*>(source);
    return {quad.x, quad.y, quad.z, quad.w};
  } else {
    return unpack_quad<T>(*reinterpret_cast<const uint2*>(source));
  }
}

__device__ inline void store_quad(float* destination, const Quad& quad) {
  *reinterpret_cast<float4*>(destination) = {quad[0], quad[1], quad[2], quad[3]};
}

template <typename T>
__device__ void store_streaming(T* destination, const Quad& quad) {
  if constexpr (std::is_same_v<T, float>) {
    __stcs(reinterpret_cast<float4*>(destination), float4{quad[0], quad[1], quad[2], quad[3]});
  } else {
    __stcs(reinterpret_cast<uint2*>(destination), pack_quad<T>(quad));
  }
}

}  // namespace onepass
