// The mixer's third and only serial stage: the state goes through the chunks in order.
//
// A warpgroup keeps 64 values' worth of the transposed state in wgmma accumulators, and passes it
// to the next product from registers. For each chunk, with everything transposed:
//
//   errors = values - state * keys                  updates = errors * solve
//   output = state * queries + updates * mix        state = state * decay + updates * written keys
#pragma once

#include <array>
#include <span>

#include "ops/delta/mixer/pipeline_sm90a.cuh"
#include "ops/delta/mixer/row_scales_sm90a.cuh"
#include "ops/delta/mixer/scan_tokens_sm90a.cuh"
#include "ops/delta/mixer/state_registers_sm90a.cuh"

namespace onepass {

// Tells the preparers how far a state warp is. Their barriers repeat within 32 chunks, so each lane
// keeps those of one.
class Receipts {
 public:
  __device__ explicit Receipts(const Share& share)
      : delivered_(at_preparer(share, PipelineBarriers(preparer_memory().delivered), lane_index())),
        wanted_(at_preparer(share, PipelineBarriers(preparer_memory().wanted),
                            lane_index() + kScannerSlots - 1)),
        turn_(share.preparers * kPreparerSlots, 0, 1) {
    static_assert(kMaxPreparers * kPreparerSlots <= kWarpSize);
    at_preparer(share, PipelineBarriers(preparer_memory().wanted), lane_index())
        .arrive_if(lane_index() < kScannerSlots - 1);
  }

  // A warp that has the next chunk is done with the one before, whose slot can take another.
  __device__ void acknowledge_next() {
    delivered_.arrive_if(lane_index() == turn_.slot());
    wanted_.arrive_if(lane_index() == turn_.slot());
    turn_.advance();
  }

 private:
  __device__ static RemoteMbarrier at_preparer(const Share& share, PipelineBarriers barriers,
                                               int chunk) {
    return {barriers[chunk / share.preparers % kPreparerSlots],
            share.scanners + chunk % share.preparers};
  }

  RemoteMbarrier delivered_;
  RemoteMbarrier wanted_;
  PipelineState turn_;
};

// Multiplies the state by the keys and by the queries, whose panels follow each other, and decays
// it. It takes one panel at a time, for want of registers.
template <typename T>
__device__ void read_state(Accumulator<2 * kChunkTokens>& reads, StateRegisters& state,
                           const ChunkFactors& factors, Receipts& receipts) {
  using Channels = ChunkFactors::Channels;
  const SharedTiles tiles(shared_address(&factors));
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const auto keys =
        tiles.at<SumOver::kColumns>(panel * sizeof(Channels) + offsetof(Channels, keys));
    const auto decays = StateRegisters::load_decays(factors.decay, panel);
    if (panel > 0) wgmma_wait<0>(std::span(reads));
    const auto old_state = to_operands<T>(state.panel(panel));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      wgmma<T>(std::span(reads), old_state[step], keys, step, panel + step > 0);
    wgmma_commit();
    state.decay(panel, decays);
    if (panel == 0) receipts.acknowledge_next();
  }
}

// Starts a product that sums over the chunk's tokens, which are the steps of `right` from `first`
// on.
template <typename T, size_t kTiles, SumOver kSumOver>
__device__ void start_product(std::array<FragmentC, kTiles>& result, const ChunkOperands& left,
                              SharedOperand<kSumOver> right, int first, bool accumulate) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    wgmma<T>(std::span(result), left[block], right, first + block, accumulate || block > 0);
  wgmma_commit();
}

template <typename T>
__device__ ChunkOperands to_scaled_operands(Accumulator<kChunkTokens> result, float factor) {
#pragma unroll
  for (int e = 0; e < kChunkTokens / 2; ++e) result[e / 4][e % 4] *= factor;
  return to_operands<T>(std::span(result));
}

