// The plan of the mid-rows attention core (mainloop_sm90a.cuh). Its work tiles have 16 or 32 rows,
// and a block fills a multiprocessor.
#pragma once

#include "ops/attention/common/attention.h"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/common/split_plan.h"
#include "runtime/gpu.h"

namespace onepass::mid_rows {

inline constexpr int kTeams = 2;  // Each is a warpgroup.
inline constexpr int kWarps = 4 * kTeams;
inline constexpr int kThreads = kWarpSize * kWarps;
inline constexpr int kMaxRows = 32;
inline constexpr int kTileKeys = 64;
inline constexpr int kStages = 2;  // Of a team.

// They are all queued first, since the main loop has no registers for a scan.
inline constexpr int kMaxKeys = 3072;

// A row's codes and scales. As an odd number of vectors, it spreads eight rows over all banks.
inline constexpr int kRowPitch = 528;

constexpr bool takes(onepass_row_format format) {
  return format != ONEPASS_ROWS_PLAIN && fp8_layout(format).plain_channels == 0;
}

constexpr int rows_for(int heads) { return heads <= kMaxRows / 2 ? kMaxRows / 2 : kMaxRows; }

// The size of Memory in the main loop. The queue of rows follows it.
constexpr int memory_bytes(int rows) {
  const int tiles = kTeams * kStages * kTileKeys * kRowPitch;
  const int queries_and_probabilities = 2 * rows * kMaxValueSize * 2;
  const int factors = (1 + 4 * kWarps + 9 * kTeams) * rows * 4;  // Of scores; SoftmaxMemory.
  return tiles + queries_and_probabilities + factors;
}

constexpr int shared_bytes(int rows) { return memory_bytes(rows) + 4 * kWarps + 8 * kMaxKeys; }

SplitPlan plan(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu);

LaunchShape shape_of(const SplitPlan& plan);

}  // namespace onepass::mid_rows
