// What sparse_attention's kernels share: a query's two lists as one, and its statistics.
//
// A *key* is a row of the first cache, or with its top bit set one of the second, or kNoKey.
#pragma once

#include <array>
#include <climits>

#include "device/vector.cuh"
#include "math/elementary.h"
#include "ops/attention/sparse_attention.h"

namespace onepass {

__device__ inline int list_of(int key) { return key < 0 ? 1 : 0; }
__device__ inline int row_of(int key) { return key & INT_MAX; }

class SparseEntries {
 public:
  __device__ SparseEntries(const SparseAttentionParams& params, int query)
      : lists_(params.lists),
        indices_{lists_[0].indices_of(query), lists_[1].indices_of(query) - lists_[0].width},
        ends_{lists_[0].length_of(query), lists_[0].width + lists_[1].length_of(query)} {}

  [[nodiscard]] __device__ int width() const { return lists_[0].width + lists_[1].width; }

  // The index at a place. It does not wait for the lengths.
  [[nodiscard]] __device__ int load(int place) const {
    return place < width() ? __ldca(address(place)) : -1;
  }

  __device__ void prefetch(int place) const {
    if (place < width()) prefetch_to_l2(address(place));
  }

  [[nodiscard]] __device__ int key(int place, int index) const {
    if (place < lists_[0].width)
      return place < ends_[0] && lists_[0].rows.contains(index) ? index : kNoKey;
    return place < ends_[1] && lists_[1].rows.contains(index) ? index | INT_MIN : kNoKey;
  }

 private:
  [[nodiscard]] __device__ const int32_t* address(int place) const {
    return (place < lists_[0].width ? indices_[0] : indices_[1]) + place;
  }

  const std::array<KeyList, 2>& lists_;
  std::array<const int32_t*, 2> indices_;
  std::array<int, 2> ends_;
};

struct StoreStatistics {
  const SparseAttentionParams& params;

  __device__ void operator()(int query, int head, float max, float sum) const {
    if (params.log_sum_exp.data != nullptr)
      *params.log_sum_exp.at<float>(query, head) = max + log_approx(sum);
    if (params.max_scores.data != nullptr) *params.max_scores.at<float>(query, head) = max;
  }
};

}  // namespace onepass
