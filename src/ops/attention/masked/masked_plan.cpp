#include "ops/attention/masked/masked_plan.h"

#include <algorithm>

#include "runtime/targets.h"

namespace onepass {
namespace {

// Fewer groups leave so much of the GPU idle that they lose to single queries even on a dense mask.
// A single query pays for its scan as well as its keys.
constexpr SharingTerms kSharingTerms{.least_work_tiles = 4, .key_cost_percent = 100};

MaskBitmap bitmap_at(void* data, const MaskedAttentionParams& params) {
  return {.data = static_cast<uint8_t*>(data),
          .vectors = std::max(ceil_div(params.columns, MaskBitmap::kVectorColumns), 1)};
}

}  // namespace

MaskedPlan plan_masked_attention(const MaskedAttentionParams& params, const Gpu& gpu) {
  const AttentionParams& attention = params.attention;
  const AttentionWork work{.key_sets = attention.batch * attention.queries * attention.kv_heads,
                           .rows_per_set = attention.group,
                           .max_splits = std::max(params.columns / kMaskRun, 1),
                           .source_bytes = sizeof(ColumnQueue),
                           .values_in_keys = params.values_in_keys,
                           .blocks_per_multiprocessor = kGatherBlocksPerMultiprocessor,
                           .bias = ScoreBias::kByKey};
  if (params.is_q8) return {plan_few_rows_gather(attention, work, gpu)};
  MaskedPlan plan{plan_gather(attention, work, kSharingTerms, gpu)};

  const int row_bytes = bitmap_at(nullptr, params).row_bytes();
  const int query_rows = plan.single.has_many_rows() ? query_bitmap_rows(params) : 0;
  if (plan.groups.count > 0)
    plan.group_bitmaps = gpu.accept({.blocks = plan.groups.count, .threads = kGroupBitmapThreads});
  if (query_rows > 0) {
    const int parts = ceil_div(row_bytes, kQueryBitmapBlockBytes);
    plan.blocks_per_query_bitmap = Divisor(parts);
    plan.query_bitmaps =
        gpu.accept({.blocks = int64_t{query_rows} * parts, .threads = kQueryBitmapThreads});
  }

  // The queries' rows of bits overwrite those of the groups.
  const size_t rows = std::max(plan.groups.count, query_rows);
  plan.workspace_bytes += rows * row_bytes;
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void masked_attention_cuda(const MaskedAttentionParams& params, const MaskedPlan& plan,
                           const onepass_context& context) {
  const QueryGroups groups = plan.groups_in(context.workspace);
  const MaskBitmap bitmap = bitmap_at(plan.own_part(context.workspace), params);
  if (plan.group_bitmaps) {
    if_built<Suffix::kSm90a, group_bitmaps_cuda>(params, plan, groups, bitmap, context.stream);
    for (const CoreLaunch& launch : plan.shared.launches())
      if_built<Suffix::kSm90a, masked_attention_groups_cuda>(params, launch, groups, bitmap,
                                                             context);
  }
  if (plan.query_bitmaps)
    if_built<Suffix::kSm90a, query_bitmaps_cuda>(params, plan, groups, bitmap, context.stream);
  for (const CoreLaunch& launch : plan.single.launches()) {
    if (launch.core == AttentionCore::kManyRows) {
      if_built<Suffix::kSm90a, masked_attention_many_rows_cuda>(params, launch, groups, bitmap,
                                                                context);
    } else {
      masked_attention_few_rows_cuda(params, launch, groups, context);
    }
  }
}
#endif

}  // namespace onepass
