// sparse_attention on the mid-rows core, whose barriers are in mid_rows/mainloop_sm90a.cuh.
#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/mid_rows/mainloop_sm90a.cuh"
#include "ops/attention/sparse/list_scan.cuh"

namespace onepass {
namespace {

using Queue = RowQueue<mid_rows::kWarps, mid_rows::kMaxKeys>;

template <onepass_row_format kFormat, int kRows>
__global__ void __launch_bounds__(mid_rows::kThreads, 1)
    sparse_attention_mid_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                              const __grid_constant__ SparseAttentionParams params,
                              QueryGroups groups) {
  using Queries = mid_rows::QueryLoader<kRows>;
  constexpr int kQueueOffset = mid_rows::memory_bytes(kRows);
  static_assert(kQueueOffset + Queue::bytes(false) == mid_rows::shared_bytes(kRows));
  const AttentionParams& attention = params.attention;
  const auto work = WorkTile::of_block(plan, kRows);
  const int query = work.key_set;
  const int first_head = work.kv_head * attention.group + work.first_row;
  const int rows = min(attention.group - work.first_row, kRows);
  follow_previous_launch();
  if (any_lane(groups.has_finished(0, query))) return;

  ListScan<Queue, kFormat, mid_rows::kTileKeys> scan(params, work, plan.splits.value());
  const Queries queries(Queries::row() < rows
                            ? attention.q.at<const BFloat16>(0, query, first_head + Queries::row())
                            : nullptr);
  Queue& queue = *dynamic_shared<Queue>(kQueueOffset);
  const int count = uniform(scan.fill(queue));
  const bool is_bad = any_lane(scan.met_bad_value());

  mid_rows::Team<kFormat, kRows> team(queue.rows.data(), count);
  // The barrier between the stages keeps every warp's first tile ahead of all second ones.
  team.fetch_first_tile(0);
  queries.store(attention.scale);
  team.fetch_first_tile(1);
  team.attend();
  if (is_bad) team.poison();
  team.store_partials();
  const SplitMerge<kMaxValueSize, kRows, 1, mid_rows::kThreads, /*kOneRoundFrom=*/4> merge(
      plan, scratch, MergeSlot::of(plan, work), work.split, rows);
  merge.run([&](int row, int channel, const PartialQuad& total) {
    const int head = first_head + row;
    store_normalized(attention.out.at<BFloat16>(0, query, head) + channel, total,
                     attention.sink(head));
    if (channel == 0) StoreStatistics{params}(query, head, total.max, total.sum);
  });
  if (is_bad && warp_index() == 0) report_bad_value(params, query);
}

}  // namespace

void sparse_attention_mid_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context) {
  with_fp8_format(params.format, [&]<onepass_row_format kFormat>() {
    if constexpr (mid_rows::takes(kFormat)) {
      with_constant<mid_rows::kMaxRows / 2, mid_rows::kMaxRows>(
          plan.split.row_fragments * kRowsPerFragment, [&]<int kRows>() {
            launch_core<sparse_attention_mid_rows<kFormat, kRows>>(plan, context, params, groups);
          });
    }
  });
}

}  // namespace onepass
