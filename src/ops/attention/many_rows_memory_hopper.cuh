// The shared memory of the many-rows core; see many_rows_hopper.cuh.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/ring_hopper.cuh"
#include "device/wgmma_hopper.cuh"
#include "ops/attention/many_rows_plan.h"

namespace onepass {

inline constexpr int kRowGroups = kManyRows / kRowsPerFragment;

struct SourceScratch {
  std::array<int, kWarpgroupSize> values;
  std::array<int, kManyRowsWarps> by_warp;
};

struct alignas(16) RowTotals {
  float max;
  float sum;
  float factor;  // Makes the output relative to `max`, as the sum is.
};

// Every matrix is made of swizzled panels.
template <int kKeySize>
struct ManyRowsMemory {
  static constexpr int kKeys = many_rows_tile_keys(kKeySize);
  static constexpr int kStages = kKeySize > kMaxValueSize ? 4 : 3;  // As many as fit.
  static constexpr int kPanels = kKeySize / kPanelChannels;
  static constexpr int kKeySteps = kKeys / 16;

  // The weights of two tiles share a panel if they fit.
  static constexpr int kWeightsApart = 2 * kKeys > kPanelChannels ? kManyRows * 128 : 2 * kKeys;

  using RowPanel = std::array<std::byte, size_t{kManyRows} * 128>;
  using KeyPanel = std::array<std::byte, size_t{kKeys} * 128>;
  using RowFloats = std::array<float, kManyRows>;

  // Gather warp w takes the keys 8 i + 2 w + e, which are those that the lanes l % 4 = w hold of a
  // row of scores. It calls such a key its number 2 i + e.
  struct alignas(16) TileMask {
    std::array<std::array<uint16_t, kWarpgroupWarps>, kRowGroups>
        visible;  // A bit for each number.
    std::array<std::array<float, kKeys / kWarpgroupWarps>, kWarpgroupWarps> bias;
  };

  std::array<RowPanel, kPanels> queries;  // The output replaces them.
  std::array<std::array<KeyPanel, kPanels>, kStages> tiles;
  std::array<RowPanel, ceil_div(2 * kKeys, kPanelChannels)> weights;
  std::array<TileMask, kStages> masks;
  std::array<RowFloats, 2> shrinks;  // What the output is multiplied by before those weights.
  std::array<RowTotals, kManyRows> totals;
  SourceScratch scratch;

  std::array<uint64_t, kStages> gathered;
  std::array<uint64_t, kStages> consumed;
  std::array<uint64_t, 2> weighed;  // The weights are in, and after the last tile the totals.

  __device__ static ManyRowsMemory& get() { return *dynamic_shared<ManyRowsMemory>(); }
};

}  // namespace onepass
