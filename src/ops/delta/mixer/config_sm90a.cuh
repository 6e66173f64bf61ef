// What the roles of the mixer's kernel share: their registers, the scaling of operands, and the
// layout of shared memory. mixer_sm90a.cu has the table of barriers.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "device/pipeline_sm90.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "math/rounding.h"
#include "ops/delta/mixer/chunks.cuh"
#include "ops/delta/state_rounding.h"

namespace onepass {

// A thread's registers in each role. Those of a block's four warpgroups add up to at most 512.
inline constexpr int kProducerRegisters = 104;
inline constexpr int kIntraChunkRegisters = 152;
inline constexpr int kStateRegisters = 152;
inline constexpr int kEpilogueRegisters = 104;

// Each of two recurrence blocks has a lone state warpgroup, and two for the epilogue. Those of an
// epilogue block have as many.
inline constexpr int kLoneStateRegisters = 184;
inline constexpr int kPairedEpilogueRegisters = 112;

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

inline constexpr int kStateWarps = kPanels * kWarpgroupWarps;  // Of a cluster.
inline constexpr int kWarpPairs = kWarpgroupWarps;

// A single recurrence block has a shorter ring, and stages states in the rest of the slots.
inline constexpr int kRecurrenceSlots = 6;
inline constexpr int kSingleRecurrenceSlots = 4;
inline constexpr int kStripBytes = kStripValues * kDeltaHeadSize * sizeof(float);

__device__ inline int recurrence_slots(const WorkTile& work) {
  return work.recurrence_blocks == 1 ? kSingleRecurrenceSlots : kRecurrenceSlots;
}

// The first condition lets a chunk become sendable only after its slot's previous chunk was sent.
// The second gives each slot to one block's epilogue, where two recurrence blocks take turns.
static_assert(kRecurrenceSlots <= kIntraChunkSlots && kRecurrenceSlots % 2 == 0);

// A kernel parameter. The map is unset if the layout is kNone.
struct StagedPool {
  CUtensorMap map;
  StagedLayout layout;
};

struct alignas(16) WarpScratch : std::array<std::byte, 3072> {};

struct IntraChunkMemory {
  std::array<WyFactors, kIntraChunkSlots> slots;
  std::array<std::array<WarpScratch, kPanels>, kWarpPairs> scratch;
  std::array<uint64_t, kIntraChunkSlots> full;
  std::array<uint64_t, kIntraChunkSlots> sendable;
  std::array<uint64_t, kIntraChunkSlots> empty;
};

struct RecurrenceMemory {
  struct alignas(1024) Slot {
    std::array<Panel, kPanels> values;  // The output replaces them.
    WyFactors factors;
    std::array<BFloat16, kDeltaHeadSize> output_units;  // Powers of two; see above.

    // A warp's 16 values of one subchunk, transposed.
    [[nodiscard]] __device__ SharedAddress value_tile(int first_value, int subchunk) const {
      return shared_address(&values) + blocks_across<kChunkTokens>(0, first_value) +
             subchunk * kSubchunkTokens * 128;
    }

    [[nodiscard]] __device__ ChunkOperands load_values(int first_value) const {
      return {load_fragment_a_transposed(value_tile(first_value, 0)),
              load_fragment_a_transposed(value_tile(first_value, 1))};
    }
  };

  std::array<Slot, kRecurrenceSlots> slots;
  std::array<uint64_t, kRecurrenceSlots> full;
  std::array<uint64_t, kRecurrenceSlots> output_full;
  std::array<uint64_t, kRecurrenceSlots> empty;
  std::array<uint64_t, kStateWarps> strip_full;

  static constexpr int kStagingOffset = kSingleRecurrenceSlots * sizeof(Slot);
  static_assert(kStagingOffset + kStateWarps * kStripBytes <= sizeof(slots));
};

static_assert(std::max(sizeof(IntraChunkMemory), sizeof(RecurrenceMemory)) == kPipelineBytes);

__device__ inline IntraChunkMemory& intra_chunk_memory() {
  return *dynamic_shared<IntraChunkMemory>();
}
__device__ inline RecurrenceMemory& recurrence_memory() {
  return *dynamic_shared<RecurrenceMemory>();
}

}  // namespace onepass
