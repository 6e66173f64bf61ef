// linear with up to 8 tokens to a block, whose warps have the parts of K. See product.cuh.
//
// Each warp prepares the tokens' columns that it needs, so the main loop has no barrier. Every
// block repeats that work, which for so few tokens costs less than a launch.
//
//   Barrier         Arrive and wait   Completes when
//   __syncthreads   all warps         each token's inverse RMS is in shared memory, with a norm
//   __syncthreads   all warps         each warp's sums have replaced its first stage
#include "device/launch.cuh"
#include "ops/linear/product.cuh"

namespace onepass {
namespace {

template <typename T, int kStages>
__global__ void __launch_bounds__(LinearLayout::kWarps* kWarpSize, 3)
    linear_few_tokens(const __grid_constant__ LinearSchedule schedule,
                      const __grid_constant__ LinearParams params) {
  constexpr LinearLayout kLayout = LinearLayout::few_tokens(kStages);
  const LinearShare share(params, schedule, kLayout, block_index(), uniform_warp_index());
  const int warps = block_size() / kWarpSize;
  const auto sums = multiply_part<T, kLayout>(params, share, [&] {
#pragma unroll 1
    for (int token = share.part; token < share.tokens; token += warps)
      find_inverse_rms<T>(params, share, token);
    __syncthreads();
  });

  add_warps<T, kLayout>(share, sums);
}

}  // namespace

void linear_few_tokens_cuda(const LinearParams& params, const LinearPlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<LinearLayout::kShallowStages, LinearLayout::kDeepStages>(
        plan.layout.stages, [&]<int kStages>() {
          launch<linear_few_tokens<T, kStages>>(plan.launch, stream, plan.schedule, params);
        });
  });
}

}  // namespace onepass
