#include "onepass/moe.h"

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

// The C API reads 0 as 1.
float to_scale(const Argument& argument) {
  const float scale = to_float(argument);
  if (scale == 0) argument.reject("a factor other than 0", "0");
  return scale;
}

constexpr Kind<float> kScale{{Type::kFloat}, to_scale};

struct Moe : Operation<onepass_moe_args, onepass_moe_query, onepass_moe> {
  static constexpr const char* kName = "moe";

  void fields(auto& field) {
    field("x", args.x, kRead);
    field("weights", args.weights, kRead);
    field("ids", args.ids, kRead);
    field("expert_map", args.expert_map, or_none(kRead));
    field("gate_up_weight", args.gate_up_weight, kRead, "gate_up");
    field("gate_up_scales", args.gate_up_scales, or_none(kRead), "gate_up[1]");
    field("down_weight", args.down_weight, kRead, "down");
    field("down_scales", args.down_scales, or_none(kRead), "down[1]");
    field("shared", args.shared, or_none(kRead));
    field("out", args.out, kWrite);
    field("scale", args.scale, kScale);
    field("limit", args.limit, or_none(kPositiveFloat));
    field("alpha", args.alpha, kPositiveFloat);
    field("up_plus_one", args.up_plus_one, kFlag);
    field("round_activation", args.skip_activation_rounding, kNegatedFlag);
    field("multiply_by_inverse", args.multiply_by_inverse, kFlag);
    fp8_fields(field, args.fp8);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) { bind<Moe>(library); }

}  // namespace onepass::torch_bridge
