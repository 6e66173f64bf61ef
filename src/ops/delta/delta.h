// What the operations of the delta family share: the checked form of a layer and its tensors.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/views.h"
#include "math/delta_gates.h"
#include "math/rms.h"
#include "math/rounding.h"
#include "ops/common/packed_offsets.h"
#include "ops/common/slots.h"

namespace onepass {

inline constexpr int kDeltaHeadSize = 128;
inline constexpr int kConvWidth = 4;
inline constexpr int kHistoryLength = kConvWidth - 1;
inline constexpr float kL2NormEps = 1e-6F;

// The inputs that pass through the convolution, in the order of its channels.
inline constexpr int kQuery = 0;
inline constexpr int kKey = 1;
inline constexpr int kValue = 2;
inline constexpr int kConvInputs = 3;

// -1 unless `slot` is one of `count`.
ONEPASS_INLINE int slot_in_pool(int64_t slot, int count) {
  return slot >= 0 && slot < count ? static_cast<int>(slot) : -1;
}

// One channel's convolution over input(0) to input(3), oldest first.
template <typename Input>
ONEPASS_INLINE float convolve(FloatArray weight, FloatArray bias, int channel, Input input) {
  float sum = bias ? load_float(bias, channel) : 0.0F;
  for (int tap = 0; tap < kConvWidth; ++tap) {
    sum = std::fma(load_float(weight, int64_t{channel} * kConvWidth + tap), input(tap), sum);
  }
  return sum;
}

// [token, head, channel] of a type chosen at run time.
struct FloatTensor {
  FloatArray first;
  int64_t token_stride;
  int64_t head_stride;

  [[nodiscard]] ONEPASS_INLINE FloatArray at(uint32_t token, uint32_t head) const {
    return first.from(token * token_stride + head * head_stride);
  }
};

// [slot, head, key, value]. One of the last two strides is 1.
struct StatePool {
  Strided keys;
  int64_t value_stride;
  int slots;
  onepass_dtype dtype;

  template <typename State>
  [[nodiscard]] ONEPASS_INLINE State* at(int slot, int head, int key, uint32_t value) const {
    return keys.at<State>(slot, head, key) + value * value_stride;
  }

  // Calls body<the type of its elements>().
  template <typename Body>
  ONEPASS_INLINE void with_type(Body body) const {
    dtype == ONEPASS_FLOAT32 ? body.template operator()<float>() : with_16_bit_type(body);
  }

  // The same for a pool that is known not to be float32.
  template <typename Body>
  ONEPASS_INLINE void with_16_bit_type(Body body) const {
    dtype == ONEPASS_BFLOAT16 ? body.template operator()<BFloat16>()
                              : body.template operator()<Float16>();
  }
};

// [slot, channel, column]. It holds activations, even if its type is float32, so whatever is read
// from it is rounded to their type.
struct HistoryPool {
  Strided columns;
  onepass_dtype dtype;

  // Calls body<the type of its elements>(), under activations of type T.
  template <typename T, typename Body>
  ONEPASS_INLINE void with_type(Body body) const {
    dtype != ONEPASS_FLOAT32 ? body.template operator()<T>() : body.template operator()<float>();
  }
};

// Between an activation and an element of a HistoryPool.
template <typename To, typename From>
ONEPASS_INLINE To convert_history(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return from_float<To>(to_float(value));
  }
}

// The further slots that get a sequence's state and history, for prefix caching.
struct CheckpointSlots {
  Slots states;
  Slots conv_states;
  Integers mask;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(states); }
  [[nodiscard]] ONEPASS_INLINE bool is_masked(int element) const {
    return mask && mask[element] <= 0;
  }
};

struct DeltaParams {
  std::array<Strided, kConvInputs> inputs;  // [token, head]
  FloatTensor gate;
  FloatTensor beta;
  Strided z;
  Strided out;
  StatePool states;
  HistoryPool conv_states;
  Slots conv_slots;
  FloatArray conv_weight;
  FloatArray conv_bias;
  FloatArray a_log;
  FloatArray dt_bias;
  FloatArray norm_weight;
  RmsFormula norm;
  Divisor group;  // V heads for each Q/K head.
  int conv_slot_count;
  int tokens;
  int heads;  // Of V.
  int qk_heads;
  float scale;
  float lower_bound;
  onepass_dtype dtype;
  DecayForm decay_form;
  bool scalar_gate;
  bool normalize;
  bool activate_beta;
  bool sigmoid_gate;

  // The head of `stream` that V head `head` reads.
  [[nodiscard]] ONEPASS_INLINE int head_of(int stream, int head) const {
    return stream == kValue ? head : group.divide(head).quotient;
  }

  [[nodiscard]] ONEPASS_INLINE int first_conv_channel(int stream, int head) const {
    return (stream * qk_heads + head_of(stream, head)) * kDeltaHeadSize;
  }

  // The first V head of a group stores the history of its q and k.
  [[nodiscard]] ONEPASS_INLINE bool owns_history(int stream, int head) const {
    return stream == kValue || group.divide(head).remainder == 0;
  }

  // -1 if there is a convolution and the slot is outside its pool.
  [[nodiscard]] ONEPASS_INLINE int conv_slot(int sequence, int64_t first_slot) const {
    if (!conv_weight) return 0;
    return slot_in_pool(conv_slots ? conv_slots[sequence] : first_slot, conv_slot_count);
  }

  [[nodiscard]] ONEPASS_INLINE float decay_rate(int head) const {
    return a_log ? exp_approx(load_float(a_log, head)) : 1.0F;
  }

  [[nodiscard]] ONEPASS_INLINE int decay_bias_index(int head, int channel) const {
    return scalar_gate ? head : head * kDeltaHeadSize + channel;
  }

  [[nodiscard]] ONEPASS_INLINE float decay_bias(int head, int channel) const {
    return dt_bias ? load_float(dt_bias, decay_bias_index(head, channel)) : 0.0F;
  }

  [[nodiscard]] ONEPASS_INLINE float raw_gate(int token, int head, int channel) const {
    return load_float(gate.at(token, head), scalar_gate ? 0 : channel);
  }

  [[nodiscard]] ONEPASS_INLINE float write_strength(float raw_beta) const {
    return activate_beta ? sigmoid_approx(raw_beta) : raw_beta;
  }

  // What the output norm takes: the readout with the precision of T, and the range of float.
  template <typename T>
  [[nodiscard]] ONEPASS_INLINE float round_readout(float readout) const {
    if (std::is_same_v<T, BFloat16> || !norm_weight || std::isnan(readout))
      return round_to<T>(readout);
    constexpr int kDropped = 23 - 10;
    const uint32_t bits = bits_of(readout);
    const uint32_t rounded = bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    return float_of(rounded >> kDropped << kDropped);
  }

  [[nodiscard]] ONEPASS_INLINE float output_gate(float raw_z) const {
    return sigmoid_gate ? sigmoid_approx(raw_z) : silu_approx(raw_z);
  }
};

}  // namespace onepass
