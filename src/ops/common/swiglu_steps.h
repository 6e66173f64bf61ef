// SwiGLU with its rounding points, as the standalone operation and the GEMMs' epilogues share it.
#pragma once

#include <span>

#include "core/error.h"
#include "math/activations.h"
#include "math/rounding.h"

namespace onepass {

struct SwigluSteps {
  Swiglu formula;
  bool round_activation;
  bool round_product;

  // Whether every step but the activation is exact on pairs of `dtype`.
  [[nodiscard]] bool is_exact_on_pairs(onepass_dtype dtype) const {
    const float limit = formula.limit;
    const float rounded_limit =
        dtype == ONEPASS_FLOAT16 ? round_to<Float16>(limit) : round_to<BFloat16>(limit);
    return round_activation && round_product && formula.up_offset == 0 && rounded_limit == limit;
  }

  // The definition.
  template <typename T>
  [[nodiscard]] ONEPASS_INLINE float of(float gate, float up) const {
    float activated = formula.activate<T>(formula.clamp_gate(gate));
    if (round_activation) activated = round_to<T>(activated);
    const float product = activated * formula.clamp_up(up);
    return round_product ? round_to<T>(product) : product;
  }

  // Replaces each gate with its result.
  template <typename T>
  void apply(std::span<float> gates, std::span<const float> ups) const {
    for (size_t i = 0; i < gates.size(); ++i) gates[i] = of<T>(gates[i], ups[i]);
  }
};

// For any argument struct with the options of onepass_swiglu_args, or all but the last.
template <typename Args>
SwigluSteps check_swiglu_steps(const Args& args) {
  if (!(args.limit >= 0)) reject("limit", "a positive number", args.limit);
  require_not_negative("alpha", args.alpha);
  SwigluSteps steps{.formula = {.limit = args.limit == 0 ? kInfinity : args.limit,
                                .alpha = args.alpha == 0 ? 1.0F : args.alpha,
                                .up_offset = args.up_plus_one ? 1.0F : -0.0F},
                    .round_activation = !args.skip_activation_rounding,
                    .round_product = true};
  if constexpr (requires { args.skip_product_rounding; })
    steps.round_product = !args.skip_product_rounding;
  return steps;
}

}  // namespace onepass
