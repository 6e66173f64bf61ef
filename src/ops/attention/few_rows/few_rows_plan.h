// The plan of the few-rows attention core (mainloop.cuh).
//
// Its work tiles have 8 or 16 rows. A block's four warps form *teams* of one, two or four: a team
// takes a tile of 16 keys at a time, and each of its warps takes one *slice* of their channels.
#pragma once

#include <algorithm>

#include "core/portable.h"
#include "ops/attention/common/attention.h"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/common/split_plan.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kFewRowsWarps = 4;
inline constexpr int kFewRowsThreads = 32 * kFewRowsWarps;
inline constexpr int kTileKeys = 16;
inline constexpr int kMaxStages = 3;
inline constexpr int kPanelBytes = kTileKeys * kPanelChannels * 2;
inline constexpr int kMaxSlice = kMaxValueSize / kFewRowsWarps;

// A block's shared memory, in bytes:
//
//   [ each team's stages of tiles | queries, later the teams' partial scores | key source ]
//
// In the epilogue, the partial results overwrite all of it. The queries' rows end in 16 bytes of
// padding, which spreads eight consecutive rows over all banks.
struct FewRowsLayout {
  HeadSizes sizes;
  int rows;
  bool values_in_keys;
  onepass_row_format format = ONEPASS_ROWS_PLAIN;
  bool wide_slices = false;  // Of twice kMaxSlice.
  bool quantized = false;
  int dropped_stages = 0;  // For want of shared memory.

  static constexpr int kPadding = 16;

  [[nodiscard]] ONEPASS_INLINE constexpr int team_warps() const {
    return ceil_div(sizes.value, wide_slices ? 2 * kMaxSlice : kMaxSlice);
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int teams() const { return kFewRowsWarps / team_warps(); }

  // Wide slices leave room for three blocks on a multiprocessor.
  [[nodiscard]] ONEPASS_INLINE constexpr int most_stages() const {
    return wide_slices && fp8_layout(format).plain_channels > 0 ? 2 : kMaxStages;
  }

  [[nodiscard]] ONEPASS_INLINE constexpr int stages() const {
    return most_stages() - dropped_stages;
  }

  [[nodiscard]] ONEPASS_INLINE constexpr int panel_bytes(int channels) const {
    return ceil_div(channels, quantized ? 2 * kPanelChannels : kPanelChannels) * kPanelBytes;
  }

  // A tile is its keys and then, unless the keys hold them, its values.
  [[nodiscard]] ONEPASS_INLINE constexpr int value_offset() const {
    return values_in_keys ? 0 : panel_bytes(sizes.key);
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int tile_bytes() const {
    if (format != ONEPASS_ROWS_PLAIN) {  // See rows_fp8_block.cuh.
      const int plain_panels = fp8_layout(format).plain_channels / kPanelChannels;
      return kTileKeys * (kMaxValueSize + 16) + plain_panels * kPanelBytes;
    }
    return value_offset() + panel_bytes(values_in_keys ? sizes.key : sizes.value);
  }

  [[nodiscard]] ONEPASS_INLINE constexpr int queries_offset() const {
    return teams() * stages() * tile_bytes();
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int query_pitch() const {
    return 2 * sizes.key + kPadding;
  }
  [[nodiscard]] ONEPASS_INLINE constexpr int source_offset() const {
    return queries_offset() + rows * query_pitch();
  }

  [[nodiscard]] constexpr int total_bytes(int source_bytes) const {
    return std::max(source_offset() + source_bytes, teams() * rows * partial_pitch(sizes.value));
  }
};

// Scattered rows need this many blocks on a multiprocessor to keep enough of them in flight.
inline constexpr int kGatherBlocksPerMultiprocessor = 2;

SplitPlan plan_few_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu);

LaunchShape few_rows_shape(const SplitPlan& plan);

}  // namespace onepass
