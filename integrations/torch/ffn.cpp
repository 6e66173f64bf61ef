#include "onepass/ffn.h"

#include <cstdint>

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

int32_t to_activation_dtype(const Argument& argument) {
  if (argument.is_none()) return ONEPASS_ABSENT;
  const ScalarType dtype = argument.as<ScalarType>();
  if (dtype == ScalarType::Half) return ONEPASS_FLOAT16;
  if (dtype == ScalarType::BFloat16) return ONEPASS_BFLOAT16;
  reject(argument.op, "dtype", "float16 or bfloat16", torch::headeronly::toString(dtype));
}

constexpr Kind<int32_t> kActivationDtype{{Type::kScalarType}, to_activation_dtype};

// The first rows of both FP8 products.
void gate_up_fields(auto& field, auto& args) {
  field("x", args.x, kRead);
  field("x_scales", args.x_scales, or_none(kRead), "x[1]");
  field("gate_up_weight", args.gate_up_weight, kRead, "gate_up[0]");
  field("gate_up_scales", args.gate_up_scales, kRead, "gate_up[1]");
  field("up_weight", args.up_weight, or_none(kRead), "up[0]");
  field("up_scales", args.up_scales, or_none(kRead), "up[1]");
}

// The last rows of all three operations.
void activation_fields(auto& field, auto& args) {
  field("limit", args.limit, or_none(kPositiveFloat));
  field("alpha", args.alpha, kPositiveFloat);
  field("up_plus_one", args.up_plus_one, kFlag);
  field("round_activation", args.skip_activation_rounding, kNegatedFlag);
  field("round_product", args.skip_product_rounding, with_default(kNegatedFlag, "True"));
  fp8_fields(field, args.fp8);
  field("multiply_by_inverse", args.multiply_by_inverse, with_default(kWideFlag, "False"));
}

struct Swiglu : Operation<onepass_swiglu_args, onepass_swiglu_query, onepass_swiglu> {
  static constexpr const char* kName = "swiglu";

  void fields(auto& field) {
    field("gate_up", args.gate_up, kRead);
    field("up", args.up, or_none(kRead));
    field("counts", args.counts, or_none(kRead));
    field("out", args.out, kWrite);
    field("scales", args.scales, or_none(kWrite), "out[1]");
    activation_fields(field, args);
  }
};

struct Fp8GateUp
    : Operation<onepass_fp8_gate_up_args, onepass_fp8_gate_up_query, onepass_fp8_gate_up> {
  static constexpr const char* kName = "fp8_gate_up";

  void fields(auto& field) {
    gate_up_fields(field, args);
    field("out", args.out, kWrite);
    field("scales", args.scales, kWrite, "out[1]");
    field("activation_dtype", args.activation_dtype, or_none(kActivationDtype), "dtype");
    activation_fields(field, args);
  }
};

struct Fp8Ffn : Operation<onepass_fp8_ffn_args, onepass_fp8_ffn_query, onepass_fp8_ffn> {
  static constexpr const char* kName = "fp8_ffn";

  void fields(auto& field) {
    gate_up_fields(field, args);
    field("down_weight", args.down_weight, kRead, "down[0]");
    field("down_scales", args.down_scales, kRead, "down[1]");
    field("out", args.out, kWrite);
    activation_fields(field, args);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  bind<Swiglu>(library);
  bind<Fp8GateUp>(library);
  bind<Fp8Ffn>(library);
}

}  // namespace onepass::torch_bridge
