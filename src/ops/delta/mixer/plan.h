// How delta_mixer runs on a GPU: the shape of its clusters, and the launches of its two kernels.
#pragma once

#include <cstdint>

#include "ops/delta/delta_mixer.h"
#include "runtime/gpu.h"

namespace onepass {

// The tokens of a chunk make two subchunks, and those of a subchunk two *runs*.
inline constexpr int kChunkTokens = 32;
inline constexpr int kSubchunkTokens = 16;
inline constexpr int kSubchunks = kChunkTokens / kSubchunkTokens;
inline constexpr int kRunTokens = kSubchunkTokens / 2;

inline constexpr int kMixerThreads = 512;
inline constexpr int kMixerSharedBytes = 230016;
inline constexpr int kMaxIntraChunkBlocks = 4;

// A thread for each channel of a head's q, k and v, and a warp that looks for bad values.
inline constexpr int kHistoryThreads = kConvInputs * kDeltaHeadSize + 32;

// Loading and storing a state takes about as long as this many tokens.
inline constexpr int64_t kSequenceCost = 128;

// A decay is *moderate* while no run's log decay, in base 2, is below this. That leaves 2^62 of
// bfloat16's range on either side for the keys and queries themselves.
inline constexpr float kStrongestModerateRun = -64;

// The instances of the main kernel. Where the first and the last can both take a chunk, they give
// the same bits.
enum class MixerRange : uint8_t {
  kBounded,  // For bfloat16 layers whose options rule out strong decays and writes that overshoot.
  kScalarGate,  // For those that rule out such writes, and have one decay for all channels.
  kAny,         // Has code for every case.
};

// A cluster takes one head through one of `batch_splits` consecutive ranges of the sequences.
struct DeltaMixerPlan {
  MixerRange range;
  int recurrence_blocks;   // A cluster's blocks that hold the state: 1, or 2 with half each.
  int intra_chunk_blocks;  // A cluster's blocks that take turns at the chunks' WY factors.
  int batch_splits;
  Launch chunks;  // Absent if there are no sequences.
  Launch histories;
};

DeltaMixerPlan plan_delta_mixer(const DeltaMixerParams& params, const Gpu& gpu);

// Computes the outputs and states of the sequences.
void delta_mixer_chunks_cuda(const DeltaMixerParams& params, const DeltaMixerPlan& plan,
                             void* stream);

// Follows that kernel. Stores the convolution histories, fills the outputs of padding, and reports
// bad values.
void delta_mixer_histories_cuda(const DeltaMixerParams& params, const DeltaMixerPlan& plan,
                                void* stream);

}  // namespace onepass
