// From a token's scores to its list, by the blocks of a cluster or by one warp.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "device/cluster.cuh"
#include "device/warp.cuh"
#include "ops/select/select_keys.h"

namespace onepass {

// The threads that store a list.
struct WholeBlock {
  __device__ static int index() { return thread_index(); }
  __device__ static int size() { return block_size(); }
};

struct OneWarp {
  __device__ static int index() { return lane_index(); }
  __device__ static int size() { return kWarpSize; }
};

// Stores a token's list. All of the threads call each function together.
template <typename Threads = WholeBlock>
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
    for (int i = Threads::index(); i < count; i += Threads::size())
      without_row = max(without_row, store_run(entries + i * each(), pool(i) * each(), each()));
    report(without_row);
  }

  // The same for all pools at once, by one warp. Usually each pool has adjacent rows, and their
  // first rows then give any lane any entry. `first_rows` has room for `count` in shared memory.
  template <typename Pool>
  __device__ __forceinline__ void store_all_pools(int count, Pool pool, int32_t* first_rows) const {
    static_assert(std::is_same_v<Threads, OneWarp>);
    if (!std::has_single_bit<unsigned>(each()) || !find_first_rows(count, pool, first_rows))
        [[unlikely]] {
      store_pools(0, count, pool);
      return;
    }
    const int bits = __ffs(each()) - 1;
    store_in_lines(count * each(),
                   [&](int entry) { return first_rows[entry >> bits] + (entry & (each() - 1)); });
  }

  // The tail, the padding and the count. The last warp is the likeliest to be idle.
  __device__ void store_rest() const {
    const int first = min(list_.visible_pools(), params_.k) * each();
    if (Threads::index() == Threads::size() - 1 && list_.tail() > 0)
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

  // Entry i gets value(i). A list may start at any address, so the lanes start from the cache line
  // before it.
  template <typename Value>
  __device__ __forceinline__ void store_in_lines(int count, Value value) const {
    constexpr int kLineBytes = 128;
    int32_t* entries = this->entries();
    const auto skew =
        static_cast<int>(reinterpret_cast<uintptr_t>(entries) % kLineBytes / sizeof(int32_t));
#pragma unroll 2
    for (int i = 4 * lane_index() - skew; i < count; i += 4 * kWarpSize) {
      if (i >= 0 && i + 4 <= count) [[likely]] {
        *reinterpret_cast<int4*>(entries + i) = {value(i), value(i + 1), value(i + 2),
                                                 value(i + 3)};
        continue;
      }
#pragma unroll 1
      for (int j = max(i, 0); j < min(i + 4, count); ++j) entries[j] = value(j);
    }
  }

  // Returns false unless each pool lies within a page, and no row comes near the limits of int32.
  // That leaves the rare cases, and all reports, to store_pools.
  template <typename Pool>
  __device__ __forceinline__ bool find_first_rows(int count, Pool pool, int32_t* first_rows) const {
    if (list_.offset() < 0 || list_.offset() > INT32_MAX - list_.visible_pools() * each())
      return false;
    const auto position_of = [&](int i) {
      return static_cast<int>(list_.offset()) + pool(i) * each();
    };
    const PageTable& table = params_.row_table;
    if (!table) {
#pragma unroll 4
      for (int i = lane_index(); i < count; i += kWarpSize) first_rows[i] = position_of(i);
      __syncwarp();
      return true;
    }

    constexpr int kInFlight = 4;  // A lane's reads of the table.
    const int page_size = table.page_size.value();
    const uint64_t safe_pages = table.page_size.divide(INT32_MAX).quotient;
    bool is_usual = true;
#pragma unroll 1
    for (int first = lane_index(); first < count; first += kInFlight * kWarpSize) {
      std::array<PageTable::Place, kInFlight> places;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        places[i] = table.find(list_.request(), position_of(min(first + i * kWarpSize, count - 1)));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto page = static_cast<uint64_t>(places[i].page);
        is_usual &= page < safe_pages && places[i].row <= page_size - each();
        if (first + i * kWarpSize < count)
          first_rows[first + i * kWarpSize] =
              static_cast<int32_t>(page * page_size + places[i].row);
      }
    }
    __syncwarp();
    return !any_lane(!is_usual);
  }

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
    for (int entry = first + Threads::index(); entry < params_.width; entry += Threads::size())
      entries()[entry] = value;
  }

  __device__ void store_count(int count) const {
    if (params_.counts && Threads::index() == 0) *params_.counts.row<int32_t>(token_) = count;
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
