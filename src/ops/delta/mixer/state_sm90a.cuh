// The mixer's state in the registers of its state warps.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "ops/delta/mixer/config_sm90a.cuh"

namespace onepass {

// A thread's part of the transposed state, in the wgmma accumulators of a warpgroup that has one
// panel of the values. Values are on the rows, and keys on the columns.
struct StateRegisters {
  Accumulator<kDeltaHeadSize> tiles{};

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

// ---- The state's part of float16's range control ------------------------------------------------
//
// config_sm90a.cuh has the scheme. For bfloat16, all of this does nothing.

enum class Recurrence : uint8_t { kChunked, kSequential };

// The scales of a thread's two rows of the state.
template <typename T>
class RowScales {
 public:
  // Scales each row so that its largest element, or its largest value in the chunk, is in
  // float16's top octave but one. The scale depends on no earlier chunk's.
  template <Recurrence kRecurrence>
  __device__ void fit(StateRegisters& state, RecurrenceMemory::Slot& slot, int first_value) {
    if constexpr (kIsScaled<T>) {
      const ChunkRange range = slot.factors.range;
      const std::array<float, 2> states = state.largest_by_row();
      const std::array<float, 2> values = largest_by_row(slot.load_values(first_value));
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

}  // namespace onepass
