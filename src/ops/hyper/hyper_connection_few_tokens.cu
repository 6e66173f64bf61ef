// hyper_connection in one launch, for the tokens of a decode step.
//
// As in the split kernels, each block writes back and projects one strip, so that the whole GPU
// fetches the projection. The last blocks to have done so then read a token each; see
// finishers.cuh.
//
// A warp's instructions follow each other slowly, so four warps divide a tile of tokens: by stream
// in the write-back, and then by rows of the projection.
//
//   Barrier         Arrive and wait          Completes when
//   __syncthreads   all warps                the projection and the streams are in shared memory
//   __syncthreads   all warps                the strip's streams and sums are stored
//   __syncthreads   all warps                the block knows which tokens it reads
//   __syncthreads   all warps                each group's sums are in shared memory
//   named           the warps with columns   each strip's squares are in shared memory
#include <array>

#include "device/finishers.cuh"
#include "device/launch.cuh"
#include "ops/hyper/read_token.cuh"

namespace onepass {
namespace {

static_assert(ceil_div(kMaxFinishers, kTileTokens) * kStreams <= HyperLaunchPlan::kWriteWarps);
static_assert(kLogitTiles + 1 == kStreams, "A tile's last warp sums the squares.");

template <typename T>
__device__ void write_strip(const HyperParams& params, const PartialSums& partials) {
  const int strip = block_index();
  const int warp = uniform_warp_index();
  const bool has_subtile = warp < StripProjection<T>::kSubtiles;
  const auto subtile =
      has_subtile ? StripProjection<T>::load_subtile(params, strip, warp) : StoredFloatVector<T>{};
  const int tile = warp / kStreams;
  const int stream = warp % kStreams;
  const bool has_tokens = tile * kTileTokens < params.tokens;
  const Coord coord = Coord::in_strip(params, tile, strip);
  const StripProjection<T> projection(shared_address(dynamic_shared<char>(sizeof(ReadMemory))));
  const auto place_of = [&](int each) {
    return shared_address(dynamic_shared<Vector<T>>(HyperLaunchPlan::kFewTokensMemoryBytes) +
                          (tile * kStreams + each) * kWarpSize + lane_index());
  };
  follow_previous_launch();

  // A warp without tokens loads zeros.
  const WriteBack<T> write_back(params, coord);
  const StreamWeights weights = load_stream_weights(params, coord.token, stream);
  issue_loads_now();
  if (has_subtile) projection.store_subtile(warp, subtile.unpack(params.projection.dtype));
  Vector<T> own{};
  if (has_tokens) {
    own = params.weights ? write_back.new_stream(weights) : coord.load<T>(params.streams, stream);
    store_shared(place_of(stream), own);
  }
  __syncthreads();
  if (!has_tokens) return;

  // The other warps have now read the stream that this may replace.
  if (params.weights) coord.store(params.new_streams, own, stream);
  if (!params.projection) return;
  StreamVectors<T> x;
#pragma unroll
  for (int each = 0; each < kStreams; ++each) x[each] = load_shared<T>(place_of(each));
  const auto store = [&](int row, int index, float sum) {
    const int token = tile * kTileTokens + index;
    if (token < params.tokens) partials.of(token, strip)[row] = sum;
  };
  if (stream < kLogitTiles) {
    StripSums::for_each_product(stream, projection.multiply_rows(stream, x), store);
  } else {
    StripSums::for_each_square(StripProjection<T>::multiply_gram(x), store);
  }
}

template <typename T>
__global__ void __launch_bounds__(HyperLaunchPlan::kMaxReadThreads)
    hyper_few_tokens(const __grid_constant__ HyperParams params,
                     const __grid_constant__ HyperPlan plan, PartialSums partials, int* counter) {
  if (block_index() == 0) TokenRead<T>::prefetch_parameters(params);
  TokenRead<T>::clear();
  write_strip<T>(params, partials);
  __syncthreads();

  // The last warp counts, since it is the least likely to have columns to prepare. The projection
  // is done with.
  uint32_t& own_tokens = *dynamic_shared<uint32_t>(sizeof(ReadMemory));
  if (thread_index() == block_size() - 1)
    own_tokens = count_block_in(counter, plan.strips, params.tokens);
  const TokenRead<T> read(params, plan);
  __syncthreads();
#pragma unroll 1
  for (uint32_t tokens = own_tokens; tokens != 0;) {
    read.run(partials, pop_lowest_bit(tokens));
    if (tokens != 0) __syncthreads();
  }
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
