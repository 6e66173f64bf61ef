// The definition of masked_attention.
#include <cmath>
#include <vector>

#include "ops/attention/attention_cpu.h"
#include "ops/attention/masked_attention.h"

namespace onepass {
namespace {

template <typename T>
void attend_under_mask(const MaskedAttentionParams& params, HeadGroup where) {
  const Reals mask = params.mask_row(where.batch, where.query);
  std::vector<VisibleKey<T>> keys;
  for (int column = 0; column < params.columns; ++column) {
    const float bias = load_real(mask, column);
    if (!std::isfinite(bias)) continue;
    keys.push_back({.key = params.k.at<const T>(where.batch, column, where.kv_head),
                    .value = params.v.at<const T>(where.batch, column, where.kv_head),
                    .bias = bias});
  }
  attend(params.attention, where, load_queries<T>(params.attention, where), keys);
}

}  // namespace

void masked_attention_cpu(const MaskedAttentionParams& params) {
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    for_each_head_group(params.attention, [&](HeadGroup at) { attend_under_mask<T>(params, at); });
  });
}

}  // namespace onepass
