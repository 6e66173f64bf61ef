// What the kernels of a pass share: which chunks a block takes, and their places in the workspace.
// passes.h explains the numbering.
#pragma once

#include <array>
#include <cstddef>

#include "ops/delta/mixer/operands.cuh"
#include "ops/delta/mixer/passes.h"

namespace onepass {

// The warps that divide a chunk of q, k, v or the output.
inline constexpr int kChunkWarps = kPanels * kSubchunks;

// A chunk's output before the norm, as the state warps' lanes held it.
struct RawOutput {
  std::array<std::array<std::array<uint4, kWarpSize>, kSubchunks>, kStateWarps> strips;
  OutputUnits units;

  [[nodiscard]] __device__ ChunkOperands load(int strip) const {
    const auto words = [&](int i) {
      return to_vector<BFloat16>(strips[strip][i][lane_index()]).words;
    };
    return {words(0), words(1)};
  }

  __device__ void store(int strip, const ChunkOperands& output) {
#pragma unroll
    for (int i = 0; i < kSubchunks; ++i) {
      const FragmentA& words = output[i];
      store_words(&strips[strip][i][lane_index()], uint4{words[0], words[1], words[2], words[3]});
    }
  }
};

static_assert(sizeof(RawOutput) == kRawOutputBytes);

__device__ inline int first_chunk_of(const PackedOffsets& offsets, int sequence) {
  return not_negative(offsets[sequence]) / kChunkTokens + sequence;
}

// The last sequence whose chunks start at or before this number, or else the first.
__device__ inline int sequence_at(const PackedOffsets& offsets, int number) {
  return max(offsets.find_last([&](int n) { return first_chunk_of(offsets, n) <= number; }), 0);
}

// Consecutive chunks of one head of one sequence, within a pass.
struct Segment {
  int index;  // Of the sequence.
  int head;
  Chunk first;
  int chunks;       // May be 0, and then nothing else here is valid.
  int first_place;  // In the workspace.

  // The chunks of sequence `index` whose numbers are in [begin, end). If the offsets decrease, the
  // kernels may disagree on whose a place is, but each stays within its tensors, and no state is
  // stored.
  __device__ static Segment of(const DeltaMixerParams& params, const MixerPass& pass, int index,
                               int head_in_pass, int begin, int end) {
    const int head = pass.first_head + head_in_pass;
    const int nearest = min(index, params.offsets.sequences - 1);
    const MixerSequence sequence = params.sequence(nearest);
    const bool counts = index == nearest && head < params.layer.heads && !sequence.is_skipped() &&
                        !params.offsets.is_bad(nearest);
    const int origin = not_negative(sequence.start) / kChunkTokens + nearest;
    begin = max(begin, origin);
    end = min(end, origin + static_cast<int>(ceil_div<uint32_t>(sequence.length, kChunkTokens)));
    const TakenSequence taken{sequence.start, sequence.length, sequence.slot,
                              sequence.has_history ? sequence.conv_slot : -1};
    return {.index = index,
            .head = head,
            .first = {taken, (begin - origin) * kChunkTokens, kChunkTokens},
            .chunks = counts ? max(end - begin, 0) : 0,
            .first_place = (begin - pass.first_chunk) * pass.heads.value() + head_in_pass};
  }

  // Both are for the segment's `i`th chunk.
  [[nodiscard]] __device__ std::byte* factors(const MixerPass& pass, int i = 0) const {
    return pass.factors + place(pass, i) * sizeof(WyFactors);
  }
  [[nodiscard]] __device__ RawOutput& output(const MixerPass& pass, int i = 0) const {
    return reinterpret_cast<RawOutput*>(pass.outputs)[place(pass, i)];
  }

 private:
  [[nodiscard]] __device__ size_t place(const MixerPass& pass, int i) const {
    return static_cast<uint32_t>(first_place + i * pass.heads.value());
  }
};

}  // namespace onepass
