// gqa's prefill kernel: flash attention for many new tokens, on wgmma.
//
// The kernel is persistent and warp-specialised. A block takes one *work tile* after another: 128
// query rows of one KV head, and the keys that they see. Its producer warpgroup
// (prefill_producer_sm90a.cuh) fills a ring of K and V tiles in shared memory. Its two consumer
// warpgroups (this file) have 64 rows each, and both read every tile. A *step* takes one K tile and
// one V tile:
//
//   S = Q K^T    P = exp2(S * factor - running maximum)    O += P V
//
// At head size 512, O would not fit in registers. A work tile then has 64 rows, and each warpgroup
// computes all of S and half of O's channels.
//
//   mbarrier               Count  Who arrives                        Who waits
//   full[buffer]           1, 2   the tile's producer warps,         the consumer warps, before
//                                 and the bytes of their TMA loads   the wgmma that reads the tile
//   empty[buffer]          8      each consumer warp, in             the next tile's producer
//                                 Mainloop::release                  warps, before they refill it
//   landed[warp, part]     1, 32  that producer warp's own copies    the same, before it
//                                                                    dequantises or zeroes rows
//   work_full[stage]       1      the scheduler, a producer warp     all warps, before a work tile
//   work_empty[stage]      12     all warps, after a work tile       the scheduler, before it
//                                                                    claims the third after it
//
//   Named barrier          Warps  Who arrives                        Who waits
//   warpgroup (0, 1)       4      that consumer warpgroup            the same: for Q, to vote in
//                                                                    the softmax, and in the merge
//   all consumers (2)      8      both consumer warpgroups           the same: at head size 512,
//                                                                    for the Q buffer they share
//   ping-pong (3, 4)       8      the other warpgroup, once it has   a warpgroup, before it issues
//                                 issued its step's wgmmas           its own
//   claim (5)              2      producer warp 0, near a work       the scheduler, before it
//                                 tile's last loads                  claims the next
//   share (6)              10     the consumers, and producer warps  the same, between the rounds
//                                 1 and 2                            of the append
//   first load (7)         4      the producers; the scheduler once  the same, before their first
//                                 the first work tile's keys are in  loads
//
// Every warp walks the ring with a PipelineState of its own, which lasts across work tiles and
// flips its phase with each lap. The life of a K tile, with the functions to read:
//
//   1. A producer warp waits on empty, and loads the rows.                      load_boxes
//   2. Its arrival and the bytes complete full, on which the consumers wait.    start, next_step
//   3. Each consumer warpgroup issues S = Q K^T.                                issue_qk
//   4. S becomes P. If P overflows, 3 is repeated, so the tile is still held.   softmax_step
//   5. Each consumer warp arrives on empty. The eighth frees the buffer.        next_step
//
// 1 is in the producer's file, and 2 to 5 are in Mainloop. A warpgroup that has no rows in a work
// tile does only 2 and 5, in Mainloop::skip. PrefillSharedMemory, in prefill_config_sm90a.cuh, has
// the number of buffers and the size of a tile.
//
// What a consumer runs between two work tiles does not stay in the instruction cache, and there a
// taken branch costs about 100 cycles. ptxas leaves rare branches in line, so such code skips all
// of its options with one test.
//
// The sections are: softmax, main loop, merge, epilogue, consumer, kernel.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <span>
#include <type_traits>

#include "device/launch.cuh"
#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/prefill_append_sm90a.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"
#include "ops/attention/gqa/prefill_producer_sm90a.cuh"
#include "ops/attention/gqa/prefill_rows_sm90a.cuh"

namespace onepass {

// ---- Online softmax -----------------------------------------------------------------------------

// The softmax of a lane's two rows. A score is -inf where it is masked. Its *exponent* is the score
// times its row's positive factor, and P = 2^(exponent - max), which takes one FMA and one ex2.
//
// Unlike LazySoftmax, it keeps no exact maximum, and most steps do not even search for one. They
// use the maximum that they find, and check afterwards that P has stayed in range.
struct PrefillSoftmax {
  RowPair max{-kInfinity, -kInfinity};  // The running maximum, which may lag behind the true one.
  RowPair sum{};                        // Of P, over this lane's keys.

