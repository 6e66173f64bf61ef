// What lets a header compile for the host and the GPU alike.
#pragma once

#ifdef __CUDACC__
#define ONEPASS_INLINE __host__ __device__ __forceinline__
#else
#define ONEPASS_INLINE inline
#endif

#ifdef __CUDA_ARCH__
#define ONEPASS_UNROLL _Pragma("unroll")
#else
#define ONEPASS_UNROLL
#endif

namespace onepass {

inline constexpr int kWarpSize = 32;

template <typename Int>
ONEPASS_INLINE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Int>
ONEPASS_INLINE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace onepass
