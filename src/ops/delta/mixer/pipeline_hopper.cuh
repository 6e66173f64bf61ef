// What the stages of the mixer's pipeline share: its buffers, its barriers and the order of its
// chunks. docs/delta.md has the picture.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/swizzle.cuh"
#include "device/tma_hopper.cuh"
#include "device/wgmma_hopper.cuh"
#include "ops/delta/delta_mixer.h"

namespace onepass {

inline constexpr int kChunkTokens = 32;
inline constexpr int kBlockTokens = 16;
inline constexpr int kBlocks = kChunkTokens / kBlockTokens;
inline constexpr int kRunTokens = kBlockTokens / 2;
inline constexpr int kPanelChannels = 64;
inline constexpr int kPanels = kDeltaHeadSize / kPanelChannels;

// Log decays are in base 2. Over a run, the strongest spans 2^112, which leaves float room for the
// keys themselves.
inline constexpr float kStrongestDecay = -14;

// They travel as float16 times this, which keeps the weakest out of the denormals.
inline constexpr float kDecayScale = 1024;

// 16-bit, swizzled, with a row for each token.
using Panel = std::array<std::byte, size_t{kChunkTokens} * kPanelChannels * 2>;
using ChannelFloats = std::array<float, kDeltaHeadSize>;
using TokenFloats = std::array<float, kChunkTokens>;

// What the input warps leave for the factor warp besides their panels.
struct ChunkSums {
  std::array<ChannelFloats, kChunkTokens / kRunTokens> run_decays;
  std::array<std::array<TokenFloats, kPanels>, 2> squares;  // Of q and k.
  TokenFloats beta;
};

// What one chunk of one head contributes that does not depend on the state, made in place from the
// inputs. G is the running sum of the log decay, and G_end its total over the chunk.
struct alignas(128) ChunkFactors {
  struct Channels {
    Panel keys;          // k * 2^G; at first, k before its norm.
    Panel queries;       // scale * q * 2^G; at first, q before its norm.
    Panel written_keys;  // k * 2^(G_end - G); at first, the log decays.
  };

  std::array<Channels, kPanels> panels;
  union {
    ChunkSums sums;
    Panel triangles;  // `solve` beside `mix`.
  };
  ChannelFloats decay;  // 2^G_end

  // Within 16 keys, the four that a lane of an accumulator holds are stored together.
  __device__ static int decay_place(int key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
  }
};

// Goes round a ring of buffers, `stride` slots at a time.
class RingCursor {
 public:
  // `first` and `stride` are below `slots`.
  __device__ RingCursor(int slots, int first, int stride)
      : slots_(slots), stride_(stride), slot_(first) {}

  __device__ void advance() {
    slot_ += stride_;
    if (slot_ >= slots_) slot_ -= slots_, phase_ ^= 1;
  }

  [[nodiscard]] __device__ int slot() const { return slot_; }
  [[nodiscard]] __device__ int phase() const { return phase_; }

 private:
  int slots_;
  int stride_;
  int slot_;
  int phase_ = 0;
};

// A barrier for each slot of a ring.
class RingBarriers {
 public:
  template <size_t kSlots>
  __device__ explicit RingBarriers(const std::array<uint64_t, kSlots>& words)
      : first_(shared_address(&words)) {}

  __device__ TransferBarrier operator[](int slot) const {
    return {first_ + slot * static_cast<uint32_t>(sizeof(uint64_t))};
  }

  __device__ void wait(const RingCursor& ring) const { (*this)[ring.slot()].wait(ring.phase()); }

  // Waits for the slot's previous use, if it had one.
  __device__ void wait_for_previous(const RingCursor& ring) const {
    (*this)[ring.slot()].wait(ring.phase() ^ 1);
  }

  // The whole warp calls this once its stores are done.
  __device__ void arrive_as_warp(const RingCursor& ring) const {
    __syncwarp();
    if (lane_index() == 0) (*this)[ring.slot()].arrive();
  }

 private:
  SharedAddress first_;
};

inline constexpr int kPreparerSlots = 7;
inline constexpr int kScannerSlots = 6;
inline constexpr int kStateWarps = kPanels * kWarpgroupWarps;  // Of a cluster.

// A waiter tells phases apart only by their lowest bit, so none may miss one.
static_assert(kScannerSlots <= kPreparerSlots && kScannerSlots % 2 == 0);

struct PreparerMemory {
  std::array<ChunkFactors, kPreparerSlots> slots;
  std::array<uint64_t, kPreparerSlots> filled;     // The input warps are done.
  std::array<uint64_t, kPreparerSlots> wanted;     // The scanners have room for the chunk.
  std::array<uint64_t, kPreparerSlots> delivered;  // They have it.
};

struct ScannerMemory {
  struct alignas(1024) Slot {
    std::array<Panel, kPanels> values;  // The output replaces them.
    ChunkFactors factors;
  };

