#include "onepass/linear.h"

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

struct Linear : Operation<onepass_linear_args, onepass_linear_query, onepass_linear> {
  static constexpr const char* kName = "linear";

  void fields(auto& field) {
    constexpr auto kRarelyWritten = with_default(or_none(kWrite), "None");
    auto& [first, second, third, fourth] = args.projections;
    field("x", args.x, kRead);
    field("norm_weight", args.norm_weight, or_none(kRead));
    field("norm_eps", args.norm_eps, kFloat);
    field("unit_offset", args.unit_offset, kFlag);
    field("multiply_by_inverse", args.multiply_by_inverse, kFlag);
    field("ue8m0", args.fp8.ue8m0, kFlag);
    field("amax_floor", args.fp8.amax_floor, or_none(kPositiveFloat));
    field("weight_0", first.weight, kRead, "weights[0]");
    field("scales_0", first.scales, or_none(kRead), "weights[0][1]");
    field("bias_0", first.bias, or_none(kRead), "bias[0]");
    field("out_0", first.out, kWrite, "out[0]");
    field("weight_1", second.weight, kRarelyRead, "weights[1]");
    field("scales_1", second.scales, kRarelyRead, "weights[1][1]");
    field("bias_1", second.bias, kRarelyRead, "bias[1]");
    field("out_1", second.out, kRarelyWritten, "out[1]");
    field("weight_2", third.weight, kRarelyRead, "weights[2]");
    field("scales_2", third.scales, kRarelyRead, "weights[2][1]");
    field("bias_2", third.bias, kRarelyRead, "bias[2]");
    field("out_2", third.out, kRarelyWritten, "out[2]");
    field("weight_3", fourth.weight, kRarelyRead, "weights[3]");
    field("scales_3", fourth.scales, kRarelyRead, "weights[3][1]");
    field("bias_3", fourth.bias, kRarelyRead, "bias[3]");
    field("out_3", fourth.out, kRarelyWritten, "out[3]");
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) { bind<Linear>(library); }

}  // namespace onepass::torch_bridge
