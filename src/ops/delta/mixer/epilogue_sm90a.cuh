// The loop of the epilogue warps in the mixer's Hopper kernel.
#pragma once

#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/epilogue.cuh"

namespace onepass {

// The stride of `slice` is a multiple of the number of blocks that run the epilogue.
template <typename T>
__device__ void run_epilogue_warp(const DeltaMixerParams& params, const WorkTile& work,
                                  ChunkSlice slice, int warp) {
  const DeltaParams& layer = params.layer;
  RecurrenceMemory& memory = recurrence_memory();
  EpilogueTile<T> tile(layer, work.head, warp);
  PipelineState pipeline(recurrence_slots(work), slice.first, slice.stride);
  const bool silu = gates_by_silu(layer);
  for_each_sequence(params, work, slice, [&](Chunk chunk) {
    const auto take_chunk = [&]<Path kPath>(bool with_silu) {
      PipelineBarriers(memory.output_full).wait(pipeline);
      acquire_shared_memory();
      const RecurrenceSlot& slot = memory.slots[pipeline.slot()];
      if constexpr (kPath == Path::kFast) {
        tile.finish_whole(layer, chunk, slot, work.recurrence_blocks, with_silu);
      } else {
        tile.finish_any(layer, chunk, slot, work.recurrence_blocks, with_silu);
      }
      __syncwarp();
      RemoteMbarrier(PipelineBarriers(memory.empty)[pipeline.slot()],
                     lane_index() & (work.recurrence_blocks - 1))
          .arrive_if(lane_index() < work.recurrence_blocks);
      pipeline.advance();
      chunk = chunk.next();
    };
    do {
      tile.template load_gates<Path::kGeneral>(layer, chunk);
      if (chunk.sequence.length >= kShortestFastSequence && tile.allows_fast_path(layer)) {
#pragma unroll
        for (const bool with_silu : {false, true}) {
          if (with_silu != silu) continue;
          while (chunk.next().is_whole()) take_chunk.template operator()<Path::kFast>(with_silu);
        }
      }
      take_chunk.template operator()<Path::kGeneral>(silu);
    } while (chunk.exists());
  });
}

}  // namespace onepass
