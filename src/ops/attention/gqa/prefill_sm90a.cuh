// gqa's prefill kernel: flash attention for many new tokens, on wgmma.
//
// The kernel is persistent and warp-specialised. A block takes one *work tile* after another: 128
// query rows of one KV head, and the keys that they see. Its producer warpgroup
// (prefill_producer_sm90a.cuh) fills a pipeline of K and V tiles in shared memory. Its two consumer
// warpgroups (this file) have 64 rows each, and both read every tile. A *step* takes one K tile and
// one V tile:
//
//   S = Q K^T    P = exp2(S * factor - running maximum)    O += P V
//
// At head size 512, O would not fit in registers. A work tile then has 64 rows, and each warpgroup
// computes all of S and half of O's channels.
//
//   mbarrier               Count  Who arrives                        Who waits
//   full(K or V)[stage]    2      the tile's two producer warps,     the consumer warps, before
//                                 and the bytes of their TMA loads   the wgmma that reads the tile
//   empty(K or V)[stage]   8      each consumer warp, in             the tile's two producer warps,
//                                 release_tile                       before they refill the stage
//   work_full[stage]       1      the scheduler, a producer warp     all warps, before a work tile
//   work_empty[stage]      12     all warps, after a work tile       the scheduler
//
//   Named barrier          Warps  Who arrives                        Who waits
//   warpgroup (0, 1)       4      that consumer warpgroup            the same: for Q, to vote in
//                                                                    the softmax, and in the merge
//   all consumers (2)      8      both consumer warpgroups           the same: at head size 512,
//                                                                    for the Q buffer they share
//   ping-pong (3, 4)       8      the other warpgroup, once it has   a warpgroup, before it issues
//                                 issued its step's wgmmas           its own
//
// Every warp walks the stages with a PipelineState of its own, which lasts across work tiles and
// flips its phase with each lap. The life of a K tile, with the functions to read:
//
//   1. Two producer warps wait on empty(K), and load half of its rows each.     produce_16bit
//   2. Their arrivals and bytes complete full(K), on which the consumers wait.  run, run_steps
//   3. Each consumer warpgroup issues S = Q K^T.                                issue_qk
//   4. S becomes P. If P overflows, 3 is repeated, so the tile is still held.   softmax_step
//   5. Each consumer warp arrives on empty(K). The eighth frees the buffer.     run_steps
//
// 1 is in the producer's file, and 2 to 5 are in Mainloop. A warpgroup that has no rows in a work
// tile does only 2 and 5, in PrefillConsumer::release_unread. PrefillSharedMemory, in
// prefill_config_sm90a.cuh, has the number of stages and the size of a tile.
//
// The sections are: softmax, prologue, masks, main loop, merge, epilogue, consumer, kernel.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstddef>
#include <numbers>
#include <span>
#include <type_traits>

#include "device/launch.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "math/elementary.h"
#include "math/rounding.h"
#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/norm_rope.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"
#include "ops/attention/gqa/prefill_producer_sm90a.cuh"

