// A checked cache of keys and values: where a request's slots lie, and how their rows are
// quantised.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/tensor.h"
#include "core/views.h"
#include "math/rounding.h"

namespace onepass {

enum class Operand : uint8_t { kKeys, kValues };

// The dequantisation scales of an 8-bit cache.
struct ChannelScales {
  const float* data;
  int64_t head_stride;
  int64_t channel_stride;

  [[nodiscard]] ONEPASS_INLINE float at(uint32_t kv_head, uint32_t channel) const {
    return data != nullptr ? data[kv_head * head_stride + channel * channel_stride] : 1.0F;
  }
};

// The number that stands for `value` in an 8-bit cache, before it is rounded and saturated. The
// largest e4m3 number would pass for a real one, so what is not finite takes that type's NaN.
ONEPASS_INLINE float unscaled(float value, float scale, onepass_dtype cache_type) {
  if (cache_type == ONEPASS_FLOAT8_E4M3 && !(std::fabs(value) < kInfinity))
    return std::numeric_limits<float>::quiet_NaN();
  return scale != 0 ? value / scale : 0;
}

struct SlotRange {
  int begin;
  int end;

  [[nodiscard]] ONEPASS_INLINE bool holds(int slot) const { return slot >= begin && slot < end; }
  [[nodiscard]] ONEPASS_INLINE int size() const { return std::max(end - begin, 0); }
};

struct CacheLocation {
  static constexpr int kNoPage = -1;

  int page = kNoPage;
  int row = 0;

  ONEPASS_INLINE explicit operator bool() const { return page != kNoPage; }
};

// Without a page table, a request has one page.
struct KvCache {
  Strided k;  // [page, kv_head, row], in bytes.
  Strided v;
  int pages;
  int capacity;  // Of a request.
  int row_bytes;
  onepass_dtype dtype;
  Integers page_table;
  int pages_per_request;
  Divisor page_size;
  ChannelScales k_scale;
  ChannelScales v_scale;
  bool is_shared;  // One page holds several requests, without a table.

  // The rows of all pages.
  [[nodiscard]] int64_t rows() const { return int64_t{pages} * page_size.value(); }

  [[nodiscard]] ONEPASS_INLINE bool is_quantized() const {
    return dtype == ONEPASS_FLOAT8_E4M3 || dtype == ONEPASS_INT8;
  }

  [[nodiscard]] ONEPASS_INLINE const Strided& of(Operand operand) const {
    return operand == Operand::kKeys ? k : v;
  }

  [[nodiscard]] ONEPASS_INLINE const ChannelScales& scales_of(Operand operand) const {
    return operand == Operand::kKeys ? k_scale : v_scale;
  }

  [[nodiscard]] ONEPASS_INLINE CacheLocation locate_unpaged(int batch, int slot) const {
    return {std::min(batch, pages - 1), slot};
  }

  [[nodiscard]] ONEPASS_INLINE int64_t entry(int batch, int column) const {
    return page_table.at(batch * pages_per_request + column, batch);
  }

  // `slot` is below the capacity.
  [[nodiscard]] ONEPASS_INLINE CacheLocation locate(int batch, int slot) const {
    if (!page_table) return locate_unpaged(batch, slot);
    const auto [column, row] = page_size.divide(slot);
    const int64_t page = entry(batch, column);
    return {page >= 0 && page < pages ? static_cast<int>(page) : CacheLocation::kNoPage, row};
  }

  [[nodiscard]] ONEPASS_INLINE CacheLocation locate(int batch, int slot, SlotRange valid) const {
    return valid.holds(slot) ? locate(batch, slot) : CacheLocation{};
  }

  // Null if there is no page.
  [[nodiscard]] ONEPASS_INLINE std::byte* row(Operand operand, CacheLocation at,
                                              int kv_head) const {
    return at ? of(operand).at<std::byte>(at.page, kv_head, at.row) : nullptr;
  }
};

struct KvCacheArguments {
  Tensor k;
  Tensor v;
  Tensor page_table;
  Tensor k_scale;
  Tensor v_scale;
};

// With `may_be_shared`, one page may serve all of `batch`.
KvCache check_kv_cache(const KvCacheArguments& arguments, const Tensor& q, int batch,
                       bool may_be_shared);

}  // namespace onepass
