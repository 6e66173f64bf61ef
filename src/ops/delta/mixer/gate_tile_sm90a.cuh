// An input warp's part of the gates: their log decays.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/pairs.cuh"
#include "ops/delta/mixer/input_tile_sm90a.cuh"
#include "ops/delta/mixer/token_rows.cuh"

namespace onepass {

// A warp takes one run of one panel, and a lane half of that run.
inline constexpr int kGateRows = kRunTokens / 2;

using PackedDecays = std::array<uint2, kGateRows>;

// Turns a lane's gates into log decays as they are stored. It is log_decay(), with every constant
// folded into an instruction that the form has anyway.
template <typename T>
class DecayFormula {
 public:
  __device__ DecayFormula(const DeltaParams& layer, int head, int channel) {
    StoredFloat<T> a_log;
    std::array<StoredFloat<T>, kLaneChannels> bias;
    if (layer.a_log) a_log.load(layer.a_log, head);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      if (layer.dt_bias) bias[c].load(layer.dt_bias, layer.decay_bias_index(head, channel + c));
    }
    const float rate = exp_approx(a_log.value(layer.a_log.dtype));
    const bool bounded = layer.decay_form == DecayForm::kBounded;
    rate_ = rate * (bounded ? -kLog2E : -kDecayScale);
    bound_ = ScaledSigmoid(layer.lower_bound * kUnit);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c)
      bias_[c] = bias[c].value(layer.dt_bias.dtype) * (bounded ? rate_ : kLog2E);
  }

  [[nodiscard]] __device__ PackedDecays apply(DecayForm form,
                                              const std::array<Quad, kGateRows>& gates) const {
    if (form == DecayForm::kBounded) return map(DecayForm::kBounded, gates);
    return form == DecayForm::kSoftplus ? map(DecayForm::kSoftplus, gates)
                                        : map(DecayForm::kActivated, gates);
  }

  // For a gate that all channels share: a pair of its decay.
  [[nodiscard]] __device__ uint32_t apply(DecayForm form, float gate) const {
    const float decay = activate(form, gate, bias_[0]);
    return floored_pair(decay, decay);
  }

 private:
  static constexpr float kUnit = kLog2E * kDecayScale;

  __device__ static uint32_t floored_pair(float low, float high) {
    constexpr float kFloor = kStrongestDecay * kDecayScale;
    return max_pair<Float16>(pack_pair<Float16>(low, high), pack_pair<Float16>(kFloor, kFloor));
  }

  // log2(1 + 2^x), to better than the float16 that stores it. Where 2^x is small, adding 1 would
  // lose its digits, so a series takes over.
  __device__ static float softplus2(float x) {
    const float e = exp2_approx(-fabsf(x));
    const float series = e * fmaf(e, -kLog2E / 2, kLog2E);
    float logarithm;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(1 + e));
    return max_or_nan(x, 0) + (e < 0x1p-8F ? series : logarithm);
  }

  [[nodiscard]] __device__ float activate(DecayForm form, float gate, float bias) const {
    if (form == DecayForm::kBounded) return bound_.of_exponent(fmaf(gate, rate_, bias));
    return form == DecayForm::kSoftplus ? rate_ * softplus2(fmaf(gate, kLog2E, bias))
                                        : gate * kUnit;
  }

  [[nodiscard]] __device__ PackedDecays map(DecayForm form,
                                            std::array<Quad, kGateRows> gates) const {
    PackedDecays decays;
#pragma unroll
    for (int i = 0; i < kGateRows; ++i) {
      Quad& row = gates[i];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) row[c] = activate(form, row[c], bias_[c]);
      decays[i] = {floored_pair(row[0], row[1]), floored_pair(row[2], row[3])};
    }
    return decays;
  }

  Quad bias_;
  float rate_;
  ScaledSigmoid bound_;
};

// The two kinds of gate. load() sends for the lane's rows from `first_row` on.

template <typename T, typename Stored>
class ChannelGates {
 public:
  __device__ ChannelGates(const DeltaParams& layer, int head, int channel)
      : source_(static_cast<const Stored*>(layer.gate.at(0, head).data), layer.gate.token_stride,
                channel) {}

  [[nodiscard]] __device__ bool aligned() const { return source_.aligned(); }

  template <Pace kPace>
  __device__ void load(const DeltaParams& /*layer*/, const Chunk& chunk, int first_row) {
    rows_ = source_.template load<kPace, kGateRows>(chunk, first_row);
  }

  __device__ void prefetch(int token) const { source_.prefetch(token); }

  [[nodiscard]] __device__ PackedDecays decays(const DeltaParams& /*layer*/, DecayForm form,
                                               const DecayFormula<T>& formula) const {
    std::array<Quad, kGateRows> gates;
#pragma unroll
    for (int i = 0; i < kGateRows; ++i) gates[i] = unpack_quad<Stored>(rows_[i]);
    return formula.apply(form, gates);
  }

 private:
  TokenRows<const Stored, StoredQuad<Stored>> source_;
  std::array<StoredQuad<Stored>, kGateRows> rows_;
};

// Each lane activates one token's gate.
template <typename T>
class HeadGates {
 public:
  __device__ HeadGates(const DeltaParams& /*layer*/, int head, int /*channel*/) : head_(head) {}

  [[nodiscard]] __device__ static bool aligned() { return true; }
  __device__ static void prefetch(int /*token*/) {}

  template <Pace>
  __device__ void load(const DeltaParams& layer, const Chunk& chunk, int first_row) {
    gate_.load(layer.gate.at(
        min(chunk.token(first_row + lane_index() % kGateRows), chunk.last_token()), head_));
  }

  [[nodiscard]] __device__ PackedDecays decays(const DeltaParams& layer, DecayForm form,
                                               const DecayFormula<T>& formula) const {
    const uint32_t own = formula.apply(form, gate_.value(layer.gate.first.dtype));
    PackedDecays all;
#pragma unroll
    for (int i = 0; i < kGateRows; ++i)
      all[i].x = all[i].y = __shfl_sync(kAllLanes, own, i, kGateRows);
    return all;
  }

 private:
  int head_;
  StoredFloat<T> gate_;
};

}  // namespace onepass
