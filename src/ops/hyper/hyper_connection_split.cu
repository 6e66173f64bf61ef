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
#include <array>

#include "core/divisor.h"
#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "ops/hyper/projection.cuh"

namespace onepass {
namespace {

constexpr int kWriteWarps = HyperLaunchPlan::kWriteWarps;
constexpr int kMaxReadThreads = HyperLaunchPlan::kMaxReadThreads;
static_assert(kWriteWarps == kLogitTiles * kStreams, "Each warp loads one projection subtile.");
static_assert(kMaxReadThreads * kVectorSize == kMaxHyperWidth);

// The workspace, indexed by token, then strip, then row of the projection.
struct PartialSums {
  float* data;
  Divisor strips;

  [[nodiscard]] __device__ float* of(int token, int strip) const {
    return data + (token * strips.value() + strip) * HyperPlan::kStripSums;
  }
};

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
  const StreamVectors<T> x = write_back.finish(params, coord, weights);
  if (!params.projection) return;
  projection.multiply(x).for_each([&, strip = strip](int row, int index, float sum) {
    const int token = tile * kTileTokens + index;
    if (token < params.tokens) partials.of(token, strip)[row] = sum;
  });
}

// ---- The read kernel ----------------------------------------------------------------------------

struct ReadMemory {
  std::array<std::array<float, kWarpSize>, HyperPlan::kMaxGroups> group_sums;
  std::array<float, HyperPlan::kMaxGroups * HyperPlan::kMaxGroupStrips> strip_squares;

  __device__ static ReadMemory& get() { return *dynamic_shared<ReadMemory>(); }
};
static_assert(sizeof(ReadMemory) == HyperLaunchPlan::kReadMemoryBytes);

// Returns logit i in lane i of every warp. Warp g adds the partial sums of group g.
__device__ float find_logit(const HyperParams& params, const HyperPlan& plan,
                            const PartialSums& partials) {
  auto& group_sums = ReadMemory::get().group_sums;
  const int row = lane_index();
  const MixFormula::Affine affine = params.mix.affine(min(row, params.logits - 1));
  if (warp_index() < plan.groups) {
    const float* first = partials.of(block_index(), warp_index() * plan.group_strips) + row;
    group_sums[warp_index()][row] =
        sum_in_order(row <= kSquaresRow ? plan.strips_of(warp_index()) : 0,
                     [&](int strip) { return first[strip * HyperPlan::kStripSums]; });
  }
  __syncthreads();
  const float sum = sum_in_order(plan.groups, [&](int group) { return group_sums[group][row]; });
  return affine.logit(sum, params.streams_norm.inverse_rms(from_lane(sum, kSquaresRow)));
}

__device__ int column_threads(const HyperPlan& plan) {
  return round_up(plan.strips * kStripLanes, kWarpSize);
}

__device__ float sum_over_strips(const HyperPlan& plan, float own) {
  auto& squares = ReadMemory::get().strip_squares;
  if (thread_index() % kStripLanes == 0) squares[thread_index() / kStripLanes] = own;
  named_barrier_sync(0, column_threads(plan) / kWarpSize);
  const float of_group = sum_in_order(plan.strips_of(lane_index()), [&](int strip) {
    return squares[lane_index() * plan.group_strips + strip];
  });
  return sum_in_order(plan.groups, [&](int group) { return from_lane(of_group, group); });
}

__device__ void store_next_weights(const HyperParams& params, float logit) {
  if (lane_index() / kStreams == 1) {
    params.next_weights.post.at<float>(block_index(), 0)[lane_index() % kStreams] =
        MixFormula::post(logit);
  }
  StreamMatrix comb;
#pragma unroll
  for (int e = 0; e < kStreams * kStreams; ++e)
    comb[e / kStreams][e % kStreams] = from_lane(logit, 2 * kStreams + e);
  comb = params.mix.comb(comb);
  if (lane_index() > 0) return;
#pragma unroll
  for (int i = 0; i < kStreams; ++i)
    store_quad(params.next_weights.comb.at<float>(block_index(), i), comb[i]);
}

// The last warp makes the next weights, whose Sinkhorn rounds are the longest chain. Where the
// block has room, the last warp has no columns, so it can start on them at once.
template <typename T>
__global__ void __launch_bounds__(kMaxReadThreads)
    hyper_read_tokens(const __grid_constant__ HyperParams params,
                      const __grid_constant__ HyperPlan plan, PartialSums partials) {
  const Coord coord(params, block_index(), thread_index() * kVectorSize);
  const bool has_norm_weight = params.norm_weight && coord.exists;
  if (has_norm_weight) prefetch_to_l2(params.norm_weight.from(coord.column).data);
  if (thread_index() < params.logits) {
    prefetch_to_l2(params.mix.bias.from(thread_index()).data);
    prefetch_to_l2(params.mix.scale.data);
  }
  follow_previous_launch();

  const auto x = coord.load_streams<T>(params.weights ? params.new_streams : params.streams);
  StoredFloatVector<T> norm_weight;
  if (has_norm_weight) norm_weight.load(params.norm_weight.from(coord.column));
  const float logit = params.projection ? find_logit(params, plan, partials) : 0;
  if (thread_index() < column_threads(plan)) {
    const float own_pre = params.projection ? params.mix.pre(logit) : 1.0F / kStreams;
    PerStream pre;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) pre[i] = from_lane(own_pre, i);

    const Vector<T> h = collapse(x, pre);
    const float squares = sum_over_strips(plan, squares_of_strip(h));
    coord.store(params.out, normalize(params, h, params.out_norm.inverse_rms(squares),
                                      norm_weight.unpack(params.norm_weight.dtype)));
  }
  if (params.next_weights && thread_index() >= block_size() - kWarpSize)
    store_next_weights(params, logit);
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
