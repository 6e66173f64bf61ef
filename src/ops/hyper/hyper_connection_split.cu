// hyper_connection as two kernels, with the projection split along K, for streams that stay in L2
// between them.
//
// The write kernel has blocks for each strip, so that the whole GPU fetches the projection. It
// writes back, and leaves each strip's partial sums in the workspace. The read kernel has a block
// for each token, which adds the partial sums, collapses the streams and normalises. Without a
// projection there is nothing to keep on chip, so these kernels then serve any number of tokens.
//
//   Barrier               Arrive and wait          Completes when
//   write: __syncthreads  all 12 warps             the strip's projection is in shared memory
//   read: __syncthreads   all warps                each group's sums are in shared memory
//   read: named barrier   the warps with columns   each strip's squares are in shared memory
#include "core/divisor.h"
#include "device/launch.cuh"
#include "ops/hyper/read_token.cuh"

namespace onepass {
namespace {

constexpr int kWriteWarps = HyperLaunchPlan::kWriteWarps;
constexpr int kMaxReadThreads = HyperLaunchPlan::kMaxReadThreads;
static_assert(kWriteWarps == kLogitTiles * kStreams, "Each warp loads one projection subtile.");
static_assert(kMaxReadThreads * kVectorSize == kMaxHyperWidth);

// ---- The write kernel ---------------------------------------------------------------------------

// A block has one strip, and each of its warps one tile of tokens.
template <typename T>
__global__ void __launch_bounds__(kWriteWarps* kWarpSize, 2)
    hyper_write_strips(const __grid_constant__ HyperParams params, PartialSums partials) {
  const auto [tiles, strip] = partials.strips.divide(block_index());
  const auto subtile = StripProjection<T>::load_subtile(params, strip, warp_index());
  follow_previous_launch();

  const int tile = tiles * kWriteWarps + warp_index();
  const Coord coord = Coord::in_strip(params, tile, strip);
  const WriteBack<T> write_back(params, coord);
  TokenWeights weights;
#pragma unroll
  for (int row = 0; row < kWriteRows; ++row)
    weights[row] = load_weight_row(params, coord.token, row);
  issue_loads_now();

  const StripProjection<T> projection(shared_address(dynamic_shared<char>()));
  projection.store_subtile(warp_index(), subtile.unpack(params.projection.dtype));
  __syncthreads();
  if (tile * kTileTokens >= params.tokens) return;
  const StreamVectors<T> x = write_back.new_streams(params, weights);
  if (params.weights) {
#pragma unroll
    for (int j = 0; j < kStreams; ++j) coord.store(params.new_streams, x[j], j);
  }
  if (!params.projection) return;
  projection.multiply(x).for_each([&, strip = strip](int row, int index, float sum) {
    const int token = tile * kTileTokens + index;
    if (token < params.tokens) partials.of(token, strip)[row] = sum;
  });
}

// ---- The read kernel ----------------------------------------------------------------------------

template <typename T>
__global__ void __launch_bounds__(kMaxReadThreads)
    hyper_read_tokens(const __grid_constant__ HyperParams params,
                      const __grid_constant__ HyperPlan plan, PartialSums partials) {
  // Where the write kernel comes first, it has already waited for whatever wrote the parameters.
  if (!params.weights && !params.projection) wait_for_previous_launch();
  const TokenRead<T> read(params, plan);
  TokenRead<T>::clear();
  __syncthreads();
  follow_previous_launch();
  read.run(partials, block_index());
}

}  // namespace

void hyper_split_cuda(const HyperParams& params, const HyperLaunchPlan& plan, void* workspace,
                      void* stream) {
  const HyperPlan& kernel_plan = plan;
  const PartialSums partials{.data = static_cast<float*>(workspace),
                             .strips = Divisor(plan.strips)};
  with_activation_type(params.dtype, [&]<typename T>() {
    if (plan.write) launch<hyper_write_strips<T>>(plan.write, stream, params, partials);
    if (plan.read) launch<hyper_read_tokens<T>>(plan.read, stream, params, kernel_plan, partials);
  });
}

}  // namespace onepass
