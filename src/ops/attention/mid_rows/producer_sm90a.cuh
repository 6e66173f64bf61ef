// The mid-rows core's producer, which copies rows and queries into the stages as they are.
// mainloop_sm90a.cuh has a table of its barriers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/attention/mid_rows/config_sm90a.cuh"

namespace onepass::mid_rows {

template <typename Memory>
class Producer {
 public:
  using Rows = WorkRows<Memory::kRows>;

  __device__ explicit Producer(int warp) : warp_(warp) {}

  __device__ void prefetch_queries(const AttentionParams& params, const Rows& rows) const {
    if (copies_query(rows))
      prefetch_bulk(rows.template in<const BFloat16>(params.q, own_query()), kQueryBytes,
                    L2Policy::kNormal);
  }

  __device__ void send_boundary(const AttentionParams& params, const Rows& rows,
                                StageHeader header) {
    const Mbarrier full = acquire_stage(header);
    const bool copies = copies_query(rows);
    if (copies) {
      bulk_load(Memory::stage(stage_.slot()) + own_query() * kQueryPitch,
                rows.template in<const BFloat16>(params.q, own_query()), kQueryBytes, full);
    }
    commit_stage(__popc(ballot(copies)) * kQueryBytes);
  }

  __device__ void send_last_boundary(bool was_bad) {
    acquire_stage({.next_block = StageHeader::kNoBlock, .keys = 0, .was_bad = was_bad});
    commit_stage(0);
  }

  // `rows` points to a whole tile of them, of which the first `keys` count.
  //
  // Rows that follow each other in memory make a *run*, which is one bulk copy. Lanes take turns to
  // start those, so where a warp has many runs, one lane is quicker with a copy for each row.
  __device__ void send_tile(const std::byte* const* rows, int keys) {
    const std::byte* const* own = rows + warp_ * kWarpKeys;
    const int place = lane_index() % kWarpKeys;
    const std::byte* row = own[place];
    const bool starts_run =
        place % Layout::kAdjacent == 0 || own[max(place - 1, 0)] + Layout::kRowBytes != row;
    const uint32_t starts = ballot(starts_run);  // Both halves of the warp have the same.
    const int length = __ffs(static_cast<int>(starts >> place >> 1));

    const Mbarrier full =
        acquire_stage({.next_block = 0, .keys = static_cast<int16_t>(keys), .was_bad = false});
    const SharedAddress first =
        Memory::stage(stage_.slot()) + Layout::offset_of_place(warp_ * kWarpKeys);
    if (__popc(starts) > 2 * kMostRuns) {
      copy_rows(first, own, full);
    } else if (starts_run && lane_index() < kWarpKeys) {
      bulk_load(first + Layout::offset_of_place(place), row, length * Layout::kRowBytes, full);
    }
    commit_stage(kWarpKeys * Layout::kRowBytes);
  }

 private:
  using Layout = Memory::Layout;

  static constexpr int kMostRuns = 8;

  [[nodiscard]] __device__ int own_query() const { return lane_index() * kWarpgroupWarps + warp_; }
  [[nodiscard]] __device__ bool copies_query(const Rows& rows) const {
    return own_query() < rows.heads;
  }

  __device__ static void copy_rows(SharedAddress first, const std::byte* const* rows,
                                   Mbarrier full) {
    if (!elect_one()) return;
    std::array<const std::byte*, kWarpKeys> sources;
#pragma unroll
    for (int i = 0; i < kWarpKeys; ++i) sources[i] = rows[i];
#pragma unroll
    for (int i = 0; i < kWarpKeys; ++i)
      bulk_load(first + Layout::offset_of_place(i), sources[i], Layout::kRowBytes, full);
  }

  // Waits until the stage is free, and returns the barrier for its copies.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the last boundary has none.
  __device__ Mbarrier acquire_stage(StageHeader header) const {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.stage_empty).wait_for_previous(stage_);
    if (warp_ == 0 && lane_index() == 0) memory.headers[stage_.slot()] = header;
    return PipelineBarriers(memory.stage_full)[stage_.slot()];
  }

  __device__ void commit_stage(int bulk_bytes) {
    __syncwarp();
    if (lane_index() == 0)
      PipelineBarriers(Memory::get().stage_full)[stage_.slot()].arrive_expecting(bulk_bytes);
    __syncwarp();
    stage_.advance();
  }

  int warp_;
  PipelineState stage_{Memory::kStages, 0, 1};
};

}  // namespace onepass::mid_rows
