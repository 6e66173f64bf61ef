// How delta_mixer runs on a GPU: in clusters on Hopper, and in passes elsewhere.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/delta/delta_mixer.h"
#include "ops/delta/mixer/config.h"
#include "ops/delta/mixer/passes.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kMixerThreads = 512;
inline constexpr int kPipelineBytes = 230016;
inline constexpr int kWindowSequences = 8;  // That each warp keeps in shared memory.
inline constexpr int kWindowBytes = kWindowSequences * 16;
inline constexpr int kMixerSharedBytes = kPipelineBytes + kMixerThreads / 32 * kWindowBytes;
inline constexpr int kMaxIntraChunkBlocks = 4;
inline constexpr int kIntraChunkSlots = 7;

// A warp for each of a head's q, k and v, and one that looks for bad values.
inline constexpr int kHistoryThreads = (kConvInputs + 1) * 32;

// Costs are in chunks. Loading and storing a state takes about as long as this many.
inline constexpr int kStateCost = 4;

ONEPASS_INLINE int sequence_cost(int length) {
  return (length - 1) / kChunkTokens + 1 + kStateCost;
}

struct BatchCost {
  int total;
  int largest;  // Of one sequence.
};

// A *narrow* cluster has a block of each kind, and such clusters fill the GPU. A *wide* one is
// faster on one sequence, but they fit only a few times for each head. So a batch's *long*
// sequences go to wide clusters, and its *short* ones to a second launch, of narrow ones.
struct BatchDivision {
  int narrow_clusters;  // Both are for each head, and run at once.
  int wide_clusters;
  int wide_percent;  // Of a narrow cluster's time.

  // In a narrow cluster, a long sequence would outlast both an even share of the batch and the
  // longest sequence in a wide cluster.
  [[nodiscard]] ONEPASS_INLINE int longest_short(BatchCost all) const {
    const int64_t cost =
        std::max<int64_t>(all.total / narrow_clusters, int64_t{all.largest} * wide_percent / 100);
    return static_cast<int>(std::clamp<int64_t>((cost - kStateCost) * kChunkTokens, 0, INT32_MAX));
  }

  // Whether the wide clusters would be done with them before a narrow one was with the longest.
  [[nodiscard]] ONEPASS_INLINE bool pays(BatchCost long_ones) const {
    return int64_t{long_ones.total} * wide_percent <
           int64_t{long_ones.largest} * wide_clusters * 100;
  }
};

enum class SequenceClass : uint8_t { kAll, kLong, kShort };

// A cluster takes one head through one of `batch_splits` consecutive ranges of the sequences.
struct MixerGrid {
  int recurrence_blocks;   // A cluster's blocks that hold the state: 1, or 2 with half each.
  int intra_chunk_blocks;  // A cluster's blocks that take turns at the chunks' WY factors.
  int epilogue_blocks;     // 1 takes the epilogue off two recurrence blocks, and 0 leaves it there.
  int batch_splits;
  Divisor heads;
  SequenceClass takes;
  BatchDivision division;  // Unless it takes all.
};

// Which axis of a pool is contiguous, if TMA moves its states.
enum class StagedLayout : uint8_t { kNone, kValuesLast, kKeysLast };

struct MixerLaunch {
  MixerGrid grid;
  StagedLayout staging;
  Launch launch;
};

struct DeltaMixerPlan {
  MixerRange range;
  MixerLaunch first;       // Absent if there are no sequences, or on another GPU than Hopper.
  MixerLaunch short_ones;  // Absent if the first takes all.
  MixerPasses passes;      // Those other GPUs' way. Its launches are absent on Hopper.
  Launch histories;
  size_t
      workspace_bytes;  // On Hopper the relay, through which factors reach two recurrence blocks.
  size_t counter_bytes;
};

DeltaMixerPlan plan_delta_mixer(const DeltaMixerParams& params, const Gpu& gpu);

// Computes the outputs and states of the sequences.
void delta_mixer_chunks_cuda(const DeltaMixerParams& params, MixerRange range,
                             const MixerLaunch& chunks, const onepass_context& context);

// Follows those launches. Stores the convolution histories, fills the outputs of padding, and
// reports bad values.
void delta_mixer_histories_cuda(const DeltaMixerParams& params, const DeltaMixerPlan& plan,
                                void* stream);

}  // namespace onepass
