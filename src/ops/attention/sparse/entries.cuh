// What sparse_attention's kernels share: a query's two lists as one, and its statistics.
//
// A *key* is a row of the first cache, or with its top bit set one of the second, or kNoKey.
#pragma once

#include <array>
#include <climits>

#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/elementary.h"
#include "ops/attention/sparse/sparse_attention.h"
#include "ops/common/bad_index.h"

namespace onepass {

__device__ inline int list_of(int key) { return key < 0 ? 1 : 0; }
__device__ inline int row_of(int key) { return key & INT_MAX; }

class SparseEntries {
 public:
  __device__ SparseEntries(const SparseAttentionParams& params, int query)
      : lists_(params.lists),
        skip_outside_(params.skip_outside),
        indices_{lists_[0].indices_of(query), lists_[1].indices_of(query) - lists_[0].width},
        ends_{lists_[0].length_of(query), lists_[0].width + lists_[1].length_of(query)} {}

  [[nodiscard]] __device__ int width() const { return lists_[0].width + lists_[1].width; }

  // The index at a position. The load does not wait for the lengths.
  [[nodiscard]] __device__ int load(int position) const {
    return position < width() ? __ldca(address(position)) : -1;
  }

  __device__ void prefetch(int position) const {
    if (position < width()) prefetch_to_l2(address(position));
  }

  [[nodiscard]] __device__ int key(int position, int index) const {
    if (position < lists_[0].width)
      return position < ends_[0] && lists_[0].rows.contains(index) ? index : kNoKey;
    return position < ends_[1] && lists_[1].rows.contains(index) ? index | INT_MIN : kNoKey;
  }

  // It selects rather than branches, as every entry passes here on the way to the first fetch.
  [[nodiscard]] __device__ bool is_bad(int position, int index) const {
    const auto own = [&](int first, int extra) { return is_extra(position) ? extra : first; };
    const bool counts = position < own(ends_[0], ends_[1]);
    const uint32_t rows = own(lists_[0].rows.count, lists_[1].rows.count);
    const bool is_outside = static_cast<uint32_t>(index) + 1 > rows;  // -1 wraps to 0.
    return counts && is_outside && !skip_outside_;
  }

  [[nodiscard]] __device__ bool has_bad_length() const {
    return ends_[0] < 0 || ends_[1] < lists_[0].width;
  }

  [[nodiscard]] __device__ bool is_extra(int position) const { return position >= lists_[0].width; }

 private:
  [[nodiscard]] __device__ const int32_t* address(int position) const {
    return (position < lists_[0].width ? indices_[0] : indices_[1]) + position;
  }

  const std::array<KeyList, 2>& lists_;
  bool skip_outside_;
  std::array<const int32_t*, 2> indices_;
  std::array<int, 2> ends_;
};

// The scans only notice that a query has a bad value, which keeps them short. One whole warp then
// calls this to find it again. kBadIndex also gives NaN, but like NaN itself it is not reported.
__device__ inline void report_bad_value(const SparseAttentionParams& params, int query) {
  const SparseEntries entries(params, query);
  if (any_lane(entries.has_bad_length())) {
    const bool is_extra = params.lists[0].length_of(query) >= 0;
    if (lane_index() == 0) {
      params.log.report(is_extra ? SparseRule::kExtraLength : SparseRule::kLength, query,
                        params.lists[is_extra ? 1 : 0].lengths.at(query));
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < entries.width(); first += kWarpSize) {
    const int position = first + lane_index();
    const int index = entries.load(position);
    const bool is_bad = entries.is_bad(position, index) && index != kBadIndex;
    if (!any_lane(is_bad)) continue;
    const int first_width = params.lists[0].width;
    const bool is_extra = entries.is_extra(position);
    const int64_t element = is_extra
                                ? int64_t{query} * params.lists[1].width + position - first_width
                                : int64_t{query} * first_width + position;
    if (is_bad) {
      params.log.report(is_extra ? SparseRule::kExtraIndex : SparseRule::kIndex,
                        static_cast<int>(element), index);
    }
    return;
  }
}

struct StoreStatistics {
  const SparseAttentionParams& params;

  __device__ void operator()(int query, int head, float max, float sum) const {
    if (params.log_sum_exp.data != nullptr)
      *params.log_sum_exp.at<float>(query, head) = max + log_approx(sum);
    // A running maximum passes over NaN, but the sum keeps it.
    if (params.max_scores.data != nullptr)
      *params.max_scores.at<float>(query, head) = isnan(sum) ? sum : max;
  }
};

}  // namespace onepass
