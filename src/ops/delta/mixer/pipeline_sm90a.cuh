// What the stages of the mixer's pipeline share: its buffers and barriers. docs/delta.md has the
// picture.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/pipeline_sm90.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/delta/mixer/chunks.cuh"
#include "ops/delta/mixer/range.cuh"

namespace onepass {

// Log decays are in base 2. They travel as float16 times this, which resolves the weakest to 2^-32.
inline constexpr float kDecayScale = 256;

// The strongest that float16 then holds. Its factor is 0 in float32, as that of any stronger one.
inline constexpr float kStrongestDecay = -255;

// 16-bit, swizzled, with a row for each token.
using Panel = std::array<std::byte, size_t{kChunkTokens} * kPanelChannels * 2>;
using ChannelFloats = std::array<float, kDeltaHeadSize>;
using TokenFloats = std::array<float, kChunkTokens>;
using ChunkOperands = std::array<FragmentA, kBlocks>;  // With a column for each token.

// What one chunk of one head contributes that does not depend on the state, made in place from the
// inputs. G is the running sum of the log decay, and G_end its total over the chunk.
struct alignas(128) ChunkFactors {
  struct Channels {
    Panel keys;          // k * 2^G; at first, k before its norm.
    Panel queries;       // scale * q * 2^G; at first, q before its norm.
    Panel written_keys;  // k * 2^(G_end - G); at first, the log decays.
  };

  struct Tokens {
    std::array<TokenFloats, 2> squares;  // Of q and k.
    std::array<TokenFloats, 2> scales;   // Of q and k. These and the next are for scan_tokens.
    TokenFloats strengths;
  };

  std::array<Channels, kPanels> panels;
  union {
    Tokens tokens;
    Panel triangles;  // `solve` beside `mix`.
  };
  ChannelFloats decay;  // 2^G_end
  ChunkRange range;
  bool is_raw;  // The panels stay as they were at first, for scan_tokens.

  // Within 16 keys, the four that a lane of an accumulator holds are stored together.
  __device__ static int decay_place(int key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
  }
};

inline constexpr int kPreparerSlots = 7;
inline constexpr int kScannerSlots = 6;
inline constexpr int kStateWarps = kPanels * kWarpgroupWarps;  // Of a cluster.
inline constexpr int kFactorTeams = kWarpgroupWarps;

// So that a chunk is wanted only after its slot's previous one was sent, and that where two
// scanners take turns at the output, a slot's is always the same one's.
static_assert(kScannerSlots <= kPreparerSlots && kScannerSlots % 2 == 0);

struct alignas(16) FactorScratch : std::array<std::byte, 3072> {};

struct PreparerMemory {
  std::array<ChunkFactors, kPreparerSlots> slots;
  std::array<std::array<FactorScratch, kPanels>, kFactorTeams> scratch;
  std::array<uint64_t, kPreparerSlots> filled;     // The input warps are done.
  std::array<uint64_t, kPreparerSlots> wanted;     // The factors are done; the scanners have room.
  std::array<uint64_t, kPreparerSlots> delivered;  // They have it.
};

struct ScannerMemory {
  struct alignas(1024) Slot {
    std::array<Panel, kPanels> values;  // The output replaces them.
    ChunkFactors factors;
    std::array<BFloat16, kDeltaHeadSize> output_units;  // Powers of two; see range.cuh.

    // A warp's 16 values of one block, transposed.
    [[nodiscard]] __device__ SharedAddress value_tile(int first_value, int block) const {
      return shared_address(&values) + blocks_across<kChunkTokens>(0, first_value) +
             block * kBlockTokens * 128;
    }

    [[nodiscard]] __device__ ChunkOperands load_values(int first_value) const {
      return {load_fragment_a_transposed(value_tile(first_value, 0)),
              load_fragment_a_transposed(value_tile(first_value, 1))};
    }
  };

  std::array<Slot, kScannerSlots> slots;
  std::array<uint64_t, kScannerSlots> filled;   // The factors and this block's values are in.
  std::array<uint64_t, kScannerSlots> scanned;  // The output is in, here and in the other scanner.
  std::array<uint64_t, kScannerSlots> stored;   // The output warps are done with it.
};

static_assert(sizeof(PreparerMemory) <= kMaxSharedBytes &&
              sizeof(ScannerMemory) <= kMaxSharedBytes);

__device__ inline PreparerMemory& preparer_memory() { return *dynamic_shared<PreparerMemory>(); }
__device__ inline ScannerMemory& scanner_memory() { return *dynamic_shared<ScannerMemory>(); }

}  // namespace onepass
