// How a state warp's strip of the state moves between its registers and the pool. A strip is all
// keys of the warp's 16 values.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "ops/delta/mixer/state_sm90a.cuh"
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

// Moves float32 strips by TMA, through a buffer that the warp has to itself. The next sequence's
// strip arrives there while the warp works. Between two sequences the warp swaps its registers with
// the buffer, and goes on while the finished strip leaves.
//
// With the values last, the buffer is one box, of 128 swizzled rows of 64 bytes. With the keys
// last, it is four boxes, each of 16 swizzled rows of 128 bytes.
class StagedStrip {
 public:
  __device__ StagedStrip(const StagedPool& pool, int head, int first_value)
      : pool_(pool), head_(head), first_value_(first_value) {}

  // Starts to load the strip that the next exchange is to bring. For a negative slot it is zeros.
  __device__ void request(int slot) {
    wait_until_sent();
    if (slot < 0) {
#pragma unroll 1
      for (int offset = lane_index() * 16; offset < kStripBytes; offset += kWarpSize * 16)
        *dynamic_shared<uint4>(buffer_offset() + offset) = {};
      __syncwarp();
      barrier().arrive_if(lane_index() == 0);
    } else if (elect_one()) {
      barrier().arrive_expecting(kStripBytes);
      for_each_box(slot, [&](SharedAddress box, const TmaCoordinates& corner) {
        tma_load(box, pool_.map, corner, barrier());
      });
    }
  }

  // The block must not exit before this.
  __device__ static void wait_until_sent() {
    if (elect_one()) wait_for_tma_stores();
    __syncwarp();
  }

  // Sends `state` to `slot`, if that is not negative, and replaces it by the requested strip.
  __device__ void exchange(StateRegisters& state, int slot) {
    barrier().wait(phase_);
    phase_ ^= 1;
    if (pool_.layout == StagedLayout::kValuesLast) {
      swap<StagedLayout::kValuesLast>(state);
    } else {
      swap<StagedLayout::kKeysLast>(state);
    }
    fence_async_proxy();
    __syncwarp();
    if (slot >= 0 && elect_one()) {
      for_each_box(slot, [&](SharedAddress box, const TmaCoordinates& corner) {
        tma_store(pool_.map, corner, box);
      });
    }
  }

 private:
  static constexpr int kBoxBytes = kStripValues * 128;  // With the keys last.

  [[nodiscard]] __device__ int strip() const { return first_value_ / kStripValues; }
  [[nodiscard]] __device__ int buffer_offset() const {
    return RecurrenceMemory::kStagingOffset + strip() * kStripBytes;
  }
  [[nodiscard]] __device__ Mbarrier barrier() const {
    return PipelineBarriers(recurrence_memory().strip_full)[strip()];
  }

  // The map counts a float as two elements.
  template <typename Body>
  __device__ void for_each_box(int slot, Body body) const {
    const SharedAddress buffer = shared_address(dynamic_shared<char>(buffer_offset()));
    if (pool_.layout == StagedLayout::kValuesLast) {
      body(buffer, {slot, head_, 0, 2 * first_value_});
      return;
    }
#pragma unroll
    for (int box = 0; box < kStripBytes / kBoxBytes; ++box)
      body(buffer + box * kBoxBytes, {slot, head_, first_value_, box * kPanelChannels});
  }

  // No other thread has these addresses. An atomic exchange is just the shortest code for a swap.
  template <StagedLayout kLayout>
  __device__ void swap(StateRegisters& state) const {
    constexpr bool kValuesLast = kLayout == StagedLayout::kValuesLast;
    const int value = late_lane_index() / 4;
    const int pair = late_lane_index() % 4;
    const int first =
        buffer_offset() + (kValuesLast ? pair * 128 + (value / 4 ^ pair) * 16 + value % 4 * 4
                                       : value * 128 + (pair / 2 ^ value) * 16 + pair % 2 * 8);
#pragma unroll
    for (int tile = 0; tile < kDeltaHeadSize / 8; ++tile) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int offset =
            kValuesLast ? (first ^ e / 2 * 32) + tile * 512 + e % 2 * 64
                        : (first ^ tile % 4 * 32) + tile / 4 * kBoxBytes + e / 2 * 1024 + e % 2 * 4;
        state.tiles[tile][e] = atomicExch(dynamic_shared<float>(offset), state.tiles[tile][e]);
      }
    }
  }

  const StagedPool& pool_;
  int head_;
  int first_value_;
  int phase_ = 0;
};

}  // namespace onepass
