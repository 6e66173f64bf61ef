// The main loop of the mixer's state warps, over a cluster's sequences and their checkpoints.
#pragma once

#include <cstdint>
#include <span>

#include "ops/delta/mixer/recurrence_sm90a.cuh"
#include "ops/delta/mixer/state_pool_sm90a.cuh"

namespace onepass {

// The next count of tokens after which the state has to be stored.
__device__ inline int next_stop(const DeltaMixerParams& params, int index, int length, int tokens) {
  int stop = length;
#pragma unroll 1
  for (int first = 0; first < params.checkpoints; first += kWarpSize) {
    const int entry = min(first + lane_index(), params.checkpoints - 1);
    const int due = params.checkpoint(index, length, entry).tokens;
    if (due > tokens) stop = min(stop, due);
  }
  return min_warp(stop);
}

// One state warp. `kIsLone` says that its warpgroup is the only one in the block, and
// `kIsStaged` that its sequences' states move by TMA.
template <typename T, MixerRange kRange, bool kIsLone, bool kIsStaged>
class StateWarp {
 public:
  __device__ StateWarp(const DeltaMixerParams& params, const StagedPool& pool, const WorkTile& work,
                       int first_value)
      : params_(params),
        work_(work),
        first_value_(first_value),
        direct_(params.layer.states, work.head, first_value),
        staged_(pool, work.head, first_value),
        pipeline_(work) {}

  __device__ __forceinline__ void run() {
    int index = look_ahead(work_.first_sequence);
    for (int finished_slot = -1;;) {
      if constexpr (kIsStaged) staged_.exchange(state_, finished_slot);
      if (index == work_.end_sequence) break;
      const TakenSequence sequence = SequenceWindow::at(work_, index);
      if constexpr (!kIsStaged) {
        state_ = {};
        if (sequence.has_history()) direct_.load(state_, sequence.slot);
      }
      pin(std::span(state_.tiles));
      finished_slot = sequence.slot;
      index = advance_by_sequence(index, sequence.length);
    }
    if constexpr (kIsStaged) StagedStrip::wait_until_sent();
  }

 private:
  // Returns the cluster's first sequence from `index` on, and sends for its state.
  __device__ __forceinline__ int look_ahead(int index) {
    int slot = -1;
    for (; index < work_.end_sequence; ++index) {
      const TakenSequence sequence = SequenceWindow::advance_to(params_, work_, index);
      if (sequence.length == 0) continue;
      if (sequence.has_history()) slot = sequence.slot;
      break;
    }
    if constexpr (kIsStaged) {
      staged_.request(slot);
    } else if (slot >= 0) {
      direct_.prefetch(slot);
    }
    return index;
  }

  // Returns the next sequence. The warp stops after the first chunk too: by then the previous strip
  // has left the buffer, so the next can be sent for without waiting.
  __device__ __forceinline__ int advance_by_sequence(int index, int length) {
    int next = 0;
    int tokens = 0;
    int stop = 1;
    do {
      tokens = advance_towards(stop, tokens);
      if (kRange == MixerRange::kAny && tokens < stop) continue;
      if (tokens == kChunkTokens) next = look_ahead(index + 1);
      stop = length;
      if (kIsStaged && params_.checkpoints == 0) continue;
      if (tokens > kChunkTokens || tokens >= length) store_state(index, tokens);
      stop = next_stop(params_, index, length, tokens);
    } while (tokens < length);
    return next;
  }

  // Takes chunks up to `stop`, or through the first sequential one, and returns the new count of
  // tokens. It leaves the state at its true size.
  __device__ __forceinline__ int advance_towards(int stop, int tokens) {
    RowScales<T> rows;
    if (kIsLone) pipeline_.wait_for_chunk();
    // Whatever else changes the state stays out of this loop, or the compiler would serialise its
    // products.
    do {
      if (!kIsLone) pipeline_.wait_for_chunk();
      RecurrenceMemory::Slot& slot = pipeline_.slot();
      if (kRange == MixerRange::kAny && any_lane(slot.factors.is_sequential)) break;
      wgmma_wait<0>(std::span(state_.tiles));
      rows.template fit<Recurrence::kChunked>(state_, slot, first_value_);
      advance_by_chunk<T, kIsLone>(state_, rows, slot, first_value_, pipeline_,
                                   tokens + kChunkTokens < stop);
      pipeline_.advance();
      if (!kIsLone) pipeline_.output.publish();
      tokens += kChunkTokens;
    } while (tokens < stop);
    if (kIsLone) pipeline_.output.publish();
    wgmma_wait<0>(std::span(state_.tiles));
    if (kRange == MixerRange::kAny && tokens < stop) {
      RecurrenceMemory::Slot& slot = pipeline_.slot();
      pipeline_.release.arrive_for_next();
      rows.template fit<Recurrence::kSequential>(state_, slot, first_value_);
      advance_by_tokens<T>(state_, rows, slot, first_value_);
      pipeline_.advance();
      pipeline_.output.publish();
      tokens += kChunkTokens;
    }
    rows.remove(state_);
    pin(std::span(state_.tiles));
    return tokens;
  }

  // Stores the state in the slots that want it after `tokens` tokens: any checkpoints', of which
  // the lanes look at 32 at a time, and last the sequence's own, unless that is staged.
  __device__ __forceinline__ void store_state(int index, int tokens) {
    const MixerSequence sequence = params_.sequence(index);
    const auto* query = params_.layer.inputs[kQuery].template at<const uint16_t>(
        sequence.start + min(tokens, sequence.length) - 1,
        params_.layer.head_of(kQuery, work_.head));
    const bool stores_own = !kIsStaged && tokens >= sequence.length;
#pragma unroll 1
    for (int first = 0; first <= params_.checkpoints; first += kWarpSize) {
      const int entry = first + lane_index();
      int slot = entry == params_.checkpoints && stores_own ? sequence.slot : -1;
      if (entry < params_.checkpoints) {
        const Checkpoint checkpoint = params_.checkpoint(index, sequence.length, entry);
        if (checkpoint.tokens == tokens) slot = checkpoint.slot;
      }
      for (uint32_t due = ballot(slot >= 0); due != 0;)
        direct_.store(state_, from_lane(slot, pop_lowest_bit(due)), query);
    }
  }

  const DeltaMixerParams& params_;
  const WorkTile& work_;
  int first_value_;
  DirectStrip direct_;
  StagedStrip staged_;
  StatePipeline pipeline_;
  StateRegisters state_;
};

// Only a single recurrence block has the room to stage states.
template <typename T, MixerRange kRange, bool kIsLone>
__device__ __forceinline__ void run_state_warp(const DeltaMixerParams& params,
                                               const StagedPool& pool, const WorkTile& work,
                                               int first_value) {
  if (!kIsLone && pool.layout != StagedLayout::kNone) {
    StateWarp<T, kRange, kIsLone, !kIsLone>(params, pool, work, first_value).run();
  } else {
    StateWarp<T, kRange, kIsLone, false>(params, pool, work, first_value).run();
  }
}

}  // namespace onepass
