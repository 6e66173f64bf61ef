#include "onepass/norm.h"
#include "ops/common/entry.h"
#include "ops/norm/mtp_inputs.h"

namespace onepass {
namespace {

class MtpNorm {
 public:
  MtpNorm(const onepass_mtp_norm_args& args, Call& call) {
    const MtpInputs inputs = check_mtp_inputs(args, call);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    params_ = inputs.params;
    out.expect_dtype({params_.dtype})
        .expect_rows_like(inputs.embeddings, int64_t{2} * params_.formula.width)
        .expect_contiguous_rows();
    params_.out = out.rows();
    aligned_ = inputs.aligned && all_rows_aligned({out});
  }

  [[nodiscard]] bool empty() const { return params_.rows == 0; }
  void run_cpu() const { mtp_norm_cpu(params_); }

  [[nodiscard]] NormPlan plan(const Gpu& gpu) const {
    return plan_mtp_norm(params_, aligned_, /*precedes_gemm=*/false, gpu);
  }

  void run_cuda(const NormPlan& plan, const onepass_context& context) const {
    mtp_norm_cuda(params_, plan, context.stream);
  }

 private:
  MtpNormParams params_{};
  bool aligned_ = false;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_mtp_norm_query(const onepass_mtp_norm_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::MtpNorm>("mtp_norm", args, needs);
}

onepass_status onepass_mtp_norm(const onepass_mtp_norm_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::MtpNorm>("mtp_norm", args, context);
}
