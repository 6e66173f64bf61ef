// The scales of block-scaled FP8 operands. Those of tokens are float32. Those of weights may also
// be bfloat16, or e8m0 exponents as uint8.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "core/portable.h"
#include "math/fp8.h"

namespace onepass {

ONEPASS_INLINE int scale_bytes(onepass_dtype dtype) {
  if (dtype == ONEPASS_UINT8) return 1;
  return dtype == ONEPASS_BFLOAT16 ? 2 : 4;
}

// The scales of one token or of one weight block, by K block.
struct ScaleRow {
  const std::byte* first;
  int64_t step;  // In bytes.
  onepass_dtype dtype;

  // The scales data[offset], data[offset + stride] and so on.
  ONEPASS_INLINE static ScaleRow of(const void* data, onepass_dtype dtype, int64_t offset,
                                    int64_t stride) {
    const int bytes = scale_bytes(dtype);
    return {static_cast<const std::byte*>(data) + offset * bytes, stride * bytes, dtype};
  }

  [[nodiscard]] ONEPASS_INLINE const std::byte* address(int k_block) const {
    return first + k_block * step;
  }

  // The definition of a scale. Kernels use block_scales.cuh.
  float operator[](int k_block) const {
    const void* scale = address(k_block);
    if (dtype == ONEPASS_UINT8) return from_e8m0(*static_cast<const uint8_t*>(scale));
    return dtype == ONEPASS_BFLOAT16 ? to_float(*static_cast<const BFloat16*>(scale))
                                     : *static_cast<const float*>(scale);
  }
};

}  // namespace onepass
