// What the mixer's stages hand to each other: the scaling of a chunk's operands, and their layout
// in shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "device/mma_results.cuh"
#include "device/swizzle.cuh"
#include "math/rounding.h"
#include "ops/delta/mixer/chunks.cuh"
#include "ops/delta/state_rounding.h"

namespace onepass {

// Log decays are in base 2. They are stored as float16 times this scale, which resolves the weakest
// to 2^-32.
inline constexpr float kDecayScale = 256;

// The strongest log decay that float16 then holds. Its factor is 0 in float32, as is that of any
// stronger one.
inline constexpr float kStrongestDecay = -255;

// ---- float16's range control --------------------------------------------------------------------
//
// The recurrence is the same with k / m, v / m and beta * m^2, and it is linear in q and in each
// value's row of the transposed state. So a chunk divides its keys by the longest, if that is above
// 1, and its queries by a power of two, and the state warps give each row of the state a power of
// two, s. With c = kGain, the products then take these operands:
//
//   keys, queries   c * k, c * q         state    s * S
//   solve           c * solve            errors   s / c * (v - S k)
//   mix             c^2 * mix            updates  s / c * U
//
// The output arrives as s * c * o. It stays scaled until the epilogue has it in float32.

template <typename T>
inline constexpr bool kIsScaled = std::is_same_v<T, Float16>;

// This gain divides float16's range evenly between the decay of a key and the size of an update.
inline constexpr float kGain = 0x1p7F;

struct ChunkRange {
  float value_scale;  // 1 / m
  float query_unit;   // What the queries were divided by.
};

// Both functions take positive normal numbers.
__device__ inline float power_of_two_below(float x) { return float_of(bits_of(x) & 0x7F800000); }
__device__ inline float inverse_power_of_two(float x) { return float_of(0x7F000000 - bits_of(x)); }

// ---- Shared memory ------------------------------------------------------------------------------

// 16-bit, swizzled, with a row for each token.
using Panel = std::array<std::byte, size_t{kChunkTokens} * kPanelChannels * 2>;
using ChannelFloats = std::array<float, kDeltaHeadSize>;
using TokenFloats = std::array<float, kChunkTokens>;
using ChunkOperands = std::array<FragmentA, kSubchunks>;  // With a column for each token.

// The WY factors: all that one chunk of one head contributes without knowing the state. They are
// made in place from the inputs. G is the running sum of the log decay, and G_end its total over
// the chunk.
struct alignas(128) WyFactors {
  struct Channels {
    Panel keys;          // k * 2^G; at first, k before its norm.
    Panel queries;       // scale * q * 2^G; at first, q before its norm.
    Panel written_keys;  // k * 2^(G_end - G); at first, the log decays.
  };

  struct Tokens {
    std::array<TokenFloats, 2> squares;  // Of q and k.
    std::array<TokenFloats, 2> scales;   // Of q and k, for a sequential chunk.
    TokenFloats strengths;               // Likewise.
  };

  std::array<Channels, kPanels> panels;
  union {
    Tokens tokens;
    Panel triangles;  // `solve` beside `mix`.
  };
  ChannelFloats decay;  // 2^G_end
  ChunkRange range;
  bool is_sequential;  // The panels keep the inputs, and the recurrence takes a token at a time.

  // Within 16 keys, the four that a lane of an accumulator holds are stored together.
  __device__ static int decay_index(int key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
  }

  [[nodiscard]] __device__ Quad decays_of(int step) const {
    return load_quad(&decay[step * 16 + lane_index() % 4 * 4]);
  }
};

static_assert(sizeof(WyFactors) == kWyFactorsBytes);

// Of each warp of the intra-chunk stage.
struct alignas(16) WarpScratch : std::array<std::byte, 3072> {};

// A chunk's v, and then its output before the norm.
struct ValuePanels : std::array<Panel, kPanels> {
  // A state warp's 16 values of one subchunk, transposed.
  [[nodiscard]] __device__ SharedAddress tile(int first_value, int subchunk) const {
    return shared_address(this) + blocks_across<kChunkTokens>(0, first_value) +
           subchunk * kSubchunkTokens * 128;
  }

  [[nodiscard]] __device__ ChunkOperands load(int first_value) const {
    return {load_fragment_a_transposed(tile(first_value, 0)),
            load_fragment_a_transposed(tile(first_value, 1))};
  }

  __device__ void store(int first_value, const ChunkOperands& strip) const {
#pragma unroll
    for (int subchunk = 0; subchunk < kSubchunks; ++subchunk)
      store_fragment_a_transposed(tile(first_value, subchunk), strip[subchunk]);
  }
};

// What float16's output is to be multiplied by: a power of two for each value. See above.
using OutputUnits = std::array<BFloat16, kDeltaHeadSize>;

// All that the state warps need for one chunk, and all that they make of it.
struct alignas(1024) RecurrenceSlot {
  ValuePanels values;
  WyFactors factors;
  OutputUnits output_units;
};

// A state warp holds a strip: all keys of 16 values.
inline constexpr int kStateWarps = kDeltaHeadSize / kStripValues;

}  // namespace onepass