  std::array<Slot, kScannerSlots> slots;
  std::array<uint64_t, kScannerSlots> filled;   // The factors and this block's values are in.
  std::array<uint64_t, kScannerSlots> scanned;  // The output is in, here and in the other scanner.
  std::array<uint64_t, kScannerSlots> stored;   // The output warps are done with it.
};

__device__ inline PreparerMemory& preparer_memory() { return *dynamic_shared<PreparerMemory>(); }
__device__ inline ScannerMemory& scanner_memory() { return *dynamic_shared<ScannerMemory>(); }

// A cluster's blocks, scanners first, and its work.
struct Share {
  int scanners;
  int preparers;
  int head;
  int first_sequence;
  int end_sequence;
};

// Which of a share's chunks a warp takes. They are numbered in order, skipping padding, and none
// holds two sequences.
struct Turns {
  int first;
  int stride;
};

// One chunk of a sequence, on the way through those that a warp takes.
struct Chunk {
  MixerSequence sequence;
  int position;  // Of its first token, in the sequence.
  int step;      // In tokens.

  [[nodiscard]] __device__ Chunk next() const { return {sequence, position + step, step}; }
  [[nodiscard]] __device__ bool exists() const { return position < sequence.length; }

  // How many of the sequence's tokens lie from the chunk's `row` on.
  [[nodiscard]] __device__ int tokens_from(int row) const {
    return sequence.length - position - row;
  }

  // The batch's token at `row` of the chunk.
  [[nodiscard]] __device__ int token(int row) const { return sequence.start + position + row; }

  // The same, or the nearest one in the sequence.
  [[nodiscard]] __device__ int nearest_token(int row) const {
    return sequence.start + min(max(position + row, 0), sequence.length - 1);
  }

  // A token to prefetch: the one at `row` two turns on, were the sequence to fill the batch.
  [[nodiscard]] __device__ int later_token(const DeltaParams& layer, int row) const {
    return min(token(row) + AHEAD * step, layer.tokens - 1);
  }
};

// Calls body(the warp's first chunk) for each sequence in which it has one.
template <typename Body>
__device__ void for_each_sequence(const DeltaMixerParams& params, const Share& share, Turns turns,
                                  Body body) {
  const int step = turns.stride * kChunkTokens;
  int position = turns.first * kChunkTokens;
  for (int index = share.first_sequence; index < share.end_sequence; ++index) {
    const MixerSequence sequence = params.sequence(index);
    if (sequence.is_padding()) continue;
    if (position < sequence.length) {
      body(Chunk{sequence, position, step});
      position += round_up(sequence.length - position, step);
    }
    position -= round_up(sequence.length, kChunkTokens);
  }
}

// One head's rows of a tensor, from some channel on.
template <typename T>
class TokenRows {
 public:
  // A lane accesses `vector_bytes` of a row at once where it can.
  __device__ TokenRows(T* first, int64_t stride, int vector_bytes)
      : first_(first),
        stride_(stride),
        narrow_bytes_(static_cast<uint32_t>(stride * sizeof(T))),
        plain_((reinterpret_cast<uintptr_t>(first) | narrow_bytes_) % vector_bytes == 0 &&
               narrow_bytes_ == stride * sizeof(T)) {}

  // Whether the rows are aligned for that, and under 4 GiB apart.
  [[nodiscard]] __device__ bool plain() const { return plain_; }

  [[nodiscard]] __device__ T* at(uint32_t token) const { return first_ + token * stride_; }

  // For plain rows, in one instruction each: a token's row, and the one `count` after a row.
  [[nodiscard]] __device__ T* plain_at(uint32_t token) const { return after(first_, token); }

  [[nodiscard]] __device__ T* after(T* row, uint32_t count) const {
    T* later;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(later) : "r"(narrow_bytes_), "r"(count), "l"(row));
    return later;
  }

 private:
  T* first_;
  int64_t stride_;
  uint32_t narrow_bytes_;
  bool plain_;
};

}  // namespace onepass
