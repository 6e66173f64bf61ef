// The checks that moe and grouped_ffn share.
#pragma once

#include "core/call.h"
#include "onepass/moe.h"
#include "ops/moe/moe.h"

namespace onepass {

// The fields that describe the experts, which lie apart in each operation's struct.
struct ExpertArgs {
  const onepass_experts* experts;
  const onepass_tensor* gate_up_bias;
  const onepass_tensor* down_bias;
  bool interleaved;

  template <typename Args>
  static ExpertArgs of(const Args& args) {
    return {&args.experts, &args.gate_up_bias, &args.down_bias, args.interleaved};
  }
};

// Checks a call's rows, whose rank is already known to be right, and its experts. Returns the
// parameters that follow from those: all but the routing's, `shared` and `scale`.
MoeParams check_experts(Call& call, const Tensor& x, const Tensor& x_scales, const Tensor& out,
                        const ExpertArgs& args);

}  // namespace onepass
