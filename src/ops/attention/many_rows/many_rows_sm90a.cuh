// Attention for 64 query rows over scattered keys, on wgmma.
//
// A block is a pipeline of four warpgroups. One gathers tiles of keys, one turns each into weights,
// and two add the weighted values to half of the output's channels each. The block stays for item
// after item, so that one's output leaves while the next one's queries and keys arrive.
//
// An item's *source* has keys at the places from 0 on:
//   int count(scratch)             of the places, or kBadCount; a whole warpgroup calls it
//   auto seek(place, bool wanted)  starts the loads that identify a key
//   auto find(sought)              has the member `key`, and starts any loads that need it
//   FoundKey finish(found)
//   FoundRow locate(key)           with no body for kNoKey
#pragma once

#include "device/launch.cuh"
#include "ops/attention/many_rows/many_rows_gather_sm90a.cuh"
#include "ops/attention/many_rows/many_rows_scores_sm90a.cuh"
#include "ops/attention/many_rows/many_rows_values_sm90a.cuh"

namespace onepass {

inline constexpr int kManyRowsThreads = kManyRowsWarps * kWarpSize;

// From a source that has met a bad value. The item's results are then NaN.
inline constexpr int kBadCount = -1;

// Query is the type of q and out.
template <typename T, int kKeySize, onepass_row_format kFormat, bool kShares,
          Bias kBias = Bias::kNone, typename Query = T>
class ManyRowsAttention {
 public:
  using Memory = ManyRowsMemory<kKeySize, kFormat, kBias>;
  static_assert(sizeof(Memory) <= kMaxSharedBytes);

  __device__ ManyRowsAttention(const AttentionParams& params, const SplitPlan& plan,
                               const QueryGroups& groups, MergeScratch scratch)
      : items_{params, plan, groups}, scratch_(scratch) {}

  // source_of(item, rows) gives an item's source. One thread calls report(query, head, highest
  // score, sum) for each row.
  template <typename SourceOf, typename Report = IgnoreTotals>
  __device__ void run(SourceOf source_of, Report report = {}) const {
    initialize_barriers();
    const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
    const int warp = uniform_warp_index() % kWarpgroupWarps;
    if (warpgroup == kGatherWarpgroup) {
      shrink_registers_to<kGatherRegisters>();
      gather(warp, source_of);
    } else if (warpgroup == kScoreWarpgroup) {
      shrink_registers_to<kScoreRegisters>();
      score(warp, report);
    } else {
      grow_registers_to<kValueRegisters>();
      sum_values(warpgroup, warp, report);
    }
  }

 private:
  using Gatherer = TileGatherer<Memory, kFormat>;
  using Sums = ValueSums<T, Query, Memory>;
  using Post = ItemPost<Memory>;

  // FP8 rows pass through the gather warps' registers.
  static constexpr int kValueRegisters = 160;
  static constexpr int kScoreRegisters = kFormat == ONEPASS_ROWS_PLAIN ? 80 : 72;
  static constexpr int kGatherRegisters =
      512 - kValueWarpgroups * kValueRegisters - kScoreRegisters;

  __device__ static void initialize_barriers() {
    set_up_barriers([] {
      const Memory& memory = Memory::get();
      initialize_pipeline(memory.gathered, Gatherer::kArrivals);
      initialize_pipeline(memory.consumed, Sums::kWarps);
      initialize_pipeline(memory.posted, 1);
      initialize_pipeline(memory.taken, Post::kReaders);
      initialize_pipeline(memory.weighed, kWarpgroupWarps);
    });
    __syncthreads();
  }

  template <typename SourceOf>
  __device__ void gather(int warp, SourceOf source_of) const {
    const SplitPlan& plan = items_.plan;
    Gatherer gatherer(warp);
    Post post;
    for (int block = block_index(); block < plan.blocks;
         block = claim_block<Memory>(plan, scratch_.counters)) {
      const WorkTile item = items_.at(block);
      if (items_.is_left_out(item)) continue;
      const ItemRows rows = items_.rows(item);
      prefetch_queries(rows);
      auto source = source_of(item, rows);  // NOLINT(misc-const-correctness): count may change it.

      // A split with no keys takes one tile that hides them all.
      const int count = source.count(Memory::get().scratch);
      const int all = ceil_div(count, Memory::kKeys);
      const int each = max(plan.splits.divide(all + plan.splits.value() - 1).quotient, 1);
      const int tiles = max(min(each, all - item.split * each), 1);
      post.send({block, tiles, count == kBadCount});
      // Sorted lists sweep the cache. Each wave starts at the end that the last one left in L2.
      const bool backwards = block / plan.launched_blocks % 2 != 0;
      gatherer.run(source, item.split * each, tiles, backwards);
    }
    post.send({});
    wait_for_all_copies();
  }

  __device__ static void prefetch_queries(const ItemRows& rows) {
    const int row = thread_index() % kManyRows;
    if (!rows.exists(row)) return;
    constexpr int kLineChannels = 128 / sizeof(Query);
    const auto* query = rows.in<const Query>(rows.params.q, row);
    for (int line = thread_index() / kManyRows % 2; line < kKeySize / kLineChannels; line += 2)
      prefetch_to_l2(query + line * kLineChannels);
  }

  template <typename Report>
  __device__ void score(int warp, Report report) const {
    TileScorer<T, Query, Memory> scorer(warp);
    Post post;
    for (PostedItem next = post.receive(); next.tiles > 0; next = post.receive())
      scorer.run(items_.rows(items_.at(next.block)), next, items_.are_split(), report);
  }

  template <typename Report>
  __device__ void sum_values(int warpgroup, int warp, Report report) const {
    Sums sums(warpgroup, warp);
    Post post;
    for (PostedItem next = post.receive(); next.tiles > 0; next = post.receive()) {
      sums.add_tiles(next.tiles);
      const WorkTile item = items_.at(next.block);
      if (kShares && !sums.are_finite()) items_.spoil(item);
      if (items_.are_split())
        return sums.merge(items_.rows(item), items_.plan, scratch_, item, report);
      sums.store(items_.rows(item));
    }
  }

  ManyRowsItems<kShares> items_;
  MergeScratch scratch_;
};

// The kernel takes the plan, the scratch memory, and then `arguments`.
template <auto kKernel, typename Core, typename... Arguments>
void launch_many_rows(const SplitPlan& plan, const onepass_context& context,
                      const Arguments&... arguments) {
  const LaunchShape shape{.blocks = plan.launched_blocks,
                          .threads = kManyRowsThreads,
                          .cluster_size = plan.cluster_size.value(),
                          .shared_bytes = sizeof(typename Core::Memory)};
  launch<kKernel>(shape, context.stream, plan, MergeScratch::of(context), arguments...);
}

// Calls body<T, kKeySize>() for 16-bit rows. Only groups take the core at a head size of 256.
template <bool kShares, typename Body>
void with_many_rows_variant(const AttentionParams& params, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    const auto with_size = [&]<int kKeySize>() { body.template operator()<T, kKeySize>(); };
    if constexpr (kShares) {
      with_constant<256, 512, 576>(params.sizes.key, with_size);
    } else {
      with_constant<512, 576>(params.sizes.key, with_size);
    }
  });
}

}  // namespace onepass
