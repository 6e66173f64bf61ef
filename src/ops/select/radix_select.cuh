// Radix select: the exact top k of a row of scores, by the blocks of a cluster.
//
// A histogram of the radix keys' leading digit finds the *bucket* that holds the k-th highest
// score. Once the bucket is a small part of the row, usually after one digit, a pass marks two
// bitmaps: the scores above the bucket are *winners*, and those in it are *candidates*. Further
// digits visit only the candidates. Ties among the last candidates go to the lowest columns. No
// list of candidates is kept, so none can overflow.
//
// NaN alone falls in the first histogram's top bin. That bin is left out, so a row with NaN shows
// as a total that falls short, and every block of the cluster computes that total anyway.
//
// There are no warp roles: every thread of each block with a slice arrives at, and waits on, every
// barrier. Besides __syncthreads, a row that spans blocks has these cluster barriers:
//
//   Barrier                 Where       Completes when every block has
//   publish_to_cluster      each digit  stored its histogram
//   wait_for_cluster_reads  each digit  read the histograms, which can then be cleared
//   publish_to_cluster      break_ties  stored its totals of winners and candidates
//   wait_for_cluster_reads  the end     read the totals, so that a block may exit
#pragma once

#include <array>
#include <cstdint>

#include "device/cluster.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/select/radix_select.h"

namespace onepass {

// ---- A block's slice of a row -------------------------------------------------------------------

// A row may start at any address. It is cut into words of 32 scores, from the multiple of 16 bytes
// at or before its start, so a slice's first and last word may reach past the row. Two warps hold
// these *edge* words in registers, a score to a lane, and all other words are read in whole
// vectors.
template <typename T>
class RowSlice {
 public:
  __device__ RowSlice(const T* scores, int count) : scores_(scores) {
    const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(scores) % 16 / sizeof(T));
    const int row_words = ceil_div(skew + count, kWarpSize);
    int block_words = row_words;
    if (cluster_size() > 1) {
      block_words = max(ceil_div(row_words, cluster_size()), RadixSelectPlan::kMinWords);
      blocks_ = ceil_div(row_words, block_words);
    }
    words_ = min(block_words, row_words - cluster_rank() * block_words);
    first_column_ = cluster_rank() * block_words * kWarpSize - skew;

    const int edge = column(edge_word(), lane_index());
    has_edge_score_ = edge_word() >= 0 && edge >= 0 && edge < count;
    if (has_edge_score_) edge_score_ = scores[edge];
  }

  // How many of the cluster's blocks have a slice.
  [[nodiscard]] __device__ int blocks() const { return blocks_; }
  [[nodiscard]] __device__ int words() const { return words_; }

  [[nodiscard]] __device__ int column(int word, int index) const {
    return first_column_ + word * kWarpSize + index;
  }
  __device__ float operator[](int column) const { return to_float(scores_[column]); }

  // The edge word that this warp holds, or -1.
  [[nodiscard]] __device__ int edge_word() const {
    if (warp_index() >= min(words_, 2)) return -1;
    return warp_index() == 0 ? 0 : words_ - 1;
  }
  [[nodiscard]] __device__ bool has_edge_score() const { return has_edge_score_; }
  [[nodiscard]] __device__ float edge_score() const { return to_float(edge_score_); }

  // Calls body(vector, scores) for this thread's vectors between the edge words.
  template <typename Body>
  __device__ __forceinline__ void for_each_vector(Body body) const {
    constexpr int kInFlight = 3;
    constexpr int kWordVectors = kWarpSize / kVectorSize;
    const int end = (words_ - 1) * kWordVectors;
#pragma unroll 1
    for (int first = kWordVectors + thread_index(); first < end;
         first += kInFlight * block_size()) {
      std::array<Vector<T>, kInFlight> loaded;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = load_vector(
            scores_ + (first_column_ + min(first + i * block_size(), end - 1) * kVectorSize));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int vector = first + i * block_size();
        if (vector < end) body(vector, unpack(loaded[i]));
      }
    }
  }

 private:
  const T* scores_;
  int first_column_;
  int words_;
  int blocks_ = 1;
  T edge_score_{};
  bool has_edge_score_;
};

// ---- The selection ------------------------------------------------------------------------------

inline constexpr int kDigitBits = 11;
inline constexpr int kBins = 1 << kDigitBits;
inline constexpr int kBinGroups = RadixSelectPlan::kMinThreads;
inline constexpr int kGroupBins = kBins / kBinGroups;

// The radix keys that start with the digits found so far.
struct Bucket {
  uint32_t lowest;
  int open_bits;  // The low bits that no digit has fixed yet.
  int count;      // How many scores of the whole row it holds.
  int needed;     // How many of those win.

