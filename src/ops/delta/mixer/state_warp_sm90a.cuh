// The loop of the state warps in the mixer's Hopper kernel, over a cluster's sequences and their
// checkpoints.
#pragma once

#include <cstdint>
#include <span>

#include "ops/delta/mixer/recurrence_sm90a.cuh"
#include "ops/delta/mixer/state_pool.cuh"
#include "ops/delta/mixer/state_pool_sm90a.cuh"

namespace onepass {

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
      RecurrenceSlot& slot = pipeline_.slot();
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
      RecurrenceSlot& slot = pipeline_.slot();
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

  // A staged state reaches its own slot in the next exchange.
  __device__ __forceinline__ void store_state(int index, int tokens) {
    const MixerSequence sequence = params_.sequence(index);
    const uint16_t* query = last_query(params_.layer, sequence, work_.head, tokens);
    for_each_due_slot<!kIsStaged>(params_, index, sequence, tokens,
                                  [&](int slot) { direct_.store(state_, slot, query); });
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
