// An item's products in a row warpgroup of the prefill kernel, and the loop around them.
//
// A warpgroup starts a step's scores together with the previous step's weighted values, and begins
// the softmax while the latter run. The two warpgroups take *turns* to start theirs, so that each
// one's softmax also lies under the other's products.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "device/wgmma_sm90a.cuh"
#include "ops/attention/gqa/prefill_scores_sm90a.cuh"

namespace onepass {

struct WarpgroupTurns {
  int warpgroup;
  bool are_taken;

  __device__ void wait() const {
    if (are_taken) named_barrier_sync<kRowWarps>(kFirstTurnTeam + warpgroup);
  }

  __device__ void pass() const {
    if (are_taken) named_barrier_arrive<kRowWarps>(kFirstTurnTeam + 1 - warpgroup);
  }
};

// `condition` must be the same for the whole warp.
template <typename Memory>
__device__ void release_tile(Operand operand, const PipelineState& stage, bool condition = true) {
  Memory::releases(operand)[stage.slot()].arrive_if(condition && lane_index() == 0);
}

template <typename Variant>
class ItemProducts {
  using Element = Variant::Element;
  static constexpr int kSize = Variant::kSize;
  using Memory = PrefillMemory<Variant>;
  using Rows = PrefillRows<Variant>;
  using Rules = ScoreRules<Variant>;

 public:
  static constexpr bool kQueriesInRegisters = kSize <= 128 && !Variant::kQuantized;

  // The queries must be staged.
  __device__ ItemProducts(const Rows& rows, WarpgroupTurns turns, PipelineState& stage,
                          Rows::Sums& sums, PrefillSoftmax& softmax)
      : rows_(rows),
        turns_(turns),
        stage_(stage),
        previous_(stage),
        sums_(sums),
        softmax_(softmax) {
#pragma unroll
    for (int step = 0; step != kRegisterSteps; ++step)
      queries_[step] =
          load_fragment_a(rows.staged(lane_index() % 16, step * 16 + lane_index() / 16 * 8));
  }

  // A taken branch costs a step dearly. So an inner loop runs for as long as the scores need
  // nothing but their exponentials, and this one does all else. The four warps change loops
  // together, since they must meet the same wgmma instructions.
  __device__ __forceinline__ void run(const GqaParams& params, const PrefillItem& item,
                                      RowPair score_factors) {
    step_ = uniform(item.steps) - 1;
    Memory::loads(Operand::kKeys).wait(stage_);
    turns_.wait();
    start_scores();
    turns_.pass();
    const Rules rules(params, item, rows_, score_factors);
    sums_ = {};
    pin(std::span(sums_));
    wgmma_wait<0>(std::span(scores_));

    while (step_ >= 0) {
      RowPair factors = rules.apply(scores_, step_ * Memory::kKeys);
      const RowPair highest = PrefillSoftmax::highest_exponents(scores_, factors);
      wgmma_wait<0>(std::span(sums_));
      softmax_.make_room(highest, scores_, factors, sums_);
      int lowest = rules.lowest_plain_step(step_ - 1);
      if (lowest < step_ && any_in_warpgroup(!softmax_.is_settled())) lowest = INT32_MAX;
      rules.is_capped() ? run_plain<true>(rules, factors, lowest)
                        : run_plain<false>(rules, factors, lowest);
    }

    start_sums();
    wgmma_wait<0>(std::span(sums_));
    release_tile<Memory>(Operand::kValues, previous_);
  }

 private:
  static constexpr int kRegisterSteps = kQueriesInRegisters ? kSize / 16 : 0;

  // So many tiles of scores can be weighed before the previous weights' product is done.
  static constexpr int kEarlyTiles = Memory::kKeys / 8 * 3 / 8;

