// top_k, as a part select with several blocks for each long row.
#include "device/launch.cuh"
#include "ops/select/part_select_sm80.cuh"
#include "ops/select/top_k_range.cuh"

namespace onepass {
namespace {

template <typename T>
__global__ void __launch_bounds__(PartSelectPlan::kThreads)
    top_k_parts(const __grid_constant__ TopKParams params,
                const __grid_constant__ PartSelectParams parts) {
  follow_previous_launch();
  const PartSelect selection(parts);
  const ColumnRange range = range_of(params, selection.row());
  if (!selection.has_part(range.count)) return;
  list_range<T>(params, selection.row(), range, [&](const T* scores, auto store) {
    return selection.run(scores, range.count, store);
  });
}

}  // namespace

void top_k_in_parts_cuda(const TopKParams& params, const TopKPlan& plan,
                         const onepass_context& context) {
  const PartSelectParams parts{.plan = plan.part_selection,
                               .workspace = static_cast<std::byte*>(context.workspace),
                               .counters = static_cast<int*>(context.counters)};
  with_real_type(params.dtype, [&]<typename T>() {
    launch<top_k_parts<T>>(plan.launch, context.stream, params, parts);
  });
}

}  // namespace onepass
