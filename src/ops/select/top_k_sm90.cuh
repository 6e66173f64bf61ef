// Exact selection of a row's best k scores, by the blocks of a cluster.
//
// A histogram of the grades' leading digit finds the *bucket* that holds the k-th best score. Once
// that is a small part of the row, usually at once, a pass marks two bitmaps: the scores above the
// bucket have won, and those in it contend. Further digits only need the contenders. Any tie among
// those that remain goes by their places. No list is kept, so none can overflow.
//
// NaN alone falls in the first histogram's top bin. That bin is left out, so a row with NaN shows
// in a total that falls short, which every block of the cluster has anyway.
#pragma once

#include <array>
#include <cstdint>

#include "device/cluster_sm90.cuh"
#include "device/launch.cuh"
#include "ops/select/row_part_sm90.cuh"
#include "ops/select/top_k.h"

namespace onepass {

inline constexpr int kDigitBits = 11;
inline constexpr int kBins = 1 << kDigitBits;
inline constexpr int kBinGroups = TopKPlan::kFewestThreads;
inline constexpr int kGroupBins = kBins / kBinGroups;

// The grades that start with the digits found so far.
struct Bucket {
  uint32_t lowest;
  int open_bits;
  int count;   // Of its scores, in the whole row.
  int needed;  // How many of those win.

  [[nodiscard]] __device__ uint32_t last_offset() const { return ~0U >> (32 - open_bits); }
  [[nodiscard]] __device__ uint32_t highest() const {
    return open_bits > 0 ? lowest + last_offset() : lowest;
  }
  [[nodiscard]] __device__ int digit_shift() const { return max(open_bits - kDigitBits, 0); }
  [[nodiscard]] __device__ bool is_settled() const { return open_bits == 0 || needed == count; }
};

// The two bitmaps follow it.
struct TopKMemory {
  alignas(16) std::array<int, kBins> bins;  // In the end, a window on the list of winners.
  std::array<int, kBinGroups> group_counts;
  std::array<std::array<int, kWarpSize>, 2> scans;
  Bucket bucket;
  int2 totals;  // The block's winners and contenders.

  __device__ static TopKMemory& get() { return *dynamic_shared<TopKMemory>(); }
};

template <typename T>
class TopKSelection {
 public:
  __device__ explicit TopKSelection(const RowPart<T>& part)
      : part_(part),
        winners_(dynamic_shared<uint32_t>(sizeof(TopKMemory))),
        contenders_(winners_ + part.words()) {
    const int share = ceil_div(part.words(), block_size());
    first_word_ = min(thread_index() * share, part.words());
    end_word_ = min(first_word_ + share, part.words());
  }

  // Returns how many of the row's remaining contenders win, or -1 if it holds NaN.
  __device__ __forceinline__ int find(int count, int k) {
    constexpr int kSparse = 16;  // Scores to a contender, from which on it pays to skip the others.
    clear_bins();
    __syncthreads();
    Bucket bucket{.lowest = 0, .open_bits = 32, .count = count, .needed = k};
    count_all(bucket);
    bool is_marked = false;
#pragma unroll 1
    while (true) {
      if (!narrow(bucket)) return -1;
      if (is_marked) {
        judge_contenders(bucket);
      } else if (bucket.is_settled() || bucket.count <= count / kSparse) {
        mark(bucket);
        is_marked = true;
      }
      if (bucket.is_settled()) return bucket.needed;
      is_marked ? count_contenders(bucket) : count_all(bucket);
    }
  }

  // Calls store(first, count, place) in all threads, where place(i) is winner `first + i` of the
  // row.
  template <typename Store>
  __device__ __forceinline__ void list(int needed, Store store) {
    const Range range = admit_contenders(needed);
    std::array<int, kBins>& window = TopKMemory::get().bins;
#pragma unroll 1
    for (int first = range.block_first; first < range.block_end; first += kBins) {
      if (first > range.block_first) __syncthreads();
      int slot = range.thread_first - first;
      for_each_marked(winners_, [&](int /*word*/, uint32_t /*bit*/, int place) {
        if (slot >= 0 && slot < kBins) window[slot] = place;
        ++slot;
      });
      __syncthreads();
      store(first, min(kBins, range.block_end - first), [&](int i) { return window[i]; });
    }
    if (is_shared()) wait_for_cluster_reads();
  }

