// The items of the many-rows core: which rows they have, and how a block comes by the next.
#pragma once

#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gather/gather_plan.h"
#include "ops/attention/many_rows/many_rows_memory_sm90a.cuh"

namespace onepass {

// The 64 rows are dealt evenly to 2^query_bits queries, each of which uses the first `heads`.
struct ItemRows {
  const AttentionParams& params;
  int batch;
  int first_query;
  int query_bits;
  int first_head;
  int heads;

  [[nodiscard]] __device__ int query(int row) const {
    return first_query + (query_bits == 0 ? 0 : (row << query_bits) / kManyRows);
  }
  [[nodiscard]] __device__ int head(int row) const { return first_head + place_in_query(row); }
  [[nodiscard]] __device__ bool exists(int row) const {
    return place_in_query(row) < heads && (query_bits == 0 || query(row) < params.queries);
  }

  // No later row exists.
  [[nodiscard]] __device__ int end() const { return kManyRows - (kManyRows >> query_bits) + heads; }

  template <typename Element>
  [[nodiscard]] __device__ Element* in(const Strided& tensor, int row) const {
    return tensor.at<Element>(batch, query(row), head(row));
  }

  [[nodiscard]] __device__ float sink(int row) const {
    return params.sinks && exists(row) ? load_float(params.sinks, head(row)) : -kInfinity;
  }

 private:
  [[nodiscard]] __device__ int place_in_query(int row) const {
    return row & ((kManyRows >> query_bits) - 1);
  }
};

// A launch's items: groups of queries if kShares, and otherwise single ones.
template <bool kShares>
struct ManyRowsItems {
  const AttentionParams& params;
  const SplitPlan& plan;
  const QueryGroups& groups;

  [[nodiscard]] __device__ WorkTile at(int block) const {
    return WorkTile::of_block(plan, kManyRows, block);
  }

  [[nodiscard]] __device__ ItemRows rows(const WorkTile& item) const {
    const auto [batch, place] =
        (kShares ? groups.groups_per_batch : groups.queries_per_batch).divide(item.key_set);
    const int query_bits = kShares ? groups.query_bits : 0;
    return {params,
            batch,
            place << query_bits,
            query_bits,
            item.kv_head * params.group + item.first_row,
            min(params.group - item.first_row, kManyRows)};
  }

  [[nodiscard]] __device__ bool is_left_out(const WorkTile& item) const {
    if constexpr (kShares) return groups.states[item.key_set].union_size == GroupState::kNotShared;
    return groups.has_finished(rows(item).batch, rows(item).first_query);
  }

  [[nodiscard]] __device__ bool are_split() const { return plan.splits.value() > 1; }

  __device__ void spoil(const WorkTile& item) const { groups.states[item.key_set].spoiled = 1; }
};

// The gather warpgroup tells the others which item comes next.
template <typename Memory>
class ItemPost {
 public:
  static constexpr int kReaders = kManyRowsWarps - kWarpgroupWarps;

  __device__ void send(const PostedItem& item) {
    Memory& memory = Memory::get();
    if (thread_index() % kWarpgroupSize == 0) {
      PipelineBarriers(memory.taken).wait_for_previous(ring_);
      memory.items[ring_.slot()] = item;
      PipelineBarriers(memory.posted)[ring_.slot()].arrive();
    }
    __syncwarp();
    ring_.advance();
  }

  __device__ PostedItem receive() {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.posted).wait(ring_);
    const PostedItem& slot = memory.items[ring_.slot()];
    const PostedItem item{uniform(slot.block), uniform(slot.tiles), slot.is_bad};
    PipelineBarriers(memory.taken).arrive_as_warp(ring_);
    ring_.advance();
    return item;
  }

 private:
  PipelineState ring_{2, 0, 1};
};

// For the gather warpgroup: the first of the plan's blocks that nobody has taken. Each of those is
// followed by one claim, which leaves the counter at zero.
template <typename Memory>
__device__ int claim_block(const SplitPlan& plan, uint32_t* counter) {
  if (plan.launched_blocks == plan.blocks) return plan.blocks;
  const bool claims = thread_index() % kWarpgroupSize == 0;
  const uint32_t earlier = claims ? atomicInc(counter, plan.blocks - 1) : 0;
  named_barrier_sync<kWarpgroupWarps>(
      kGatherWarpgroup);  // Nobody uses the last item's scratch any more.
  if (claims)
    Memory::get().claimed_block =
        static_cast<int>(min(plan.launched_blocks + earlier, plan.blocks));
  named_barrier_sync<kWarpgroupWarps>(kGatherWarpgroup);
  return uniform(Memory::get().claimed_block);
}

}  // namespace onepass
