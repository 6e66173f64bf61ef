// How the mixer divides its work: a cluster's share of the sequences, and their chunks.
//
// The tokens of a chunk make two *blocks* of two *runs*, and the channels of a head two *panels*.
#pragma once

#include <cstdint>

#include "device/warp.cuh"
#include "ops/delta/delta_mixer.h"
#include "runtime/panel.h"

namespace onepass {

inline constexpr int kChunkTokens = 32;
inline constexpr int kBlockTokens = 16;
inline constexpr int kBlocks = kChunkTokens / kBlockTokens;
inline constexpr int kRunTokens = kBlockTokens / 2;
inline constexpr int kPanelSteps = kPanelChannels / 16;  // Of a product over its channels.
inline constexpr int kPanels = kDeltaHeadSize / kPanelChannels;

// A cluster's blocks, scanners first, and its work.
struct Share {
  int scanners;
  int preparers;
  int head;
  int first_sequence;
  int end_sequence;
};

// Which of a share's chunks a warp takes. They are numbered in order, skipping padding, and none
// holds two sequences.
struct Turns {
  int first;
  int stride;
};

// One chunk of a sequence, on the way through those that a warp takes.
struct Chunk {
  MixerSequence sequence;
  int position;  // Of its first token, in the sequence.
  int step;      // In tokens.

  [[nodiscard]] __device__ Chunk next() const { return {sequence, position + step, step}; }
  [[nodiscard]] __device__ bool exists() const { return position < sequence.length; }
  [[nodiscard]] __device__ bool is_whole() const { return tokens_from(0) >= kChunkTokens; }

  // How many of the sequence's tokens lie from the chunk's `row` on.
  [[nodiscard]] __device__ int tokens_from(int row) const {
    return sequence.length - position - row;
  }

  // The batch's token at `row` of the chunk. The compiler cannot see into the sum, or it would keep
  // a register for each row that a loop adds to it.
  [[nodiscard]] __device__ int token(int row) const {
    return opaque(sequence.start + position + row);
  }

  // A token to prefetch: that at `row` two turns on, as if the sequence filled the batch.
  [[nodiscard]] __device__ int later_token(const DeltaParams& layer, int row) const {
    return min(token(row) + 2 * step, layer.tokens - 1);
  }

  [[nodiscard]] __device__ int last_token() const { return sequence.start + sequence.length - 1; }
};

// A stage's loop is compiled twice. With only four warps to a scheduler, each has to cover its own
// latencies, which takes code without branches. So the *steady* form is for where the rows are
// aligned, this chunk and the next are whole, and the layer has its usual options. The other takes
// the rest.
enum class Pace : uint8_t { kSteady, kAny };

// Calls body(the warp's first chunk) for each sequence in which it has one.
template <typename Body>
__device__ void for_each_sequence(const DeltaMixerParams& params, const Share& share, Turns turns,
                                  Body body) {
  const int step = turns.stride * kChunkTokens;
  int position = turns.first * kChunkTokens;
  for (int index = share.first_sequence; index < share.end_sequence; ++index) {
    const MixerSequence sequence = params.sequence(index);
    if (sequence.is_skipped()) continue;
    if (position < sequence.length) {
      body(Chunk{sequence, position, step});
      position += round_up(sequence.length - position, step);
    }
    position -= round_up(sequence.length, kChunkTokens);
  }
}

}  // namespace onepass
