// The loop of the intra-chunk warps in the mixer's Hopper kernel. The first warp of a pair sends
// the chunk's factors to the recurrence blocks.
#pragma once

#include <cstddef>

#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/intra_chunk.cuh"

namespace onepass {

__device__ inline void send_factors(const WyFactors& factors, int slot) {
  const RecurrenceMemory& theirs = recurrence_memory();
  const RemoteMbarrier full(PipelineBarriers(theirs.full)[slot], 0);
  full.arrive_expecting(sizeof(factors));
  bulk_copy_to_cluster({shared_address(&theirs.slots[slot].factors), 0}, shared_address(&factors),
                       sizeof(factors), full);
}

// Copies between blocks are too slow to send the factors twice. So for two recurrence blocks they
// go once to L2, and come back to both by a multicast.
__device__ inline void send_relayed_factors(const std::byte* relayed, int slot) {
  const RecurrenceMemory& theirs = recurrence_memory();
  const Mbarrier full = PipelineBarriers(theirs.full)[slot];
#pragma unroll
  for (int rank = 0; rank < kPanels; ++rank)
    RemoteMbarrier(full, rank).arrive_expecting(sizeof(WyFactors));
  bulk_load_multicast<kPanels>(shared_address(&theirs.slots[slot].factors), relayed,
                               sizeof(WyFactors), full);
}

template <typename T, MixerRange kRange>
__device__ void run_intra_chunk_warp(const DeltaMixerParams& params, const WorkTile& work,
                                     std::byte* relay, int intra_chunk_rank, int warp_pair,
                                     int panel) {
  IntraChunkMemory& memory = intra_chunk_memory();
  const ChunkSlice slice{intra_chunk_rank + warp_pair * work.intra_chunk_blocks,
                         kWarpPairs * work.intra_chunk_blocks};
  const bool relays = work.recurrence_blocks > 1;
  IntraChunkWarp<T, kRange, IntraChunkMemory> warp(params.layer, warp_pair, panel);
  PipelineState pipeline(kIntraChunkSlots, warp_pair, kWarpPairs);
  const int their_slots = recurrence_slots(work);
  PipelineState theirs(their_slots, slice.first % their_slots, slice.stride % their_slots);
  for_each_sequence(params, work, slice, [&](Chunk chunk) {
    for (; chunk.exists(); chunk = chunk.next(), pipeline.advance(), theirs.advance()) {
      warp.load_beta(chunk, work.head);
      WyFactors& factors = memory.slots[pipeline.slot()];
      PipelineBarriers(memory.full).wait(pipeline);
      warp.make_factors(factors, chunk);
      fence_async_proxy();
      if (!warp.solves()) {
        named_barrier_arrive<kPanels>(kWarpPairs + warp_pair);
        continue;
      }
      named_barrier_sync<kPanels>(kWarpPairs + warp_pair);
      // The relay has a place for each slot of each intra-chunk block.
      const int block = cluster_index() * work.intra_chunk_blocks + intra_chunk_rank;
      const int place = (block * kIntraChunkSlots + pipeline.slot()) * kWyFactorsBytes;
      if (relays && elect_one())
        bulk_store(relay + place, shared_address(&factors), sizeof(factors));
      PipelineBarriers(memory.sendable).wait(pipeline);
      if (!elect_one()) continue;
      if (relays) {
        send_relayed_factors(relay + place, theirs.slot());
      } else {
        send_factors(factors, theirs.slot());
      }
    }
  });
}

}  // namespace onepass
