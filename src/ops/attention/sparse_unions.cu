// Merges the lists of each group of neighbouring queries, where that makes them short enough to
// share.
//
// A block takes a group, and puts its keys in a hash table, so its time does not depend on the size
// of the cache. The union is in the table's order, which is the same function of the keys in every
// group: blocks that run together then want a row at about the same time.
#include <array>
#include <bit>
#include <cstdint>

#include "device/launch.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"
#include "ops/attention/many_rows_plan.h"
#include "ops/attention/sparse_entries.cuh"
#include "ops/attention/sparse_plan.h"

namespace onepass {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kKeysEach = 4;
constexpr int kRoundEntries = kThreads * kKeysEach;

// Lists that have so little in common so far are not worth going on with.
constexpr int kHopelessPercent = 93;

// Linear probing in which the lower key keeps a slot, so that the table does not depend on the
// order of insertion. It is in shared memory, as [ keys | a byte of viewers for each ].
class KeyTable {
 public:
  static constexpr int kSlotBytes = sizeof(uint32_t) + sizeof(uint8_t);

  __device__ explicit KeyTable(int slot_bits)
      : slot_bits_(slot_bits),
        keys_(dynamic_shared<uint32_t>()),
        viewers_(dynamic_shared<uint32_t>(slots() * static_cast<int>(sizeof(uint32_t)))) {
    for (int i = thread_index(); i < slots() / 4; i += kThreads) {
      reinterpret_cast<uint4*>(keys_)[i] = {kEmpty, kEmpty, kEmpty, kEmpty};
      viewers_[i] = 0;
    }
  }

  // Returns whether that filled a slot. Not every slot may be full.
  [[nodiscard]] __device__ bool insert(uint32_t key) const {
    for (uint32_t slot = home_of(key);; slot = after(slot)) {
      const uint32_t held = atomicMin(&keys_[slot], key);
      if (held == key || held == kEmpty) return held == kEmpty;
      key = max(key, held);
    }
  }

  // Once all keys are in. Returns whether the key had those viewers already.
  [[nodiscard]] __device__ bool add_viewers(uint32_t key, uint32_t viewers) const {
    uint32_t slot = home_of(key);
    while (keys_[slot] != key) slot = after(slot);
    const uint32_t bits = viewers << slot % 4 * 8;
    return (atomicOr(&viewers_[slot / 4], bits) & bits) != 0;
  }

  // The whole block calls this together.
  __device__ void store(int32_t* keys, uint8_t* viewers, int* scratch) const {
    const int first = warp_index() * (slots() / kWarps) + lane_index();
    const int end = first + slots() / kWarps;
    int own = 0;
    for (int slot = first; slot < end; slot += kWarpSize) own += keys_[slot] != kEmpty ? 1 : 0;
    int count = uniform(block_prefix_sum(own, scratch).before);
    for (int slot = first; slot < end; slot += kWarpSize) {
      const uint32_t key = keys_[slot];
      const uint32_t full = ballot(key != kEmpty);
      const int place = count + __popc(full & ((1U << lane_index()) - 1));
      if (key != kEmpty) {
        keys[place] = static_cast<int32_t>(key);
        viewers[place] = reinterpret_cast<const uint8_t*>(viewers_)[slot];
      }
      count += __popc(full);
    }
  }

 private:
  static constexpr auto kEmpty = static_cast<uint32_t>(kNoKey);

  [[nodiscard]] __device__ int slots() const { return 1 << slot_bits_; }
  [[nodiscard]] __device__ uint32_t after(uint32_t slot) const {
    return (slot + 1) & (slots() - 1);
  }
  [[nodiscard]] __device__ uint32_t home_of(uint32_t key) const {
    return key * 0x9E3779B1 >> (32 - slot_bits_);
  }

  int slot_bits_;
  uint32_t* keys_;
  uint32_t* viewers_;
};

// The thread's keys in the round from `first` on.
__device__ std::array<int, kKeysEach> load_round(const SparseEntries& entries, int first) {
  std::array<int, kKeysEach> keys;
#pragma unroll
  for (int i = 0; i < kKeysEach; ++i) keys[i] = entries.load(first + i * kThreads + thread_index());
#pragma unroll
  for (int i = 0; i < kKeysEach; ++i)
    keys[i] = entries.key(first + i * kThreads + thread_index(), keys[i]);
  return keys;
}

class GroupLists {
 public:
  using Scratch = std::array<std::array<int, kWarps>, 2>;

