// The checked form of delta_step, and its backends.
#pragma once

#include <algorithm>

#include "ops/delta/delta.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kMaxStepTokens = 8;
inline constexpr int kMaxStepCluster = 8;

// The V heads that share a history are in one cluster, where the GPU has clusters.
inline constexpr int kMaxStepGroup = kMaxStepCluster;

inline constexpr int kStepInputWarps = 8;  // Two threads for each channel of a head.
inline constexpr int kStepStateWarps = kDeltaHeadSize / 16;  // Of a head, with 16 values each.
inline constexpr int kStepHistoryThreads = 2 * kDeltaHeadSize;

// One request, with its device-side values made safe.
struct StepRequest {
  int start;
  int length;
  int first_column;  // Of its history.
  int source;
  int conv_slot;
  bool is_skipped;  // It is padding, or one of its values is bad.
};

struct StepCheckpoint {
  int slot;
  int conv_slot;
};

// Where the states and histories go if the pools are only read. Each request has a row, which is a
// pool of its own with a slot for each token.
struct StepDrafts {
  Integers rows;
  StatePool states;         // Of row 0.
  HistoryPool conv_states;  // Of row 0.
  int64_t state_row_bytes;
  int64_t conv_row_bytes;
  int row_count;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(rows); }

  // -1 if the request stores nothing.
  [[nodiscard]] ONEPASS_INLINE int row(int index) const {
    return slot_in_pool(rows.at(index), row_count);
  }

  [[nodiscard]] ONEPASS_INLINE StatePool states_in(uint32_t row) const {
    StatePool pool = states;
    pool.keys.data = static_cast<char*>(pool.keys.data) + row * state_row_bytes;
    return pool;
  }

  [[nodiscard]] ONEPASS_INLINE HistoryPool conv_states_in(uint32_t row) const {
    HistoryPool pool = conv_states;
    pool.columns.data = static_cast<char*>(pool.columns.data) + row * conv_row_bytes;
    return pool;
  }
};

// The second halves of low-rank gates. Where one is given, the layer's tensor is its input.
struct LowRankWeights {
  Rows gate;
  Rows z;

  explicit operator bool() const { return gate || z; }
};

// The shared memory that a head of one of them takes.
inline constexpr int kLowRankGateBytes = 2 * kDeltaHeadSize * kDeltaHeadSize;

struct DeltaStepParams {
  PackedOffsets offsets;  // Without cu_seqlens, every request has `max_tokens`.
  Slots slots;
  Integers accepted;
  int max_tokens;
  DeltaParams layer;
  StepDrafts drafts;
  CheckpointSlots checkpoints;
  LowRankWeights low_rank;

  // The kernel knows `has_drafts` when it is compiled, so that a plain step pays nothing for them.
  [[nodiscard]] ONEPASS_INLINE int slots_each(bool has_drafts) const {
    return has_drafts ? 1 : max_tokens;
  }

  [[nodiscard]] ONEPASS_INLINE int offset(int index) const {
    return offsets.cu_seqlens ? offsets[index] : index * max_tokens;
  }

  // Where the state after `token` goes without drafts, or -1.
  [[nodiscard]] ONEPASS_INLINE int slot(int index, int token) const {
    return slot_in_pool(slots[index * max_tokens + token], layer.states.slots);
  }

  // The slots that also get a request's state and history, or -1. The call has checkpoints.
  [[nodiscard]] ONEPASS_INLINE StepCheckpoint checkpoint(int index) const {
    const int slot = slot_in_pool(checkpoints.states[index], layer.states.slots);
    const int conv_slot = slot_in_pool(checkpoints.conv_states[index], layer.conv_slot_count);
    if (checkpoints.is_masked(index)) return {.slot = -1, .conv_slot = -1};
    return {.slot = slot, .conv_slot = conv_slot};
  }

  // Engines leave any count in a request that has no tokens or no slot.
  [[nodiscard]] ONEPASS_INLINE bool uses_accepted(int index) const {
    if (!accepted || offset(index + 1) <= offset(index)) return false;
    for (int token = 0; token < max_tokens; ++token) {
      if (slot(index, token) >= 0) return true;
    }
    return false;
  }

  [[nodiscard]] ONEPASS_INLINE StepRequest request(int index, bool has_drafts) const {
    const int64_t first_slot = slots[index * slots_each(has_drafts)];
    const int start = offset(index);
    const int length = std::max(offset(index + 1) - start, 0);
    const int64_t kept = accepted ? accepted[index] : 1;
    const int last_kept = static_cast<int>(std::clamp<int64_t>(kept, 1, max_tokens)) - 1;
    const bool is_bad = kept != last_kept + 1 || length > max_tokens ||
                        (offsets.cu_seqlens && offsets.is_bad(index));
    const int source =
        last_kept == 0 ? slot_in_pool(first_slot, layer.states.slots) : slot(index, last_kept);
    const int conv_slot = layer.conv_slot(index, first_slot);
    return {.start = start,
            .length = length,
            .first_column = last_kept,
            .source = source,
            .conv_slot = conv_slot,
            .is_skipped = source < 0 || conv_slot < 0 || length == 0 || is_bad};
  }
};

// Two blocks start on each multiprocessor, and their states would all arrive and leave together.
// So those first blocks start in groups, and one group loads while another stores.
struct Stagger {
  int blocks;
  Divisor group_size;
  int cycles;  // From one group to the next.
};

// The part of the plan that the kernel reads.
struct StepSchedule {
  int split_bits;  // A head has 2^split_bits blocks.
  int cluster_size;
  Stagger stagger;

  // One request for a whole state takes longer than one for each line, but reaches memory in order.
  bool prefetches_whole;
};

struct DeltaStepPlan {
  StepSchedule schedule;
  Launch launch;
  Launch histories;  // For those that V heads share, on a GPU without clusters.
};

DeltaStepPlan plan_delta_step(const DeltaStepParams& params, const Gpu& gpu);

void delta_step_cpu(const DeltaStepParams& params);
void delta_step_cuda(const DeltaStepParams& params, const DeltaStepPlan& plan, void* stream);
void delta_step_histories_cuda(const DeltaStepParams& params, const DeltaStepPlan& plan,
                               void* stream);

}  // namespace onepass
