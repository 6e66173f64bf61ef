// select_keys in one launch, with the phases of chunk_phases.cuh and wgmma for the scores.
#include "device/launch.cuh"
#include "ops/select/chunk_phases.cuh"
#include "ops/select/chunk_scorer_sm90a.cuh"

namespace onepass {
namespace {

template <typename Element>
__global__ void __launch_bounds__(scoring::kThreads, 1)
    select_keys_many_tokens(const __grid_constant__ SelectKeysParams params,
                            const __grid_constant__ GroupShape shape,
                            const __grid_constant__ ManyTokensSelection plan, float* scores,
                            int* counters) {
  scoring::set_up<Element>();
  follow_previous_launch();
  phases::run<scoring::Memory<Element>>(
      params, plan, scores, counters, [&](const ScoreChunk& chunk, int share) {
        scoring::score_share<Element>(params, shape, chunk, share);
      });
}

}  // namespace

void select_many_tokens_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                             const onepass_context& context) {
  const auto run = [&]<typename Element>() {
    launch<select_keys_many_tokens<Element>>(plan.many_tokens, context.stream, params, plan.groups,
                                             plan.many, static_cast<float*>(context.workspace),
                                             static_cast<int*>(context.counters));
  };
  params.cache.is_fp8() ? run.template operator()<Float8>()
                        : with_activation_type(params.cache.dtype, run);
}

}  // namespace onepass
