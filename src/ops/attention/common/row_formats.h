// Where the parts of a sparse cache's rows lie. See onepass_row_format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.h"
#include "core/formats.h"
#include "core/portable.h"
#include "core/tensor.h"
#include "onepass/attention.h"

namespace onepass {

enum class RowScales : uint8_t {
  kInBody,  // Floats, after the FP8 channels.
  kApart,   // e8m0, at the end of the page.
  kNone,
};

// A row's *body* is its FP8 channels and then its *plain* channels, which are bfloat16.
struct Fp8Layout {
  int fp8_channels;
  int group_channels;  // That share a scale.
  int plain_channels;
  int plain_offset;  // In bytes, from the start of the body.
  int body_bytes;
  RowScales scales;

  static constexpr int kApartScaleBytes = 8;

  [[nodiscard]] ONEPASS_INLINE constexpr bool has_scales() const {
    return scales != RowScales::kNone;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr bool scales_apart() const {
    return scales == RowScales::kApart;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int channels() const {
    return fp8_channels + plain_channels;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int groups() const {
    return fp8_channels / group_channels;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int row_bytes() const {
    return body_bytes + (scales_apart() ? kApartScaleBytes : 0);
  }
};

// For any format but ONEPASS_ROWS_PLAIN.
ONEPASS_INLINE constexpr Fp8Layout fp8_layout(onepass_row_format format) {
  if (format == ONEPASS_ROWS_FP8_656) return {512, 128, 64, 528, 656, RowScales::kInBody};
  if (format == ONEPASS_ROWS_FP8_584) return {448, 64, 64, 448, 576, RowScales::kApart};
  if (format == ONEPASS_ROWS_FP8_512) return {512, 128, 0, 512, 512, RowScales::kNone};
  return {512, 128, 0, 528, 528, RowScales::kInBody};
}

// Calls body<kFormat>().
template <typename Body>
void with_fp8_format(onepass_row_format format, Body body) {
  with_constant<ONEPASS_ROWS_FP8_656, ONEPASS_ROWS_FP8_584, ONEPASS_ROWS_FP8_528,
                ONEPASS_ROWS_FP8_512>(format, body);
}

// Rows in pages. Strides and offsets are in bytes.
struct PagedRows {
  std::byte* data;
  int64_t page_stride;
  int64_t row_stride;  // From one body to the next.
  int64_t head_stride;
  Divisor page_size;
  int count;

  [[nodiscard]] ONEPASS_INLINE bool contains(int64_t row) const { return row >= 0 && row < count; }

  [[nodiscard]] ONEPASS_INLINE std::byte* body(int row) const {
    const auto [page, row_in_page] = page_size.divide(row);
    return data + (static_cast<uint32_t>(page) * page_stride +
                   static_cast<uint32_t>(row_in_page) * row_stride);
  }

  [[nodiscard]] ONEPASS_INLINE std::byte* scales(int row, const Fp8Layout& layout) const {
    if (!layout.scales_apart()) return body(row) + layout.fp8_channels;
    const auto [page, row_in_page] = page_size.divide(row);
    return data + (static_cast<uint32_t>(page) * page_stride + page_size.value() * row_stride +
                   int64_t{row_in_page} * Fp8Layout::kApartScaleBytes);
  }
};

// `activations` are the queries or new rows, [..., channels], which must suit the format.
onepass_row_format check_row_format(int32_t code, const Tensor& activations);

// `kv_heads` may be Tensor::kAny. A cache without a page axis has pages of one row.
PagedRows check_cache(const Tensor& cache, onepass_row_format format, const Tensor& activations,
                      int64_t kv_heads);

}  // namespace onepass
