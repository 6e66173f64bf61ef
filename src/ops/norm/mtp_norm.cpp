#include "onepass/norm.h"
#include "ops/entry.h"
#include "ops/norm/norm.h"

namespace onepass {
namespace {

class MtpNorm {
 public:
  MtpNorm(const onepass_mtp_norm_args& args, Call& call) {
    const Access input_access = args.write_back ? Access::kWrite : Access::kRead;
    const Tensor embeddings = call.required("embeddings", args.embeddings, input_access);
    const Tensor hidden = call.required("hidden", args.hidden, input_access);
    const Tensor embedding_weight = call.required("embedding_weight", args.embedding_weight);
    const Tensor hidden_weight = call.required("hidden_weight", args.hidden_weight);
    const Tensor final_weight = call.optional("final_weight", args.final_weight);
    const Tensor positions = call.optional("positions", args.positions);
    const Tensor out = call.required("out", args.out, Access::kWrite);

    const RmsFormula formula = check_rms_formula(embeddings, args.eps, args.unit_offset);
    const onepass_dtype dtype = embeddings.dtype();
    hidden.expect_dtype({dtype}).expect_shape(embeddings.shape()).expect_contiguous_rows();
    embedding_weight.expect_dtype({dtype, ONEPASS_FLOAT32});
    for (const Tensor& weight : {embedding_weight, hidden_weight, final_weight}) {
      weight.expect_dtype({embedding_weight.dtype()})
          .expect_shape({formula.width})
          .expect_contiguous();
    }
    positions.expect_index_dtype().expect_shape(embeddings.shape().first(embeddings.rank() - 1));
    out.expect_dtype({dtype})
        .expect_rows_like(embeddings, int64_t{2} * formula.width)
        .expect_contiguous_rows();

    params_ = {.embeddings = embeddings.rows(),
               .hidden = hidden.rows(),
               .out = out.rows(),
               .embedding_weight = embedding_weight.reals(),
               .hidden_weight = hidden_weight.reals(),
               .final_weight = final_weight.reals(),
               .positions = positions.integers(),
               .formula = formula,
               .rows = embeddings.row_count(),
               .dtype = dtype,
               .write_back = args.write_back};
    aligned_ =
        all_rows_aligned({embeddings, hidden, embedding_weight, hidden_weight, final_weight, out});
  }

  [[nodiscard]] bool empty() const { return params_.rows == 0; }
  void run_cpu() const { mtp_norm_cpu(params_); }

  [[nodiscard]] NormPlan plan(const Gpu& /*gpu*/) const {
    return plan_norm(params_.formula.width, aligned_);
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