namespace onepass {

// ---- Online softmax -----------------------------------------------------------------------------

// A lane holds parts of two rows of an accumulator. `half` says which.
using RowPair = std::array<float, 2>;

__device__ inline RowPair times(const RowPair& pair, float factor) {
  return {pair[0] * factor, pair[1] * factor};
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

// The softmax of a lane's two rows. A score is -inf where it is masked. Its *exponent* is the score
// times its row's positive factor, and P = 2^(exponent - max), which takes one FMA and one ex2.
//
// Unlike LazySoftmax, it keeps no exact maximum, and most steps do not even search for one. They
// use the maximum that they find, and check afterwards that P has stayed in range.
struct PrefillSoftmax {
  RowPair max{-kInfinity, -kInfinity};  // The running maximum, which may lag behind the true one.
  RowPair sum{};                        // Of P, over this lane's keys.

  template <typename Scores>
  __device__ static RowPair highest_exponents(const Scores& scores, const RowPair& factors) {
    std::array<RowPair, 2> chains{{{-kInfinity, -kInfinity}, {-kInfinity, -kInfinity}}};
    for_each_element(scores, [&](float score, int half, int column) {
      chains[column % 2][half] = fmaxf(chains[column % 2][half], score);
    });
    return {fmaxf(chains[0][0], chains[1][0]) * factors[0],
            fmaxf(chains[0][1], chains[1][1]) * factors[1]};
  }

  // If an exponent is too far above the running maximum, raises the maximum and rescales the sum
  // and the output. It may also multiply the scores by `factors`, which then become 1.
  template <typename Scores, typename Output>
  __device__ void update_max(const RowPair& highest, Scores& scores, RowPair& factors,
                             Output& output) {
    if (!any_row([&](int half) { return highest[half] > limit(half); })) return;
    multiply_rows(output, {raise(0, highest[0]), raise(1, highest[1])});
    if (any_row([&](int half) { return fabsf(offset(half)) >= kHuge; })) [[unlikely]] {
      multiply_rows(scores, factors);
      factors = {1, 1};
    }
  }

  // Turns S into P in place, and adds P to `sums`.
  template <size_t kFragments>
  __device__ void exponentiate(std::span<FragmentC, kFragments> scores, const RowPair& factors,
                               RowPair& sums) const {
    const RowPair offsets{offset(0), offset(1)};
    for_each_element(scores, [&](float& score, int half, int) {
      score = exp2_approx(fmaf(score, factors[half], offsets[half]));
      sums[half] += score;
    });
  }

  // Whether a step may skip update_max(), as long as its sums of P then pass are_in_range().
  [[nodiscard]] __device__ bool may_skip_max() const {
    return !any_row([&](int half) { return limit(half) == -kInfinity; });
  }

  // P must stay finite as T, and leave the float sums of P V room to grow.
  template <typename T>
  __device__ static bool are_in_range(const RowPair& sums) {
    constexpr float kMost = std::is_same_v<T, Float16> ? 0x1p15F : 0x1p32F;
    return !any_row([&](int half) { return sums[half] > kMost; });
  }

  // 2^(exponent - max), which also rescales what was summed under a maximum of `exponent`.
  [[nodiscard]] __device__ float probability(int half, float exponent) const {
    return exp2_approx(exponent + offset(half));
  }

  // `total` is the sum over the row's lanes.
  [[nodiscard]] __device__ float log_sum_exp(int half, float total, bool is_biased) const {
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    const float base = is_biased ? convert_biased(max[half], kLn2) : max[half] * kLn2;
    return base + log_approx(total);
  }

 private:
  // The running maximum stays until an exponent passes it by this much.
  static constexpr float kMargin = 7;

  // From here on, an exponent's rounding error nears the margin. The FMA does not round its
  // product, so exponents must first be rounded as the maximum was.
  static constexpr float kHuge = 0x1p22F;

  // The result is the same for the whole warp.
  template <typename Predicate>
  __device__ static bool any_row(Predicate holds) {
    const std::array both{holds(0), holds(1)};  // Without this, || would be a branch.
    return any_lane(both[0] || both[1]);
  }

  [[nodiscard]] __device__ float limit(int half) const {
    return fabsf(max[half]) < kHuge ? max[half] + kMargin : -kInfinity;
  }

  [[nodiscard]] __device__ float offset(int half) const {
    return max[half] == -kInfinity ? 0 : -max[half];
  }

  // Returns the factor by which the row's output must be rescaled.
  __device__ float raise(int half, float highest) {
    const float earlier = max[half];
    max[half] = fmaxf(earlier, max_lanes<4>(highest));
    const float rescale = probability(half, earlier);
    sum[half] *= rescale;
    return rescale;
  }
};

// ---- Prologue: a consumer warp's 16 rows, and their queries -------------------------------------

template <typename Variant>
class WarpRows {
  using T = Variant::T;
  static constexpr int kSize = Variant::kSize;
  using Smem = PrefillSharedMemory<Variant>;

 public:
  static constexpr int kChannels = Smem::kShape.channels();  // Of the warp's output.

  // Whether both warpgroups have the same rows, and half of the output's channels each.
  static constexpr bool kSplitsChannels = kChannels < kSize;

  using Output = Accumulator<kChannels>;

  __device__ WarpRows(const GqaParams& params, const PrefillPlan& plan, const PrefillWorkTile& work,
                      int warp)
      : params_(params), plan_(plan), work_(work), warp_(warp) {}

  // The warp's first row in the work tile.
  [[nodiscard]] __device__ int first() const { return warp_ * 16 % Smem::kRows; }

  [[nodiscard]] __device__ int first_channel() const {
    return kSplitsChannels ? warp_ / kWarpgroupWarps * kChannels : 0;
  }

  // One of the lane's two rows in an accumulator. See identify_real().
  [[nodiscard]] __device__ TokenHead own(int half) const {
    return identify_real(half * 8 + lane_index() / 4);
  }

  // The token of one of the warpgroup's 64 rows. Tokens never decrease from row to row.
  [[nodiscard]] __device__ int token_in_warpgroup(int row) const {
    return identify_real(row - warp_ % kWarpgroupWarps * 16).token;
  }

  // Loads, normalises and rotates Q into shared memory. Returns the argument for score_factors().
  [[nodiscard]] __device__ float stage_queries() const {
    const auto [token, head] = identify_real(lane_index() % 16);
    // Offsets are shuffled, since a shuffled pointer would take generic loads, which are slower.
    const auto* queries = static_cast<const T*>(params_.attention.q.data);
    const int64_t offset =
        work_.request.template in<const T>(params_.attention.q, token, head) - queries;
    const int table_row = params_.table_row(work_.request, token);
    float factor = 1;

    const int first_staged =
        (kSplitsChannels ? warp_ / kWarpgroupWarps * 8 : 0) + late_lane_index() / Chunks::kLanes;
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
      chunks.choose_channels(params_, /*is_value=*/false);
      chunks.load(params_, heads);
      chunks.load_angles(params_.rotary, table_rows);
      const float key_factor = score_factor(params_, work_.kv_head);
      factor = params_.attention.scale * key_factor;
      if (params_.q_norm_weight) chunks.normalize(params_, params_.q_norm_weight);
      chunks.rotate(params_.rotary);
      if (params_.cache.k_scale.channel_stride != 0 || factor <= 0) [[unlikely]]
        fold_scales(chunks, key_factor, factor);
      if constexpr (kConverts) {
        const std::array<float, kBatch> scales = chunks.convert_to_float16();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) Smem::get().query_scales[first() + row_of(i)] = scales[i];
      }
      chunks.for_each([&](int i, int channel, const Vector<T>& vector) {
        store_shared(staged(row_of(i), channel), vector);
      });
    }
    return factor == 0 ? 1 : fabsf(factor);
  }

