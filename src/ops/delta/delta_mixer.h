// The checked form of delta_mixer, and its CPU backend. mixer/plan.h leads to the kernels.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/delta/delta.h"

namespace onepass {

inline constexpr int kCheckpointTokens = 64;  // Checkpoints are at multiples of this.

// One sequence, with its device-side values made safe.
struct MixerSequence {
  int start;
  int length;
  int slot;
  int conv_slot;
  bool has_history;

  // It is padding, or one of its slots is bad.
  [[nodiscard]] ONEPASS_INLINE bool is_skipped() const { return slot < 0 || conv_slot < 0; }
};

// Whether a sequence of `length` can have a checkpoint after `tokens`.
ONEPASS_INLINE bool is_checkpoint(int64_t tokens, int64_t length) {
  return tokens > 0 && tokens <= length && tokens % kCheckpointTokens == 0;
}

// The counts that pad a table of checkpoints.
ONEPASS_INLINE bool is_no_checkpoint(int64_t tokens) { return tokens == -1 || tokens == 0; }

// -1 where nothing is stored.
struct Checkpoint {
  int tokens;
  int slot;
  int conv_slot;
};

struct DeltaMixerParams {
  DeltaParams layer;
  PackedOffsets offsets;
  Integers slots;
  Integers has_history;
  Integers checkpoint_tokens;
  Integers checkpoint_slots;
  Integers checkpoint_conv_slots;
  int checkpoints;  // For each sequence.

  [[nodiscard]] ONEPASS_INLINE MixerSequence sequence(int index) const {
    const int start = offsets[index];
    const int64_t slot = slots[index];
    return {.start = start,
            .length = std::max(offsets[index + 1] - start, 0),
            .slot = slot_in_pool(slot, layer.states.slots),
            .conv_slot = layer.conv_slot(index, slot),
            .has_history = has_history[index] > 0};
  }

  [[nodiscard]] ONEPASS_INLINE Checkpoint checkpoint(int index, int length, int entry) const {
    const int element = index * checkpoints + entry;
    const int64_t tokens = checkpoint_tokens[element];
    if (!is_checkpoint(tokens, length)) return {-1, -1, -1};
    return {.tokens = static_cast<int>(tokens),
            .slot = slot_in_pool(checkpoint_slots[element], layer.states.slots),
            .conv_slot = slot_in_pool(checkpoint_conv_slots[element], layer.conv_slot_count)};
  }
};

void delta_mixer_cpu(const DeltaMixerParams& params);

}  // namespace onepass