  [[nodiscard]] __device__ uint32_t last_offset() const { return ~0U >> (32 - open_bits); }
  [[nodiscard]] __device__ uint32_t highest() const {
    return open_bits > 0 ? lowest + last_offset() : lowest;
  }
  [[nodiscard]] __device__ int digit_shift() const { return max(open_bits - kDigitBits, 0); }
  [[nodiscard]] __device__ bool is_settled() const { return open_bits == 0 || needed == count; }
};

// The bitmaps of winners and of candidates follow this struct.
struct RadixSelectMemory {
  alignas(16) std::array<int, kBins> bins;  // The histogram; later a staging buffer for the output.
  std::array<int, kBinGroups> group_counts;
  std::array<std::array<int, kWarpSize>, 2> scans;
  Bucket bucket;
  int2 totals;  // The block's winners and candidates.

  __device__ static RadixSelectMemory& get() { return *dynamic_shared<RadixSelectMemory>(); }
};
static_assert(sizeof(RadixSelectMemory) == RadixSelectPlan::kMemoryBytes);

template <typename T>
class RadixSelect {
 public:
  // Positions in the row's list of winners.
  struct Range {
    int block_first;
    int block_end;
    int thread_first;
    int candidates;  // How many of the block's won.
  };

  __device__ explicit RadixSelect(const RowSlice<T>& slice)
      : slice_(slice),
        winners_(dynamic_shared<uint32_t>(sizeof(RadixSelectMemory))),
        candidates_(winners_ + slice.words()) {
    const int thread_words = ceil_div(slice.words(), block_size());
    first_word_ = min(thread_index() * thread_words, slice.words());
    end_word_ = min(first_word_ + thread_words, slice.words());
  }

  // The main loop, over digits. Returns how many of the row's remaining candidates win, or -1 if it
  // holds NaN.
  __device__ __forceinline__ int find(int count, int k) {
    constexpr int kSparse = 16;  // The bitmaps pay once at most one score in 16 is a candidate.
    clear_bins();
    __syncthreads();
    Bucket bucket{.lowest = 0, .open_bits = 32, .count = count, .needed = k};
    count_all(bucket);
    bool is_marked = false;
#pragma unroll 1
    while (true) {
      if (!narrow(bucket)) return -1;
      if (is_marked) {
        filter_candidates(bucket);
      } else if (bucket.is_settled() || bucket.count <= count / kSparse) {
        mark(bucket);
        is_marked = true;
      }
      if (bucket.is_settled()) return bucket.needed;
      is_marked ? count_candidates(bucket) : count_all(bucket);
    }
  }

  // The main loop without bitmaps, in which every digit reads the whole row. Returns false if that
  // holds NaN.
  [[nodiscard]] __device__ __forceinline__ bool settle(Bucket& bucket) const {
    clear_bins();
    __syncthreads();
#pragma unroll 1
    do {
      count_all(bucket);
      if (!narrow(bucket)) return false;
    } while (!bucket.is_settled());
    return true;
  }

  // The epilogue for one segment of a row whose bucket is settled. Returns how many winners it
  // listed, and takes the candidates among them off the bucket's needs.
  template <typename Store>
  __device__ __forceinline__ int list_segment(Bucket& bucket, Store store) {
    mark(bucket);
    const Range range = list(bucket.needed, store);
    bucket.needed -= range.candidates;
    __syncthreads();
    return range.block_end;
  }

  // The epilogue. Calls store(first, count, column) in all threads, where column(i) is the column
  // of the row's winner `first + i`.
  template <typename Store>
  __device__ __forceinline__ Range list(int needed, Store store) {
    const Range range = break_ties(needed);
    std::array<int, kBins>& window = RadixSelectMemory::get().bins;
#pragma unroll 1
    for (int first = range.block_first; first < range.block_end; first += kBins) {
      if (first > range.block_first) __syncthreads();
      int slot = range.thread_first - first;
      for_each_marked(winners_, [&](int /*word*/, uint32_t /*bit*/, int column) {
        if (slot >= 0 && slot < kBins) window[slot] = column;
        ++slot;
      });
      __syncthreads();
      store(first, min(kBins, range.block_end - first), [&](int i) { return window[i]; });
    }
    if (spans_blocks()) wait_for_cluster_reads();
    return range;
  }

 private:
  [[nodiscard]] __device__ bool spans_blocks() const { return slice_.blocks() > 1; }

  // ---- Histograms -------------------------------------------------------------------------------

  // The first threads own a group of bins each, from the top down.
  __device__ static int own_group() { return kBinGroups - 1 - thread_index(); }
  __device__ static SharedAddress own_bins() {
    return shared_address(&RadixSelectMemory::get().bins[own_group() * kGroupBins]);
  }

  __device__ static void clear_bins() {
    if (own_group() < 0) return;
    store_shared(own_bins(), uint4{});
    store_shared(own_bins() + 16, uint4{});
  }

