// What the call's arguments mean for a *slab*, which is 16 rows of a work tile in one warp: where
// the rows lie, their queries, and their masks, soft cap and bias. Nothing here uses a barrier.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "device/shared_memory.cuh"
#include "device/swizzle.cuh"
#include "math/elementary.h"
#include "math/rounding.h"
#include "ops/attention/gqa/norm_rope.cuh"
#include "ops/attention/gqa/prefill_softmax.cuh"
#include "ops/attention/gqa/prefill_work_tile.cuh"

namespace onepass {

template <typename Variant>
struct WarpRows {
  using Smem = Variant::Smem;

  static constexpr int kChannels = Smem::kChannels;  // Of the slab's output.

  // Whether two slabs have the same rows, and half of the output's channels each.
  static constexpr bool kSplitsChannels = kChannels < Variant::kSize;

  using Output = std::array<FragmentC, kChannels / 8>;

  const GqaParams& params;
  const PrefillPlan& plan;
  const PrefillWorkTile& work;
  int slab;  // Slabs are numbered down the rows, and then across the channels.
  int lane = late_lane_index();

  // The slab's first row in the work tile.
  [[nodiscard]] __device__ int first() const { return slab * 16 % Smem::kRows; }

  // Which of the two slabs with these rows it is, if the channels are split.
  [[nodiscard]] __device__ int side() const { return slab / (Smem::kRows / 16); }

  [[nodiscard]] __device__ int first_channel() const {
    return kSplitsChannels ? side() * kChannels : 0;
  }

  // One of the lane's two rows in an accumulator, counted from the slab's first.
  __device__ static int own(int half) { return half * 8 + lane_index() / 4; }

  [[nodiscard]] __device__ TokenHead identify(int row) const {
    return identify_row(params, plan, work, first() + row);
  }

  // Until the epilogue, padding and rows beyond the work tile act as copies of its last real row.
  [[nodiscard]] __device__ TokenHead identify_real(int row) const {
    return identify_row(params, plan, work, min(first() + row, work.real_rows - 1));
  }

  // The keys that a token sees, counted from the work tile's first.
  [[nodiscard]] __device__ SlotRange seen_by(int token) const {
    const SlotRange slots = params.visible(work.request, token, token);
    return {slots.begin - work.first_key, max(slots.end, 0) - work.first_key};
  }

  // From the first key of row `from` to the last of row `to`, which may lie outside the slab.
  // Tokens never decrease from row to row, so from a top row to a bottom one these are the keys
  // that any row sees, and the other way round those that all see. The whole warp calls this
  // together.
  [[nodiscard]] __device__ SlotRange keys_between(int from, int to) const {
    return {uniform(seen_by(identify_real(from).token).begin),
            uniform(seen_by(identify_real(to).token).end)};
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

  // An address in the slab's rows of the Q buffer, `below` rows under `row`. The two numbers have
  // no bit in common, and `below` is less than 8.
  [[nodiscard]] __device__ SharedAddress staged(int row, int channel, int below = 0) const {
    const SharedAddress top = shared_address(&Smem::get().queries) + first() * 128 +
                              swizzled_offset<Smem::kRows>(row, channel);
    return top ^ below * (128 + 16);
  }

  // What the lane passes to a matrix load or store of 16 of the slab's channels.
  [[nodiscard]] __device__ SharedAddress staged_block(int block) const {
    const SharedAddress left = staged(lane % 16, first_channel() + lane / 16 * 8);
    return (left ^ block % 4 * 32) + block / 4 * Smem::kQueryPanelBytes;
  }
};

// ---- Queries ------------------------------------------------------------------------------------

// Loads, normalises and rotates a slab's queries into the Q buffer. A lane has a chunk of each of
// kBatch adjacent rows at a time.
template <typename Variant>
class QueryStager {
  using T = Variant::T;
  using Rows = WarpRows<Variant>;
  using Smem = Variant::Smem;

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
    return positive_factor();
  }

  // In place of those two, for a caller that has the KV head's score_factor() already.
  [[nodiscard]] __device__ float stage_with(float key_factor) {
    key_factor_ = key_factor;
#pragma unroll 1
    for (int round = 0; round < kStagedRows; round += kRoundRows) {
      load_chunks(first_row() + round);
      store(first_row() + round);
    }
    return positive_factor();
  }

  // The positive factors that Q K^T must be multiplied by. This follows the barrier for Q.
  [[nodiscard]] __device__ RowPair score_factors(float factor) const {
    const auto of = [&](int half) {
      if constexpr (kConverts) {
        const float scale = Smem::get().query_scales[rows_.first() + Rows::own(half)];
        return max_or_nan(factor * scale, FLT_MIN);
      } else {
        return factor;
      }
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
    const int of_warp = Rows::kSplitsChannels ? rows_.side() * kStagedRows : 0;
    return of_warp + rows_.lane / kLanes * kBatch;
  }

  // In most models a lane's rows are heads of one token, which share their angles.
  [[nodiscard]] __device__ bool has_one_token() const {
    return params_.attention.group % static_cast<unsigned>(kBatch) == 0;
  }

  [[nodiscard]] __device__ float factor() const { return params_.attention.scale * key_factor_; }

  [[nodiscard]] __device__ float positive_factor() const {
    return factor() == 0 ? 1 : fabsf(factor());
  }

  [[nodiscard]] __device__ int table_row(int row) const {
    return params_.table_row(rows_.work.request, rows_.identify_real(row).token);
  }

  __device__ void load_chunks(int row) {
    chunks_.choose_channels(params_, /*is_value=*/false);
    chunks_.load(params_, rows_.template heads_in<const T, kBatch>(params_.attention.q, row,
                                                                   rows_.work.real_rows));
    chunks_.template load_angles<1>(params_.rotary, {table_row(row)});
  }

  __device__ void load(int row) {
    load_chunks(row);
    if constexpr (Variant::kTakesScales) key_factor_ = score_factor(params_, rows_.work.kv_head);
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
    return (Variant::kTakesScales && params_.cache.k_scale.channel_stride != 0) || factor() <= 0;
  }

  // Folds K's per-channel scales into Q, and the factor's sign too: the softmax needs it positive.
  __device__ void fold_scales() {
    if constexpr (Variant::kTakesScales)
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
  static constexpr int kKeys = Variant::Smem::kKeys;

 public:
  using Scores = std::array<FragmentC, kKeys / 8>;

  // `unmasked` are keys that all rows see.
  __device__ ScoreModifiers(const Rows& rows, RowPair factors, SlotRange unmasked)
      : params_(rows.params),
        work_(rows.work),
        rows_(rows),
        factors_(factors),
        unmasked_(unmasked) {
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

  // The end of the keys that any of the slab's rows sees. Tokens never decrease from row to row.
  [[nodiscard]] __device__ int end_of_keys() const {
    return from_lane(rows_.seen_by(tokens_[1]).end, kWarpSize - 1);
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
      const SlotRange seen = rows_.seen_by(tokens_[half]);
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
  SlotRange unmasked_;
  std::array<int, 2> tokens_;  // Of the lane's rows.
};

}  // namespace onepass
