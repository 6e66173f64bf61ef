// The matrix product that the fused projections end in: out = x * transpose(weight), in 16 bits or
// block-scaled FP8. With a second weight, out is the quantised SwiGLU of the two products.
#pragma once

#include <cstdint>

#include "core/tensor.h"
#include "core/views.h"
#include "ops/common/row_output.h"
#include "ops/common/swiglu_steps.h"
#include "ops/matmul/matmul_plan.h"

namespace onepass {

// A matrix whose rows run along the summed axis.
struct MatmulOperand {
  void* data;
  int64_t pitch;  // In bytes.

  // For FP8: a row of scales for each token, or for each block of kWeightBlock weight rows.
  Rows scales;
  int64_t group_stride;

  [[nodiscard]] MatmulOperand from_block(int block) const {
    MatmulOperand rest = *this;
    rest.data = static_cast<char*>(data) + int64_t{block} * kWeightBlock * pitch;
    rest.scales.data = scales.row<float>(block);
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
};

// Checks that TMA and 16-byte stores can address the rows of `matrix`.
void check_matrix_layout(const Tensor& matrix);

// For a checked matrix and, if it is FP8, its scales.
MatmulOperand to_operand(const Tensor& matrix, const Tensor& scales = {});

void matmul_cpu(const MatmulParams& params);

// With `overlaps_previous`, the stream's previous kernel belongs to the same call.
void matmul_cuda(const MatmulParams& params, const MatmulPlan& plan, bool overlaps_previous,
                 void* stream);

// The two kernels behind it.
void matmul_stream_cuda(const MatmulParams& params, const MatmulPlan& plan, bool overlaps_previous,
                        void* stream);
void matmul_tiles_cuda(const MatmulParams& params, const MatmulPlan& plan, bool overlaps_previous,
                       void* stream);

}  // namespace onepass
