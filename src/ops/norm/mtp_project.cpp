#include <vector>

#include "onepass/norm.h"
#include "ops/common/entry.h"
#include "ops/matmul/matmul.h"
#include "ops/norm/mtp_inputs.h"

namespace onepass {
namespace {

class MtpProject {
 public:
  // The workspace holds the normalised rows, and then the GEMM's scratch.
  struct Plan {
    NormPlan norm;
    MatmulPlan gemm;
    size_t workspace_bytes;
    size_t counter_bytes;
  };

  MtpProject(const onepass_mtp_project_args& args, Call& call)
      : inputs_(check_mtp_inputs(args, call)) {
    const Tensor weight = call.required("weight", args.weight);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const onepass_dtype dtype = inputs_.params.dtype;
    const int tokens = inputs_.params.rows;
    const int k = 2 * inputs_.params.formula.width;

    check_matrix_layout(weight.expect_dtype({dtype}).expect_shape({Tensor::kAny, k}));
    const int width = weight.count(0);
    if (width == 0 || width % 8 != 0) reject("weight", "a positive multiple of 8 rows", width);
    check_matrix_layout(out.expect_dtype({dtype}).expect_rows_like(inputs_.embeddings, width));
    // Last, so that a caller who multiplies by other means still gets every other check.
    call.check_aliasing();
    if (tokens > ONEPASS_MTP_PROJECT_MAX_TOKENS) {
      reject("embeddings", concat("at most ", int{ONEPASS_MTP_PROJECT_MAX_TOKENS}, " tokens"),
             tokens, ONEPASS_UNSUPPORTED);
    }
    gemm_ = {.shape = {.tokens = tokens, .width = width, .k = k},
             .x = {.pitch = int64_t{k} * element_bytes(dtype)},
             .weight = to_operand(weight),
             .out = {.values = out.rows()},
             .dtype = dtype};
  }

  [[nodiscard]] bool empty() const { return gemm_.shape.tokens == 0; }

  void run_cpu() const {
    std::vector<std::byte> rows(row_bytes());
    mtp_norm_cpu(norm_into(rows.data()));
    matmul_cpu(gemm_of(rows.data()));
  }

  [[nodiscard]] Plan plan(const Gpu& gpu) const {
    const MatmulPlan gemm = plan_matmul(gemm_.shape, gpu, /*overlaps_previous=*/true);
    return {.norm = plan_mtp_norm(inputs_.params, inputs_.aligned, /*precedes_gemm=*/true, gpu),
            .gemm = gemm,
            .workspace_bytes = row_bytes() + gemm.workspace_bytes,
            .counter_bytes = gemm.counter_bytes};
  }

  void run_cuda(const Plan& plan, const onepass_context& context) const {
    mtp_norm_cuda(norm_into(context.workspace), plan.norm, context.stream);
    matmul_cuda(gemm_of(context.workspace), plan.gemm, MatmulScratch::of(context, row_bytes()),
                context.stream);
  }

 private:
  [[nodiscard]] size_t row_bytes() const { return gemm_.shape.tokens * gemm_.x.pitch; }

  [[nodiscard]] MtpNormParams norm_into(void* rows) const {
    MtpNormParams params = inputs_.params;
    params.out = Rows::with_stride(rows, gemm_.shape.k);
    return params;
  }

  [[nodiscard]] MatmulParams gemm_of(void* rows) const {
    MatmulParams params = gemm_;
    params.x.data = rows;
    return params;
  }

  MtpInputs inputs_;
  MatmulParams gemm_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_mtp_project_query(const onepass_mtp_project_args* args,
                                         onepass_needs* needs) {
  return onepass::query_op<onepass::MtpProject>("mtp_project", args, needs);
}

onepass_status onepass_mtp_project(const onepass_mtp_project_args* args,
                                   const onepass_context* context) {
  return onepass::run_op<onepass::MtpProject>("mtp_project", args, context);
}
