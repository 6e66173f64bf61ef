// sparse_attention on the few-rows core, whose barriers are in few_rows/mainloop.cuh.
#include <algorithm>
#include <type_traits>

#include "ops/attention/few_rows/gathered_keys.cuh"
#include "ops/attention/few_rows/rows_fp8_block.cuh"
#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/sparse/list_scan.cuh"

namespace onepass {
namespace {

constexpr int kScanBarrier = kFewRowsWarps;  // The teams have those below.

template <typename T, onepass_row_format kFormat>
struct TileScan : ListScan<FewRowsQueue, kFormat, kTileKeys, kScanBarrier> {
  using Queue = FewRowsQueue;
  using ListScan<Queue, kFormat, kTileKeys, kScanBarrier>::ListScan;

  template <typename Tile>
  __device__ void gather(const Tile& tile, const Queue& queue, int first, int /*count*/) const {
    const auto element = [](const std::byte* row) { return reinterpret_cast<const T*>(row); };
    if constexpr (kFormat != ONEPASS_ROWS_PLAIN) {
      tile.gather(&queue.rows[first], &queue.values_or_scales[first]);
    } else if (this->values_in_keys()) {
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
};

// Where the plan chooses the stages, it leaves room for only two blocks. Wide slices then get the
// registers that sm_80 needs to widen FP8.
constexpr int resident_blocks(int fragments, bool wide_slices) {
  if (fragments > 1 || (wide_slices && !kHasAllStages)) return 2;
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

  TileScan<T, kFormat> scan(params, work, plan.splits.value());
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