  // The positive factors that Q K^T must be multiplied by. This follows the barrier for Q.
  [[nodiscard]] __device__ RowPair score_factors(float factor) const {
    if constexpr (!kConverts) return {factor, factor};
    const auto of = [&](int half) {
      return max_or_nan(factor * Smem::get().query_scales[own_row(half)], FLT_MIN);
    };
    return {of(0), of(1)};
  }

  // An address in the warp's rows of the Q buffer.
  [[nodiscard]] __device__ SharedAddress staged(int row, int channel) const {
    return shared_address(&Smem::get().queries) + first() * 128 +
           swizzled_offset<Smem::kRows>(row, channel);
  }

  // Defined below the main loop, with its three private helpers.
  __device__ void epilogue(Output& output, const PrefillSoftmax& softmax) const;

 private:
  static constexpr bool kConverts = !std::is_same_v<T, typename Variant::Element>;
  static constexpr int kStagedRows = kSplitsChannels ? 8 : 16;  // By this warp.
  static constexpr int kRowsAtOnce = kWarpSize / HeadChunks<T, kSize>::kLanes;
  static constexpr int kBatch = std::min(kStagedRows / kRowsAtOnce, 4);

  using Chunks = HeadChunks<T, kSize, kBatch>;

  // Until the epilogue, padding and rows beyond the work tile act as copies of its last real row.
  [[nodiscard]] __device__ TokenHead identify_real(int row) const {
    return identify_row(params_, plan_, work_, min(first() + row, work_.real_rows - 1));
  }

  // Folds K's per-channel scales into Q, and the factor's sign too: the softmax needs it positive.
  __device__ void fold_scales(Chunks& chunks, float key_factor, float factor) const {
    chunks.fold_key_scales(params_, work_.kv_head, key_factor);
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

  __device__ void normalize(Output& output, const PrefillSoftmax& softmax) const;
  [[nodiscard]] __device__ float store_lse_and_get_sink(const PrefillSoftmax& softmax, int half,
                                                        float total) const;
  __device__ void scale_channels(Output& output, const ChannelScales& scales) const;

  const GqaParams& params_;
  const PrefillPlan& plan_;
  const PrefillWorkTile& work_;
  int warp_;  // Among the warps of both consumer warpgroups.
};

// ---- Masks, soft cap and bias: from Q K^T to the softmax's input --------------------------------

template <typename Variant>
class ScoreModifiers {
  using T = Variant::T;
  using Rows = WarpRows<Variant>;
  static constexpr int kKeys = PrefillSharedMemory<Variant>::kKeys;

 public:
  using Scores = Accumulator<kKeys>;

  __device__ ScoreModifiers(const GqaParams& params, const PrefillWorkTile& work, const Rows& rows,
                            RowPair factors)
      : params_(params), work_(work), rows_(rows), factors_(factors) {
    unmasked_ = {uniform(seen_by(rows.token_in_warpgroup(PrefillShape::kWarpgroupRows - 1)).begin),
                 uniform(seen_by(rows.token_in_warpgroup(0)).end)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SlotRange seen = seen_by(rows.own(half).token);
      seen_[half] = {seen.begin - first_column(), seen.end - first_column()};
    }
  }

  [[nodiscard]] __device__ bool is_capped() const { return params_.attention.softcap > 0; }

  // The steps from `step` down to the result need no mask and no bias. If `step` itself does, the
  // result is above it.
  [[nodiscard]] __device__ int lowest_unmasked_step(int step) const {
    if (params_.has.bias || (step + 1) * kKeys > unmasked_.end) return INT32_MAX;
    return static_cast<int>(ceil_div<unsigned>(max(unmasked_.begin, 0), kKeys));
  }

  // For such a step. Returns the factors that turn the scores into exponents.
  template <bool kCapped>
  __device__ RowPair apply_unmasked(Scores& scores) const {
    return times(kCapped ? cap(scores) : factors_, kLog2E);
  }

