// What both prefill kernels do with a finished O: the merge of KV splits, and the epilogue.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/prefill_rows.cuh"

namespace onepass {

// ---- Merge of KV splits -------------------------------------------------------------------------

// The KV splits' partial results for one *quad* of a work tile: four slabs, which are in four
// adjacent warps. Each split stores its own and counts itself in. The last to arrive adds up all of
// them in their order, so the bits do not depend on which one that is.
template <int kChannels, int kQuads>
class PartialResults {
 public:
  using Output = std::array<FragmentC, kChannels / 8>;

  __device__ PartialResults(MergeScratch scratch, const PrefillWorkTile& work, int quad)
      : work_(work),
        partials_(static_cast<Partial*>(scratch.partials) + (work.first_partial * kQuads + quad)) {}

  __device__ void store(const Output& output, const PrefillSoftmax& softmax) const {
    Partial& own = partial(work_.kv_split);
#pragma unroll
    for (size_t i = 0; i < output.size(); ++i)
      store_words(&own.fragments[i][thread()],
                  float4{output[i][0], output[i][1], output[i][2], output[i][3]});
    const auto& [maxima, sums] = softmax;
    store_words(&own.totals[thread()], float4{maxima[0], maxima[1], sums[0], sums[1]});
  }

  // Gives the warp its slab's result over all splits.
  __device__ void merge(Output& output, PrefillSoftmax& softmax) const {
    const int splits = uniform(work_.kv_splits);
    softmax = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const float4 totals = partial(split).totals[thread()];
      softmax.max = {fmaxf(softmax.max[0], totals.x), fmaxf(softmax.max[1], totals.y)};
    }
    output = {};
#pragma unroll 1
    for (int split = 0; split < splits; ++split) add(partial(split), output, softmax);
  }

 private:
  static constexpr int kThreads = 4 * kWarpSize;

  // The four warps' registers, as a float4 for each fragment and thread.
  struct Partial {
    std::array<std::array<float4, kThreads>, kChannels / 8> fragments;
    std::array<float4, kThreads> totals;  // Both rows' maxima, then both sums.
  };
  static_assert(sizeof(Partial) == quad_partial_bytes(kChannels));

  __device__ static int thread() { return thread_index() % kThreads; }

  [[nodiscard]] __device__ Partial& partial(int split) const { return partials_[split * kQuads]; }

  __device__ static void add(const Partial& part, Output& output, PrefillSoftmax& softmax) {
    const float4 totals = part.totals[thread()];
    const float top = softmax.probability(0, totals.x);
    const float bottom = softmax.probability(1, totals.y);
    softmax.sum = {fmaf(top, totals.z, softmax.sum[0]), fmaf(bottom, totals.w, softmax.sum[1])};
#pragma unroll
    for (size_t i = 0; i < output.size(); ++i) {
      const float4 four = part.fragments[i][thread()];
      output[i] = {fmaf(top, four.x, output[i][0]), fmaf(top, four.y, output[i][1]),
                   fmaf(bottom, four.z, output[i][2]), fmaf(bottom, four.w, output[i][3])};
    }
  }

  const PrefillWorkTile& work_;
  Partial* partials_;
};

// The counters at which splits arrive follow the scheduler's and the append's.
__device__ inline uint32_t* merge_counter(MergeScratch scratch, int index) {
  return scratch.counters + sizeof(PrefillCounters) / sizeof(uint32_t) + index;
}

// ---- Epilogue -----------------------------------------------------------------------------------

// Normalises and stores a slab of O.
template <typename Variant>
class Epilogue {
  using T = Variant::T;
  using Rows = WarpRows<Variant>;
  using Output = Rows::Output;
  static constexpr int kChannels = Rows::kChannels;

 public:
  __device__ explicit Epilogue(const Rows& rows)
      : rows_(rows), params_(rows.params), work_(rows.work) {}

  // Precedes stage(), which then finds the sinks in L1.
  __device__ void prefetch_sinks() const {
    const AttentionParams& attention = params_.attention;
    if (attention.sinks) prefetch_to_l1(attention.sinks.from(work_.kv_head * attention.group).data);
  }

