#include "ops/ffn/gate_up_stage.h"

#include <vector>

#include "core/error.h"
#include "core/formats.h"

namespace onepass {

MatmulOperand check_fp8_weight(const Tensor& weight, const Tensor& scales, int64_t rows,
                               int64_t k) {
  weight.expect_dtype({ONEPASS_FLOAT8_E4M3}).expect_shape({rows, k});
  check_matrix_layout(weight);
  expect_block_scale_dtype(scales).expect_shape({rows / kWeightBlock, k / kFp8GroupSize});
  return to_operand(weight, scales);
}

void GateUpStage::check_input(const Tensor& scales) {
  x_.expect_dtype({ONEPASS_FLOAT8_E4M3, ONEPASS_FLOAT16, ONEPASS_BFLOAT16});
  const int k = x_.checked_width(kFp8GroupSize);
  check_matrix_layout(x_);
  params_.shape = {.tokens = x_.row_count(), .k = k, .is_fp8 = true, .is_gated = true};
  check_group_count(x_.name(), params_.shape.tokens, k);
  if (quantizes_input()) {
    if (scales) reject(scales.name(), "none for a 16-bit x", "a tensor");
    quantized_x_ = ScratchRows(params_.shape.tokens, k, options_);
    return;
  }
  if (!scales) reject("x_scales", "a tensor, since x is float8_e4m3fn", "none");
  scales.expect_dtype({ONEPASS_FLOAT32}).expect_rows_like(x_, k / kFp8GroupSize);
  params_.x = to_operand(x_, scales);
}

void GateUpStage::check_weights(const Tensor& gate_up, const Tensor& gate_up_scales,
                                const Tensor& up, const Tensor& up_scales) {
  const int k = params_.shape.k;
  gate_up.expect_shape({Tensor::kAny, k});
  const int rows = gate_up.count(0);
  const int parts = up ? 1 : 2;
  if (rows == 0 || rows % (parts * kWeightBlock) != 0) {
    reject(gate_up.name(), concat("a positive multiple of ", parts * kWeightBlock, " rows"), rows);
  }
  if (up && !up_scales) reject("up_scales", "a tensor, since up_weight is given", "none");
  if (!up && up_scales) reject("up_scales", "none without up_weight", "a tensor");

  params_.shape.width = rows / parts;
  check_group_count(x_.name(), params_.shape.tokens, params_.shape.width);
  params_.weight = check_fp8_weight(gate_up, gate_up_scales, rows, k);
  params_.up = up ? check_fp8_weight(up, up_scales, rows, k)
                  : params_.weight.from_block(params_.shape.width / kWeightBlock);
}

void GateUpStage::set_dtype(std::string_view name, int32_t dtype) {
  const bool is_known = dtype > ONEPASS_ABSENT && dtype <= ONEPASS_INT8;
  const auto asked = static_cast<onepass_dtype>(is_known ? dtype : 0);
  if (asked != ONEPASS_FLOAT16 && asked != ONEPASS_BFLOAT16)
    reject(name, "float16 or bfloat16", dtype_name(asked));
  if (quantizes_input() && asked != x_.dtype())
    reject(name, concat(dtype_name(x_.dtype()), ", the type of x"), dtype_name(asked));
  params_.dtype = asked;
}

QuantizeParams GateUpStage::quantize_params(void* scratch) const {
  return {.x = x_.rows(),
          .out = quantized_x_.as_output(scratch),
          .rows = params_.shape.tokens,
          .dtype = x_.dtype()};
}

MatmulParams GateUpStage::matmul_params(const RowOutput& out, void* scratch) const {
  MatmulParams params = params_;
  if (quantizes_input()) params.x = quantized_x_.as_operand(scratch);
  params.out = out;
  return params;
}

void GateUpStage::run_cpu(const RowOutput& out) const {
  std::vector<std::byte> scratch(scratch_bytes());
  if (quantizes_input()) quantize_cpu(quantize_params(scratch.data()));
  matmul_cpu(matmul_params(out, scratch.data()));
}

GateUpStage::Plan GateUpStage::plan(const Gpu& gpu) const {
  Plan plan{.gemm = plan_matmul(shape(), gpu, /*overlaps_previous=*/quantizes_input())};
  if (quantizes_input()) {
    const int groups = shape().tokens * (shape().k / kFp8GroupSize);
    plan.quantize = gpu.accept({.blocks = ceil_div(groups, kQuantizeGroupsPerBlock),
                                .threads = kQuantizeThreads,
                                .makes_room_for_next = shape().tokens <= split_k::kMaxTokens});
  }
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void GateUpStage::run_cuda(const RowOutput& out, const Plan& plan, void* scratch,
                           const MatmulScratch& gemm_scratch, void* stream) const {
  if (quantizes_input()) quantize_cuda(quantize_params(scratch), plan.quantize, stream);
  matmul_cuda(matmul_params(out, scratch), plan.gemm, gemm_scratch, stream);
}
#endif

}  // namespace onepass
