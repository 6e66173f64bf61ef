// What the call's arguments mean for a consumer warp's 16 rows of a work tile: where the rows lie,
// their queries, and their masks, soft cap and bias. Nothing here uses a barrier.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "device/swizzle.cuh"
#include "math/elementary.h"
#include "math/rounding.h"
#include "ops/attention/gqa/norm_rope.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"

namespace onepass {

// A lane holds parts of two rows of an accumulator. `half` says which.
using RowPair = std::array<float, 2>;

__device__ inline RowPair times(const RowPair& pair, float factor) {
  return {pair[0] * factor, pair[1] * factor};
}

__device__ inline RowPair times(const RowPair& pair, const RowPair& factors) {
  return {pair[0] * factors[0], pair[1] * factors[1]};
}

// Calls body(element, half, its column less the lane's first).
template <typename Fragments, typename Body>
__device__ void for_each_element(Fragments& fragments, Body body) {
#pragma unroll
  for (int e = 0; e < 4 * static_cast<int>(fragments.size()); ++e)
    body(fragments[e / 4][e % 4], e / 2 % 2, e / 4 * 8 + e % 2);
}

template <size_t kFragments>
__device__ void multiply_rows(std::array<FragmentC, kFragments>& fragments,
                              const RowPair& factors) {
  for_each_element(fragments, [&](float& element, int half, int) { element *= factors[half]; });
}

// Converts a biased score to base 2 or back. Far from zero, where only the order of scores matters,
// it shifts instead of multiplying, so that the largest floats stay finite.
__device__ inline float convert_biased(float value, float factor) {
  constexpr float kFar = 0x1p100F;
  return fminf(fmaxf(value * factor, value - kFar), value + kFar);
}

template <typename Variant>
struct WarpRows {
  using Smem = PrefillSharedMemory<Variant>;

  static constexpr int kChannels = Smem::kShape.channels();  // Of the warp's output.

  // Whether both warpgroups have the same rows, and half of the output's channels each.
  static constexpr bool kSplitsChannels = kChannels < Variant::kSize;

  using Output = Accumulator<kChannels>;

  const GqaParams& params;
  const PrefillPlan& plan;
  const PrefillWorkTile& work;
  int warp;  // Among the warps of both consumer warpgroups.
  int lane = late_lane_index();

  // The warp's first row in the work tile.
  [[nodiscard]] __device__ int first() const { return warp * 16 % Smem::kRows; }

  [[nodiscard]] __device__ int first_channel() const {
    return kSplitsChannels ? warp / kWarpgroupWarps * kChannels : 0;
  }

  // One of the lane's two rows in an accumulator, counted from the warp's first.
  __device__ static int own(int half) { return half * 8 + lane_index() / 4; }

  [[nodiscard]] __device__ TokenHead identify(int row) const {
    return identify_row(params, plan, work, first() + row);
  }

  // Until the epilogue, padding and rows beyond the work tile act as copies of its last real row.
  [[nodiscard]] __device__ TokenHead identify_real(int row) const {
    return identify_row(params, plan, work, min(first() + row, work.real_rows - 1));
  }

  // The token of one of the warpgroup's 64 rows. Tokens never decrease from row to row.
  [[nodiscard]] __device__ int token_in_warpgroup(int row) const {
    return identify_real(row - warp % kWarpgroupWarps * 16).token;
  }

  // Where `channel` of kCount rows from `row` on lies in a tensor. Rows from `limit` on repeat the
  // last before it.
  template <typename Element, int kCount>
  [[nodiscard]] __device__ std::array<Element*, kCount> heads_in(const Strided& tensor, int row,
                                                                 int limit, int channel = 0) const {
    const int group = params.attention.group;
    const int own = min(first() + row, limit - 1);
    auto [token, head] = plan.group.divide(work.first_row + own);
    std::array<Element*, kCount> heads{
        work.request.template in<Element>(tensor, token, work.kv_head * group + head) + channel};
    const int64_t to_next_token = tensor.strides[1] - (group - 1) * tensor.strides[2];
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      head = head + 1 == group ? 0 : head + 1;
      heads[i] = heads[i - 1];
      if (own + i < limit) heads[i] += head == 0 ? to_next_token : tensor.strides[2];
    }
    for (Element*& start : heads) asm("" : "+l"(start));  // Or each access would work it out anew.
    return heads;
  }