  // The highest of the lane's scores and `least`.
  template <size_t kFragments>
  __device__ static RowPair highest(std::span<FragmentC, kFragments> scores,
                                    const RowPair& least = {-kInfinity, -kInfinity}) {
    std::array<RowPair, 2> chains{{least, {scores[0][1], scores[0][3]}}};
    for_each_element(scores, [&](float score, int half, int column) {
      if (column != 1) chains[column % 2][half] = fmaxf(chains[column % 2][half], score);
    });
    return {fmaxf(chains[0][0], chains[1][0]), fmaxf(chains[0][1], chains[1][1])};
  }

  // update_max() for the first step, when there is nothing to rescale.
  template <typename Scores>
  __device__ void set_max(const RowPair& highest, Scores& scores, RowPair& factors) {
    max = {fmaxf(max[0], max_lanes<4>(highest[0])), fmaxf(max[1], max_lanes<4>(highest[1]))};
    round_if_huge(scores, factors);
  }

  // If an exponent is too far above the running maximum, raises the maximum and rescales the sum
  // and any output. It may also multiply the scores by `factors`, which then become 1.
  template <typename Scores, typename Output>
  __device__ void update_max(const RowPair& highest, Scores& scores, RowPair& factors,
                             Output& output) {
    if (!any_row([&](int half) { return highest[half] > limit(half); })) return;
    const bool has_output = any_row([&](int half) { return max[half] != -kInfinity; });
    const RowPair rescales{raise(0, highest[0]), raise(1, highest[1])};
    if (has_output) multiply_rows(output, rescales);
    round_if_huge(scores, factors);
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

  template <typename Scores>
  __device__ void round_if_huge(Scores& scores, RowPair& factors) const {
    if (any_row([&](int half) { return fabsf(offset(half)) >= kHuge; })) [[unlikely]] {
      multiply_rows(scores, factors);
      factors = {1, 1};
    }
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

// ---- Main loop ----------------------------------------------------------------------------------
//
// A warpgroup issues a step's Q K^T together with the previous step's P V, and begins the softmax
// while P V runs. So a V tile is released one step after the K tile of its step.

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

// The steps of one work tile after another, in one consumer warpgroup.
template <typename Variant>
class Mainloop {
  using Element = Variant::Element;
  static constexpr int kSize = Variant::kSize;
  using Smem = PrefillSharedMemory<Variant>;
  using Rows = WarpRows<Variant>;
  using Modifiers = ScoreModifiers<Variant>;

 public:
  static constexpr bool kQueriesInRegisters = kSize <= 128;

  __device__ Mainloop(const GqaParams& params, int warpgroup, Rows::Output& output,
                      PrefillSoftmax& softmax)
      : params_(params), warpgroup_(warpgroup), output_(output), softmax_(softmax) {
    // Warpgroup 0 has the first turn.
    if (warpgroup == 1) ping_pong(is_capped()).pass_turn();
  }

  // Q must be in shared memory.
  __device__ void take_queries(const Rows& rows) {
#pragma unroll
    for (int k = 0; k != kQueryFragments; ++k) queries_[k] = load_fragment_a(rows.staged_block(k));
  }

  // Starts a work tile's first Q K^T, which has no P V beside it.
  __device__ void start() {
    if constexpr (kQueriesInRegisters) pin(std::span(output_));
    Smem::full().wait(keys_);
    ping_pong(is_capped()).wait_for_turn();
    issue_qk();
    ping_pong(is_capped()).pass_turn();
  }

  // Goes on up to the work tile's last P V, which is left to issue_pv() and finish_pv().
  //
  // A taken branch costs a step dearly, so there are two loops. The one here masks a step and
  // updates the running maximum. The one in run_steps() finishes that step, and goes on for as long
  // as steps need neither. The four warps change loops together, since they must execute the same
  // wgmma instructions.
  __device__ __forceinline__ void run(const Rows& rows, RowPair score_factors) {
    step_ = uniform(rows.work.steps) - 1;
    const Modifiers modifiers(rows, score_factors);
    softmax_ = {};
    // Where there are registers for it, the previous output stays until P V overwrites it.
    has_output_ = !kQueriesInRegisters;
    if (has_output_) {
      output_ = {};
      pin(std::span(output_));
    }

    bool may_skip_max = false;
    if (kTrimsFirstStep && !is_capped() && !params_.has.bias) {
      if constexpr (kTrimsFirstStep) trimmed_first_step(modifiers);
      may_skip_max = can_skip_max();
      if (!next_step</*kCapped=*/false>()) return;
    } else {
      wgmma_wait<0>(std::span(scores_));
    }

    // Here scores_ holds Q K^T of step_, whose K tile the warp has not released. After a step that
    // overflowed, the warp holds no V tile.
    do {
      const int key = step_ * Smem::kKeys;
      RowPair factors;
      const bool keeps_max = may_skip_max && holds_v_tile_;
      if (keeps_max && !is_capped() && !modifiers.needs_mask(key)) {
        factors = modifiers.template apply_unmasked</*kCapped=*/false>(scores_);
      } else {
        factors = modifiers.apply(scores_, key);
        if (!keeps_max) {
          const RowPair highest = times(PrefillSoftmax::highest(std::span(scores_)), factors);
          wgmma_wait<0>(std::span(output_));
          softmax_.update_max(highest, scores_, factors, output_);
          may_skip_max = !params_.has.bias && can_skip_max();
        }
      }
      const int lowest = may_skip_max ? modifiers.lowest_unmasked_step(step_ - 1) : INT32_MAX;
      is_capped() ? run_steps<true>(modifiers, factors, lowest)
                  : run_steps<false>(modifiers, factors, lowest);
    } while (step_ >= 0);
  }

  // Ends the last P's life in the compiler's eyes.
  __device__ void forget_probabilities() { probabilities_ = {}; }

  // In place of run(), for a warpgroup that has no rows in a work tile, or no steps. It still takes
  // its turns and releases each tile.
  __device__ void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ping_pong(is_capped()).wait_for_turn();
      ping_pong(is_capped()).pass_turn();
      for (int operand = 0; operand < 2; ++operand, keys_.advance()) {
        Smem::full().wait(keys_);
        __syncwarp();
        release(keys_.slot());
      }
    }
  }

  // Starts O += P V on the previous step's V tile, 16 keys and up to 128 channels to a wgmma.
  __device__ void issue_pv() {
    constexpr int kPanel = Smem::kKeyPanelBytes;
    constexpr int kFragments = std::min(Rows::kChannels, 128) / 8;
    const int first_panel = Rows::kSplitsChannels ? warpgroup_ * Smem::kPanels / 2 : 0;
    const SharedTiles values(Smem::tile(previous_values_) + first_panel * kPanel);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Smem::kKeys / 16; ++k) {
#pragma unroll
      for (int part = 0; part < Rows::kChannels / 8 / kFragments; ++part)
        wgmma<Element>(std::span<FragmentC, kFragments>(&output_[part * kFragments], kFragments),
                       probabilities_[k], values.at<SumOver::kRows>(2 * part * kPanel, kPanel), k,
                       k > 0 || has_output_);
    }
    wgmma_commit();
    has_output_ = true;
  }

