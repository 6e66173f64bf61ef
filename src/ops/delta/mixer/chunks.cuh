// Which chunks of a cluster's sequences a warp takes, and where a chunk's rows are in global
// memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/shared_memory.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/delta/delta_mixer.h"
#include "ops/delta/mixer/plan.h"
#include "runtime/panel.h"

namespace onepass {

// The channels of a head make two *panels*, each as wide as a swizzled row.
inline constexpr int kPanelSteps = kPanelChannels / 16;  // The K steps over a panel.
inline constexpr int kPanels = kDeltaHeadSize / kPanelChannels;

enum class BlockKind : uint8_t { kRecurrence, kIntraChunk, kEpilogue };

// A cluster's shape and its work. Its blocks are ranked in the order of the first three fields.
struct WorkTile {
  int recurrence_blocks;
  int intra_chunk_blocks;
  int epilogue_blocks;
  int head;
  int first_sequence;
  int end_sequence;
  int longest_short;  // Of that range, it takes either the sequences up to this length or the rest.
  bool takes_short;

  [[nodiscard]] __device__ int epilogue_rank() const {
    return recurrence_blocks + intra_chunk_blocks;
  }

  [[nodiscard]] __device__ BlockKind kind_of(int rank) const {
    if (rank < recurrence_blocks) return BlockKind::kRecurrence;
    return epilogue_blocks > 0 && rank == epilogue_rank() ? BlockKind::kEpilogue
                                                          : BlockKind::kIntraChunk;
  }

  [[nodiscard]] __device__ bool takes(const MixerSequence& sequence) const {
    return !sequence.is_skipped() && sequence.length > 0 &&
           (sequence.length <= longest_short) == takes_short;
  }
};

// What the main loops need of a sequence.
struct alignas(16) TakenSequence {
  int start;
  int length;  // 0 if the work tile does not take it.
  int slot;
  int history_slot;  // Of the convolution's pool, or -1 if the sequence starts from nothing.

  [[nodiscard]] __device__ bool has_history() const { return history_slot >= 0; }
};

// A warp's copy of the next few sequences, at the end of shared memory. The caller's tables take
// long to decode, in time and in instructions, so its lanes decode several at once.
class SequenceWindow {
 public:
  // The warp calls this for each of the work tile's sequences in turn.
  __device__ static TakenSequence advance_to(const DeltaMixerParams& params, const WorkTile& work,
                                             int index) {
    if (place(work, index) == 0) [[unlikely]] {
      const int own = lane_index() % kWindowSequences;
      const MixerSequence sequence = params.sequence(min(index + own, work.end_sequence - 1));
      __syncwarp();
      if (lane_index() == own) {
        entries()[own] = {sequence.start, work.takes(sequence) ? sequence.length : 0, sequence.slot,
                          sequence.has_history ? sequence.conv_slot : -1};
      }
      __syncwarp();
    }
    return at(work, index);
  }

  // The sequence to which it last advanced.
  __device__ static TakenSequence at(const WorkTile& work, int index) {
    const TakenSequence own = entries()[place(work, index)];
    return {uniform(own.start), uniform(own.length), uniform(own.slot), uniform(own.history_slot)};
  }

 private:
  static_assert(kWindowBytes == kWindowSequences * sizeof(TakenSequence));

  __device__ static uint32_t place(const WorkTile& work, int index) {
    return static_cast<uint32_t>(index - work.first_sequence) % kWindowSequences;
  }
  __device__ static TakenSequence* entries() {
    return dynamic_shared<TakenSequence>(kPipelineBytes + opaque(warp_index()) * kWindowBytes);
  }
};

// Which of a work tile's chunks a warp takes. The chunks are numbered in order, skipping padding,
// and none holds two sequences.
struct ChunkSlice {
  int first;
  int stride;
};

// One chunk of a sequence, as an iterator over the chunks that a warp takes.
struct Chunk {
  TakenSequence sequence;
  int position;  // Of its first token, in the sequence.
  int step;      // In tokens.

  [[nodiscard]] __device__ Chunk next() const { return {sequence, position + step, step}; }
  [[nodiscard]] __device__ bool exists() const { return position < sequence.length; }
  [[nodiscard]] __device__ bool is_whole() const { return tokens_from(0) >= kChunkTokens; }

  // How many of the sequence's tokens lie from the chunk's `row` on.
  [[nodiscard]] __device__ int tokens_from(int row) const {
    return sequence.length - position - row;
  }

  // The batch's token at `row` of the chunk. The compiler cannot see into the sum, or it would keep
  // a register for each row that a loop adds to it.
  [[nodiscard]] __device__ int token(int row) const {
    return opaque(sequence.start + position + row);
  }

  // The token to prefetch: the one at `row` of the warp's next chunk but one, as if the sequence
  // filled the batch.
  [[nodiscard]] __device__ int later_token(const DeltaParams& layer, int row) const {
    return min(token(row) + 2 * step, layer.tokens - 1);
  }

