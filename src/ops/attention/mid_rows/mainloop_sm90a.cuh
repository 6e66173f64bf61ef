// The mid-rows attention core: FP8 rows for 8, 16 or 32 query rows. Like the few-rows core it
// computes S^T = K Q^T and O^T = V^T P^T in float16, but with wgmma. Keys and values are
// dequantised into its left operand, in registers, and Q and P are its right one, in shared memory.
// So one instruction covers all query rows, and no warp repeats another's softmax.
//
// It is a persistent, warp-specialised kernel of three warpgroups. All that they work on passes
// through one ring of stages: a work tile's queries, and then its tiles of 64 keys.
//
//   producer        queues rows, and copies them
//   score consumer  S and the softmax, a warp for each 16 keys; leaves P in one of two buffers.
//                   The values' scales are folded into P, so there is a P for each scale group.
//   value consumer  O += V^T P^T and the epilogue, a warp for 32 channels of each scale group
//
//   Barrier                Arrives                  Waits                            Count
//   stage_full[kStages]    each producer warp, and  score warps                      4
//                          its bulk copies' bytes
//   probabilities_full[2]  each score warp, also    value warps                      4
//                          for a boundary
//   stage_empty[kStages]   each value warp          producer warps; score warps, to  4
//                                                   reuse a buffer
//   named 0                the value warpgroup, before it stores a split             128
//   named 1                the score warpgroup: Q is stored; see softmax_sm90a.cuh   128
//   named 2                the producer, as its scan fills the queue                 128
//
// The value warps never wait for stage_full: probabilities_full implies it. Both consumers take
// part in the merge of KV splits, whose barriers are in common/cluster_merge.cuh.
//
// The producer gets its rows from a *source*:
//   Scan scan(work)           starts the loads that identify a work tile's rows
//   void prefetch(work)       brings what those loads read into L2
//   void report_bad(work)     one warp calls it if the scan has met a bad value
//   Scan::Queue, bool Scan::done(), int Scan::fill(queue), bool Scan::met_bad_value()
// fill() queues pointers to rows, fills them up to a whole tile, and returns how many count.
#pragma once

#include "device/dependent_launch.cuh"
#include "ops/attention/common/cluster_merge.cuh"
#include "ops/attention/common/query_groups.h"
#include "ops/attention/mid_rows/producer_sm90a.cuh"
#include "ops/attention/mid_rows/score_consumer_sm90a.cuh"
#include "ops/attention/mid_rows/value_consumer_sm90a.cuh"

namespace onepass::mid_rows {

template <onepass_row_format kFormat, int kRows>
class Attention {
 public:
  __device__ Attention(const AttentionParams& params, const SplitPlan& plan,
                       const QueryGroups& groups, MergeScratch scratch)
      : params_(params), plan_(plan), groups_(groups), scratch_(scratch) {}

  // One thread calls report(query, head, maximum, sum) for each row.
  template <typename Source, typename Report>
  __device__ __forceinline__ void run(const Source& source, Report report) const {
    initialize_barriers();
    follow_previous_launch();
    const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
    const int warp = uniform_warp_index() % kWarpgroupWarps;
    if (warpgroup == kProducerWarpgroup) {
      shrink_registers_to<kProducerRegisters>();
      produce(warp, source);
    } else {
      bool has_work = false;
      if (warpgroup == kScoreWarpgroup) {
        grow_registers_to<kScoreRegisters>();
        has_work = ScoreConsumer<Shared>(params_, plan_, warp).run(report);
      } else {
        grow_registers_to<kValueRegisters>();
        has_work = ValueConsumer<Shared>(params_, plan_, warp).run();
      }
      if (has_work && plan_.splits.value() > 1) merge(report);
    }
  }

 private:
  using Shared = Memory<kFormat, kRows>;
  using Rows = WorkRows<kRows>;

  static constexpr int kScoreRegisters = 208;
  static constexpr int kValueRegisters = 224;
  static constexpr int kProducerRegisters = 504 - kScoreRegisters - kValueRegisters;

  __device__ static void initialize_barriers() {
    set_up_barriers([] {
      const Shared& memory = Shared::get();
      initialize_pipeline(memory.stage_full, kWarpgroupWarps);
      initialize_pipeline(memory.stage_empty, kWarpgroupWarps);
      initialize_pipeline(memory.probabilities_full, kWarpgroupWarps);
    });
    __syncthreads();
  }

  [[nodiscard]] __device__ Rows rows_of(int block) const { return {params_, plan_, block}; }

  // The launched blocks take the plan's in turn. Returns this one's next from `first` on that a
  // shared gather has not finished. Each lane looks at one, since all of them may be.
  [[nodiscard]] __device__ int find_block(int first) const {
    const int stride = plan_.launched_blocks;
    for (int64_t start = first; start < plan_.blocks; start += int64_t{kWarpSize} * stride) {
      const int64_t own = start + int64_t{lane_index()} * stride;
      const uint32_t open =
          ballot(own < plan_.blocks &&
                 !groups_.has_finished(0, rows_of(static_cast<int>(own)).work.key_set));
      if (open != 0) return static_cast<int>(start) + (__ffs(static_cast<int>(open)) - 1) * stride;
    }
    return StageHeader::kNoBlock;
  }

  template <typename Source>
  __device__ __forceinline__ void produce(int warp, const Source& source) const {
    Producer<Shared> producer(warp);
    bool was_bad = false;
    for (int block = find_block(block_index()); block != StageHeader::kNoBlock;) {
      const Rows rows = rows_of(block);
      auto scan = source.scan(rows.work);
      producer.send_boundary(params_, rows, {.next_block = block, .keys = 0, .was_bad = was_bad});
      block = find_block(block + plan_.launched_blocks);
      if (block != StageHeader::kNoBlock) {
        source.prefetch(rows_of(block).work);
        producer.prefetch_queries(params_, rows_of(block));
      }
      auto& queue = *dynamic_shared<typename decltype(scan)::Queue>(memory_bytes(kRows));
      while (!scan.done()) {
        const int count = uniform(scan.fill(queue));
        for (int first = 0; first < count; first += kTileKeys)
          producer.send_tile(&queue.rows[first], min(count - first, kTileKeys));
      }
      was_bad = any_lane(scan.met_bad_value());
      if (was_bad && warp == 0) [[unlikely]] {
        source.report_bad(rows.work);
        __syncwarp();
      }
    }
    producer.send_last_boundary(was_bad);
  }

  // A block with a split has no other work.
  template <typename Report>
  __device__ __forceinline__ void merge(Report report) const {
    const Rows rows = rows_of(block_index());
    const ClusterMerge<kMaxValueSize, kRows, 1, 2 * kWarpgroupSize, /*kOneRoundFrom=*/4> splits(
        plan_, scratch_, MergeSlot::of(plan_, rows.work), rows.work.split, rows.heads);
    splits.run([&](int row, int channel, const PartialQuad& total) {
      const int head = rows.first_head + row;
      store_normalized(rows.template in<BFloat16>(params_.out, row) + channel, total,
                       params_.sink(head));
      if (channel == 0) report(rows.work.key_set, head, total.max, total.sum);
    });
  }

  const AttentionParams& params_;
  const SplitPlan& plan_;
  const QueryGroups& groups_;
  MergeScratch scratch_;
};

}  // namespace onepass::mid_rows
