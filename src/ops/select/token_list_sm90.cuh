// From a token's scores to its list, by the blocks of a cluster.
#pragma once

#include "ops/select/radix_select_sm90.cuh"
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
    store(entries, count * each(), [&](int entry) {
      const auto [i, member] = params_.pool_entries.divide(entry);
      return pool(i) * each() + member;
    });
  }

  // The tail, the padding and the count.
  __device__ void store_rest() const {
    const int first = min(list_.visible_pools(), params_.k) * each();
    store(entries() + first, list_.tail(),
          [&](int i) { return list_.visible_pools() * each() + i; });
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

  template <typename IndexOf>
  __device__ void store(int32_t* entries, int count, IndexOf index_of) const {
    // The stores would keep a thread's lookups from overlapping, so those first bring their lines.
    if (params_.row_table) {
      for (int entry = block_size() + thread_index(); entry < count; entry += block_size()) {
        if (const void* page = list_.page_entry(index_of(entry))) prefetch_to_l1(page);
      }
    }
    int without_row = -1;
    for (int entry = thread_index(); entry < count; entry += block_size()) {
      const int index = index_of(entry);
      const int32_t row = list_.row_of(index);
      entries[entry] = row;
      if (row == kBadIndex) without_row = index;
    }
    if (without_row >= 0) [[unlikely]] {
      const auto [rule, element, value] = list_.culprit(without_row);
      params_.log.report(rule, element, value);
    }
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

// All threads of the cluster call this.
__device__ __forceinline__ void list_token(const SelectKeysParams& params, const SelectedList& list,
                                           int token, const float* scores) {
  const ListWriter writer(params, list, token);
  const auto store = [&](int first, int count, auto pool) {
    writer.store_pools(first, count, pool);
  };
  const bool is_listed =
      list.visible_pools() >= 0 && radix_select(scores, list.visible_pools(), params.k, store);
  if (cluster_rank() == 0) is_listed ? writer.store_rest() : writer.store_bad_list();
}

}  // namespace onepass
