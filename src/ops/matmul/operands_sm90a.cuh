// How both GEMM kernels address their operands and scales.
#pragma once

#include <algorithm>
#include <array>

#include "device/tma_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/matmul/block_scales.cuh"
#include "ops/matmul/matmul.h"
#include "runtime/tensor_map.h"

namespace onepass {

inline constexpr int kWgmmasPerKBlock = kKBlockBytes / 32;

// TMA takes FP8 values two at a time, as 16-bit elements. Rows past a matrix's end arrive as zeros.
struct OperandMaps {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap up;

  static OperandMaps of(const MatmulParams& params, int box_tokens) {
    const MatmulShape& shape = params.shape;
    const auto map = [&](const MatmulOperand& operand, int rows, int box_rows) {
      return make_tensor_map({operand.data, {0, 0, operand.pitch}},
                             {1, 1, rows, shape.is_fp8 ? shape.k / 2 : shape.k},
                             {.rows = box_rows});
    };
    return {.x = map(params.x, shape.tokens, box_tokens),
            .weight = map(params.weight, shape.width, kWeightBlock),
            .up = shape.is_gated ? map(params.up, shape.width, kWeightBlock) : CUtensorMap{}};
  }

  [[nodiscard]] __device__ const CUtensorMap& weights(bool is_up) const {
    return is_up ? up : weight;
  }

  __device__ static TmaCoordinates coordinates(int row, int k_block) {
    return {0, 0, row, k_block * kPanelChannels};
  }
};

// A token or a weight block past the end of its matrix gets the last one's scales.
__device__ inline ScaleRow token_scales(const MatmulParams& params, int token) {
  return params.x.token_scales(min(token, params.shape.tokens - 1));
}

__device__ inline ScaleRow weight_scales(const MatmulParams& params, int block, bool is_up) {
  const MatmulOperand& weights = is_up ? params.up : params.weight;
  return weights.block_scales(min(block, (params.shape.width - 1) / kWeightBlock));
}

// A lane's arrival, once its copies have ended. Only an ordinary arrival publishes the plain stores
// of copy_scale(). The copies then add one arrival to the count, and make that one themselves.
__device__ inline void arrive_after_scales(Mbarrier full, onepass_dtype dtype) {
  if (is_narrow(dtype)) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(full.address) : "memory");
    full.arrive();
  } else {
    full.arrive_after_copies();
  }
}

}  // namespace onepass
