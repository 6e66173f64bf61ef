#include <algorithm>
#include <vector>

#include "onepass/ffn.h"
#include "ops/common/entry.h"
#include "ops/ffn/gate_up_stage.h"

namespace onepass {
namespace {

class Fp8Ffn {
 public:
  // The workspace holds the gate-up stage's result, its scratch, and then that of each GEMM in
  // turn.
  struct Plan {
    GateUpStage::Plan gate_up;
    MatmulPlan down;
    size_t workspace_bytes;
    size_t counter_bytes;
  };

  Fp8Ffn(const onepass_fp8_ffn_args& args, Call& call) : gate_up_(args, call) {
    const Tensor weight = call.required("down_weight", args.down_weight);
    const Tensor scales = call.required("down_scales", args.down_scales);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    call.allow_in_place(out, gate_up_.x());

    const MatmulShape& first = gate_up_.shape();
    gate_up_.set_dtype(out.name(), out.dtype());
    check_matrix_layout(out.expect_shape(gate_up_.x().shape()));
    activated_ = ScratchRows(first.tokens, first.width, gate_up_.options());
    down_ = {.shape = {.tokens = first.tokens, .width = first.k, .k = first.width, .is_fp8 = true},
             .weight = check_fp8_weight(weight, scales, first.k, first.width),
             .out = {.values = out.rows()},
             .dtype = out.dtype()};
  }

  [[nodiscard]] bool empty() const { return down_.shape.tokens == 0; }

  void run_cpu() const {
    std::vector<std::byte> activated(activated_.bytes());
    gate_up_.run_cpu(activated_.as_output(activated.data()));
    matmul_cpu(down_from(activated.data()));
  }

  [[nodiscard]] Plan plan(const Gpu& gpu) const {
    const GateUpStage::Plan gate_up = gate_up_.plan(gpu);
    const MatmulPlan down = plan_matmul(down_.shape, gpu, /*overlaps_previous=*/true);
    return {.gate_up = gate_up,
            .down = down,
            .workspace_bytes =
                row_bytes() + std::max(gate_up.gemm.workspace_bytes, down.workspace_bytes),
            .counter_bytes = std::max(gate_up.gemm.counter_bytes, down.counter_bytes)};
  }

  void run_cuda(const Plan& plan, const onepass_context& context) const {
    auto* activated = static_cast<std::byte*>(context.workspace);
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): run_op has checked the workspace.
    std::byte* rest = activated + activated_.bytes();
    const auto scratch = MatmulScratch::of(context, row_bytes());
    gate_up_.run_cuda(activated_.as_output(activated), plan.gate_up, rest, scratch, context.stream);
    matmul_cuda(down_from(activated), plan.down, scratch, context.stream);
  }

 private:
  [[nodiscard]] size_t row_bytes() const { return activated_.bytes() + gate_up_.scratch_bytes(); }

  [[nodiscard]] MatmulParams down_from(void* activated) const {
    MatmulParams params = down_;
    params.x = activated_.as_operand(activated);
    return params;
  }

  GateUpStage gate_up_;
  ScratchRows activated_;
  MatmulParams down_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_fp8_ffn_query(const onepass_fp8_ffn_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::Fp8Ffn>("fp8_ffn", args, needs);
}

onepass_status onepass_fp8_ffn(const onepass_fp8_ffn_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::Fp8Ffn>("fp8_ffn", args, context);
}
