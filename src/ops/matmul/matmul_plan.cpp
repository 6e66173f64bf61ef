#include "ops/matmul/matmul_plan.h"

#include <algorithm>
#include <bit>
#include "runtime/packing.h"

namespace onepass {
namespace {

StreamPace plan_pace(const MatmulShape& shape, const MatmulPlan& plan, const Gpu& gpu) {
  constexpr int kFewSteps = 8;  // Too few for a queue to build up.
  const int stages = weight_stages(plan.tile_tokens);
  const int steps = shape.steps() / plan.splits;
  if (plan.tile_tokens < kMaxStreamTokens)
    return {.in_flight = steps <= kFewSteps ? stages : 3, .lead = std::max(stages, steps / 3)};
  // The widest tiles also load much of x, and take longer over a step.
  return {.in_flight = plan.blocks > gpu.multiprocessors ? 2 : 3,
          .lead = std::max(stages, steps / 6)};
}

MatmulPlan plan_stream(const MatmulShape& shape, const Gpu& gpu) {
  constexpr int kFewestTokens = 8;
  const auto tile_tokens = static_cast<int>(
      std::bit_ceil<unsigned>(std::clamp(shape.tokens, kFewestTokens, kMaxStreamTokens)));
  MatmulPlan plan{.streams = true,
                  .tile_tokens = tile_tokens,
                  .token_tiles = ceil_div(shape.tokens, tile_tokens),
                  .column_tiles = ceil_div(shape.width, kWeightBlock)};
  const int matrices = shape.is_gated ? 2 : 1;
  const int64_t unsplit = int64_t{plan.token_tiles} * plan.column_tiles * matrices;

  // One block a multiprocessor keeps memory busy, and leaves room for the next product's. Weights
  // that come from L2 arrive faster than it can use them.
  const int places = gpu.multiprocessors * (plan.token_tiles > 1 ? kResidentStreamBlocks : 1);
  // A gate and its up meet in a cluster, however small the limit.
  const int most_blocks =
      std::clamp(gpu.largest_cluster, gpu.require_cluster(matrices), kMaxStreamCluster);
  const int most_splits = std::min(shape.steps(), most_blocks / matrices);
  plan.splits = static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(places / unsplit, 1, most_splits)));
  if (plan.splits > 1 &&
      unsplit * plan.splits >
          kResidentStreamBlocks * int64_t{usable_multiprocessors(gpu, matrices * plan.splits)})
    plan.splits /= 2;
  plan.cluster_size = matrices * plan.splits;
  plan.blocks = unsplit * plan.splits;
  plan.pace = plan_pace(shape, plan, gpu);
  return plan;
}

MatmulPlan plan_tiles(const MatmulShape& shape, const Gpu& gpu) {
  const int column_tiles = ceil_div(shape.width, (shape.is_gated ? 1 : 2) * kWeightBlock);
  const auto tiles = [&](int cluster_size) {
    return int64_t{ceil_div(shape.tokens, cluster_size * kTileBlockTokens)} * column_tiles;
  };
  const auto waves = [&](int cluster_size) {
    return ceil_div<int64_t>(tiles(cluster_size), gpu.multiprocessors / cluster_size);
  };
  // A pair loads its weights once, which is worth about a tenth, but its second block may be idle.
  const bool pairs =
      gpu.largest_cluster >= kMaxTileCluster && 11 * waves(1) >= 10 * waves(kMaxTileCluster);
  const int cluster_size = pairs ? kMaxTileCluster : 1;
  const int64_t clusters =
      std::min<int64_t>(tiles(cluster_size), gpu.multiprocessors / cluster_size);
  return {.streams = false,
          .tile_tokens = cluster_size * kTileBlockTokens,
          .token_tiles = ceil_div(shape.tokens, cluster_size * kTileBlockTokens),
          .column_tiles = column_tiles,
          .splits = 1,
          .cluster_size = cluster_size,
          .blocks = clusters * cluster_size};
}

}  // namespace

MatmulPlan plan_matmul(const MatmulShape& shape, const Gpu& gpu) {
  // Large tiles are four times the work for under twice the time, but cannot be split. They win
  // once the small ones would have to share multiprocessors.
  const MatmulPlan stream = plan_stream(shape, gpu);
  const bool is_crowded =
      stream.token_tiles > 1 && stream.blocks / stream.splits > gpu.multiprocessors;
  return shape.is_fp8 && is_crowded ? plan_tiles(shape, gpu) : stream;
}

}  // namespace onepass
