// Lets the last of the tokens that name a slot store its row, with no workspace and no second pass.
//
// A block has a token for each warp. It puts their slots in a hash table in shared memory, and
// looks up those of all later tokens. A launch takes so few tokens, and a block so many of them,
// that this is one batch of loads for each thread. Later launches simply overwrite.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "device/warp.cuh"
#include "ops/attention/sparse/sparse_append.h"

namespace onepass {

// The tokens of one launch.
struct TokenRun {
  static constexpr int kSlotsPerThread = 8;
  static constexpr int kFewestWarps = 4;
  static constexpr int kMostWarps = 32;
  static constexpr int kMostTokens = kMostWarps * kWarpSize * kSlotsPerThread;

  int first;
  int end;

  [[nodiscard]] int warps_per_block() const {
    return std::max(ceil_div(end - first, kWarpSize * kSlotsPerThread), kFewestWarps);
  }
  [[nodiscard]] int blocks() const { return ceil_div(end - first, warps_per_block()); }
};

class LastWriters {
 public:
  // Starts the loads. `block` counts those of the run.
  __device__ LastWriters(const SparseAppendParams& params, TokenRun run, int block)
      : params_(params), first_(run.first + block * warps()), end_(run.end) {
    own_ = own_token() < end_ ? params.slots.at(own_token()) : -1;
#pragma unroll
    for (int i = 0; i < TokenRun::kSlotsPerThread; ++i) {
      const void* slot = params.slots.address(later_token(i));
      low_words_[i] = later_token(i) < end_ ? *static_cast<const int32_t*>(slot) : -1;
    }
  }

  // It may lie beyond the run.
  [[nodiscard]] __device__ int own_token() const { return first_ + warp_index(); }

  // Returns the slot that the warp must store its row in, or -1. The whole block calls this once.
  [[nodiscard]] __device__ int own_slot() const {
    __shared__ Table table;  // NOLINT(bugprone-dynamic-static-initializers): it has none.
#pragma unroll 1
    for (int place = thread_index(); place < kPlaces; place += block_size())
      table[place] = {.slot = kFree, .last_token = 0};
    __syncthreads();

    const bool has_row = params_.cache.contains(own_);
    const auto slot = static_cast<int>(own_);
    int own_place = 0;
    if (lane_index() == 0 && has_row) own_place = insert(table, slot, own_token());
    if (lane_index() == 0 && !has_row && own_ != -1)
      params_.log.report(SparseAppendRule::kSlot, own_token(), own_);
    __syncthreads();

    note_later_writers(table);
    __syncthreads();
    return table[uniform(own_place)].last_token == own_token() && has_row ? slot : -1;
  }

 private:
  // The table is so sparse that most slots find their home free.
  static constexpr int kPlaceBits = 9;
  static constexpr int kPlaces = 1 << kPlaceBits;
  static constexpr int kFree = -1;

  struct alignas(8) Entry {
    int slot;
    int last_token;
  };
  using Table = std::array<Entry, kPlaces>;

  __device__ static int warps() { return block_size() / kWarpSize; }

  [[nodiscard]] __device__ int later_token(int i) const {
    return first_ + warps() + i * block_size() + thread_index();
  }

  __device__ static int home_of(int slot) {
    return static_cast<int>(static_cast<uint32_t>(slot) * 0x9E3779B1 >> (32 - kPlaceBits));
  }
  __device__ static int after(int place) { return (place + 1) & (kPlaces - 1); }

  __device__ static int insert(Table& table, int slot, int token) {
#pragma unroll 1
    for (int place = home_of(slot);; place = after(place)) {
      const int held = atomicCAS(&table[place].slot, kFree, slot);
      if (held != kFree && held != slot) continue;
      atomicMax(&table[place].last_token, token);
      return place;
    }
  }

  // A slot's low word rules out nearly all of them. Only the others are read in full.
  __device__ void note_later_writers(Table& table) const {
    uint32_t suspects = 0;
#pragma unroll
    for (int i = 0; i < TokenRun::kSlotsPerThread; ++i) {
      if (low_words_[i] >= 0 && table[home_of(low_words_[i])].slot != kFree) suspects |= 1U << i;
    }
    while (suspects != 0) {
      const int token = later_token(pop_lowest_bit(suspects));
      const int64_t slot = params_.slots.at(token);
#pragma unroll 1
      for (int place = home_of(static_cast<int>(slot)); table[place].slot != kFree;
           place = after(place)) {
        if (table[place].slot == slot) atomicMax(&table[place].last_token, token);
      }
    }
  }

  const SparseAppendParams& params_;
  int first_;
  int end_;
  int64_t own_;
  std::array<int32_t, TokenRun::kSlotsPerThread> low_words_;  // Of the later tokens' slots.
};

}  // namespace onepass
