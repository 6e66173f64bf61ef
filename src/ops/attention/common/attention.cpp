#include "ops/attention/common/attention.h"

#include <algorithm>
#include <string>

#include "core/error.h"

namespace onepass {
namespace {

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

FloatArray check_sinks(const Tensor& sinks, onepass_dtype dtype, int heads) {
  sinks.expect_dtype({dtype, ONEPASS_FLOAT32}).expect_shape({heads}).expect_contiguous();
  return sinks.float_array();
}

void check_mask_format(const Tensor& mask) {
  mask.expect_dtype({ONEPASS_FLOAT16, ONEPASS_BFLOAT16, ONEPASS_FLOAT32})
      .expect_contiguous_rows()
      .expect_bounded_elements();
}

}  // namespace onepass
