// Merges the shares of a prefill item in the workspace, each warpgroup on its own.
//
// The last share to arrive takes all of them in order, so the bits do not depend on which that is.
#pragma once

#include <array>

#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/prefill_rows_sm90a.cuh"

namespace onepass {

template <int kSize>
class ShareMerge {
  static constexpr PrefillShape kShape{kSize};

 public:
  using Sums = Accumulator<kShape.channels()>;

  __device__ ShareMerge(MergeScratch scratch, const PrefillItem& item, int warpgroup)
      : item_(item), warpgroup_(warpgroup) {
    const int first = item.first_result * PrefillShape::kWarpgroups + warpgroup;
    results_ = static_cast<Result*>(scratch.partials) + first;
    counter_ = scratch.counters + sizeof(PrefillCounters) / sizeof(uint32_t) + first;
  }

  // Returns whether the warp now holds the whole item's result.
  __device__ bool run(Sums& sums, PrefillSoftmax& softmax, bool has_rows) const {
    if (has_rows) store(sums, softmax);
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    const bool is_last = named_barrier_any<kWarpgroupWarps>(
        warpgroup_, place() == 0 && arrives_last(counter_, item_.shares));
    if (!any_lane(is_last) || !has_rows) return false;

    const int shares = uniform(item_.shares);
    softmax = {};
#pragma unroll 4
    for (int share = 0; share < shares; ++share) {
      const float4 totals = result(share).totals[place()];
      softmax.reference = {fmaxf(softmax.reference[0], totals.x),
                           fmaxf(softmax.reference[1], totals.y)};
    }
    sums = {};
#pragma unroll 1
    for (int share = 0; share < shares; ++share) add(result(share), sums, softmax);
    return true;
  }

 private:
  // A quad for each thread.
  struct Result {
    std::array<std::array<float4, kWarpgroupSize>, kShape.channels() / 8> tiles;
    std::array<float4, kWarpgroupSize> totals;  // Both references, then both sums.
  };
  static_assert(sizeof(Result) == kShape.result_bytes());

  __device__ static int place() { return thread_index() % kWarpgroupSize; }

  [[nodiscard]] __device__ Result& result(int share) const {
    return results_[share * PrefillShape::kWarpgroups];
  }

  __device__ void store(const Sums& sums, const PrefillSoftmax& softmax) const {
    Result& own = result(item_.share);
#pragma unroll
    for (size_t i = 0; i < sums.size(); ++i)
      store_words(&own.tiles[i][place()], float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
    const auto& [reference, sum] = softmax;
    store_words(&own.totals[place()], float4{reference[0], reference[1], sum[0], sum[1]});
  }

  __device__ static void add(const Result& part, Sums& sums, PrefillSoftmax& softmax) {
    const float4 totals = part.totals[place()];
    const float top = softmax.weight_of(0, totals.x);
    const float bottom = softmax.weight_of(1, totals.y);
    softmax.sum = {fmaf(top, totals.z, softmax.sum[0]), fmaf(bottom, totals.w, softmax.sum[1])};
#pragma unroll
    for (size_t i = 0; i < sums.size(); ++i) {
      const float4 tile = part.tiles[i][place()];
      sums[i] = {fmaf(top, tile.x, sums[i][0]), fmaf(top, tile.y, sums[i][1]),
                 fmaf(bottom, tile.z, sums[i][2]), fmaf(bottom, tile.w, sums[i][3])};
    }
  }

  const PrefillItem& item_;
  int warpgroup_;
  Result* results_;
  uint32_t* counter_;
};

}  // namespace onepass
