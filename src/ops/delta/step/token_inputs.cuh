// What delta_step computes without the state, one channel to a thread: the convolutions, the gates
// and the new histories.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/warp.cuh"
#include "ops/delta/delta_step.h"

namespace onepass {

// A row of 128 as a warp reads it, four to a lane.
struct alignas(16) Row {
  std::array<float, kDeltaHeadSize> values;

  [[nodiscard]] __device__ Quad quad(int first) const { return load_quad(&values[first]); }
};

struct TokenInputs {
  std::array<Row, kConvInputs> streams;  // Not yet normalised. The output later replaces the value.
  Row decay;
  Row output_scale;                         // The norm's weight times the gate.
  alignas(16) std::array<Quad, 2> squares;  // Of q and k, by warp.
  float beta;

  [[nodiscard]] __device__ float inverse_norm(int stream) const {
    const Quad& parts = squares[stream];
    return rsqrt_approx((parts[0] + parts[1]) + (parts[2] + parts[3]) + kL2NormEps);
  }
};

struct ChannelPlace {
  StepRequest request;
  int head;
  int channel;
};

// The new convolution histories, which wait here until all who share the old ones have read them.
template <typename T, int kTokens>
struct Histories {
  static constexpr int kColumns = kHistoryLength - 1 + kTokens;

  std::array<std::array<std::array<T, kDeltaHeadSize>, kColumns>, kConvInputs> inputs;

  // A warp takes a stream.
  __device__ void store(const DeltaParams& layer, const StepRequest& request, int head,
                        int stream) const {
    if (!layer.conv_weight || !layer.owns_history(stream, head)) return;
    const Strided& pool = layer.conv_states;
    T* column =
        pool.at<T>(request.conv_slot, layer.first_conv_channel(stream, head) + lane_index());
#pragma unroll
    for (int i = 0; i < kColumns; ++i, column += pool.strides[2]) {
      if (kTokens > 1 && i >= kHistoryLength - 1 + request.length) break;
#pragma unroll
      for (int first = 0; first < kDeltaHeadSize; first += kWarpSize)
        column[first * pool.strides[1]] = inputs[stream][i][first + lane_index()];
    }
  }
};

// One channel of q, k or v: its history, its new inputs and its convolution.
template <typename T, int kTokens, int kStream>
class ConvChannel {
 public:
  __device__ ConvChannel(const DeltaParams& layer, const ChannelPlace& place) {
    const StepRequest& request = place.request;
    const T* source =
        layer.inputs[kStream].at<const T>(request.start, layer.head_of(kStream, place.head)) +
        place.channel;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t < request.length)
        inputs_[kHistoryLength + t].load(source + t * layer.inputs[kStream].strides[0]);
    }
    if (!layer.conv_weight) return;
    const int channel = layer.first_conv_channel(kStream, place.head) + place.channel;
    const T* history = layer.conv_states.at<const T>(request.conv_slot, channel);
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i)
      inputs_[i].load(history + (request.first_column + i) * layer.conv_states.strides[2]);
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap)
      taps_[tap].load(layer.conv_weight, channel * kConvWidth + tap);
    if (layer.conv_bias) bias_.load(layer.conv_bias, channel);
  }

  __device__ void publish(const DeltaParams& layer, const ChannelPlace& place,
                          std::array<TokenInputs, kTokens>& tokens,
                          Histories<T, kTokens>& histories) const {
#pragma unroll
    for (int i = 1; i < kHistoryLength + kTokens; ++i)
      histories.inputs[kStream][i - 1][place.channel] = inputs_[i].stored();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= place.request.length) break;
      const float own = output(layer, t);
      tokens[t].streams[kStream].values[place.channel] = own;
      if constexpr (kStream != kValue) {
        const float squares = sum_lanes<kWarpSize>(own * own);
        if (lane_index() == 0) tokens[t].squares[kStream][place.channel / kWarpSize] = squares;
      }
    }
  }

 private:
  [[nodiscard]] __device__ float output(const DeltaParams& layer, int t) const {
    if (!layer.conv_weight) return inputs_[kHistoryLength + t].value();
    float sum = bias_.value(layer.conv_bias.dtype);
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap)
      sum = fmaf(taps_[tap].value(layer.conv_weight.dtype), inputs_[t + tap].value(), sum);
    return round_to<T>(silu_approx(sum));
  }

  std::array<StoredFloat<T>, kHistoryLength + kTokens> inputs_;
  std::array<StoredFloat<T>, kConvWidth> taps_;
  StoredFloat<T> bias_;
};

// One channel of the decay and of the output's gate, and the head's write strength.
template <typename T, int kTokens>
class GateChannel {
 public:
  __device__ GateChannel(const DeltaParams& layer, const ChannelPlace& place) {
    const int channel = layer.scalar_gate ? 0 : place.channel;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= place.request.length) break;
      gates_[t].load(layer.gate.at(place.request.start + t, place.head), channel);
      if (layer.z.data != nullptr)
        z_[t].load(layer.z.at<const T>(place.request.start + t, place.head) + place.channel);
    }
    if (place.channel < place.request.length)
      beta_.load(layer.beta.at(place.request.start + place.channel, place.head));
    if (layer.a_log) a_log_.load(layer.a_log, place.head);
    if (layer.dt_bias) bias_.load(layer.dt_bias, layer.decay_bias_index(place.head, channel));
    if (layer.norm_weight) weight_.load(layer.norm_weight, place.channel);
  }

  __device__ void publish(const DeltaParams& layer, const ChannelPlace& place,
                          std::array<TokenInputs, kTokens>& tokens) const {
    const float rate = exp_approx(a_log_.value(layer.a_log.dtype));
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= place.request.length) break;
      const float u = gates_[t].value(layer.gate.first.dtype) + bias_.value(layer.dt_bias.dtype);
      tokens[t].decay.values[place.channel] =
          exp_approx(log_decay(layer.decay_form, u, rate, layer.lower_bound));
      const float gate = layer.z.data != nullptr ? layer.output_gate(z_[t].value()) : 1.0F;
      tokens[t].output_scale.values[place.channel] = weight_.value(layer.norm_weight.dtype) * gate;
    }
    if (place.channel < place.request.length) {
      tokens[place.channel].beta = layer.write_strength(beta_.value(layer.beta.first.dtype));
    }
  }

 private:
  std::array<StoredFloat<T>, kTokens> gates_;
  std::array<StoredFloat<T>, kTokens> z_;
  StoredFloat<T> beta_;
  StoredFloat<T> a_log_;
  StoredFloat<T> bias_;
  StoredFloat<T> weight_;
};

}  // namespace onepass
