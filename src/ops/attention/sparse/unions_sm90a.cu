// Merges the lists of each group of neighbouring queries, where the union is short enough to pay.
//
// A block takes a group, and puts its keys in a hash table, so its time does not depend on the size
// of the cache. The union is in the table's order, which is the same function of the keys in every
// group: blocks that run together then want a row at about the same time.
//
// An indexer that selects pools of tokens lists *runs*: four adjacent entries name the rows 4 n to
// 4 n + 3 in order, or are -1. If a group's lists are all runs, the table holds runs and not rows,
// which is a quarter of the work.
#include <array>
#include <cstdint>
#include <type_traits>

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
constexpr int kRunRows = UnionTable::kRunRows;

// In place of a union's size.
constexpr int kNotRuns = -2;

// A group is given up if its second query lists less than this percentage of the first one's keys.
constexpr int kLeastCommonPercent = 12;

using Keys = std::array<uint32_t, kKeysEach>;

// A thread's part of a round.
struct Batch {
  Keys keys;  // Of rows or of runs.
  Keys rows;  // A byte for each row of the key, which is 1 if the query lists that row.
};

constexpr auto kNone = static_cast<uint32_t>(kNoKey);

__device__ uint32_t hash(uint32_t key, int bits) { return key * 0x9E3779B1 >> (32 - bits); }

__device__ bool any_left(const Keys& keys) {
  uint32_t all = kNone;
#pragma unroll
  for (const uint32_t key : keys) all &= key;
  return any_lane(all != kNone);
}

