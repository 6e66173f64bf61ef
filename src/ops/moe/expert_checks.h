// The checks that moe and grouped_ffn share.
#pragma once

#include "core/call.h"
#include "onepass/moe.h"
#include "ops/moe/moe.h"

namespace onepass {

// Checks a call's rows, whose rank is already known to be right, and its experts. Returns the
// parameters that follow from those: all but the routing's, `shared` and `scale`.
MoeParams check_experts(Call& call, const Tensor& x, const Tensor& x_scales, const Tensor& out,
                        const onepass_experts& experts);

}  // namespace onepass
