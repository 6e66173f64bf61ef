// How the state warps of the mixer's Hopper kernel take one chunk.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/state.cuh"

namespace onepass {

// A warpgroup keeps 64 values' worth of the transposed state in wgmma accumulators, and passes it
// to the next product from registers. For each chunk, with everything transposed:
//
//   errors = values - state * keys                  updates = errors * solve
//   output = state * queries + updates * mix        state = state * decay + updates * written keys

// A state warp's arrivals at the intra-chunk blocks' `empty` and `sendable` barriers. The cycle
// through all those blocks' slots is at most 32 chunks long, so each lane keeps the barriers of one
// chunk.
class ConsumerRelease {
 public:
  __device__ explicit ConsumerRelease(const WorkTile& work)
      : empty_(barrier_of(work, PipelineBarriers(intra_chunk_memory().empty), lane_index())),
        sendable_(barrier_of(work, PipelineBarriers(intra_chunk_memory().sendable),
                             lane_index() + recurrence_slots(work) - 1)),
        next_(work.intra_chunk_blocks * kIntraChunkSlots, 0, 1) {
    static_assert(kMaxIntraChunkBlocks * kIntraChunkSlots <= kWarpSize);
    barrier_of(work, PipelineBarriers(intra_chunk_memory().sendable), lane_index())
        .arrive_if(lane_index() < recurrence_slots(work) - 1);
  }

  // The warp has received the next chunk, so the sender's slot is empty. It is also done with the
  // previous chunk, whose slot here can take other factors.
  __device__ void arrive_for_next() {
    empty_.arrive_if(lane_index() == next_.slot());
    sendable_.arrive_if(lane_index() == next_.slot());
    next_.advance();
  }

 private:
  __device__ static RemoteMbarrier barrier_of(const WorkTile& work, PipelineBarriers barriers,
                                              int chunk) {
    return {barriers[chunk / work.intra_chunk_blocks % kIntraChunkSlots],
            work.recurrence_blocks + chunk % work.intra_chunk_blocks};
  }

  RemoteMbarrier empty_;
  RemoteMbarrier sendable_;
  PipelineState next_;
};

// Tells the epilogue of a chunk's output. That takes a fence, which a lone state warpgroup
// hides behind the next chunk's first products.
class PendingOutput {
 public:
  __device__ explicit PendingOutput(const WorkTile& work)
      : first_block_(work.epilogue_blocks > 0 ? work.epilogue_rank() : 0),
        turns_(work.epilogue_blocks > 0 ? 0 : work.recurrence_blocks - 1) {}

  __device__ void set(int slot) { slot_ = slot; }

  __device__ void publish() {
    release_shared_memory();
    __syncwarp();
    RemoteMbarrier(PipelineBarriers(recurrence_memory().output_full)[slot_],
                   first_block_ + (slot_ & turns_))
        .arrive_if(lane_index() == 0 && slot_ != kNone);
    slot_ = kNone;
  }

 private:
  static constexpr int kNone = kRecurrenceSlots;

  int first_block_;
  int turns_;  // 1 if two blocks take turns at the epilogue, and otherwise 0.
  int slot_ = kNone;
};

__device__ inline SharedOperand<SumOver::kColumns> keys_and_queries(const WyFactors& factors,
                                                                    int panel) {
  using Channels = WyFactors::Channels;
  return SharedTiles(shared_address(&factors))
      .at<SumOver::kColumns>(panel * sizeof(Channels) + offsetof(Channels, keys));
}

// Starts to multiply the state by the keys and by the queries, whose panels follow each other, and
// decays it. It takes one panel at a time, for want of registers.
template <typename T>
__device__ void read_state_by_panel(Accumulator<2 * kChunkTokens>& reads, StateRegisters& state,
                                    const WyFactors& factors, ConsumerRelease& release) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    std::array<Quad, kPanelSteps> decays;
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      decays[step] = factors.decays_of(panel * kPanelSteps + step);
    if (panel > 0) wgmma_wait<0>(std::span(reads));
    const auto old_state = to_operands<T>(state.panel(panel));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      wgmma<T>(std::span(reads), old_state[step], keys_and_queries(factors, panel), step,
               panel + step > 0);
    wgmma_commit();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      state.decay(panel * kPanelSteps + step, decays[step]);
    if (panel == 0) release.arrive_for_next();
  }
}

