#include "ops/attention/sparse_plan.h"

#include <algorithm>
#include <bit>

#include "ops/attention/many_rows_plan.h"

namespace onepass {
namespace {

// Half a tile. The plan asks for four times this before it takes a second merge.
constexpr int kLeastEntriesPerSplit = kTileKeys / 2;

// Only where the groups fill the GPU: a decode batch is smaller, and its lists are unrelated.
SharedQueries plan_sharing(const SparseAttentionParams& params, int entries, const Gpu& gpu) {
  const AttentionParams& attention = params.attention;
  const unsigned rows =
      std::bit_ceil(static_cast<unsigned>(std::max(attention.group, kRowsPerFragment)));
  if (rows >= kManyRows || attention.kv_heads > 1 || attention.sizes.value != kMaxValueSize ||
      !params.values_in_keys)
    return {};
  const int queries = kManyRows / static_cast<int>(rows);
  // Alone, a query with few heads costs less for each key than a union does, above all in FP8.
  const int few_heads_percent = params.format == ONEPASS_ROWS_PLAIN ? 60 : 35;
  SharedQueries shared{.groups = ceil_div(attention.queries, queries),
                       .query_bits = std::countr_zero(static_cast<unsigned>(queries)),
                       .percent = queries > 2 ? few_heads_percent : 85};
  const auto capacity = round_up<int64_t>(shared.longest_union(int64_t{entries} * queries), 4);
  if (shared.groups < gpu.multiprocessors || capacity == 0 || capacity > INT32_MAX / 2) return {};
  shared.capacity = static_cast<int>(capacity);
  return shared;
}

}  // namespace

SparsePlan plan_sparse_attention(const SparseAttentionParams& params, const Gpu& gpu) {
  const AttentionParams& attention = params.attention;
  const int entries = params.lists[0].width + params.lists[1].width;
  const FewRowsWork work{.key_sets = attention.queries * attention.kv_heads,
                         .rows_per_set = attention.group,
                         .max_splits = std::max(entries / kLeastEntriesPerSplit, 1),
                         .source_bytes = RowQueue::bytes(needs_companions(params)),
                         .values_in_keys = params.values_in_keys,
                         .format = params.format,
                         .crowding = kGatherCrowding};
  const bool many_rows = suits_many_rows(attention, work);
  const FewRowsPlan single =
      many_rows ? plan_many_rows(attention, work, gpu) : plan_few_rows(attention, work, gpu);
  const SharedQueries shared = plan_sharing(params, entries, gpu);
  const size_t union_bytes =
      sizeof(int32_t) + shared.capacity * (sizeof(int32_t) + sizeof(uint8_t));
  return {.shared = shared,
          .single = single,
          .many_rows = many_rows,
          .workspace_bytes = single.workspace_bytes + shared.groups * union_bytes,
          .counter_bytes = single.counter_bytes};
}

#ifdef ONEPASS_WITH_CUDA
void sparse_attention_cuda(const SparseAttentionParams& params, const SparsePlan& plan,
                           const onepass_context& context) {
  SharedQueries shared = plan.shared;
  if (shared.groups > 0) {
    shared.sizes = reinterpret_cast<int32_t*>(static_cast<std::byte*>(context.workspace) +
                                              plan.single.workspace_bytes);
    shared.keys = shared.sizes + shared.groups;
    shared.viewers =
        reinterpret_cast<uint8_t*>(shared.keys + int64_t{shared.groups} * shared.capacity);
    sparse_unions_cuda(params, shared, context.stream);
    sparse_attention_unions_cuda(params, shared, context);
  }
  (plan.many_rows ? sparse_attention_many_rows_cuda : sparse_attention_few_rows_cuda)(
      params, plan.single, shared, context);
}
#endif

}  // namespace onepass
