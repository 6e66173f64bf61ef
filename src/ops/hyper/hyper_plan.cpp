// Chooses hyper_connection's kernels, and fixes their launches.
#include <algorithm>

#include "core/error.h"
#include "core/tensor.h"
#include "ops/hyper/hyper_connection.h"
#include "runtime/finishers.h"

namespace onepass {
namespace {

using Plan = HyperLaunchPlan;

// A block has a group of strips, and fills its multiprocessor. Only the occupancy query at launch
// knows how those are grouped, and so whether all these clusters are resident.
LaunchShape persistent_shape(const HyperPlan& plan, int tokens, const Gpu& gpu) {
  const int clusters =
      std::clamp(gpu.multiprocessors / plan.groups, 1, ceil_div(tokens, Plan::kTileTokens));
  return {.arch = Arch::kSm90a,
          .blocks = int64_t{clusters} * plan.groups,
          .threads = Plan::kPersistentWarps * kWarpSize,
          .cluster_size = plan.groups,
          .shared_bytes = Plan::kPersistentMemoryBytes};
}

// A smaller cluster is no remedy: fewer groups would change the order of the sums, and so the bits.
bool fits(const LaunchShape& shape, const Gpu& gpu) {
  return shape.arch <= gpu.arch && shape.cluster_size <= gpu.largest_cluster &&
         shape.shared_bytes <= gpu.block_shared_bytes;
}

// Whether fetching the projection takes longer than a second read of the streams, from L2.
bool has_few_tokens(const HyperPlan& plan, int tokens) {
  constexpr int kMaxStrips = 1 << 15;  // Of all tokens: 8 MiB of streams.
  constexpr int kMaxTokens = 640;
  return int64_t{tokens} * plan.strips <= kMaxStrips && tokens <= kMaxTokens;
}

size_t partial_sums_bytes(const HyperPlan& plan, int tokens) {
  if (const int64_t limit = kMaxCount / Plan::kStripSums / plan.strips; tokens > limit) {
    reject("streams",
           concat("at most ", limit, " tokens of this width on a GPU without clusters of ",
                  plan.groups, " blocks"),
           tokens, ONEPASS_UNSUPPORTED);
  }
  return sizeof(float) * tokens * plan.strips * Plan::kStripSums;
}

LaunchShape write_shape(const HyperPlan& plan, int tokens) {
  return {.blocks = int64_t{ceil_div(tokens, Plan::kWriteWarps * Plan::kTileTokens)} * plan.strips,
          .threads = Plan::kWriteWarps * kWarpSize,
          .shared_bytes = Plan::kStripProjectionBytes,
          .makes_room_for_next = onepass_dependent_launch()};
}

// Where the block has room, the next write-back's weights get a warp of their own.
LaunchShape read_shape(const HyperPlan& plan, const HyperShape& shape, bool follows_write) {
  const int warps =
      ceil_div(plan.strips * Plan::kStripLanes, kWarpSize) + (shape.logits == kMixLogits ? 1 : 0);
  return {.blocks = shape.tokens,
          .threads = std::min(warps * kWarpSize, Plan::kMaxReadThreads),
          .shared_bytes = Plan::kReadMemoryBytes,
          .overlaps_previous = follows_write,
          .makes_room_for_next = onepass_dependent_launch()};
}

// Any block may come to read a token.
LaunchShape few_tokens_shape(const HyperPlan& plan, const HyperShape& shape) {
  const int tiles = ceil_div(shape.tokens, Plan::kTileTokens);
  return {
      .blocks = plan.strips,
      .threads = std::max(read_shape(plan, shape, false).threads, Plan::kWriteWarps * kWarpSize),
      .shared_bytes = Plan::kFewTokensMemoryBytes + tiles * Plan::kTileStripBytes,
      .makes_room_for_next = onepass_dependent_launch()};
}

// A block fills its multiprocessor, so this looks for the fewest turns over all waves of blocks.
int count_panel_blocks(int panels, int tiles, const Gpu& gpu) {
  constexpr int kMostWaves = 4;
  constexpr int kStartTurns = 3;  // What a block's part of the projection takes to load.
  const auto turns = [&](int blocks) {
    return ceil_div(blocks * panels, gpu.multiprocessors) * (ceil_div(tiles, blocks) + kStartTurns);
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int blocks = std::clamp(waves * gpu.multiprocessors / panels, 1, tiles);
    if (turns(blocks) < turns(best)) best = blocks;
  }
  return best;
}

// The chunks are about equal, so that the last can do with the others' launches.
void plan_panels(Plan& plan, int tokens, const Gpu& gpu) {
  constexpr int kMostWorkspaceBytes = 16 << 20;
  HyperPanels& panels = plan.panels;
  panels.count = ceil_div(plan.strips, HyperPanels::kPanelStrips);
  const int tile_bytes =
      int{sizeof(float)} * (panels.count * HyperPanels::kTileSums + Plan::kTileTokens * kStreams);
  const int tiles = ceil_div(tokens, Plan::kTileTokens);
  panels.chunk_tiles = ceil_div(tiles, ceil_div(tiles, kMostWorkspaceBytes / tile_bytes));
  panels.panel_blocks = count_panel_blocks(panels.count, panels.chunk_tiles, gpu);

  plan.kernel = HyperKernel::kPanels;
  plan.workspace_bytes = static_cast<size_t>(tile_bytes) * panels.chunk_tiles;
  plan.write = gpu.accept({.blocks = int64_t{panels.count} * panels.panel_blocks,
                           .threads = HyperPanels::kPanelStrips * kWarpSize,
                           .shared_bytes = HyperPanels::kWriteMemoryBytes});
  panels.mix = gpu.accept({.blocks = panels.chunk_tiles,
                           .threads = HyperPanels::kMixThreads,
                           .overlaps_previous = true});
  plan.read = gpu.accept({.blocks = int64_t{panels.chunk_tiles} * Plan::kTileTokens,
                          .threads = round_up(plan.strips * Plan::kStripLanes, kWarpSize),
                          .shared_bytes = Plan::kReadMemoryBytes,
                          .overlaps_previous = true});
}

}  // namespace

HyperLaunchPlan plan_hyper_connection(const HyperShape& shape, const Gpu& gpu) {
  Plan plan{};
  plan.strips = ceil_div(shape.width, Plan::kStripColumns);
  plan.groups = ceil_div(plan.strips, Plan::kGroupStrips);

  const bool has_projection = shape.logits > 0;
  const bool is_large = has_projection && !has_few_tokens(plan, shape.tokens);
  if (is_large && gpu.arch != Arch::kSm90a) {
    plan_panels(plan, shape.tokens, gpu);
    return plan;
  }
  if (const LaunchShape persistent = persistent_shape(plan, shape.tokens, gpu);
      is_large && fits(persistent, gpu)) {
    plan.kernel = HyperKernel::kPersistent;
    plan.persistent = gpu.accept(persistent);
    return plan;
  }

  if (has_projection) plan.workspace_bytes = partial_sums_bytes(plan, shape.tokens);
  const bool writes = shape.writes_back || has_projection;
  if (writes && shape.reads && shape.tokens <= std::min(most_finishers(gpu), plan.strips)) {
    plan.kernel = HyperKernel::kFewTokens;
    plan.few_tokens = gpu.accept(few_tokens_shape(plan, shape));
    plan.counter_bytes = sizeof(uint32_t);
    return plan;
  }

  plan.kernel = HyperKernel::kSplit;
  if (writes) plan.write = gpu.accept(write_shape(plan, shape.tokens));
  if (shape.reads) plan.read = gpu.accept(read_shape(plan, shape, writes));
  return plan;
}

}  // namespace onepass
