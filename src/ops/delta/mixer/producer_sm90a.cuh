// The producer warps of the mixer's Hopper kernel: their jobs, and their pipelines.
#pragma once

#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/producer.cuh"

namespace onepass {

// Where a warp's work comes from and goes to. It is data, so that q, k and v share their code: an
// intra-chunk block and a recurrence block can share an instruction cache, which holds little more
// than 32 KiB.
struct ProducerJob {
  int stream;
  ProducerTile tile;
  ChunkSlice slice;
  PipelineState pipeline;
  PipelineBarriers empty;
  PipelineBarriers full;
  int slot_bytes;
  SharedAddress panel;  // In the first slot.

  [[nodiscard]] __device__ SharedAddress input_panel() const {
    return panel + pipeline.slot() * slot_bytes;
  }

  [[nodiscard]] __device__ SharedAddress decay_panel() const {
    const WyFactors& factors = intra_chunk_memory().slots[pipeline.slot()];
    return shared_address(&factors.panels[tile.panel].written_keys);
  }

  __device__ void wait_for_slot() const { empty.wait_for_previous(pipeline); }

  __device__ void hand_on() {
    full.arrive_as_warp(pipeline);
    pipeline.advance();
  }
};

__device__ inline ProducerJob qk_producer_job(const WorkTile& work, int intra_chunk_rank,
                                              int stream, int warp) {
  const IntraChunkMemory& memory = intra_chunk_memory();
  const ProducerTile tile{.subchunk = warp % kSubchunks, .panel = warp / kSubchunks};
  const WyFactors::Channels& panels = memory.slots[0].panels[tile.panel];
  return {.stream = stream,
          .tile = tile,
          .slice = {intra_chunk_rank, work.intra_chunk_blocks},
          .pipeline = {kIntraChunkSlots, 0, 1},
          .empty = PipelineBarriers(memory.empty),
          .full = PipelineBarriers(memory.full),
          .slot_bytes = sizeof(WyFactors),
          .panel = stream == kKey ? shared_address(&panels.keys) : shared_address(&panels.queries)};
}

// Each of two recurrence blocks has one panel of v, so its warps take turns at the chunks.
__device__ inline ProducerJob v_producer_job(const WorkTile& work, int rank, int warp) {
  const RecurrenceMemory& memory = recurrence_memory();
  const bool is_single = work.recurrence_blocks == 1;
  const ProducerTile tile{.subchunk = warp % kSubchunks,
                          .panel = is_single ? warp / kSubchunks : rank};
  const ChunkSlice slice{is_single ? 0 : warp / kSubchunks, work.recurrence_blocks};
  return {.stream = kValue,
          .tile = tile,
          .slice = slice,
          .pipeline = {recurrence_slots(work), slice.first, slice.stride},
          .empty = PipelineBarriers(memory.empty),
          .full = PipelineBarriers(memory.full),
          .slot_bytes = sizeof(RecurrenceSlot),
          .panel = shared_address(&memory.slots[0].values[tile.panel])};
}

template <typename T>
__device__ void run_producer_warp(const DeltaMixerParams& params, const WorkTile& work,
                                  const ProducerJob& job) {
  with_gates<T>(params.layer, [&]<typename Gates>() {
    ProducerWarp<T, Gates, ProducerJob> warp(params.layer, work.head, job);
    for_each_sequence(params, work, job.slice,
                      [&](const Chunk& first) { warp.take_sequence(first); });
  });
}

}  // namespace onepass
