// The types and head sizes that gqa's kernels are compiled for.
#pragma once

#include "core/formats.h"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {

// Calls body<T, kSize>().
template <typename Body>
void with_gqa_variant(const AttentionParams& params, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<64, 128, 256, 512>(padded_head_size(params.sizes.key),
                                     [&]<int kSize>() { body.template operator()<T, kSize>(); });
  });
}

}  // namespace onepass
