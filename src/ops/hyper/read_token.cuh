// A block's read of one token, from the strips' partial sums to the output and the next weights.
//
// A thread has 8 columns of all streams. The last warp makes the next weights, whose Sinkhorn
// rounds are the longest chain. Where the block has room, it has no columns and starts at once.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/fp8_group.cuh"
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

// The terms of one sum, with zeros after the last, so that adding them takes no test.
struct alignas(16) Terms {
  static_assert(HyperPlan::kMaxGroups == HyperPlan::kGroupStrips);

  std::array<float, HyperPlan::kMaxGroups + 4> values;  // The spare ones spread the banks.

  [[nodiscard]] __device__ float sum() const {
    std::array<Quad, HyperPlan::kMaxGroups / 4> quads;
#pragma unroll
    for (size_t i = 0; i < quads.size(); ++i) quads[i] = load_quad(&values[4 * i]);
    return sum_pairwise<HyperPlan::kMaxGroups>([&](int i) { return quads[i / 4][i % 4]; });
  }
};

struct ReadMemory {
  std::array<Terms, kWarpSize> group_sums;                 // By row of the projection.
  std::array<Terms, HyperPlan::kMaxGroups> strip_squares;  // By group.
};
static_assert(sizeof(ReadMemory) == HyperLaunchPlan::kReadMemoryBytes);

template <typename T>
class TokenRead {
 public:
  // A prefetch into L2 is safe even while the previous kernel writes.
  __device__ static void prefetch_parameters(const HyperParams& params) {
    if (params.norm_weight && column() < params.width)
      prefetch_to_l2(params.norm_weight.from(column()).data);
    if (thread_index() < params.logits) {
      prefetch_to_l2(params.mix.bias.from(thread_index()).data);
      prefetch_to_l2(params.mix.scale.data);
    }
  }

  // Clears the shared memory. A barrier of the block must follow.
  __device__ static void clear() {
    for (int i = thread_index(); i < static_cast<int>(sizeof(ReadMemory) / 16); i += block_size())
      dynamic_shared<uint4>()[i] = {};
  }

  // Does all that needs no token.
  __device__ TokenRead(const HyperParams& params, const HyperPlan& plan)
      : params_(params), plan_(plan), has_columns_(column() < params.width) {
    if (params.norm_weight && has_columns_) norm_weight_.load(params.norm_weight.from(column()));
    if (!params.projection) return;
    const int index = min(lane_index(), params.logits - 1);
    scale_.load(params.mix.scale, MixFormula::scale_index(index));
    bias_.load(params.mix.bias, index);
  }

  __device__ void run(const PartialSums& partials, int token) const {
    const Strided& streams = params_.weights ? params_.new_streams : params_.streams;
    const T* first = streams.at<const T>(token, 0) + column();
    const GroupSums sums = load_group(partials, token);
    StreamVectors<T> x{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (has_columns_) x[i] = load_vector(first + i * streams.strides[1]);
    }
    const float logit = params_.projection ? find_logit(sums) : 0;
    if (thread_index() < column_threads()) store_output(token, logit, x);
    if (params_.next_weights && thread_index() >= block_size() - kWarpSize)
      store_next_weights(token, logit);
  }

  // Makes only the output, from logits that are known. Lane i gives that of pre[i].
  __device__ void run_with_logits(int token, float logit) const {
    const Strided& streams = params_.weights ? params_.new_streams : params_.streams;
    store_output(token, logit, Coord(params_, token, column()).load_streams<T>(streams));
  }

 private:
  using GroupSums = std::array<float, HyperPlan::kGroupStrips>;

  __device__ static ReadMemory& memory() { return *dynamic_shared<ReadMemory>(); }
  __device__ static int column() { return thread_index() * kVectorSize; }

  [[nodiscard]] __device__ int column_threads() const {
    return round_up(plan_.strips * kStripLanes, kWarpSize);
  }