 private:
  struct Range {
    int block_first;
    int block_end;
    int thread_first;
  };

  [[nodiscard]] __device__ bool is_shared() const { return part_.blocks() > 1; }

  // The first threads own a group of bins each, from the top down.
  __device__ static int own_group() { return kBinGroups - 1 - thread_index(); }
  __device__ static SharedAddress own_bins() {
    return shared_address(&TopKMemory::get().bins[own_group() * kGroupBins]);
  }

  __device__ static void clear_bins() {
    if (own_group() < 0) return;
    store_shared(own_bins(), uint4{});
    store_shared(own_bins() + 16, uint4{});
  }

  __device__ static void count_score(float score, const Bucket& bucket) {
    const uint32_t offset = grade_of(score) - bucket.lowest;
    if (offset <= bucket.last_offset())
      atomicAdd(&TopKMemory::get().bins[offset >> bucket.digit_shift()], 1);
  }

  __device__ __forceinline__ void count_all(const Bucket& bucket) const {
    part_.for_each_vector([&](int /*vector*/, const Floats& scores) {
#pragma unroll
      for (const float score : scores) count_score(score, bucket);
    });
    if (part_.has_edge_score()) count_score(part_.edge_score(), bucket);
  }

  __device__ void count_contenders(const Bucket& bucket) const {
    for_each_marked(contenders_, [&](int /*word*/, uint32_t /*bit*/, int place) {
      count_score(part_[place], bucket);
    });
  }

  // Finds the next digit from the bins of all blocks, and leaves them cleared. Fails on NaN.
  [[nodiscard]] __device__ __forceinline__ bool narrow(Bucket& bucket) const {
    TopKMemory& memory = TopKMemory::get();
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
    if (is_shared()) in_group = add_across_blocks(in_group);

    auto [above, total] = block_prefix_sum(in_group, memory.scans[0].data());
    if (above < bucket.needed && bucket.needed <= above + in_group) {
      if (is_shared()) bins = bins_across_blocks();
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
    if (is_shared()) finish_cluster_reads(), wait_for_cluster_reads();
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
    if (own_group() >= 0) TopKMemory::get().group_counts[thread_index()] = in_group;
    publish_to_cluster();
    if (own_group() < 0) return 0;
    int sum = 0;
#pragma unroll 4
    for (int rank = 0; rank < part_.blocks(); ++rank)
      sum += ClusterAddress(shared_address(&TopKMemory::get().group_counts[thread_index()]), rank)
                 .load_int();
    return sum;
  }

  [[nodiscard]] __device__ std::array<int, kGroupBins> bins_across_blocks() const {
    std::array<int, kGroupBins> bins{};
#pragma unroll 4
    for (int rank = 0; rank < part_.blocks(); ++rank) {
      const ClusterAddress theirs(own_bins(), rank);
      add_bins(bins, theirs.load_words(0), theirs.load_words(16));
    }
    return bins;
  }

  // Bit i is set if score i is above `bound`, as the sign of their difference: that takes half the
  // integer instructions of a comparison. NaN, as either, is not above.
  __device__ static uint32_t above(const Floats& scores, float bound) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = kVectorSize - 1; i >= 0; --i)
      bits = __funnelshift_l(bits_of(bound - scores[i]), bits, 1);
    return bits;
  }

