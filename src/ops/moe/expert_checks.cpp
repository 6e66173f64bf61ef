#include "ops/moe/expert_checks.h"

#include <cstddef>
#include <cstdint>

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
        .expect_contiguous_rows();
    // Kernels copy the aligned words that hold a row, of which none may start before the tensor.
    if (reinterpret_cast<uintptr_t>(scales.data()) % 4 != 0)
      reject(scales.name(), "an address that is a multiple of 4 bytes", scales.data());
  } else {
    expect_block_scale_dtype(scales).expect_shape(
        {shape.experts, rows / kWeightBlock, columns / kFp8GroupSize});
  }
  return {.rows = weight.byte_strided(),
          .scales = scales.byte_strided(),
          .scale_dtype = scales.dtype()};
}

void check_bias(const Tensor& bias, const MoeParams& params, int rows, ExpertWeights& weights) {
  if (bias && params.shape.is_fp8())
    reject(bias.name(), "none, since the weights are FP8", "a tensor", ONEPASS_UNSUPPORTED);
  bias.expect_dtype({ONEPASS_FLOAT32, params.dtype}).expect_shape({params.shape.experts, rows});
  weights.biases = bias.byte_strided();
  weights.bias_dtype = bias.dtype();
}

// The rows `first`, `first + step` and so on of each matrix. In FP8 they are whole weight blocks.
ExpertWeights slice_rows(ExpertWeights weights, const MoeShape& shape, int first, int step) {
  const auto slice = [step](Strided& tensor, int start) {
    if (tensor.data == nullptr) return;
    tensor.data = tensor.at<std::byte>(0, start);
    tensor.strides[1] *= step;
  };
  slice(weights.rows, first);
  slice(weights.scales, shape.is_fp8() ? first / kWeightBlock : first);
  slice(weights.biases, first);
  return weights;
}

void check_sizes(const Tensor& gate_up, const MoeShape& shape) {
  const int multiple = shape.is_fp8() ? kFp8GroupSize : kFp8GroupSize / 2;
  const auto rule = [&] {
    return concat("multiple of ", multiple, shape.is_fp8() ? " in FP8" : "");
  };
  if (shape.hidden % multiple != 0)
    reject("x", concat("a hidden size that is a ", rule()), shape.hidden, ONEPASS_UNSUPPORTED);
  if (const int rows = gate_up.count(1); rows == 0 || rows % (2 * multiple) != 0) {
    reject(gate_up.name(), concat("a gate and an up whose width is a positive ", rule()),
           concat(rows, " rows for the two"), ONEPASS_UNSUPPORTED);
  }
}

void check_weights(Call& call, const ExpertArgs& args, MoeParams& params) {
  const onepass_experts& experts = *args.experts;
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
  check_sizes(gate_up, shape);
  shape.width = gate_up.count(1) / 2;
  if (args.interleaved && shape.is_fp8())
    reject("interleaved", "false, since the weights are FP8", "true", ONEPASS_UNSUPPORTED);

  ExpertWeights both =
      check_matrices(gate_up, call.optional("gate_up_scales", experts.gate_up_scales), shape,
                     2 * shape.width, shape.hidden);
  check_bias(call.optional("gate_up_bias", *args.gate_up_bias), params, 2 * shape.width, both);
  const int step = args.interleaved ? 2 : 1;
  params.gate = slice_rows(both, shape, 0, step);
  params.up = slice_rows(both, shape, args.interleaved ? 1 : shape.width, step);
  params.down = check_matrices(down, call.optional("down_scales", experts.down_scales), shape,
                               shape.hidden, shape.width);
  check_bias(call.optional("down_bias", *args.down_bias), params, shape.hidden, params.down);
}

}  // namespace

MoeParams check_experts(Call& call, const Tensor& x, const Tensor& x_scales, const Tensor& out,
                        const ExpertArgs& args) {
  const onepass_experts& experts = *args.experts;
  MoeParams params{};
  MoeShape& shape = params.shape;
  x.expect_dtype({ONEPASS_FLOAT16, ONEPASS_BFLOAT16, ONEPASS_FLOAT8_E4M3});
  shape.is_x_fp8 = x.dtype() == ONEPASS_FLOAT8_E4M3;
  shape.tokens = x.row_count();
  shape.hidden = x.checked_width(1);
  if (!shape.is_x_fp8) out.expect_dtype({x.dtype()});
  params.dtype = out.expect_activation_dtype().expect_shape(x.shape()).dtype();
  check_matrix_layout(x);
  check_matrix_layout(out);
  check_weights(call, args, params);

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
