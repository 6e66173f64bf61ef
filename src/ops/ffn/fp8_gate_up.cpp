#include "onepass/ffn.h"
#include "ops/common/entry.h"
#include "ops/ffn/gate_up_stage.h"

namespace onepass {
namespace {

class Fp8GateUp {
 public:
  // The workspace holds the stage's scratch, and then the GEMM's.
  struct Plan {
    GateUpStage::Plan stage;
    size_t workspace_bytes;
    size_t counter_bytes;
  };

  Fp8GateUp(const onepass_fp8_gate_up_args& args, Call& call) : stage_(args, call) {
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const Tensor scales = call.required("scales", args.scales, Access::kWrite);
    const onepass_dtype implied = stage_.quantizes_input() ? stage_.x().dtype() : ONEPASS_BFLOAT16;
    stage_.set_dtype("activation_dtype",
                     args.activation_dtype == ONEPASS_ABSENT ? implied : args.activation_dtype);
    out_ = check_row_output(out, scales, stage_.options(), stage_.x(), stage_.shape().width);
    check_matrix_layout(out);
  }

  [[nodiscard]] bool empty() const { return stage_.shape().tokens == 0; }
  void run_cpu() const { stage_.run_cpu(out_); }

  [[nodiscard]] Plan plan(const Gpu& gpu) const {
    const GateUpStage::Plan stage = stage_.plan(gpu);
    return {.stage = stage,
            .workspace_bytes = stage_.scratch_bytes() + stage.gemm.workspace_bytes,
            .counter_bytes = stage.gemm.counter_bytes};
  }

  void run_cuda(const Plan& plan, const onepass_context& context) const {
    stage_.run_cuda(out_, plan.stage, context.workspace,
                    MatmulScratch::of(context, stage_.scratch_bytes()), context.stream);
  }

 private:
  GateUpStage stage_;
  RowOutput out_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_fp8_gate_up_query(const onepass_fp8_gate_up_args* args,
                                         onepass_needs* needs) {
  return onepass::query_op<onepass::Fp8GateUp>("fp8_gate_up", args, needs);
}

onepass_status onepass_fp8_gate_up(const onepass_fp8_gate_up_args* args,
                                   const onepass_context* context) {
  return onepass::run_op<onepass::Fp8GateUp>("fp8_gate_up", args, context);
}
