// Finds the entries of a mask that show their keys, 8 columns at a time and without converting
// them.
//
// Only -inf hides a key. NaN and +inf are added like any other entry, and make the result NaN.
#pragma once

#include <array>
#include <cstdint>

#include "core/views.h"
#include "device/vector.cuh"

namespace onepass {

// The top 16 bits of 8 entries, whatever the type. Of float32 values, only some signalling NaNs,
// which no arithmetic produces, share those of -inf.
using MaskVector = Vector<Float16>;

// Two entries of -inf.
__device__ inline uint32_t hidden_pair(onepass_dtype dtype) {
  return dtype == ONEPASS_FLOAT16 ? 0xFC00FC00 : 0xFF80FF80;
}

// What the columns past a row's end read as.
__device__ inline MaskVector hidden_vector(onepass_dtype dtype) {
  const uint32_t pair = hidden_pair(dtype);
  return {{pair, pair, pair, pair}};
}

// For a 16-bit row that is made of whole, aligned vectors. `column` is a multiple of 8.
__device__ inline MaskVector load_whole_mask_vector(FloatArray row, int column, int width) {
  return column < width ? stream_vector(static_cast<const Float16*>(row.data) + column)
                        : hidden_vector(row.dtype);
}

// For any row.
__device__ inline MaskVector load_mask_vector(FloatArray row, int column, int width) {
  if (column >= width) return hidden_vector(row.dtype);
  const bool is_fp32 = row.dtype == ONEPASS_FLOAT32;
  if (column + kVectorSize <= width && reinterpret_cast<uintptr_t>(row.data) % 16 == 0) [[likely]] {
    if (!is_fp32) return load_vector(static_cast<const Float16*>(row.data) + column);
    const auto words = load_vector(static_cast<const float*>(row.data) + column).words;
    const auto tops = [&](int i) { return __byte_perm(words[i], words[i + 1], 0x7632); };
    return {{tops(0), tops(2), tops(4), tops(6)}};
  }
  MaskVector vector;
  const auto* halves = static_cast<const uint16_t*>(row.from(column).data);
  const auto top = [&](int i) -> uint32_t {
    return column + i < width ? halves[is_fp32 ? 2 * i + 1 : i] : hidden_pair(row.dtype) >> 16;
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.words[i] = top(2 * i) | top(2 * i + 1) << 16;
  return vector;
}

// Which of 8 columns are visible in any of the vectors added.
class VisibleBits {
 public:
  __device__ void add(const MaskVector& vector, onepass_dtype dtype) {
#pragma unroll
    for (int i = 0; i < 4; ++i) differences_[i] |= vector.words[i] ^ hidden_pair(dtype);
  }

  // Bit i is column i.
  [[nodiscard]] __device__ uint32_t bits() const {
    const auto flags = [&](int i) { return __vminu2(differences_[i], 0x00010001); };
    // The multiplication gathers the low bits of four bytes into the top byte.
    const auto four = [&](int i) {
      return __byte_perm(flags(i), flags(i + 1), 0x6420) * 0x01020408 >> 24;
    };
    return four(0) | four(2) << 4;
  }

 private:
  std::array<uint32_t, 4> differences_{};  // From -inf.
};

__device__ inline uint32_t visible_bits(const MaskVector& vector, onepass_dtype dtype) {
  VisibleBits columns;
  columns.add(vector, dtype);
  return columns.bits();
}

}  // namespace onepass
