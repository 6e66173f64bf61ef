// sparse_attention on the many-rows core: for the heads of one query, or for neighbouring queries
// that share the union of their lists.
#include <array>

#include "ops/attention/many_rows_hopper.cuh"
#include "ops/attention/sparse_entries.cuh"
#include "ops/attention/sparse_plan.h"

namespace onepass {
namespace {

template <onepass_row_format kFormat>
struct CacheRows {
  static constexpr bool kHasBias = false;

  const SparseAttentionParams& params;
  int kv_head;

  [[nodiscard]] __device__ FoundRow locate(int key) const {
    const PagedRows& rows = params.lists[list_of(key)].rows;
    const std::byte* body =
        key != kNoKey ? rows.body(row_of(key)) + kv_head * rows.head_stride : nullptr;
    return {body, kFormat == ONEPASS_ROWS_PLAIN ? nullptr
                                                : rows.scales(row_of(key), fp8_layout(kFormat))};
  }
};

// One query's two lists, each up to its last key.
template <onepass_row_format kFormat>
class OwnKeys : public CacheRows<kFormat> {
 public:
  struct Found {
    int place;
    int index;
  };

  __device__ OwnKeys(const SparseAttentionParams& params, int query, int kv_head)
      : CacheRows<kFormat>{params, kv_head}, entries_(params, query) {}

  __device__ int count(SourceScratch& scratch) {
    constexpr int kBatch = 4;
    const int first_width = this->params.lists[0].width;
    int first_end = 0;
    int second_end = first_width;
    for (int first = thread_index(); first < entries_.width(); first += kBatch * kManyRowsThreads) {
      std::array<int, kBatch> indices;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) indices[i] = entries_.load(first + i * kManyRowsThreads);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int place = first + i * kManyRowsThreads;
        const int end = entries_.key(place, indices[i]) != kNoKey ? place + 1 : 0;
        first_end = max(first_end, place < first_width ? end : 0);
        second_end = max(second_end, end);
      }
    }
    scratch.values[2 * warp_index()] = max_warp(first_end);
    scratch.values[2 * warp_index() + 1] = max_warp(second_end);
    __syncthreads();
    first_count_ = max_warp(scratch.values[lane_index() & ~1]);
    return first_count_ + max_warp(scratch.values[lane_index() | 1]) - first_width;
  }

  [[nodiscard]] __device__ Found find(int place, bool wanted) const {
    if (place >= first_count_) place += this->params.lists[0].width - first_count_;
    return {place, wanted ? entries_.load(place) : -1};
  }

  [[nodiscard]] __device__ FoundKey finish(const Found& found) const {
    const int key = entries_.key(found.place, found.index);
    return {.key = key, .viewers = key != kNoKey ? UINT32_MAX : 0};
  }

 private:
  SparseEntries entries_;
  int first_count_ = 0;
};

struct OwnRows : QueryRows {
  const SparseAttentionParams& params;

  __device__ void report(int row, float log_sum, float max) const {
    store_statistics(params, own_query, head(row), log_sum, max);
  }
};

template <onepass_row_format kFormat>
struct UnionKeys : CacheRows<kFormat> {
  const int32_t* keys;
  const uint8_t* viewers;
  int size;

  [[nodiscard]] __device__ int count(SourceScratch& /*scratch*/) const { return size; }

  [[nodiscard]] __device__ FoundKey find(int place, bool wanted) const {
    return wanted && place < size ? FoundKey{keys[place], viewers[place]} : FoundKey{};
  }

  __device__ static FoundKey finish(const FoundKey& found) { return found; }
};

struct GroupRows {
  const SparseAttentionParams& params;
  const SharedQueries& shared;
  int group;

  [[nodiscard]] __device__ int head(int row) const {
    return row & ((kManyRows >> shared.query_bits) - 1);
  }
  [[nodiscard]] __device__ bool exists(int row) const {
    return head(row) < params.attention.group && query(row) < params.attention.queries;
  }
  __device__ static int batch(int /*row*/) { return 0; }
  [[nodiscard]] __device__ int query(int row) const {
    return (group << shared.query_bits) + (row << shared.query_bits) / kManyRows;
  }

