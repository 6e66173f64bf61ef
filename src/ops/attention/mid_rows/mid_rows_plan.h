// The plan of the mid-rows attention core (mainloop_sm90a.cuh). Its work tiles have 8, 16 or 32
// rows, and a block fills a multiprocessor.
#pragma once

#include "ops/attention/common/attention.h"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/common/split_plan.h"
#include "runtime/gpu.h"

namespace onepass::mid_rows {

inline constexpr int kThreads = 3 * 4 * kWarpSize;
inline constexpr int kMaxRows = 32;
inline constexpr int kTileKeys = 64;
inline constexpr int kGroups = 4;  // Of a row's channels, each with a scale.

inline constexpr int kQueuedKeys = 512;

// A stage holds a tile of rows with their scales, or the queries of a work tile.
inline constexpr int kStageBytes = kTileKeys * 528;

// As many as fit.
constexpr int stages_for(int rows) {
  if (rows == kRowsPerFragment) return 6;
  return rows < kMaxRows ? 5 : 4;
}

constexpr bool takes(onepass_row_format format) {
  return format != ONEPASS_ROWS_PLAIN && fp8_layout(format).plain_channels == 0;
}

constexpr int rows_for(int heads) {
  if (heads <= kRowsPerFragment) return kRowsPerFragment;
  return heads <= kMaxRows / 2 ? kMaxRows / 2 : kMaxRows;
}

// No less than the size of Memory in config_sm90a.cuh. The queue of rows follows it.
constexpr int memory_bytes(int rows) {
  const int queries_and_probabilities = 2 * rows * kMaxValueSize * 2;
  const int factors_and_barriers = 5120;
  return stages_for(rows) * kStageBytes + queries_and_probabilities + factors_and_barriers;
}

constexpr int shared_bytes(int rows) { return memory_bytes(rows) + 16 + 8 * kQueuedKeys; }

SplitPlan plan(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu);

LaunchShape shape_of(const SplitPlan& plan);

}  // namespace onepass::mid_rows
