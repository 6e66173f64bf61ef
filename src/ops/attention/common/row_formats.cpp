#include "ops/attention/common/row_formats.h"

#include <algorithm>
#include <limits>
#include <string>

#include "core/error.h"
#include "core/formats.h"
#include "core/tensor.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;
constexpr int kAlignment = 16;

// With scales at the end of the page, 584 bytes a row is only a count: no row lies at that stride.
void check_whole_pages(const Tensor& cache) {
  if (cache.empty()) return;
  if (cache.size(1) > 1 && cache.stride(1) != cache.size(3)) {
    reject(cache.name(), "contiguous pages", "strides " + list_text(cache.strides()));
  }
  const int64_t page_stride = cache.size(0) > 1 ? cache.stride(0) : 0;
  if ((reinterpret_cast<uintptr_t>(cache.data()) | page_stride) % kAlignment != 0) {
    reject(cache.name(), concat("pages that start at multiples of ", kAlignment, " bytes"),
           concat("address ", cache.data(), " and strides ", list_text(cache.strides())));
  }
  cache.expect_contiguous_rows();
}

}  // namespace

onepass_row_format check_row_format(int32_t code, const Tensor& activations) {
  if (code < ONEPASS_ROWS_PLAIN || code > ONEPASS_ROWS_FP8_512 || code == ONEPASS_ROWS_Q8_0) {
    reject("row_format", "plain or FP8 rows", code == ONEPASS_ROWS_Q8_0 ? "q8_0" : concat(code));
  }
  const auto format = static_cast<onepass_row_format>(code);
  if (format == ONEPASS_ROWS_PLAIN) return format;
  const Fp8Layout layout = fp8_layout(format);
  const std::string context = concat(" for FP8 rows of ", layout.row_bytes(), " bytes");
  if (activations.dtype() != ONEPASS_BFLOAT16) {
    reject(activations.name(), "bfloat16" + context, dtype_name(activations.dtype()));
  }
  if (activations.size(-1) != layout.channels()) {
    reject(activations.name(), concat(layout.channels(), " channels", context),
           activations.size(-1));
  }
  return format;
}

PagedRows check_cache(const Tensor& cache, onepass_row_format format, const Tensor& activations,
                      int64_t kv_heads) {
  const bool plain = format == ONEPASS_ROWS_PLAIN;
  const Fp8Layout layout = fp8_layout(format);
  const bool scales_apart = !plain && layout.scales_apart();
  if (plain && element_bytes(cache.dtype()) == 1) {
    reject(cache.name(), concat(dtype_name(activations.dtype()), ", or an FP8 row_format"),
           dtype_name(cache.dtype()));
  }
  if (plain) {
    cache.expect_dtype({activations.dtype()});
  } else {
    cache.expect_dtype({ONEPASS_UINT8, ONEPASS_FLOAT8_E4M3});
  }

  const int64_t heads = plain ? kv_heads : 1;
  const int64_t width = plain ? activations.size(-1) : layout.row_bytes();
  const bool paged = cache.rank() != 3 || scales_apart;
  if (paged) {
    cache.expect_shape({kAny, kAny, heads, width});
  } else {
    cache.expect_shape({kAny, heads, width});
  }
  if (scales_apart) {
    check_whole_pages(cache);
  } else {
    cache.expect_rows_aligned_to(kAlignment);
  }

  const int page_size = paged ? cache.count(1) : 1;
  const int64_t count = cache.size(0) * page_size;
  if (count > std::numeric_limits<int>::max()) reject(cache.name(), "fewer than 2^31 rows", count);
  const int bytes = element_bytes(cache.dtype());
  return {.data = static_cast<std::byte*>(cache.data()),
          .page_stride = cache.stride(0) * bytes,
          .row_stride = scales_apart ? layout.body_bytes : cache.stride(paged ? 1 : 0) * bytes,
          .head_stride = cache.stride(paged ? 2 : 1) * bytes,
          .page_size = Divisor(std::max(page_size, 1)),
          .count = static_cast<int>(count)};
}

}  // namespace onepass
