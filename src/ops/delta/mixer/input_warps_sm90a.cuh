// The mixer's first stage, from global to shared memory. A warp convolves one tile of q, k or v.
// Those for q and k also activate the gates of one of its two runs.
#pragma once

#include "ops/delta/mixer/conv_tile_sm90a.cuh"
#include "ops/delta/mixer/gate_tile_sm90a.cuh"

namespace onepass {

// Where a warp's work comes from and goes to. It is data, so that q, k and v share their code:
// a preparer and a scanner can share an instruction cache, which holds little more than 32 KiB.
struct InputJob {
  int stream;
  InputTile tile;
  Turns turns;
  PipelineState ring;
  PipelineBarriers emptied;
  PipelineBarriers filled;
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
          .emptied = PipelineBarriers(memory.delivered),
          .filled = PipelineBarriers(memory.filled),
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
          .emptied = PipelineBarriers(memory.stored),
          .filled = PipelineBarriers(memory.filled),
          .slot_bytes = sizeof(ScannerMemory::Slot),
          .panel = shared_address(&memory.slots[0].values[tile.panel])};
}

template <typename T, typename Gates>
class InputWarp {
 public:
  __device__ InputWarp(const DeltaParams& layer, int head, const InputJob& job)
      : layer_(layer),
        job_(job),
        conv_(layer, job.stream, head, job.tile),
        formula_(layer, head, job.tile.channel()),
        gates_(layer, head, job.tile.channel()) {}

  // Takes the warp's chunks of a sequence, from `chunk` on.
  __device__ void take_sequence(Chunk chunk) {
    do {
      inputs_ = conv_.template load<Pace::kAny>(chunk);
      if (prepares()) gates_.template load<Pace::kAny>(layer_, chunk, gate_row());
      conv_.add_history(inputs_, layer_, chunk);
      if (conv_.can_be_steady(layer_) && gates_.aligned()) {
#pragma unroll
        for (const DecayForm form : {DecayForm::kBounded, DecayForm::kSoftplus}) {
          if (form != layer_.decay_form) continue;
          while (chunk.next().is_whole()) chunk = take_chunk<Pace::kSteady>(chunk, form);
        }
      }
      chunk = take_chunk<Pace::kAny>(chunk, layer_.decay_form);
    } while (chunk.exists());
  }

 private:
  [[nodiscard]] __device__ bool prepares() const { return job_.stream != kValue; }
  [[nodiscard]] __device__ int gate_run() const { return 2 * job_.tile.block + job_.stream % 2; }
  [[nodiscard]] __device__ int gate_row() const {
    return gate_run() * kRunTokens + InputTile::half() * kGateRows;
  }

  // Returns the next chunk. At the steady pace, each of its inputs is sent for as soon as this
  // one's has left its registers.
  template <Pace kPace>
  __device__ Chunk take_chunk(const Chunk& chunk, DecayForm form) {
    const InputTile& tile = job_.tile;
    const Chunk next = chunk.next();
    // The lanes of a run spread over its rows, and over both halves of each.
    const int later = next.later_token(layer_, conv_.first_row() + lane_index() % kRunTokens);
    conv_.prefetch(later);
    if (job_.stream == kQuery) gates_.prefetch(later);

    // The compiler moves no load past a prefetch or a wait, and other orders than this one spill.
    const PackedRun rows = conv_.template compute<kPace>(layer_, chunk, inputs_);
    if (kPace == Pace::kSteady) inputs_ = conv_.template load<kPace>(next);
    const SharedAddress panel = job_.panel + job_.ring.slot() * job_.slot_bytes;
    job_.emptied.wait_for_previous(job_.ring);
    tile.store(panel, rows, conv_.first_row());
    if (prepares()) {
      ChunkFactors& factors = preparer_memory().slots[job_.ring.slot()];
      PackedDecays decays = gates_.decays(layer_, form, formula_);
      if (kPace == Pace::kAny) InputTile::clear_past_end(decays, chunk, gate_row());
      if (kPace == Pace::kSteady) gates_.template load<kPace>(layer_, next, gate_row());
      tile.store(shared_address(&factors.panels[tile.panel].written_keys), decays, gate_row());
    }
    job_.filled.arrive_as_warp(job_.ring);
    job_.ring.advance();
    return next;
  }

  const DeltaParams& layer_;
  InputJob job_;
  ConvTile<T> conv_;
  DecayFormula<T> formula_;
  Gates gates_;
  ConvTile<T>::Inputs inputs_;
};

template <typename T>
__device__ void run_input_warp(const DeltaMixerParams& params, const Share& share,
                               const InputJob& job) {
  const auto run = [&]<typename Gates>() {
    InputWarp<T, Gates> warp(params.layer, share.head, job);
    for_each_sequence(params, share, job.turns,
                      [&](const Chunk& first) { warp.take_sequence(first); });
  };
  if (params.layer.scalar_gate) {
    run.template operator()<HeadGates<T>>();
  } else if (params.layer.gate.first.dtype == ONEPASS_FLOAT32) {
    run.template operator()<ChannelGates<T, float>>();
  } else {
    run.template operator()<ChannelGates<T, T>>();
  }
}

}  // namespace onepass
