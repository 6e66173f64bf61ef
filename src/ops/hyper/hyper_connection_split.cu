// hyper_connection as two kernels, for streams that L2 holds in between.
//
// The first is spread over strips, so that the whole GPU fetches the projection, and leaves each
// strip's sums in the workspace. The second has a block for each token. Without a projection, there
// is nothing to keep on chip, so these serve any number of tokens.
#include <algorithm>
#include <array>

#include "core/divisor.h"
#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "ops/hyper/projection.cuh"

namespace onepass {
namespace {

constexpr int kWriteWarps = kLogitTiles * kStreams;  // Each has a piece of weights, then a tile.
constexpr int kMostReadThreads = kMaxHyperWidth / kVectorSize;

// By token, then strip, then row.
struct StripTerms {
  float* data;
  Divisor strips;

  [[nodiscard]] __device__ float* of(int token, int strip) const {
    return data + (token * strips.value() + strip) * HyperPlan::kStripTerms;
  }
};

template <typename T>
__global__ void __launch_bounds__(kWriteWarps* kWarpSize, 2)
    hyper_write_strips(const __grid_constant__ HyperParams params, StripTerms terms) {
  const auto [tiles, strip] = terms.strips.divide(block_index());
  const auto piece = StripProjection<T>::load_piece(params, strip, warp_index());
  follow_previous_launch();

  const int tile = tiles * kWriteWarps + warp_index();
  const Spot spot = Spot::in_strip(params, tile, strip);
  const WriteBack<T> write_back(params, spot);
  TokenWeights weights;
#pragma unroll
  for (int row = 0; row < kWriteRows; ++row)
    weights[row] = load_weight_row(params, spot.token, row);
  issue_loads_now();

  const StripProjection<T> projection(shared_address(dynamic_shared<char>()));
  projection.store_piece(warp_index(), piece.unpack(params.projection.dtype));
  __syncthreads();
  if (tile * kTileTokens >= params.tokens) return;
  const StreamVectors<T> x = write_back.finish(params, spot, weights);
  if (!params.projection) return;
  projection.multiply(x).for_each([&, strip = strip](int row, int index, float sum) {
    const int token = tile * kTileTokens + index;
    if (token < params.tokens) terms.of(token, strip)[row] = sum;
  });
}

struct ReadMemory {
  std::array<std::array<float, kWarpSize>, HyperPlan::kMostGroups> group_sums;
  std::array<float, HyperPlan::kMostGroups * HyperPlan::kMostGroupStrips> strip_squares;

  __device__ static ReadMemory& get() { return *dynamic_shared<ReadMemory>(); }
};

// Gives each lane the logit of its own index. A warp adds up a group.
__device__ float find_logit(const HyperParams& params, const HyperPlan& plan,
                            const StripTerms& terms) {
  auto& group_sums = ReadMemory::get().group_sums;
  const int row = lane_index();
  const MixFormula::Affine affine = params.mix.affine(min(row, params.logits - 1));
  if (warp_index() < plan.groups) {
    const float* first = terms.of(block_index(), warp_index() * plan.group_strips) + row;
    group_sums[warp_index()][row] =
        sum_in_order(row <= kSquaresRow ? plan.strips_of(warp_index()) : 0,
                     [&](int strip) { return first[strip * HyperPlan::kStripTerms]; });
  }
  __syncthreads();
  const float sum = sum_in_order(plan.groups, [&](int group) { return group_sums[group][row]; });
  return affine.logit(sum, params.streams_norm.inverse_rms(from_lane(sum, kSquaresRow)));
}

__host__ __device__ int column_threads(const HyperPlan& plan) {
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
// block has room, that is a warp without columns, which can start at once.
template <typename T>
__global__ void __launch_bounds__(kMostReadThreads)
    hyper_read_tokens(const __grid_constant__ HyperParams params,
                      const __grid_constant__ HyperPlan plan, StripTerms terms) {
  const Spot spot(params, block_index(), thread_index() * kVectorSize);
  const bool has_norm_weight = params.norm_weight && spot.exists;
  if (has_norm_weight) prefetch_to_l2(params.norm_weight.from(spot.column).data);
  if (thread_index() < params.logits) {
    prefetch_to_l2(params.mix.bias.from(thread_index()).data);
    prefetch_to_l2(params.mix.scale.data);
  }
  follow_previous_launch();

  const auto x = spot.load_streams<T>(params.weights ? params.new_streams : params.streams);
  StoredFloatVector<T> norm_weight;
  if (has_norm_weight) norm_weight.load(params.norm_weight.from(spot.column));
  const float logit = params.projection ? find_logit(params, plan, terms) : 0;
  if (thread_index() < column_threads(plan)) {
    const float own_pre = params.projection ? params.mix.pre(logit) : 1.0F / kStreams;
    PerStream pre;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) pre[i] = from_lane(own_pre, i);

    const Vector<T> h = collapse(x, pre);
    const float squares = sum_over_strips(plan, squares_of_strip(h));
    spot.store(params.out, normalize(params, h, params.out_norm.inverse_rms(squares),
                                     norm_weight.unpack(params.norm_weight.dtype)));
  }
  if (params.next_weights && thread_index() >= block_size() - kWarpSize)
    store_next_weights(params, logit);
}

}  // namespace

void hyper_split_cuda(const HyperParams& params, const HyperPlan& plan, void* workspace,
                      void* stream) {
  const StripTerms terms{.data = static_cast<float*>(workspace), .strips = Divisor(plan.strips)};
  const bool writes = params.weights || params.projection;
  with_activation_type(params.dtype, [&]<typename T>() {
    if (writes) {
      const LaunchShape shape{
          .blocks = int64_t{ceil_div(params.tokens, kWriteWarps * kTileTokens)} * plan.strips,
          .threads = kWriteWarps * kWarpSize,
          .shared_bytes = StripProjection<T>::kBytes};
      launch<hyper_write_strips<T>>(shape, stream, params, terms);
    }
    if (params.reads()) {
      const int threads = column_threads(plan) + (params.next_weights ? kWarpSize : 0);
      const LaunchShape shape{.blocks = params.tokens,
                              .threads = dim3(std::min(threads, int{kMostReadThreads})),
                              .shared_bytes = sizeof(ReadMemory),
                              .overlaps_previous = writes};
      launch<hyper_read_tokens<T>>(shape, stream, params, plan, terms);
    }
  });
}

}  // namespace onepass
