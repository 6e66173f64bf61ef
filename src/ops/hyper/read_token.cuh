// A block's read of one token, from the strips' partial sums to the output and the next weights.
//
// A thread has 8 columns of all streams. The last warp makes the next weights, whose Sinkhorn
// rounds are the longest chain. Where the block has room, it has no columns and starts at once.
#pragma once

#include <array>

#include "device/dependent_launch.cuh"
#include "device/float_array.cuh"
#include "ops/hyper/projection.cuh"

namespace onepass {

// The workspace, indexed by token, then strip, then row of the projection.
struct PartialSums {
  float* data;
  Divisor strips;

  [[nodiscard]] __device__ float* of(int token, int strip) const {
    return data + (token * strips.value() + strip) * HyperPlan::kStripSums;
  }
};

struct ReadMemory {
  std::array<std::array<float, kWarpSize>, HyperPlan::kMaxGroups> group_sums;
  std::array<float, HyperPlan::kMaxGroups * HyperPlan::kMaxGroupStrips> strip_squares;
};
static_assert(sizeof(ReadMemory) == HyperLaunchPlan::kReadMemoryBytes);

template <typename T>
class TokenRead {
 public:
  __device__ TokenRead(const HyperParams& params, const HyperPlan& plan, int token)
      : params_(params), plan_(plan), coord_(params, token, thread_index() * kVectorSize) {}

  // A prefetch into L2 is safe even while the previous kernel writes.
  __device__ static void prefetch_parameters(const HyperParams& params) {
    if (const int column = thread_index() * kVectorSize;
        params.norm_weight && column < params.width)
      prefetch_to_l2(params.norm_weight.from(column).data);
    if (thread_index() < params.logits) {
      prefetch_to_l2(params.mix.bias.from(thread_index()).data);
      prefetch_to_l2(params.mix.scale.data);
    }
  }

  __device__ void run(const PartialSums& partials) const {
    const auto x = coord_.load_streams<T>(params_.weights ? params_.new_streams : params_.streams);
    StoredFloatVector<T> norm_weight;
    if (params_.norm_weight && coord_.exists)
      norm_weight.load(params_.norm_weight.from(coord_.column));
    const float logit = params_.projection ? find_logit(partials) : 0;
    allow_next_launch();
    if (thread_index() < column_threads()) store_output(logit, x, norm_weight);
    if (params_.next_weights && thread_index() >= block_size() - kWarpSize)
      store_next_weights(logit);
  }

 private:
  __device__ static ReadMemory& memory() { return *dynamic_shared<ReadMemory>(); }

  // Returns logit i in lane i of every warp. Warp g adds the partial sums of group g.
  [[nodiscard]] __device__ float find_logit(const PartialSums& partials) const {
    const int row = lane_index();
    const int index = min(row, params_.logits - 1);
    StoredFloat<T> scale;
    StoredFloat<T> bias;
    scale.load(params_.mix.scale, MixFormula::scale_index(index));
    bias.load(params_.mix.bias, index);
    auto& group_sums = memory().group_sums;
    if (const int group = uniform_warp_index(); group < plan_.groups) {
      const float* first =
          partials.of(coord_.token, group * plan_.group_strips) + min(row, kSquaresRow);
      group_sums[group][row] = sum_in_order(
          plan_.strips_of(group), [&](int strip) { return first[strip * HyperPlan::kStripSums]; });
    }
    __syncthreads();
    const float sum = sum_in_order(plan_.groups, [&](int group) { return group_sums[group][row]; });
    const MixFormula::Affine affine{scale.value(params_.mix.scale.dtype),
                                    bias.value(params_.mix.bias.dtype)};
    return affine.logit(sum, params_.streams_norm.inverse_rms(from_lane(sum, kSquaresRow)));
  }

  [[nodiscard]] __device__ int column_threads() const {
    return round_up(plan_.strips * kStripLanes, kWarpSize);
  }

  [[nodiscard]] __device__ float sum_over_strips(float own) const {
    auto& squares = memory().strip_squares;
    if (thread_index() % kStripLanes == 0) squares[thread_index() / kStripLanes] = own;
    named_barrier_sync(0, column_threads() / kWarpSize);
    const float of_group = sum_in_order(plan_.strips_of(lane_index()), [&](int strip) {
      return squares[lane_index() * plan_.group_strips + strip];
    });
    // The lanes beyond the groups hold zero.
    return sum_in_order(HyperPlan::kMaxGroups,
                        [&](int group) { return from_lane(of_group, group); });
  }

  __device__ void store_output(float logit, const StreamVectors<T>& x,
                               const StoredFloatVector<T>& norm_weight) const {
    const float own_pre = params_.projection ? params_.mix.pre(logit) : 1.0F / kStreams;
    PerStream pre;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) pre[i] = from_lane(own_pre, i);
    const Vector<T> h = collapse(x, pre);
    const float squares = sum_over_strips(squares_of_strip(h));
    coord_.store(params_.out, normalize(params_, h, params_.out_norm.inverse_rms(squares),
                                        norm_weight.unpack(params_.norm_weight.dtype)));
  }

  __device__ void store_next_weights(float logit) const {
    const WriteWeights& next = params_.next_weights;
    if (lane_index() / kStreams == 1)
      next.post.at<float>(coord_.token, 0)[lane_index() % kStreams] = MixFormula::post(logit);
    StreamMatrix comb;
#pragma unroll
    for (int e = 0; e < kStreams * kStreams; ++e)
      comb[e / kStreams][e % kStreams] = from_lane(logit, 2 * kStreams + e);
    comb = params_.mix.comb(comb);
    if (lane_index() > 0) return;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) store_quad(next.comb.at<float>(coord_.token, i), comb[i]);
  }

  const HyperParams& params_;
  const HyperPlan& plan_;
  Coord coord_;
};

}  // namespace onepass
