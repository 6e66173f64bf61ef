// RMSNorm of a row that the threads along x hold in registers, 16 values each. Threads along y
// take further rows. See shape_for_rows in norm.cpp.
#pragma once

#include <array>

#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "math/rms.h"
#include "ops/norm/norm.h"

namespace onepass {

inline constexpr int kMaxNormThreads = kMaxNormWidth / (2 * kVectorSize);

template <bool kAligned>
using RowSlice = Fp8GroupSlice<2, kAligned>;

template <typename T>
using StoredSlice = RowSlice<true>::Stored<T>;
using SliceValues = RowSlice<true>::Values;

// Shared memory for a block-wide sum. A kernel needs one for each norm that it takes, since no
// barrier follows the reads.
using WarpSums = std::array<float, kMaxNormThreads / kWarpSize>;

template <bool kAligned>
__device__ RowSlice<kAligned> own_slice(int width) {
  return {thread_index() / RowSlice<kAligned>::kLanes, width};
}

__device__ inline int own_row(int row_block) {
  return row_block * static_cast<int>(blockDim.y) + static_cast<int>(threadIdx.y);
}

__device__ inline float sum_over_row(float value, WarpSums& warp_sums) {
  const int threads = block_size();
  value = sum_lanes<8>(value);
#pragma unroll
  for (int bit = 8; bit < kWarpSize; bit *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, bit);
    if (bit < threads) value += other;  // Otherwise that lane has another row.
  }
  if (threads <= kWarpSize) return value;
  if (lane_index() == 0) warp_sums[warp_index()] = value;
  __syncthreads();
  return sum_lanes<kWarpSize>(lane_index() < threads / kWarpSize ? warp_sums[lane_index()] : 0);
}

// The normalised and weighted values, not yet rounded.
template <typename T, typename Weight>
__device__ SliceValues normalize_row(const StoredSlice<T>& x, const StoredSlice<Weight>& weight,
                                     const RmsFormula& formula, WarpSums& warp_sums) {
  SliceValues values{unpack(x[0]), unpack(x[1])};
  const float squares = sum_of_squares(values[0]) + sum_of_squares(values[1]);
  const float inverse_rms = formula.inverse_rms(sum_over_row(squares, warp_sums));
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    const Floats weights = unpack(weight[v]);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      values[v][i] = formula.normalize(values[v][i], inverse_rms, weights[i]);
    }
  }
  return values;
}

template <typename T>
__device__ StoredSlice<T> pack_slice(const SliceValues& values) {
  return {pack<T>(values[0]), pack<T>(values[1])};
}

// Calls body<T, Weight, kAligned>().
template <typename Body>
void with_norm_variant(onepass_dtype dtype, FloatArray weight, const NormPlan& plan, Body body) {
  with_activation_type(dtype, [&]<typename T>() {
    with_constant<false, true>(plan.aligned, [&]<bool kAligned>() {
      if (weight.dtype == ONEPASS_FLOAT32) {
        body.template operator()<T, float, kAligned>();
      } else {
        body.template operator()<T, T, kAligned>();
      }
    });
  });
}

}  // namespace onepass
