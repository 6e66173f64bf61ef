// Merges the partial results of a work tile's KV splits on a GPU without clusters, inside the
// launch that made them.
//
// Each block stores its result in the workspace. A lone query has dozens of splits, which one block
// would take longer to read than all took to attend. So the last few blocks to arrive, the
// *finishers* of device/finishers.cuh, divide the output among them. Parts are always taken in the
// same order, so the bits do not depend on which blocks those are.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "device/finishers.cuh"
#include "device/shared_memory.cuh"
#include "ops/attention/common/split_merge.cuh"

namespace onepass {

// It stands in for ClusterMerge, and finds the same [team][row] in shared memory. In the plan and
// the slot, each block counts as a cluster.
template <int kValueSize, int kRows, int kTeams, int kThreads>
class WorkspaceMerge {
 public:
  __device__ WorkspaceMerge(const SplitPlan& /*plan*/, MergeScratch scratch, MergeSlot slot,
                            int split, int rows)
      : results_(static_cast<Result*>(scratch.partials) + slot.first_result),
        counter_(reinterpret_cast<int*>(scratch.counters) + slot.work_tile),
        split_(split),
        splits_(slot.clusters),
        quads_(rows * kQuadsPerRow) {}

  // Calls finish(row, channel, total) for each quad, in exactly one thread of the work tile.
  template <typename Finish>
  __device__ void run(Finish finish) const {
    const auto finish_quad = [&](unsigned quad, const PartialQuad& total) {
      finish(quad / kQuadsPerRow, quad % kQuadsPerRow * 4, total);
    };
    __syncthreads();
    if (splits_ == 1) {
#pragma unroll 1
      for (int quad = thread_index(); quad < quads_; quad += kThreads)
        finish_quad(quad, merge_teams(quad));
      return;
    }
#pragma unroll 4
    for (int quad = thread_index(); quad < quads_; quad += kThreads)
      results_[split_].store(quad, merge_teams(quad));

    // A *pass* is as many quads as a block merges in one trip to L2, and the finishers take the
    // passes in turn. At least half of the blocks leave at once, to make room for any yet to start.
    const int lane_bits = min(32 - __clz((splits_ - 1) / kSplitsAtOnce), kMostLaneBits);
    const int pass_bits = kPassBits - lane_bits;
    const int finishers = min(min(((quads_ - 1) >> pass_bits) + 1, splits_ / 2), kMostFinishers);
    for (uint32_t tasks = count_in(finishers); tasks != 0;) {
#pragma unroll 1
      for (int pass = pop_lowest_bit(tasks); pass << pass_bits < quads_; pass += finishers)
        merge_pass(pass << pass_bits, lane_bits, finish_quad);
    }
  }

 private:
  using Result = StoredPartial<kValueSize, kRows>;

  static constexpr int kQuadsPerRow = kValueSize / 4;

  // A power of two divides most outputs evenly.
  static constexpr int kMostFinishers = std::bit_floor(unsigned{kMaxFinishers});

  // What a thread has in flight. Where there are more splits, up to 8 lanes share a quad.
  static constexpr int kQuadsAtOnce = 2;
  static constexpr int kSplitsAtOnce = 8;
  static constexpr int kMostLaneBits = 3;
  static constexpr int kPassBits = std::countr_zero(unsigned{kQuadsAtOnce * kThreads});

  __device__ static PartialQuad merge_teams(unsigned quad) {
    std::array<PartialQuad, kTeams> parts;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      const auto* row =
          dynamic_shared<float4>((team * kRows + quad / kQuadsPerRow) * partial_pitch(kValueSize));
      const float4 values = row[quad % kQuadsPerRow];
      const float4 totals = row[kQuadsPerRow];
      parts[team] = {{values.x, values.y, values.z, values.w}, totals.x, totals.y};
    }
    return kTeams == 1 ? parts[0] : combine<1>(parts);
  }

  // Gives the whole block its tasks. It overwrites the partial results in shared memory.
  [[nodiscard]] __device__ uint32_t count_in(int finishers) const {
    uint32_t& tasks = *dynamic_shared<uint32_t>();
    __syncthreads();
    if (thread_index() == 0) tasks = count_block_in(counter_, splits_, finishers);
    __syncthreads();
    return tasks;
  }

  // Adjacent lanes take adjacent quads, and the lanes that differ in their top `lane_bits` take a
  // quad's splits in turn. Threads beyond the last quad repeat it, since their warp still shuffles.
  template <typename Store>
  __device__ void merge_pass(int first_quad, int lane_bits, Store store) const {
    const int width = kWarpSize >> lane_bits;
    const int own_split = (lane_index() << lane_bits) / kWarpSize;
    const int first =
        first_quad + warp_index() * kQuadsAtOnce * width + (lane_index() & (width - 1));
    std::array<PartialQuad, kQuadsAtOnce> totals;
    totals.fill(empty_quad());
#pragma unroll 1
    for (int split = own_split; split < splits_; split += kSplitsAtOnce << lane_bits) {
      std::array<std::array<PartialQuad, 1 + kSplitsAtOnce>, kQuadsAtOnce> parts;
#pragma unroll
      for (int i = 0; i < kQuadsAtOnce; ++i) {
        parts[i][0] = totals[i];
#pragma unroll
        for (int j = 0; j < kSplitsAtOnce; ++j) {
          const int other = split + (j << lane_bits);
          const int quad = min(first + i * width, quads_ - 1);
          parts[i][1 + j] = other < splits_ ? results_[other].load(quad) : empty_quad();
        }
      }
#pragma unroll
      for (int i = 0; i < kQuadsAtOnce; ++i) totals[i] = combine<1>(parts[i]);
    }
#pragma unroll 1
    for (int distance = width; distance < kWarpSize; distance *= 2) {
#pragma unroll
      for (PartialQuad& total : totals)
        total = combine<1>(std::array{total, from_partner(total, distance)});
    }
#pragma unroll
    for (int i = 0; i < kQuadsAtOnce; ++i) {
      if (own_split == 0 && first + i * width < quads_) store(first + i * width, totals[i]);
    }
  }

  // What the lane holds whose index differs from this one's in the bit `distance`.
  __device__ static PartialQuad from_partner(PartialQuad part, int distance) {
    const auto exchange = [distance](float& value) {
      value = from_lane(value, lane_index() ^ distance);
    };
#pragma unroll
    for (float& value : part.values) exchange(value);
    exchange(part.max);
    exchange(part.sum);
    return part;
  }

  Result* results_;  // The work tile's, one for each split.
  int* counter_;
  int split_;
  int splits_;
  int quads_;  // Those that exist.
};

}  // namespace onepass
