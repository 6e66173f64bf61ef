// Checked tensors, reduced to what a backend needs to address them. A null `data` means absent.
#pragma once

#include <array>
#include <cstdint>

#include "core/divisor.h"
#include "core/portable.h"
#include "onepass/core.h"

namespace onepass {

// A tensor [..., width] as a list of rows. Its leading axes collapse to an outer and an inner one.
struct Rows {
  void* data;
  int64_t stride;  // Along the inner axis.
  int64_t gap;     // What is skipped besides, at each end of that axis.
  Divisor inner_count;

  static Rows with_stride(void* data, int64_t stride) {
    return {.data = data, .stride = stride, .gap = 0, .inner_count = Divisor(1)};
  }

  ONEPASS_INLINE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] bool has_one_stride() const { return gap == 0; }

  // kOneStride promises has_one_stride(), and saves a division.
  template <typename T, bool kOneStride = false>
  [[nodiscard]] ONEPASS_INLINE T* row(int index) const {
    const auto outer = static_cast<uint32_t>(kOneStride ? 0 : inner_count.divide(index).quotient);
    return static_cast<T*>(data) + (static_cast<uint32_t>(index) * stride + outer * gap);
  }
};

// A tensor addressed by its first three axes. Indices are never negative, and unsigned ones take
// fewer instructions to multiply.
struct Strided {
  void* data;
  std::array<int64_t, 3> strides;

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE T* at(uint32_t i, uint32_t j, uint32_t k = 0) const {
    return static_cast<T*>(data) + (i * strides[0] + j * strides[1] + k * strides[2]);
  }
};

// Lengths, slots or flags, in whichever integer type the engine keeps them, indexed as if flat.
struct Integers {
  Rows elements;  // In bytes.
  onepass_dtype dtype;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(elements); }

  ONEPASS_INLINE int64_t operator[](int index) const {
    const void* element = elements.row<const char>(index);
    if (dtype == ONEPASS_INT32) return *static_cast<const int32_t*>(element);
    if (dtype == ONEPASS_INT64) return *static_cast<const int64_t*>(element);
    return *static_cast<const uint8_t*>(element);
  }

  // The same without a division or a branch, for int32 or int64 on one axis, or in a known `row`.
  [[nodiscard]] ONEPASS_INLINE int64_t at(uint32_t index, uint32_t row = 0) const {
    const void* element = address(index, row);
    return dtype == ONEPASS_INT64 ? *static_cast<const int64_t*>(element)
                                  : *static_cast<const int32_t*>(element);
  }

  [[nodiscard]] ONEPASS_INLINE const void* address(uint32_t index, uint32_t row = 0) const {
    return static_cast<const char*>(elements.data) + (index * elements.stride + row * elements.gap);
  }
};

// Weights, tables or masks, whose floating-point type is chosen at run time. Rows are contiguous.
struct FloatArray {
  const void* data;
  onepass_dtype dtype;

  ONEPASS_INLINE explicit operator bool() const { return data != nullptr; }

  // The elements from `index` on.
  [[nodiscard]] ONEPASS_INLINE FloatArray from(int64_t index) const {
    return {static_cast<const char*>(data) + index * (dtype == ONEPASS_FLOAT32 ? 4 : 2), dtype};
  }
};

}  // namespace onepass