  // An address in the warp's rows of the Q buffer, `below` rows under `row`. The two numbers have
  // no bit in common, and `below` is less than 8.
  [[nodiscard]] __device__ SharedAddress staged(int row, int channel, int below = 0) const {
    const SharedAddress top = shared_address(&Smem::get().queries) + first() * 128 +
                              swizzled_offset<Smem::kRows>(row, channel);
    return top ^ below * (128 + 16);
  }

  // What the lane passes to a matrix load or store of 16 of the warp's channels.
  [[nodiscard]] __device__ SharedAddress staged_block(int block) const {
    const SharedAddress left = staged(lane % 16, first_channel() + lane / 16 * 8);
    return (left ^ block % 4 * 32) + block / 4 * Smem::kQueryPanelBytes;
  }
};

// ---- Queries ------------------------------------------------------------------------------------

// Loads, normalises and rotates a warp's queries into the Q buffer. A lane has a chunk of each of
// kBatch adjacent rows at a time.
template <typename Variant>
class QueryStager {
  using T = Variant::T;
  using Rows = WarpRows<Variant>;
  using Smem = PrefillSharedMemory<Variant>;

 public:
  __device__ explicit QueryStager(const Rows& rows) : rows_(rows), params_(rows.params) {}

  // Starts the loads, if there are registers for all of them beside the previous work tile's
  // output. It leaves the Q buffer alone.
  __device__ void load_ahead() {
    if constexpr (kLoadsAhead) load(first_row());
  }

  // Follows load_ahead(). Returns the argument for score_factors().
  [[nodiscard]] __device__ float stage() {
    if constexpr (kLoadsAhead) {
      store(first_row());
    } else {
#pragma unroll 1
      for (int round = 0; round < kStagedRows; round += kRoundRows) {
        load(first_row() + round);
        store(first_row() + round);
      }
    }
    return factor() == 0 ? 1 : fabsf(factor());
  }

  // The positive factors that Q K^T must be multiplied by. This follows the barrier for Q.
  [[nodiscard]] __device__ RowPair score_factors(float factor) const {
    if constexpr (!kConverts) return {factor, factor};
    const auto of = [&](int half) {
      const float scale = Smem::get().query_scales[rows_.first() + Rows::own(half)];
      return max_or_nan(factor * scale, FLT_MIN);
    };
    return {of(0), of(1)};
  }

 private:
  static constexpr bool kConverts = !std::is_same_v<T, typename Variant::Element>;
  static constexpr int kStagedRows = Rows::kSplitsChannels ? 8 : 16;  // By this warp.
  static constexpr int kLanes = HeadChunks<T, Variant::kSize>::kLanes;
  static constexpr int kBatch = std::min(kStagedRows * kLanes / kWarpSize, 4);
  static constexpr int kRoundRows = kBatch * kWarpSize / kLanes;
  static constexpr bool kLoadsAhead = kRoundRows == kStagedRows;

  using Chunks = HeadChunks<T, Variant::kSize, kBatch>;

  [[nodiscard]] __device__ int first_row() const {
    const int of_warp = Rows::kSplitsChannels ? rows_.warp / kWarpgroupWarps * kStagedRows : 0;
    return of_warp + rows_.lane / kLanes * kBatch;
  }

  // In most models a lane's rows are heads of one token, which share their angles.
  [[nodiscard]] __device__ bool has_one_token() const {
    return params_.attention.group % static_cast<unsigned>(kBatch) == 0;
  }

  [[nodiscard]] __device__ float factor() const { return params_.attention.scale * key_factor_; }

  [[nodiscard]] __device__ int table_row(int row) const {
    return params_.table_row(rows_.work.request, rows_.identify_real(row).token);
  }