  __device__ static void count_score(float score, const Bucket& bucket) {
    const uint32_t offset = radix_key(score) - bucket.lowest;
    if (offset <= bucket.last_offset())
      atomicAdd(&RadixSelectMemory::get().bins[offset >> bucket.digit_shift()], 1);
  }

  __device__ __forceinline__ void count_all(const Bucket& bucket) const {
    slice_.for_each_vector([&](int /*vector*/, const Floats& scores) {
#pragma unroll
      for (const float score : scores) count_score(score, bucket);
    });
    if (slice_.has_edge_score()) count_score(slice_.edge_score(), bucket);
  }

  __device__ void count_candidates(const Bucket& bucket) const {
    for_each_marked(candidates_, [&](int /*word*/, uint32_t /*bit*/, int column) {
      count_score(slice_[column], bucket);
    });
  }

  // Finds the next digit from the bins of all blocks, and leaves them cleared. Returns false if the
  // row holds NaN.
  [[nodiscard]] __device__ __forceinline__ bool narrow(Bucket& bucket) const {
    RadixSelectMemory& memory = RadixSelectMemory::get();
    const bool is_first_digit = bucket.open_bits == 32;
    __syncthreads();
    std::array<int, kGroupBins> bins{};
    if (own_group() >= 0)
      add_bins(bins, load_shared_words<uint4>(own_bins()),
               load_shared_words<uint4>(own_bins() + 16));
    if (is_first_digit && own_group() == kBinGroups - 1) bins.back() = 0;
    int in_group = 0;
#pragma unroll
    for (const int count : bins) in_group += count;
    if (spans_blocks()) in_group = add_across_blocks(in_group);

    auto [above, total] = block_prefix_sum(in_group, memory.scans[0].data());
    if (above < bucket.needed && bucket.needed <= above + in_group) {
      if (spans_blocks()) bins = bins_across_blocks();
      int digit = kGroupBins - 1;
      int count = bins.back();
#pragma unroll
      for (int lower = kGroupBins - 2; lower >= 0; --lower) {
        if (above + count < bucket.needed) above += count, count = bins[lower], digit = lower;
      }
      memory.bucket = {
          .lowest = bucket.lowest + (static_cast<uint32_t>(own_group() * kGroupBins + digit)
                                     << bucket.digit_shift()),
          .open_bits = bucket.digit_shift(),
          .count = count,
          .needed = bucket.needed - above};
    }
    if (spans_blocks()) finish_cluster_reads(), wait_for_cluster_reads();
    clear_bins();
    __syncthreads();
    if (is_first_digit && total < bucket.count) return false;
    bucket = memory.bucket;
    return true;
  }

