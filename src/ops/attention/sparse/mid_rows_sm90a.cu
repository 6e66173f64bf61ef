// sparse_attention on the mid-rows core, whose barriers are in mid_rows/mainloop_sm90a.cuh.
#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/mid_rows/mainloop_sm90a.cuh"
#include "ops/attention/sparse/list_scan.cuh"

namespace onepass {
namespace {

template <onepass_row_format kFormat>
struct ListedRows {
  using Queue = RowQueue<mid_rows::kQueuedKeys>;
  using Scan = ListScan<Queue, kFormat, mid_rows::kTileKeys, mid_rows::kProducerWarpgroup>;

  const SparseAttentionParams& params;
  int splits;

  [[nodiscard]] __device__ Scan scan(const WorkTile& work) const { return {params, work, splits}; }

  // A thread takes a cache line.
  __device__ void prefetch(const WorkTile& work) const {
    SparseEntries(params, work.key_set).prefetch(thread_index() % kWarpgroupSize * 32);
  }

  __device__ void report_bad(const WorkTile& work) const { report_bad_value(params, work.key_set); }
};

template <onepass_row_format kFormat, int kRows>
__global__ void __launch_bounds__(mid_rows::kThreads, 1)
    sparse_attention_mid_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                              const __grid_constant__ SparseAttentionParams params,
                              const __grid_constant__ QueryGroups groups) {
  using Source = ListedRows<kFormat>;
  static_assert(mid_rows::memory_bytes(kRows) + Source::Queue::bytes(false) ==
                mid_rows::shared_bytes(kRows));
  mid_rows::Attention<kFormat, kRows>(params.attention, plan, groups, scratch)
      .run(Source{params, plan.splits.value()}, StoreStatistics{params});
}

}  // namespace

void sparse_attention_mid_rows_cuda(const SparseAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context) {
  with_fp8_format(params.format, [&]<onepass_row_format kFormat>() {
    if constexpr (mid_rows::takes(kFormat)) {
      with_constant<kRowsPerFragment, mid_rows::kMaxRows / 2, mid_rows::kMaxRows>(
          plan.split.row_fragments * kRowsPerFragment, [&]<int kRows>() {
            launch_core<sparse_attention_mid_rows<kFormat, kRows>>(plan, context, params, groups);
          });
    }
  });
}

}  // namespace onepass