// Linear probing in which the lower key keeps a slot, so that the table does not depend on the
// order of insertion. A key stands for kRows rows. The table is in shared memory, as
// [ keys | a byte of query mask for each row ]. A warp probes in step, for all of its keys at once.
template <int kRows>
class KeyTable {
 public:
  __device__ explicit KeyTable(const UnionTable& table)
      : slot_bits_(kRows == 1 ? table.slot_bits : table.run_slot_bits()),
        keys_(dynamic_shared<uint32_t>()),
        query_masks_(dynamic_shared<uint32_t>(slots() * static_cast<int>(sizeof(uint32_t)))) {
    using FourMasks = std::conditional_t<kRows == 1, uint32_t, uint4>;
    for (int i = thread_index(); i < slots() / 4; i += kThreads) {
      reinterpret_cast<uint4*>(keys_)[i] = {kNone, kNone, kNone, kNone};
      reinterpret_cast<FourMasks*>(query_masks_)[i] = {};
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
  [[nodiscard]] __device__ bool add_query_mask(const Batch& batch, uint32_t query_mask) const {
    const Keys& keys = batch.keys;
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
      const uint32_t byte = slots[i] * kRows;
      const uint32_t bits = batch.rows[i] * query_mask << byte % 4 * 8;
      if (keys[i] != kNone) repeats |= atomicOr(&query_masks_[byte / 4], bits) & bits;
    }
    return repeats != 0;
  }

  // The whole block calls this together.
  __device__ void store(int32_t* keys, uint8_t* query_masks, int* scratch) const {
    const int share = slots() / kWarps;
    const int first = warp_index() * share + lane_index();
    int own = 0;
    for (int i = 0; i < share; i += kWarpSize) own += keys_[first + i] != kNone ? 1 : 0;
    int count = uniform(block_prefix_sum(own, scratch).before);
    for (int i = 0; i < share; i += kWarpSize) {
      const uint32_t key = keys_[first + i];
      const uint32_t full = ballot(key != kNone);
      const int position = kRows * (count + __popc(full & ((1U << lane_index()) - 1)));
      if (key != kNone) store_slot(first + i, key, keys + position, query_masks + position);
      count += __popc(full);
    }
  }

 private:
  // A row of a run that nobody lists becomes a gap, since it may lie outside the cache.
  __device__ void store_slot(int slot, uint32_t key, int32_t* keys, uint8_t* query_masks) const {
    if constexpr (kRows == 1) {
      *keys = static_cast<int32_t>(key);
      *query_masks = reinterpret_cast<const uint8_t*>(query_masks_)[slot];
    } else {
      const uint32_t masks = query_masks_[slot];
      const auto row = [&](int i) {
        return (masks >> 8 * i & 0xFF) != 0 ? key * kRows + i : kNone;
      };
      *reinterpret_cast<uint4*>(keys) = {row(0), row(1), row(2), row(3)};
      *reinterpret_cast<uint32_t*>(query_masks) = masks;
    }
  }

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
  static constexpr int kRows = 1;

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

  __device__ Batch next() {
    Keys keys;
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      keys[i] = exists_ ? entries_.key(position(i), indices_[i]) : kNoKey;
      has_bad_index_ |= entries_.is_bad(position(i), indices_[i]);
    }
    start_ += kKeysEach * threads_;
    load();
    return {keys, {1, 1, 1, 1}};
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

// The same for a query whose lists may be made of runs.
class RunRounds {
 public:
  static constexpr int kRows = kRunRows;

  __device__ RunRounds(const SparseAttentionParams& params, int query, int threads)
      : params_(params), query_(query), threads_(threads) {
    start_list();
  }

  [[nodiscard]] __device__ bool done() const { return list_ == 2; }

  [[nodiscard]] __device__ bool met_bad_value() const {
    return exists() && SparseEntries(params_, query_).has_bad_length();
  }

  // Whether this thread has met anything but runs, such as a bad index.
  [[nodiscard]] __device__ bool is_broken() const { return is_broken_; }

  __device__ Batch next() {
    const KeyList& list = params_.lists[list_];
    const int32_t* indices = list.indices_of(query_);
    std::array<std::array<int, kRows>, kKeysEach> runs;
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      const int first = start_ + kRows * (i * threads_ + (thread_index() & (threads_ - 1)));
#pragma unroll
      for (int e = 0; e < kRows; ++e)
        runs[i][e] = first + e < length_ ? __ldca(indices + first + e) : -1;
    }
    Batch batch{.keys = {kNone, kNone, kNone, kNone}};
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      if (start_ + kRows * i * threads_ >= list.width) break;  // A last round has few entries.
      const int last = max(max(runs[i][0], runs[i][1]), max(runs[i][2], runs[i][3]));
      const int run = not_negative(max(last, 0)) / kRows;
      is_broken_ |= last >= list.rows.count;
#pragma unroll
      for (int e = 0; e < kRows; ++e) {
        const bool is_listed = runs[i][e] == run * kRows + e;
        is_broken_ |= !is_listed && runs[i][e] != -1;
        batch.rows[i] |= is_listed ? 1U << 8 * e : 0;
      }
      batch.keys[i] = last < 0 ? kNone : run | list_ * kSecondList;
    }
    start_ += kRows * kKeysEach * threads_;
    if (start_ >= list.width) {
      ++list_;
      start_list();
    }
    return batch;
  }

 private:
  static constexpr uint32_t kSecondList = (1U << 31) / kRows;

  [[nodiscard]] __device__ bool exists() const { return query_ < params_.attention.queries; }

  __device__ void start_list() {
    while (list_ < 2 && params_.lists[list_].width == 0) ++list_;
    if (done()) return;
    start_ = 0;
    length_ = exists() ? params_.lists[list_].length_of(query_) : 0;
  }

  const SparseAttentionParams& params_;
  int query_;
  int threads_;
  int list_ = 0;
  int start_ = 0;
  int length_ = 0;
  bool is_broken_ = false;
};

// A guess, by the query's first two entries.
__device__ bool may_list_runs(const SparseAttentionParams& params, int query) {
  const SparseEntries entries(params, query);
  const int first = entries.load(0);
  const int second = entries.load(1);
  return second == -1 || (first % kRunRows == 0 && second == (first | 1));
}

