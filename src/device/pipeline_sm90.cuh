// Producer-consumer pipelines: a ring of buffers in shared memory, with a full and an empty
// mbarrier for each slot.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/tma_sm90.cuh"
#include "device/warp.cuh"

namespace onepass {

// A warp's slot in the ring and the phase of that slot's barriers. It advances `stride` slots at a
// time.
class PipelineState {
 public:
  // `first` and `stride` are below `slots`.
  __device__ PipelineState(int slots, int first, int stride)
      : slots_(slots), stride_(stride), slot_(first) {}

  __device__ void advance() {
    slot_ += stride_;
    if (slot_ >= slots_) slot_ -= slots_, phase_ ^= 1;
  }

  // Going back before the first lap gives a phase for which a new barrier does not wait.
  [[nodiscard]] __device__ PipelineState behind(int slots) const {
    PipelineState earlier = *this;
    earlier.slot_ -= slots;
    if (earlier.slot_ < 0) earlier.slot_ += slots_, earlier.phase_ ^= 1;
    return earlier;
  }

  [[nodiscard]] __device__ int slot() const { return slot_; }
  [[nodiscard]] __device__ int phase() const { return phase_; }

 private:
  int slots_;
  int stride_;
  int slot_;
  int phase_ = 0;
};

template <size_t kSlots>
__device__ void initialize_pipeline(const std::array<uint64_t, kSlots>& words, int arrivals) {
#pragma unroll
  for (const uint64_t& word : words) Mbarrier{shared_address(&word)}.initialize(arrivals);
}

// A pipeline's full barriers, or its empty ones.
class PipelineBarriers {
 public:
  template <size_t kSlots>
  __device__ explicit PipelineBarriers(const std::array<uint64_t, kSlots>& words)
      : first_(shared_address(&words)) {}

  __device__ Mbarrier operator[](int slot) const {
    return {first_ + slot * static_cast<uint32_t>(sizeof(uint64_t))};
  }

  __device__ void wait(const PipelineState& state) const {
    (*this)[state.slot()].wait(state.phase());
  }

  // Waits for the slot's previous use, if it had one.
  __device__ void wait_for_previous(const PipelineState& state) const {
    (*this)[state.slot()].wait(state.phase() ^ 1);
  }

  // The whole warp calls this once its stores are done.
  __device__ void arrive_as_warp(const PipelineState& state) const {
    __syncwarp();
    (*this)[state.slot()].arrive_if(lane_index() == 0);
  }

 private:
  SharedAddress first_;
};

}  // namespace onepass