  __device__ void load(int row) {
    chunks_.choose_channels(params_, /*is_value=*/false);
    chunks_.load(params_, rows_.template heads_in<const T, kBatch>(params_.attention.q, row,
                                                                   rows_.work.real_rows));
    chunks_.template load_angles<1>(params_.rotary, {table_row(row)});
    if constexpr (Variant::kQuantized) key_factor_ = score_factor(params_, rows_.work.kv_head);
  }

  __device__ void store(int row) {
    // One branch skips all the options. The top of prefill_sm90a.cuh says why.
    if (!params_.q_norm_weight && has_one_token() && !params_.rotary.interleaved &&
        !needs_folding()) {
      chunks_.template rotate<1>(params_.rotary);
    } else {
      transform(row);
    }
    if constexpr (kConverts) {
      const std::array<float, kBatch> scales = chunks_.convert_to_float16();
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        Smem::get().query_scales[rows_.first() + row + i] = scales[i];
    }
    chunks_.for_each([&](int i, int channel, const Vector<T>& vector) {
      store_shared(rows_.staged(row, channel, i), vector);
    });
  }

  __device__ void transform(int row) {
    if (params_.q_norm_weight) chunks_.normalize(params_, params_.q_norm_weight);
    if (has_one_token()) {
      chunks_.template rotate<1>(params_.rotary);
    } else {
      // There were no registers for these angles beside the previous work tile's output.
      std::array<int, kBatch> table_rows;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) table_rows[i] = table_row(row + i);
      chunks_.load_angles(params_.rotary, table_rows);
      chunks_.rotate(params_.rotary);
    }
    if (needs_folding()) fold_scales();
  }

  [[nodiscard]] __device__ bool needs_folding() const {
    return (Variant::kQuantized && params_.cache.k_scale.channel_stride != 0) || factor() <= 0;
  }

  // Folds K's per-channel scales into Q, and the factor's sign too: the softmax needs it positive.
  __device__ void fold_scales() {
    if constexpr (Variant::kQuantized)
      chunks_.fold_key_scales(params_, rows_.work.kv_head, key_factor_);
    if (factor() > 0) return;
    const float sign = factor() < 0 ? -1 : 0;
    chunks_.for_each([&](int /*head*/, int /*channel*/, Vector<T>& vector) {
#pragma unroll
      for (uint32_t& word : vector.words) word = multiply_pair<T>(word, pack_pair<T>(sign, sign));
    });
  }

  const Rows& rows_;
  const GqaParams& params_;
  Chunks chunks_;
  float key_factor_ = 1;
};

// ---- Masks, soft cap and bias: from Q K^T to the softmax's input --------------------------------

template <typename Variant>
class ScoreModifiers {
  using T = Variant::T;
  using Rows = WarpRows<Variant>;
  static constexpr int kKeys = PrefillSharedMemory<Variant>::kKeys;

 public:
  using Scores = Accumulator<kKeys>;

  __device__ ScoreModifiers(const Rows& rows, RowPair factors)
      : params_(rows.params), work_(rows.work), rows_(rows), factors_(factors) {
    unmasked_ = {uniform(seen_by(rows.token_in_warpgroup(PrefillShape::kWarpgroupRows - 1)).begin),
                 uniform(seen_by(rows.token_in_warpgroup(0)).end)};
    tokens_ = {rows.identify_real(Rows::own(0)).token, rows.identify_real(Rows::own(1)).token};
  }

  [[nodiscard]] __device__ bool is_capped() const { return params_.attention.softcap > 0; }

  // `key` is a K tile's first, counted from the work tile's first.
  [[nodiscard]] __device__ bool needs_mask(int key) const {
    return key + kKeys > unmasked_.end || key < unmasked_.begin;
  }

  // The steps from `step` down to the result need no mask. If `step` itself does, the
  // result is above it.
  [[nodiscard]] __device__ int lowest_unmasked_step(int step) const {
    if ((step + 1) * kKeys > unmasked_.end) return INT32_MAX;
    return static_cast<int>(ceil_div<unsigned>(max(unmasked_.begin, 0), kKeys));
  }

