// The query heads, as both kernels that score keys prepare them.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "device/fp8_quantize.cuh"
#include "device/shared_memory.cuh"
#include "ops/select/hadamard.cuh"
#include "ops/select/select_keys.h"

namespace onepass {

inline constexpr int kHeadLanes = 8;

// Rotates and quantises a 16-bit head, or zeros if `head` is null, and returns its scale. The whole
// warp calls this. Each of kHeadLanes adjacent lanes stores its 16 codes to `destination`.
__device__ __forceinline__ float quantize_head(const SelectKeysParams& params,
                                               const std::byte* head, SharedAddress destination) {
  const bool is_float16 = params.q_dtype == ONEPASS_FLOAT16;
  const auto* row = reinterpret_cast<const Float16*>(head);
  const int first = lane_index() % kHeadLanes * 2 * kVectorSize;
  std::array<Floats, 2> values;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Vector<Float16> stored =
        row != nullptr ? load_vector(row + first + i * kVectorSize) : Vector<Float16>{};
    values[i] = is_float16 ? unpack(stored) : unpack(Vector<BFloat16>{stored.words});
  }
  if (params.hadamard && any_lane(row != nullptr)) {
    auto channels = std::bit_cast<std::array<float, 2 * kVectorSize>>(values);
    hadamard_across_lanes(channels);
    values = std::bit_cast<std::array<Floats, 2>>(channels);
#pragma unroll
    for (Floats& half : values)
      half = is_float16 ? round_vector<Float16>(half) : round_vector<BFloat16>(half);
  }
  const GroupScale scaling =
      params.fp8.scale_for(reduce_lanes<kHeadLanes>(largest_magnitude(values), max_or_nan));
  const auto [low, high] = quantize_e4m3(values, scaling);
  store_shared(destination, uint4{low.x, low.y, high.x, high.y});
  return scaling.scale;
}

}  // namespace onepass
