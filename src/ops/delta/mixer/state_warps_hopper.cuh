// The mixer's third and only serial stage: the state goes through the chunks in order.
//
// A warpgroup keeps 64 values' worth of the transposed state in wgmma accumulators, and passes it to
// the next product from registers. For each chunk, with everything transposed:
//
//   errors = values - state * keys                  updates = errors * solve
//   output = state * queries + updates * mix        state = state * decay + updates * written keys
#pragma once

#include <array>
#include <span>

#include "ops/delta/mixer/pipeline_hopper.cuh"

namespace onepass {

// A thread's part of the state: values on the rows, and keys on the columns.
class StateRegisters {
 public:
  Accumulator<kDeltaHeadSize> tiles{};

  // The warp has 16 values, from `first_value` on.
  __device__ StateRegisters(const StatePool& pool, int head, int first_value)
      : pool_(pool), head_(head), first_value_(first_value) {}

  __device__ void load(int slot) {
    for_each_element(slot, [](float& own, const auto& stored) { own = to_float(stored); });
  }

  __device__ void store(int slot) {
    for_each_element(slot,
                     []<typename State>(float own, State& stored) { stored = from_float<State>(own); });
  }

  __device__ void decay(const ChannelFloats& factors) {
#pragma unroll
    for (int step = 0; step < kDeltaHeadSize / 16; ++step) {
      const std::array<float, 4> quad = load_quad(&factors[step * 16 + lane_index() % 4 * 4]);
#pragma unroll
      for (int e = 0; e < 8; ++e)
tiles[2 * step + e / 4][e % 4] *= quad[e / 4 * 2 + e % 2];
    }
  }

 private:
  template <typename Body>
  __device__ void for_each_element(int slot, Body body) {
    const auto visit = [&]<typename State>() {
      // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
      auto* corner =
          pool_.at<State>(slot, head_, lane_index() % 4 * 2, first_value_ + lane_index() / 4);
      const int64_t key_stride = pool_.keys.strides[2];
#pragma unroll
      for (FragmentC& tile : tiles) {
#pragma unroll
        for (int e = 0; e < 4; ++e)
          body(tile[e], corner[e % 2 * key_stride + e / 2 * (8 * pool_.value_stride)]);
        corner += 8 * key_stride;
      }
    };
    if (pool_.dtype == ONEPASS_FLOAT32) {
      visit.template operator()<float>();
    } else {
      visit.template operator()<BFloat16>();
    }
  }

  const StatePool& pool_;
  int head_;
  int first_value_;
};

// Rounds a result into the left operands of the next product's steps.
template <typename T, size_t kTiles>
__device__ std::array<FragmentA, kTiles / 2> to_operands(std::span<FragmentC, kTiles> tiles) {
  std::array<FragmentA, kTiles / 2> operands;
#pragma unroll
  for (size_t step = 0; step < operands.size(); ++step)
    operands[step] = to_fragment_a<T>(tiles[2 * step], tiles[2 * step + 1]);
  return operands;
}

// Tells the preparers how far a state warp is. Their barriers repeat within 32 chunks, so each lane
// keeps those of one.
class Receipts {
 public:
  __device__ explicit Receipts(const Share& share)
      : delivered_(at_preparer(share, RingBarriers(preparer_memory().delivered), lane_index())),
        wanted_(at_preparer(share, RingBarriers(preparer_memory().wanted), lane_index() + kScannerSlots - 1)),
        turn_(share.preparers * kPreparerSlots, 0, 1) {
    static_assert(kMaxPreparers * kPreparerSlots <= kWarpSize);
    at_preparer(share, RingBarriers(preparer_memory().wanted), lane_index())
        .arrive_if(lane_index() < kScannerSlots - 1);
  }

  // A warp that has the next chunk is done with the one before, whose slot can take another.
  __device__ void acknowledge_next() {
    delivered_.arrive_if(lane_index() == turn_.slot());
    wanted_.arrive_if(lane_index() == turn_.slot());
    turn_.advance();
  }

 private:
  __device__ static RemoteBarrier at_preparer(const Share& share, RingBarriers barriers, int chunk) {
    return {barriers[chunk / share.preparers % kPreparerSlots], share.scanners + chunk % share.preparers};
  }

