#include "onepass/norm.h"
#include "ops/common/entry.h"
#include "ops/norm/norm.h"

namespace onepass {
namespace {

class RmsNorm {
 public:
  RmsNorm(const onepass_rms_norm_args& args, Call& call) {
    const Tensor x = call.required("x", args.x);
    const Tensor weight = call.required("weight", args.weight);
    const Tensor residual = call.optional("residual", args.residual, Access::kWrite);
    const Tensor gate = call.optional("gate", args.gate);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const Tensor scales = call.optional("scales", args.scales, Access::kWrite);
    call.allow_in_place(out, x);

    const RmsFormula formula = check_rms_formula(x, args.eps, args.unit_offset);
    weight.expect_dtype({x.dtype(), ONEPASS_FLOAT32})
        .expect_shape({formula.width})
        .expect_contiguous();
    for (const Tensor& tensor : {residual, gate}) {
      tensor.expect_dtype({x.dtype()}).expect_shape(x.shape()).expect_contiguous_rows();
    }
    if (args.gate_activation != ONEPASS_GATE_SILU && args.gate_activation != ONEPASS_GATE_SIGMOID) {
      reject("gate_activation", "a onepass_gate_activation", args.gate_activation);
    }

    params_ = {.x = x.rows(),
               .residual = residual.rows(),
               .gate = gate.rows(),
               .weight = weight.float_array(),
               .out = check_row_output(out, scales, check_fp8_options(args.fp8), x, formula.width),
               .formula = formula,
               .rows = x.row_count(),
               .dtype = x.dtype(),
               .sigmoid_gate = args.gate_activation == ONEPASS_GATE_SIGMOID};
    aligned_ = all_rows_aligned({x, weight, residual, gate}) && takes_vector_stores(out);
  }

  [[nodiscard]] bool empty() const { return params_.rows == 0; }
  void run_cpu() const { rms_norm_cpu(params_); }

  [[nodiscard]] NormPlan plan(const Gpu& gpu) const {
    return plan_rms_norm(params_, aligned_, gpu);
  }

  void run_cuda(const NormPlan& plan, const onepass_context& context) const {
    rms_norm_cuda(params_, plan, context.stream);
  }

 private:
  RmsNormParams params_{};
  bool aligned_ = false;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_rms_norm_query(const onepass_rms_norm_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::RmsNorm>("rms_norm", args, needs);
}

onepass_status onepass_rms_norm(const onepass_rms_norm_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::RmsNorm>("rms_norm", args, context);
}
