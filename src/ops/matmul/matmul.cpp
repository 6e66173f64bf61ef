#include "ops/matmul/matmul.h"

#include "core/error.h"
#include "core/formats.h"
#include "runtime/targets.h"

namespace onepass {

void check_matrix_layout(const Tensor& matrix) {
  if (!matrix || matrix.empty()) return;
  matrix.expect_contiguous_rows().expect_rows_aligned_to(16);
  if (!matrix.rows().has_one_stride()) {
    reject(
        matrix.name(), "leading axes that reduce to one stride",
        concat("shape ", list_text(matrix.shape()), " and strides ", list_text(matrix.strides())));
  }
}

const Tensor& expect_block_scale_dtype(const Tensor& scales) {
  return scales.expect_dtype({ONEPASS_FLOAT32, ONEPASS_BFLOAT16, ONEPASS_UINT8});
}

MatmulOperand to_operand(const Tensor& matrix, const Tensor& scales) {
  return {.data = matrix.data(),
          .pitch = matrix.rows().stride * element_bytes(matrix.dtype()),
          .scales = scales.rows(),
          .group_stride = scales ? scales.stride(-1) : 0,
          .scale_dtype = scales.dtype()};
}

#ifdef ONEPASS_WITH_CUDA
void matmul_cuda(const MatmulParams& params, const MatmulPlan& plan, const MatmulScratch& scratch,
                 void* stream) {
  switch (plan.kernel) {
    case MatmulKernel::kSplitK:
      if_built<Suffix::kSm90a, matmul_split_k_cuda>(params, plan, stream);
      break;
    case MatmulKernel::kPersistent:
      if_built<Suffix::kSm90a, matmul_persistent_cuda>(params, plan, stream);
      break;
    case MatmulKernel::kStreamK:
      if_built<Suffix::kSm80, matmul_stream_k_cuda>(params, plan, scratch, stream);
      break;
    case MatmulKernel::kTiled:
      if_built<Suffix::kSm80, matmul_tiled_cuda>(params, plan, stream);
      break;
  }
}
#endif

}  // namespace onepass
