#include "ops/matmul/matmul_plan.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "onepass/core.h"
#include "runtime/packing.h"

namespace onepass {

int split_k::resident_blocks(int tile_tokens, const Gpu& gpu) {
  constexpr int kReservedBytes = 1024;  // CUDA keeps this much for each thread block.
  return std::clamp(gpu.multiprocessor_shared_bytes / (shared_bytes(tile_tokens) + kReservedBytes),
                    1, kMaxResidentBlocks);
}

namespace {

// ---- Hopper -------------------------------------------------------------------------------------

// `k_blocks` is the length of one split.
split_k::Pacing plan_pacing(int tile_tokens, int k_blocks, bool shares_multiprocessors) {
  constexpr int kFewKBlocks = 8;  // Too few for a queue to build up.
  const int stages = split_k::weight_stages(tile_tokens);
  if (tile_tokens < split_k::kMaxTokens) {
    return {.in_flight = k_blocks <= kFewKBlocks ? stages : 3,
            .lead = std::max(stages, k_blocks / 3)};
  }
  // The largest tiles also load much of x, and take longer over a K block.
  return {.in_flight = shares_multiprocessors ? 2 : 3, .lead = std::max(stages, k_blocks / 6)};
}

MatmulPlan plan_split_k(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  constexpr int kFewestTokens = 8;
  const auto tile_tokens = static_cast<int>(
      std::bit_ceil<unsigned>(std::clamp(shape.tokens, kFewestTokens, split_k::kMaxTokens)));
  const int token_tiles = ceil_div(shape.tokens, tile_tokens);
  const int column_tiles = ceil_div(shape.width, kWeightBlock);
  const int matrices = shape.is_gated ? 2 : 1;
  const int64_t unsplit_blocks = int64_t{token_tiles} * column_tiles * matrices;

  // One block on each multiprocessor keeps memory busy, and leaves room for the next GEMM's. With
  // several token tiles the weights come from L2, faster than one block can use them.
  const int resident = split_k::resident_blocks(tile_tokens, gpu);
  const int wanted_blocks = gpu.multiprocessors * (token_tiles > 1 ? resident : 1);
  // A gate and its up need a cluster of two, however small the limit.
  const int max_cluster =
      std::clamp(gpu.largest_cluster, gpu.require_cluster(matrices), split_k::kMaxCluster);
  const int max_splits = std::min(shape.k_blocks(), max_cluster / matrices);
  auto splits = static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(wanted_blocks / unsplit_blocks, 1, max_splits)));
  // Large clusters leave some multiprocessors unused, which must not cost a second wave.
  const int64_t wave = int64_t{resident} * usable_multiprocessors(gpu, matrices * splits);
  if (splits > 1 && unsplit_blocks * splits > wave) splits /= 2;

  const int64_t blocks = unsplit_blocks * splits;
  return {
      .kernel = MatmulKernel::kSplitK,
      .tile_tokens = tile_tokens,
      .token_tiles = token_tiles,
      .column_tiles = column_tiles,
      .splits = splits,
      .pacing = plan_pacing(tile_tokens, shape.k_blocks() / splits, blocks > gpu.multiprocessors),
      .launch = gpu.accept({.arch = Arch::kSm90a,
                            .blocks = blocks,
                            .threads = split_k::kThreads,
                            .cluster_size = matrices * splits,
                            .shared_bytes = split_k::shared_bytes(tile_tokens),
                            .overlaps_previous = overlaps_previous})};
}

MatmulPlan plan_persistent(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  using persistent::kBlockTokens;
  using persistent::kMaxCluster;
  constexpr int kLeastSplitLength = 8;  // In K blocks. Adding up a tile takes as long as several.
  const int column_tiles = ceil_div(shape.width, (shape.is_gated ? 1 : 2) * kWeightBlock);
  const auto tiles = [&](int cluster_size) {
    return int64_t{ceil_div(shape.tokens, cluster_size * kBlockTokens)} * column_tiles;
  };
  const auto waves = [&](int cluster_size) {
    return ceil_div<int64_t>(tiles(cluster_size), gpu.multiprocessors / cluster_size);
  };
  // Multicasting the weights to a pair saves about a tenth, but its second block may be idle.
  const bool pairs = gpu.largest_cluster >= kMaxCluster && 11 * waves(1) >= 10 * waves(kMaxCluster);
  const int cluster_size = pairs ? kMaxCluster : 1;
  const int room = gpu.multiprocessors / cluster_size;
  const int64_t last_wave = tiles(cluster_size) % room;
  const bool splits = pairs && last_wave > 0 && last_wave * cluster_size <= room &&
                      shape.k_blocks() >= cluster_size * kLeastSplitLength;
  const int64_t whole_tiles = tiles(cluster_size) - (splits ? last_wave : 0);
  const int64_t clusters = std::min<int64_t>(tiles(cluster_size) + (splits ? last_wave : 0), room);
  return {.kernel = MatmulKernel::kPersistent,
          .tile_tokens = cluster_size * kBlockTokens,
          .token_tiles = ceil_div(shape.tokens, cluster_size * kBlockTokens),
          .column_tiles = column_tiles,
          .splits = splits ? cluster_size : 1,
          .whole_tiles = static_cast<int>(whole_tiles),
          .launch = gpu.accept({.arch = Arch::kSm90a,
                                .blocks = clusters * cluster_size,
                                .threads = persistent::kThreads,
                                .cluster_size = cluster_size,
                                .shared_bytes = persistent::shared_bytes(shape.is_gated),
                                .overlaps_previous = overlaps_previous})};
}

