// The mixer's first stage for q, k and v: the convolution and SiLU, from global to shared memory.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "ops/delta/mixer/input_tile.cuh"

namespace onepass {

template <typename T>
class ConvTile {
 public:
  using Inputs = std::array<uint2, kHistoryLength + kRunTokens>;

  __device__ ConvTile(const DeltaParams& layer, int stream, int head, InputTile tile)
      : tile_(tile),
        source_(layer.inputs[stream].at<const T>(0, layer.head_of(stream, head)) + tile.channel(),
                layer.inputs[stream].strides[0], sizeof(StoredQuad<T>)),
        conv_channel_(layer.first_conv_channel(stream, head) + tile.channel()) {
    if (!layer.conv_weight) return;
    std::array<std::array<StoredReal<T>, kConvWidth>, kLaneChannels> taps;
    std::array<StoredReal<T>, kLaneChannels> bias;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap)
        taps[c][tap].load(layer.conv_weight, (conv_channel_ + c) * kConvWidth + tap);
      if (layer.conv_bias) bias[c].load(layer.conv_bias, conv_channel_ + c);
    }
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap)
        taps_[tap][c] = taps[c][tap].value(layer.conv_weight.dtype) * HALF;
      bias_[c] = bias[c].value(layer.conv_bias.dtype) * HALF;
    }
  }

  [[nodiscard]] __device__ Inputs load(const DeltaParams& layer, const Chunk& chunk) const {
    return tile_.load<kHistoryLength + kRunTokens>(source_, layer, chunk);
  }

  // The lane's run of the chunk.
  [[nodiscard]] __device__ PackedRun compute(const DeltaParams& layer, const Chunk& chunk,
                                             const Inputs& inputs) const {
    PackedRun outputs;
    if (layer.conv_weight) [[likely]] {
      outputs = convolve(inputs);
    } else {
#pragma unroll
      for (int i = 0; i < kRunTokens; ++i) outputs[i] = inputs[kHistoryLength + i];
    }
    tile_.clear_past_end(outputs, chunk);
    return outputs;
  }

  // Puts the history before a sequence's first run.
  __device__ void add_history(Inputs& inputs, const DeltaParams& layer, const Chunk& chunk) const {
    if (!layer.conv_weight || chunk.position + tile_.first_row() > 0) return;
    const MixerSequence& sequence = chunk.sequence;
    std::array<uint2, kHistoryLength> history{};
    if (sequence.has_history) {
#pragma unroll
      for (int i = 0; i < kHistoryLength; ++i) {
        history[i] =
            gather_quad(layer.conv_states.at<const T>(sequence.conv_slot, conv_channel_, i),
                        layer.conv_states.strides[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i) inputs[i] = history[i];
  }

 private:
  [[nodiscard]] __device__ PackedRun convolve(const Inputs& inputs) const {
    PackedRun outputs;
#pragma unroll
    for (int i = 0; i < kRunTokens; ++i) {
      Quad sums = bias_;
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        const Quad input = unpack_quad<T>(inputs[i + tap]);
#pragma unroll
        for (int c = 0; c < kLaneChannels; ++c) sums[c] = fmaf(taps_[tap][c], input[c], sums[c]);
      }
#pragma unroll
      for (float& sum : sums) sum = SILU(sum);
      outputs[i] = pack_quad<T>(sums);
    }
    return outputs;
  }

  InputTile tile_;
  TokenRows<const T> source_;
  int conv_channel_;
  std::array<Quad, kConvWidth> taps_{};
  Quad bias_{};
};

// The sums of squares of a block's rows are the diagonal of its product with itself.
template <typename T>
__device__ void store_squares(SharedAddress squares, SharedAddress panel, int block) {
  FragmentC top{};
  FragmentC bottom{};
  __syncwarp();
  const SharedAddress first = panel + blocks_down<kChunkTokens>(block * kBlockTokens, 0);
#pragma unroll
  for (int step = 0; step < kPanelChannels / 16; ++step) {
    const FragmentA rows = load_fragment_a(first ^ step * 32);
#pragma unroll
    for (int half = 0; half < 4; half += 2) {
      mma_half<T>(top, {rows[half], rows[half + 1]}, rows[half]);
      mma_half<T>(bottom, {rows[half], rows[half + 1]}, rows[half + 1]);
    }
  }
  const int row = lane_index() / 4;
  if (row / 2 != lane_index() % 4) return;
  const SharedAddress own = squares + (block * kBlockTokens + row) * sizeof(float);
  store_shared(own, row % 2 == 0 ? top[0] : top[1]);
  store_shared(own + 8 * sizeof(float), row % 2 == 0 ? bottom[2] : bottom[3]);
}

// Where a warp's work comes from and goes to. It is data, so that q, k and v share their code.
struct ConvJob {
  int stream;
  InputTile tile;
  Turns turns;
  RingCursor ring;
  RingBarriers emptied;
  RingBarriers filled;
  int slot_bytes;
  SharedAddress panel;    // In the first slot.
  SharedAddress squares;  // Likewise, for q and k.
};

__device__ inline ConvJob preparer_conv_job(const Share& share, int preparer, int stream, int warp) {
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
          .panel = stream == kKey ? shared_address(&panels.keys) : shared_address(&panels.queries),
          .squares = shared_address(&memory.slots[0].sums.squares[stream][tile.panel])};
}

// Each of two scanners has one panel of v, so its warps take turns at the chunks.
__device__ inline ConvJob scanner_conv_job(const Share& share, int scanner, int warp) {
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
          .panel = shared_address(&memory.slots[0].values[tile.panel]),
          .squares = 0};
}

template <typename T>
__device__ void run_conv_warp(const DeltaMixerParams& params, const Share& share, ConvJob job) {
  const DeltaParams& layer = params.layer;
  const ConvTile<T> conv(layer, job.stream, share.head, job.tile);
  for_each_sequence(params, share, job.turns, [&](Chunk chunk) {
    auto inputs = conv.load(layer, chunk);
    conv.add_history(inputs, layer, chunk);
    do {
      const PackedRun rows = conv.compute(layer, chunk, inputs);
      chunk = chunk.next();
      if (chunk.exists()) inputs = conv.load(layer, chunk);

      const int slot = job.ring.slot() * job.slot_bytes;
      job.emptied.wait_for_previous(job.ring);
      job.tile.store(job.panel + slot, rows);
      if (job.stream != kValue) store_squares<T>(job.squares + slot, job.panel + slot, job.tile.block);
      job.filled.arrive_as_warp(job.ring);
      job.ring.advance();
    } while (chunk.exists());
  });
}

}  // namespace onepass
