// From a token's scores to its list, by the blocks of a cluster.
#pragma once

#include "device/cluster_sm90.cuh"
#include "device/warp.cuh"
#include "ops/select/select_keys.h"

namespace onepass {

// Stores a token's list. All threads of a block call each function together.
class ListWriter {
 public:
  __device__ ListWriter(const SelectKeysParams& params, const SelectedList& list, int token)
      : params_(params), list_(list), token_(token) {}

  // pool(i) is the selected pool `first + i`, for i below `count`.
  template <typename Pool>
  __device__ void store_pools(int first, int count, Pool pool) const {
    int32_t* entries = this->entries() + first * each();
    int without_row = -1;
#pragma unroll 1
    for (int i = thread_index(); i < count; i += block_size())
      without_row = max(without_row, store_run(entries + i * each(), pool(i) * each(), each()));
    report(without_row);
  }

  // The tail, the padding and the count. The last warp is the likeliest to be idle.
  __device__ void store_rest() const {
    const int first = min(list_.visible_pools(), params_.k) * each();
    if (thread_index() == block_size() - 1 && list_.tail() > 0)
      report(store_run(entries() + first, list_.visible_pools() * each(), list_.tail()));
    fill(first + list_.tail(), -1);
    store_count(first + list_.tail());
  }

  // The count covers the whole list, so that the attention meets the bad indices.
  __device__ void store_bad_list() const {
    fill(0, kBadIndex);
    store_count(params_.width);
  }

 private:
  [[nodiscard]] __device__ int each() const { return params_.pool_entries.value(); }
  [[nodiscard]] __device__ int32_t* entries() const { return params_.indices.row<int32_t>(token_); }

  // Stores the rows of `count` adjacent indices, and returns an index that has none, or -1. They
  // are usually in one page, which is then looked up once.
  __device__ int store_run(int32_t* entries, int first, int count) const {
    const int32_t first_row = list_.row_of(first);
    if (list_.are_adjacent(first, first_row, count)) [[likely]] {
#pragma unroll 4
      for (int i = 0; i < count; ++i) entries[i] = first_row + i;
      return -1;
    }
    int without_row = -1;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      entries[i] = list_.row_of(first + i);
      if (entries[i] == kBadIndex) without_row = first + i;
    }
    return without_row;
  }

  __device__ void report(int without_row) const {
    if (without_row < 0) [[likely]]
      return;
    const auto [rule, element, value] = list_.culprit(without_row);
    params_.log.report(rule, element, value);
  }

  __device__ void fill(int first, int32_t value) const {
    for (int entry = first + thread_index(); entry < params_.width; entry += block_size())
      entries()[entry] = value;
  }

  __device__ void store_count(int count) const {
    if (params_.counts && thread_index() == 0) *params_.counts.row<int32_t>(token_) = count;
  }

  const SelectKeysParams& params_;
  const SelectedList& list_;
  int token_;
};

// A request whose offsets are bad may have no token, so one block looks at them all.
__device__ inline void report_bad_requests(const SelectKeysParams& params) {
  const Requests& requests = params.requests;
#pragma unroll 1
  for (int index = thread_index(); index < requests.count(); index += block_size()) {
    const Request request = requests[index];
    if (request.is_bad()) requests.report(request, /*is_padding=*/false, params.log);
  }
}

// The part of a token's list that needs no scores. One block calls this, and its stores must
// precede the barriers of the selection.
__device__ inline void list_rest(const SelectKeysParams& params, const SelectedList& list,
                                 int token) {
  if (list.visible_pools() >= 0) ListWriter(params, list, token).store_rest();
}

// All threads of the cluster call this. select(store) is like radix_select.
template <typename Select>
__device__ __forceinline__ void list_pools(const SelectKeysParams& params, const SelectedList& list,
                                           int token, Select select) {
  const ListWriter writer(params, list, token);
  const auto store = [&](int first, int count, auto pool) {
    writer.store_pools(first, count, pool);
  };
  if (!(list.visible_pools() >= 0 && select(store)) && cluster_rank() == 0) writer.store_bad_list();
}

}  // namespace onepass
