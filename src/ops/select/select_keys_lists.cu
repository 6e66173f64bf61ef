// The second step of select_keys: a radix select from each token's scores to its list, with a
// cluster for each token.
#include "device/launch.cuh"
#include "ops/select/radix_select.cuh"
#include "ops/select/token_list.cuh"

namespace onepass {
namespace {

__global__ void __launch_bounds__(RadixSelectPlan::kMaxThreads)
    select_keys_lists(const __grid_constant__ SelectKeysParams params,
                      const __grid_constant__ ScoreChunk chunk) {
  // Where the scores kernel comes first, it has already waited for whatever wrote the lengths.
  if (chunk.pitch == 0) wait_for_previous_launch();
  const int token = chunk.first_token + cluster_index();
  const SelectedList list(params, token);
  if (token == 0 && cluster_rank() == 0) report_bad_requests(params);
  follow_previous_launch();
  if (cluster_rank() == 0) list_rest(params, list, token);
  list_pools(params, list, token, [&](auto store) {
    return radix_select(chunk.of(token), list.visible_pools(), params.k, store);
  });
}

}  // namespace

void list_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                    const ScoreChunk& chunk, void* stream) {
  const bool is_last = chunk.end_token == params.requests.tokens();
  launch<select_keys_lists>(is_last ? plan.last_lists : plan.lists, stream, params, chunk);
}

}  // namespace onepass
