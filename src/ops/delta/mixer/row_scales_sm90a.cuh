// The scan's part of the range control in range.cuh. For bfloat16 it does nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/delta/mixer/range.cuh"
#include "ops/delta/mixer/state_registers_sm90a.cuh"

namespace onepass {

enum class Scan : uint8_t { kFactors, kTokens };

// The scales of a thread's two rows of the state.
template <typename T>
class RowScales {
 public:
  // Scales each row so that its largest element, or its largest value in the chunk, is in
  // float16's top octave but one. That depends on no earlier chunk's choice.
  template <Scan kScan>
  __device__ void fit(StateRegisters& state, ScannerMemory::Slot& slot, int first_value) {
    if constexpr (kIsScaled<T>) {
      const ChunkRange range = slot.factors.range;
      const std::array<float, 2> states = state.largest_by_row();
      const std::array<float, 2> values = largest_by_row(slot.load_values(first_value));
      // In a raw chunk, a short key may write a whole value although a long one set the scale.
      const float written = kScan == Scan::kFactors ? range.value_scale : 1;
      std::array<float, 2> changes;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float largest = max_lanes<4>(fmaxf(states[row] * units_[row], values[row] * written));
        const float unit = power_of_two_below(std::clamp(largest, 0x1p-40F, 0x1p80F)) * 0x1p-14F;
        changes[row] = units_[row] * inverse_power_of_two(unit);
        units_[row] = unit;
        value_scales_[row] = kGain * range.value_scale * inverse_power_of_two(unit);
        if (lane_index() % 4 == 0) {
          slot.output_units[first_value + row * 8 + lane_index() / 4] =
              from_float<BFloat16>(unit * range.query_unit * (1 / (kGain * output_scale(kScan))));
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

  // A value, scaled as what the state recalls for a key is.
  [[nodiscard]] __device__ float value(float stored, int row) const {
    return kIsScaled<T> ? stored * value_scales_[row] : stored;
  }

  // From the product that gives them to the operand or the element that is stored.
  static constexpr float kErrorScale = kIsScaled<T> ? 1 / (kGain * kGain) : 1;
  static constexpr float kUpdateScale = kIsScaled<T> ? 1 / kGain : 1;

  // A row that is full, or that 32 writes fill, is up to 13 times its largest element in length.
  // Writes that overshoot can add up to 64 times a value.
  __host__ __device__ static constexpr float output_scale(Scan scan) {
    if (!kIsScaled<T>) return 1;
    return scan == Scan::kFactors ? 0x1p-11F : 0x1p-14F;
  }

 private:
  __device__ static std::array<float, 2> largest_by_row(const ChunkOperands& values) {
    std::array<float, 2> largest{};
#pragma unroll
    for (const FragmentA& block : values) {
      const Floats all = unpack(Vector<T>{block});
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
