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

template <typename T>
__global__ void __launch_bounds__(LinearLayout::kWarps* kWarpSize, 3)
    linear_few_tokens(const __grid_constant__ LinearSchedule schedule,
                      const __grid_constant__ LinearParams params) {
  constexpr LinearLayout kLayout{.row_tiles = 1, .token_tiles = 1};
  constexpr int kRows = kLayout.rows();
  const LinearShare share(params, schedule, kLayout, block_index(), uniform_warp_index());
  const int warps = block_size() / kWarpSize;
  const auto sums = multiply_part<T, kLayout>(params, share, [&] {
#pragma unroll 1
    for (int token = share.part; token < share.tokens; token += warps)
      find_inverse_rms<T>(params, share, token);
    __syncthreads();
  });

  const auto sums_of = [=](int part) {
    return dynamic_shared<float>(kLayout.stage_offset(0, part));
  };
  store_part<kLayout>(sums_of(share.part), kRows, sums);
  __syncthreads();
  const int row = share.block_row + thread_index() % kRows;
  if (row >= share.end_row) return;
#pragma unroll 1
  for (int i = thread_index(); i < share.tokens * kRows; i += block_size()) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < LinearLayout::kParts; ++part)
      sum += part < warps ? sums_of(part)[i] : 0;
    share.projection->store<T>(share.first_token + not_negative(i) / kRows, share.group, row,
                               std::array{sum});
  }
}

}  // namespace

void linear_few_tokens_cuda(const LinearParams& params, const LinearPlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<linear_few_tokens<T>>(plan.launch, stream, plan.schedule, params);
  });
}

}  // namespace onepass
