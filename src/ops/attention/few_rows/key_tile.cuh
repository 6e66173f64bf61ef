// A tile of 16 keys and their values in shared memory, and one warp's slice of it.
// Keys and values are each a swizzled matrix.
#pragma once

#include <array>

#include "device/async_copy.cuh"
#include "device/mma.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/few_rows/few_rows_plan.h"

namespace onepass {

// A key that does not exist is not read, and counts as zeros.
template <typename T>
struct KeyRow {
  const T* key;
  const T* value;
  bool exists;
};

// The offset of a vector from the first panel.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t channel) {
  return swizzled_offset<kTileKeys>(row, channel);
}

template <int kKeySize, int kValueSize>
struct KeyTile {
  static constexpr int kTeamWarps = ceil_div(kValueSize, kMaxSlice);

  // A warp's slice of a key is the channels of its slice of the value, and a share of any beyond.
  static constexpr int kSlice = kValueSize / kTeamWarps;
  static constexpr int kExtraSlice = (kKeySize - kValueSize) / kTeamWarps;
  static constexpr int kSlicePanels = ceil_div(kSlice, kPanelChannels);
  static constexpr int kValueSteps = kSlice / 16;
  static constexpr int kKeySteps = (kSlice + kExtraSlice) / 16;
  static_assert(kExtraSlice % 16 == 0 && kExtraSlice <= 32);

  SharedAddress keys;
  SharedAddress values;  // Equal to `keys` if the values are the start of each key.

  __device__ static int slice() { return warp_index() % kTeamWarps; }
  __device__ static int slice_offset() { return slice() * kSlicePanels * kPanelBytes; }

  // The first of the 16 channels of a matrix step.
  __device__ static int key_channel(int step) {
    if (step < kValueSteps) return slice() * kSlice + step * 16;
    return kValueSize + slice() * kExtraSlice + (step - kValueSteps) * 16;
  }

  // Keys on the rows.
  [[nodiscard]] __device__ FragmentA key_fragment(int step) const {
    if (step >= kValueSteps)
      return load_fragment_a(keys + blocks_down<kTileKeys>(0, key_channel(step)));
    return load_fragment_a(at_step(keys + slice_offset() + blocks_down<kTileKeys>(0, 0), step));
  }

  // Channels on the rows.
  [[nodiscard]] __device__ FragmentA value_fragment(int step) const {
    return load_fragment_a_transposed(
        at_step(values + slice_offset() + blocks_across<kTileKeys>(0, 0), step));
  }

  // Starts copying the warp's slice from row_of(0) to row_of(15). Eight lanes take a row, so that
  // each request is a whole cache line.
  template <typename RowOf>
  __device__ void gather(RowOf row_of) const {
    const int channel = lane_index() % 8 * kVectorSize;
#pragma unroll
    for (int first = 0; first < kTileKeys; first += kWarpSize / 8) {
      const int key = first + lane_index() / 8;
      const auto row = row_of(key);
      const uint32_t place = slice_offset() + swizzled(key, channel);
#pragma unroll
      for (int panel = 0; panel < kSlicePanels; ++panel) {
        const int start = panel * kPanelChannels;
        if (start + kPanelChannels > kSlice && start + channel >= kSlice) continue;
        const int source = key_channel(0) + start + channel;
        copy_async(keys + place + panel * kPanelBytes, row.key + source, row.exists);
        if (values != keys) {
          copy_async(values + place + panel * kPanelBytes, row.value + source, row.exists);
        }
      }
      if (channel < kExtraSlice) {
        const int extra = key_channel(kValueSteps) + channel;
        copy_async(keys + swizzled(key, extra), row.key + extra, row.exists);
      }
    }
  }

 private:
  // Moves a swizzled address on by `step` times 16 channels.
  __device__ static SharedAddress at_step(SharedAddress first, int step) {
    constexpr int kStepsPerPanel = kPanelChannels / 16;
    return (first ^ step % kStepsPerPanel * 32) + step / kStepsPerPanel * kPanelBytes;
  }
};

}  // namespace onepass