  // The same for any step. `key` is the K tile's first, counted from the work tile's first.
  __device__ RowPair apply(Scores& scores, int key) const {
    const RowPair factors = is_capped() ? cap(scores) : factors_;
    if (key + kKeys > unmasked_.end) {
      const std::array ends{seen_[0].end - key, seen_[1].end - key};
      mask_unless(scores, [&](int half, int column) { return column < ends[half]; });
    }
    if (key < unmasked_.begin) {
      const std::array begins{seen_[0].begin - key, seen_[1].begin - key};
      mask_unless(scores, [&](int half, int column) { return column >= begins[half]; });
    }
    if (!params_.has.bias) return times(factors, kLog2E);
    params_.bias_dtype == ONEPASS_FLOAT32 ? add_bias<float>(scores, key, factors)
                                          : add_bias<T>(scores, key, factors);
    return {1, 1};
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

  template <typename IsSeen>
  __device__ static void mask_unless(Scores& scores, IsSeen is_seen) {
    for_each_element(scores, [&](float& score, int half, int column) {
      score = is_seen(half, column) ? score : -kInfinity;
    });
  }

  // Leaves exponents in `scores`. A masked key's bias is not read: it may lie beyond the tensor.
  template <typename Bias>
  __device__ void add_bias(Scores& scores, int key, const RowPair& factors) const {
    const auto row_of = [&](int half) {
      const auto [token, head] = rows_.own(half);
      return static_cast<const Bias*>(params_.bias_row(work_.request, token, head).data) +
             (work_.first_key + key + first_column());
    };
    const std::array rows{row_of(0), row_of(1)};
    for_each_element(scores, [&](float& score, int half, int column) {
      const float bias = score != -kInfinity ? to_float(rows[half][column]) : 0.0F;
      score = convert_biased(fmaf(score, factors[half], bias), kLog2E);
    });
  }

  const GqaParams& params_;
  const PrefillWorkTile& work_;
  const Rows& rows_;
  RowPair factors_;
  SlotRange unmasked_;             // The keys that all of the warpgroup's rows see.
  std::array<SlotRange, 2> seen_;  // The keys that the lane's rows see, less its first column.
};

// ---- Main loop ----------------------------------------------------------------------------------
//
// A warpgroup issues a step's Q K^T together with the previous step's P V, and begins the softmax
// while P V runs. So a V tile is released one step after the K tile of its stage.

// The warpgroups take turns to issue their wgmmas, so that each one's softmax overlaps the other's.
struct PingPong {
  int warpgroup;
  bool is_enabled;

  __device__ void wait_for_turn() const {
    if (is_enabled) named_barrier_sync<kConsumerWarps>(kFirstPingPongBarrier + warpgroup);
  }

  __device__ void pass_turn() const {
    if (is_enabled) named_barrier_arrive<kConsumerWarps>(kFirstPingPongBarrier + 1 - warpgroup);
  }
};

// The warp's one arrival on a tile's empty barrier. `condition` must be the same for all its lanes.
template <typename Smem>
__device__ void release_tile(Operand operand, const PipelineState& stage, bool condition = true) {
  Smem::empty(operand)[stage.slot()].arrive_if(condition && lane_index() == 0);
}

// All steps of one work tile, in one consumer warpgroup.
template <typename Variant>
class Mainloop {
  using Element = Variant::Element;
  static constexpr int kSize = Variant::kSize;
  using Smem = PrefillSharedMemory<Variant>;
  using Rows = WarpRows<Variant>;
  using Modifiers = ScoreModifiers<Variant>;

 public:
  static constexpr bool kQueriesInRegisters = kSize <= 128 && !Variant::kQuantized;

  // Q must be in shared memory.
  __device__ Mainloop(const Rows& rows, PingPong ping_pong, PipelineState& stage,
                      Rows::Output& output, PrefillSoftmax& softmax)
      : rows_(rows),
        ping_pong_(ping_pong),
        stage_(stage),
        previous_stage_(stage),
        output_(output),
        softmax_(softmax) {
#pragma unroll
    for (int k = 0; k != kQueryFragments; ++k)
      queries_[k] = load_fragment_a(rows.staged(lane_index() % 16, k * 16 + lane_index() / 16 * 8));
  }

  // A taken branch costs a step dearly, so there are two loops. The one here masks a step and
  // updates the running maximum. The one in run_steps() finishes that step, and goes on for as long
  // as steps need neither. The four warps change loops together, since they must execute the same
  // wgmma instructions.
  __device__ __forceinline__ void run(const GqaParams& params, const PrefillWorkTile& work,
                                      RowPair score_factors) {
    // The first step's Q K^T has no P V beside it.
    step_ = uniform(work.steps) - 1;
    Smem::full(Operand::kKeys).wait(stage_);
    ping_pong_.wait_for_turn();
    issue_qk();
    ping_pong_.pass_turn();
    const Modifiers modifiers(params, work, rows_, score_factors);
    output_ = {};
    pin(std::span(output_));
    wgmma_wait<0>(std::span(scores_));

    // Here scores_ holds Q K^T of step_, whose K tile the warp has not released.
    while (step_ >= 0) {
      RowPair factors = modifiers.apply(scores_, step_ * Smem::kKeys);
      const RowPair highest = PrefillSoftmax::highest_exponents(scores_, factors);
      wgmma_wait<0>(std::span(output_));
      softmax_.update_max(highest, scores_, factors, output_);
      int lowest = modifiers.lowest_unmasked_step(step_ - 1);
      if (lowest < step_ && any_in_warpgroup(!softmax_.may_skip_max())) lowest = INT32_MAX;
      modifiers.is_capped() ? run_steps<true>(modifiers, factors, lowest)
                            : run_steps<false>(modifiers, factors, lowest);
    }

    // The last step's P V has no Q K^T beside it.
    issue_pv();
    wgmma_wait<0>(std::span(output_));
    release_tile<Smem>(Operand::kValues, previous_stage_);
  }

