#include "onepass/delta.h"

#include "bridge.h"

namespace onepass::torch_bridge {
namespace {

void kda_prepare(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& conv_states, const Tensor& cu_seqlens, const Tensor& slots,
                 const Tensor& has_history, const OptionalTensor& dst_slots, const Tensor& q,
                 const Tensor& k, const Tensor& v, bool activation, bool normalize) {
  const OpCall call("kda_prepare");
  const onepass_kda_prepare_args args{.struct_size = sizeof(args),
                                      .x = call.tensor("x", x),
                                      .weight = call.tensor("weight", weight),
                                      .bias = call.tensor("bias", bias),
                                      .conv_states = call.tensor("conv_states", conv_states),
                                      .cu_seqlens = call.tensor("cu_seqlens", cu_seqlens),
                                      .slots = call.tensor("slots", slots),
                                      .has_history = call.tensor("has_history", has_history),
                                      .dst_slots = call.tensor("dst_slots", dst_slots),
                                      .q = call.tensor("q", q),
                                      .k = call.tensor("k", k),
                                      .v = call.tensor("v", v),
                                      .skip_activation = !activation,
                                      .skip_norm = !normalize};
  OpCall::run(onepass_kda_prepare, args, args.x.device);
}

void register_kernels(Library& library) { library.impl("kda_prepare", TORCH_BOX(kda_prepare)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  library.def(
      "kda_prepare(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) conv_states,"
      " Tensor cu_seqlens, Tensor slots, Tensor has_history, Tensor? dst_slots, Tensor(b!) q,"
      " Tensor(c!) k, Tensor(d!) v, bool activation, bool normalize) -> ()");
}

ONEPASS_TORCH_IMPLEMENT(register_kernels)

}  // namespace onepass::torch_bridge