  __device__ void report(int row, float log_sum, float max) const {
    store_statistics(params, query(row), head(row), log_sum, max);
  }

  // A row that one query does not see has a weight of 0, which does not hide a NaN.
  __device__ void report_not_finite() const { shared.sizes[group] = SharedQueries::kNotShared; }
};

template <typename T, int kKeySize, onepass_row_format kFormat>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    sparse_attention_many_rows(const __grid_constant__ FewRowsPlan plan, MergeScratch scratch,
                               const __grid_constant__ SparseAttentionParams params,
                               SharedQueries shared) {
  const auto item = FewRowsItem::of_block(plan, kManyRows);
  if (shared.has_finished(item.key_set)) return;
  const auto prefetch = [&](const FewRowsItem& next) {
    prefetch_queries<T, kKeySize>(params.attention, {params.attention, next, 0, next.key_set});
    for (const KeyList& list : params.lists)
      prefetch_bytes(list.indices_of(next.key_set), min(list.width, 4096) * 4);
  };
  attend_many_rows<T, kKeySize, kFormat>(params.attention, plan, scratch, item,
                                         OwnRows{{params.attention, item, 0, item.key_set}, params},
                                         OwnKeys<kFormat>(params, item.key_set, item.kv_head),
                                         [&] { with_next_item(plan, prefetch); });
}

template <typename T, int kKeySize, onepass_row_format kFormat>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    sparse_attention_unions(const __grid_constant__ FewRowsPlan plan, MergeScratch scratch,
                            const __grid_constant__ SparseAttentionParams params,
                            const __grid_constant__ SharedQueries shared) {
  const int group = block_index();
  const int size = shared.sizes[group];
  if (size == SharedQueries::kNotShared) return;
  const int64_t first = int64_t{group} * shared.capacity;
  attend_many_rows<T, kKeySize, kFormat>(
      params.attention, plan, scratch, FewRowsItem{.index = group},
      GroupRows{params, shared, group},
      UnionKeys<kFormat>{{params, 0}, shared.keys + first, shared.viewers + first, size}, [] {});
}

// Calls body<T, kKeySize, kFormat>().
template <typename Body>
void with_many_rows_variant(const SparseAttentionParams& params, Body body) {
  if (params.format == ONEPASS_ROWS_PLAIN) {
    with_activation_type(params.attention.dtype, [&]<typename T>() {
      with_constant<512, 576>(params.attention.sizes.key, [&]<int kKeySize>() {
        body.template operator()<T, kKeySize, ONEPASS_ROWS_PLAIN>();
      });
    });
    return;
  }
  with_constant<ONEPASS_ROWS_FP8_656, ONEPASS_ROWS_FP8_584, ONEPASS_ROWS_FP8_528>(
      params.format, [&]<onepass_row_format kFormat>() {
        body.template operator()<BFloat16, fp8_layout(kFormat).channels(), kFormat>();
      });
}

}  // namespace

void sparse_attention_many_rows_cuda(const SparseAttentionParams& params, const FewRowsPlan& plan,
                                     const SharedQueries& shared, const onepass_context& context) {
  with_many_rows_variant(params, [&]<typename T, int kKeySize, onepass_row_format kFormat>() {
    launch_many_rows<sparse_attention_many_rows<T, kKeySize, kFormat>, kKeySize>(plan, context,
                                                                                 params, shared);
  });
}

void sparse_attention_unions_cuda(const SparseAttentionParams& params, const SharedQueries& shared,
                                  const onepass_context& context) {
  const FewRowsPlan plan{.clusters = 1, .blocks = shared.groups};
  with_many_rows_variant(params, [&]<typename T, int kKeySize, onepass_row_format kFormat>() {
    launch_many_rows<sparse_attention_unions<T, kKeySize, kFormat>, kKeySize>(plan, context, params,
                                                                              shared);
  });
}

}  // namespace onepass
