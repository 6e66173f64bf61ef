// What the roles of the mixer's Hopper kernel share: their registers, and the layout of shared
// memory. mixer_sm90a.cu has the table of barriers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/delta/mixer/operands.cuh"

namespace onepass {

// A thread's registers in each role. Those of a block's four warpgroups add up to at most 512.
inline constexpr int kProducerRegisters = 104;
inline constexpr int kIntraChunkRegisters = 152;
inline constexpr int kStateRegisters = 152;
inline constexpr int kEpilogueRegisters = 104;

// Each of two recurrence blocks has a lone state warpgroup, and two for the epilogue. Those of an
// epilogue block have as many.
inline constexpr int kLoneStateRegisters = 184;
inline constexpr int kPairedEpilogueRegisters = 112;

// ---- Shared memory ------------------------------------------------------------------------------

static_assert(kStateWarps == kPanels * kWarpgroupWarps);
inline constexpr int kWarpPairs = kWarpgroupWarps;

// A single recurrence block has a shorter ring, and stages states in the rest of the slots.
inline constexpr int kRecurrenceSlots = 6;
inline constexpr int kSingleRecurrenceSlots = 4;
inline constexpr int kStripBytes = kStripValues * kDeltaHeadSize * sizeof(float);

__device__ inline int recurrence_slots(const WorkTile& work) {
  return work.recurrence_blocks == 1 ? kSingleRecurrenceSlots : kRecurrenceSlots;
}

// The first condition lets a chunk become sendable only after its slot's previous chunk was sent.
// The second gives each slot to one block's epilogue, where two recurrence blocks take turns.
static_assert(kRecurrenceSlots <= kIntraChunkSlots && kRecurrenceSlots % 2 == 0);

// A kernel parameter. The map is unset if the layout is kNone.
struct StagedPool {
  CUtensorMap map;
  StagedLayout layout;
};

struct IntraChunkMemory {
  std::array<WyFactors, kIntraChunkSlots> slots;
  std::array<std::array<WarpScratch, kPanels>, kWarpPairs> scratch;
  std::array<uint64_t, kIntraChunkSlots> full;
  std::array<uint64_t, kIntraChunkSlots> sendable;
  std::array<uint64_t, kIntraChunkSlots> empty;
};

struct RecurrenceMemory {
  std::array<RecurrenceSlot, kRecurrenceSlots> slots;
  std::array<uint64_t, kRecurrenceSlots> full;
  std::array<uint64_t, kRecurrenceSlots> output_full;
  std::array<uint64_t, kRecurrenceSlots> empty;
  std::array<uint64_t, kStateWarps> strip_full;

  static constexpr int kStagingOffset = kSingleRecurrenceSlots * sizeof(RecurrenceSlot);
  static_assert(kStagingOffset + kStateWarps * kStripBytes <= sizeof(slots));
};

static_assert(std::max(sizeof(IntraChunkMemory), sizeof(RecurrenceMemory)) == kPipelineBytes);

__device__ inline IntraChunkMemory& intra_chunk_memory() {
  return *dynamic_shared<IntraChunkMemory>();
}
__device__ inline RecurrenceMemory& recurrence_memory() {
  return *dynamic_shared<RecurrenceMemory>();
}

}  // namespace onepass
