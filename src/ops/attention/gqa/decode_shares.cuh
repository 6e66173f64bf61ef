// Which share of which request a block of the decode kernel takes. See gqa_plan.h.
//
// Every warp works this out from the lengths, so there is no planning launch and no barrier. Most
// read only enough of them to know that their request is not cut.
#pragma once

#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {

struct DecodeShare {
  static constexpr int kNoRequest = -1;

  int batch;
  int share;
  int shares;
  int earlier_results;  // The shares of earlier requests that meet in the workspace.

  __device__ static DecodeShare whole(int batch) { return {batch, 0, 1, batch}; }

  // `item` is counted within the request.
  [[nodiscard]] __device__ MergeSlot meeting(const DecodePlan& plan, int item) const {
    const SplitPlan& split = plan.split;
    const int first = earlier_results * split.kv_heads.value() * split.row_tiles.value();
    return {.clusters = shares * split.clusters,
            .first_result = (first + item * shares) * split.clusters,
            .work_tile = first + item};
  }
};

class DecodeShares {
 public:
  __device__ DecodeShares(const GqaParams& params, const DecodePlan& plan)
      : params_(params), plan_(plan) {}

  [[nodiscard]] __device__ DecodeShare first_of(const GqaRequest& request) const {
    const Balance& balance = plan_.balance;
    const int keys = params_.visible(request).size();
    const auto stays_whole = [&](int each) {
      return plan_.split.clusters == 1 && balance.shares(keys, each) == 1;
    };
    if (balance.pieces == 1 || stays_whole(balance.shortest_share))
      return DecodeShare::whole(request.batch);
    const int64_t enough = plan_.split.clusters == 1 ? balance.total_that_spares(keys) : INT64_MAX;
    const int length = share_length(request.batch, enough);
    if (stays_whole(length)) return DecodeShare::whole(request.batch);
    return find(length,
                [&](int batch, int /*earlier*/) { return batch == request.batch ? 0 : -1; });
  }

  // The later shares of all requests are numbered in order.
  [[nodiscard]] __device__ DecodeShare later(int number) const {
    return find(share_length(0, INT64_MAX), [&](int /*batch*/, int earlier) {
      return number >= earlier ? number - earlier + 1 : -1;
    });
  }

 private:
  [[nodiscard]] __device__ int keys_of(int batch) const {
    return params_.visible(params_.request(batch)).size();
  }

  // Stops once the total is `enough`, with a result that may be too low. The sum goes round from
  // `start`, the request's own place, so that a run of short requests is not read by all the
  // others.
  [[nodiscard]] __device__ int share_length(int start, int64_t enough) const {
    const int requests = params_.attention.batch;
    int64_t total = 0;
#pragma unroll 1
    for (int first = 0; first < requests && any_lane(total < enough); first += kWarpSize) {
      const int distance = first + lane_index();
      const int batch = start + distance - (distance < requests - start ? 0 : requests);
      total += sum_warp(int64_t{distance < requests ? keys_of(batch) : 0});
    }
    return plan_.balance.share_length(total);
  }

  // share_in(batch, the later shares of earlier requests) names a share that the request may have.
  template <typename ShareIn>
  [[nodiscard]] __device__ DecodeShare find(int share_length, ShareIn share_in) const {
    int later_shares = 0;
    int results = 0;
#pragma unroll 1
    for (int first = 0; first < params_.attention.batch; first += kWarpSize) {
      const int batch = first + lane_index();
      const int shares =
          batch < params_.attention.batch ? plan_.balance.shares(keys_of(batch), share_length) : 0;
      const PrefixSum later = warp_prefix_sum(max(shares - 1, 0));
      const PrefixSum met = warp_prefix_sum(shares * plan_.split.clusters > 1 ? shares : 0);
      const int share = share_in(batch, later_shares + later.before);
      if (uint32_t owners = ballot(share >= 0 && share < shares); owners != 0) {
        const bool is_owner = lane_index() == pop_lowest_bit(owners);
        const auto owned = [&](int value) { return sum_warp(is_owner ? value : 0); };
        return {owned(batch), owned(share), owned(shares), results + owned(met.before)};
      }
      later_shares += later.total;
      results += met.total;
    }
    return {.batch = DecodeShare::kNoRequest};
  }

  const GqaParams& params_;
  const DecodePlan& plan_;
};

}  // namespace onepass
