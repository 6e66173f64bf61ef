// hyper_connection in one launch, for the tokens of a decode step.
//
// As in the split kernels, each block projects one strip, so that the whole GPU fetches the
// projection. Then each token has a finisher (see finishers.cuh), which reads it. A finisher
// repeats the write-back, since waiting for the other blocks' streams would take a fence. It alone
// stores the token, and only once every strip's sums are in, so any output may replace its input.
//
//   Barrier         Arrives                    Completes when
//   named 1         the 12 strip warps, and    the strip's projection is in shared memory, and its
//                   the last warp, not waiting sums are marked as missing
//   __syncthreads   all warps                  the block knows whether it is a finisher
//   __syncthreads   all warps                  each group's sums are in shared memory
//   named 0         the warps with columns     each strip's squares are in shared memory
#include <array>

#include "device/finishers.cuh"
#include "device/launch.cuh"
#include "ops/hyper/read_token.cuh"

namespace onepass {
namespace {

constexpr int kStripWarps = HyperLaunchPlan::kWriteWarps;
constexpr int kProjectionBarrier = 1;

// Each warp loads a subtile of the projection, and then takes a tile of tokens.
template <typename T>
__device__ void project_strip(const HyperParams& params, const PartialSums& partials) {
  const int strip = block_index();
  const int tile = warp_index();
  const auto subtile = StripProjection<T>::load_subtile(params, strip, tile);
  follow_previous_launch();

  const Coord coord = Coord::in_strip(params, tile, strip);
  const WriteBack<T> write_back(params, coord);
  const TokenWeights weights = load_token_weights(params, coord.token);
  issue_loads_now();

  const StripProjection<T> projection(shared_address(dynamic_shared<char>()));
  projection.store_subtile(tile, subtile.unpack(params.projection.dtype));
  named_barrier_sync<kStripWarps + 1>(kProjectionBarrier);
  if (tile * kTileTokens >= params.tokens) return;
  projection.multiply(write_back.new_streams(params, weights))
      .for_each([&](int row, int index, float sum) {
        const int token = tile * kTileTokens + index;
        if (token < params.tokens) store_sums(partials.of(token, strip) + row, bits_of(sum));
      });
}

// The marks precede the barrier, and so the sums that replace them.
__device__ void count_in(const HyperParams& params, const PartialSums& partials, int* counter,
                         int& later_blocks) {
  follow_previous_launch();
#pragma unroll 1
  for (int token = lane_index() / 8; token < params.tokens; token += kWarpSize / 8) {
    store_sums(partials.of(token, block_index()) + lane_index() % 8 * 4,
               uint4{kMissingSum, kMissingSum, kMissingSum, kMissingSum});
  }
  __syncwarp();
  named_barrier_arrive<kStripWarps + 1>(kProjectionBarrier);
  if (lane_index() == 0)
    later_blocks = count_block_in(counter, partials.strips.value(), params.tokens);
}

// Adds up the sums of some strips, as soon as all have come.
__device__ float collect(const float* first, int strips) {
  std::array<uint32_t, HyperPlan::kMaxGroupStrips> sums{};
  uint32_t largest;
  do {
#pragma unroll
    for (int strip = 0; strip < HyperPlan::kMaxGroupStrips; ++strip) {
      if (strip < strips) sums[strip] = load_sum(first + strip * HyperPlan::kStripSums);
    }
    largest = 0;
#pragma unroll
    for (const uint32_t sum : sums) largest = max(largest, sum);
  } while (largest == kMissingSum);
  return sum_in_order(HyperPlan::kMaxGroupStrips, [&](int strip) { return float_of(sums[strip]); });
}

template <typename T>
__device__ void finish_token(const HyperParams& params, const HyperPlan& plan,
                             const PartialSums& partials, int token) {
  // The projection is no longer needed.
  TokenRead<T> read(params, plan, *dynamic_shared<ReadMemory>(), token);
  const WriteBack<T> write_back(params, read.coord());
  const PerStream own_row = load_weight_row(params, token, min(lane_index(), kWriteRows - 1));
  const float logit = read.find_logit(partials, collect);
  read.load_norm_weight();
  read.finish(logit, [&] {
    TokenWeights weights;
#pragma unroll
    for (int e = 0; e < kWriteRows * kStreams; ++e)
      weights[e / kStreams][e % kStreams] = from_lane(own_row[e % kStreams], e / kStreams);
    return write_back.finish(params, read.coord(), weights);
  });
}

template <typename T>
__global__ void __launch_bounds__(HyperLaunchPlan::kMaxReadThreads)
    hyper_few_tokens(const __grid_constant__ HyperParams params,
                     const __grid_constant__ HyperPlan plan, PartialSums partials, int* counter) {
  __shared__ int later_blocks;  // NOLINT(bugprone-dynamic-static-initializers): it has none.
  if (block_index() == 0) TokenRead<T>::prefetch_parameters(params);
  if (const int warp = uniform_warp_index(); warp < kStripWarps) {
    project_strip<T>(params, partials);
  } else if (warp == block_size() / kWarpSize - 1) {
    count_in(params, partials, counter, later_blocks);
  } else {
    follow_previous_launch();
  }
  __syncthreads();
  if (later_blocks < params.tokens) finish_token<T>(params, plan, partials, later_blocks);
}

}  // namespace

void hyper_few_tokens_cuda(const HyperParams& params, const HyperLaunchPlan& plan,
                           const onepass_context& context) {
  const HyperPlan& kernel_plan = plan;
  const PartialSums partials{.data = static_cast<float*>(context.workspace),
                             .strips = Divisor(plan.strips)};
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<hyper_few_tokens<T>>(plan.few_tokens, context.stream, params, kernel_plan, partials,
                                static_cast<int*>(context.counters));
  });
}

}  // namespace onepass