  // Finishes this step and then those down to `lowest`. Any step that is left has its raw scores.
  template <bool kCapped>
  __device__ __forceinline__ void run_plain(const Rules& rules, RowPair factors, int lowest) {
    while (true) {
      if (!weigh(factors)) [[unlikely]] {
        start_scores();
        return wgmma_wait<0>(std::span(scores_));
      }
      release_tile<Memory>(Operand::kKeys, stage_);
      previous_ = stage_;
      stage_.advance();
      if (--step_ < 0) return;

      Memory::loads(Operand::kKeys).wait(stage_);
      turns_.wait();
      start_scores();
      start_sums();
      turns_.pass();
      wgmma_wait<1>(std::span(scores_));
      if (step_ < lowest) return;
      factors = rules.template apply_plain<kCapped>(scores_);
    }
  }

  // Fails, for the whole warpgroup, if the softmax should have made room first.
  __device__ __forceinline__ bool weigh(const RowPair& factors) {
    RowPair added{};
    softmax_.weigh(std::span(scores_).template first<kEarlyTiles>(), factors, added);
    wait_for_values(added);
    wgmma_wait<0>(std::span(sums_));
    release_tile<Memory>(Operand::kValues, previous_, holds_values_);
    softmax_.weigh(std::span(scores_).template subspan<kEarlyTiles>(), factors, added);
    weights_ = to_operands<Element>(std::span(scores_));
    holds_values_ = !any_in_warpgroup(!PrefillSoftmax::fit<Element>(added));
    if (holds_values_) softmax_.sum = {softmax_.sum[0] + added[0], softmax_.sum[1] + added[1]};
    return holds_values_;
  }

  [[nodiscard]] __device__ bool any_in_warpgroup(bool condition) const {
    return named_barrier_any<kWarpgroupWarps>(turns_.warpgroup, condition);
  }

  // The compiler would wait for the previous product before it works on the `early` weights. It
  // cannot do so before this loop, which depends on their sign.
  __device__ void wait_for_values(const RowPair& early) const {
    const auto zero = static_cast<int>((bits_of(early[0]) | bits_of(early[1])) >> 31);
    Memory::loads(Operand::kValues)[stage_.slot()].wait(stage_.phase() + zero);
  }

  __device__ void start_scores() {
    const int first_row = Rows::kShared ? 0 : turns_.warpgroup * PrefillShape::kWarpgroupRows;
    const SharedTiles queries(shared_address(&Memory::get().queries) + first_row * 128);
    const SharedTiles keys(Memory::tile(Operand::kKeys, stage_));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSize / 16; ++step) {
      const auto panel = keys.at<SumOver::kColumns>(step / 4 * Memory::kKeyPanelBytes);
      if constexpr (kQueriesInRegisters) {
        wgmma<Element>(std::span(scores_), queries_[step], panel, step % 4, step > 0);
      } else {
        wgmma<Element>(std::span(scores_),
                       queries.at<SumOver::kColumns>(step / 4 * Memory::kQueryPanelBytes), step % 4,
                       panel, step % 4, step > 0);
      }
    }
    wgmma_commit();
  }

  // For the previous step.
  __device__ void start_sums() {
    constexpr int kPanel = Memory::kKeyPanelBytes;
    constexpr int kTiles = std::min(Rows::kChannels, 128) / 8;  // Of one instruction.
    const SharedTiles values(Memory::tile(Operand::kValues, previous_) +
                             rows_.first_channel() / kPanelChannels * kPanel);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Memory::kKeys / 16; ++step) {
#pragma unroll
      for (int part = 0; part < Rows::kChannels / 8 / kTiles; ++part)
        wgmma<Element>(std::span<FragmentC, kTiles>(&sums_[part * kTiles], kTiles), weights_[step],
                       values.at<SumOver::kRows>(2 * part * kPanel, kPanel), step);
    }
    wgmma_commit();
  }

  const Rows& rows_;
  WarpgroupTurns turns_;
  PipelineState& stage_;
  PipelineState previous_;
  bool holds_values_ = false;  // Of the previous stage.
  int step_ = 0;               // Counts down.
  std::array<FragmentA, kRegisterSteps> queries_;
  Rules::Scores scores_;
  std::array<FragmentA, Memory::kKeys / 16> weights_;
  Rows::Sums& sums_;
  PrefillSoftmax& softmax_;
};

}  // namespace onepass
