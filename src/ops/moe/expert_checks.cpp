#include "ops/moe/expert_checks.h"

#include "core/error.h"
#include "core/formats.h"
#include "math/mxfp4.h"
#include "ops/common/row_output.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

WeightFormat format_of(const Tensor& weight) {
  if (weight.dtype() == ONEPASS_FLOAT8_E4M3) return WeightFormat::kFp8;
  return element_bytes(weight.dtype()) == 1 ? WeightFormat::kMxfp4 : WeightFormat::k16Bit;
}

ExpertWeights check_matrices(const Tensor& weight, const Tensor& scales, const MoeShape& shape,
                             int rows, int columns) {
  const bool is_mxfp4 = shape.format == WeightFormat::kMxfp4;
  if (is_mxfp4 && weight.rank() == 3 && weight.size(2) == columns) {
    reject(weight.name(), concat("MXFP4, with ", columns, " codes in ", columns / 2, " bytes"),
           "a byte for each weight", ONEPASS_UNSUPPORTED);
  }
  weight.expect_shape({shape.experts, rows, is_mxfp4 ? columns / 2 : columns})
      .expect_contiguous_rows()
      .expect_rows_aligned_to(16);
  if (shape.format == WeightFormat::k16Bit) {
    if (scales) reject(scales.name(), "none for 16-bit weights", "a tensor");
  } else if (!scales) {
    reject(scales.name(),
           concat("a tensor, since ", weight.name(), " is ", dtype_name(weight.dtype())), "none");
  } else if (is_mxfp4) {
    scales.expect_dtype({ONEPASS_UINT8})
        .expect_shape({shape.experts, rows, columns / kMxfp4GroupSize})
        .expect_contiguous_rows()
        .expect_rows_aligned_to(4);
  } else {
    expect_block_scale_dtype(scales).expect_shape(
        {shape.experts, rows / kWeightBlock, columns / kFp8GroupSize});
  }
  return {.rows = weight.byte_strided(),
          .scales = scales.byte_strided(),
          .scale_dtype = scales.dtype()};
}

void check_weights(Call& call, const onepass_experts& experts, MoeParams& params) {
  MoeShape& shape = params.shape;
  const Tensor gate_up = call.required("gate_up_weight", experts.gate_up_weight);
  const Tensor down = call.required("down_weight", experts.down_weight);
  gate_up.expect_dtype({params.dtype, ONEPASS_FLOAT8_E4M3, ONEPASS_UINT8, ONEPASS_INT8})
      .expect_shape({kAny, kAny, kAny});
  down.expect_dtype({gate_up.dtype()});
  shape.format = format_of(gate_up);
  shape.experts = gate_up.count(0);
  if (shape.experts == 0) reject(gate_up.name(), "at least 1 expert", 0);
  if (shape.experts > ONEPASS_MAX_EXPERTS) {
    reject(gate_up.name(), concat("at most ", int{ONEPASS_MAX_EXPERTS}, " experts"), shape.experts,
           ONEPASS_UNSUPPORTED);
  }
  if (const int rows = gate_up.count(1); rows == 0 || rows % (2 * kWeightBlock) != 0) {
    reject(gate_up.name(),
           concat("a gate and an up whose width is a positive multiple of ", kWeightBlock),
           concat(rows, " rows for the two"), ONEPASS_UNSUPPORTED);
  }
  shape.width = gate_up.count(1) / 2;
  params.gate_up = check_matrices(gate_up, call.optional("gate_up_scales", experts.gate_up_scales),
                                  shape, 2 * shape.width, shape.hidden);
  params.down = check_matrices(down, call.optional("down_scales", experts.down_scales), shape,
                               shape.hidden, shape.width);
}

}  // namespace

MoeParams check_experts(Call& call, const Tensor& x, const Tensor& x_scales, const Tensor& out,
                        const onepass_experts& experts) {
  MoeParams params{};
  MoeShape& shape = params.shape;
  x.expect_dtype({ONEPASS_FLOAT16, ONEPASS_BFLOAT16, ONEPASS_FLOAT8_E4M3});
  shape.is_x_fp8 = x.dtype() == ONEPASS_FLOAT8_E4M3;
  shape.tokens = x.row_count();
  shape.hidden = x.checked_width(1);
  if (shape.hidden % kFp8GroupSize != 0) {
    reject("x", concat("a hidden size that is a multiple of ", kFp8GroupSize), shape.hidden,
           ONEPASS_UNSUPPORTED);
  }
  if (!shape.is_x_fp8) out.expect_dtype({x.dtype()});
  params.dtype = out.expect_activation_dtype().expect_shape(x.shape()).dtype();
  check_matrix_layout(x);
  check_matrix_layout(out);
  check_weights(call, experts, params);

  if (shape.is_x_fp8 && !x_scales) reject("x_scales", "a tensor, since x is float8_e4m3fn", "none");
  if (!shape.is_x_fp8 && x_scales) reject("x_scales", "none for a 16-bit x", "a tensor");
  if (shape.is_x_fp8 && !shape.is_fp8())
    reject("x", "16 bits, since the weights are not FP8", "float8_e4m3fn", ONEPASS_UNSUPPORTED);
  x_scales.expect_dtype({ONEPASS_FLOAT32}).expect_rows_like(x, shape.hidden / kFp8GroupSize);

  params.x = to_operand(x, x_scales);
  params.out = out.rows();
  params.swiglu = check_swiglu_steps(experts);
  params.fp8 = check_fp8_options(experts.fp8, experts.multiply_by_inverse);
  return params;
}

}  // namespace onepass