  // For such a step. Returns the factors that turn the scores into exponents.
  template <bool kCapped>
  __device__ RowPair apply_unmasked(Scores& scores) const {
    return times(kCapped ? cap(scores) : factors_, kLog2E);
  }

  // The same for any step.
  __device__ RowPair apply(Scores& scores, int key) const {
    const RowPair factors = is_capped() ? cap(scores) : factors_;
    if (needs_mask(key)) mask(std::span(scores), seen_columns(key));
    if (!params_.has.bias) return times(factors, kLog2E);
    params_.bias_dtype == ONEPASS_FLOAT32 ? add_bias<float>(scores, key, factors)
                                          : add_bias<T>(scores, key, factors);
    return {1, 1};
  }

  // The end of the keys that any of the warp's rows sees. Tokens never decrease from row to row.
  [[nodiscard]] __device__ int end_of_keys() const {
    return from_lane(seen_by(tokens_[1]).end, kWarpSize - 1);
  }

  // For each of the lane's rows, a bit for each of its columns in the tile. One instruction turns
  // many bits into predicates.
  using Columns = std::array<uint32_t, 2>;

  [[nodiscard]] __device__ Columns seen_columns(int key) const {
    const auto below = [&](int slot) {
      const int column = max(slot - key - first_column(), 0);
      return __funnelshift_lc(~0U, 0, column / 8 * 2 + min(column % 8, 2));
    };
    const auto of = [&](int half) {
      const SlotRange seen = seen_by(tokens_[half]);
      return below(seen.end) & ~below(seen.begin);
    };
    return {of(0), of(1)};
  }

  // `scores` are the tile's fragments from `first` on.
  template <size_t kFragments>
  __device__ static void mask(std::span<FragmentC, kFragments> scores, const Columns& seen,
                              int first = 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int bit = 0; bit < 2 * static_cast<int>(kFragments); ++bit) {
        float& score = scores[bit / 2][half * 2 + bit % 2];
        score = (seen[half] & 1U << (2 * first + bit)) != 0 ? score : -kInfinity;
      }
    }
  }

 private:
  __device__ static int first_column() { return lane_index() % 4 * 2; }

  // Returns the factors that the capped scores must still be multiplied by.
  __device__ RowPair cap(Scores& scores) const {
    const float cap = params_.attention.softcap;
    const RowPair inner = times(factors_, reciprocal_approx(cap));
    for_each_element(
        scores, [&](float& score, int half, int) { score = tanh_approx(score * inner[half]); });
    return {cap, cap};
  }

  [[nodiscard]] __device__ SlotRange seen_by(int token) const {
    const SlotRange slots = params_.visible(work_.request, token, token);
    return {slots.begin - work_.first_key, max(slots.end, 0) - work_.first_key};
  }

  // Leaves exponents in `scores`. A masked key's bias is not read: it may lie beyond the tensor.
  template <typename Bias>
  __device__ void add_bias(Scores& scores, int key, const RowPair& factors) const {
    const auto row_of = [&](int half) {
      const auto [token, head] = rows_.identify_real(Rows::own(half));
      return static_cast<const Bias*>(params_.bias_row(work_.request, token, head).data) +
             (work_.first_key + key + first_column());
    };
    const std::array rows{row_of(0), row_of(1)};
    for_each_element(scores, [&](float& score, int half, int column) {
      const float bias = score != -kInfinity ? to_float(rows[half][column]) : 0.0F;
      score = convert_biased(fmaf(score, factors[half], bias), kLog2E);
      // All of a step's loads at once would spill registers.
      if (kKeys == 128 && half == 1 && column % 32 == 25) issue_loads_now();
    });
  }

  const GqaParams& params_;
  const PrefillWorkTile& work_;
  const Rows& rows_;
  RowPair factors_;
  SlotRange unmasked_;         // The keys that all of the warpgroup's rows see.
  std::array<int, 2> tokens_;  // Of the lane's rows.
};

}  // namespace onepass
