// How the mixer's Hopper kernel moves states without waiting for them.
#pragma once

#include <cstdint>

#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/state.cuh"

namespace onepass {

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