 private:
  static constexpr int kQueryFragments = kQueriesInRegisters ? kSize / 16 : 0;

  // The part of S that there is time to exponentiate while the previous step's P V runs.
  static constexpr int kEarlyFragments = Smem::kKeys / 8 * 3 / 8;

  // Finishes the current step, and then the steps down to `lowest`. If a step remains, it returns
  // with that step's Q K^T in scores_.
  template <bool kCapped>
  __device__ __forceinline__ void run_steps(const Modifiers& modifiers, RowPair factors,
                                            int lowest) {
    while (true) {
      if (!softmax_step(factors)) [[unlikely]] {
        // P has overwritten S, so S is computed again, for run() to raise the maximum.
        issue_qk();
        return wgmma_wait<0>(std::span(scores_));
      }
      // The warpgroup's vote in softmax_step has ruled out a repeat, so no lane reads K again.
      release_tile<Smem>(Operand::kKeys, stage_);
      previous_stage_ = stage_;
      stage_.advance();
      if (--step_ < 0) return;

      Smem::full(Operand::kKeys).wait(stage_);
      ping_pong_.wait_for_turn();
      issue_qk();
      issue_pv();
      ping_pong_.pass_turn();
      wgmma_wait<1>(std::span(scores_));  // Q K^T is done, and P V still runs.
      if (step_ < lowest) return;
      factors = modifiers.template apply_unmasked<kCapped>(scores_);
    }
  }

  // Turns S into P. On the way it waits for this step's V tile, and releases the previous step's.
  // It returns false in the whole warpgroup, and leaves the softmax's state unchanged, if P is out
  // of range because the running maximum is too low.
  __device__ __forceinline__ bool softmax_step(const RowPair& factors) {
    RowPair added{};
    softmax_.exponentiate(std::span(scores_).template first<kEarlyFragments>(), factors, added);
    wait_for_v_tile(added);
    wgmma_wait<0>(std::span(output_));
    release_tile<Smem>(Operand::kValues, previous_stage_, holds_v_tile_);
    softmax_.exponentiate(std::span(scores_).template subspan<kEarlyFragments>(), factors, added);
    probabilities_ = to_operands<Element>(std::span(scores_));
    holds_v_tile_ = !any_in_warpgroup(!PrefillSoftmax::are_in_range<Element>(added));
    if (holds_v_tile_) softmax_.sum = {softmax_.sum[0] + added[0], softmax_.sum[1] + added[1]};
    return holds_v_tile_;
  }

  [[nodiscard]] __device__ bool any_in_warpgroup(bool condition) const {
    return named_barrier_any<kWarpgroupWarps>(ping_pong_.warpgroup, condition);
  }

  // The compiler would move the wait for P V above the early exponentials, and lose their overlap.
  // It cannot move that wait above this barrier's spin loop, which is made to depend on the sign
  // bits of their sums. Those bits are 0.
  __device__ void wait_for_v_tile(const RowPair& early_sums) const {
    const auto zero = static_cast<int>((bits_of(early_sums[0]) | bits_of(early_sums[1])) >> 31);
    Smem::full(Operand::kValues)[stage_.slot()].wait(stage_.phase() + zero);
  }

  // Starts S = Q K^T on the current stage's K tile, 16 channels to a wgmma.
  __device__ void issue_qk() {
    const int first_row =
        Rows::kSplitsChannels ? 0 : ping_pong_.warpgroup * PrefillShape::kWarpgroupRows;
    const SharedTiles queries(shared_address(&Smem::get().queries) + first_row * 128);
    const SharedTiles keys(Smem::tile(Operand::kKeys, stage_));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      const auto panel = keys.at<SumOver::kColumns>(k / 4 * Smem::kKeyPanelBytes);
      if constexpr (kQueriesInRegisters) {
        wgmma<Element>(std::span(scores_), queries_[k], panel, k % 4, k > 0);
      } else {
        wgmma<Element>(std::span(scores_),
                       queries.at<SumOver::kColumns>(k / 4 * Smem::kQueryPanelBytes), k % 4, panel,
                       k % 4, k > 0);
      }
    }
    wgmma_commit();
  }

