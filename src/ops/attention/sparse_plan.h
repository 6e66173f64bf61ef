// Which kernels run a call of sparse_attention, and how.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/attention/few_rows_plan.h"
#include "ops/attention/sparse_attention.h"

namespace onepass {

// Neighbouring queries with few heads each, which fill the many-rows core's rows together and
// gather the union of their lists once. The arrays are in the workspace, and null where nothing is
// shared.
struct SharedQueries {
  static constexpr int kNotShared = -1;

  int groups;
  int query_bits;    // A group has 2^query_bits queries.
  int percent;       // Of its lists' total length, beyond which a union does not pay.
  int capacity;      // Of a union.
  int32_t* sizes;    // [group], or kNotShared: its queries are then taken singly.
  int32_t* keys;     // [group][capacity], ascending.
  uint8_t* viewers;  // Likewise: a bit for each 8 rows whose query lists the key.

  [[nodiscard]] ONEPASS_INLINE int64_t longest_union(int64_t entries) const {
    return entries * percent / 100;
  }

  [[nodiscard]] ONEPASS_INLINE bool has_finished(int query) const {
    return sizes != nullptr && sizes[query >> query_bits] != kNotShared;
  }
};

// The rows that a block has found and not yet attended to. A row's *companion* is its value or its
// scales, where those lie apart from it; otherwise that array is left out.
struct RowQueue {
  static constexpr int kCapacity = 1024;

  std::array<int, kFewRowsWarps> scan_scratch;
  std::array<const std::byte*, kCapacity> rows;
  std::array<const std::byte*, kCapacity> companions;

  static constexpr int bytes(bool with_companions) {
    return static_cast<int>(with_companions ? sizeof(RowQueue) : offsetof(RowQueue, companions));
  }
};

inline bool needs_companions(const SparseAttentionParams& params) {
  return !params.values_in_keys || params.format == ONEPASS_ROWS_FP8_584;
}

struct SparsePlan {
  SharedQueries shared;  // With no groups, there is only the launch for single queries.
  FewRowsPlan single;
  bool many_rows;  // The core for single queries.
  size_t workspace_bytes;
  size_t counter_bytes;
};

SparsePlan plan_sparse_attention(const SparseAttentionParams& params, const Gpu& gpu);
void sparse_attention_cuda(const SparseAttentionParams& params, const SparsePlan& plan,
                           const onepass_context& context);

// Its launches, in order. It takes one of the last two.
void sparse_unions_cuda(const SparseAttentionParams& params, const SharedQueries& shared,
                        void* stream);
void sparse_attention_unions_cuda(const SparseAttentionParams& params, const SharedQueries& shared,
                                  const onepass_context& context);
void sparse_attention_few_rows_cuda(const SparseAttentionParams& params, const FewRowsPlan& plan,
                                    const SharedQueries& shared, const onepass_context& context);
void sparse_attention_many_rows_cuda(const SparseAttentionParams& params, const FewRowsPlan& plan,
                                     const SharedQueries& shared, const onepass_context& context);

}  // namespace onepass
