#pragma once
#include <cuda_runtime.h>
#include <cstdint>
static __device__ unsigned long long stamps_[509][16];
static __device__ __forceinline__ void stamp(const void* key, int i, bool who) {
  if (!who) return;
  unsigned long long t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)::"memory");
  asm volatile("st.global.u64 [%0], %1;" ::"l"(
                   &stamps_[static_cast<uint32_t>(reinterpret_cast<uintptr_t>(key) >> 9) % 509][i]),
               "l"(t)
               : "memory");
}
#define STAMPS(name)                                                                        \
  extern "C" __attribute__((visibility("default"))) void onepass_stamps_##name(void* out) { \
    cudaMemcpyFromSymbol(out, stamps_, sizeof(stamps_));                                    \
  }
