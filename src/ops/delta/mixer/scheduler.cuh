// Which sequences a cluster of the mixer takes. The host cannot see their lengths, so every block
// works this out from the tables, and all come to the same answer.
#pragma once

#include <cstdint>

#include "device/swizzle.cuh"
#include "device/warp.cuh"
#include "ops/delta/mixer/chunks.cuh"
#include "ops/delta/mixer/plan.h"

namespace onepass {

// The whole block uses this, before shared memory holds anything else.
class MixerScheduler {
 public:
  __device__ MixerScheduler(const DeltaMixerParams& params, const MixerGrid& grid)
      : params_(params), grid_(grid) {}

  [[nodiscard]] __device__ WorkTile work_tile(int cluster, int recurrence_blocks) const {
    const auto [split, head] = grid_.heads.divide(cluster);
    WorkTile work{.recurrence_blocks = recurrence_blocks,
                  .intra_chunk_blocks = grid_.intra_chunk_blocks,
                  .epilogue_blocks = recurrence_blocks > 1 ? grid_.epilogue_blocks : 0,
                  .head = head,
                  .takes_short = grid_.takes == SequenceClass::kShort};
    if (grid_.takes == SequenceClass::kAll && grid_.batch_splits == sequences()) {
      work.first_sequence = split;
      work.end_sequence = params_.offsets.is_bad(split) ? split : split + 1;
    } else {
      if (grid_.takes != SequenceClass::kAll) work.longest_short = find_longest_short();
      choose_range(work, split);
    }
    return work;
  }

 private:
  [[nodiscard]] __device__ int sequences() const { return params_.offsets.sequences; }

  // Padding costs nothing, and nor does what the work tile leaves to the other launch.
  [[nodiscard]] __device__ int cost(int index, const WorkTile& work) const {
    const int nearest = min(index, sequences() - 1);
    const MixerSequence sequence = params_.sequence(nearest);
    const bool counts =
        index == nearest && work.takes(sequence) && !params_.offsets.is_bad(nearest);
    return counts ? sequence_cost(sequence.length) : 0;
  }

  template <typename ReduceWarp>
  __device__ static int reduce_block(int value, ReduceWarp reduce_warp) {
    int* scratch = dynamic_shared<int>();
    value = reduce_warp(value);
    if (lane_index() == 0) scratch[warp_index()] = value;
    __syncthreads();
    value = reduce_warp(lane_index() < kMixerThreads / kWarpSize ? scratch[lane_index()] : 0);
    __syncthreads();
    return value;
  }

  // Both take values that are not negative.
  __device__ static int sum_block(int value) {
    return reduce_block(value, [](int own) { return sum_warp(own); });
  }
  __device__ static int max_block(int value) {
    return reduce_block(value, [](int own) { return max_warp(own); });
  }

  // The thread's part of the costs of the sequences that `work` would take.
  [[nodiscard]] __device__ BatchCost own_costs(const WorkTile& work) const {
    BatchCost costs{};
    for (int round = 0; round < sequences(); round += kMixerThreads) {
      const int own = cost(round + thread_index(), work);
      costs = {costs.total + own, max(costs.largest, own)};
    }
    return costs;
  }

  [[nodiscard]] __device__ int find_longest_short() const {
    const BatchCost own = own_costs({});
    const BatchCost all{sum_block(own.total), max_block(own.largest)};
    const int length = grid_.division.longest_short(all);
    const int long_total = sum_block(own_costs({.longest_short = length}).total);
    return grid_.division.pays({long_total, all.largest}) ? length : INT32_MAX;
  }

  // The total cost is cut evenly, and each sequence goes to the split that contains its middle.
  //
  // The range starts and ends with a sequence that counts. Offsets that ascend can be bad only at
  // either end, so this spares the main loops a test for which they have no registers.
  __device__ void choose_range(WorkTile& work, int split) const {
    const int64_t total = sum_block(own_costs(work).total);
    int from_first = 0;  // The distance from the range's start to the batch's end.
    int end = 0;
    for (int round = 0, earlier = 0; round < sequences(); round += kMixerThreads) {
      const int index = round + thread_index();
      const int own = cost(index, work);
      const PrefixSum costs = block_prefix_sum(own, dynamic_shared<int>());
      const int64_t middle = (2 * int64_t{earlier + costs.before} + own) * grid_.batch_splits;
      if (own > 0 && middle >= 2 * total * split && middle < 2 * total * (split + 1)) {
        from_first = max(from_first, sequences() - index);
        end = index + 1;
      }
      earlier += costs.total;
      __syncthreads();
    }
    work.first_sequence = sequences() - max_block(from_first);
    work.end_sequence = max_block(end);
  }

  const DeltaMixerParams& params_;
  const MixerGrid& grid_;
};

}  // namespace onepass