// A thread takes a cache line.
__device__ void prefetch_lists(const SparseAttentionParams& params, int first_query,
                               int query_bits) {
  const int query = first_query + (thread_index() << query_bits) / kThreads;
  if (query < params.attention.queries)
    SparseEntries(params, query).prefetch((thread_index() & ((kThreads >> query_bits) - 1)) * 32);
}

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
  for (const uint32_t key : first.next().keys) {
    if (key != kNone) atomicOr(&filter[hash(key, bits) / 32], 1U << hash(key, bits) % 32);
  }
  __syncthreads();
  int surplus = 0;
#pragma unroll
  for (const uint32_t key : second.next().keys) {
    const bool common = (filter[hash(key, bits) / 32] >> hash(key, bits) % 32 & 1) != 0;
    if (key != kNone) surplus += (common ? 100 : 0) - kLeastCommonPercent;
  }
  return block_prefix_sum(surplus, scratch).total >= 0;
}

// Returns the size of the union if it pays, GroupState::kNotShared, or kNotRuns.
template <typename Rounds>
__device__ int merge_lists(const SparseAttentionParams& params, const QueryGroups& groups,
                           const ListUnions& unions, int* scratch, int& size) {
  const int own_query =
      groups.first_in_union(block_index()) + (thread_index() << groups.query_bits) / kThreads;
  const auto own_rounds = [&] { return Rounds(params, own_query, kThreads >> groups.query_bits); };
  Rounds rounds = own_rounds();
  const KeyTable<Rounds::kRows> table(unions);
  if (thread_index() == 0) size = 0;
  __syncthreads();
  while (!rounds.done()) {
    const Batch batch = rounds.next();
    if constexpr (Rounds::kRows > 1) {
      if (any_thread(rounds.is_broken())) return kNotRuns;
    }
    const int filled = Rounds::kRows * sum_warp(table.insert(batch.keys));
    const bool overflows = lane_index() == 0 && atomicAdd(&size, filled) + filled > unions.capacity;
    if (any_thread(overflows)) return GroupState::kNotShared;
  }

  const int row_groups = kRowGroups >> groups.query_bits;
  const int member = own_query - (block_index() << groups.query_bits);  // Negative if borrowed.
  const uint32_t query_mask = member < 0 ? 0 : ((1U << row_groups) - 1) << member * row_groups;
  bool gives_up = false;  // A mask cannot count a key twice.
  int listed = 0;
  Rounds again = own_rounds();
  while (!again.done()) {
    const Batch batch = again.next();
    gives_up |= table.add_query_mask(batch, query_mask);
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i)
      listed += batch.keys[i] != kNone ? __popc(batch.rows[i]) : 0;
  }
  listed = block_prefix_sum(listed, scratch).total;
  // A bad value is left to the kernels for single queries, which report it.
  gives_up |= again.met_bad_value();
  if (any_thread(gives_up) || size > groups.longest_union(listed)) return GroupState::kNotShared;

  const int64_t first = int64_t{block_index()} * unions.capacity;
  table.store(unions.keys + first, unions.query_masks + first, scratch);
  return size;
}

// Returns the size of the union, if it pays.
__device__ int find_union(const SparseAttentionParams& params, const QueryGroups& groups,
                          const ListUnions& unions) {
  __shared__ std::array<int, kWarps> scratch;
  __shared__ int size;
  const int first_query = groups.first_in_union(block_index());
  const bool tries_runs = unions.has_room_for_runs() && may_list_runs(params, first_query);
  if (!have_keys_in_common(params, first_query, unions.slot_bits, scratch.data()))
    return GroupState::kNotShared;
  if (tries_runs) {
    prefetch_lists(params, first_query, groups.query_bits);
    const int found = merge_lists<RunRounds>(params, groups, unions, scratch.data(), size);
    if (found != kNotRuns) return found;
  }
  return merge_lists<EntryRounds>(params, groups, unions, scratch.data(), size);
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
