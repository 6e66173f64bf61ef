// The mixer's state in the registers of its state warps, and the arithmetic on it that needs no
// tensor cores.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "ops/delta/mixer/operands.cuh"

namespace onepass {

// A thread's part of its warp's strip of the transposed state, as the accumulators of a product.
// Values are on the rows, and keys on the columns.
struct StateRegisters {
  std::array<FragmentC, kDeltaHeadSize / 8> tiles{};

  // The largest magnitude in the thread's part of each of its two rows.
  [[nodiscard]] __device__ std::array<float, 2> largest_by_row() const {
    FragmentC largest{};
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e)
      largest[e % 4] = fmaxf(largest[e % 4], fabsf(tiles[e / 4][e % 4]));
    return {fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])};
  }

  __device__ void scale_rows(const std::array<float, 2>& factors) {
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) tiles[e / 4][e % 4] *= factors[e % 4 / 2];
  }

  // The keys of one panel.
  __device__ std::span<FragmentC, 2 * kPanelSteps> panel(int index) {
    return std::span<FragmentC, 2 * kPanelSteps>(&tiles[2 * kPanelSteps * index], 2 * kPanelSteps);
  }

  // A step is 16 keys.
  __device__ void decay(int step, const Quad& factors) {
#pragma unroll
    for (int e = 0; e < 8; ++e) tiles[2 * step + e / 4][e % 4] *= factors[e / 4 * 2 + e % 2];
  }
};

// A result with a row for each of the warp's values, and a column for each token.
using ChunkResult = std::array<FragmentC, kChunkTokens / 8>;

template <typename T>
__device__ ChunkOperands to_scaled_operands(ChunkResult result, float factor) {
#pragma unroll
  for (int e = 0; e < kChunkTokens / 2; ++e) result[e / 4][e % 4] *= factor;
  return {to_fragment_a<T>(result[0], result[1]), to_fragment_a<T>(result[2], result[3])};
}

// ---- The state's part of float16's range control ------------------------------------------------
//
// operands.cuh has the scheme. For bfloat16, all of this does nothing.

enum class Recurrence : uint8_t { kChunked, kSequential };

// The scales of a thread's two rows of the state.
template <typename T>
class RowScales {
 public:
  // Scales each row so that its largest element, or its largest value in the chunk, is in
  // float16's top octave but one. The scale depends on no earlier chunk's.
  template <Recurrence kRecurrence>
  __device__ void fit(StateRegisters& state, RecurrenceSlot& slot, int first_value) {
    if constexpr (kIsScaled<T>) {
      const ChunkRange range = slot.factors.range;
      const std::array<float, 2> states = state.largest_by_row();
      const std::array<float, 2> values = largest_by_row(slot.values.load(first_value));
      // In a sequential chunk, a short key may write a whole value although a long one set the
      // scale.
      const float written = kRecurrence == Recurrence::kChunked ? range.value_scale : 1;
      std::array<float, 2> changes;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float largest = max_lanes<4>(fmaxf(states[row] * units_[row], values[row] * written));
        const float unit = power_of_two_below(std::clamp(largest, 0x1p-40F, 0x1p80F)) * 0x1p-14F;
        changes[row] = units_[row] * inverse_power_of_two(unit);
        units_[row] = unit;
        value_scales_[row] = kGain * range.value_scale * inverse_power_of_two(unit);
        if (lane_index() % 4 == 0) {
          slot.output_units[first_value + row * 8 + lane_index() / 4] = from_float<BFloat16>(
              unit * range.query_unit * (1 / (kGain * output_scale(kRecurrence))));
        }
      }
      state.scale_rows(changes);
    }
  }

  // Leaves the state at its true size.
  __device__ void remove(StateRegisters& state) {
    if constexpr (kIsScaled<T>) {
      state.scale_rows(units_);
      units_ = {1, 1};
    }
  }

  // A value, in the same scale as the product of the state and a key.
  [[nodiscard]] __device__ float value(float stored, int row) const {
    return kIsScaled<T> ? stored * value_scales_[row] : stored;
  }

  // What the values differ by from those that the state recalls for the keys.
  [[nodiscard]] __device__ ChunkOperands
  errors(const ChunkOperands& values, std::span<const FragmentC, kChunkTokens / 8> recalled) const {
    ChunkResult differences;
#pragma unroll
    for (int e = 0; e < kChunkTokens / 2; ++e) {
      differences[e / 4][e % 4] =
          value(unpack(Vector<T>{values[e / 8]})[e % 8], e / 2 % 2) - recalled[e / 4][e % 4];
    }
    return to_scaled_operands<T>(differences, kErrorScale);
  }

  // The factors that turn a product's result into the next operand, or into the stored output.
  static constexpr float kErrorScale = kIsScaled<T> ? 1 / (kGain * kGain) : 1;
  static constexpr float kUpdateScale = kIsScaled<T> ? 1 / kGain : 1;

  // A row that is full, or that 32 writes fill, is up to 13 times its largest element in length.
  // Writes that overshoot can add up to 64 times a value.
  __host__ __device__ static constexpr float output_scale(Recurrence recurrence) {
    if (!kIsScaled<T>) return 1;
    return recurrence == Recurrence::kChunked ? 0x1p-11F : 0x1p-14F;
  }

 private:
  __device__ static std::array<float, 2> largest_by_row(const ChunkOperands& values) {
    std::array<float, 2> largest{};
#pragma unroll
    for (const FragmentA& subchunk : values) {
      const Floats all = unpack(Vector<T>{subchunk});
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e)
        largest[e / 2 % 2] = fmaxf(largest[e / 2 % 2], fabsf(all[e]));
    }
    return largest;
  }

  std::array<float, 2> units_{1, 1};  // 1 / s
  std::array<float, 2> value_scales_{};
};

