// The mixer's first stage, from global to shared memory. A warp convolves one tile of q, k or v.
// Those for q and k also sum its squares, and activate the gates of one of its two runs.
#pragma once

#include "ops/delta/mixer/conv_tile.cuh"
#include "ops/delta/mixer/gate_tile.cuh"

namespace onepass {

// Where a warp's work comes from and goes to. It is data, so that q, k and v share their code:
// a preparer and a scanner can share an instruction cache, which holds little more than 32 KiB.
struct InputJob {
  int stream;
  InputTile tile;
  Turns turns;
  RingCursor ring;
  RingBarriers emptied;
  RingBarriers filled;
  int slot_bytes;
  SharedAddress panel;  // In the first slot.
};

__device__ inline InputJob preparer_input_job(const Share& share, int preparer, int stream,
                                              int warp) {
  const PreparerMemory& memory = preparer_memory();
  const InputTile tile{.block = warp % kBlocks, .panel = warp / kBlocks};
  const ChunkFactors::Channels& panels = memory.slots[0].panels[tile.panel];
  return {.stream = stream,
          .tile = tile,
          .turns = {preparer, share.preparers},
          .ring = {kPreparerSlots, 0, 1},
          .emptied = RingBarriers(memory.delivered),
          .filled = RingBarriers(memory.filled),
          .slot_bytes = sizeof(ChunkFactors),
          .panel = stream == kKey ? shared_address(&panels.keys) : shared_address(&panels.queries)};
}

// Each of two scanners has one panel of v, so its warps take turns at the chunks.
__device__ inline InputJob scanner_input_job(const Share& share, int scanner, int warp) {
  const ScannerMemory& memory = scanner_memory();
  const bool lone = share.scanners == 1;
  const InputTile tile{.block = warp % kBlocks, .panel = lone ? warp / kBlocks : scanner};
  const Turns turns{lone ? 0 : warp / kBlocks, share.scanners};
  return {.stream = kValue,
          .tile = tile,
          .turns = turns,
          .ring = {kScannerSlots, turns.first, turns.stride},
          .emptied = RingBarriers(memory.stored),
          .filled = RingBarriers(memory.filled),
          .slot_bytes = sizeof(ScannerMemory::Slot),
          .panel = shared_address(&memory.slots[0].values[tile.panel])};
}

// At the steady pace, an input is sent for as soon as the previous chunk's has left its registers.
template <typename T, typename Gates>
__device__ void run_input_warp_on(const DeltaMixerParams& params, const Share& share,
                                  InputJob job) {
  const DeltaParams& layer = params.layer;
  const InputTile& tile = job.tile;
  const ConvTile<T> conv(layer, job.stream, share.head, tile);
  const DecayFormula<T> formula(layer, share.head, tile.channel());
  Gates gates(layer, share.head, tile.channel());
  const bool prepares = job.stream != kValue;
  const int gate_run = 2 * tile.block + job.stream % 2;
  const int gate_row = gate_run * kRunTokens + InputTile::half() * kGateRows;

  for_each_sequence(params, share, job.turns, [&](Chunk chunk) {
    typename ConvTile<T>::Inputs inputs;
    const auto take_chunk = [&]<Pace kPace>(DecayForm form) {
      const Chunk next = chunk.next();
      const PackedRun rows = conv.template compute<kPace>(layer, chunk, inputs);
      if (kPace == Pace::kSteady) inputs = conv.template load<kPace>(next);
      // The lanes of a run spread over its rows, and over both halves of each.
      const int later = next.later_token(layer, conv.first_row() + lane_index() % kRunTokens);
      conv.prefetch(later);
      if (job.stream == kQuery) gates.prefetch(later);
      const SharedAddress panel = job.panel + job.ring.slot() * job.slot_bytes;
      job.emptied.wait_for_previous(job.ring);
      tile.store(panel, rows, conv.first_row());
      if (prepares) {
        ChunkFactors& factors = preparer_memory().slots[job.ring.slot()];
        PackedDecays decays = gates.decays(layer, form, formula);
        if (kPace == Pace::kAny) InputTile::clear_past_end(decays, chunk, gate_row);
        if (kPace == Pace::kSteady) gates.template load<kPace>(layer, next, gate_row);
        tile.store(shared_address(&factors.panels[tile.panel].written_keys), decays, gate_row);
        store_run_sums(shared_address(&factors.sums.run_decays[gate_run]), tile.channel(), decays);
        store_squares<T>(factors.sums.squares[job.stream][tile.panel], panel, tile.block);
      }
      job.filled.arrive_as_warp(job.ring);
      job.ring.advance();
      chunk = next;
    };
    do {
      inputs = conv.template load<Pace::kAny>(chunk);
      if (prepares) gates.template load<Pace::kAny>(layer, chunk, gate_row);
      conv.add_history(inputs, layer, chunk);
      if (conv.can_be_steady(layer) && gates.aligned()) {
#pragma unroll
        for (const DecayForm form : {DecayForm::kBounded, DecayForm::kSoftplus}) {
          if (form != layer.decay_form) continue;
          while (chunk.next().is_whole()) take_chunk.template operator()<Pace::kSteady>(form);
        }
      }
      take_chunk.template operator()<Pace::kAny>(layer.decay_form);
    } while (chunk.exists());
  });
}

template <typename T>
__device__ void run_input_warp(const DeltaMixerParams& params, const Share& share,
                               const InputJob& job) {
  if (params.layer.scalar_gate) {
    run_input_warp_on<T, HeadGates<T>>(params, share, job);
  } else if (params.layer.gate.first.dtype == ONEPASS_FLOAT32) {
    run_input_warp_on<T, ChannelGates<T, float>>(params, share, job);
  } else {
    run_input_warp_on<T, ChannelGates<T, T>>(params, share, job);
  }
}

}  // namespace onepass