// Replaces the warp's values by their output. The state's update is in flight on return.
template <typename T>
__device__ void scan_chunk(StateRegisters& state, const RowScales<T>& rows,
                           ScannerMemory::Slot& slot, int first_value, Receipts& receipts) {
  using Channels = ChunkFactors::Channels;
  const SharedTiles tiles(shared_address(&slot.factors));
  const auto triangles = tiles.at<SumOver::kColumns>(offsetof(ChunkFactors, triangles));
  const auto written_keys =
      tiles.at<SumOver::kRows>(offsetof(Channels, written_keys), sizeof(Channels));

  Accumulator<2 * kChunkTokens> reads;
  read_state<T>(reads, state, slot.factors, receipts);
  const ChunkOperands values = slot.load_values(first_value);
  wgmma_wait<0>(std::span(reads));

  ChunkOperands errors;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    Floats all = unpack(Vector<T>{values[block]});
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      all[e] = (rows.value(all[e], e / 2 % 2) - reads[2 * block + e / 4][e % 4]) *
               RowScales<T>::kErrorScale;
    }
    errors[block] = pack<T>(all).words;
  }
  Accumulator<kChunkTokens> solved;
  wgmma_fence();
  start_product<T>(solved, errors, triangles, 0, false);
  wgmma_wait<0>(std::span(solved));

  const ChunkOperands updates = to_scaled_operands<T>(solved, RowScales<T>::kUpdateScale);
  auto output = detach(std::span(reads).template last<kChunkTokens / 8>());
  wgmma_fence();
  start_product<T>(output, updates, triangles, kBlocks, true);
  start_product<T>(state.tiles, updates, written_keys, 0, true);
  wgmma_wait<1>(std::span(output));
  const ChunkOperands rounded =
      to_scaled_operands<T>(output, RowScales<T>::output_scale(Scan::kFactors));
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    store_fragment_a_transposed(slot.value_tile(first_value, block), rounded[block]);
}

// Stores the state in the slots that want it after `tokens` tokens: any checkpoints', of which the
// lanes look at 32 at a time, and last the sequence's own.
__device__ inline void store_state(StateRegisters& state, const DeltaMixerParams& params, int index,
                                   const MixerSequence& sequence, int head, int tokens) {
  const auto* query = params.layer.inputs[kQuery].at<const uint16_t>(
      sequence.start + min(tokens, sequence.length) - 1, params.layer.head_of(kQuery, head));
#pragma unroll 1
  for (int first = 0; first <= params.checkpoints; first += kWarpSize) {
    const int entry = first + lane_index();
    int slot = entry == params.checkpoints && tokens >= sequence.length ? sequence.slot : -1;
    if (entry < params.checkpoints) {
      const Checkpoint checkpoint = params.checkpoint(index, sequence.length, entry);
      if (checkpoint.tokens == tokens) slot = checkpoint.slot;
    }
    for (uint32_t due = ballot(slot >= 0); due != 0;)
      state.store(from_lane(slot, pop_lowest_bit(due)), query);
  }
}

// Where the state may next have to be stored.
__device__ inline int next_stop(const DeltaMixerParams& params, const MixerSequence& sequence,
                                int tokens) {
  if (params.checkpoints == 0) return sequence.length;
  return min(round_up(tokens + 1, kCheckpointTokens), sequence.length);
}

template <typename T, MixerRange kRange>
__device__ void run_state_warp(const DeltaMixerParams& params, const Share& share,
                               int first_value) {
  ScannerMemory& memory = scanner_memory();
  Receipts receipts(share);
  PipelineState ring(kScannerSlots, 0, 1);
  for (int index = share.first_sequence; index < share.end_sequence; ++index) {
    const MixerSequence sequence = params.sequence(index);
    if (sequence.is_skipped() || sequence.length == 0) continue;
    StateRegisters state(params.layer.states, share.head, first_value);
    if (sequence.has_history) state.load(sequence.slot);
    pin(std::span(state.tiles));
    RowScales<T> rows;
    int tokens = 0;
    const auto finish_chunk = [&] {
      release_shared_memory();
      __syncwarp();
      // Two scanners take turns at the output.
      RemoteMbarrier(PipelineBarriers(memory.scanned)[ring.slot()],
                     ring.slot() & (share.scanners - 1))
          .arrive_if(lane_index() == 0);
      ring.advance();
      tokens += kChunkTokens;
    };
    while (tokens < sequence.length) {
      const int stop = next_stop(params, sequence, tokens);
      // Whatever else changes the state stays out of this loop, or the compiler would serialise its
      // products.
      do {
        PipelineBarriers(memory.filled).wait(ring);
        ScannerMemory::Slot& slot = memory.slots[ring.slot()];
        if (kRange == MixerRange::kAny && any_lane(slot.factors.is_raw)) break;
        wgmma_wait<0>(std::span(state.tiles));
        rows.template fit<Scan::kFactors>(state, slot, first_value);
        scan_chunk<T>(state, rows, slot, first_value, receipts);
        finish_chunk();
      } while (tokens < stop);
      wgmma_wait<0>(std::span(state.tiles));
      if (kRange == MixerRange::kAny && tokens < stop) {
        ScannerMemory::Slot& slot = memory.slots[ring.slot()];
        receipts.acknowledge_next();
        rows.template fit<Scan::kTokens>(state, slot, first_value);
        scan_tokens<T>(state, rows, slot, first_value);
        finish_chunk();
      }
      rows.remove(state);
      pin(std::span(state.tiles));
      if (tokens >= stop) store_state(state, params, index, sequence, share.head, tokens);
    }
  }
}

}  // namespace onepass
