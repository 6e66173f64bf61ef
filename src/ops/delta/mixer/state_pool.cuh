// How and when a state warp's strip of the state moves between its registers and the pool.
#pragma once

#include <cstdint>
#include <utility>

#include "ops/delta/mixer/state.cuh"
#include "ops/delta/state_rounding.h"

namespace onepass {

// Moves a strip an element at a time, which serves every type and layout.
class DirectStrip {
 public:
  __device__ DirectStrip(const StatePool& pool, int head, int first_value)
      : pool_(pool), head_(head), first_value_(first_value) {}

  __device__ void load(StateRegisters& state, int slot) const {
    const auto load_element = [](float& own, const auto& stored, int, int) {
      own = to_float(stored);
    };
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(state, slot, load_element);
    } else {
      for_each_element<BFloat16>(state, slot, load_element);
    }
  }

  // The cluster's state warps share the cache lines among them.
  __device__ void prefetch(int slot) const {
    const int thread = first_value_ / 16 * kWarpSize + late_lane_index();
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const int along = thread % 2 * kPanelChannels + line * 32;
      const auto [key, value] =
          pool_.value_stride == 1 ? std::pair{thread / 2, along} : std::pair{along, thread / 2};
      if (pool_.dtype == ONEPASS_FLOAT32) {
        prefetch_to_l2(pool_.at<float>(slot, head_, key, value));
      } else {
        prefetch_to_l2(pool_.at<BFloat16>(slot, head_, key, value));
      }
    }
  }

  // `query` is the last token's, as it is stored.
  __device__ void store(StateRegisters& state, int slot, const uint16_t* query) const {
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(state, slot,
                              [](float own, float& stored, int, int) { stored = own; });
      return;
    }
    uint32_t checksum = query[lane_index()];
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) checksum += bits_of(state.tiles[e / 4][e % 4]);
    const StateRounding round(sum_warp(static_cast<int>(checksum)));
    for_each_element<BFloat16>(state, slot, [&](float own, BFloat16& stored, int key, int value) {
      stored = round(own, key, value);
    });
  }

 private:
  // Calls body(the thread's element, the pool's, key, value).
  template <typename State, typename Body>
  __device__ void for_each_element(StateRegisters& state, int slot, Body body) const {
    const int lane = late_lane_index();
    const int key = lane % 4 * 2;
    const int value = first_value_ + lane / 4;
    // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
    auto* corner = pool_.at<State>(slot, head_, key, value);
    const int64_t key_stride = pool_.keys.strides[2];
#pragma unroll
    for (int tile = 0; tile < kDeltaHeadSize / 8; ++tile, corner += 8 * key_stride) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        body(state.tiles[tile][e], corner[e % 2 * key_stride + e / 2 * (8 * pool_.value_stride)],
             key + tile * 8 + e % 2, value + e / 2 * 8);
      }
    }
  }

  const StatePool& pool_;
  int head_;
  int first_value_;
};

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

// The query that stirs the rounding of a state after `tokens` tokens.
__device__ inline const uint16_t* last_query(const DeltaParams& layer,
                                             const MixerSequence& sequence, int head, int tokens) {
  return layer.inputs[kQuery].at<const uint16_t>(sequence.start + min(tokens, sequence.length) - 1,
                                                 layer.head_of(kQuery, head));
}

// Calls store(slot) for those that want the state after `tokens` tokens of sequence `index`: any
// checkpoints', which the lanes search 32 at a time, and last, with kOwnToo, the sequence's own.
template <bool kOwnToo, typename Store>
__device__ __forceinline__ void for_each_due_slot(const DeltaMixerParams& params, int index,
                                                  const MixerSequence& sequence, int tokens,
                                                  Store store) {
  const bool stores_own = kOwnToo && tokens >= sequence.length;
#pragma unroll 1
  for (int first = 0; first <= params.checkpoints; first += kWarpSize) {
    const int entry = first + lane_index();
    int slot = entry == params.checkpoints && stores_own ? sequence.slot : -1;
    if (entry < params.checkpoints) {
      const Checkpoint checkpoint = params.checkpoint(index, sequence.length, entry);
      if (checkpoint.tokens == tokens) slot = checkpoint.slot;
    }
    for (uint32_t due = ballot(slot >= 0); due != 0;) store(from_lane(slot, pop_lowest_bit(due)));
  }
}

}  // namespace onepass
