// The rounding of a state into a bfloat16 pool.
//
// One step often changes a state by less than half an ulp, and rounding to nearest would undo every
// such step. So the rounding is stochastic, which is right on average. Its noise comes from the
// state and the token, so the same call gives the same bits.
#pragma once

#include <cmath>
#include <cstdint>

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

  ONEPASS_INLINE BFloat16 operator()(float state, int key, int value) const {
    // Steps of the golden ratio spread the elements' noise evenly.
    const uint32_t noise = phase_ + static_cast<uint32_t>(key * kDeltaHeadSize + value) * kGolden;
    const uint32_t bits = bits_of(state) + (std::isnan(state) ? 0 : noise >> 16);
    return {static_cast<uint16_t>(bits >> 16)};
  }

 private:
  static constexpr uint32_t kGolden = 0x9E3779B9;

  ONEPASS_INLINE static uint32_t mix(uint32_t word) { return (word ^ word >> 15) * kGolden; }

  uint32_t phase_;
};

}  // namespace onepass