MatmulPlan plan_for_hopper(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  // A persistent block does four times the work of a split-K block in under twice the time, but
  // splits K at most in two. It wins once even unsplit blocks would have to share multiprocessors.
  const MatmulPlan split = plan_split_k(shape, gpu, overlaps_previous);
  const bool is_large =
      split.token_tiles > 1 && split.launch.shape().blocks / split.splits > gpu.multiprocessors;
  const bool is_possible = shape.is_fp8 && !shape.has_irregular_out;
  return is_possible && is_large ? plan_persistent(shape, gpu, overlaps_previous) : split;
}

// ---- Other GPUs ---------------------------------------------------------------------------------

Launch accept_tiled(int64_t blocks, const Gpu& gpu, bool overlaps_previous) {
  return gpu.accept({.blocks = blocks,
                     .threads = tiled::kThreads,
                     .shared_bytes = tiled::kPipelineBytes,
                     .overlaps_previous = overlaps_previous});
}

MatmulPlan plan_stream_k(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  using namespace tiled;
  const int largest = shape.is_fp8 && shape.tokens > kSomeTokens ? kMaxTokens : kSomeTokens;
  const int tile_tokens = shape.tokens <= kFewTokens ? kFewTokens : largest;
  const int token_tiles = ceil_div(shape.tokens, tile_tokens);
  const int64_t length = int64_t{shape.weight_blocks()} * shape.k_blocks();
  if (length > INT32_MAX)
    reject("weight", "fewer than 2^31 tiles of 16 KiB", length, ONEPASS_UNSUPPORTED);

  // One block adds up all parts of a tile, so shorter shares would cost more than they save.
  constexpr int kShortShare = 4;
  const int least_share = std::min(shape.k_blocks(), kShortShare);
  const int room = std::min<int>(gpu.multiprocessors, ONEPASS_COUNTER_BYTES / sizeof(uint32_t));
  const int64_t share =
      std::max<int64_t>(ceil_div<int64_t>(length, std::max(room / token_tiles, 1)), least_share);
  const int64_t shares = ceil_div(length, share);
  const int64_t parts = (shares + shape.weight_blocks() - 1) * token_tiles;
  return {.kernel = MatmulKernel::kStreamK,
          .tile_tokens = tile_tokens,
          .token_tiles = token_tiles,
          .column_tiles = ceil_div(shape.width, kWeightBlock),
          .share = static_cast<int>(share),
          .launch = accept_tiled(shares * token_tiles, gpu, overlaps_previous),
          .workspace_bytes = parts * part_bytes(tile_tokens),
          .counter_bytes = shares > 1 ? shares * token_tiles * sizeof(uint32_t) : 0};
}

MatmulPlan plan_tiled(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  const int token_tiles = ceil_div(shape.tokens, tiled::kMaxTokens);
  const int64_t products = int64_t{token_tiles} * shape.weight_blocks();
  const int run_blocks = shape.is_gated ? 2 : tiled::run_blocks(products, shape.k_blocks(), gpu);
  const int column_tiles = ceil_div(shape.weight_blocks(), run_blocks);
  return {.kernel = MatmulKernel::kTiled,
          .tile_tokens = tiled::kMaxTokens,
          .token_tiles = token_tiles,
          .column_tiles = column_tiles,
          .run_blocks = run_blocks,
          .launch = accept_tiled(int64_t{token_tiles} * column_tiles, gpu, overlaps_previous)};
}

// With many tokens, stream-K pays only where whole tiles would leave much of their last wave idle.
MatmulPlan plan_without_wgmma(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  constexpr int kMostWaves = 2;  // This bounds the workspace.
  constexpr int kPartCost = 2;   // In K blocks: the time to store a part and add it again.
  if (!shape.is_fp8 || shape.tokens <= tiled::kSomeTokens)
    return plan_stream_k(shape, gpu, overlaps_previous);
  const MatmulPlan whole = plan_tiled(shape, gpu, overlaps_previous);
  const auto waves = ceil_div<int64_t>(whole.launch.shape().blocks, gpu.multiprocessors);
  if (waves > kMostWaves || whole.token_tiles > gpu.multiprocessors) return whole;
  const MatmulPlan split = plan_stream_k(shape, gpu, overlaps_previous);
  const int parts =
      ceil_div(split.share, shape.k_blocks()) + ceil_div(shape.k_blocks(), split.share);
  const int64_t split_time = split.share + int64_t{kPartCost} * parts;
  return split_time < waves * whole.run_blocks * shape.k_blocks() ? split : whole;
}

}  // namespace

// A long run fills the pipeline less often, but there must be enough runs to balance the GPU.
int tiled::run_blocks(int64_t products, int k_blocks, const Gpu& gpu) {
  constexpr int kLongRun = 32;  // In K blocks.
  constexpr int kLeastWaves = 4;
  const int64_t affordable = products / (int64_t{kLeastWaves} * gpu.multiprocessors);
  return static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(affordable, 1, ceil_div(kLongRun, k_blocks))));
}

MatmulPlan plan_matmul(const MatmulShape& shape, const Gpu& gpu, bool overlaps_previous) {
  return gpu.arch == Arch::kSm90a ? plan_for_hopper(shape, gpu, overlaps_previous)
                                  : plan_without_wgmma(shape, gpu, overlaps_previous);
}

}  // namespace onepass
