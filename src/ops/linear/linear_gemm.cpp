#include "ops/linear/linear_gemm.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace onepass {
namespace {

// Whether its rows are whole, aligned vectors of 16-bit values, and have one stride.
bool has_regular_out(const Projection& projection) {
  constexpr int kVector = 8;
  const auto& [rows, group_stride] = projection.out;
  return !projection.is_out_float32 && projection.rows % kVector == 0 && rows.has_one_stride() &&
         std::bit_cast<uintptr_t>(rows.data) % 16 == 0 && rows.stride % kVector == 0 &&
         group_stride % kVector == 0;
}

MatmulShape shape_of(const LinearParams& params, const Projection& projection, int tokens) {
  return {.tokens = tokens,
          .width = projection.rows,
          .k = params.k,
          .is_fp8 = true,
          .has_irregular_out = !has_regular_out(projection)};
}

#ifdef ONEPASS_WITH_CUDA
MatmulParams product_of(const LinearParams& params, const Projection& projection, int tokens,
                        int group, int first_token) {
  const BiasedOutput output = projection.output(group, first_token);
  MatmulParams product{.shape = shape_of(params, projection, tokens),
                       .weight = MatmulOperand::of_stack(projection.weight, projection.scales,
                                                         projection.scale_dtype, group),
                       .dtype = params.dtype};
  const bool is_regular = !product.shape.has_irregular_out;
  if (is_regular)
    product.out.values =
        Rows::with_stride(output.rows.row<uint16_t>(first_token), output.rows.stride);
  if (!is_regular || output.bias) product.biased = output;
  return product;
}
#endif

}  // namespace

LinearGemmPlan plan_linear_gemm(const LinearParams& params, const Gpu& gpu) {
  const int chunks = ceil_div(params.tokens, std::max(LinearGemmPlan::kMostCodes / params.k, 1));
  const int tokens = ceil_div(params.tokens, chunks);
  LinearGemmPlan plan{
      .chunk_tokens = tokens,
      .quantized = ScratchRows(tokens, params.k, params.fp8),
      .quantize = gpu.accept({.blocks = tokens, .threads = LinearGemmPlan::kQuantizeThreads})};
  for (int index = 0; index < params.count; ++index) {
    const Projection& projection = params.projections.at(index);
    if (projection.rows == 0) continue;
    const MatmulPlan& product = plan.products.at(index) =
        plan_matmul(shape_of(params, projection, tokens), gpu, /*overlaps_previous=*/true);
    plan.workspace_bytes = std::max(plan.workspace_bytes, product.workspace_bytes);
    plan.counter_bytes = std::max(plan.counter_bytes, product.counter_bytes);
  }
  plan.workspace_bytes += plan.quantized.bytes();
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void linear_gemm_cuda(const LinearParams& params, const LinearGemmPlan& plan,
                      const onepass_context& context) {
  const auto scratch = MatmulScratch::of(context, plan.quantized.bytes());
  const auto run_chunk = [&](int group, int first_token) {
    linear_quantize_cuda(params, group, first_token, plan.quantized.as_output(context.workspace),
                         plan.quantize, context.stream);
    for (int index = 0; index < params.count; ++index) {
      const Projection& projection = params.projections.at(index);
      if (projection.rows == 0) continue;
      MatmulParams product = product_of(params, projection, plan.chunk_tokens, group, first_token);
      product.x = plan.quantized.as_operand(context.workspace);
      matmul_cuda(product, plan.products.at(index), scratch, context.stream);
    }
  };
  // So that one plan serves all chunks, the last may repeat a few tokens of the one before it.
  for (int group = 0; group < params.groups; ++group) {
    for (int first = 0; first < params.tokens; first += plan.chunk_tokens)
      run_chunk(group, std::min(first, params.tokens - plan.chunk_tokens));
  }
}
#endif

}  // namespace onepass
