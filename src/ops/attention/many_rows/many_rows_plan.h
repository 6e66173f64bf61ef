// The plan of the many-rows attention core (mainloop_sm90a.cuh). Its work tiles have 64 rows, and a
// block fills a multiprocessor.
#pragma once

#include <algorithm>

#include "ops/attention/common/attention.h"
#include "ops/attention/common/split_plan.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kManyRows = 64;
inline constexpr int kManyRowsWarps = 16;
inline constexpr int kManyRowsThreads = 32 * kManyRowsWarps;
inline constexpr int kRowGroups = kManyRows / kRowsPerFragment;

// A tile holds a latent row, or a key and a value of half its size.
constexpr bool many_rows_takes(HeadSizes sizes, bool values_in_keys) {
  return sizes.value == kMaxValueSize ? values_in_keys : sizes.value == kMaxValueSize / 2;
}

// The sizes of a block's shared memory, which is ManyRowsMemory in config_sm90a.cuh.
struct ManyRowsLayout {
  int key_size;
  onepass_row_format format;
  ScoreBias bias;

  [[nodiscard]] constexpr int tile_keys() const { return key_size > kMaxValueSize ? 32 : 48; }

  // As many as fit.
  [[nodiscard]] constexpr int stages() const {
    return tile_keys() == 32 && bias != ScoreBias::kByQuery ? 4 : 3;
  }

  [[nodiscard]] constexpr int total_bytes() const {
    constexpr int kBookkeeping = 1120;  // Totals, the schedule, scratch and the other barriers.
    const int queries = kManyRows * key_size * 2;
    const int probabilities = kManyRows * (tile_keys() * 2 + 8);
    const int tile = tile_keys() * std::max(key_size, kMaxValueSize) * 2;
    const int biases = (bias == ScoreBias::kByQuery ? kRowGroups : 1) * tile_keys() * 4;
    const int stage = tile + kRowGroups * 8 + biases + 16;  // With its mask and two barriers.
    return queries + 2 * probabilities + stages() * stage + kBookkeeping;
  }
};

SplitPlan plan_many_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu);

LaunchShape many_rows_shape(const SplitPlan& plan);

}  // namespace onepass
