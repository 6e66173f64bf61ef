#include "onepass/ffn.h"

#include "bridge.h"

namespace onepass::torch_bridge {
namespace {

void swiglu(const Tensor& gate_up, const OptionalTensor& up, const OptionalTensor& counts,
            const Tensor& out, const OptionalTensor& scales, std::optional<double> limit,
            double alpha, bool up_plus_one, bool round_activation, bool round_product, bool ue8m0,
            std::optional<double> amax_floor) {
  const OpCall call("swiglu");
  const onepass_swiglu_args args{
      .struct_size = sizeof(args),
      .gate_up = call.tensor("gate_up", gate_up),
      .up = call.tensor("up", up),
      .counts = call.tensor("counts", counts),
      .out = call.tensor("out", out),
      .scales = call.tensor("scales", scales),
      .limit = call.positive("limit", limit),
      .alpha = call.positive("alpha", std::optional(alpha)),
      .up_plus_one = up_plus_one,
      .skip_activation_rounding = !round_activation,
      .skip_product_rounding = !round_product,
      .fp8 = {.amax_floor = call.positive("amax_floor", amax_floor), .ue8m0 = ue8m0}};
  OpCall::run(onepass_swiglu, args, args.gate_up.device);
}

void register_kernels(Library& library) { library.impl("swiglu", TORCH_BOX(swiglu)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  library.def(
      "swiglu(Tensor gate_up, Tensor? up, Tensor? counts, Tensor(a!) out, Tensor(b!)? scales,"
      " float? limit, float alpha, bool up_plus_one, bool round_activation,"
      " bool round_product=True, bool ue8m0=False, float? amax_floor=None) -> ()");
}

ONEPASS_TORCH_IMPLEMENT(register_kernels)

}  // namespace onepass::torch_bridge
