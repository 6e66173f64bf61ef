// gqa for many new tokens, on wgmma.
//
// A block stays for item after item. One warpgroup finds those and loads their keys and values, and
// runs ahead of the two that hold the rows.
#pragma once

#include "device/launch.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/prefill_keys_sm90a.cuh"
#include "ops/attention/gqa/prefill_merge_sm90a.cuh"
#include "ops/attention/gqa/prefill_products_sm90a.cuh"
#include "ops/attention/gqa/prefill_schedule_sm90a.cuh"
#include "ops/attention/gqa/variants.h"

namespace onepass {

inline constexpr int kPrefillThreads = kPrefillWarps * kWarpSize;

// Takes its 16 rows through each item: queries, products, any merge, and output.
template <typename Variant>
class RowWarp {
  static constexpr int kSize = Variant::kSize;

 public:
  __device__ RowWarp(const GqaParams& params, const PrefillPlan& plan, MergeScratch scratch,
                     int warp)
      : params_(params),
        plan_(plan),
        scratch_(scratch),
        warp_(warp),
        stage_(Memory::first_stage()) {
    if (warpgroup() == 1) turns(/*has_both=*/true).pass();
  }

  __device__ __forceinline__ void run(const PrefillItem& item) {
    const Rows rows(params_, plan_, item, warp_);
    const int steps = uniform(item.steps);
    const bool has_both = Rows::kShared || uniform(item.rows) > PrefillShape::kWarpgroupRows;
    if (warpgroup() == 1 && !has_both) return skip(steps);

    typename Rows::Sums sums;
    PrefillSoftmax softmax;
    if (steps > 0) {
      if constexpr (Rows::kShared) named_barrier_sync<kRowWarps>(kAllRowsTeam);
      const float factor = rows.stage_queries();
      publish_queries();
      Products(rows, turns(has_both), stage_, sums, softmax)
          .run(params_, item, rows.score_factors(factor));
      if constexpr (Rows::kShared) named_barrier_sync<kRowWarps>(kAllRowsTeam);
    } else {
      sums = {};
    }
    if (uniform(item.shares) > 1) [[unlikely]] {
      const ShareMerge<kSize> merge(scratch_, item, warpgroup());
      if (!merge.run(sums, softmax, rows.first() < uniform(item.rows))) return;
    }
    rows.store(sums, softmax);
  }

 private:
  using Memory = PrefillMemory<Variant>;
  using Rows = PrefillRows<Variant>;
  using Products = ItemProducts<Variant>;

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

  // Where the softmax takes longer than the products, turns would only cost time.
  [[nodiscard]] __device__ WarpgroupTurns turns(bool has_both) const {
    return {warpgroup(), has_both && kSize > 64 && params_.attention.softcap == 0};
  }

  __device__ void publish_queries() const {
    if constexpr (Products::kQueriesInRegisters) {
      __syncwarp();
    } else {
      fence_async_proxy();
      Rows::kShared ? named_barrier_sync<kRowWarps>(kAllRowsTeam)
                    : named_barrier_sync<kWarpgroupWarps>(warpgroup());
    }
  }

  __device__ void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      for (const Operand operand : {Operand::kKeys, Operand::kValues}) {
        Memory::loads(operand).wait(stage_);
        __syncwarp();
        release_tile<Memory>(operand, stage_);
      }
    }
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  MergeScratch scratch_;
  int warp_;
  PipelineState stage_;
};

// One loader also finds each next item. It claims that as late as still hides the search and the
// queries' trip to L2, since an early claim unbalances the blocks.
template <typename Variant>
__device__ void load_items(const PrefillSchedule<Variant>& schedule, TileLoader<Variant> loader,
                           bool schedules) {
  constexpr int kStepsAhead = 2;
  using Memory = PrefillMemory<Variant>;
  if (schedules) {
    schedule.survey();
    schedule.post(Memory::first_item(), /*is_first=*/true);
  }
  wait_for_previous_launch();
  Memory::for_each_item([&](const PrefillItem& item, PipelineState next) {
    next.advance();
#pragma unroll 1
    for (int late = 0; late < 2; ++late) {  // A loop, so that the loader is compiled once.
      const int steps = uniform(item.steps);
      const int early = min(max(steps - kStepsAhead, 1), steps);
      loader.load(item, late == 0 ? 0 : early, late == 0 ? early : steps);
      if (late == 0 && schedules) schedule.post(next, /*is_first=*/false);
    }
  });
  wait_for_all_copies();
}

// A bad request has no items. The row warps see to it while they wait for their first.
template <typename T>
__device__ void spoil_bad_requests(const GqaParams& params, const PrefillPlan& plan, int warp) {
  const int requests = params.attention.batch;
#pragma unroll 1
  for (int first = (block_index() * kRowWarps + warp) * kWarpSize; first < requests;
       first += plan.blocks * kRowWarps * kWarpSize) {
    const int own = first + lane_index();
    uint32_t bad =
        ballot(own < requests && params.request(own, ReportBadValue{params.log}).is_bad());
    while (bad != 0) spoil_results<T>(params, params.request(first + pop_lowest_bit(bad)), 0, 1);
  }
}

template <typename Variant>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    gqa_prefill(const __grid_constant__ PrefillPlan plan, MergeScratch scratch,
                const __grid_constant__ GqaParams params, const __grid_constant__ CacheMaps maps) {
  using Memory = PrefillMemory<Variant>;
  static_assert(sizeof(Memory) <= kMaxSharedBytes);
  // A thread starts with 168 registers. Widening gets those that would hold the queries.
  constexpr int kRowRegisters = Variant::kQuantized && Variant::kSize <= 128 ? 208 : 224;
  constexpr int kLoaderRegisters = 3 * 168 - 2 * kRowRegisters;
  // After the append pass, only the loaders wait.
  if (!params.has.new_keys) wait_for_previous_launch();
  allow_next_launch();
  Memory::initialize_barriers();

  const int warp = uniform_warp_index();
  if (warp < kRowWarps) {
    grow_registers_to<kRowRegisters>();
    spoil_bad_requests<typename Variant::T>(params, plan, warp);
    RowWarp<Variant> rows(params, plan, scratch, warp);
    Memory::for_each_item([&](const PrefillItem& item, const PipelineState&) { rows.run(item); });
  } else {
    shrink_registers_to<kLoaderRegisters>();
    auto* counters = reinterpret_cast<PrefillCounters*>(scratch.counters);
    load_items<Variant>({params, plan, maps.alignment, counters}, {params, maps, warp - kRowWarps},
                        warp == kPrefillWarps - 1);
  }
}

template <bool kQuantized>
void launch_gqa_prefill(const GqaParams& params, const PrefillPlan& plan,
                        const onepass_context& context) {
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    using Variant = PrefillVariant<T, kSize, kQuantized>;
    const CacheMaps maps = kQuantized ? CacheMaps{.alignment = 1}
                                      : CacheMaps::of(params, TileLoader<Variant>::kPartKeys);
    const LaunchShape shape{.blocks = plan.blocks,
                            .threads = kPrefillThreads,
                            .shared_bytes = sizeof(PrefillMemory<Variant>),
                            .overlaps_previous = params.has.new_keys};
    launch<gqa_prefill<Variant>>(shape, context.stream, plan, MergeScratch::of(context), params,
                                 maps);
  });
}

}  // namespace onepass
