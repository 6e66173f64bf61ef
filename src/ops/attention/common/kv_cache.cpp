#include "ops/attention/common/kv_cache.h"

#include "core/error.h"
#include "core/formats.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

ChannelScales check_scales(const Tensor& scales, const Tensor& cache) {
  if (!scales) return {};
  if (element_bytes(cache.dtype()) != 1) {
    reject(scales.name(), concat("none for a ", dtype_name(cache.dtype()), " cache"), "a tensor");
  }
  scales.expect_dtype({ONEPASS_FLOAT32});
  const auto* data = static_cast<const float*>(scales.data());
  if (std::ranges::count(scales.shape(), 1) == scales.rank()) return {.data = data};
  const bool by_head = scales.rank() == 2 && scales.size(1) == 1;
  if (scales.rank() != 2 || scales.size(0) != cache.size(1) ||
      (!by_head && scales.size(1) != cache.size(3))) {
    reject(scales.name(),
           concat("one value, or shape [", cache.size(1), ", 1] or [", cache.size(1), ", ",
                  cache.size(3), "]"),
           list_text(scales.shape()));
  }
  return {.data = data,
          .head_stride = scales.stride(0),
          .channel_stride = by_head ? 0 : scales.stride(1)};
}

}  // namespace

KvCache check_kv_cache(const KvCacheArguments& arguments, const Tensor& q, int batch,
                       bool may_be_shared) {
  const auto& [k, v, page_table, k_scale, v_scale] = arguments;
  const bool is_shared = may_be_shared && k.rank() == 4 && k.size(0) == 1;
  k.expect_dtype({q.dtype(), ONEPASS_FLOAT8_E4M3, ONEPASS_INT8})
      .expect_shape({page_table || is_shared ? kAny : batch, kAny, kAny, q.size(-1)})
      .expect_rows_aligned_to(16);
  v.expect_dtype({k.dtype()}).expect_shape(k.shape()).expect_rows_aligned_to(16);
  page_table.expect_index_dtype().expect_shape({batch, kAny});

  const int pages_per_request = page_table ? page_table.count(1) : 1;
  return {.k = k.byte_strided(),
          .v = v.byte_strided(),
          .pages = k.count(0),
          .capacity =
              k.empty() ? 0 : static_cast<int>(std::min(pages_per_request * k.size(2), kMaxCount)),
          .row_bytes = k.count(3) * element_bytes(k.dtype()),
          .dtype = k.dtype(),
          .page_table = page_table.integers(),
          .pages_per_request = pages_per_request,
          .page_size = Divisor(std::max(k.count(2), 1)),
          .k_scale = check_scales(k_scale, k),
          .v_scale = check_scales(v_scale, v),
          .is_shared = is_shared && !page_table && batch > 1};
}

}  // namespace onepass
