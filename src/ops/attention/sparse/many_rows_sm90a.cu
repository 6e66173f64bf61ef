// sparse_attention on the many-rows core: for the heads of one query, or for neighbouring queries
// that share the union of their lists. The barriers are in many_rows/mainloop_sm90a.cuh.
#include <array>

#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/many_rows/mainloop_sm90a.cuh"
#include "ops/attention/sparse/entries.cuh"
#include "ops/attention/sparse/sparse_plan.h"

namespace onepass {
namespace {

template <onepass_row_format kFormat>
struct CacheRows {
  const SparseAttentionParams& params;
  int kv_head;

  __device__ static FoundKey finish(const FoundKey& found) { return found; }

  [[nodiscard]] __device__ FoundRow locate(int key) const {
    const KeyList& list = params.lists[list_of(key)];
    const std::byte* body = list.rows.body(row_of(key)) + kv_head * list.rows.head_stride;
    return {key != kNoKey ? body : nullptr,
            kFormat == ONEPASS_ROWS_PLAIN ? body + list.value_offset
                                          : list.rows.scales(row_of(key), fp8_layout(kFormat))};
  }
};

// One query's two lists, each up to its last key.
template <onepass_row_format kFormat>
class OwnKeys : public CacheRows<kFormat> {
 public:
  struct Sought {
    int position;
    int index;
  };

  __device__ OwnKeys(const SparseAttentionParams& params, int query, int kv_head)
      : CacheRows<kFormat>{params, kv_head}, entries_(params, query), query_(query) {}

  __device__ int count(SourceScratch& scratch) {
    constexpr int kBatch = 8;
    const int thread = thread_index() % kWarpgroupSize;
    entries_.prefetch(kBatch * kWarpgroupSize + thread * 32);
    const int first_width = this->params.lists[0].width;
    int first_end = 0;
    int second_end = first_width;
    bool is_bad = entries_.has_bad_length();
    for (int start = 0; start < entries_.width(); start += kBatch * kWarpgroupSize) {
      const int first = start + thread;
      std::array<int, kBatch> indices;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) indices[i] = entries_.load(first + i * kWarpgroupSize);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i * kWarpgroupSize;
        const int end = entries_.key(position, indices[i]) != kNoKey ? position + 1 : 0;
        first_end = max(first_end, position < first_width ? end : 0);
        second_end = max(second_end, end);
        is_bad |= entries_.is_bad(position, indices[i]);
      }
    }
    scratch.values[thread / kWarpSize * 2] = max_warp(first_end);
    scratch.values[thread / kWarpSize * 2 + 1] = max_warp(second_end);
    if (any_lane(named_barrier_any<kWarpgroupWarps>(kProducerWarpgroup, is_bad))) [[unlikely]] {
      if (uniform(thread) == 0) report_bad_value(this->params, query_);
      __syncwarp();
      return kBadCount;
    }
    const int* ends = &scratch.values[lane_index() % kWarpgroupWarps * 2];
    first_count_ = max_warp(ends[0]);
    return first_count_ + max_warp(ends[1]) - first_width;
  }

  [[nodiscard]] __device__ Sought seek(int position, bool wanted) const {
    if (position >= first_count_) position += this->params.lists[0].width - first_count_;
    return {position, wanted ? entries_.load(position) : -1};
  }

  [[nodiscard]] __device__ FoundKey find(const Sought& sought) const {
    const int key = entries_.key(sought.position, sought.index);
    return {.key = key, .query_mask = key != kNoKey ? UINT32_MAX : 0};
  }

 private:
  SparseEntries entries_;
  int query_;
  int first_count_ = 0;
};

// A group's union, as unions_sm90a.cu has left it in the workspace.
template <onepass_row_format kFormat>
struct UnionKeys : CacheRows<kFormat> {
  const int32_t* keys;
  const uint8_t* query_masks;
  int size;

  [[nodiscard]] __device__ int count(SourceScratch& /*scratch*/) const { return size; }

  [[nodiscard]] __device__ FoundKey seek(int position, bool wanted) const {
    return wanted && position < size ? FoundKey{keys[position], query_masks[position]} : FoundKey{};
  }

  __device__ static FoundKey find(const FoundKey& sought) { return sought; }
};

template <typename Core, onepass_row_format kFormat>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    sparse_attention_many_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                               const __grid_constant__ SparseAttentionParams params,
                               const __grid_constant__ QueryGroups groups) {
  follow_previous_launch();
  const auto source_of = [&](const WorkTile& work, const WorkRows& rows) {
    return OwnKeys<kFormat>(params, rows.first_query, work.kv_head);
  };
  Core(params.attention, plan, groups, scratch).run(source_of, StoreStatistics{params});
}

template <typename Core, onepass_row_format kFormat>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    sparse_attention_groups(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                            const __grid_constant__ SparseAttentionParams params,
                            const __grid_constant__ QueryGroups groups, ListUnions unions) {
  follow_previous_launch();
  const auto source_of = [&](const WorkTile& work, const WorkRows& /*rows*/) {
    const int64_t first = int64_t{work.key_set} * unions.capacity;
    return UnionKeys<kFormat>{{params, work.kv_head},
                              unions.keys + first,
                              unions.query_masks + first,
                              groups.states[work.key_set].union_size};
  };
  Core(params.attention, plan, groups, scratch).run(source_of, StoreStatistics{params});
}

// Calls body<Core, kFormat>().
template <bool kGrouped, typename Body>
void with_row_format(const SparseAttentionParams& params, Body body) {
  if (params.format == ONEPASS_ROWS_PLAIN) {
    with_many_rows_variant<kGrouped>(params.attention, [&]<typename T, int kKeySize>() {
      using Core = ManyRowsAttention<T, kKeySize, ONEPASS_ROWS_PLAIN, kGrouped>;
      body.template operator()<Core, ONEPASS_ROWS_PLAIN>();
    });
    return;
  }
  with_fp8_format(params.format, [&]<onepass_row_format kFormat>() {
    using Core = ManyRowsAttention<BFloat16, fp8_layout(kFormat).channels(), kFormat, kGrouped>;
    body.template operator()<Core, kFormat>();
  });
}

}  // namespace

void sparse_attention_many_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                     const QueryGroups& groups, const onepass_context& context) {
  with_row_format<false>(params, [&]<typename Core, onepass_row_format kFormat>() {
    launch_core<sparse_attention_many_rows<Core, kFormat>>(plan, context, params, groups);
  });
}

void sparse_attention_groups_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                  const QueryGroups& groups, const ListUnions& unions,
                                  const onepass_context& context) {
  with_row_format<true>(params, [&]<typename Core, onepass_row_format kFormat>() {
    launch_core<sparse_attention_groups<Core, kFormat>>(plan, context, params, groups, unions);
  });
}

}  // namespace onepass
