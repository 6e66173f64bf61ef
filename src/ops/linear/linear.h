// The checked form of linear, its plan and its backends.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "core/views.h"
#include "math/fp8.h"
#include "onepass/linear.h"
#include "ops/common/row_norm.h"
#include "ops/matmul/biased_output.h"
#include "ops/matmul/block_scales.h"
#include "ops/matmul/matmul_plan.h"
#include "ops/matmul/warp_tile.h"
#include "runtime/gpu.h"

namespace onepass {

// Rows by token and group.
struct GroupedRows {
  Rows tokens;
  int64_t group_stride;

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE T* row(int token, int group) const {
    return tokens.row<T>(token) + group * group_stride;
  }
};

struct Projection {
  Strided weight;  // [group, row]
  Strided scales;  // [group, block of rows, block of columns], in bytes.
  FloatArray bias;
  int64_t bias_stride;  // From group to group.
  GroupedRows out;
  int rows;
  onepass_dtype weight_dtype;
  onepass_dtype scale_dtype;
  bool is_out_float32;

  [[nodiscard]] ONEPASS_INLINE bool is_fp8() const { return weight_dtype == ONEPASS_FLOAT8_E4M3; }

  [[nodiscard]] ONEPASS_INLINE ScaleRow scales_of(int group, int row) const {
    return {scales.at<const std::byte>(group, row / kWeightBlock), scales.strides[2], scale_dtype};
  }

  [[nodiscard]] ONEPASS_INLINE BiasedOutput output(int group, int first_token = 0) const {
    Rows own = out.tokens;
    own.data = static_cast<char*>(own.data) + group * out.group_stride * (is_out_float32 ? 4 : 2);
    return {.rows = own,
            .first_row = first_token,
            .bias = bias.from(group * bias_stride),
            .is_float32 = is_out_float32};
  }
};

struct LinearParams {
  GroupedRows x;
  RowNorm norm;
  Fp8Options fp8;
  int tokens;
  int groups;
  int k;
  int count;  // Of projections.
  onepass_dtype dtype;
  std::array<Projection, ONEPASS_MAX_PROJECTIONS> projections;
};

enum class LinearKernel : uint8_t {
  kFewTokens,  // A block's warps have the parts of K, and each prepares its own tokens.
  kSplitK,     // A cluster's blocks have the parts.
  kPrepared,   // A block's warps have the parts, and an earlier kernel prepares the tokens.
};

// A block's shape and its shared memory: each token's inverse RMS, each warp's scales of FP8
// weights, each team's items, and then the slots of the rings. A slot has one stage of every warp,
// so that a short K can do without the last slots. See product.cuh and token_items.cuh.
struct LinearLayout {
  static constexpr int kWarps = 8;  // At most.
  static constexpr int kParts = 8;
  static constexpr int kTurnBytes = kParts * kWarpTileRowBytes;  // Of a row of weights.

  // The padding after an item spreads the items over the banks, and holds an FP8 item's scale.
  static constexpr int kItemBytes = kWarpTileRowBytes + 16;

  // Within half of a multiprocessor, the next kernel can load its weights while this one runs. The
  // deep rings fit half of Hopper's, and the shallow ones half of any.
  static constexpr int kDeepStages = 6;
  static constexpr int kShallowStages = 2;

  static constexpr int kMostPreparedTiles = 4;  // Of tokens. More would not fit a warp's registers.

  LinearKernel kernel;
  int row_tiles;    // Of a warp.
  int token_tiles;  // Of 8 tokens.
  int stages;

  ONEPASS_INLINE static constexpr LinearLayout few_tokens(int stages) {
    return {LinearKernel::kFewTokens, 1, 1, stages};
  }
  ONEPASS_INLINE static constexpr LinearLayout split_k(int row_tiles, int token_tiles) {
    return {LinearKernel::kSplitK, row_tiles, token_tiles, 4 / row_tiles};
  }
  ONEPASS_INLINE static constexpr LinearLayout prepared(int token_tiles) {
    return {LinearKernel::kPrepared, 2, token_tiles, 2};
  }

  [[nodiscard]] ONEPASS_INLINE constexpr bool is_cluster() const {
    return kernel == LinearKernel::kSplitK;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int tokens() const { return token_tiles * 8; }
  [[nodiscard]] ONEPASS_INLINE constexpr int warp_rows() const { return row_tiles * kWarpTileRows; }
  [[nodiscard]] ONEPASS_INLINE constexpr int rows() const {
    return is_cluster() ? kWarps * warp_rows() : warp_rows();
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int items() const {
    if (kernel == LinearKernel::kPrepared) return 0;
    return is_cluster() ? 256 : 8;
  }

  [[nodiscard]] ONEPASS_INLINE static constexpr int scales_offset(int warp) {
    return ONEPASS_MAX_LINEAR_TOKENS * int{sizeof(float)} + warp * 32;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int items_offset(int warp) const {
    return scales_offset(kWarps) + (is_cluster() ? 0 : warp * items() * kItemBytes);
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int slot_bytes() const {
    return kWarps * row_tiles * kWarpTileBytes;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int stage_offset(int slot, int warp) const {
    return items_offset(kWarps - 1) + items() * kItemBytes + slot * slot_bytes() +
           warp * row_tiles * kWarpTileBytes;
  }

  // In floats, from token to token of a cluster's block. The padding spreads them over the banks.
  [[nodiscard]] ONEPASS_INLINE constexpr int sums_pitch() const { return rows() + 4; }
};

// The part of the plan that the kernels read. A block, or a cluster, multiplies some rows of one
// projection, in one group, by some of the tokens.
struct LinearSchedule {
  struct RowBlocks {
    int first;
    Divisor in_group;
    int rows;  // Of each.
  };

  std::array<RowBlocks, ONEPASS_MAX_PROJECTIONS> blocks;
  Divisor token_blocks;
};

// The first launch of LinearKernel::kPrepared. It converts the tokens once for each type of weight.
struct LinearPreparation {
  static constexpr LinearLayout kLayout = LinearLayout::few_tokens(0);
  static constexpr int kTypes = 3;
  static constexpr int kTileBytes = 8 * (kWarpTileRowBytes + sizeof(float));

  ONEPASS_INLINE static constexpr int type_of(int element_bytes) { return element_bytes / 2; }

  // Its rows are the turns of K. Only the first projection of each type has any.
  LinearSchedule schedule;
  std::array<int64_t, kTypes> first_tiles;  // In the workspace.
  Launch launch;
};

struct LinearPlan {
  LinearSchedule schedule;
  LinearLayout layout;
  Launch launch;
  LinearPreparation preparation;
  size_t workspace_bytes;
  size_t counter_bytes;
};

LinearPlan plan_linear(const LinearParams& params, const Gpu& gpu);

void linear_cpu(const LinearParams& params);
void linear_few_tokens_cuda(const LinearParams& params, const LinearPlan& plan, void* stream);
void linear_prepared_cuda(const LinearParams& params, const LinearPlan& plan,
                          const onepass_context& context);
void linear_split_k_cuda(const LinearParams& params, const LinearPlan& plan, void* stream);

}  // namespace onepass
