// Merges the lists of each group of neighbouring queries, where the union is short enough to pay.
//
// A block takes a group, and puts its keys in a hash table, so its time does not depend on the size
// of the cache. The union is in the table's order, which is the same function of the keys in every
// group: blocks that run together then want a row at about the same time.
#include <array>
#include <cstdint>

#include "device/launch.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"
#include "ops/attention/many_rows/many_rows_plan.h"
#include "ops/attention/sparse/entries.cuh"
#include "ops/attention/sparse/sparse_plan.h"

namespace onepass {
namespace {

constexpr int kThreads = UnionTable::kThreads;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kKeysEach = UnionTable::kRoundEntries / kThreads;

// A group is given up if its second query lists less than this percentage of the first one's keys.
constexpr int kLeastCommonPercent = 12;

using Keys = std::array<uint32_t, kKeysEach>;

constexpr auto kNone = static_cast<uint32_t>(kNoKey);

__device__ uint32_t hash(uint32_t key, int bits) { return key * 0x9E3779B1 >> (32 - bits); }

__device__ bool any_left(const Keys& keys) {
  uint32_t all = kNone;
#pragma unroll
  for (const uint32_t key : keys) all &= key;
  return any_lane(all != kNone);
}

// Linear probing in which the lower key keeps a slot, so that the table does not depend on the
// order of insertion. It is in shared memory, as [ keys | a byte of query mask for each ]. A warp
// probes in step, for all of its keys at once.
class KeyTable {
 public:
  __device__ explicit KeyTable(int slot_bits)
      : slot_bits_(slot_bits),
        keys_(dynamic_shared<uint32_t>()),
        query_masks_(dynamic_shared<uint32_t>(slots() * static_cast<int>(sizeof(uint32_t)))) {
    for (int i = thread_index(); i < slots() / 4; i += kThreads) {
      reinterpret_cast<uint4*>(keys_)[i] = {kNone, kNone, kNone, kNone};
      query_masks_[i] = 0;
    }
  }

  // Returns how many slots the keys filled. The table must keep a free slot.
  [[nodiscard]] __device__ int insert(Keys keys) const {
    int filled = 0;
    for (Keys slots = homes_of(keys); any_left(keys); advance(slots)) {
      Keys held = keys;
#pragma unroll
      for (int i = 0; i < kKeysEach; ++i) {
        if (keys[i] != kNone) held[i] = atomicMin(&keys_[slots[i]], keys[i]);
      }
#pragma unroll
      for (int i = 0; i < kKeysEach; ++i) {
        filled += held[i] == kNone && keys[i] != kNone ? 1 : 0;
        keys[i] = held[i] == keys[i] ? kNone : max(held[i], keys[i]);  // What moves on.
      }
    }
    return filled;
  }

  // Follows all insertions. Returns whether one of the keys had those bits already.
  [[nodiscard]] __device__ bool add_query_mask(const Keys& keys, uint32_t query_mask) const {
    Keys slots = homes_of(keys);
    for (bool missed = true; any_lane(missed);) {
      missed = false;
#pragma unroll
      for (int i = 0; i < kKeysEach; ++i) {
        if (keys[i] == kNone || keys_[slots[i]] == keys[i]) continue;
        slots[i] = after(slots[i]);
        missed = true;
      }
    }
    uint32_t repeats = 0;
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      const uint32_t bits = query_mask << slots[i] % 4 * 8;
      if (keys[i] != kNone) repeats |= atomicOr(&query_masks_[slots[i] / 4], bits) & bits;
    }
    return repeats != 0;
  }

  // The whole block calls this together.
  __device__ void store(int32_t* keys, uint8_t* query_masks, int* scratch) const {
    const int run = slots() / kWarps;
    const int first = warp_index() * run + lane_index();
    int own = 0;
    for (int i = 0; i < run; i += kWarpSize) own += keys_[first + i] != kNone ? 1 : 0;
    int count = uniform(block_prefix_sum(own, scratch).before);
    for (int i = 0; i < run; i += kWarpSize) {
      const uint32_t key = keys_[first + i];
      const uint32_t full = ballot(key != kNone);
      const int position = count + __popc(full & ((1U << lane_index()) - 1));
      if (key != kNone) {
        keys[position] = static_cast<int32_t>(key);
        query_masks[position] = reinterpret_cast<const uint8_t*>(query_masks_)[first + i];
      }
      count += __popc(full);
    }
  }

 private:
  [[nodiscard]] __device__ int slots() const { return 1 << slot_bits_; }
  [[nodiscard]] __device__ uint32_t after(uint32_t slot) const {
    return (slot + 1) & (slots() - 1);
  }

  [[nodiscard]] __device__ Keys homes_of(Keys keys) const {
#pragma unroll
    for (uint32_t& key : keys) key = hash(key, slot_bits_);
    return keys;
  }

  __device__ void advance(Keys& slots) const {
#pragma unroll
    for (uint32_t& slot : slots) slot = after(slot);
  }

