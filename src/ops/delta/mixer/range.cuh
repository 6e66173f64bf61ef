// The numerical range of the mixer's operands, and how it keeps float16 ones within theirs.
//
// The recurrence is the same with k / m, v / m and beta * m^2, and it is linear in q and in each
// value's row of the transposed state. So a chunk divides its keys by the longest, if that is above
// 1, and its queries by a power of two, and the scan gives each row of the state a power of two, s.
// With c = kGain, the products then take these operands:
//
//   keys, queries   c * k, c * q         state    s * S
//   solve           c * solve            errors   s / c * (v - S k)
//   mix             c^2 * mix            updates  s / c * U
//
// The output arrives as s * c * o. It stays scaled until the output warps have it in float32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "math/rounding.h"

namespace onepass {

// With kBounded, the layer's options rule out strong decays and writes, and the kernel has no code
// for them. Where both kinds of kernel can take a chunk, they give the same bits.
enum class MixerRange : uint8_t { kBounded, kAny };

// The log decay of a run, in base 2, up to which PanelDecay takes it. That leaves 2^62 of
// bfloat16's range on either side for the keys and queries themselves.
inline constexpr float kStrongestModerateRun = -64;

template <typename T>
inline constexpr bool kIsScaled = std::is_same_v<T, Float16>;

// It shares float16's range evenly between the decay of a key and the size of an update.
inline constexpr float kGain = 0x1p7F;

struct ChunkRange {
  float value_scale;  // 1 / m
  float query_unit;   // What the queries were divided by.
};

// Both take positive normal numbers.
__device__ inline float power_of_two_below(float x) { return float_of(bits_of(x) & 0x7F800000); }
__device__ inline float inverse_power_of_two(float x) { return float_of(0x7F000000 - bits_of(x)); }

}  // namespace onepass
