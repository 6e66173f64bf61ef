// The checked form of delta_mixer, and its backends. docs/delta.md explains the algorithm.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/delta/delta.h"

namespace onepass {

inline constexpr int kChunkTokens = 64;

// One sequence, with its device-side values made safe.
struct MixerSequence {
  int start;
  int length;
  int slot;
  int conv_slot;
  bool has_history;

  [[nodiscard]] ONEPASS_INLINE bool is_padding() const { return slot < 0 || conv_slot < 0; }
  [[nodiscard]] ONEPASS_INLINE int chunks() const { return ceil_div(length, kChunkTokens); }
};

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
    const int place = index * checkpoints + entry;
    const int64_t tokens = checkpoint_tokens[place];
    if (tokens <= 0 || tokens > length || tokens % kChunkTokens != 0) return {-1, -1, -1};
    return {.tokens = static_cast<int>(tokens),
            .slot = slot_in_pool(checkpoint_slots[place], layer.states.slots),
            .conv_slot = slot_in_pool(checkpoint_conv_slots[place], layer.conv_slot_count)};
  }

  // Chunks are numbered across the batch without a prefix sum: each sequence may leave a gap of
  // one.
  [[nodiscard]] ONEPASS_INLINE int first_chunk(int index) const {
    return offsets[index] / kChunkTokens + index;
  }
};

// What one chunk of one head contributes that does not depend on the state: bfloat16 matrices with
// a row for each token, stored as swizzled panels of 64 columns so that they can be copied as they
// are. With G the running sum of the log decay, and its total over the chunk G_end:
struct ChunkFactors {
  static constexpr int kPanelBytes = kChunkTokens * 128;
  using Panel = std::array<std::byte, kPanelBytes>;

  // What the scan needs first.
  struct Reads {
    std::array<Panel, 2> keys;                // -k * exp(G)
    std::array<Panel, 2> queries;             // scale * q * exp(G)
    std::array<Panel, 2> values;              // v, in the activation type
    std::array<float, kDeltaHeadSize> decay;  // exp(G_end)
  } reads;

  struct Writes {
    Panel solve;                // Turns the values' errors into the updates.
    Panel mix;                  // Adds the updates to the outputs.
    std::array<Panel, 2> keys;  // k * exp(G_end - G)
  } writes;

  // Within 16 keys, the four that a lane of an accumulator holds are stored together.
  ONEPASS_INLINE static int decay_place(int key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
  }
};

// The chunks are taken in *slabs*: for each, one launch makes all factors and the next scans them.
// A scan seldom fills the GPU, so the next slab's factors are made beside it. The workspace holds
// two slabs' factors as [chunk][head], and then two sets of states, in which the sequence that
// crosses from one slab to the next is carried. A single slab needs just its own factors.
struct DeltaMixerPlan {
  int chunks;
  int chunks_per_slab;
  bool aligned;
  size_t workspace_bytes;
  size_t counter_bytes;
};

struct Slab {
  int first_chunk;
  int end_chunk;
  ChunkFactors* factors;
  StatePool carried;
  int parity;  // The slot of `carried` that this slab writes. It reads the other.
};

void delta_mixer_cpu(const DeltaMixerParams& params);
void delta_factors_cuda(const DeltaMixerParams& params, const Slab& slab, bool aligned,
                        void* stream);
void delta_scan_cuda(const DeltaMixerParams& params, const Slab& slab, bool aligned, void* stream);

}  // namespace onepass
