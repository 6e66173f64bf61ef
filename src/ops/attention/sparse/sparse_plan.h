// The plan of sparse_attention, and its launches. See gather_plan.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/attention/gather/gather_plan.h"
#include "ops/attention/sparse/sparse_attention.h"

namespace onepass {

// The hash table in shared memory that a group's union is found in.
struct UnionTable {
  static constexpr int kSlotBytes = sizeof(uint32_t) + sizeof(uint8_t);
  static constexpr int kThreads = 512;
  static constexpr int kRoundEntries = 2048;  // Inserted before an overflow can be noticed.
  static constexpr int kRunRows = 4;

  int capacity;  // The rows of the longest union. It is a whole number of runs.
  int slot_bits;

  // A table of runs has slots of 8 bytes.
  [[nodiscard]] ONEPASS_INLINE int run_slot_bits() const { return slot_bits - 1; }
  [[nodiscard]] ONEPASS_INLINE bool has_room_for_runs() const {
    return capacity / kRunRows + kRoundEntries < 1 << run_slot_bits();
  }
};

// The unions of the groups' lists, in the workspace.
struct ListUnions : UnionTable {
  int32_t* keys;         // [group][capacity]
  uint8_t* query_masks;  // Likewise: a bit for each 8 rows whose query lists the key.
};

// The rows that a block has found and not yet attended to. The second array points to
// each row's value or scales, where those lie apart from the row. Otherwise it is left out.
template <int kRows>
struct RowQueue {
  static constexpr int kWarps = 4;  // That fill it.
  static constexpr int kThreads = kWarpSize * kWarps;
  static constexpr int kCapacity = kRows;

  std::array<int, kWarps> scan_scratch;
  std::array<const std::byte*, kCapacity> rows;
  std::array<const std::byte*, kCapacity> values_or_scales;

  static constexpr int bytes(bool with_second_pointers) {
    return static_cast<int>(with_second_pointers ? sizeof(RowQueue)
                                                 : offsetof(RowQueue, values_or_scales));
  }
};

using FewRowsQueue = RowQueue<1024>;
static_assert(FewRowsQueue::kWarps == kFewRowsWarps);

struct SparsePlan : GatherPlan {
  UnionTable table;
  Launch unions;  // If there are groups.
};

SparsePlan plan_sparse_attention(const SparseAttentionParams& params, const Gpu& gpu);
void sparse_attention_cuda(const SparseAttentionParams& params, const SparsePlan& plan,
                           const onepass_context& context);

// Its launches, in order. It takes one of the last three.
void sparse_unions_cuda(const SparseAttentionParams& params, const Launch& planned,
                        const QueryGroups& groups, const ListUnions& unions, void* stream);
void sparse_attention_groups_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                  const QueryGroups& groups, const ListUnions& unions,
                                  const onepass_context& context);
void sparse_attention_few_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context);
void sparse_attention_mid_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context);
void sparse_attention_many_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                     const QueryGroups& groups, const onepass_context& context);

}  // namespace onepass
