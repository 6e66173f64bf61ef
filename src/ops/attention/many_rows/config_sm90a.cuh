// The many-rows core's warpgroups and shared memory. mainloop_sm90a.cuh has a table of the
// barriers.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/attention/many_rows/many_rows_plan.h"

namespace onepass {

// The value warpgroups are numbers 0 and 1. A warpgroup's number is also that of its named barrier.
inline constexpr int kValueWarpgroups = 2;
inline constexpr int kScoreWarpgroup = 2;
inline constexpr int kProducerWarpgroup = 3;

inline constexpr int kBothValueWarpgroups = 4;  // The number of one more named barrier.

// For a key source's own use while the producer is on one work tile.
struct alignas(16) SourceScratch {
  std::array<int, kWarpgroupSize> values;
  std::array<int, kWarpgroupWarps> by_warp;
};

// What the producer tells the consumers to do next; with no tiles, to exit. It must take one store,
// since the producer has no register for a second.
struct alignas(8) ScheduledWork {
  int block;        // The plan's block: a work tile and a KV split.
  int tiles : 31;   // Of keys.
  bool is_bad : 1;  // The source has met a bad value.
};

// Queries and keys are made of swizzled panels.
template <int kSize, onepass_row_format kFormat, ScoreBias kBiasKind>
struct ManyRowsMemory {
  static constexpr int kKeySize = kSize;
  static constexpr ScoreBias kBias = kBiasKind;
  static constexpr int kValueSize = std::min(kKeySize, kMaxValueSize);
  static constexpr bool kValuesApart = kKeySize < kMaxValueSize;
  static constexpr int kKeyPanels = kKeySize / kPanelChannels;
  static constexpr int kFirstValuePanel = kValuesApart ? kKeyPanels : 0;
  static constexpr int kPanels = kKeyPanels + kFirstValuePanel;

  static constexpr ManyRowsLayout kLayout{kKeySize, kFormat, kBias};
  static constexpr int kKeys = kLayout.tile_keys();
  static constexpr int kStages = kLayout.stages();
  static constexpr int kKeySteps = kKeys / 16;

  // The score consumer has those that the producer does not need for FP8 rows or a group's biases.
  static constexpr bool kHasSpareRegisters =
      kFormat == ONEPASS_ROWS_PLAIN && kBias != ScoreBias::kByQuery;

  using RowPanel = std::array<std::byte, size_t{kManyRows} * 128>;
  using KeyPanel = std::array<std::byte, size_t{kKeys} * 128>;

  // Producer warp w loads the keys 8 i + 2 w + e of a tile, whose scores are in the lanes l % 4 = w
  // of the score warps. Within the warp, such a key has the *number* 2 i + e.
  template <typename Entry>
  using ByWarp = std::array<Entry, kWarpgroupWarps>;
  using Biases = ByWarp<std::array<float, kKeys / kWarpgroupWarps>>;

  struct alignas(16) TileMask {
    std::array<ByWarp<uint16_t>, kRowGroups> visible;  // A bit for each number.
    std::array<Biases, kBias == ScoreBias::kByQuery ? kRowGroups : 1> bias;
  };

  struct Probabilities {
    std::array<UnswizzledOperand::Step, kKeySteps> steps;
    std::array<float, kManyRows> rescales;  // For the output so far, before P V is added.
    std::array<float, kManyRows> factors;   // For the finished output, after the last tile.
  };

  std::array<RowPanel, kKeyPanels> queries;
  std::array<std::array<KeyPanel, kPanels>, kStages> tiles;
  std::array<Probabilities, 2> probabilities;
  std::array<TileMask, kStages> masks;
  std::array<float2, kManyRows> totals;  // A split's maximum and sum.
  std::array<ScheduledWork, 2> work;
  SourceScratch scratch;
  int claimed_block;

  std::array<uint64_t, 2> work_full;
  std::array<uint64_t, 2> work_empty;
  std::array<uint64_t, kStages> tile_full;
  std::array<uint64_t, kStages> tile_empty;
  std::array<uint64_t, 2> probabilities_full;

  __device__ static ManyRowsMemory& get() { return *dynamic_shared<ManyRowsMemory>(); }
};

}  // namespace onepass
