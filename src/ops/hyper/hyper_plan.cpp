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

}  // namespace

HyperLaunchPlan plan_hyper_connection(const HyperShape& shape, const Gpu& gpu) {
  Plan plan{};
  plan.strips = ceil_div(shape.width, Plan::kStripColumns);
  plan.groups = ceil_div(plan.strips, Plan::kGroupStrips);

  const bool has_projection = shape.logits > 0;
  if (const LaunchShape persistent = persistent_shape(plan, shape.tokens, gpu);
      has_projection && !has_few_tokens(plan, shape.tokens) && fits(persistent, gpu)) {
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
