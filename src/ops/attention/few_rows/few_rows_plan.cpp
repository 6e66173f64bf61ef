#include "ops/attention/few_rows/few_rows_plan.h"

#include <algorithm>

#include "runtime/packing.h"

namespace onepass {
namespace {

// This many work tiles cannot fill the GPU with one cluster each.
constexpr int kFewWorkTiles = 4;
constexpr int kMaxClusters = 8;  // The merge through the workspace takes this many in one round.

// The merge through the workspace costs as much as several key tiles, so each KV split needs that
// many to gain from it.
constexpr int kTilesWorthAWorkspaceMerge = 4;

// Two fragments halve the traffic in keys. While the GPU has room to spare, one is quicker: the
// work of a step and of the merge is spread over twice the blocks.
int choose_row_fragments(const AttentionWork& work) {
  const int64_t tiles_of_one =
      int64_t{work.key_sets} * ceil_div(work.rows_per_set, kRowsPerFragment);
  return work.rows_per_set <= kRowsPerFragment || tiles_of_one <= kFewWorkTiles ? 1 : 2;
}

// A block on every other multiprocessor already saturates memory.
int choose_clusters(int work_tiles, int cluster_size, int max_splits, const Gpu& gpu) {
  const int blocks = work_tiles * cluster_size;
  if (blocks >= gpu.multiprocessors / 2 - kMaxClusterSize) return 1;
  const int fitting = usable_multiprocessors(gpu, kMaxClusterSize) / blocks;
  const int worthwhile = max_splits / (cluster_size * kTilesWorthAWorkspaceMerge);
  return std::clamp(std::min(fitting, worthwhile), 1, kMaxClusters);
}

struct Splits {
  int clusters;
  int cluster_size;
};

// `places` are the blocks that the GPU should hold at once.
Splits split_into_clusters(const AttentionWork& work, int work_tiles, int places, const Gpu& gpu) {
  const int most =
      std::min({places / work_tiles, work.max_splits, kMaxClusterSize, gpu.largest_cluster});
  int cluster_size = 1;
  while (2 * cluster_size <= most) cluster_size *= 2;
  const int clusters = choose_clusters(work_tiles, cluster_size, work.max_splits, gpu);
  if (work.fills_multiprocessor && cluster_size > 2 &&
      work_tiles * cluster_size > 2 * usable_multiprocessors(gpu, cluster_size))
    return {.clusters = clusters * cluster_size / 2, .cluster_size = 2};
  return {.clusters = clusters, .cluster_size = cluster_size};
}

// Any number of splits will do here, and a few cost as much to merge as a few dozen. Beyond that, a
// second block on each multiprocessor adds more to the merge than it saves.
Splits split_without_clusters(const AttentionWork& work, int work_tiles, int places,
                              const Gpu& gpu) {
  constexpr int kCheapSplits = 32;
  constexpr int kMostSplits = 64;
  const int fitting =
      std::max(std::min(places / work_tiles, kCheapSplits), gpu.multiprocessors / work_tiles);
  const int worthwhile = work.max_splits > kTilesWorthAWorkspaceMerge ? work.max_splits / 2 : 1;
  return {.clusters = std::clamp(std::min(fitting, worthwhile), 1, kMostSplits), .cluster_size = 1};
}

// How many blocks a multiprocessor's shared memory holds. The driver keeps 1 KB for each.
int fitting_blocks(const FewRowsLayout& layout, const AttentionWork& work, const Gpu& gpu) {
  constexpr int kReservedBytes = 1 << 10;
  return gpu.multiprocessor_shared_bytes / (layout.total_bytes(work.source_bytes) + kReservedBytes);
}

// The same if it has the fewest stages.
int most_fitting_blocks(FewRowsLayout layout, const AttentionWork& work, const Gpu& gpu) {
  layout.dropped_stages = layout.most_stages() - 1;
  return fitting_blocks(layout, work, gpu);
}

// A second block keeps as many keys in flight as a second stage does, and also hides the first
// one's scan, products and merge. So stages get the room that is left after two blocks, if the
// launch has them. Hopper's kernels always have all stages; see device/stages.cuh.
int choose_dropped_stages(FewRowsLayout layout, const AttentionWork& work, int blocks,
                          const Gpu& gpu) {
  if (gpu.arch == Arch::kSm90a) return 0;
  const int wanted =
      std::min(blocks > gpu.multiprocessors ? 2 : 1, most_fitting_blocks(layout, work, gpu));
  while (fitting_blocks(layout, work, gpu) < wanted) ++layout.dropped_stages;
  return layout.dropped_stages;
}

// FP8 rows are bound by instructions, and each warp of a team repeats its softmax. Smaller teams
// have more to merge, though, and no registers for a second fragment. KV splits that outnumber the
// multiprocessors are bound by memory instead.
bool prefers_wide_slices(const AttentionWork& work, int work_tiles, int splits, const Gpu& gpu) {
  constexpr int kLeastWork = 24;  // As a multiple of the least that a split may have.
  return work.format != ONEPASS_ROWS_PLAIN && work.rows_per_set <= kRowsPerFragment &&
         work.max_splits >= kLeastWork * splits &&
         (splits == 1 || work_tiles * splits <= gpu.multiprocessors);
}

}  // namespace

SplitPlan plan_few_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu) {
  const int row_fragments = choose_row_fragments(work);
  const int rows = row_fragments * kRowsPerFragment;
  const int row_tiles = ceil_div(work.rows_per_set, rows);
  const int work_tiles = work.key_sets * row_tiles;

  FewRowsLayout layout{.sizes = params.sizes,
                       .rows = rows,
                       .values_in_keys = work.values_in_keys,
                       .format = work.format,
                       .quantized = work.quantized};
  const int places = gpu.multiprocessors * std::min(work.blocks_per_multiprocessor,
                                                    most_fitting_blocks(layout, work, gpu));
  const auto [clusters, cluster_size] = gpu.arch >= Arch::kSm90
                                            ? split_into_clusters(work, work_tiles, places, gpu)
                                            : split_without_clusters(work, work_tiles, places, gpu);
  const int blocks = work_tiles * clusters * cluster_size;
  layout.wide_slices = prefers_wide_slices(work, work_tiles, clusters * cluster_size, gpu);
  layout.dropped_stages = choose_dropped_stages(layout, work, blocks, gpu);

  const size_t merged_tiles = clusters > 1 ? work_tiles : 0;
  return {.row_fragments = row_fragments,
          .row_tiles = Divisor(row_tiles),
          .splits = Divisor(clusters * cluster_size),
          .cluster_size = Divisor(cluster_size),
          .kv_heads = Divisor(params.kv_heads),
          .group = Divisor(params.group),
          .clusters = clusters,
          .blocks = blocks,
          .launched_blocks = blocks,
          .shared_bytes = layout.total_bytes(work.source_bytes),
          .values_in_keys = work.values_in_keys,
          .wide_slices = layout.wide_slices,
          .stages = static_cast<uint8_t>(layout.stages()),
          .workspace_bytes =
              merged_tiles * clusters * cluster_result_bytes(layout.rows, params.sizes.value),
          .counter_bytes = merged_tiles * cluster_size * sizeof(uint32_t)};
}

LaunchShape few_rows_shape(const SplitPlan& plan) {
  return {.blocks = plan.blocks,
          .threads = kFewRowsThreads,
          .cluster_size = plan.cluster_size.value(),
          .shared_bytes = plan.shared_bytes};
}

}  // namespace onepass
