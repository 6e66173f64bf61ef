// linear with more tokens than its own kernels take, where every weight is FP8. The tokens are
// quantised once, into the workspace, and each weight is then a GEMM of src/ops/matmul.
//
// The groups take turns in that workspace. So do the equal *chunks* into which a long call's tokens
// are cut.
#pragma once

#include <array>
#include <cstddef>

#include "ops/linear/linear.h"
#include "ops/matmul/scratch_rows.h"

namespace onepass {

struct LinearGemmPlan {
  static constexpr int kMostCodes = 64 << 20;  // Of a chunk.
  static constexpr int kQuantizeThreads = 128;

  int chunk_tokens;
  ScratchRows quantized;
  Launch quantize;                                           // It has a block for each token.
  std::array<MatmulPlan, ONEPASS_MAX_PROJECTIONS> products;  // Of the weights that have rows.
  size_t workspace_bytes;
  size_t counter_bytes;
};

LinearGemmPlan plan_linear_gemm(const LinearParams& params, const Gpu& gpu);
void linear_gemm_cuda(const LinearParams& params, const LinearGemmPlan& plan,
                      const onepass_context& context);

// Normalises and quantises one group's tokens from `first_token` on.
void linear_quantize_cuda(const LinearParams& params, int group, int first_token,
                          const RowOutput& out, const Launch& planned, void* stream);

}  // namespace onepass
