// How and when a state warp's strip of the state moves between its registers and the pool.
#pragma once

#include <array>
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
    pool_.with_type([&]<typename State>() {
      for_each_element<State>(
          slot, [&](State stored, int tile, int e) { state.tiles[tile][e] = to_float(stored); });
    });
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
        prefetch_to_l2(pool_.at<uint16_t>(slot, head_, key, value));
      }
    }
  }

  // `query` is the last token's, as it is stored.
  __device__ void store(const StateRegisters& state, int slot, const uint16_t* query) const {
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(
          slot, [&](float& stored, int tile, int e) { stored = state.tiles[tile][e]; });
      return;
    }
    uint32_t checksum = query[lane_index()];
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) checksum += bits_of(state.tiles[e / 4][e % 4]);
    const StateRounding rounding(sum_warp(static_cast<int>(checksum)));

    // Both types share their stores. A copy for each makes float16's loop over chunks spill.
    Pairs pairs;
    pool_.with_16_bit_type([&]<typename State>() { pairs = round_pairs<State>(state, rounding); });
    for_each_element<uint16_t>(slot, [&](uint16_t& stored, int tile, int e) {
      stored = static_cast<uint16_t>(pairs[tile][e / 2] >> e % 2 * 16);
    });
  }

 private:
  static constexpr int kTiles = kDeltaHeadSize / 8;

  using Pairs = std::array<std::array<uint32_t, 2>, kTiles>;  // Of keys, by tile and row.

  // The key and the value of the thread's first element.
  [[nodiscard]] __device__ std::pair<int, int> first_element() const {
    const int lane = late_lane_index();
    return {lane % 4 * 2, first_value_ + lane / 4};
  }

  template <typename State>
  [[nodiscard]] __device__ Pairs round_pairs(const StateRegisters& state,
                                             StateRounding rounding) const {
    const auto [key, value] = first_element();
    Pairs pairs{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const auto rounded =
            rounding.to<State>(state.tiles[tile][e], key + tile * 8 + e % 2, value + e / 2 * 8);
        pairs[tile][e / 2] |= uint32_t{rounded.bits} << e % 2 * 16;
      }
    }
    return pairs;
  }

  // Calls body(the pool's element, tile, element of that tile) for each that the thread holds.
  template <typename State, typename Body>
  __device__ void for_each_element(int slot, Body body) const {
    const auto [key, value] = first_element();
    // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
    auto* corner = pool_.at<State>(slot, head_, key, value);
    const int64_t key_stride = pool_.keys.strides[2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile, corner += 8 * key_stride) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        body(corner[e % 2 * key_stride + e / 2 * (8 * pool_.value_stride)], tile, e);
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
