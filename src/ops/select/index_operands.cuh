// The keys and the query heads, as both kernels that score them find and prepare them.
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

// This stands in for the keys and scales of a bad page, so that no token that sees one gets a list.
// Set bits are NaN in every format. Nothing writes it, but StoredKey has no constant form.
// NOLINTNEXTLINE(*-throwing-static-initialization,*-non-const-global-variables)
alignas(16) static __device__ std::array<uint32_t, kIndexChannels / 2> nan_key = [] {
  std::array<uint32_t, kIndexChannels / 2> words{};
  words.fill(UINT32_MAX);
  return words;
}();

static __device__ StoredKey find_key(const SelectKeysParams& params, int request, int pool) {
  const StoredKey key = params.cache.key(request, pool);
  if (key.channels != nullptr) [[likely]]
    return key;
  params.cache.report_page(request, pool, params.log);
  return {reinterpret_cast<std::byte*>(&nan_key), reinterpret_cast<float*>(&nan_key)};
}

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
