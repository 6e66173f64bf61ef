#include "ops/attention/attention.h"

#include <algorithm>
#include <string>

#include "core/error.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

std::string sizes_text(HeadSizes sizes) {
  return sizes.key == sizes.value ? concat(sizes.key) : concat(sizes.key, "/", sizes.value);
}

}  // namespace

void check_head_sizes(HeadSizes sizes, std::initializer_list<HeadSizes> supported) {
  if (std::ranges::count(supported, sizes) > 0) return;
  std::string options;
  for (const HeadSizes option : supported) {
    options += concat(options.empty() ? "" : ", ", sizes_text(option));
  }
  const bool key_is_known = std::ranges::count(supported, sizes.key, &HeadSizes::key) > 0;
  reject(key_is_known ? "v" : "q", "a head size among " + options, sizes_text(sizes),
         ONEPASS_UNSUPPORTED);
}

int check_group(int heads, int kv_heads, std::string_view keys) {
  if (kv_heads == 0 || heads % kv_heads != 0) {
    reject(keys, concat("a head count that divides q's ", heads), kv_heads);
  }
  return heads / kv_heads;
}

Reals check_sinks(const Tensor& sinks, onepass_dtype dtype, int heads) {
  sinks.expect_dtype({dtype, ONEPASS_FLOAT32}).expect_shape({heads}).expect_contiguous();
  return sinks.reals();
}

AttentionParams check_attention(const AttentionArguments& arguments,
                                std::initializer_list<HeadSizes> supported) {
  const auto& [q, k, v, sinks, out, scale, softcap] = arguments;
  q.expect_activation_dtype().expect_shape({kAny, kAny, kAny, kAny});
  k.expect_shape({q.size(0), kAny, kAny, q.size(3)});
  v.expect_shape({k.size(0), k.size(1), k.size(2), kAny});
  const HeadSizes sizes{.key = q.count(3), .value = v.count(3)};
  check_head_sizes(sizes, supported);
  out.expect_rows_like(q, sizes.value);
  for (const Tensor& tensor : {q, k, v, out}) {
    tensor.expect_dtype({q.dtype()}).expect_rows_aligned_to(16);
  }
  q.expect_countable_rows();

  const int kv_heads = k.count(2);
  const int group = check_group(q.count(2), kv_heads);
  const Reals checked_sinks = check_sinks(sinks, q.dtype(), q.count(2));
  require_finite("scale", scale);
  require_not_negative("softcap", softcap);

  return {.q = q.strided(),
          .out = out.strided(),
          .sinks = checked_sinks,
          .batch = q.count(0),
          .queries = q.count(1),
          .kv_heads = kv_heads,
          .group = group,
          .sizes = sizes,
          .scale = scale,
          .softcap = softcap,
          .dtype = q.dtype()};
}

void check_mask_format(const Tensor& mask) {
  mask.expect_dtype({ONEPASS_FLOAT16, ONEPASS_BFLOAT16, ONEPASS_FLOAT32}).expect_contiguous_rows();
}

}  // namespace onepass
