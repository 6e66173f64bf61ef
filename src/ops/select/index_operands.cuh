// The query heads, as all kernels that score keys prepare them.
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

// A 16-bit head that kLanes adjacent lanes hold in order. More lanes finish sooner, and fewer take
// fewer instructions in all. The bits are the same.
template <int kLanes>
class HeadPart {
 public:
  // A null `head` gives zeros.
  __device__ explicit HeadPart(const std::byte* head) : exists_(head != nullptr) {
    const auto* own = reinterpret_cast<const Float16*>(head) + lane_index() % kLanes * kChannels;
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      stored_[i] = exists_ ? load_vector(own + i * kVectorSize) : Vector<Float16>{};
  }

  // Rotates and quantises the head, and returns its scale. The whole warp calls this. The head's
  // 16 codes from 16 v on go to place(v).
  template <typename Place>
  __device__ __forceinline__ float quantize(const SelectKeysParams& params, Place place) const {
    const Values values = params.q_dtype == ONEPASS_FLOAT16 ? rotate<Float16>(params.hadamard)
                                                            : rotate<BFloat16>(params.hadamard);
    const GroupScale scaling =
        params.fp8.scale_for(reduce_lanes<kLanes>(largest_magnitude(values), max_or_nan));
    const auto codes =
        std::bit_cast<std::array<uint4, kVectors / 2>>(quantize_e4m3(values, scaling));
#pragma unroll
    for (int i = 0; i < kVectors / 2; ++i)
      store_shared(place(lane_index() % kLanes * (kVectors / 2) + i), codes[i]);
    return scaling.scale;
  }

 private:
  static constexpr int kChannels = kIndexChannels / kLanes;
  static constexpr int kVectors = kChannels / kVectorSize;
  using Values = std::array<Floats, kVectors>;

  template <typename T>
  [[nodiscard]] __device__ __forceinline__ Values rotate(bool hadamard) const {
    Values values;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) values[i] = unpack(Vector<T>{stored_[i].words});
    if (!hadamard || !any_lane(exists_)) return values;
    auto channels = std::bit_cast<std::array<float, kChannels>>(values);
    hadamard_across_lanes(channels);
    values = std::bit_cast<Values>(channels);
#pragma unroll
    for (Floats& vector : values) vector = round_vector<T>(vector);
    return values;
  }

  std::array<Vector<Float16>, kVectors> stored_;
  bool exists_;
};

}  // namespace onepass
