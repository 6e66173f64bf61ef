// How kernels read a weight's scales, whose type is chosen at run time.
#pragma once

#include <cstdint>

#include "device/async_copy.cuh"
#include "ops/matmul/block_scales.h"

namespace onepass {

// Whether scales of this type must pass through registers, since cp.async cannot widen them.
__device__ inline bool is_narrow(onepass_dtype dtype) {
  return dtype == ONEPASS_UINT8 || dtype == ONEPASS_BFLOAT16;
}

__device__ inline float load_narrow_scale(const void* scale, onepass_dtype dtype) {
  if (dtype == ONEPASS_BFLOAT16)
    return float_of(uint32_t{*static_cast<const uint16_t*>(scale)} << 16);
  // The highest bit of the fraction makes 2^-127 of the exponent 0, and NaN of 255.
  const uint32_t exponent = *static_cast<const uint8_t*>(scale);
  return float_of(exponent << 23 | (exponent == 0 || exponent == 255 ? 1U << 22 : 0));
}

// Puts a scale into shared memory as a float, so that consumers need not know its type. That is an
// asynchronous copy for float32, and a plain store for the others.
__device__ inline void copy_scale(SharedAddress destination, const void* scale,
                                  onepass_dtype dtype) {
  if (is_narrow(dtype)) {
    *static_cast<float*>(__cvta_shared_to_generic(destination)) = load_narrow_scale(scale, dtype);
  } else {
    copy_word_async(destination, scale);
  }
}

}  // namespace onepass
