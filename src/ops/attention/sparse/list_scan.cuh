// Queues the rows that a KV split of a query attends to.
//
// A query's two lists count as one, whose runs of 16 entries the splits take in turn. Each split
// drops the padding as it queues the rows, so padding costs next to nothing. A split that meets a
// bad value must end with a sum of NaN, which reaches the whole result through the merge.
#pragma once

#include <array>

#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/sparse/entries.cuh"
#include "ops/attention/sparse/sparse_plan.h"

namespace onepass {

// Walks a split's entries in rounds, in which each thread takes four. The core's tiles have
// kCoreTile keys. The warps that fill the queue meet at the named barrier kBarrier.
template <typename CoreQueue, onepass_row_format kFormat, int kCoreTile, int kBarrier>
class ListScan {
 public:
  using Queue = CoreQueue;

  __device__ ListScan(const SparseAttentionParams& params, const WorkTile& work, int splits)
      : params_(params),
        entries_(params, work.key_set),
        kv_head_(work.kv_head),
        round_start_(work.split * kRun),
        thread_offset_(thread() / kThreadsPerRun * splits * kRun +
                       thread() % kThreadsPerRun * kEach),
        round_stride_(kRoundEntries * splits) {
    load_round();
  }

  [[nodiscard]] __device__ bool done() const { return round_start_ >= entries_.width(); }

  // It is the same in all of the scan's threads.
  [[nodiscard]] __device__ bool met_bad_value() const {
    return met_bad_index_ || entries_.has_bad_length();
  }

  __device__ int fill(Queue& queue) {
    int count = 0;
    while (!done() && count + kRoundEntries <= Queue::kCapacity) {
      std::array<int, kEach> keys;
      int own = 0;
      bool has_bad_index = false;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        keys[i] = entries_.key(round_start_ + thread_offset_ + i, indices_[i]);
        own += keys[i] != kNoKey ? 1 : 0;
        has_bad_index |= entries_.is_bad(round_start_ + thread_offset_ + i, indices_[i]);
      }
      round_start_ += round_stride_;
      if (!done()) load_round();
      const PrefixSum found = prefix_sum(own, thread() / kWarpSize, Queue::kWarps,
                                         queue.scan_scratch.data(), synchronize);
      int position = count + found.before;
#pragma unroll
      for (const int key : keys) {
        if (key != kNoKey) enqueue(queue, position++, key);
      }
      count += found.total;
      met_bad_index_ |= named_barrier_any<Queue::kWarps>(kBarrier, has_bad_index);
    }
    // The last tile is filled up with the first row. That copy is masked, and a NaN in the row
    // would reach the result anyway.
    if (const int position = count + thread(); position < round_up(count, kCoreTile)) {
      queue.rows[position] = queue.rows[0];
      if (has_second_pointers()) queue.values_or_scales[position] = queue.values_or_scales[0];
    }
    if (count % kCoreTile != 0) synchronize();
    return count;
  }

 protected:
  [[nodiscard]] __device__ bool values_in_keys() const { return params_.values_in_keys; }

 private:
  static constexpr int kRun = 16;
  static constexpr int kEach = 4;
  static constexpr int kThreadsPerRun = kRun / kEach;
  static constexpr int kRoundEntries = Queue::kThreads * kEach;

  __device__ static int thread() { return thread_index() % Queue::kThreads; }
  __device__ static void synchronize() { named_barrier_sync<Queue::kWarps>(kBarrier); }

  [[nodiscard]] __device__ bool has_second_pointers() const {
    return kFormat == ONEPASS_ROWS_PLAIN ? !params_.values_in_keys
                                         : kFormat == ONEPASS_ROWS_FP8_584;
  }

  __device__ void enqueue(Queue& queue, int position, int key) const {
    const KeyList& list = params_.lists[list_of(key)];
    const std::byte* row = list.rows.body(row_of(key)) + kv_head_ * list.rows.head_stride;
    queue.rows[position] = row;
    if (!has_second_pointers()) return;
    queue.values_or_scales[position] = kFormat == ONEPASS_ROWS_PLAIN
                                           ? row + list.value_offset
                                           : list.rows.scales(row_of(key), fp8_layout(kFormat));
  }

  __device__ void load_round() {
#pragma unroll
    for (int i = 0; i < kEach; ++i) indices_[i] = entries_.load(round_start_ + thread_offset_ + i);
  }

  const SparseAttentionParams& params_;
  SparseEntries entries_;
  int kv_head_;
  int round_start_;
  int thread_offset_;
  int round_stride_;
  bool met_bad_index_ = false;
  std::array<int, kEach> indices_;
};

}  // namespace onepass
