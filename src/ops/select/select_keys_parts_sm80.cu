// The second step of select_keys for few or very long rows: a part select from each token's scores
// to its list.
#include "device/launch.cuh"
#include "ops/select/part_select_sm80.cuh"
#include "ops/select/token_list.cuh"

namespace onepass {
namespace {

__global__ void __launch_bounds__(PartSelectPlan::kThreads)
    select_keys_parts(const __grid_constant__ SelectKeysParams params,
                      const __grid_constant__ ScoreChunk chunk,
                      const __grid_constant__ PartSelectParams parts) {
  // The scores kernel has already waited for whatever wrote the lengths.
  const PartSelect selection(parts);
  const int token = chunk.first_token + selection.row();
  const SelectedList list(params, token);
  if (token == 0 && selection.is_first_part()) report_bad_requests(params);
  follow_previous_launch();
  if (!selection.has_part(list.visible_pools())) return;
  if (selection.is_first_part()) list_rest(params, list, token);
  list_pools(params, list, token, [&](auto store) {
    return selection.run(chunk.of(token), list.visible_pools(), store);
  });
}

}  // namespace

void list_keys_in_parts_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                             const ScoreChunk& chunk, const onepass_context& context) {
  const PartSelectParams parts{
      .plan = plan.part_selection,
      .workspace = static_cast<std::byte*>(context.workspace) + plan.chunk_bytes(),
      .counters = static_cast<int*>(context.counters)};
  const bool is_last = chunk.end_token == params.requests.tokens();
  launch<select_keys_parts>(is_last ? plan.last_lists : plan.lists, context.stream, params, chunk,
                            parts);
}

}  // namespace onepass
