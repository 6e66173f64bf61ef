// The many-rows core's scheduler: which rows a work tile has, how the producer claims the next one,
// and how it tells the consumers.
#pragma once

#include "ops/attention/common/query_groups.h"
#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/many_rows/config_sm90a.cuh"

namespace onepass {

// A work tile's 64 rows are divided evenly among 2^query_bits queries. Each query uses the first
// `heads` of its rows.
struct WorkRows {
  const AttentionParams& params;
  int batch;
  int first_query;
  int query_bits;
  int first_head;
  int heads;

  [[nodiscard]] __device__ int query(int row) const {
    return first_query + (query_bits == 0 ? 0 : (row << query_bits) / kManyRows);
  }
  [[nodiscard]] __device__ int head(int row) const { return first_head + row_in_query(row); }
  [[nodiscard]] __device__ bool exists(int row) const {
    return row_in_query(row) < heads && (query_bits == 0 || query(row) < params.queries);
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
  [[nodiscard]] __device__ int row_in_query(int row) const {
    return row & ((kManyRows >> query_bits) - 1);
  }
};

// A launch's work tiles: groups of queries if kGrouped, and otherwise the heads of single queries.
template <bool kGrouped>
struct WorkTiles {
  const AttentionParams& params;
  const SplitPlan& plan;
  const QueryGroups& groups;

  // A prompt's later groups have the longer unions. They go first, so that the blocks end together.
  [[nodiscard]] __device__ WorkTile at(int block) const {
    const bool is_reversed = kGrouped && plan.launched_blocks < plan.blocks;
    return WorkTile::of_block(plan, kManyRows, is_reversed ? plan.blocks - 1 - block : block);
  }

  [[nodiscard]] __device__ WorkRows rows(const WorkTile& work) const {
    const auto [batch, index] =
        (kGrouped ? groups.groups_per_batch : groups.queries_per_batch).divide(work.key_set);
    const int query_bits = kGrouped ? groups.query_bits : 0;
    return {params,
            batch,
            index << query_bits,
            query_bits,
            work.kv_head * params.group + work.first_row,
            min(params.group - work.first_row, kManyRows)};
  }

  // Whether another step of the shared gather has the work tile.
  [[nodiscard]] __device__ bool is_left_out(const WorkTile& work) const {
    if constexpr (kGrouped) return groups.states[work.key_set].union_size == GroupState::kNotShared;
    return groups.has_finished(rows(work).batch, rows(work).first_query);
  }

  [[nodiscard]] __device__ bool are_split() const { return plan.splits.value() > 1; }

  __device__ void mark_non_finite(const WorkTile& work) const {
    groups.states[work.key_set].non_finite = 1;
  }
};

// A pipeline of two stages, through which the producer tells the consumers what comes next.
template <typename Memory>
class WorkPipeline {
 public:
  static constexpr int kConsumerWarps = kManyRowsWarps - kWarpgroupWarps;

  // One whole warp calls this. If a single lane waited, the compiler would take the rest of the
  // producer to be divergent, and keep nothing of it in uniform registers.
  __device__ void send(const ScheduledWork& work) {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.work_empty).wait_for_previous(stage_);
    if (lane_index() == 0) memory.work[stage_.slot()] = work;
    PipelineBarriers(memory.work_full).arrive_as_warp(stage_);
    stage_.advance();
  }

  __device__ ScheduledWork receive() {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.work_full).wait(stage_);
    const ScheduledWork& slot = memory.work[stage_.slot()];
    const ScheduledWork work{uniform(slot.block), uniform(slot.tiles), slot.is_bad};
    PipelineBarriers(memory.work_empty).arrive_as_warp(stage_);
    stage_.advance();
    return work;
  }

 private:
  PipelineState stage_{2, 0, 1};
};

// Returns the first of the plan's blocks that nobody has taken, or plan.blocks. The whole producer
// warpgroup calls it. Exactly one claim follows each of the plan's blocks, so the counter wraps
// around to zero at the end of the launch.
template <typename Memory>
__device__ int claim_block(const SplitPlan& plan, uint32_t* counter) {
  if (plan.launched_blocks == plan.blocks) return plan.blocks;
  const bool claims = thread_index() % kWarpgroupSize == 0;
  const uint32_t earlier = claims ? atomicInc(counter, plan.blocks - 1) : 0;
  // After this, nobody uses the previous work tile's SourceScratch.
  named_barrier_sync<kWarpgroupWarps>(kProducerWarpgroup);
  if (claims)
    Memory::get().claimed_block =
        static_cast<int>(min(plan.launched_blocks + earlier, plan.blocks));
  named_barrier_sync<kWarpgroupWarps>(kProducerWarpgroup);
  return uniform(Memory::get().claimed_block);
}

}  // namespace onepass