  // Starts O += P V on the previous stage's V tile, 16 keys and up to 128 channels to a wgmma.
  __device__ void issue_pv() {
    constexpr int kPanel = Smem::kKeyPanelBytes;
    constexpr int kFragments = std::min(Rows::kChannels, 128) / 8;
    const SharedTiles values(Smem::tile(Operand::kValues, previous_stage_) +
                             rows_.first_channel() / kPanelChannels * kPanel);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Smem::kKeys / 16; ++k) {
#pragma unroll
      for (int part = 0; part < Rows::kChannels / 8 / kFragments; ++part)
        wgmma<Element>(std::span<FragmentC, kFragments>(&output_[part * kFragments], kFragments),
                       probabilities_[k], values.at<SumOver::kRows>(2 * part * kPanel, kPanel), k);
    }
    wgmma_commit();
  }

  const Rows& rows_;
  PingPong ping_pong_;
  PipelineState& stage_;
  PipelineState previous_stage_;
  bool holds_v_tile_ = false;  // Whether the previous stage's V tile is still to be released.
  int step_ = 0;               // Counts down, since the keys come from the last to the first.
  std::array<FragmentA, kQueryFragments> queries_;
  Modifiers::Scores scores_;
  std::array<FragmentA, Smem::kKeys / 16> probabilities_;
  Rows::Output& output_;
  PrefillSoftmax& softmax_;
};

// ---- Merge of KV splits -------------------------------------------------------------------------

// Each warpgroup leaves its partial result in the workspace, and counts itself in. The last to
// arrive adds up all splits in their order, so the bits do not depend on which one that is.
template <int kSize>
class PrefillSplitMerge {
  static constexpr PrefillShape kShape{kSize};

 public:
  using Output = Accumulator<kShape.channels()>;

  __device__ PrefillSplitMerge(MergeScratch scratch, const PrefillWorkTile& work, int warpgroup)
      : work_(work), warpgroup_(warpgroup) {
    const int first = work.first_partial * PrefillShape::kConsumerWarpgroups + warpgroup;
    partials_ = static_cast<Partial*>(scratch.partials) + first;
    counter_ = scratch.counters + sizeof(PrefillCounters) / sizeof(uint32_t) + first;
  }

  // Returns whether the warp now holds its rows' result over all splits.
  __device__ bool run(Output& output, PrefillSoftmax& softmax, bool has_rows) const {
    if (has_rows) store(output, softmax);
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    const bool is_last = named_barrier_any<kWarpgroupWarps>(
        warpgroup_, thread() == 0 && arrives_last(counter_, work_.kv_splits));
    if (!any_lane(is_last) || !has_rows) return false;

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
    return true;
  }

 private:
  // The warpgroup's registers, as a float4 for each fragment and thread.
  struct Partial {
    std::array<std::array<float4, kWarpgroupSize>, kShape.channels() / 8> fragments;
    std::array<float4, kWarpgroupSize> totals;  // Both rows' maxima, then both sums.
  };
  static_assert(sizeof(Partial) == kShape.partial_bytes());

  __device__ static int thread() { return thread_index() % kWarpgroupSize; }

  [[nodiscard]] __device__ Partial& partial(int split) const {
    return partials_[split * PrefillShape::kConsumerWarpgroups];
  }

  __device__ void store(const Output& output, const PrefillSoftmax& softmax) const {
    Partial& own = partial(work_.kv_split);
#pragma unroll
    for (size_t i = 0; i < output.size(); ++i)
      store_words(&own.fragments[i][thread()],
                  float4{output[i][0], output[i][1], output[i][2], output[i][3]});
    const auto& [maxima, sums] = softmax;
    store_words(&own.totals[thread()], float4{maxima[0], maxima[1], sums[0], sums[1]});
  }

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
  int warpgroup_;
  Partial* partials_;
  uint32_t* counter_;
};

// ---- Epilogue -----------------------------------------------------------------------------------

// Normalises and stores O. It passes through the warp's rows of the Q buffer, so that it reaches
// global memory in whole 128-byte lines.
template <typename Variant>
__device__ inline void WarpRows<Variant>::epilogue(Output& output,
                                                   const PrefillSoftmax& softmax) const {
  const int lane = late_lane_index();
  const auto [token, head] = identify_row(params_, plan_, work_, first() + lane % 16);
  T* own_output = work_.request.template in<T>(params_.attention.out, token, head);
  const int rows = work_.rows - first();
  normalize(output, softmax);
  const auto rounded = to_operands<T>(std::span(output));
#pragma unroll
  for (int i = 0; i < kChannels / 16; ++i)
    store_fragment_a(staged(lane % 16, first_channel() + i * 16 + lane / 16 * 8), rounded[i]);
  __syncwarp();

  constexpr int kVectors = kChannels / 16;  // Of a lane.
  const auto row_of = [&](int e) { return e % 4 * 4 + lane / 8; };
  const auto channel_of = [&](int e) {
    return first_channel() + e / 4 * kPanelChannels + lane % 8 * 8;
  };
  std::array<Vector<T>, kVectors> vectors;
  std::array<T*, 4> outputs;
#pragma unroll
  for (int e = 0; e < kVectors; ++e) vectors[e] = load_shared<T>(staged(row_of(e), channel_of(e)));
#pragma unroll
  for (int e = 0; e < 4; ++e) outputs[e] = pointer_from_lane(own_output, row_of(e));
#pragma unroll
  for (int e = 0; e < kVectors; ++e) {
    if (row_of(e) < rows && channel_of(e) < params_.attention.sizes.value)
      store_vector(outputs[e % 4] + channel_of(e), vectors[e]);
  }
  __syncwarp();
}

