// How delta_mixer runs without Hopper's clusters. A *pass* takes some heads through a range of the
// batch's chunks, with a kernel for each stage, and the workspace holds what one pass hands on.
//
// The host cannot see the lengths, so chunks are numbered with gaps: those of sequence n count from
// offsets[n] / 32 + n. That needs no scan, and leaves at most one number unused for each sequence.
#pragma once

#include <cstddef>

#include "ops/delta/delta_mixer.h"
#include "ops/delta/mixer/config.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kFactorsThreads = 384;
inline constexpr int kFactorsSharedBytes = 100224;
inline constexpr int kEpilogueThreads = 128;
inline constexpr int kRecurrenceSharedBytes = 75776;
inline constexpr int kRawOutputBytes = 8448;  // Of one chunk and head.

// Eight state warps, and four each for v and for the epilogue. Two blocks that share a head have
// half of the state warps each, and no epilogue.
constexpr int recurrence_threads(int recurrence_blocks) {
  return recurrence_blocks == 1 ? 512 : 256;
}

struct MixerPasses {
  int heads;   // Of one pass.
  int chunks;  // Likewise.
  int batch_chunks;
  int recurrence_blocks;  // For each head of a sequence: 1, or 2 with half of the values each.
  Launch factors;
  Launch recurrence;
  Launch epilogue;  // Absent if a single recurrence block does that too.

  // The workspace starts with the factors.
  size_t outputs_offset;
  size_t states_offset;
  size_t workspace_bytes;
};

// What the kernels know of one pass. The last may reach beyond the batch's heads and chunks.
struct MixerPass {
  int first_head;
  Divisor heads;
  int first_chunk;
  int end_chunk;
  MixerRange range;
  std::byte* factors;  // [chunk, head]
  std::byte* outputs;  // [chunk, head], from two recurrence blocks.

  // [head]: the float32 states of the sequences that the pass's two ends cut.
  float* entering_states;
  float* leaving_states;
};

// There is at least one sequence.
MixerPasses plan_passes(const DeltaMixerParams& params, const Gpu& gpu);

// Computes the outputs and states of the sequences.
void run_passes(const DeltaMixerParams& params, MixerRange range, const MixerPasses& passes,
                const onepass_context& context);

void delta_mixer_factors_cuda(const DeltaMixerParams& params, const MixerPasses& passes,
                              const MixerPass& pass, void* stream);
void delta_mixer_recurrence_cuda(const DeltaMixerParams& params, const MixerPasses& passes,
                                 const MixerPass& pass, void* stream);
void delta_mixer_epilogue_cuda(const DeltaMixerParams& params, const MixerPasses& passes,
                               const MixerPass& pass, void* stream);

}  // namespace onepass
