// What the mixer's plans and kernels agree on, for every GPU.
#pragma once

#include <cstdint>

#include "core/formats.h"
#include "onepass/core.h"

namespace onepass {

// The tokens of a chunk make two subchunks, and those of a subchunk two *runs*.
inline constexpr int kChunkTokens = 32;
inline constexpr int kSubchunkTokens = 16;
inline constexpr int kSubchunks = kChunkTokens / kSubchunkTokens;
inline constexpr int kRunTokens = kSubchunkTokens / 2;

inline constexpr int kWyFactorsBytes = 29312;  // Of one chunk and head.

// A decay is *moderate* while no run's log decay, in base 2, is below this. That leaves 2^62 of
// bfloat16's range on either side for the keys and queries themselves.
inline constexpr float kStrongestModerateRun = -64;

// The instances of the intra-chunk stage. Where the first and the last can both take a chunk, they
// give the same bits.
enum class MixerRange : uint8_t {
  kBounded,  // For bfloat16 layers whose options rule out strong decays and writes that overshoot.
  kScalarGate,  // For those that rule out such writes, and have one decay for all channels.
  kAny,         // Has code for every case.
};

// Calls body<T, kRange>().
template <typename Body>
void with_instance(onepass_dtype dtype, MixerRange range, Body body) {
  if (range == MixerRange::kBounded) {
    body.template operator()<BFloat16, MixerRange::kBounded>();
  } else if (range == MixerRange::kScalarGate) {
    body.template operator()<BFloat16, MixerRange::kScalarGate>();
  } else if (dtype == ONEPASS_BFLOAT16) {
    body.template operator()<BFloat16, MixerRange::kAny>();
  } else {
    body.template operator()<Float16, MixerRange::kAny>();
  }
}

}  // namespace onepass
