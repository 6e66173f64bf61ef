// Chooses a GEMM's kernel, tiles and launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kWeightBlock = 128;  // The rows of weights that share a scale.

// A K block is the part of each row that one pipeline stage holds: one swizzled panel, and in FP8
// one scale group.
inline constexpr int kKBlockBytes = 128;

// A weight block's rows in one K block.
inline constexpr int kWeightTileBytes = kWeightBlock * kKBlockBytes;

struct MatmulShape {
  int tokens;  // M.
  int width;   // N, of the output.
  int k;
  bool is_fp8;
  bool is_gated;
  bool has_irregular_out;  // TMA and 16-byte stores cannot write it.

  [[nodiscard]] ONEPASS_INLINE int k_blocks() const {
    return ceil_div(k, is_fp8 ? kKBlockBytes : kKBlockBytes / 2);
  }

  // Of both matrices, if there are two.
  [[nodiscard]] ONEPASS_INLINE int weight_blocks() const {
    return ceil_div(width, kWeightBlock) * (is_gated ? 2 : 1);
  }
};

// A tile is one weight block wide, and the thread blocks of a cluster divide its K blocks.
namespace split_k {

inline constexpr int kThreads = 320;
inline constexpr int kMaxTokens = 64;  // Of a tile.
inline constexpr int kMaxCluster = 8;
inline constexpr int kMaxResidentBlocks = 2;  // On a multiprocessor.

constexpr int weight_stages(int tile_tokens) { return tile_tokens < kMaxTokens ? 6 : 5; }

// Inputs come from L2, so their pipeline is the shorter one where shared memory is scarce.
constexpr int input_stages(int tile_tokens) { return tile_tokens <= 16 ? 6 : 3; }

constexpr int shared_bytes(int tile_tokens) {
  const int weight_stage = kWeightTileBytes + 16;                 // With two mbarriers.
  const int input_stage = tile_tokens * (kKBlockBytes + 4) + 16;  // With scales and an mbarrier.
  return round_up(
      weight_stages(tile_tokens) * weight_stage + input_stages(tile_tokens) * input_stage, 16);
}

// How many thread blocks the plan counts on a multiprocessor to hold.
int resident_blocks(int tile_tokens, const Gpu& gpu);

// Limits the weight loads in flight to what keeps memory busy. More would only queue up ahead of
// the previous kernel's last accesses, or of this kernel's inputs. All counts are in K blocks.
struct Pacing {
  static constexpr int kFirstInFlight = 3;  // While the previous kernel may still run.

  int in_flight;

  // The next kernel may start this long before the main loop ends. Any earlier, and its weights
  // would only delay this kernel's.
  int lead;
};

}  // namespace split_k

// A tile is two weight blocks wide: a gate's and its up's, or two neighbours. The thread blocks of
// a cluster divide its tokens. Where the last wave would leave half of the clusters idle, each
// takes the tokens of one block instead, and divides their K blocks. Such a tile is *split*.
namespace persistent {

inline constexpr int kThreads = 384;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kBlockTokens = 128;  // Of a thread block.
inline constexpr int kMaxCluster = 2;

// An ungated tile's output is four times the size, and staging it takes the room of a stage.
constexpr int pipeline_stages(bool is_gated) { return is_gated ? 4 : 3; }

constexpr int shared_bytes(bool is_gated) {
  const int operands = kBlockTokens * kKBlockBytes + 2 * kWeightTileBytes;
  const int scales_and_mbarriers = (kBlockTokens + 2) * 4 + 16;
  const int staging = kBlockTokens * kWeightBlock * (is_gated ? 1 : 4);
  return round_up(pipeline_stages(is_gated) * (operands + scales_and_mbarriers) + staging, 1024);
}

}  // namespace persistent

// The kernels of every GPU but Hopper. A thread block multiplies a tile of tokens by a *run* of
// weight blocks, and has a multiprocessor to itself.
namespace tiled {

inline constexpr int kThreads = 256;
inline constexpr int kPipelineBytes = 98 << 10;

// The sizes of a tile.
inline constexpr int kFewTokens = 16;
inline constexpr int kSomeTokens = 64;
inline constexpr int kMaxTokens = 128;

// Of one weight block's partial sums, in the stream-K kernel's workspace.
constexpr size_t part_bytes(int tile_tokens) { return sizeof(float) * kWeightBlock * tile_tokens; }

// The weight blocks in a run of an ungated product. `products` counts all pairs of a weight block
// and a tile of tokens.
int run_blocks(int64_t products, int k_blocks, const Gpu& gpu);

}  // namespace tiled

// The first two are Hopper's.
enum class MatmulKernel : uint8_t { kSplitK, kPersistent, kStreamK, kTiled };

// In Hopper's kernels, a cluster computes one tile of the output at a time.
struct MatmulPlan {
  MatmulKernel kernel;
  int tile_tokens;
  int token_tiles;
  int column_tiles;
  int splits;              // Of K, on Hopper.
  int whole_tiles;         // For kPersistent only: how many tiles come before those that are split.
  split_k::Pacing pacing;  // For kSplitK only.
  int share;               // For kStreamK only: the K blocks that a thread block takes.
  int run_blocks;          // For kTiled only.
  Launch launch;
  size_t workspace_bytes;
  size_t counter_bytes;
};

// With `overlaps_previous`, the stream's previous kernel belongs to the same call.
MatmulPlan plan_matmul(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous);

}  // namespace onepass
