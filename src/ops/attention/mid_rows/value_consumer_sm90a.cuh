// The mid-rows core's value consumer, which computes O += V^T P^T and stores it. It follows the
// stages from the first boundary to the last. mainloop_sm90a.cuh has a table of its barriers.
#pragma once

#include <cstdint>
#include <span>

#include "ops/attention/mid_rows/products_sm90a.cuh"

namespace onepass::mid_rows {

template <typename Memory>
class ValueConsumer {
 public:
  __device__ ValueConsumer(const AttentionParams& params, const SplitPlan& plan, int warp)
      : params_(params), plan_(plan), warp_(warp) {}

  // It leaves a split's partial result as ClusterMerge expects it. Returns whether there was any
  // work.
  __device__ __forceinline__ bool run() {
    wait_for_stage();
    int block = Memory::header(stage_.slot()).next_block;
    const bool has_work = block != StageHeader::kNoBlock;
    release_stage();
    while (block != StageHeader::kNoBlock) {
      Output<kRows> output{};
#pragma unroll
      for (auto& channels : output) pin(std::span(channels));
      add_tiles(output);
      const int next_block = Memory::header(stage_.slot()).next_block;
      apply_factors(output);
      release_stage();
      if (plan_.splits.value() > 1) {
        store_partials(output);
      } else {
        store(output, WorkRows<kRows>(params_, plan_, block));
      }
      block = next_block;
    }
    return has_work;
  }

 private:
  static constexpr int kRows = Memory::kRows;

  __device__ void wait_for_stage() const {
    PipelineBarriers(Memory::get().probabilities_full).wait(buffer_);
  }

  // Returns at a boundary.
  __device__ __forceinline__ void add_tiles(Output<kRows>& output) {
    const Memory& memory = Memory::get();
    for (;;) {
      wait_for_stage();
      const int keys = memory.headers[stage_.slot()].keys;
      const int has_new_factors = memory.factors[buffer_.slot()].are_new;
      fence_async_proxy();  // For P.
      if (!any_lane(keys > 0)) return;
      if (any_lane(has_new_factors != 0)) apply_factors(output);
      multiply_values<Memory>(output, Memory::stage(stage_.slot()), warp_, buffer_.slot());
      release_stage();
    }
  }

  __device__ void release_stage() {
    PipelineBarriers(Memory::get().stage_empty).arrive_as_warp(stage_);
    stage_.advance();
    buffer_.advance();
  }

  __device__ __forceinline__ void apply_factors(Output<kRows>& output) const {
#pragma unroll
    for (int step = 0; step < 2 * kGroups; ++step) {
      const PerQuery<kRows> factors =
          Memory::get().factors[buffer_.slot()].by_group[step / 2 % Memory::kScaleGroups].own();
#pragma unroll
      for (int e = 0; e < kRows / 2; ++e) output[step][e / 4][e % 4] *= factors[query_of(e)];
    }
  }

  // Stores the lane's pairs of adjacent channels of one of its queries, through store(place, pair).
  template <typename Pair, typename Store>
  __device__ __forceinline__ void store_pairs(const Output<kRows>& output, int query, Pair* row,
                                              Store store) const {
    Pair* const first = row + (warp_ * 16 + late_lane_index() / 4);
#pragma unroll
    for (int step = 0; step < 2 * kGroups; ++step) {
      const FragmentC& own = output[step][query / 2];
      store(first + (step / 2 * kGroupChannels / 2 + step % 2 * 8),
            float2{own[query % 2], own[query % 2 + 2]});
    }
  }

  // Eight lanes fill a sector, so the output needs no staging.
  __device__ __forceinline__ void store(const Output<kRows>& output,
                                        const WorkRows<kRows>& rows) const {
#pragma unroll
    for (int query = 0; query < kRows / 4; ++query) {
      const int row = not_negative(opaque(lane_query_row(query)));
      if (row >= rows.heads) continue;
      auto* out = reinterpret_cast<uint32_t*>(rows.template in<BFloat16>(params_.out, row));
      store_pairs(output, query, out, [](uint32_t* place, float2 pair) {
        __stcs(place, pack_pair<BFloat16>(pair.x, pair.y));
      });
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_partials(const Output<kRows>& output) const {
    named_barrier_sync<kWarpgroupWarps>(kValueWarpgroup);  // Nobody reads a stage any more.
#pragma unroll
    for (int query = 0; query < kRows / 4; ++query) {
      const int row = not_negative(opaque(lane_query_row(query)));
      auto* partial = dynamic_shared<float2>(row * partial_pitch(kMaxValueSize));
      store_pairs(output, query, partial, [](float2* place, float2 pair) { *place = pair; });
      if (thread_index() < 4) partial[kMaxValueSize / 2] = Memory::get().totals[row];
    }
  }

  const AttentionParams& params_;
  const SplitPlan& plan_;
  int warp_;
  PipelineState stage_{Memory::kStages, 0, 1};
  PipelineState buffer_{2, 0, 1};
};

}  // namespace onepass::mid_rows
