// How the work of an attention core is divided among thread blocks.
//
// A *work tile* is a tile of query rows that attend to the same keys. Those keys are divided into
// *KV splits*, one for each block, and a work tile's blocks form one or more clusters. Before
// sm_90, each is a cluster of one. cluster_merge.cuh or workspace_merge.cuh merges their partial
// results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/divisor.h"
#include "core/portable.h"
#include "onepass/attention.h"
#include "runtime/panel.h"

namespace onepass {

inline constexpr int kRowsPerFragment = 8;
inline constexpr int kMaxClusterSize = 8;  // Larger clusters do not fit evenly on an H100.

// Of a 576-wide latent row, the last 64 channels are the rotary part of the key, and no part of the
// value.
inline constexpr int kMaxValueSize = 512;

// The bytes of a row of a block's partial result in shared memory: its values in float32, then its
// maximum and sum in 16 bytes of padding, which also spreads eight rows over all banks.
ONEPASS_INLINE constexpr int partial_pitch(int value_size) { return 4 * value_size + 16; }

// A cluster's result in the workspace: the rows' values, then a maximum and a sum for each eighth
// of a row, which is the least that a block merges.
constexpr size_t cluster_result_bytes(int rows, int value_size) {
  return sizeof(float) * rows * (value_size + 2 * kMaxClusterSize);
}

// Whether scores get a bias, and whether it differs between the queries of a work tile.
enum class ScoreBias : uint8_t { kNone, kByKey, kByQuery };

struct AttentionWork {
  int key_sets;      // Independent sets of keys: one for each KV head and request or query.
  int rows_per_set;  // The query rows that attend to each.
  int max_splits;    // More blocks than this would leave some without keys.
  int source_bytes;  // Shared memory that the few-rows core's key source needs.
  bool values_in_keys;
  onepass_row_format format = ONEPASS_ROWS_PLAIN;
  bool quantized = false;             // Plain rows whose elements have 8 bits.
  int blocks_per_multiprocessor = 1;  // The occupancy that a few-rows plan aims for.
  bool fills_multiprocessor = false;  // At most two blocks fit on a multiprocessor.
  int list_entries = 0;               // The most keys of a set, if they come from lists.
  ScoreBias bias = ScoreBias::kNone;  // The many-rows core needs shared memory for one.
};

// A parameter of the kernels.
struct SplitPlan {
  int row_fragments;  // A work tile has 8 times this many rows.
  int first_key_set;  // Earlier sets belong to another launch.
  Divisor row_tiles;  // Work tiles per set of keys.
  Divisor splits;
  Divisor cluster_size;
  Divisor kv_heads;
  Divisor group;
  int clusters;  // Per work tile. Several clusters merge through the workspace.
  int blocks;
  int launched_blocks;  // Fewer than `blocks` if the kernel is persistent.
  int shared_bytes;

  // The few-rows core's layout.
  bool values_in_keys;
  bool wide_slices;
  uint8_t stages;

  size_t workspace_bytes;
  size_t counter_bytes;
};

}  // namespace onepass