  // O passes through the slab's rows of the Q buffer, so that it reaches global memory in whole
  // 128-byte lines. store_block(i, fragment) must put the ith 16 of the slab's channels there.
  template <typename StoreBlock>
  __device__ void stage(Output& output, const PrefillSoftmax& softmax,
                        StoreBlock store_block) const {
    normalize(output, softmax);
    std::array<FragmentA, kChannels / 16> rounded;
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i)
      rounded[i] = to_fragment_a<T>(output[2 * i], output[2 * i + 1]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i) store_block(i, rounded[i]);
  }

  // Follows stage(). A lane stores a vector of each panel in four adjacent rows.
  __device__ void store() const {
    const int row = rows_.lane / 8 * 4;
    const int channel = rows_.first_channel() + rows_.lane % 8 * 8;
    const int rows = work_.rows - rows_.first() - row;
    const auto outputs =
        rows_.template heads_in<T, 4>(params_.attention.out, row, INT32_MAX, channel);
    __syncwarp();

    constexpr int kVectors = kChannels / 16;
    constexpr int kPanelBytes = Variant::Smem::kQueryPanelBytes;
    std::array<Vector<T>, kVectors> vectors;
#pragma unroll
    for (int e = 0; e < kVectors; ++e)
      vectors[e] = load_shared<T>(rows_.staged(row, channel, e % 4) + e / 4 * kPanelBytes);
#pragma unroll
    for (int e = 0; e < kVectors; ++e) {
      const int across = e / 4 * kPanelChannels;
      if (e % 4 < rows && channel + across < params_.attention.sizes.value)
        store_vector(outputs[e % 4] + across, vectors[e]);
    }
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ int own_row(int half) const { return rows_.first() + Rows::own(half); }

  // Divides O by the softmax's denominator and applies V's scales. Padding, and a row that sees no
  // key, become zeros.
  __device__ void normalize(Output& output, const PrefillSoftmax& softmax) const {
    const AttentionParams& attention = params_.attention;
    const RowPair totals{sum_lanes<4>(softmax.sum[0]), sum_lanes<4>(softmax.sum[1])};
    const auto has_no_keys = [&](int half) {
      return own_row(half) >= work_.real_rows ? own_row(half) < work_.rows : totals[half] == 0;
    };
    const std::array is_empty{has_no_keys(0), has_no_keys(1)};
    const ChannelScales& scales = params_.cache.v_scale;
    const bool by_channel = Variant::kTakesScales && scales.channel_stride != 0;
    const float scale = Variant::kTakesScales && !by_channel ? scales.at(work_.kv_head, 0) : 1;
    RowPair factors = times({reciprocal_approx(totals[0]), reciprocal_approx(totals[1])}, scale);
    const bool has_empty_rows = any_lane(is_empty[0] || is_empty[1]);
    const bool has_sinks = attention.sinks || attention.smooth_softmax;

    // One branch skips all the options.
    if (has_empty_rows || has_sinks || by_channel || params_.has.log_sum_exp) {
      if (params_.has.log_sum_exp) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          store_log_sum_exp(softmax, half, is_empty[half] ? 0 : totals[half]);
      }
      if (has_sinks) factors = factors_with_sinks(softmax, totals, scale);
      if (by_channel) scale_channels(output, scales);
      if (has_empty_rows) clear_rows(output, factors, is_empty);
    }
    multiply_rows(output, factors);
  }

  [[nodiscard]] __device__ RowPair factors_with_sinks(const PrefillSoftmax& softmax,
                                                      const RowPair& totals, float scale) const {
    RowPair factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = params_.attention.sink(rows_.identify(Rows::own(half)).head);
      factors[half] =
          scale * reciprocal_approx(totals[half] + softmax.probability(half, sink * kLog2E));
    }
    return factors;
  }

  __device__ static void clear_rows(Output& output, RowPair& factors,
                                    const std::array<bool, 2>& is_empty) {
    for_each_element(output, [&](float& sum, int half, int) { sum = is_empty[half] ? 0 : sum; });
    factors = {is_empty[0] ? 0 : factors[0], is_empty[1] ? 0 : factors[1]};
  }

  // Only the store is conditional. With an early return here, ptxas no longer takes the consumers'
  // loops for uniform, and spills what it would keep in uniform registers.
  __device__ void store_log_sum_exp(const PrefillSoftmax& softmax, int half, float total) const {
    const auto [token, head] = rows_.identify(Rows::own(half));
    auto* place = work_.request.template in<float>(params_.log_sum_exp, token, head);
    const float value = softmax.log_sum_exp(half, total, params_.has.bias);
    if (own_row(half) < work_.rows && rows_.first_channel() + lane_index() % 4 == 0)
      *place = total == 0 ? -kInfinity : value;
  }

  __device__ void scale_channels(Output& output, const ChannelScales& scales) const {
    const int first = rows_.first_channel() + late_lane_index() % 4 * 2;
    const float* own =
        scales.data + work_.kv_head * scales.head_stride + first * scales.channel_stride;
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i, own += 8 * scales.channel_stride) {
      if (first + i * 8 >= params_.attention.sizes.value) break;
      const std::array pair{own[0], own[scales.channel_stride]};
#pragma unroll
      for (int e = 0; e < 4; ++e) output[i][e] *= pair[e % 2];
    }
  }

  const Rows& rows_;
  const GqaParams& params_;
  const PrefillWorkTile& work_;
};

}  // namespace onepass
