// sparse_attention on the few-rows core, whose barriers are in few_rows/mainloop_sm90.cuh.
//
// A query's two lists count as one, whose tiles the KV splits take in turn. Each split drops the
// padding as it queues the rows, so padding costs next to nothing. A split that meets a bad value
// ends with a sum of NaN, which reaches the whole result through the merge.
#include <array>
#include <type_traits>

#include "ops/attention/few_rows/gathered_keys_sm90.cuh"
#include "ops/attention/few_rows/rows_fp8_block.cuh"
#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/sparse/entries.cuh"
#include "ops/attention/sparse/sparse_plan.h"

namespace onepass {
namespace {

// Walks a split's entries in rounds, in which each thread takes four.
template <typename T, onepass_row_format kFormat>
class ListScan {
 public:
  using Queue = RowQueue;

  __device__ ListScan(const SparseAttentionParams& params, const WorkTile& work, int splits)
      : params_(params),
        entries_(params, work.key_set),
        kv_head_(work.kv_head),
        round_start_(work.split * kTileKeys),
        thread_offset_(thread_index() / kThreadsPerTile * splits * kTileKeys +
                       thread_index() % kThreadsPerTile * kEach),
        round_stride_(kRoundEntries * splits) {
    load_round();
  }

  [[nodiscard]] __device__ bool done() const { return round_start_ >= entries_.width(); }

  // It is the same in all of the block's threads.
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
      const PrefixSum found = block_prefix_sum(own, queue.scan_scratch.data());
      int position = count + found.before;
#pragma unroll
      for (const int key : keys) {
        if (key != kNoKey) enqueue(queue, position++, key);
      }
      count += found.total;
      met_bad_index_ |= any_thread(has_bad_index);
    }
    // The last tile is filled up with the first row. That copy is masked, and a NaN in the row
    // would reach the result anyway.
    if (const int position = count + thread_index(); position < round_up(count, kTileKeys)) {
      queue.rows[position] = queue.rows[0];
      if (has_second_pointers()) queue.values_or_scales[position] = queue.values_or_scales[0];
    }
    if (count % kTileKeys != 0) __syncthreads();
    return count;
  }

  template <typename Tile>
  __device__ void gather(const Tile& tile, const Queue& queue, int first, int /*count*/) const {
    const auto element = [](const std::byte* row) { return reinterpret_cast<const T*>(row); };
    if constexpr (kFormat != ONEPASS_ROWS_PLAIN) {
      tile.gather(&queue.rows[first], &queue.values_or_scales[first]);
    } else if (params_.values_in_keys) {
      Tile{tile.keys, tile.keys}.gather(
          [&](int key) { return KeyRow<T>{element(queue.rows[first + key]), nullptr, true}; });
    } else {
      tile.gather([&](int key) {
        return KeyRow<T>{element(queue.rows[first + key]),
                         element(queue.values_or_scales[first + key]), true};
      });
    }
  }

  __device__ static float bias(const Queue& /*queue*/, int /*position*/) { return -0.0F; }

 private:
  static constexpr int kEach = 4;
  static constexpr int kThreadsPerTile = kTileKeys / kEach;
  static constexpr int kRoundEntries = kFewRowsThreads * kEach;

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

constexpr int resident_blocks(int fragments, bool wide_slices) {
  if (fragments > 1) return 2;
  return wide_slices ? 3 : 4;
}

template <typename T, int kKeySize, int kFragments, onepass_row_format kFormat,
          bool kWideSlices = false>
__global__ void __launch_bounds__(kFewRowsThreads, resident_blocks(kFragments, kWideSlices))
    sparse_attention_few_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                              const __grid_constant__ SparseAttentionParams params,
                              QueryGroups groups) {
  constexpr int kValueSize = std::min(kKeySize, kMaxValueSize);
  constexpr bool kPlain = kFormat == ONEPASS_ROWS_PLAIN;
  using Format = std::conditional_t<kPlain, PlainRows<T, kKeySize, kValueSize, kFragments>,
                                    Fp8Rows<kFormat, kFragments, kWideSlices ? 2 : 4>>;
  using Core = FewRowsAttention<T, kKeySize, kValueSize, kFragments, Format>;
  follow_previous_launch();
  const auto work = WorkTile::of_block(plan, Core::kRows);
  if (groups.has_finished(0, work.key_set)) return;

  ListScan<T, kFormat> scan(params, work, plan.splits.value());
  Core core(params.attention, plan, work, {.batch = 0, .first = work.key_set, .count = 1},
            !kPlain || plan.values_in_keys);
  stage_queries<kKeySize>(core);
  attend_to_scan(core, scan);
  const bool is_bad = scan.met_bad_value();
  if (is_bad) core.format().poison();
  core.finish(scratch, StoreStatistics{params});
  if (is_bad && warp_index() == 0) report_bad_value(params, work.key_set);
}

}  // namespace

void sparse_attention_few_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context) {
  if (params.format == ONEPASS_ROWS_PLAIN) {
    with_few_rows_variant<256, 512, 576>(
        params.attention, plan.split, [&]<typename T, int kKeySize, int, int kFragments>() {
          launch_core<sparse_attention_few_rows<T, kKeySize, kFragments, ONEPASS_ROWS_PLAIN>>(
              plan, context, params, groups);
        });
    return;
  }
  with_fp8_format(params.format, [&]<onepass_row_format kFormat>() {
    constexpr int kKeySize = fp8_layout(kFormat).channels();
    if (plan.split.wide_slices) {
      launch_core<sparse_attention_few_rows<BFloat16, kKeySize, 1, kFormat, true>>(plan, context,
                                                                                   params, groups);
      return;
    }
    with_constant<1, 2>(plan.split.row_fragments, [&]<int kFragments>() {
      launch_core<sparse_attention_few_rows<BFloat16, kKeySize, kFragments, kFormat>>(
          plan, context, params, groups);
    });
  });
}

}  // namespace onepass
