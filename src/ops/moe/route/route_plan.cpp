#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "ops/moe/route/route.h"
#include "runtime/finishers.h"

namespace onepass {
namespace {

// A multiprocessor's time follows the bytes that it loads, so this evens those out.
int count_splits(int most, int tiles, const Gpu& gpu) {
  constexpr int kMostWaves = 4;
  const auto waves = [&](int splits) { return ceil_div(tiles * splits, gpu.multiprocessors); };
  int best = 1;
  for (int splits = 2; splits <= most && waves(splits) <= kMostWaves; ++splits) {
    if (waves(splits) * best < waves(best) * splits) best = splits;
  }
  return best;
}

RoutePlan plan_few_tokens(const RouteShape& shape, const Gpu& gpu) {
  using namespace few_tokens;
  const int chunk = std::min(shape.tokens, kChunkTokens);
  const int token_tiles = ceil_div(chunk, kTokens);
  const int expert_tiles = ceil_div(shape.experts, kExperts);
  const int most_splits = std::min(ceil_div(shape.hidden, kWarps * kStepColumns), kMaxSplits);
  const int splits = count_splits(most_splits, token_tiles * expert_tiles, gpu);
  const auto launch_for = [&](int tokens) {
    return gpu.accept({.blocks = int64_t{ceil_div(tokens, kTokens)} * expert_tiles * splits,
                       .threads = (kWarps + 1) * kWarpSize});
  };
  const int finishers = std::min(most_finishers(gpu), expert_tiles * splits);
  const size_t row_bytes = sizeof(float) * lane_experts(shape.experts) * kWarpSize;
  return {.kernel = RouteKernel::kFewTokens,
          .expert_tiles = expert_tiles,
          .splits = splits,
          .finishers = finishers,
          .launch = launch_for(chunk),
          .last = launch_for((shape.tokens - 1) % kChunkTokens + 1),
          .workspace_bytes = row_bytes * chunk * splits,
          .counter_bytes = sizeof(uint32_t) * token_tiles};
}

// Returns nothing if the GPU cannot run that kernel, with clusters of the size that the experts
// need.
std::optional<RoutePlan> plan_many_tokens(const RouteShape& shape, const Gpu& gpu) {
  using namespace many_tokens;
  const bool is_one_tile = shape.experts <= kMaxTileExperts;
  const int tile_experts =
      is_one_tile ? std::min(round_up(shape.experts, 128), kMaxTileExperts) : 256;
  const auto expert_tiles =
      static_cast<int>(std::bit_ceil<unsigned>(ceil_div(shape.experts, tile_experts)));
  if (kSharedBytes > gpu.block_shared_bytes || expert_tiles > gpu.largest_cluster)
    return std::nullopt;

  // A cluster lies within one GPC, so wide ones cannot count on the last quarter of the GPU.
  const int64_t token_tiles = ceil_div(shape.tokens, kTokens);
  const auto fits = [&](int cluster) {
    const int room = cluster > 2 ? gpu.multiprocessors * 3 / 4 : gpu.multiprocessors;
    return cluster <= std::min(kMaxCluster, gpu.largest_cluster) && token_tiles * cluster <= room;
  };
  int splits = 1;
  while (2 * splits * kKBlockColumns <= shape.hidden && fits(2 * splits * expert_tiles))
    splits *= 2;
  return RoutePlan{.kernel = RouteKernel::kManyTokens,
                   .tile_experts = tile_experts,
                   .expert_tiles = expert_tiles,
                   .splits = splits,
                   .launch = gpu.accept({.arch = Arch::kSm90a,
                                         .blocks = token_tiles * expert_tiles * splits,
                                         .threads = kWarps * kWarpSize,
                                         .cluster_size = expert_tiles * splits,
                                         .shared_bytes = kSharedBytes})};
}

// The chunks are about equal, so that the last can do with the others' launches.
RoutePlan plan_tiled(const RouteShape& shape, const Gpu& gpu) {
  using namespace route_tiles;
  constexpr int kMostBlocks = 512;  // Their sums are 24 MiB.
  constexpr int kLeastSplitColumns = 8 * kKBlockColumns;
  const int expert_tiles = ceil_div(shape.experts, kExperts);
  const int all_tiles = ceil_div(shape.tokens, kTokens);
  const int token_tiles = ceil_div(all_tiles, ceil_div(all_tiles, kMostBlocks / expert_tiles));
  const int tiles = token_tiles * expert_tiles;
  const int most_splits =
      std::min({shape.hidden / kLeastSplitColumns, kMostBlocks / tiles, kMaxSplits});
  const int splits = count_splits(most_splits, tiles, gpu);
  const int chunk = std::min(token_tiles * kTokens, shape.tokens);
  return {.kernel = RouteKernel::kTiled,
          .expert_tiles = expert_tiles,
          .splits = splits,
          .chunk_tokens = chunk,
          .launch = gpu.accept({.blocks = int64_t{tiles} * splits,
                                .threads = kWarps * kWarpSize,
                                .shared_bytes = kSharedBytes}),
          .select = gpu.accept({.blocks = ceil_div(chunk, kWarps),
                                .threads = kWarps * kWarpSize,
                                .overlaps_previous = true}),
          .workspace_bytes = sizeof(float) * chunk * splits * expert_tiles * kExperts};
}

}  // namespace

RoutePlan plan_route(const RouteShape& shape, const Gpu& gpu) {
  constexpr int kMostFewTokens = 256;
  if (shape.tokens > kMostFewTokens && !shape.is_weight_float32) {
    if (gpu.arch != Arch::kSm90a) return plan_tiled(shape, gpu);
    if (const std::optional<RoutePlan> plan = plan_many_tokens(shape, gpu)) return *plan;
  }
  return plan_few_tokens(shape, gpu);
}

}  // namespace onepass