  __device__ GroupLists(const SparseAttentionParams& params, const QueryGroups& groups)
      : params_(params),
        groups_(groups),
        first_query_(block_index() << groups.query_bits),
        queries_(min(1 << groups.query_bits, params.attention.queries - first_query_)) {}

  // Returns the size of the union, if it pays.
  __device__ int insert_into(const KeyTable& table, int capacity, Scratch& scratch) const {
    prefetch(1);
    int size = 0;
    int64_t listed = 0;
    for (int query = 0, turn = 0; query < queries_; ++query) {
      const SparseEntries entries(params_, first_query_ + query);
      if (query > 0) prefetch(query + 1);
      for (int first = 0; first < entries.width(); first += kRoundEntries, turn ^= 1) {
        int both = 0;
#pragma unroll
        for (const int key : load_round(entries, first)) {
          if (key != kNoKey) both += table.insert(key) ? 0x10001 : 1;
        }
        both = block_prefix_sum(both, scratch[turn].data()).total;
        size += both >> 16;
        listed += both & 0xFFFF;
        if (size > capacity) return GroupState::kNotShared;
      }
      if (query > 0 && size > listed * kHopelessPercent / 100) return GroupState::kNotShared;
    }
    return size > groups_.longest_union(listed) ? GroupState::kNotShared : size;
  }

  // Returns whether this thread met a key that a query lists twice, which a mask cannot express.
  [[nodiscard]] __device__ bool add_viewers_to(const KeyTable& table) const {
    const int row_groups = kManyRows / kRowsPerFragment >> groups_.query_bits;
    bool repeats = false;
    for (int query = 0; query < queries_; ++query) {
      const SparseEntries entries(params_, first_query_ + query);
      const uint32_t viewers = ((1U << row_groups) - 1) << query * row_groups;
      for (int first = 0; first < entries.width(); first += kRoundEntries) {
#pragma unroll
        for (const int key : load_round(entries, first))
          repeats |= key != kNoKey && table.add_viewers(key, viewers);
      }
    }
    return repeats;
  }

 private:
  __device__ void prefetch(int query) const {
    if (query < queries_)
      SparseEntries(params_, first_query_ + query).prefetch(thread_index() * 32);
  }

  const SparseAttentionParams& params_;
  const QueryGroups& groups_;
  int first_query_;
  int queries_;
};

__global__ void __launch_bounds__(kThreads, 2)
    sparse_unions(const __grid_constant__ SparseAttentionParams params,
                  const __grid_constant__ QueryGroups groups, ListUnions unions, int slot_bits) {
  __shared__ GroupLists::Scratch scratch;
  const GroupLists lists(params, groups);
  const KeyTable table(slot_bits);
  __syncthreads();
  int size = lists.insert_into(table, unions.capacity, scratch);
  if (size != GroupState::kNotShared) {
    if (__syncthreads_or(static_cast<int>(lists.add_viewers_to(table))) != 0) {
      size = GroupState::kNotShared;
    } else {
      const int64_t first = int64_t{block_index()} * unions.capacity;
      table.store(unions.keys + first, unions.viewers + first, scratch[0].data());
    }
  }
  if (thread_index() == 0) groups.states[block_index()] = {.union_size = size, .spoiled = 0};
}

}  // namespace

void sparse_unions_cuda(const SparseAttentionParams& params, const QueryGroups& groups,
                        const ListUnions& unions, void* stream) {
  // A round may pass the capacity before that is noticed.
  const auto slot_bits =
      static_cast<int>(std::bit_width(unsigned{kRoundEntries} + unions.capacity));
  launch<sparse_unions>({.blocks = groups.count,
                         .threads = kThreads,
                         .shared_bytes = KeyTable::kSlotBytes << slot_bits},
                        stream, params, groups, unions, slot_bits);
}

}  // namespace onepass
