// Checked tensors, reduced to what a backend needs to address them. A null `data` means absent.
#pragma once

#include <array>
#include <cstdint>

#include "core/portable.h"
#include "onepass/core.h"

namespace onepass {

// A tensor [..., width] as a list of rows. Its leading axes collapse to an outer and an inner one.
struct Rows {
  void* data;
  int64_t outer_stride;
  int64_t inner_stride;
  uint32_t inner_count;

  ONEPASS_INLINE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] ONEPASS_INLINE int64_t offset(uint32_t index) const {
    if (index < inner_count) return index * inner_stride;  // The usual case needs no division.
    return index / inner_count * outer_stride + index % inner_count * inner_stride;
  }

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE T* row(uint32_t index) const {
    return static_cast<T*>(data) + offset(index);
  }
};

// A tensor addressed by its first three axes.
struct Strided {
  void* data;
  std::array<int64_t, 3> strides;

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE T* at(int64_t i, int64_t j, int64_t k = 0) const {
    return static_cast<T*>(data) + (i * strides[0] + j * strides[1] + k * strides[2]);
  }
};

// Lengths, slots or flags, in whichever integer type the engine keeps them, indexed as if flat.
struct Integers {
  Rows elements;
  onepass_dtype dtype;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(elements); }

  ONEPASS_INLINE int64_t operator[](uint32_t index) const {
    if (dtype == ONEPASS_INT32) return *elements.row<const int32_t>(index);
    if (dtype == ONEPASS_INT64) return *elements.row<const int64_t>(index);
    return *elements.row<const uint8_t>(index);
  }
};

// Weights, tables or masks, whose floating-point type is chosen at run time. Rows are contiguous.
struct Reals {
  const void* data;
  onepass_dtype dtype;

  ONEPASS_INLINE explicit operator bool() const { return data != nullptr; }

  // The elements from `index` on.
  [[nodiscard]] ONEPASS_INLINE Reals from(int64_t index) const {
    return {static_cast<const char*>(data) + index * (dtype == ONEPASS_FLOAT32 ? 4 : 2), dtype};
  }
};

}  // namespace onepass