  // Waits for the P V in flight, if there is one, and releases its V tile.
  __device__ void finish_pv() {
    wgmma_wait<0>(std::span(output_));
    release(previous_values_, holds_v_tile_);
    holds_v_tile_ = false;
  }

 private:
  static constexpr int kQueryFragments = kQueriesInRegisters ? kSize / 16 : 0;

  // Larger heads have shorter tiles, and spend less of their time in the softmax.
  static constexpr bool kTrimsFirstStep = Smem::kKeys == 128;

  // The part of S that there is time to exponentiate while the previous step's P V runs.
  static constexpr int kEarlyFragments = Smem::kKeys / 8 * 3 / 8;

  [[nodiscard]] __device__ bool is_capped() const { return params_.attention.softcap > 0; }

  // Where the softmax takes longer than the wgmmas, taking turns would only cost time.
  [[nodiscard]] __device__ PingPong ping_pong(bool is_capped) const {
    return {warpgroup_, kSize > 64 && !is_capped};
  }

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
      if (!next_step<kCapped>() || step_ < lowest) return;
      factors = modifiers.template apply_unmasked<kCapped>(scores_);
    }
  }

  // Releases the step's K tile. If a step follows, it returns true with that step's Q K^T in
  // scores_, while this one's P V still runs.
  template <bool kCapped>
  __device__ __forceinline__ bool next_step() {
    release(keys_.slot());
    keys_.advance();
    previous_values_ = keys_.slot();
    keys_.advance();
    if (--step_ < 0) return false;

    Smem::full().wait(keys_);
    ping_pong(kCapped).wait_for_turn();
    issue_qk();
    issue_pv();
    ping_pong(kCapped).pass_turn();
    wgmma_wait<1>(std::span(scores_));
    return true;
  }

  // Turns the first step's S into P. That step has the highest keys, and on average the warp sees
  // only half of them, so it leaves out the quarters of the tile that lie beyond.
  __device__ __forceinline__ void trimmed_first_step(const Modifiers& modifiers) {
    constexpr int kFragments = Smem::kKeys / 8 / 4;
    const auto quarter = [&](int i) {
      return std::span<FragmentC, kFragments>(&scores_[i * kFragments], kFragments);
    };
    const int key = step_ * Smem::kKeys;
    const int keys = modifiers.end_of_keys() - key;
    const auto seen = modifiers.seen_columns(key);
    wgmma_wait<0>(std::span(scores_));
    RowPair highest{-kInfinity, -kInfinity};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i > 0 && i * kFragments * 8 >= keys) break;
      Modifiers::mask(quarter(i), seen, i * kFragments);
      highest = PrefillSoftmax::highest(quarter(i), highest);
    }
    RowPair factors = modifiers.template apply_unmasked<false>(scores_);
    softmax_.set_max(times(highest, factors), scores_, factors);
    probabilities_ = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i > 0 && i * kFragments * 8 >= keys) break;
      softmax_.exponentiate(quarter(i), factors, softmax_.sum);
      const auto operands = to_operands<Element>(quarter(i));
