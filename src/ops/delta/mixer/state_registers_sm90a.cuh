// The mixer's state, transposed, in the accumulators of a warpgroup that has one panel of the
// values.
#pragma once

#include <array>
#include <span>

#include "ops/delta/mixer/pipeline_sm90a.cuh"
#include "ops/delta/state_rounding.h"

namespace onepass {

// A thread's part of the state: values on the rows, and keys on the columns.
class StateRegisters {
 public:
  using Decays = std::array<Quad, kPanelSteps>;  // Of the lane's keys in a panel.

  Accumulator<kDeltaHeadSize> tiles{};

  // The warp has 16 values, from `first_value` on.
  __device__ StateRegisters(const StatePool& pool, int head, int first_value)
      : pool_(pool), head_(head), first_value_(first_value) {}

  __device__ void load(int slot) {
    const auto widen = [](float& own, const auto& stored, int, int) { own = to_float(stored); };
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(slot, widen);
    } else {
      for_each_element<BFloat16>(slot, widen);
    }
  }

  // `query` is the last token's, as it is stored.
  __device__ void store(int slot, const uint16_t* query) {
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(slot, [](float own, float& stored, int, int) { stored = own; });
      return;
    }
    uint32_t checksum = query[lane_index()];
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) checksum += bits_of(tiles[e / 4][e % 4]);
    const StateRounding round(sum_warp(static_cast<int>(checksum)));
    for_each_element<BFloat16>(slot, [&](float own, BFloat16& stored, int key, int value) {
      stored = round(own, key, value);
    });
  }

  // Of the thread's part of its two rows.
  [[nodiscard]] __device__ std::array<float, 2> largest_by_row() const {
    FragmentC largest{};
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e)
      largest[e % 4] = fmaxf(largest[e % 4], fabsf(tiles[e / 4][e % 4]));
    return {fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])};
  }

  __device__ void scale_rows(const std::array<float, 2>& factors) {
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) tiles[e / 4][e % 4] *= factors[e % 4 / 2];
  }

  // The keys of one panel.
  __device__ std::span<FragmentC, 2 * kPanelSteps> panel(int index) {
    return std::span<FragmentC, 2 * kPanelSteps>(&tiles[2 * kPanelSteps * index], 2 * kPanelSteps);
  }

  __device__ static Decays load_decays(const ChannelFloats& factors, int panel) {
    Decays decays;
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      decays[step] = load_quad(&factors[panel * kPanelChannels + step * 16 + lane_index() % 4 * 4]);
    return decays;
  }

  __device__ void decay(int index, const Decays& decays) {
#pragma unroll
    for (int e = 0; e < 8 * kPanelSteps; ++e)
      panel(index)[e / 4][e % 4] *= decays[e / 8][e % 8 / 4 * 2 + e % 2];
  }

 private:
  // Calls body(the thread's element, the pool's, key, value).
  template <typename State, typename Body>
  __device__ void for_each_element(int slot, Body body) {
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
        body(tiles[tile][e], corner[e % 2 * key_stride + e / 2 * (8 * pool_.value_stride)],
             key + tile * 8 + e % 2, value + e / 2 * 8);
      }
    }
  }

  const StatePool& pool_;
  int head_;
  int first_value_;
};

}  // namespace onepass
