#include "onepass/norm.h"

#include <string>

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

struct RmsNorm : Operation<onepass_rms_norm_args, onepass_rms_norm_query, onepass_rms_norm> {
  static constexpr const char* kName = "rms_norm";

  void fields(auto& field) {
    field("x", args.x, kRead);
    field("weight", args.weight, kRead);
    field("residual", args.residual, or_none(kWrite));
    field("gate", args.gate, or_none(kRead));
    field("out", args.out, kWrite);
    field("scales", args.scales, or_none(kWrite), "out[1]");
    field("eps", args.eps, kFloat);
    field("gate_activation", args.gate_activation, kGateActivation);
    field("unit_offset", args.unit_offset, kFlag);
    fp8_fields(field, args.fp8);
  }
};

// The first rows of mtp_norm and mtp_project.
void mtp_input_fields(auto& field, auto& args, bool write_back) {
  args.write_back = write_back;
  field("embeddings", args.embeddings, write_back ? kWrite : kRead);
  field("hidden", args.hidden, write_back ? kWrite : kRead);
  field("embedding_weight", args.embedding_weight, kRead);
  field("hidden_weight", args.hidden_weight, kRead);
  field("final_weight", args.final_weight, or_none(kRead));
  field("positions", args.positions, or_none(kRead));
}

template <bool kWriteBack>
struct MtpNorm : Operation<onepass_mtp_norm_args, onepass_mtp_norm_query, onepass_mtp_norm> {
  static constexpr const char* kName = "mtp_norm";

  void fields(auto& field) {
    mtp_input_fields(field, args, kWriteBack);
    field("out", args.out, kWrite);
    field("eps", args.eps, kFloat);
    field("unit_offset", args.unit_offset, kFlag);
  }
};

template <bool kWriteBack>
struct MtpProject {
  static constexpr const char* kName = "mtp_project";
  Operation<onepass_mtp_project_args, onepass_mtp_project_query, onepass_mtp_project> fused;
  onepass_tensor normed{};

  void fields(auto& field) {
    auto& args = fused.args;
    mtp_input_fields(field, args, kWriteBack);
    field("weight", args.weight, kRead);
    field("out", args.out, kWrite);
    field("normed", normed, or_none(kWrite));
    field("eps", args.eps, kFloat);
    field("unit_offset", args.unit_offset, kFlag);
  }

  // With `normed`, there are too many tokens for the fused product, and the caller makes it. This
  // then makes the same checks, and writes only the norms.
  void perform(Action action, onepass_device device) const {
    if (normed.dtype == ONEPASS_ABSENT) {
      fused.perform(action, device);
      return;
    }
    onepass_needs needs{.struct_size = sizeof(needs)};
    const onepass_status status = onepass_mtp_project_query(&fused.args, &needs);
    if (status != ONEPASS_UNSUPPORTED) check(status);
    try {
      norms().perform(action, device);
    } catch (const Failure& failure) {  // The error bears the name that the user called.
      const std::string message = failure.what();
      throw Failure(failure.cause(), kName + message.substr(message.find(':')));
    }
  }

  [[nodiscard]] MtpNorm<kWriteBack> norms() const {
    const auto& args = fused.args;
    MtpNorm<kWriteBack> norms;
    norms.args = {.struct_size = sizeof(norms.args),
                  .embeddings = args.embeddings,
                  .hidden = args.hidden,
                  .embedding_weight = args.embedding_weight,
                  .hidden_weight = args.hidden_weight,
                  .final_weight = args.final_weight,
                  .positions = args.positions,
                  .out = normed,
                  .eps = args.eps,
                  .unit_offset = args.unit_offset,
                  .write_back = kWriteBack};
    return norms;
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  bind<RmsNorm>(library);
  bind<MtpNorm<false>>(library);
  bind<MtpNorm<true>>(library, "mtp_norm_write_back");
  bind<MtpProject<false>>(library);
  bind<MtpProject<true>>(library, "mtp_project_write_back");
}

}  // namespace onepass::torch_bridge
