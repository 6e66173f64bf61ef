#include "onepass/moe.h"

#include <string>

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

// The C API reads 0 as "not given".
float to_factor(const Argument& argument) {
  const float factor = to_float(argument);
  if (factor == 0 && !argument.is_none()) argument.reject("a factor other than 0", "0");
  return factor;
}

int32_t to_score(const Argument& argument) {
  const auto& name = argument.as<std::string>();
  if (name == "sigmoid") return ONEPASS_SCORE_SIGMOID;
  if (name == "softmax") return ONEPASS_SCORE_SOFTMAX;
  if (name == "sqrt_softplus") return ONEPASS_SCORE_SQRT_SOFTPLUS;
  argument.reject("'sigmoid', 'softmax' or 'sqrt_softplus'", "'" + name + "'");
}

constexpr Kind<float> kFactor{{Type::kFloat}, to_factor};
constexpr Kind<int32_t> kScore{{Type::kString}, to_score};

struct Route : Operation<onepass_route_args, onepass_route_query, onepass_route> {
  static constexpr const char* kName = "route";

  void fields(auto& field) {
    field("x", args.x, kRead);
    field("weight", args.weight, kRead);
    field("bias", args.bias, or_none(kRead));
    field("logit_bias", args.logit_bias, or_none(kRead));
    field("table", args.table, or_none(kRead));
    field("token_ids", args.token_ids, or_none(kRead));
    field("token_count", args.token_count, or_none(kRead));
    field("weights", args.weights, kWrite, "out[0]");
    field("ids", args.ids, kWrite, "out[1]");
    field("logits", args.logits, or_none(kWrite));
    field("k", args.k, kInt32);
    field("score", args.score, kScore);
    field("groups", args.groups, kPositiveInt32);
    field("top_groups", args.top_groups, or_none(kPositiveInt32));
    field("scale", args.scale, kFactor);
    field("shared_weight", args.shared_weight, or_none(kFactor));
    field("normalize", args.skip_normalization, kNegatedFlag);
    field("round_logits", args.round_logits, kFlag);
  }
};

// The last rows of both operations that run experts.
void expert_fields(auto& field, auto& args) {
  onepass_experts& experts = args.experts;
  field("gate_up_weight", experts.gate_up_weight, kRead, "gate_up");
  field("gate_up_scales", experts.gate_up_scales, or_none(kRead), "gate_up[1]");
  field("down_weight", experts.down_weight, kRead, "down");
  field("down_scales", experts.down_scales, or_none(kRead), "down[1]");
  field("gate_up_bias", args.gate_up_bias, or_none(kRead));
  field("down_bias", args.down_bias, or_none(kRead));
  field("interleaved", args.interleaved, kFlag);
  field("limit", experts.limit, or_none(kPositiveFloat));
  field("alpha", experts.alpha, kPositiveFloat);
  field("up_plus_one", experts.up_plus_one, kFlag);
  field("round_activation", experts.skip_activation_rounding, kNegatedFlag);
  field("multiply_by_inverse", experts.multiply_by_inverse, kFlag);
  fp8_fields(field, experts.fp8);
}

struct Moe : Operation<onepass_moe_args, onepass_moe_query, onepass_moe> {
  static constexpr const char* kName = "moe";

  void fields(auto& field) {
    field("x", args.x, kRead);
    field("x_scales", args.x_scales, or_none(kRead), "x[1]");
    field("weights", args.weights, kRead);
    field("ids", args.ids, kRead);
    field("expert_map", args.expert_map, or_none(kRead));
    field("token_count", args.token_count, or_none(kRead));
    field("shared", args.shared, or_none(kRead));
    field("out", args.out, kWrite);
    field("scale", args.scale, kFactor);
    expert_fields(field, args);
  }
};

struct GroupedFfn
    : Operation<onepass_grouped_ffn_args, onepass_grouped_ffn_query, onepass_grouped_ffn> {
  static constexpr const char* kName = "grouped_ffn";

  void fields(auto& field) {
    field("x", args.x, kRead);
    field("x_scales", args.x_scales, or_none(kRead), "x[1]");
    field("counts", args.counts, or_none(kRead));
    field("ends", args.ends, or_none(kRead));
    field("weights", args.weights, or_none(kRead));
    field("out", args.out, kWrite);
    field("alignment", args.alignment, kPositiveInt32);
    expert_fields(field, args);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  bind<Route>(library);
  bind<Moe>(library);
  bind<GroupedFfn>(library);
}

}  // namespace onepass::torch_bridge
