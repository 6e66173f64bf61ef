#include "ops/attention/sparse/sparse_plan.h"

#include <algorithm>
#include <bit>

#include "runtime/targets.h"

namespace onepass {
namespace {

// Half a tile. The plan asks for four times this before it merges through the workspace.
constexpr int kLeastEntriesPerSplit = kTileKeys / 2;

// At most three quarters full, and never so full that a key finds no slot.
UnionTable plan_table(int64_t longest_union, const Gpu& gpu) {
  constexpr int kStaticBytes = 1024;  // More than the kernel's other shared memory.
  const int64_t most_slots = std::bit_floor(
      static_cast<unsigned>((gpu.block_shared_bytes - kStaticBytes) / UnionTable::kSlotBytes));
  const auto capacity = static_cast<int>(
      std::min(round_up<int64_t>(longest_union, UnionTable::kRunRows), most_slots * 3 / 4));
  const unsigned slots = std::max(capacity * 4 / 3, capacity + UnionTable::kRoundEntries + 1);
  return {.capacity = capacity, .slot_bits = static_cast<int>(std::bit_width(slots - 1))};
}

}  // namespace

SparsePlan plan_sparse_attention(const SparseAttentionParams& params, const Gpu& gpu) {
  const AttentionParams& attention = params.attention;
  const int entries = params.lists[0].width + params.lists[1].width;
  const bool has_second_pointers = !params.values_in_keys || params.format == ONEPASS_ROWS_FP8_584;
  const AttentionWork work{.key_sets = attention.queries * attention.kv_heads,
                           .rows_per_set = attention.group,
                           .max_splits = std::max(entries / kLeastEntriesPerSplit, 1),
                           .source_bytes = FewRowsQueue::bytes(has_second_pointers),
                           .values_in_keys = params.values_in_keys,
                           .format = params.format,
                           .blocks_per_multiprocessor = kGatherBlocksPerMultiprocessor,
                           .list_entries = entries};
  // Fewer queries are likely to be a decode batch, whose lists are unrelated.
  const SharingTerms terms{.least_work_tiles = gpu.multiprocessors / 2 - gpu.multiprocessors / 8,
                           .key_cost_percent = 70};
  SparsePlan plan{plan_gather(attention, work, terms, gpu)};

  plan.table =
      plan_table(plan.groups.longest_union(int64_t{entries} << plan.groups.query_bits), gpu);
  if (plan.groups.count > 0) {
    plan.unions = gpu.accept({.blocks = plan.groups.count,
                              .threads = UnionTable::kThreads,
                              .shared_bytes = UnionTable::kSlotBytes << plan.table.slot_bits});
  }
  plan.workspace_bytes +=
      (sizeof(int32_t) + sizeof(uint8_t)) * plan.groups.count * plan.table.capacity;
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void sparse_attention_cuda(const SparseAttentionParams& params, const SparsePlan& plan,
                           const onepass_context& context) {
  const QueryGroups groups = plan.groups_in(context.workspace);
  if (plan.unions) {
    auto* keys = static_cast<int32_t*>(plan.own_part(context.workspace));
    auto* query_masks =
        reinterpret_cast<uint8_t*>(keys + int64_t{groups.count} * plan.table.capacity);
    const ListUnions unions{plan.table, keys, query_masks};
    if_built<Suffix::kSm90a, sparse_unions_cuda>(params, plan.unions, groups, unions,
                                                 context.stream);
    for (const CoreLaunch& launch : plan.shared.launches())
      if_built<Suffix::kSm90a, sparse_attention_groups_cuda>(params, launch, groups, unions,
                                                             context);
  }
  for (const CoreLaunch& launch : plan.single.launches()) {
    if (launch.core == AttentionCore::kManyRows) {
      if_built<Suffix::kSm90a, sparse_attention_many_rows_cuda>(params, launch, groups, context);
    } else if (launch.core == AttentionCore::kMidRows) {
      if_built<Suffix::kSm90a, sparse_attention_mid_rows_cuda>(params, launch, groups, context);
    } else {
      sparse_attention_few_rows_cuda(params, launch, groups, context);
    }
  }
}
#endif

}  // namespace onepass
