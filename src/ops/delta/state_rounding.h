// The rounding of a state into a 16-bit pool.
//
// One step often changes a state by less than half an ulp, and rounding to nearest would undo every
// such step. So the rounding is stochastic, which is right on average. Its noise comes from the
// state and the token, so the same call gives the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "math/rounding.h"
#include "ops/delta/delta.h"

namespace onepass {

// A *strip* is all keys of this many values, which is what a warp of either kernel holds.
inline constexpr int kStripValues = 16;

class StateRounding {
 public:
  // `checksum` is the wrapping sum of the bits of a strip, and of some of the last token's query.
  // Noise that never changed would keep an element that once rounded back there for ever.
  ONEPASS_INLINE explicit StateRounding(uint32_t checksum) : phase_(mix(mix(checksum))) {}

  template <typename State>
  [[nodiscard]] ONEPASS_INLINE State to(float state, int key, int value) const {
    // Steps of the golden ratio spread the elements' noise evenly.
    const uint32_t noise = phase_ + static_cast<uint32_t>(key * kDeltaHeadSize + value) * kGolden;
    return {static_cast<uint16_t>(std::is_same_v<State, Float16> ? float16_bits(state, noise)
                                                                 : bfloat16_bits(state, noise))};
  }

 private:
  static constexpr uint32_t kGolden = 0x9E3779B9;

  ONEPASS_INLINE static uint32_t bfloat16_bits(float state, uint32_t noise) {
    return (bits_of(state) + (std::isnan(state) ? 0 : noise >> 16)) >> 16;
  }

  // What rounds past the largest number becomes infinite, since that number would pass for a state.
  ONEPASS_INLINE static uint32_t float16_bits(float state, uint32_t noise) {
#ifdef __CUDA_ARCH__
    // Otherwise the signs of a whole strip leave a kernel's loop over slots, and are spilled.
    asm volatile("" : "+f"(state));
#endif
    constexpr int kDropped = 23 - 10;
    constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;
    // The subnormals spread over the binade under the smallest normal number. Its exponent becomes
    // their field of 0, so they round as the others do, and a decay takes them all the way to zero.
    const float magnitude = std::fmax(std::fabs(state), std::fma(std::fabs(state), 0.5F, 0x1p-15F));
    const uint32_t fields = (bits_of(magnitude) - kRebias + (noise >> (32 - kDropped))) >> kDropped;
    return (bits_of(state) >> 16 & 0x8000) |
           std::min(fields, std::isnan(state) ? 0x7FFFU : 0x7C00U);
  }

  ONEPASS_INLINE static uint32_t mix(uint32_t word) { return (word ^ word >> 15) * kGolden; }

  uint32_t phase_;
};

}  // namespace onepass
