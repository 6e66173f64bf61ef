// How a matrix product is cut into blocks.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "runtime/runtime.h"

namespace onepass {

inline constexpr int kWeightBlock = 128;  // The rows of weights that share a scale.

// What a step sums over, of each row: one swizzled panel, and in FP8 one group.
inline constexpr int kStepBytes = 128;

inline constexpr int kMaxStreamTokens = 64;
inline constexpr int kMaxStreamCluster = 8;
inline constexpr int kResidentStreamBlocks = 2;
inline constexpr int kTileBlockTokens = 128;
inline constexpr int kMaxTileCluster = 2;

// The steps of weights that the streaming kernel has room for.
constexpr int weight_stages(int tile_tokens) { return tile_tokens < kMaxStreamTokens ? 6 : 5; }

struct MatmulShape {
  int tokens;
  int width;  // Of the output.
  int depth;  // The summed axis.
  bool is_fp8;
  bool is_gated;

  [[nodiscard]] ONEPASS_INLINE int steps() const {
    return ceil_div(depth, is_fp8 ? kStepBytes : kStepBytes / 2);
  }
};

// With no more weights on their way than memory needs to stay busy, no queue builds up before the
// previous kernel's last accesses, or before this one's inputs. All are in steps.
struct StreamPace {
  static constexpr int kFirstInFlight = 3;  // While the previous kernel may still run.

  int in_flight;
  int lead;  // From the next product's launch to the end. With more, its weights only delay ours.
};

// Two kernels serve a product, and in both a cluster takes a tile of the output at a time.
//
// The streaming kernel's tiles are one block of weights wide, and `splits` blocks share the steps
// of each. The other kernel is persistent. Its tiles take two blocks of weights, a gate's and its
// up's or two neighbours, and each block of a cluster has kTileBlockTokens of their tokens.
struct MatmulPlan {
  bool streams;
  int tile_tokens;
  int token_tiles;
  int column_tiles;
  int splits;
  int cluster_size;
  int64_t blocks;
  StreamPace pace;
};

MatmulPlan plan_matmul(const MatmulShape& shape, const Gpu& gpu);

}  // namespace onepass
