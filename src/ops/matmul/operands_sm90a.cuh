// How both GEMM kernels address their operands and scales.
#pragma once

#include <algorithm>
#include <array>

#include "device/tma_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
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

// The scales of a token or of a weight block, by K block. A token or weight block past the end of
// its matrix gets the last one's scales.
class ScaleRow {
 public:
  ScaleRow() = default;

  __device__ static ScaleRow of_token(const MatmulParams& params, int token) {
    return {params.x, min(token, params.shape.tokens - 1)};
  }

  __device__ static ScaleRow of_weights(const MatmulParams& params, int block, bool is_up) {
    return {is_up ? params.up : params.weight, min(block, params.shape.width / kWeightBlock - 1)};
  }

  __device__ const float* operator[](int k_block) const { return first_ + k_block * stride_; }

 private:
  __device__ ScaleRow(const MatmulOperand& operand, int row)
      : first_(operand.scales.row<const float>(row)), stride_(operand.group_stride) {}

  const float* first_;
  int64_t stride_;
};

}  // namespace onepass