// Divides O by the softmax's denominator and applies V's scales. Padding, and a row that sees no
// key, become zeros.
template <typename Variant>
__device__ inline void WarpRows<Variant>::normalize(Output& output,
                                                    const PrefillSoftmax& softmax) const {
  const AttentionParams& attention = params_.attention;
  RowPair totals{sum_lanes<4>(softmax.sum[0]), sum_lanes<4>(softmax.sum[1])};
  const std::array is_empty{own_row(0) >= work_.real_rows || totals[0] == 0,
                            own_row(1) >= work_.real_rows || totals[1] == 0};
  if (attention.sinks || attention.smooth_softmax || params_.has.log_sum_exp) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      totals[half] += store_lse_and_get_sink(softmax, half, is_empty[half] ? 0 : totals[half]);
  }
  const ChannelScales& scales = params_.cache.v_scale;
  const float scale = scales.channel_stride == 0 ? scales.at(work_.kv_head, 0) : 1;
  multiply_rows(output,
                {scale * reciprocal_approx(totals[0]), scale * reciprocal_approx(totals[1])});
  if (scales.channel_stride != 0) [[unlikely]]
    scale_channels(output, scales);
  if (any_lane(is_empty[0] || is_empty[1])) [[unlikely]]
    for_each_element(output, [&](float& sum, int half, int) { sum = is_empty[half] ? 0 : sum; });
}

// Stores the row's log-sum-exp if that is wanted, and returns its sink's term of the denominator.
template <typename Variant>
__device__ inline float WarpRows<Variant>::store_lse_and_get_sink(const PrefillSoftmax& softmax,
                                                                  int half, float total) const {
  const auto [token, head] = identify_row(params_, plan_, work_, own_row(half));
  const bool stores = own_row(half) < work_.rows && first_channel() + lane_index() % 4 == 0;
  if (params_.has.log_sum_exp && stores)
    *work_.request.template in<float>(params_.log_sum_exp, token, head) =
        total == 0 ? -kInfinity : softmax.log_sum_exp(half, total, params_.has.bias);
  return softmax.probability(half, params_.attention.sink(head) * kLog2E);
}