  int slot_bits_;
  uint32_t* keys_;
  uint32_t* query_masks_;
};

// One query's entries, as `threads` threads take them in rounds. Each is loaded a round early.
class EntryRounds {
 public:
  __device__ EntryRounds(const SparseAttentionParams& params, int query, int threads)
      : exists_(query < params.attention.queries),
        entries_(params, exists_ ? query : 0),
        threads_(threads) {
    load();
  }

  [[nodiscard]] __device__ bool done() const { return start_ >= entries_.width(); }

  // Among the entries that this thread has taken.
  [[nodiscard]] __device__ bool met_bad_value() const {
    return exists_ && (has_bad_index_ || entries_.has_bad_length());
  }

  __device__ Keys next() {
    Keys keys;
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      keys[i] = exists_ ? entries_.key(position(i), indices_[i]) : kNoKey;
      has_bad_index_ |= entries_.is_bad(position(i), indices_[i]);
    }
    start_ += kKeysEach * threads_;
    load();
    return keys;
  }

 private:
  [[nodiscard]] __device__ int position(int i) const {
    return start_ + i * threads_ + (thread_index() & (threads_ - 1));
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) indices_[i] = entries_.load(position(i));
  }

  bool exists_;
  SparseEntries entries_;
  int threads_;
  int start_ = 0;
  bool has_bad_index_ = false;
  std::array<int, kKeysEach> indices_;
};

// Judges by two queries' first round of entries, through a Bloom filter in the table's memory.
__device__ bool have_keys_in_common(const SparseAttentionParams& params, int query, int slot_bits,
                                    int* scratch) {
  EntryRounds first(params, query, kThreads);
  EntryRounds second(params, query + 1, kThreads);
  auto* filter = dynamic_shared<uint32_t>();
  const int bits = slot_bits + 3;
  for (int i = thread_index(); i < (1 << bits) / 128; i += kThreads)
    dynamic_shared<uint4>()[i] = {};
  __syncthreads();
#pragma unroll
  for (const uint32_t key : first.next()) {
    if (key != kNone) atomicOr(&filter[hash(key, bits) / 32], 1U << hash(key, bits) % 32);
  }
  __syncthreads();
  int surplus = 0;
#pragma unroll
  for (const uint32_t key : second.next()) {
    const bool common = (filter[hash(key, bits) / 32] >> hash(key, bits) % 32 & 1) != 0;
    if (key != kNone) surplus += (common ? 100 : 0) - kLeastCommonPercent;
  }
  return block_prefix_sum(surplus, scratch).total >= 0;
}

// Returns the size of the union, if it pays.
__device__ int find_union(const SparseAttentionParams& params, const QueryGroups& groups,
                          const ListUnions& unions) {
  __shared__ std::array<int, kWarps> scratch;
  __shared__ int size;
  const int first_query = groups.first_in_union(block_index());
  if (!have_keys_in_common(params, first_query, unions.slot_bits, scratch.data()))
    return GroupState::kNotShared;

  const int own_query = first_query + (thread_index() << groups.query_bits) / kThreads;
  const auto own_rounds = [&] {
    return EntryRounds(params, own_query, kThreads >> groups.query_bits);
  };
  EntryRounds rounds = own_rounds();
  const KeyTable table(unions.slot_bits);
  if (thread_index() == 0) size = 0;
  __syncthreads();
  while (!rounds.done()) {
    const int filled = sum_warp(table.insert(rounds.next()));
    const bool overflows = lane_index() == 0 && atomicAdd(&size, filled) + filled > unions.capacity;
    if (any_thread(overflows)) return GroupState::kNotShared;
  }

  const int row_groups = kRowGroups >> groups.query_bits;
  const int member = own_query - (block_index() << groups.query_bits);  // Negative if borrowed.
  const uint32_t query_mask = member < 0 ? 0 : ((1U << row_groups) - 1) << member * row_groups;
  bool repeats = false;  // A mask cannot count a key twice.
  int listed = 0;
  EntryRounds again = own_rounds();
  while (!again.done()) {
    const Keys keys = again.next();
    repeats |= table.add_query_mask(keys, query_mask);
#pragma unroll
    for (const uint32_t key : keys) listed += key != kNone ? 1 : 0;
  }
  listed = block_prefix_sum(listed, scratch.data()).total;
  // A bad value is left to the kernels for single queries, which report it.
  if (any_thread(repeats || again.met_bad_value()) || size > groups.longest_union(listed))
    return GroupState::kNotShared;

  const int64_t first = int64_t{block_index()} * unions.capacity;
  table.store(unions.keys + first, unions.query_masks + first, scratch.data());
  return size;
}

__global__ void __launch_bounds__(kThreads, 3)
    sparse_unions(const __grid_constant__ SparseAttentionParams params,
                  const __grid_constant__ QueryGroups groups, ListUnions unions) {
  follow_previous_launch();
  const int size = find_union(params, groups, unions);
  if (thread_index() == 0) groups.states[block_index()] = {.union_size = size, .non_finite = 0};
}

}  // namespace

void sparse_unions_cuda(const SparseAttentionParams& params, const Launch& planned,
                        const QueryGroups& groups, const ListUnions& unions, void* stream) {
  launch<sparse_unions>(planned, stream, params, groups, unions);
}

}  // namespace onepass