// ---- The recurrence, a token at a time ----------------------------------------------------------
//
// The plain recurrence in float32, for the *sequential* chunks, which the WY factors cannot serve.
//
// A write with beta * |k|^2 near 2 reflects the state, and so damps no error. The factors' rounding
// would then make repeated keys grow it without bound.

// The slot holds the chunk's q, k and log decays as the producers left them. Replaces the warp's
// values by their output.
template <typename T>
__device__ void advance_by_tokens(StateRegisters& state, const RowScales<T>& rows,
                                  RecurrenceSlot& slot, int first_value) {
  using Channels = WyFactors::Channels;
  constexpr int kTiles = kDeltaHeadSize / 8;
  const int lane = late_lane_index();
  const WyFactors& factors = slot.factors;
#pragma unroll 1
  for (int token = 0; token < kChunkTokens; ++token) {
    // The token's two channels that the lane has in a tile of the state.
    const auto load_pair = [&]<typename Stored>(size_t matrix, int tile) {
      const SharedAddress panel = shared_address(&factors.panels[tile * 8 / kPanelChannels]);
      const uint32_t word =
          load_shared_word(panel + static_cast<uint32_t>(matrix) + lane % 4 * 4 +
                           swizzled_offset<kChunkTokens>(token, tile * 8 % kPanelChannels));
      return unpack_quad<Stored>({word, 0});
    };
    const auto value_of = [&](int row) -> T& {
      const int value = first_value + row * 8 + lane / 4;
      return reinterpret_cast<T*>(
          &slot.values)[swizzled_offset<kChunkTokens>(token, value) / 2 + value % kVectorSize];
    };

    std::array<float, 2> recalled{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad logs =
          load_pair.template operator()<Float16>(offsetof(Channels, written_keys), tile);
      const Quad key = load_pair.template operator()<T>(offsetof(Channels, keys), tile);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state.tiles[tile][e] *= exp2_approx(logs[e % 2] * (1 / kDecayScale));
        recalled[e / 2] = fmaf(state.tiles[tile][e], key[e % 2], recalled[e / 2]);
      }
    }
    const float key_scale = factors.tokens.scales[kKey][token];
    std::array<float, 2> updates;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float value = rows.value(to_float(value_of(row)), row);
      updates[row] = factors.tokens.strengths[token] * key_scale *
                     fmaf(-key_scale, sum_lanes<4>(recalled[row]), value);
    }

    std::array<float, 2> outputs{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad key = load_pair.template operator()<T>(offsetof(Channels, keys), tile);
      const Quad query = load_pair.template operator()<T>(offsetof(Channels, queries), tile);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state.tiles[tile][e] = fmaf(key[e % 2], updates[e / 2], state.tiles[tile][e]);
        outputs[e / 2] = fmaf(state.tiles[tile][e], query[e % 2], outputs[e / 2]);
      }
    }
    const float query_scale =
        factors.tokens.scales[kQuery][token] * RowScales<T>::output_scale(Recurrence::kSequential);
    __syncwarp();  // The outputs replace the values that all lanes read.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float output = sum_lanes<4>(outputs[row]) * query_scale;
      if (lane % 4 == 0) value_of(row) = from_float<T>(output);
    }
  }
}

}  // namespace onepass
