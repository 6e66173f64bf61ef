// One warp's 16 rows of a prefill item: who they are, their queries, and their output.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <span>
#include <type_traits>

#include "device/swizzle.cuh"
#include "ops/attention/gqa/head_chunk.cuh"
#include "ops/attention/gqa/prefill_memory_sm90a.cuh"
#include "ops/attention/gqa/prefill_softmax.cuh"

namespace onepass {

template <typename Variant>
class PrefillRows {
  using T = Variant::T;
  static constexpr int kSize = Variant::kSize;
  using Memory = PrefillMemory<Variant>;

 public:
  static constexpr int kChannels = Memory::kShape.channels();  // Of a warp's output.
  static constexpr bool kShared = kChannels < kSize;           // By a warp of each warpgroup.

  using Sums = Accumulator<kChannels>;

  __device__ PrefillRows(const GqaParams& params, const PrefillPlan& plan, const PrefillItem& item,
                         int warp)
      : params_(params), plan_(plan), item_(item), warp_(warp) {}

  [[nodiscard]] __device__ int first() const { return warp_ * 16 % Memory::kRows; }

  [[nodiscard]] __device__ int first_channel() const {
    return kShared ? warp_ / kWarpgroupWarps * kChannels : 0;
  }

  // The lane's two rows in a fragment. See identify_real().
  [[nodiscard]] __device__ TokenHead own(int half) const {
    return identify_real(half * 8 + lane_index() / 4);
  }

  // The token of one of the warpgroup's rows. Later rows have no earlier tokens.
  [[nodiscard]] __device__ int token_in_warpgroup(int row) const {
    return identify_real(row - warp_ % kWarpgroupWarps * 16).token;
  }

  // Leaves the queries in shared memory, and returns the factor that goes to score_factors().
  [[nodiscard]] __device__ float stage_queries() const {
    const auto [token, head] = identify_real(lane_index() % 16);
    // A shuffled pointer would take generic loads, which are slower.
    const auto* queries = static_cast<const T*>(params_.attention.q.data);
    const int64_t offset =
        item_.request.template in<const T>(params_.attention.q, token, head) - queries;
    const int table_row = params_.table_row(item_.request, token);
    float factor = 1;

    const int first_staged =
        (kShared ? warp_ / kWarpgroupWarps * 8 : 0) + late_lane_index() / Chunks::kLanes;
#pragma unroll 1
    for (int round = 0; round < kStagedRows; round += kBatch * kRowsAtOnce) {
      const auto row_of = [&](int i) { return first_staged + round + i * kRowsAtOnce; };
      std::array<const T*, kBatch> heads;
      std::array<int, kBatch> table_rows;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        heads[i] = queries + from_lane(offset, row_of(i));
        table_rows[i] = from_lane(table_row, row_of(i));
      }
      Chunks chunks;
      chunks.place(params_, /*is_value=*/false);
      chunks.load(params_, heads);
      chunks.load_angles(params_.rotary, table_rows);
      const float key_factor = score_factor(params_, item_.kv_head);
      factor = params_.attention.scale * key_factor;
      if (params_.q_norm_weight) chunks.normalize(params_, params_.q_norm_weight);
      chunks.rotate(params_.rotary);
      if (params_.cache.k_scale.channel_stride != 0 || factor <= 0) [[unlikely]]
        take_scales(chunks, key_factor, factor);
      if constexpr (kConverts) {
        const std::array<float, kBatch> scales = chunks.convert_to_float16();
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          Memory::get().query_scales[first() + row_of(i)] = scales[i];
      }
      chunks.for_each([&](int i, int channel, const Vector<T>& vector) {
        store_shared(staged(row_of(i), channel), vector);
      });
    }
    return factor == 0 ? 1 : fabsf(factor);
  }

  // What the scores lack, which is positive. It follows the barrier for the queries.
  [[nodiscard]] __device__ RowPair score_factors(float factor) const {
    if constexpr (!kConverts) return {factor, factor};
    const auto of = [&](int half) {
      return max_or_nan(factor * Memory::get().query_scales[own_row(half)], FLT_MIN);
    };
    return {of(0), of(1)};
  }

  // The rows pass through their queries' place, to leave in whole lines.
  __device__ void store(Sums& sums, const PrefillSoftmax& softmax) const {
    const int lane = late_lane_index();
    const auto [token, head] = identify_row(params_, plan_, item_, first() + lane % 16);
    T* own_output = item_.request.template in<T>(params_.attention.out, token, head);
    const int rows = item_.rows - first();
    normalize(sums, softmax);
    const auto rounded = to_operands<T>(std::span(sums));
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step)
      store_fragment_a(staged(lane % 16, first_channel() + step * 16 + lane / 16 * 8),
                       rounded[step]);
    __syncwarp();