  __device__ __forceinline__ void mark(const Bucket& bucket) const {
    const float top = score_of(bucket.highest());
    const float below = score_of(bucket.lowest - 1);
    const uint32_t unbounded = bucket.lowest <= grade_of(-kInfinity) ? ~0U : 0;
    part_.for_each_vector([&](int vector, const Floats& scores) {
      const uint32_t won = above(scores, top);
      reinterpret_cast<uint8_t*>(winners_)[vector] = won;
      reinterpret_cast<uint8_t*>(contenders_)[vector] = (above(scores, below) | unbounded) & ~won;
    });
    if (const int word = part_.edge_word(); word >= 0) {
      const uint32_t grade = grade_of(part_.edge_score());
      const uint32_t won = ballot(part_.has_edge_score() && grade > bucket.highest());
      const uint32_t reached = ballot(part_.has_edge_score() && grade >= bucket.lowest);
      if (lane_index() == 0) winners_[word] = won, contenders_[word] = reached & ~won;
    }
    __syncthreads();
  }

  __device__ void judge_contenders(const Bucket& bucket) const {
    for_each_marked(contenders_, [&](int word, uint32_t bit, int place) {
      const uint32_t grade = grade_of(part_[place]);
      if (grade > bucket.highest()) winners_[word] |= bit;
      if (grade > bucket.highest() || grade < bucket.lowest) contenders_[word] &= ~bit;
    });
  }

  // Makes winners of the row's first `needed` contenders, and tells where the winners are listed.
  [[nodiscard]] __device__ __forceinline__ Range admit_contenders(int needed) const {
    TopKMemory& memory = TopKMemory::get();
    int own_winners = 0;
    int own_contenders = 0;
    for (int word = first_word_; word < end_word_; ++word)
      own_winners += __popc(winners_[word]), own_contenders += __popc(contenders_[word]);
    const PrefixSum winners = block_prefix_sum(own_winners, memory.scans[0].data());
    const PrefixSum contenders = block_prefix_sum(own_contenders, memory.scans[1].data());

    int earlier_winners = 0;
    if (is_shared()) {
      if (thread_index() == 0) memory.totals = {winners.total, contenders.total};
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
    int standing = contenders.before;
    if (standing < needed) {
      for_each_marked(contenders_, [&](int word, uint32_t bit, int /*place*/) {
        if (standing++ < needed) winners_[word] |= bit;
      });
    }
    return {.block_first = earlier_winners,
            .block_end = earlier_winners + winners.total + min(needed, contenders.total),
            .thread_first = earlier_winners + winners.before + min(needed, contenders.before)};
  }

  // Calls body(word, bit, place in the row) for the set bits of this thread's words, in order.
  template <typename Body>
  __device__ __forceinline__ void for_each_marked(const uint32_t* bitmap, Body body) const {
#pragma unroll 1
    for (int word = first_word_; word < end_word_; ++word) {
      for (uint32_t bits = bitmap[word]; bits != 0;) {
        const int index = pop_lowest_bit(bits);
        body(word, 1U << index, part_.place(word, index));
      }
    }
  }

  RowPart<T> part_;
  uint32_t* winners_;
  uint32_t* contenders_;
  int first_word_;
  int end_word_;
};

// All threads of the cluster call this. See TopKSelection::list for `store`. If it has to choose
// and a score is NaN, it stores nothing, and the cluster's first block gets false.
template <typename T, typename Store>
__device__ __forceinline__ bool select_top_k(const T* scores, int count, int k, Store store) {
  if (count <= k) {
    if (cluster_rank() == 0) store(0, count, [](int i) { return i; });
    return true;
  }
  const RowPart<T> part(scores, count);
  if (part.words() <= 0) return true;
  TopKSelection<T> selection(part);
  const int needed = selection.find(count, k);
  if (needed < 0) return false;
  selection.list(needed, store);
  return true;
}

inline LaunchShape top_k_launch_shape(const TopKPlan& plan, int rows) {
  return {.blocks = int64_t{rows} * plan.cluster_size,
          .threads = dim3(plan.threads),
          .cluster_size = plan.cluster_size,
          .shared_bytes =
              static_cast<int>(sizeof(TopKMemory) + 2 * sizeof(uint32_t) * plan.most_words)};
}

}  // namespace onepass