template <typename Variant>
__device__ inline void WarpRows<Variant>::scale_channels(Output& output,
                                                         const ChannelScales& scales) const {
  const int first = first_channel() + late_lane_index() % 4 * 2;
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

// ---- A consumer warp: prologue, main loop, merge and epilogue for each work tile ----------------

template <typename Variant>
class PrefillConsumer {
  static constexpr int kSize = Variant::kSize;

 public:
  __device__ PrefillConsumer(const GqaParams& params, const PrefillPlan& plan, MergeScratch scratch,
                             int warp)
      : params_(params), plan_(plan), scratch_(scratch), warp_(warp), stage_(Smem::first_stage()) {
    // Warpgroup 0 has the first turn.
    if (warpgroup() == 1) ping_pong(/*both_have_rows=*/true).pass_turn();
  }

  __device__ __forceinline__ void run(const PrefillWorkTile& work) {
    const Rows rows(params_, plan_, work, warp_);
    const int steps = uniform(work.steps);
    const bool both_have_rows =
        Rows::kSplitsChannels || uniform(work.rows) > PrefillShape::kWarpgroupRows;
    if (warpgroup() == 1 && !both_have_rows) return release_unread(steps);

    typename Rows::Output output;
    PrefillSoftmax softmax;
    if (steps > 0) {
      // Where the warpgroups share rows of the Q buffer, Q must not overwrite the other's previous
      // output, nor this output the other's Q.
      if constexpr (Rows::kSplitsChannels) named_barrier_sync<kConsumerWarps>(kAllConsumersBarrier);
      const float factor = rows.stage_queries();
      publish_queries();
      Mainloop<Variant>(rows, ping_pong(both_have_rows), stage_, output, softmax)
          .run(params_, work, rows.score_factors(factor));
      if constexpr (Rows::kSplitsChannels) named_barrier_sync<kConsumerWarps>(kAllConsumersBarrier);
    } else {
      output = {};
    }
    if (uniform(work.kv_splits) > 1) [[unlikely]] {
      const PrefillSplitMerge<kSize> merge(scratch_, work, warpgroup());
      if (!merge.run(output, softmax, rows.first() < uniform(work.rows))) return;
    }
    rows.epilogue(output, softmax);
  }

 private:
  using Smem = PrefillSharedMemory<Variant>;
  using Rows = WarpRows<Variant>;

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

  // Where the softmax takes longer than the wgmmas, taking turns would only cost time.
  [[nodiscard]] __device__ PingPong ping_pong(bool both_have_rows) const {
    return {warpgroup(), both_have_rows && kSize > 64 && params_.attention.softcap == 0};
  }

  // Makes the staged Q visible to its readers: the warp's own ldmatrix, or wgmma.
  __device__ void publish_queries() const {
    if constexpr (Mainloop<Variant>::kQueriesInRegisters) {
      __syncwarp();
    } else {
      fence_async_proxy();
      Rows::kSplitsChannels ? named_barrier_sync<kConsumerWarps>(kAllConsumersBarrier)
                            : named_barrier_sync<kWarpgroupWarps>(warpgroup());
    }
  }

  // The empty barriers count all eight warps, so a warpgroup without rows still releases each tile.
  __device__ void release_unread(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      for (const Operand operand : {Operand::kKeys, Operand::kValues}) {
        Smem::full(operand).wait(stage_);
        __syncwarp();
        release_tile<Smem>(operand, stage_);
      }
    }
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  MergeScratch scratch_;
  int warp_;
  PipelineState stage_;
};

// A request with a bad length, count or offset has no work tiles. The consumers report it, and make
// its results NaN, while they wait for their first work tile.
template <typename T>
__device__ void poison_bad_requests(const GqaParams& params, const PrefillPlan& plan, int warp) {
  const int requests = params.attention.batch;
#pragma unroll 1
  for (int first = (block_index() * kConsumerWarps + warp) * kWarpSize; first < requests;
       first += plan.blocks * kConsumerWarps * kWarpSize) {
    const int own = first + lane_index();
    uint32_t bad =
        ballot(own < requests && params.request(own, ReportBadValue{params.log}).is_bad());
    while (bad != 0) poison_results<T>(params, params.request(first + pop_lowest_bit(bad)), 0, 1);
  }
}

// ---- The kernel and its launch ------------------------------------------------------------------

// The whole block calls this together.
template <typename Smem>
__device__ inline void initialize_prefill_barriers() {
  set_up_barriers([] {
    for (const auto& full : Smem::get().kv_full) initialize_pipeline(full, kProducerWarpsPerTile);
    for (const auto& empty : Smem::get().kv_empty) initialize_pipeline(empty, kConsumerWarps);
    initialize_pipeline(Smem::get().work_full, 1);
    initialize_pipeline(Smem::get().work_empty, kPrefillWarps);
  });
  __syncthreads();
}

template <typename Variant>
__global__ void __launch_bounds__(PrefillShape::kThreads, 1)
    gqa_prefill(const __grid_constant__ PrefillPlan plan, MergeScratch scratch,
                const __grid_constant__ GqaParams params, const __grid_constant__ CacheMaps maps) {
  using Smem = PrefillSharedMemory<Variant>;
  static_assert(sizeof(Smem) == Smem::kShape.shared_bytes(Variant::kQuantized));
  // A thread starts with 168 registers. Producers that dequantise get those that would hold Q.
  constexpr int kConsumerRegisters = Variant::kQuantized && Variant::kSize <= 128 ? 208 : 224;
  constexpr int kProducerRegisters = 3 * 168 - 2 * kConsumerRegisters;
  // If the previous kernel is this call's append, which writes only the cache, then only the
  // producers wait for it.
  if (!params.has.new_keys) wait_for_previous_launch();
  allow_next_launch();
  initialize_prefill_barriers<Smem>();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers_to<kConsumerRegisters>();
    poison_bad_requests<typename Variant::T>(params, plan, warp);
    PrefillConsumer<Variant> consumer(params, plan, scratch, warp);
    Smem::for_each_work_tile(
        [&](const PrefillWorkTile& work, const PipelineState&) { consumer.run(work); });
  } else {
    shrink_registers_to<kProducerRegisters>();
    auto* counters = reinterpret_cast<PrefillCounters*>(scratch.counters);
    run_producer<Variant>({params, plan, maps.alignment, counters},
                          {params, maps, warp - kConsumerWarps},
                          /*is_scheduler=*/warp == kPrefillWarps - 1);
  }
}

template <bool kQuantized>
void launch_gqa_prefill(const GqaParams& params, const GqaPlan& plan,
                        const onepass_context& context) {
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    using Variant = PrefillVariant<T, kSize, kQuantized>;
    const CacheMaps maps = kQuantized ? CacheMaps{.alignment = 1}
                                      : CacheMaps::of(params, PrefillProducer<Variant>::kHalfKeys);
    launch<gqa_prefill<Variant>>(plan.attention, context.stream, plan.prefill,
                                 MergeScratch::of(context), params, maps);
  });
}

}  // namespace onepass