#pragma unroll
      for (int k = 0; k < kFragments / 2; ++k) probabilities_[i * kFragments / 2 + k] = operands[k];
    }
    wait_for_v_tile({});
    holds_v_tile_ = true;
  }

  // Whether there are later steps, and they may do without a search for their maximum.
  [[nodiscard]] __device__ bool can_skip_max() const {
    return step_ > 0 && !any_in_warpgroup(!softmax_.may_skip_max());
  }

  // Turns S into P. On the way it waits for this step's V tile, and releases the previous step's.
  // It returns false in the whole warpgroup, and leaves the softmax's state unchanged, if P is out
  // of range because the running maximum is too low.
  __device__ __forceinline__ bool softmax_step(const RowPair& factors) {
    RowPair added{};
    softmax_.exponentiate(std::span(scores_).template first<kEarlyFragments>(), factors, added);
    wait_for_v_tile(added);
    finish_pv();
    softmax_.exponentiate(std::span(scores_).template subspan<kEarlyFragments>(), factors, added);
    probabilities_ = to_operands<Element>(std::span(scores_));
    holds_v_tile_ = !any_in_warpgroup(!PrefillSoftmax::are_in_range<Element>(added));
    if (holds_v_tile_) softmax_.sum = {softmax_.sum[0] + added[0], softmax_.sum[1] + added[1]};
    return holds_v_tile_;
  }

  [[nodiscard]] __device__ bool any_in_warpgroup(bool condition) const {
    return named_barrier_any<kWarpgroupWarps>(warpgroup_, condition);
  }

  // The compiler would move the wait for P V above the early exponentials, and lose their overlap.
  // It cannot move that wait above this barrier's spin loop, which is made to depend on the sign
  // bits of their sums. Those bits are 0.
  __device__ void wait_for_v_tile(const RowPair& early_sums) const {
    const auto zero = static_cast<int>((bits_of(early_sums[0]) | bits_of(early_sums[1])) >> 31);
    PipelineState values = keys_;
    values.advance();
    Smem::full()[values.slot()].wait(values.phase() + zero);
  }

  // Starts S = Q K^T on the current step's K tile, 16 channels to a wgmma.
  __device__ void issue_qk() {
    const int first_row = Rows::kSplitsChannels ? 0 : warpgroup_ * PrefillShape::kWarpgroupRows;
    // Were Q's descriptors the same in every step, the compiler would keep them all in registers.
    const int zero = kQueriesInRegisters ? 0 : keys_.slot() & ~0xFF;
    const SharedTiles queries(shared_address(&Smem::get().queries) + first_row * 128 + zero);
    const SharedTiles keys(Smem::tile(keys_.slot()));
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

  // The warp's one arrival on a tile's empty barrier. `condition` is the same for all its lanes.
  __device__ static void release(int buffer, bool condition = true) {
    Smem::empty()[buffer].arrive_if(elect_one() && condition);
  }

  const GqaParams& params_;
  int warpgroup_;
  // The step's K tile. Its V tile is in the next buffer.
  PipelineState keys_{Smem::kBuffers, 0, 1};
  int previous_values_ = 0;    // The buffer of the previous step's V tile.
  bool holds_v_tile_ = false;  // Whether that tile is still to be released.
  bool has_output_ = true;     // If not, the next P V overwrites the output.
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

// Normalises and stores a consumer warp's 16 rows of O.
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

  // O passes through the warp's rows of the Q buffer, so that it reaches global memory in whole
  // 128-byte lines.
  __device__ void stage(Output& output, const PrefillSoftmax& softmax) const {
    normalize(output, softmax);
    const auto rounded = to_operands<T>(std::span(output));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i) store_fragment_a(rows_.staged_block(i), rounded[i]);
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
    constexpr int kPanelBytes = PrefillSharedMemory<Variant>::kQueryPanelBytes;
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
    const bool by_channel = Variant::kQuantized && scales.channel_stride != 0;
    const float scale = Variant::kQuantized && !by_channel ? scales.at(work_.kv_head, 0) : 1;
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

// ---- Consumer -----------------------------------------------------------------------------------

// A consumer warp, from its first work tile to its last.
template <typename Variant>
class PrefillConsumer {
  static constexpr int kSize = Variant::kSize;

 public:
  __device__ PrefillConsumer(const GqaParams& params, const PrefillPlan& plan, MergeScratch scratch,
                             int warp)
      : params_(params), plan_(plan), scratch_(scratch), warp_(warp) {}

  __device__ __forceinline__ void run() const {
    typename Rows::Output output{};
    PrefillSoftmax softmax;
    Mainloop<Variant> mainloop(params_, warpgroup(), output, softmax);
    for (uint32_t index = 0;; ++index) {
      const PrefillWorkTile& work = Smem::wait_for_work(index);
      if (uniform(work.rows) == 0) return;
      if (attends_in(work)) {
        index = attend(index, mainloop, output, softmax);
        mainloop.issue_pv();
        mainloop.finish_pv();
        share_query_buffer();
      } else {
        mainloop.skip(uniform(work.steps));
        softmax = {};
        output = {};
      }
      if (has_rows_in(Smem::work_tile(index))) merge_and_store(rows_of(index), output, softmax);
      Smem::release_work(index);
    }
  }

 private:
  using Smem = PrefillSharedMemory<Variant>;
  using Rows = WarpRows<Variant>;

  // Only with Q in registers is the Q buffer free for the next queries, and then for the output.
  static constexpr bool kOverlaps = Mainloop<Variant>::kQueriesInRegisters;

  // A work tile stays *open* from its last softmax until its result is stored. Usually the next one
  // starts meanwhile: its queries are staged during the last P V, and its first Q K^T runs while
  // the result leaves. This runs such work tiles from `index` on, and returns the index of the
  // last, which is still open.
  __device__ __forceinline__ uint32_t attend(uint32_t index, Mainloop<Variant>& mainloop,
                                             Rows::Output& output, PrefillSoftmax& softmax) const {
    // Or the compiler would keep the last P and O in registers on the way here.
    mainloop.forget_probabilities();
    output = {};
    if constexpr (kOverlaps) pin(std::span(output));
    for (bool follows_open = false;; follows_open = true, ++index) {
      const Rows rows = rows_of(index);
      QueryStager<Variant> queries(rows);
      queries.load_ahead();
      if (follows_open) mainloop.issue_pv();
      const Rows open_rows = rows_of(index - 1);
      const Epilogue<Variant> epilogue(open_rows);
      if (follows_open) epilogue.prefetch_sinks();
      share_query_buffer();
      const float factor = queries.stage();
      publish_queries();
      if constexpr (kOverlaps) mainloop.finish_pv();
      mainloop.take_queries(rows);
      if (follows_open) epilogue.stage(output, softmax);
      mainloop.start();
      if (follows_open) {
        epilogue.store();
        Smem::release_work(index - 1);
      }
      mainloop.run(rows, queries.score_factors(factor));
      if (!kOverlaps || uniform(rows.work.kv_splits) > 1 ||
          !attends_in(Smem::wait_for_work(index + 1))) {
        return index;
      }
    }
  }

  [[nodiscard]] __device__ Rows rows_of(uint32_t index) const {
    return {params_, plan_, Smem::work_tile(index), late_warp()};
  }

  // What is worked out from this stays in its work tile, rather than be spilled for the next.
  [[nodiscard]] __device__ int late_warp() const { return not_negative(opaque(warp_)); }

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpgroupWarps; }

  [[nodiscard]] __device__ bool has_rows_in(const PrefillWorkTile& work) const {
    return uniform(work.rows) >
           (Rows::kSplitsChannels ? 0 : warpgroup() * PrefillShape::kWarpgroupRows);
  }

  [[nodiscard]] __device__ bool attends_in(const PrefillWorkTile& work) const {
    return has_rows_in(work) && uniform(work.steps) > 0;
  }

  // Where the warpgroups share rows of the Q buffer, Q must not overwrite the other's previous
  // output, nor this output the other's Q.
  __device__ static void share_query_buffer() {
    if constexpr (Rows::kSplitsChannels) named_barrier_sync<kConsumerWarps>(kAllConsumersBarrier);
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

  __device__ __forceinline__ void merge_and_store(const Rows& rows, Rows::Output& output,
                                                  PrefillSoftmax& softmax) const {
    if (uniform(rows.work.kv_splits) > 1) [[unlikely]] {
      const PrefillSplitMerge<kSize> merge(scratch_, rows.work, warpgroup());
      if (!merge.run(output, softmax, rows.first() < uniform(rows.work.rows))) return;
    }
    const Epilogue<Variant> epilogue(rows);
    epilogue.stage(output, softmax);
    epilogue.store();
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  MergeScratch scratch_;
  int warp_;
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

// ---- Kernel -------------------------------------------------------------------------------------

// The whole block calls this together.
template <typename Variant>
__device__ inline void initialize_prefill_barriers(const CacheMaps& maps) {
  using Smem = PrefillSharedMemory<Variant>;
  set_up_barriers([&] {
    const Smem& smem = Smem::get();
    initialize_pipeline(smem.kv_full, TileLoader<Variant>::warps_per_tile(maps));
    initialize_pipeline(smem.kv_empty, kConsumerWarps);
    initialize_pipeline(smem.landed, maps.box_rows != 0 ? 1 : kWarpSize);
    initialize_pipeline(smem.work_full, 1);
    initialize_pipeline(smem.work_empty, kPrefillWarps);
  });
  __syncthreads();
}

template <typename Variant>
__global__ void __launch_bounds__(PrefillShape::kThreads, 1)
    gqa_prefill(const __grid_constant__ PrefillPlan plan, MergeScratch scratch,
                const __grid_constant__ GqaParams params, const __grid_constant__ CacheMaps maps) {
  using Smem = PrefillSharedMemory<Variant>;
  static_assert(sizeof(Smem) == Smem::kShape.shared_bytes(Variant::kQuantized));
  // A thread starts with 168 registers. At head size 64, ptxas spills if the consumers have more.
  constexpr int kConsumerRegisters = Variant::kSize == 64 ? 208 : 224;
  constexpr int kProducerRegisters = 3 * 168 - 2 * kConsumerRegisters;
  // If the previous kernel is this call's append, which writes only the cache, then only the
  // producers wait for it.
  if (!Variant::kQuantized || !params.has.new_keys) wait_for_previous_launch();
  allow_next_launch();
  initialize_prefill_barriers<Variant>(maps);

  const int warp = uniform_warp_index();
  auto* counters = reinterpret_cast<PrefillCounters*>(scratch.counters);
  if (warp < kConsumerWarps) {
    grow_registers_to<kConsumerRegisters>();
    if (const PrefillAppend<Variant> append(params, plan, counters); append.is_needed())
      append.store_shares();
    poison_bad_requests<typename Variant::T>(params, plan, warp);
    PrefillConsumer<Variant>(params, plan, scratch, warp).run();
  } else {
    shrink_registers_to<kProducerRegisters>();
    PrefillProducer<Variant>(params, plan, maps, counters, warp - kConsumerWarps).run();
  }
}

template <bool kQuantized>
void launch_gqa_prefill(const GqaParams& params, const GqaPlan& plan,
                        const onepass_context& context) {
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    using Variant = PrefillVariant<T, kSize, kQuantized>;
    launch<gqa_prefill<Variant>>(plan.attention, context.stream, plan.prefill,
                                 MergeScratch::of(context), params,
                                 TileLoader<Variant>::make_maps(params));
  });
}

}  // namespace onepass
