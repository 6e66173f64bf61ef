// A thread's slice of a group of 128 values in a row, and the group's FP8 quantisation.
//
// 16 / kVectors adjacent lanes hold a group. A lane's vectors lie that many vectors apart, so that
// each load or store of those lanes is contiguous.
#pragma once

#include <array>
#include <cstdint>

#include "device/fp8_quantize.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/fp8.h"

namespace onepass {

template <int kVectors, bool kAligned>
class Fp8GroupSlice {
 public:
  static constexpr int kLanes = kFp8GroupSize / kVectorSize / kVectors;

  template <typename T>
  using Stored = std::array<Vector<T>, kVectors>;
  using Values = std::array<Floats, kVectors>;

  __device__ Fp8GroupSlice(int group, int width) : group_(group), width_(width) {}

  // Past the row's end, loads give zeros and stores do nothing.
  template <typename T>
  __device__ Stored<T> load(const T* row) const {
    Stored<T> vectors{};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) < width_) vectors[i] = load_vector<kAligned>(row + column(i));
    }
    return vectors;
  }

  template <typename T>
  __device__ void store(T* row, const Stored<T>& vectors) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) < width_) store_vector<kAligned>(row + column(i), vectors[i]);
    }
  }

  // Stores the group's codes and scale. All of its lanes call this together.
  template <bool kOneStride = false>
  __device__ void quantize(const Values& values, Rows codes, const Fp8Scales& scales,
                           int row) const {
    const float amax = largest_of_group(largest_magnitude(values));
    if (column(0) >= width_) return;

    auto* row_codes = codes.row<uint8_t, kOneStride>(row);
    const GroupScale scaling = scales.options.scale_for(amax);
    store_codes(row_codes, quantize_e4m3(values, scaling));
    if (lane() == 0) scales.store<kOneStride>(row, group_, scaling.scale);
  }

 private:
  __device__ static int lane() { return thread_index() % kLanes; }

  [[nodiscard]] __device__ int column(int vector) const {
    return not_negative(group_ * kFp8GroupSize + (vector * kLanes + lane()) * kVectorSize);
  }

  __device__ static float largest_of_group(float own) {
    if constexpr (kLanes == kWarpSize / 2) {
      // Magnitudes order like their bits, with NaN on top, and two integer reductions of the whole
      // warp are quicker than four shuffles in a row.
      const bool upper = lane_index() >= kLanes;
      const uint32_t of_lower = __reduce_max_sync(kAllLanes, upper ? 0 : bits_of(own));
      const uint32_t of_upper = __reduce_max_sync(kAllLanes, upper ? bits_of(own) : 0);
      return float_of(upper ? of_upper : of_lower);
    } else {
      return reduce_lanes<kLanes>(own, max_or_nan);
    }
  }

  __device__ void store_codes(uint8_t* row, const std::array<uint2, kVectors>& codes) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint2 words = codes[i];
      if constexpr (kAligned) {
        store_words(row + column(i), words);
      } else {
#pragma unroll
        for (int j = 0; j < kVectorSize; ++j) {
          row[column(i) + j] = static_cast<uint8_t>((j < 4 ? words.x : words.y) >> j % 4 * 8);
        }
      }
    }
  }

  int group_;
  int width_;
};

}  // namespace onepass
