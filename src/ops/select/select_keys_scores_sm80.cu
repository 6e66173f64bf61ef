// The first step of select_keys in two kernels, with mma.sync: the scores of a chunk that the host
// has chosen.
#include "device/launch.cuh"
#include "ops/select/warp_scorer_sm80.cuh"

namespace onepass {
namespace {

template <typename Element>
__global__ void __launch_bounds__(warp_scoring::kThreads, 1)
    select_keys_scores_mma(const __grid_constant__ SelectKeysParams params,
                           const __grid_constant__ GroupShape shape,
                           const __grid_constant__ ScoreChunk chunk) {
  follow_previous_launch();
  warp_scoring::score_share<Element>(params, shape, chunk, block_index());
}

}  // namespace

void score_keys_mma_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                         const ScoreChunk& chunk, void* stream) {
  const Launch& planned = chunk.first_token == 0 ? plan.first_scores : plan.later_scores;
  const auto run = [&]<typename Element>() {
    launch<select_keys_scores_mma<Element>>(planned, stream, params, plan.groups, chunk);
  };
  params.cache.is_fp8() ? run.template operator()<Float8>()
                        : with_activation_type(params.cache.dtype, run);
}

}  // namespace onepass