  [[nodiscard]] __device__ int last_token() const { return sequence.start + sequence.length - 1; }
};

// Calls body(the warp's first chunk) for each sequence in which it has one.
template <typename Body>
__device__ void for_each_sequence(const DeltaMixerParams& params, const WorkTile& work,
                                  ChunkSlice slice, Body body) {
  const int step = slice.stride * kChunkTokens;
  int position = slice.first * kChunkTokens;
  for (int index = work.first_sequence; index < work.end_sequence; ++index) {
    const TakenSequence sequence = SequenceWindow::advance_to(params, work, index);
    if (position < sequence.length) {
      body(Chunk{sequence, position, step});
      position += round_up(sequence.length - position, step);
    }
    position -= round_up(sequence.length, kChunkTokens);
  }
}

// ---- A chunk's rows in global memory ------------------------------------------------------------

// The producers' and the epilogue's loops are compiled twice. With only four warps to a warp
// scheduler, each warp has to cover its own latencies, which takes code without branches. So the
// fast path requires that the rows are aligned, this chunk and the next are whole, and the layer
// has its usual options. The general path takes the rest.
//
// The general path is written for size. A cluster's roles share an instruction cache of about
// 32 KiB, and on short sequences all their code for a sequence's start and end must fit in it too.
enum class Path : uint8_t { kFast, kGeneral };

// A shorter sequence would gain less from the fast path than it costs to fetch that code.
inline constexpr int kShortestFastSequence = 96;

// One head's rows of a tensor, of which a lane takes a few adjacent channels. `Words` is uint2 or
// uint4: the lane's channels of a row, as stored.
template <typename T, typename Words>
class TokenRows {
 public:
  // `channel` is aligned for Words if `first` is.
  __device__ TokenRows(T* first, int64_t stride, int channel)
      : first_(reinterpret_cast<uintptr_t>(first + channel)),
        stride_(opaque(stride * sizeof(T))),
        aligned_((reinterpret_cast<uintptr_t>(first) | stride_) % sizeof(Words) == 0) {}

  [[nodiscard]] __device__ bool aligned() const { return aligned_; }

  // Loads every `kStep`th of the chunk's rows from `first_row` on. Rows outside the sequence repeat
  // its nearest one. Here and below, `bytes` moves along the row.
  template <Path kPath, int kRows, int kStep = 1>
  [[nodiscard]] __device__ std::array<Words, kRows> load(const Chunk& chunk, int first_row,
                                                         int bytes = 0) const {
    const int first = chunk.token(first_row);
    const auto nearest = [&](int i) {
      return at(min(max(first + i * kStep, chunk.sequence.start), chunk.last_token())) + bytes;
    };
    std::array<Words, kRows> rows;
    if constexpr (kPath == Path::kFast) {
      uintptr_t row = at(first);
#pragma unroll
      for (int i = 0; i < kRows; ++i, row += kStep * stride_)
        rows[i] = stream_words(pointer<const Words>(row + bytes));
    } else if (aligned_) [[likely]] {
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows[i] = stream_words(pointer<const Words>(nearest(i)));
    } else {
      // A few rows at a time, shifted in from the end, since all at once would spill.
      constexpr int kBatch = std::min<int>(kRows, 32 / sizeof(Words));
#pragma unroll 1
      for (int row = kRows - round_up(kRows, kBatch); row < kRows; row += kBatch) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const int fresh = i + kBatch - kRows;
          rows[i] = fresh < 0 ? rows[i + kBatch] : gather(pointer<T>(nearest(row + fresh)), 1);
        }
      }
    }
    return rows;
  }

  __device__ void prefetch(int token, int bytes = 0) const {
    prefetch_to_l2(pointer<T>(at(token) + bytes));
  }

  // Does nothing past the sequence's end.
  template <Path kPath>
  __device__ void store(const Vector<T>& vector, const Chunk& chunk, int row, int bytes) const {
    T* destination = pointer<T>(at(chunk.sequence.start + chunk.position + row) + bytes);
    if (kPath == Path::kGeneral && chunk.tokens_from(row) <= 0) return;
    if (kPath == Path::kFast || aligned_) [[likely]] {
      store_vector(destination, vector);
    } else {
      store_vector<false>(destination, vector);
    }
  }

  // Packs elements that lie `stride` apart.
  __device__ static Words gather(const T* source, int64_t stride) {
    const auto word = [&](int i) {
      if constexpr (sizeof(T) == sizeof(uint32_t)) {
        return bits_of(source[i * stride]);
      } else {
        return source[2 * i * stride].bits | uint32_t{source[(2 * i + 1) * stride].bits} << 16;
      }
    };
    if constexpr (sizeof(Words) == sizeof(uint2)) {
      return {word(0), word(1)};
    } else {
      return {word(0), word(1), word(2), word(3)};
    }
  }

 private:
  // Addresses are integers: the compiler rearranges pointers until they spill.
  [[nodiscard]] __device__ uintptr_t at(uint32_t token) const { return first_ + token * stride_; }

  template <typename Element>
  __device__ static Element* pointer(uintptr_t address) {
    return reinterpret_cast<Element*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  uintptr_t first_;
  uint64_t stride_;  // In bytes.
  bool aligned_;
};

}  // namespace onepass