  __device__ static void add_bins(std::array<int, kGroupBins>& bins, uint4 low, uint4 high) {
    const std::array counts{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bins[i] += static_cast<int>(counts[i]), bins[4 + i] += static_cast<int>(counts[4 + i]);
  }

  [[nodiscard]] __device__ int add_across_blocks(int in_group) const {
    if (own_group() >= 0) RadixSelectMemory::get().group_counts[thread_index()] = in_group;
    publish_to_cluster();
    if (own_group() < 0) return 0;
    int sum = 0;
#pragma unroll 4
    for (int rank = 0; rank < slice_.blocks(); ++rank)
      sum += ClusterAddress(shared_address(&RadixSelectMemory::get().group_counts[thread_index()]),
                            rank)
                 .load_int();
    return sum;
  }

  [[nodiscard]] __device__ std::array<int, kGroupBins> bins_across_blocks() const {
    std::array<int, kGroupBins> bins{};
#pragma unroll 4
    for (int rank = 0; rank < slice_.blocks(); ++rank) {
      const ClusterAddress theirs(own_bins(), rank);
      add_bins(bins, theirs.load_words(0), theirs.load_words(16));
    }
    return bins;
  }

  // ---- Bitmaps ----------------------------------------------------------------------------------

  // Bit i is set if score i is above `bound`, as the sign of their difference: that takes half the
  // integer instructions of a comparison. If either is NaN, the bit is clear.
  __device__ static uint32_t above(const Floats& scores, float bound) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = kVectorSize - 1; i >= 0; --i)
      bits = __funnelshift_l(bits_of(bound - scores[i]), bits, 1);
    return bits;
  }

  __device__ __forceinline__ void mark(const Bucket& bucket) const {
    const float top = score_of_key(bucket.highest());
    const float below = score_of_key(bucket.lowest - 1);
    const uint32_t unbounded = bucket.lowest <= radix_key(-kInfinity) ? ~0U : 0;
    slice_.for_each_vector([&](int vector, const Floats& scores) {
      const uint32_t won = above(scores, top);
      reinterpret_cast<uint8_t*>(winners_)[vector] = won;
      reinterpret_cast<uint8_t*>(candidates_)[vector] = (above(scores, below) | unbounded) & ~won;
    });
    if (const int word = slice_.edge_word(); word >= 0) {
      const uint32_t key = radix_key(slice_.edge_score());
      const uint32_t won = ballot(slice_.has_edge_score() && key > bucket.highest());
      const uint32_t reached = ballot(slice_.has_edge_score() && key >= bucket.lowest);
      if (lane_index() == 0) winners_[word] = won, candidates_[word] = reached & ~won;
    }
    __syncthreads();
  }

  __device__ void filter_candidates(const Bucket& bucket) const {
    for_each_marked(candidates_, [&](int word, uint32_t bit, int column) {
      const uint32_t key = radix_key(slice_[column]);
      if (key > bucket.highest()) winners_[word] |= bit;
      if (key > bucket.highest() || key < bucket.lowest) candidates_[word] &= ~bit;
    });
  }

  // Makes winners of the row's first `needed` candidates, and tells where the winners are listed.
  [[nodiscard]] __device__ __forceinline__ Range break_ties(int needed) const {
    RadixSelectMemory& memory = RadixSelectMemory::get();
    int own_winners = 0;
    int own_candidates = 0;
    for (int word = first_word_; word < end_word_; ++word)
      own_winners += __popc(winners_[word]), own_candidates += __popc(candidates_[word]);
    const PrefixSum winners = block_prefix_sum(own_winners, memory.scans[0].data());
    const PrefixSum candidates = block_prefix_sum(own_candidates, memory.scans[1].data());

    int earlier_winners = 0;
    if (spans_blocks()) {
      if (thread_index() == 0) memory.totals = {winners.total, candidates.total};
      publish_to_cluster();
      const int2 theirs =
          lane_index() < cluster_rank()
              ? ClusterAddress(shared_address(&memory.totals), lane_index()).load_int2()
              : int2{};
      const int admitted = min(needed, sum_warp(theirs.y));
      earlier_winners = sum_warp(theirs.x) + admitted;
      needed -= admitted;
      finish_cluster_reads();
    }
    int tie_rank = candidates.before;
    if (tie_rank < needed) {
      for_each_marked(candidates_, [&](int word, uint32_t bit, int /*column*/) {
        if (tie_rank++ < needed) winners_[word] |= bit;
      });
    }
    return {.block_first = earlier_winners,
            .block_end = earlier_winners + winners.total + min(needed, candidates.total),
            .thread_first = earlier_winners + winners.before + min(needed, candidates.before),
            .candidates = min(needed, candidates.total)};
  }

  // Calls body(word, bit, column) for the set bits of this thread's words, in order.
  template <typename Body>
  __device__ __forceinline__ void for_each_marked(const uint32_t* bitmap, Body body) const {
#pragma unroll 1
    for (int word = first_word_; word < end_word_; ++word) {
      for (uint32_t bits = bitmap[word]; bits != 0;) {
        const int index = pop_lowest_bit(bits);
        body(word, 1U << index, slice_.column(word, index));
      }
    }
  }

  RowSlice<T> slice_;
  uint32_t* winners_;
  uint32_t* candidates_;
  int first_word_;
  int end_word_;
};

// All threads of the cluster call this. See RadixSelect::list for `store`. If there are more than
// k scores and one is NaN, it stores nothing, and the cluster's first block gets false.
template <typename T, typename Store>
__device__ __forceinline__ bool radix_select(const T* scores, int count, int k, Store store) {
  if (count <= k) {
    if (cluster_rank() == 0) store(0, count, [](int i) { return i; });
    return true;
  }
  const RowSlice<T> slice(scores, count);
  if (slice.words() <= 0) return true;
  RadixSelect<T> selection(slice);
  const int needed = selection.find(count, k);
  if (needed < 0) return false;
  selection.list(needed, store);
  return true;
}

// The same by one block, for more than k scores, where its bitmaps hold only a `segment` of them.
// It reads the row up to four times, where radix_select usually does so twice.
template <typename T, typename Store>
__device__ __forceinline__ bool radix_select_in_segments(const T* scores, int count, int k,
                                                         int segment, Store store) {
  Bucket bucket{.lowest = 0, .open_bits = 32, .count = count, .needed = k};
  if (!RadixSelect<T>(RowSlice<T>(scores, count)).settle(bucket)) return false;
#pragma unroll 1
  for (int start = 0, listed = 0; listed < k && start < count; start += segment) {
    RadixSelect<T> selection(RowSlice<T>(scores + start, min(segment, count - start)));
    listed += selection.list_segment(bucket, [&](int first, int winners, auto column) {
      store(listed + first, winners, [&](int i) { return start + column(i); });
    });
  }
  return true;
}

}  // namespace onepass
