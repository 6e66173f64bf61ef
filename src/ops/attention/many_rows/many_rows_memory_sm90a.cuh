// What the warpgroups of the many-rows core share; see many_rows_sm90a.cuh.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/attention/many_rows/many_rows_plan.h"

namespace onepass {

inline constexpr int kRowGroups = kManyRows / kRowsPerFragment;

// A warpgroup's number in the block, which is also that of its barrier.
inline constexpr int kValueWarpgroups = 2;
inline constexpr int kScoreWarpgroup = 2;
inline constexpr int kGatherWarpgroup = 3;

inline constexpr int kAllValuesTeam = 4;  // The barrier of both value warpgroups.

// Whether scores get a bias, and whether it differs between an item's queries.
enum class Bias : uint8_t { kNone, kByKey, kByQuery };

struct alignas(16) SourceScratch {
  std::array<int, kWarpgroupSize> values;
  std::array<int, kWarpgroupWarps> by_warp;
};

// The last post has no tiles. It is one store: the gather warps have no register for a second.
struct alignas(8) PostedItem {
  int block;  // Of the plan.
  int tiles : 31;
  bool is_bad : 1;
};

// Queries and keys are made of swizzled panels.
template <int kSize, onepass_row_format kFormat, Bias kBiasKind>
struct ManyRowsMemory {
  static constexpr int kKeySize = kSize;
  static constexpr Bias kBias = kBiasKind;
  static constexpr int kValueSize = std::min(kKeySize, kMaxValueSize);
  static constexpr bool kValuesApart = kKeySize < kMaxValueSize;
  static constexpr int kKeyPanels = kKeySize / kPanelChannels;
  static constexpr int kFirstValuePanel = kValuesApart ? kKeyPanels : 0;
  static constexpr int kPanels = kKeyPanels + kFirstValuePanel;

  // A tile of FP8 rows must also fit the gather warps' registers.
  static constexpr int kKeys = kKeySize > kMaxValueSize || kFormat != ONEPASS_ROWS_PLAIN ? 32 : 48;
  static constexpr int kStages = kKeys == 32 && kBias != Bias::kByQuery ? 4 : 3;  // All that fit.
  static constexpr int kKeySteps = kKeys / 16;

  using RowPanel = std::array<std::byte, size_t{kManyRows} * 128>;
  using KeyPanel = std::array<std::byte, size_t{kKeys} * 128>;

  // Gather warp w takes the keys 8 i + 2 w + e, which are those that the lanes l % 4 = w hold of a
  // row of scores. It calls such a key its *number* 2 i + e.
  template <typename Entry>
  using ByWarp = std::array<Entry, kWarpgroupWarps>;
  using Biases = ByWarp<std::array<float, kKeys / kWarpgroupWarps>>;

  struct alignas(16) TileMask {
    std::array<ByWarp<uint16_t>, kRowGroups> visible;  // A bit for each number.
    std::array<Biases, kBias == Bias::kByQuery ? kRowGroups : 1> bias;
  };

  struct Weights {
    std::array<UnswizzledOperand::Step, kKeySteps> steps;
    std::array<float, kManyRows> shrinks;  // What the output is multiplied by before them,
    std::array<float, kManyRows> factors;  // and after them if they end an item.
  };

  std::array<RowPanel, kKeyPanels> queries;
  std::array<std::array<KeyPanel, kPanels>, kStages> tiles;
  std::array<Weights, 2> weights;
  std::array<TileMask, kStages> masks;
  std::array<float2, kManyRows> totals;  // A split's highest score and sum.
  std::array<PostedItem, 2> items;
  SourceScratch scratch;
  int claimed_block;

  std::array<uint64_t, 2> posted;
  std::array<uint64_t, 2> taken;
  std::array<uint64_t, kStages> gathered;
  std::array<uint64_t, kStages> consumed;
  std::array<uint64_t, 2> weighed;

  __device__ static ManyRowsMemory& get() { return *dynamic_shared<ManyRowsMemory>(); }
};

}  // namespace onepass
