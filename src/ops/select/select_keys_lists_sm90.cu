// The second step of select_keys: a radix select from each token's scores to its list, with a
// cluster for each token.
#include "device/launch.cuh"
#include "ops/select/radix_select_sm90.cuh"
#include "ops/select/select_keys.h"

namespace onepass {
namespace {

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
__device__ void report_bad_requests(const SelectKeysParams& params) {
  const Requests& requests = params.requests;
#pragma unroll 1
  for (int index = thread_index(); index < requests.count(); index += block_size()) {
    const Request request = requests[index];
    if (request.is_bad()) requests.report(request, /*is_padding=*/false, params.log);
  }
}

__global__ void __launch_bounds__(RadixSelectPlan::kMaxThreads)
    select_keys_lists(const __grid_constant__ SelectKeysParams params,
                      const __grid_constant__ ScoreChunk chunk) {
  // Where the scores kernel comes first, it has already waited for whatever wrote the lengths.
  if (chunk.pitch == 0) wait_for_previous_launch();
  const int token = chunk.first_token + cluster_index();
  const SelectedList list(params, token);
  if (token == 0 && cluster_rank() == 0) report_bad_requests(params);
  follow_previous_launch();
  const ListWriter writer(params, list, token);
  const auto store = [&](int first, int count, auto pool) {
    writer.store_pools(first, count, pool);
  };
  const bool is_listed = list.visible_pools() >= 0 &&
                         radix_select(chunk.of(token), list.visible_pools(), params.k, store);
  if (cluster_rank() == 0) is_listed ? writer.store_rest() : writer.store_bad_list();
}

}  // namespace

void list_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                    const ScoreChunk& chunk, void* stream) {
  const bool is_last = chunk.end_token == params.requests.tokens();
  launch<select_keys_lists>(is_last ? plan.last_lists : plan.lists, stream, params, chunk);
}

}  // namespace onepass
