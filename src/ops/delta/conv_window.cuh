// The short causal convolution of a delta layer, for 8 adjacent channels of one head. Sixteen
// adjacent lanes hold the head.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/activations.h"
#include "ops/delta/delta.h"

namespace onepass {

inline constexpr int kLanesPerHead = kDeltaHeadSize / kVectorSize;

template <typename T>
class ConvWindow {
 public:
  template <bool kAligned>
  __device__ void load_weights(FloatArray weight, FloatArray bias, int channel) {
    const FloatArray taps = weight.from(int64_t{channel} * kConvWidth);
    taps_ = load_float_vectors<T, kAligned>(
        std::array{taps, taps.from(8), taps.from(16), taps.from(24)});
    if (bias) bias_ = load_float_vectors<T, kAligned>(std::array{bias.from(channel)})[0];
  }

  // Takes the next input without computing an output.
  __device__ void push(const Floats& input) { window_ = {window_[1], window_[2], input}; }

  // Takes the next input, and returns the convolution that ends with it.
  __device__ Floats convolve(const Floats& input) {
    Floats sums = bias_;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        const int index = i * kConvWidth + tap;
        const float value = tap < kHistoryLength ? window_[tap][i] : input[i];
        sums[i] = fmaf(taps_[index / kVectorSize][index % kVectorSize], value, sums[i]);
      }
    }
    push(input);
    return sums;
  }

 private:
  std::array<Floats, kConvWidth> taps_;  // [channel][tap], as stored.
  Floats bias_{};
  std::array<Floats, kHistoryLength> window_{};
};

__device__ inline void apply_silu(Floats& values) {
#pragma unroll
  for (float& value : values) value = silu_approx(value);
}

// The whole warp calls this together.
template <typename T>
__device__ Vector<T> l2_normalize_head(const Vector<T>& rounded) {
  Floats values = unpack(rounded);
  const float inverse_norm =
      rsqrt_approx(sum_lanes<kLanesPerHead>(sum_of_squares(values)) + kL2NormEps);
#pragma unroll
  for (float& value : values) value *= inverse_norm;
  return pack<T>(values);
}

}  // namespace onepass
