// The GEMM that the fused projections end in: out = x * transpose(weight), in 16 bits or
// block-scaled FP8. A gated GEMM has a second weight, and out is the quantised SwiGLU of the two
// products.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/tensor.h"
#include "core/views.h"
#include "ops/common/row_output.h"
#include "ops/common/swiglu_steps.h"
#include "ops/matmul/biased_output.h"
#include "ops/matmul/block_scales.h"
#include "ops/matmul/matmul_plan.h"

namespace onepass {

// A K-major matrix: each row runs along K.
struct MatmulOperand {
  void* data;
  int64_t pitch;  // In bytes.

  // For FP8: a row of scales for each token, or for each block of kWeightBlock weight rows.
  Rows scales;
  int64_t group_stride;
  onepass_dtype scale_dtype;

  // One FP8 weight of a stack, such as an expert's.
  static MatmulOperand of_stack(const Strided& codes, const Strided& scales,
                                onepass_dtype scale_dtype, int index) {
    const int bytes = scale_bytes(scale_dtype);
    return {.data = codes.at<std::byte>(index, 0),
            .pitch = codes.strides[1],
            .scales = Rows::with_stride(scales.at<std::byte>(index, 0), scales.strides[1] / bytes),
            .group_stride = scales.strides[2] / bytes,
            .scale_dtype = scale_dtype};
  }

  [[nodiscard]] ONEPASS_INLINE ScaleRow token_scales(int token) const {
    return ScaleRow::of(scales.row<const float>(token), ONEPASS_FLOAT32, 0, group_stride);
  }

  [[nodiscard]] ONEPASS_INLINE ScaleRow block_scales(int block) const {
    return ScaleRow::of(scales.data, scale_dtype, block * scales.stride, group_stride);
  }

  [[nodiscard]] MatmulOperand from_block(int block) const {
    MatmulOperand rest = *this;
    rest.data = static_cast<char*>(data) + int64_t{block} * kWeightBlock * pitch;
    rest.scales.data =
        static_cast<char*>(scales.data) + block * scales.stride * scale_bytes(scale_dtype);
    return rest;
  }
};

struct MatmulParams {
  MatmulShape shape;
  MatmulOperand x;
  MatmulOperand weight;
  MatmulOperand up;  // If the shape is gated.
  SwigluSteps swiglu;
  RowOutput out;        // With one stride.
  onepass_dtype dtype;  // What sums are rounded to, and the type of 16-bit operands.

  // Only for linear on CUDA, with a bias or an irregular output. Kernels store through it in place
  // of `out`. The persistent one, whose output is regular, only takes the bias from it.
  BiasedOutput biased;
};

// The workspace and the counters that the plan asks for.
struct MatmulScratch {
  void* parts;
  uint32_t* counters;

  static MatmulScratch of(const onepass_context& context, size_t workspace_offset) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): run_op has checked the workspace.
    return {.parts = static_cast<char*>(context.workspace) + workspace_offset,
            .counters = static_cast<uint32_t*>(context.counters)};
  }
};

// Checks that TMA and 16-byte stores can address the rows of `matrix`.
void check_matrix_layout(const Tensor& matrix);

// Checks the type of an FP8 weight's scales, and returns them.
const Tensor& expect_block_scale_dtype(const Tensor& scales);

// For a checked matrix and, if it is FP8, its scales.
MatmulOperand to_operand(const Tensor& matrix, const Tensor& scales = {});

void matmul_cpu(const MatmulParams& params);
void matmul_cuda(const MatmulParams& params, const MatmulPlan& plan, const MatmulScratch& scratch,
                 void* stream);

// The launchers that matmul_cuda chooses between.
void matmul_split_k_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream);
void matmul_persistent_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream);
void matmul_stream_k_cuda(const MatmulParams& params, const MatmulPlan& plan,
                          const MatmulScratch& scratch, void* stream);
void matmul_tiled_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream);

}  // namespace onepass
