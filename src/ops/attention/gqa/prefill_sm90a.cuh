// gqa's prefill kernel for Hopper: flash attention for many new tokens, on wgmma.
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
// The sections are: main loop, merge, consumer, kernel.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "device/launch.cuh"
#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/prefill_append_sm90a.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"
#include "ops/attention/gqa/prefill_epilogue.cuh"
#include "ops/attention/gqa/prefill_producer_sm90a.cuh"
#include "ops/attention/gqa/prefill_rows.cuh"

namespace onepass {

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
    const int above = rows.slab % kWarpgroupWarps * 16;  // The warpgroup's rows before the warp's.
    const Modifiers modifiers(rows, score_factors,
                              rows.keys_between(PrefillShape::kWarpgroupRows - 1 - above, -above));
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

// Each warpgroup is a quad, and counts itself in on its own.
template <int kChannels>
class PrefillSplitMerge {
  static constexpr int kQuads = PrefillShape::kConsumerWarpgroups;

 public:
  __device__ PrefillSplitMerge(MergeScratch scratch, const PrefillWorkTile& work, int warpgroup)
      : work_(work),
        warpgroup_(warpgroup),
        partials_(scratch, work, warpgroup),
        counter_(merge_counter(scratch, work.first_partial * kQuads + warpgroup)) {}

  // Returns whether the warp now holds its rows' result over all splits.
  __device__ bool run(Accumulator<kChannels>& output, PrefillSoftmax& softmax,
                      bool has_rows) const {
    if (has_rows) partials_.store(output, softmax);
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    const bool is_last =
        named_barrier_any<kWarpgroupWarps>(warpgroup_, thread_index() % kWarpgroupSize == 0 &&
                                                           arrives_last(counter_, work_.kv_splits));
    if (!any_lane(is_last) || !has_rows) return false;
    partials_.merge(output, softmax);
    return true;
  }

 private:
  const PrefillWorkTile& work_;
  int warpgroup_;
  PartialResults<kChannels, kQuads> partials_;
  uint32_t* counter_;
};

// ---- Consumer -----------------------------------------------------------------------------------

// A consumer warp, from its first work tile to its last.
template <typename Variant>
class PrefillConsumer {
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
      if (follows_open) epilogue.stage(output, softmax, block_storer(open_rows));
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

  __device__ static auto block_storer(const Rows& rows) {
    return [&rows](int block, const FragmentA& fragment) {
      store_fragment_a(rows.staged_block(block), fragment);
    };
  }

  __device__ __forceinline__ void merge_and_store(const Rows& rows, Rows::Output& output,
                                                  PrefillSoftmax& softmax) const {
    if (uniform(rows.work.kv_splits) > 1) [[unlikely]] {
      const PrefillSplitMerge<Rows::kChannels> merge(scratch_, rows.work, warpgroup());
      if (!merge.run(output, softmax, rows.first() < uniform(rows.work.rows))) return;
    }
    const Epilogue<Variant> epilogue(rows);
    epilogue.stage(output, softmax, block_storer(rows));
    epilogue.store();
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  MergeScratch scratch_;
  int warp_;
};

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
    poison_bad_requests<typename Variant::T, kConsumerWarps>(params, plan, warp);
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
