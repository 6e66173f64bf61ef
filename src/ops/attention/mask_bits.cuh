// Finds the finite entries of a mask, 8 columns at a time and without converting them.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "device/vector.cuh"

namespace onepass {

// The top 16 bits of 8 entries, which hold their exponents whatever the type.
using MaskVector = Vector<Float16>;

// Columns past a row's end read as NaN.
__device__ inline MaskVector hidden_vector() {
  return {{UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX}};
}

// For a 16-bit row that is made of whole, aligned vectors. `column` is a multiple of 8.
__device__ inline MaskVector load_whole_mask_vector(const void* row, int column, int width) {
  return column < width ? stream_vector(static_cast<const Float16*>(row) + column)
                        : hidden_vector();
}

// For any row.
__device__ inline MaskVector load_mask_vector(Reals row, int column, int width) {
  if (column >= width) return hidden_vector();
  const bool wide = row.dtype == ONEPASS_FLOAT32;
  if (column + kVectorSize <= width && reinterpret_cast<uintptr_t>(row.data) % 16 == 0) [[likely]] {
    if (!wide) return load_vector(static_cast<const Float16*>(row.data) + column);
    const auto words = load_vector(static_cast<const float*>(row.data) + column).words;
    const auto tops = [&](int i) { return __byte_perm(words[i], words[i + 1], 0x7632); };
    return {{tops(0), tops(2), tops(4), tops(6)}};
  }
  MaskVector vector;
  const auto* halves = static_cast<const uint16_t*>(row.from(column).data);
  const auto top = [&](int i) -> uint32_t {
    return column + i < width ? halves[wide ? 2 * i + 1 : i] : UINT16_MAX;
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.words[i] = top(2 * i) | top(2 * i + 1) << 16;
  return vector;
}

// Which of 8 columns are finite in any of the vectors added.
class FiniteColumns {
 public:
  __device__ void add(const MaskVector& vector, onepass_dtype dtype) {
    // Adding one to an exponent carries into the sign's place only if the exponent is all ones.
    const uint32_t exponents = dtype == ONEPASS_FLOAT16 ? 0x7C007C00 : 0x7F807F80;
    const uint32_t ones = kSigns - exponents;
#pragma unroll
    for (int i = 0; i < 4; ++i) hidden_[i] &= (vector.words[i] & exponents) + ones;
  }

  // Bit i is column i.
  [[nodiscard]] __device__ uint32_t bits() const {
    // The multiplication gathers the top bits of four bytes into the top four bits.
    const auto four = [&](int i) {
      return (~__byte_perm(hidden_[i], hidden_[i + 1], 0x7531) & 0x80808080) * 0x00204081 >> 28;
    };
    return four(0) | four(2) << 4;
  }

 private:
  static constexpr uint32_t kSigns = 0x80008000;

  std::array<uint32_t, 4> hidden_{kSigns, kSigns, kSigns, kSigns};
};

__device__ inline uint32_t finite_bits(const MaskVector& vector, onepass_dtype dtype) {
  FiniteColumns columns;
  columns.add(vector, dtype);
  return columns.bits();
}

}  // namespace onepass
