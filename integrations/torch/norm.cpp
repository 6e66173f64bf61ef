#include "onepass/norm.h"

#include "bridge.h"

namespace onepass::torch_bridge {
namespace {

void rms_norm(const Tensor& x, const Tensor& weight, const OptionalTensor& residual,
              const OptionalTensor& gate, const Tensor& out, const OptionalTensor& scales,
              double eps, const std::string& gate_activation, bool unit_offset, bool ue8m0,
              std::optional<double> amax_floor) {
  const OpCall call("rms_norm");
  const onepass_rms_norm_args args{
      .struct_size = sizeof(args),
      .x = call.tensor("x", x),
      .weight = call.tensor("weight", weight),
      .residual = call.tensor("residual", residual),
      .gate = call.tensor("gate", gate),
      .out = call.tensor("out", out),
      .scales = call.tensor("scales", scales),
      .eps = static_cast<float>(eps),
      .gate_activation = call.gate_activation(gate_activation),
      .unit_offset = unit_offset,
      .fp8 = {.amax_floor = call.positive("amax_floor", amax_floor), .ue8m0 = ue8m0}};
  OpCall::run(onepass_rms_norm, args, args.x.device);
}

template <bool kWriteBack>
void mtp_norm(const Tensor& embeddings, const Tensor& hidden, const Tensor& embedding_weight,
              const Tensor& hidden_weight, const OptionalTensor& final_weight,
              const OptionalTensor& positions, const Tensor& out, double eps, bool unit_offset) {
  const OpCall call("mtp_norm");
  const onepass_mtp_norm_args args{
      .struct_size = sizeof(args),
      .embeddings = call.tensor("embeddings", embeddings),
      .hidden = call.tensor("hidden", hidden),
      .embedding_weight = call.tensor("embedding_weight", embedding_weight),
      .hidden_weight = call.tensor("hidden_weight", hidden_weight),
      .final_weight = call.tensor("final_weight", final_weight),
      .positions = call.tensor("positions", positions),
      .out = call.tensor("out", out),
      .eps = static_cast<float>(eps),
      .unit_offset = unit_offset,
      .write_back = kWriteBack};
  OpCall::run(onepass_mtp_norm, args, args.embeddings.device);
}

void register_kernels(Library& library) {
  library.impl("rms_norm", TORCH_BOX(rms_norm));
  library.impl("mtp_norm", TORCH_BOX(mtp_norm<false>));
  library.impl("mtp_norm_write_back", TORCH_BOX(mtp_norm<true>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  library.def(
      "rms_norm(Tensor x, Tensor weight, Tensor(a!)? residual, Tensor? gate, Tensor(b!) out,"
      " Tensor(c!)? scales, float eps, str gate_activation, bool unit_offset, bool ue8m0=False,"
      " float? amax_floor=None) -> ()");
  library.def(
      "mtp_norm(Tensor embeddings, Tensor hidden, Tensor embedding_weight, Tensor hidden_weight,"
      " Tensor? final_weight, Tensor? positions, Tensor(a!) out, float eps, bool unit_offset)"
      " -> ()");
  library.def(
      "mtp_norm_write_back(Tensor(a!) embeddings, Tensor(b!) hidden, Tensor embedding_weight,"
      " Tensor hidden_weight, Tensor? final_weight, Tensor? positions, Tensor(c!) out, float eps,"
      " bool unit_offset) -> ()");
}

ONEPASS_TORCH_IMPLEMENT(register_kernels)

}  // namespace onepass::torch_bridge
