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
  Slots slots;
  Integers has_history;
  Integers checkpoint_places;  // Counts of tokens, or else the rows at which histories start.
  CheckpointSlots checkpoint_slots;
  int checkpoints;  // For each sequence.
  bool places_are_rows;

  [[nodiscard]] ONEPASS_INLINE MixerSequence sequence(int index) const {
    const int start = offsets[index];
    const int64_t slot = slots[index];
    return {.start = start,
            .length = std::max(offsets[index + 1] - start, 0),
            .slot = slot_in_pool(slot, layer.states.slots),
            .conv_slot = layer.conv_slot(index, slot),
            .has_history = has_history[index] > 0};
  }

  // After how many tokens an element of sequence `index` asks for a checkpoint, if it does.
  [[nodiscard]] ONEPASS_INLINE int64_t checkpoint_tokens(int index, int element) const {
    if (checkpoint_slots.is_masked(element)) return -1;
    const int64_t place = checkpoint_places[element];
    if (!places_are_rows) return place;
    // No row stands for an unused entry, so one before the sequence gives a count that is bad.
    const int64_t tokens =
        std::clamp<int64_t>(place, INT32_MIN, INT32_MAX) + kHistoryLength - offsets[index];
    return tokens > 0 ? tokens : INT32_MIN;
  }

  [[nodiscard]] ONEPASS_INLINE Checkpoint checkpoint(int index, int length, int entry) const {
    const int element = index * checkpoints + entry;
    const int64_t tokens = checkpoint_tokens(index, element);
    if (!is_checkpoint(tokens, length)) return {-1, -1, -1};
    return {
        .tokens = static_cast<int>(tokens),
        .slot = slot_in_pool(checkpoint_slots.states[element], layer.states.slots),
        .conv_slot = slot_in_pool(checkpoint_slots.conv_states[element], layer.conv_slot_count)};
  }
};

void delta_mixer_cpu(const DeltaMixerParams& params);

}  // namespace onepass
