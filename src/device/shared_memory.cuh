// Shared memory by its 32-bit address, which is what matrix loads, copies and barriers take.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "device/vector.cuh"

namespace onepass {

using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// The launch's dynamic shared memory, aligned for swizzled tiles.
template <typename T>
__device__ T* dynamic_shared(int byte_offset = 0) {
  // NOLINTNEXTLINE(*-avoid-c-arrays,*-dynamic-static-initializers,*-non-const-global-variables)
  extern __shared__ __align__(1024) char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes + byte_offset);
}

__device__ inline uint32_t load_shared_word(SharedAddress address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// `Words` is uint2 or uint4.
template <typename Words>
__device__ Words load_shared_words(SharedAddress address) {
  Words words;
  if constexpr (std::is_same_v<Words, uint2>) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  }
  return words;
}

template <typename T>
__device__ Vector<T> load_shared(SharedAddress address) {
  return to_vector<T>(load_shared_words<uint4>(address));
}

__device__ inline void store_shared(SharedAddress address, uint2 words) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(words.x), "r"(words.y)
               : "memory");
}

__device__ inline void store_shared(SharedAddress address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

template <typename T>
__device__ void store_shared(SharedAddress address, const Vector<T>& vector) {
  const auto& words = vector.words;
  store_shared(address, uint4{words[0], words[1], words[2], words[3]});
}

}  // namespace onepass