    constexpr int kVectors = kChannels / 16;  // Of a lane.
    const auto row_of = [&](int e) { return e % 4 * 4 + lane / 8; };
    const auto channel_of = [&](int e) {
      return first_channel() + e / 4 * kPanelChannels + lane % 8 * 8;
    };
    std::array<Vector<T>, kVectors> vectors;
    std::array<T*, 4> outputs;
#pragma unroll
    for (int e = 0; e < kVectors; ++e)
      vectors[e] = load_shared<T>(staged(row_of(e), channel_of(e)));
#pragma unroll
    for (int e = 0; e < 4; ++e) outputs[e] = pointer_from_lane(own_output, row_of(e));
#pragma unroll
    for (int e = 0; e < kVectors; ++e) {
      if (row_of(e) < rows && channel_of(e) < params_.attention.sizes.value)
        store_vector(outputs[e % 4] + channel_of(e), vectors[e]);
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ SharedAddress staged(int row, int channel) const {
    return shared_address(&Memory::get().queries) + first() * 128 +
           swizzled_offset<Memory::kRows>(row, channel);
  }

 private:
  static constexpr bool kConverts = !std::is_same_v<T, typename Variant::Element>;
  static constexpr int kStagedRows = kShared ? 8 : 16;  // By this warp.
  static constexpr int kRowsAtOnce = kWarpSize / HeadChunks<T, kSize>::kLanes;
  static constexpr int kBatch = std::min(kStagedRows / kRowsAtOnce, 4);

  using Chunks = HeadChunks<T, kSize, kBatch>;

  // Padding, and rows beyond the item's, act as copies of its last real row until they are stored.
  [[nodiscard]] __device__ TokenHead identify_real(int row) const {
    return identify_row(params_, plan_, item_, min(first() + row, item_.real_rows - 1));
  }

  // The softmax needs a positive factor, so the queries take its sign.
  __device__ void take_scales(Chunks& chunks, float key_factor, float factor) const {
    chunks.take_key_scales(params_, item_.kv_head, key_factor);
    if (factor > 0) return;
    const float sign = factor < 0 ? -1 : 0;
    chunks.for_each([&](int /*head*/, int /*channel*/, Vector<T>& vector) {
#pragma unroll
      for (uint32_t& word : vector.words) word = multiply_pair<T>(word, pack_pair<T>(sign, sign));
    });
  }

  [[nodiscard]] __device__ int own_row(int half) const {
    return first() + half * 8 + lane_index() / 4;
  }

  __device__ void normalize(Sums& sums, const PrefillSoftmax& softmax) const {
    const AttentionParams& attention = params_.attention;
    RowPair totals{sum_lanes<4>(softmax.sum[0]), sum_lanes<4>(softmax.sum[1])};
    const std::array is_empty{own_row(0) >= item_.real_rows || totals[0] == 0,
                              own_row(1) >= item_.real_rows || totals[1] == 0};
    if (attention.sinks || attention.smooth_softmax || params_.has.log_sum_exp) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        totals[half] += report_and_weigh_sink(softmax, half, is_empty[half] ? 0 : totals[half]);
    }
    const ChannelScales& scales = params_.cache.v_scale;
    const float scale = scales.channel_stride == 0 ? scales.at(item_.kv_head, 0) : 1;
    multiply_rows(sums,
                  {scale * reciprocal_approx(totals[0]), scale * reciprocal_approx(totals[1])});
    if (scales.channel_stride != 0) [[unlikely]]
      scale_channels(sums, scales);
    if (any_lane(is_empty[0] || is_empty[1])) [[unlikely]]
      for_each_element(sums, [&](float& sum, int half, int) { sum = is_empty[half] ? 0 : sum; });
  }

  // Stores the row's log-sum-exp if that is wanted, and returns its sink's weight.
  [[nodiscard]] __device__ float report_and_weigh_sink(const PrefillSoftmax& softmax, int half,
                                                       float total) const {
    const auto [token, head] = identify_row(params_, plan_, item_, own_row(half));
    const bool reports = own_row(half) < item_.rows && first_channel() + lane_index() % 4 == 0;
    if (params_.has.log_sum_exp && reports)
      *item_.request.template in<float>(params_.log_sum_exp, token, head) =
          total == 0 ? -kInfinity : softmax.log_sum_exp(half, total, params_.has.bias);
    return softmax.weight_of(half, params_.attention.sink(head) * kLog2E);
  }

  __device__ void scale_channels(Sums& sums, const ChannelScales& scales) const {
    const int first = first_channel() + late_lane_index() % 4 * 2;
    const float* own =
        scales.data + item_.kv_head * scales.head_stride + first * scales.channel_stride;
#pragma unroll
    for (int tile = 0; tile < kChannels / 8; ++tile, own += 8 * scales.channel_stride) {
      if (first + tile * 8 >= params_.attention.sizes.value) break;
      const std::array pair{own[0], own[scales.channel_stride]};
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[tile][e] *= pair[e % 2];
    }
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  const PrefillItem& item_;
  int warp_;  // Among those of both warpgroups.
};

}  // namespace onepass
