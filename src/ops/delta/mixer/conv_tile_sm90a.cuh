// An input warp's part of q, k or v: the convolution and SiLU.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "ops/delta/mixer/input_tile_sm90a.cuh"
#include "ops/delta/mixer/token_rows.cuh"

namespace onepass {

using PackedRun = std::array<uint2, kRunTokens>;

// A lane takes one run, and loads the three rows before it too.
template <typename T>
class ConvTile {
 public:
  using Inputs = std::array<uint2, kHistoryLength + kRunTokens>;

  __device__ ConvTile(const DeltaParams& layer, int stream, int head, InputTile tile)
      : tile_(tile),
        source_(layer.inputs[stream].at<const T>(0, layer.head_of(stream, head)),
                layer.inputs[stream].strides[0], tile.channel()),
        conv_channel_(layer.first_conv_channel(stream, head) + tile.channel()) {
    if (!layer.conv_weight) return;
    std::array<std::array<StoredFloat<T>, kConvWidth>, kLaneChannels> taps;
    std::array<StoredFloat<T>, kLaneChannels> bias;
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
        taps_[tap][c] = taps[c][tap].value(layer.conv_weight.dtype);
      bias_[c] = bias[c].value(layer.conv_bias.dtype);
    }
  }

  [[nodiscard]] __device__ int first_row() const {
    return tile_.block * kBlockTokens + InputTile::half() * kRunTokens;
  }

  [[nodiscard]] __device__ bool can_be_steady(const DeltaParams& layer) const {
    return layer.conv_weight && source_.aligned();
  }

  template <Pace kPace>
  [[nodiscard]] __device__ Inputs load(const Chunk& chunk) const {
    return source_.template load<kPace, kHistoryLength + kRunTokens>(chunk,
                                                                     first_row() - kHistoryLength);
  }

  __device__ void prefetch(int token) const { source_.prefetch(token); }

  // The lane's run of the chunk.
  template <Pace kPace>
  [[nodiscard]] __device__ PackedRun compute(const DeltaParams& layer, const Chunk& chunk,
                                             const Inputs& inputs) const {
    PackedRun outputs;
#pragma unroll
    for (int i = 0; i < kRunTokens; ++i) outputs[i] = inputs[kHistoryLength + i];
    if (kPace == Pace::kSteady || layer.conv_weight) outputs = convolve(inputs);
    if (kPace == Pace::kAny) InputTile::clear_past_end(outputs, chunk, first_row());
    return outputs;
  }

  // Puts the history before a sequence's first run.
  __device__ void add_history(Inputs& inputs, const DeltaParams& layer, const Chunk& chunk) const {
    if (!layer.conv_weight || chunk.position + first_row() > 0) return;
    const MixerSequence& sequence = chunk.sequence;
    std::array<uint2, kHistoryLength> history{};
    if (sequence.has_history) {
#pragma unroll
      for (int i = 0; i < kHistoryLength; ++i) {
        history[i] =
            source_.gather(layer.conv_states.at<const T>(sequence.conv_slot, conv_channel_, i),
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
      for (float& sum : sums) sum = silu_approx(sum);
      outputs[i] = pack_quad<T>(sums);
    }
    return outputs;
  }

  InputTile tile_;
  TokenRows<const T, uint2> source_;
  int conv_channel_;
  std::array<Quad, kConvWidth> taps_{};
  Quad bias_{};
};

}  // namespace onepass
