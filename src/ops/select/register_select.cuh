// A radix select for a row that a cluster can hold in registers, 8 adjacent scores to a thread.
//
// One row alone is a chain of steps that each take a fraction of a microsecond, so this has few of
// them. Each digit has a histogram of its own, which every warp searches for itself. The result is
// that of radix_select.
//
//   Barrier                  Where        Completes when
//   __syncthreads            the start    the histograms are cleared
//   __syncthreads            each digit   the block's histogram is complete; or the cluster's sum
//   __syncthreads, twice     the list     the warps' totals, and then the winners, are stored
//   publish_to_cluster       each digit and the list, with several blocks
//   wait_for_cluster_reads   the end, with several blocks
#pragma once

#include <array>
#include <cstdint>

#include "device/cluster.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/select/radix_select.h"

namespace onepass {

template <int kThreads>
class RegisterSelect {
 public:
  static constexpr int kBlockScores = kThreads * kVectorSize;
  static constexpr int kBins = 256;
  static constexpr int kDigits = 4;

  struct Memory {
    alignas(16) std::array<std::array<int, kBins>, 2 * kDigits> bins;  // The block's; the sums.
    std::array<int, kBlockScores> winners;
    std::array<int, kWarpSize> scan;
    int total;
  };

  // `scores` starts at a multiple of 16 bytes, and may be read up to a multiple of 8 scores.
  __device__ RegisterSelect(const float* scores, int count)
      : blocks_(ceil_div(count, kBlockScores)),
        first_(cluster_rank() * kBlockScores + thread_index() * kVectorSize),
        own_(min(count - first_, kVectorSize)),
        stored_(own_ > 0 ? load_vector(scores + first_) : Vector<float>{}) {}

  // All threads of the cluster call this. It has the contract of radix_select, for count > k.
  template <typename Store>
  __device__ __forceinline__ bool run(int k, Store store) {
    if (cluster_rank() >= blocks_) return true;
    for (int i = thread_index(); i < kDigits * kBins; i += kThreads)
      memory().bins[i / kBins][i % kBins] = 0;
    __syncthreads();
    const Floats scores = unpack(stored_);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) keys_[i] = radix_key(scores[i]);

    needed_ = k;
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      count(digit);
      if (narrow(add_up(digit))) break;
    }
    return list(store);
  }

 private:
  // The counts that one prefix sum carries.
  static constexpr int kTie = 1 << 16;
  static_assert(kBlockScores < kTie && kThreads >= kBins);

  __device__ static Memory& memory() { return *dynamic_shared<Memory>(); }

  __device__ void count(int digit) {
    shift_ = 24 - 8 * digit;
    if (own_ <= 0) return;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const uint32_t bin = (keys_[i] - lowest_) >> shift_;
      if (i < own_ && keys_[i] >= lowest_ && bin < kBins) atomicAdd(&memory().bins[digit][bin], 1);
    }
  }

  // Returns the whole row's histogram.
  [[nodiscard]] __device__ const int* add_up(int digit) const {
    if (blocks_ > 1) {
      publish_to_cluster();
      if (thread_index() < kBins) {
        const SharedAddress own = shared_address(&memory().bins[digit][thread_index()]);
        int sum = 0;
#pragma unroll 8
        for (int rank = 0; rank < blocks_; ++rank) sum += ClusterAddress(own, rank).load_int();
        memory().bins[kDigits + digit][thread_index()] = sum;
      }
    }
    __syncthreads();
    return memory().bins[blocks_ > 1 ? kDigits + digit : digit].data();
  }

  // Finds the bin of the k-th highest score, and returns whether all of that bin wins. The lanes
  // have 8 bins each, from the top down, and then 8 of them have one each.
  __device__ bool narrow(const int* bins) {
    const auto find = [&](int own) {
      const int through = running_sum(own);
      const int lane = __popc(ballot(through < needed_));
      needed_ -= from_lane(through - own, lane);
      return lane;
    };
    const auto* quads = reinterpret_cast<const int4*>(bins + kBins - 8 - 8 * lane_index());
    const int4 low = quads[0];
    const int4 high = quads[1];
    const int top =
        kBins - 1 - 8 * find((low.x + low.y + low.z + low.w) + (high.x + high.y + high.z + high.w));
    const int own = lane_index() < 8 ? bins[top - lane_index()] : 0;
    const int lane = find(own);
    lowest_ += static_cast<uint32_t>(top - lane) << shift_;
    return from_lane(own, lane) == needed_;
  }

  // A bit for each of the thread's scores that is above the last bin, or is a *tie* within it.
  struct Marks {
    uint32_t above;
    uint32_t ties;
    bool has_nan;
  };

  [[nodiscard]] __device__ Marks mark() const {
    const uint32_t highest = lowest_ + ((1U << shift_) - 1);
    Marks marks{};
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (i >= own_) break;
      marks.above |= keys_[i] > highest ? 1U << i : 0;
      marks.ties |= keys_[i] >= lowest_ && keys_[i] <= highest ? 1U << i : 0;
      marks.has_nan |= keys_[i] > radix_key(kInfinity);
    }
    return marks;
  }

  // Of the ties, those in the lowest columns win.
  template <typename Store>
  __device__ __forceinline__ bool list(Store store) const {
    auto [above, ties, has_nan] = mark();
    const auto [before, total] =
        block_prefix_sum(__popc(above) + __popc(ties) * kTie, memory().scan.data());
    has_nan = any_thread(has_nan);

    int first = 0;
    int needed = needed_;
    if (blocks_ > 1) {
      if (thread_index() == 0) memory().total = has_nan ? -1 : total;
      publish_to_cluster();
      const int theirs =
          lane_index() < blocks_
              ? ClusterAddress(shared_address(&memory().total), lane_index()).load_int()
              : 0;
      has_nan = any_lane(theirs < 0);
      const int earlier = lane_index() < cluster_rank() ? theirs : 0;
      const int admitted = min(needed, sum_warp(earlier / kTie));
      first = sum_warp(earlier % kTie) + admitted;
      needed -= admitted;
      finish_cluster_reads();
    }
    if (!has_nan) {
      int tie_rank = before / kTie;
      int slot = before % kTie + min(tie_rank, needed);
      for (uint32_t left = above | ties; left != 0;) {
        const int i = pop_lowest_bit(left);
        if ((above >> i & 1) != 0 || tie_rank++ < needed) memory().winners[slot++] = first_ + i;
      }
      __syncthreads();
      store(first, total % kTie + min(total / kTie, needed),
            [](int i) { return memory().winners[i]; });
    }
    if (blocks_ > 1) wait_for_cluster_reads();
    return !has_nan;
  }

  int blocks_;  // That have scores.
  int first_;
  int own_;  // How many scores this thread has, or less than none.
  Vector<float> stored_;
  std::array<uint32_t, kVectorSize> keys_{};

  // The bin that holds the k-th highest score is the 2^shift keys from `lowest` on.
  uint32_t lowest_ = 0;
  int shift_ = 0;
  int needed_ = 0;  // How many of its scores win.
};

}  // namespace onepass
