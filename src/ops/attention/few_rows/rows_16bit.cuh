// The few-rows core's row format for 16-bit keys and values: a tile's layout in shared memory, and
// a warp's products with it.
#pragma once

#include <array>
#include <cmath>

#include "device/async_copy.cuh"
#include "device/mma.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/few_rows/few_rows_plan.h"

namespace onepass {

// ---- The tile in shared memory ------------------------------------------------------------------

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

// 16 keys and their values, each a swizzled matrix, and the calling warp's slice of them.
template <int kKeySize, int kValueSize>
struct KeyTile {
  static constexpr int kTeamWarps = ceil_div(kValueSize, kMaxSlice);

  // A warp's slice of a key has the channels of its slice of the value, and an equal part of any
  // channels that the key has beyond the value's.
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
      const uint32_t offset = slice_offset() + swizzled(key, channel);
#pragma unroll
      for (int panel = 0; panel < kSlicePanels; ++panel) {
        const int start = panel * kPanelChannels;
        if (start + kPanelChannels > kSlice && start + channel >= kSlice) continue;
        const int source = key_channel(0) + start + channel;
        copy_async(keys + offset + panel * kPanelBytes, row.key + source, row.exists);
        if (values != keys) {
          copy_async(values + offset + panel * kPanelBytes, row.value + source, row.exists);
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

// ---- The products -------------------------------------------------------------------------------

template <typename T, int kKeySize, int kValueSize, int kFragments>
class PlainRows {
 public:
  static constexpr onepass_row_format kFormat = ONEPASS_ROWS_PLAIN;
  static constexpr bool kQuantized = false;

  using Tile = KeyTile<kKeySize, kValueSize>;
  using Scores = std::array<FragmentC, kFragments>;
  using Values = std::array<FragmentA, Tile::kValueSteps>;

  // staged(row, channel) is the address of a query's channel.
  template <typename Staged>
  __device__ void load_query_fragments(Staged staged) {
    const int row = lane_index() % 8;
    const int half = lane_index() / 8 % 2 * kVectorSize;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int step = 0; step < Tile::kKeySteps; ++step)
        queries_[i][step] =
            load_fragment_b(staged(i * kRowsPerFragment + row, Tile::key_channel(step) + half));
    }
  }

  // The scores, summed over the warp's slice only.
  [[nodiscard]] __device__ Scores multiply_keys(const Tile& tile) const {
    return multiply([&](int step) { return tile.key_fragment(step); });
  }

  [[nodiscard]] __device__ static Values load_values(const Tile& tile) {
    Values values;
#pragma unroll
    for (int step = 0; step < Tile::kValueSteps; ++step) values[step] = tile.value_fragment(step);
    return values;
  }

  // The softmax update, and O += P V.
  __device__ void accumulate(const Scores& scores, const Values& values) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) softmax_[i].template update<T>(scores[i], values);
  }

  // Makes the result of every query NaN.
  __device__ void poison() {
#pragma unroll
    for (auto& softmax : softmax_) softmax.sum = {NAN, NAN};
  }

  __device__ void finish() {
#pragma unroll
    for (auto& softmax : softmax_) softmax.finish();
  }

  // Holds the maximum and the sum of a fragment's queries.
  [[nodiscard]] __device__ const auto& totals(int fragment) const { return softmax_[fragment]; }

  // Stores the lane's part of the unnormalised output of its `query` in that query's row.
  __device__ void store_values(int query, float* row) const {
    float* channels = row + Tile::key_channel(0) + lane_index() / 4;
#pragma unroll
    for (int step = 0; step < Tile::kValueSteps; ++step) {
      const FragmentC& output = softmax_[query / 2].output[step];
      channels[step * 16] = output[query % 2];
      channels[step * 16 + 8] = output[query % 2 + 2];
    }
  }

 protected:
  // Even and odd steps have their own sums, which halves the chain of dependent instructions.
  template <typename KeysOf>
  [[nodiscard]] __device__ Scores multiply(KeysOf keys_of) const {
    std::array<Scores, 2> sums{};
#pragma unroll
    for (int step = 0; step < Tile::kKeySteps; ++step) {
      const FragmentA keys = keys_of(step);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma<T>(sums[step % 2][i], keys, queries_[i][step]);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) add_to(sums[0][i], sums[1][i]);
    return sums[0];
  }

  std::array<std::array<FragmentB, Tile::kKeySteps>, kFragments> queries_;
  std::array<OnlineSoftmax<Tile::kValueSteps>, kFragments> softmax_;
};

}  // namespace onepass