  [[nodiscard]] __device__ bool adds_group() const {
    return params_.projection && warp_index() < plan_.groups;
  }

  // Warp g has the partial sums of group g, a row to a lane.
  [[nodiscard]] __device__ GroupSums load_group(const PartialSums& partials, int token) const {
    GroupSums sums{};
    if (!adds_group()) return sums;
    const int strips = plan_.strips_of(warp_index());
    const float* first =
        partials.of(token, warp_index() * HyperPlan::kGroupStrips) + min(lane_index(), kSquaresRow);
#pragma unroll
    for (int strip = 0; strip < HyperPlan::kGroupStrips; ++strip) {
      if (strip < strips) sums[strip] = first[strip * HyperPlan::kStripSums];
    }
    issue_loads_now();
    return sums;
  }

  // Returns logit i in lane i of every warp.
  [[nodiscard]] __device__ float find_logit(const GroupSums& sums) const {
    Terms& groups = memory().group_sums[lane_index()];
    if (adds_group()) {
      groups.values[warp_index()] =
          sum_pairwise<HyperPlan::kGroupStrips>([&](int strip) { return sums[strip]; });
    }
    __syncthreads();
    const float sum = groups.sum();
    const MixFormula::Affine affine{scale_.value(params_.mix.scale.dtype),
                                    bias_.value(params_.mix.bias.dtype)};
    return affine.logit(sum, params_.streams_norm.inverse_rms(from_lane(sum, kSquaresRow)));
  }

  [[nodiscard]] __device__ float sum_over_strips(float own) const {
    auto& squares = memory().strip_squares;
    const int strip = thread_index() / kStripLanes;
    if (has_columns_ && thread_index() % kStripLanes == 0)
      squares[strip / HyperPlan::kGroupStrips].values[strip % HyperPlan::kGroupStrips] = own;
    named_barrier_sync(0, column_threads() / kWarpSize);
    const float of_group = squares[lane_index() % HyperPlan::kMaxGroups].sum();
    return sum_pairwise<HyperPlan::kMaxGroups>(
        [&](int group) { return from_lane(of_group, group); });
  }

  __device__ void store_output(int token, float logit, const StreamVectors<T>& x) const {
    const float own_pre = params_.projection ? params_.mix.pre(logit) : 1.0F / kStreams;
    PerStream pre;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) pre[i] = from_lane(own_pre, i);
    const Vector<T> h = collapse(x, pre);
    const float squares = sum_over_strips(squares_of_strip(h));
    const Vector<T> out = normalize(params_, h, params_.out_norm.inverse_rms(squares),
                                    norm_weight_.unpack(params_.norm_weight.dtype));
    if (has_columns_) store_vector(params_.out.at<T>(token, 0) + column(), out);
    if (const RowOutput& quantized = params_.quantized; quantized.scales) {
      const Fp8GroupSlice<1, true> slice(column() / kFp8GroupSize, params_.width);
      slice.quantize<true>({unpack(out)}, quantized.values, quantized.scales, token);
    }
  }

  __device__ void store_next_weights(int token, float logit) const {
    const WriteWeights& next = params_.next_weights;
    StreamMatrix comb;
#pragma unroll
    for (int e = 0; e < kStreams * kStreams; ++e)
      comb[e / kStreams][e % kStreams] = from_lane(logit, 2 * kStreams + e);
    if (lane_index() / kStreams == 1)
      next.post.at<float>(token, 0)[lane_index() % kStreams] = MixFormula::post(logit);
    comb = params_.mix.comb(comb);
    if (lane_index() > 0) return;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) store_quad(next.comb.at<float>(token, i), comb[i]);
  }

  const HyperParams& params_;
  const HyperPlan& plan_;
  bool has_columns_;
  StoredFloatVector<T> norm_weight_;
  StoredFloat<T> scale_;
  StoredFloat<T> bias_;
};

}  // namespace onepass