  RemoteBarrier delivered_;
  RemoteBarrier wanted_;
  RingCursor turn_;
};

// The state's update is still in flight on return.
template <typename T>
__device__ void scan_chunk(StateRegisters& state, const Share& share, int first_value,
                           const RingCursor& ring, Receipts& receipts) {
  using Channels = ChunkFactors::Channels;
  ScannerMemory& memory = scanner_memory();
  ScannerMemory::Slot& slot = memory.slots[ring.slot()];
  const ChunkFactors& factors = slot.factors;
  const auto own_values = [&](int block) {
    return shared_address(&slot.values) + blocks_across<kChunkTokens>(0, first_value) +
           block * kBlockTokens * 128;
  };

  const SharedTiles operands(shared_address(&factors));

  // A panel of queries follows its panel of keys, so one product serves both.
  const std::span tiles(state.tiles);
  Accumulator<2 * kChunkTokens> reads;
  RingBarriers(memory.filled).wait(ring);
  wgmma_wait<0>(tiles);
  const auto old_state = to_operands<BFloat16>(tiles);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDeltaHeadSize / 16; ++step) {
    const auto keys = operands.template at<SumOver::kColumns>(step / 4 * sizeof(Channels) + offsetof(Channels, keys));
    wgmma(std::span(reads), old_state[step], keys, step % 4, step > 0);
  }
  wgmma_commit();
  receipts.acknowledge_next();
  state.decay(factors.decay);
  std::array<Floats, kBlocks> values;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    values[block] = unpack(Vector<T>{load_fragment_a_transposed(own_values(block))});
  wgmma_wait<0>(std::span(reads));

  std::array<FragmentA, kBlocks> errors;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) values[block][e] -= reads[2 * block + e / 4][e % 4];
    errors[block] = pack<BFloat16>(values[block]).words;
  }
  const auto triangles = operands.template at<SumOver::kColumns>(offsetof(ChunkFactors, triangles));
  Accumulator<kChunkTokens> solved;
  wgmma_fence();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    wgmma(std::span(solved), errors[block], triangles, block, block > 0);
  wgmma_commit();
  wgmma_wait<0>(std::span(solved));

  const auto written_keys = operands.template at<SumOver::kRows>(offsetof(Channels, written_keys), sizeof(Channels));
  const auto updates = to_operands<BFloat16>(std::span(solved));
  Accumulator<kChunkTokens> copy;
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("mov.b32 %0, %1;" : "=f"(copy[i / 4][i % 4]) : "f"(reads[4 + i / 4][i % 4]));
  const std::span output(copy);
  wgmma_fence();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    wgmma(output, updates[block], triangles, kBlocks + block);
  wgmma_commit();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) wgmma(tiles, updates[block], written_keys, block);
  wgmma_commit();

  wgmma_wait<1>(output);
  const auto rounded_output = to_operands<T>(output);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block)
    store_fragment_a_transposed(own_values(block), rounded_output[block]);
#ifndef NOFENCE
  release_shared_memory();
#endif
  __syncwarp();
  // Two scanners take turns at the output.
  RemoteBarrier(RingBarriers(memory.scanned)[ring.slot()], ring.slot() & (share.scanners - 1)).arrive_if(lane_index() == 0);
}

// Stores the state in the slots that want it after `tokens` tokens: any checkpoints', of which the
// lanes look at 32 at a time, and last the sequence's own.
__device__ inline void store_state(StateRegisters& state, const DeltaMixerParams& params, int index,
                                   const MixerSequence& sequence, int tokens) {
#pragma unroll 1
  for (int first = 0; first <= params.checkpoints; first += kWarpSize) {
    const int entry = first + lane_index();
    int slot = entry == params.checkpoints && tokens >= sequence.length ? sequence.slot : -1;
    if (entry < params.checkpoints) {
      const Checkpoint checkpoint = params.checkpoint(index, sequence.length, entry);
      if (checkpoint.tokens == tokens) slot = checkpoint.slot;
    }
    for (uint32_t due = ballot(slot >= 0); due != 0;)
      state.store(__shfl_sync(kAllLanes, slot, pop_lowest_bit(due)));
  }
}

template <typename T>
__device__ void run_state_warp(const DeltaMixerParams& params, const Share& share, int first_value) {
  Receipts receipts(share);
  RingCursor ring(kScannerSlots, 0, 1);
  for (int index = share.first_sequence; index < share.end_sequence; ++index) {
    const MixerSequence sequence = params.sequence(index);
    if (sequence.is_padding() || sequence.length == 0) continue;
    StateRegisters state(params.layer.states, share.head, first_value);
    if (sequence.has_history) state.load(sequence.slot);
    pin(std::span(state.tiles));
    for (int tokens = 0; tokens < sequence.length;) {
      const int stop =
          params.checkpoints > 0 ? min(tokens + kCheckpointTokens, sequence.length) : sequence.length;
      do {
        scan_chunk<T>(state, share, first_value, ring, receipts);
        ring.advance();
        tokens += kChunkTokens;
      } while (tokens < stop);
      wgmma_wait<0>(std::span(state.tiles));
      store_state(state, params, index, sequence, tokens);
    }
  }
}

}  // namespace onepass
