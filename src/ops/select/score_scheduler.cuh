// The scheduler of the persistent kernel that scores keys. It runs on the device, since only the
// device knows the lengths.
//
// A *query group* is as many consecutive queries of one request as a block can hold. All groups'
// key tiles are laid end to end, and each block takes an equal run of them, as in stream-K. So
// neither a causal prompt nor a skewed batch leaves a block idle.
#pragma once

#include <array>

#include "device/warp.cuh"
#include "ops/select/select_keys.h"

namespace onepass {

struct QueryGroup {
  int request;
  int first_token;
  int queries;
  int keys;  // How many the last query sees; or 0 if at most k, so that none needs a score.
};

// Numbers a chunk's groups without a pass over the requests, by leaving some numbers empty: those
// of request b start at b + (its first token's index in the chunk) / size.
class QueryGroups {
 public:
  __device__ QueryGroups(const SelectKeysParams& params, const GroupShape& shape,
                         const ScoreChunk& chunk)
      : requests_(params.requests), shape_(shape), chunk_(chunk), k_(params.k) {}

  [[nodiscard]] __device__ int set_up_cost() const { return shape_.set_up_cost; }

  // In tiles.
  [[nodiscard]] __device__ int cost(const QueryGroup& group) const {
    return group.keys > 0 ? set_up_cost() + ceil_div(group.keys, SelectKeysPlan::kTileKeys) : 0;
  }

  [[nodiscard]] __device__ int count() const {
    return requests_.count() +
           shape_.queries.divide(chunk_.end_token - chunk_.first_token).quotient;
  }

  __device__ QueryGroup operator[](int number) const {
    const int index =
        requests_.offsets.find_last([&](int each) { return first_number(each) <= number; });
    if (index < 0 || index >= requests_.count()) return {};
    const Request request = requests_[index];
    const int first = clip(request.start) + (number - first_number(index)) * shape_.queries.value();
    const int end = min(first + shape_.queries.value(), clip(request.end));
    const int keys = end > first ? requests_.pools_at(request.position(end - 1)) : 0;
    return {index, first, end - first, keys > k_ ? keys : 0};
  }

 private:
  [[nodiscard]] __device__ int clip(int token) const {
    return min(max(token, chunk_.first_token), chunk_.end_token);
  }

  [[nodiscard]] __device__ int first_number(int request) const {
    return request +
           shape_.queries.divide(clip(requests_.start(request)) - chunk_.first_token).quotient;
  }

  const Requests& requests_;
  const GroupShape& shape_;
  const ScoreChunk& chunk_;
  int k_;
};

// A block's run of the work. It lives in shared memory.
class ScoreScheduler {
 public:
  // All threads call this, and pass a barrier before they go on.
  __device__ void find(const QueryGroups& groups, int share) {
    const int thread_groups = ceil_div(groups.count(), block_size());
    const int first = thread_index() * thread_groups;
    const int end = min(first + thread_groups, groups.count());
    int own = 0;
    for (int number = first; number < end; ++number) own += groups.cost(groups[number]);
    const PrefixSum costs = block_prefix_sum(own, scratch_.data());

    const int each = ceil_div(costs.total, static_cast<int>(gridDim.x));
    const int start = min(share * each, costs.total);
    if (thread_index() == 0) cost_ = min(each, costs.total - start);
    int skipped = start - costs.before;
    if (skipped < 0 || skipped >= own) return;
    int number = first;
    for (; number + 1 < end && skipped >= groups.cost(groups[number]); ++number)
      skipped -= groups.cost(groups[number]);
    first_number_ = number;
    skipped_ = skipped;
  }

  // Calls body(group, first tile, end tile).
  template <typename Body>
  __device__ __forceinline__ void for_each_group(const QueryGroups& groups, Body body) const {
    int number = first_number_;
#pragma unroll 1
    for (int start = skipped_, left = cost_; left > 0; ++number, start = 0) {
      const QueryGroup group = groups[number];
      const int end = min(groups.cost(group), start + left);
      left -= end - start;
      if (end > groups.set_up_cost())
        body(group, max(start - groups.set_up_cost(), 0), end - groups.set_up_cost());
    }
  }

 private:
  std::array<int, kWarpSize> scratch_;
  int first_number_;
  int skipped_;  // The part of the first group's cost that earlier blocks take.
  int cost_;
};

}  // namespace onepass
