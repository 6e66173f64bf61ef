// How either attention core's work is cut into blocks.
//
// An *item* is a tile of query rows that share their keys. Its keys are dealt to `splits` blocks,
// which form one or more clusters. split_merge.cuh puts their results together.
#pragma once

#include <cstddef>

#include "core/divisor.h"
#include "onepass/attention.h"
#include "runtime/panel.h"

namespace onepass {

inline constexpr int kRowsPerFragment = 8;
inline constexpr int kMaxClusterSize = 8;  // Larger clusters do not fit evenly on an H100.

// Of a 576-wide latent row, the last 64 channels are position and no part of the value.
inline constexpr int kMaxValueSize = 512;

// A cluster's result in the workspace: the rows' values, then a maximum and a sum for each eighth
// of a row, which is the least that a block merges.
constexpr size_t cluster_result_bytes(int rows, int value_size) {
  return sizeof(float) * rows * (value_size + 2 * kMaxClusterSize);
}

struct AttentionWork {
  int key_sets;      // Independent sets of keys: one for each KV head and request or query.
  int rows_per_set;  // The query rows that attend to each.
  int max_splits;    // More blocks than this would leave some without keys.
  int source_bytes;  // Shared memory that the few-rows core's key source needs.
  bool values_in_keys;
  onepass_row_format format = ONEPASS_ROWS_PLAIN;
  bool coded = false;                 // Plain rows whose elements have 8 bits.
  int crowding = 1;                   // The few-rows blocks to aim for on each multiprocessor.
  bool fills_multiprocessor = false;  // No third block fits.
};

struct SplitPlan {
  int row_fragments;  // An item has 8 times this many rows.
  int first_key_set;  // Earlier ones are another launch's.
  Divisor row_tiles;  // Items per set of keys.
  Divisor splits;
  Divisor cluster_size;
  Divisor kv_heads;
  Divisor group;
  int clusters;  // Per item. Beyond one, results meet in the workspace.
  int blocks;
  int launched_blocks;  // Fewer if they stay, and take the rest in turn.

  // The few-rows core's layout.
  int shared_bytes;
  bool values_in_keys;
  bool wide_slices;

  size_t workspace_bytes;
  size_t counter_bytes;
};

}  // namespace onepass