// Starts the same products for a block's lone state warpgroup, which has the registers.
template <typename T>
__device__ void read_whole_state(Accumulator<2 * kChunkTokens>& reads, StateRegisters& state,
                                 const WyFactors& factors) {
  const auto old_state = to_operands<T>(std::span(state.tiles));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kPanels * kPanelSteps; ++step)
    wgmma<T>(std::span(reads), old_state[step], keys_and_queries(factors, step / kPanelSteps),
             step % kPanelSteps, step > 0);
  wgmma_commit();
}

// Starts a product that sums over the chunk's tokens, which are the steps of `right` from `first`
// on.
template <typename T, size_t kTiles, SumOver kSumOver>
__device__ void start_product(std::array<FragmentC, kTiles>& result, const ChunkOperands& left,
                              SharedOperand<kSumOver> right, int first, bool accumulate) {
#pragma unroll
  for (int subchunk = 0; subchunk < kSubchunks; ++subchunk)
    wgmma<T>(std::span(result), left[subchunk], right, first + subchunk,
             accumulate || subchunk > 0);
  wgmma_commit();
}

// A state warp's place among the chunks, and its signals to the other roles.
struct StatePipeline {
  __device__ explicit StatePipeline(const WorkTile& work)
      : position(recurrence_slots(work), 0, 1), release(work), output(work) {}

  [[nodiscard]] __device__ RecurrenceSlot& slot() const {
    return recurrence_memory().slots[position.slot()];
  }

  // Waits for this chunk, or for the one after it.
  __device__ void wait_for_chunk(bool next = false) const {
    PipelineState awaited = position;
    if (next) awaited.advance();
    PipelineBarriers(recurrence_memory().full).wait(awaited);
  }

  __device__ void advance() {
    output.set(position.slot());
    position.advance();
  }

  PipelineState position;
  ConsumerRelease release;
  PendingOutput output;
};

// Replaces the warp's values by their output. The state's update is in flight on return.
//
// A lone warpgroup has no other to fill its waits, so it does all that it can while products run.
// That includes waiting for the next chunk, if `has_next`.
template <typename T, bool kIsLone>
__device__ void advance_by_chunk(StateRegisters& state, const RowScales<T>& rows,
                                 RecurrenceSlot& slot, int first_value, StatePipeline& pipeline,
                                 bool has_next) {
  using Channels = WyFactors::Channels;
  const SharedTiles tiles(shared_address(&slot.factors));
  const auto triangles = tiles.at<SumOver::kColumns>(offsetof(WyFactors, triangles));
  const auto written_keys =
      tiles.at<SumOver::kRows>(offsetof(Channels, written_keys), sizeof(Channels));

  Accumulator<2 * kChunkTokens> reads;
  if constexpr (kIsLone) {
    read_whole_state<T>(reads, state, slot.factors);
    pipeline.release.arrive_for_next();
#pragma unroll
    for (int step = 0; step < kPanels * kPanelSteps; ++step)
      state.decay(step, slot.factors.decays_of(step));
  } else {
    read_state_by_panel<T>(reads, state, slot.factors, pipeline.release);
  }
  const ChunkOperands values = slot.values.load(first_value);
  wgmma_wait<0>(std::span(reads));

  const ChunkOperands errors =
      rows.errors(values, std::span(reads).template first<kChunkTokens / 8>());
  Accumulator<kChunkTokens> solved;
  wgmma_fence();
  start_product<T>(solved, errors, triangles, 0, false);
  if constexpr (kIsLone) pipeline.output.publish();
  wgmma_wait<0>(std::span(solved));

  const ChunkOperands updates = to_scaled_operands<T>(solved, RowScales<T>::kUpdateScale);
  auto output = detach(std::span(reads).template last<kChunkTokens / 8>());
  wgmma_fence();
  start_product<T>(output, updates, triangles, kSubchunks, true);
  start_product<T>(state.tiles, updates, written_keys, 0, true);
  if constexpr (kIsLone) pipeline.wait_for_chunk(has_next);
  wgmma_wait<1>(std::span(output));
  slot.values.store(
      first_value, to_scaled_operands<T>(output, RowScales<T>::output_scale(Recurrence::kChunked)));
}

}  // namespace onepass
