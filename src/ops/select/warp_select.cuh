// Warp select: the exact top k of a row of scores, by one warp that usually reads the row once.
//
// The warp appends each score above a *threshold* to a buffer of *candidates* in shared memory, in
// the order of their columns. When the buffer is full, a *trim* finds the k-th highest candidate by
// histograms of radix keys, drops those below it, and makes it the threshold. A later score that
// only equals the threshold would lose the tie, so it is never admitted. The last trim leaves the
// result, which is that of radix_select. A trim frees at least a batch's room, so no input
// overflows the buffer.
//
// The first threshold is a guess from a sample of the row, so that the last trim is usually the
// only one. If fewer than k scores exceed the guess, the warp reads the row again without one.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "device/range_prefetch.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"
#include "ops/select/radix_select.h"
#include "ops/select/warp_select.h"

namespace onepass {

// A warp's reads of a row. A lane has every 32nd score, so the row may start at any address.
template <typename T>
class ScoreStream {
 public:
  static constexpr int kLaneScores = WarpSelectPlan::kBatch / kWarpSize;
  static constexpr int kBatches = 4;  // That are loaded together.
  using Batches = std::array<std::array<T, kLaneScores>, kBatches>;

  // The compiler would otherwise work out the row's address again for each load.
  __device__ ScoreStream(const T* scores, int first, int end)
      : scores_(std::bit_cast<const T*>(opaque(std::bit_cast<uint64_t>(scores)))),
        end_(end),
        prefetched_(first + kColumns) {}

  // Columns past the end get -inf, and so lose to all of the row's own.
  [[nodiscard]] __device__ __forceinline__ Batches load(int first) {
    const T* own = scores_ + first + lane_index();
    Batches batches;
    const auto load_where = [&](auto exists) {
#pragma unroll
      for (int i = 0; i < kBatches * kLaneScores; ++i) {
        batches[i / kLaneScores][i % kLaneScores] =
            exists(i * kWarpSize) ? read_once(own + i * kWarpSize) : from_float<T>(-kInfinity);
      }
    };
    if (first + kColumns <= end_) [[likely]] {
      load_where([](int /*offset*/) { return true; });
    } else {
      load_where([left = end_ - first - lane_index()](int offset) { return offset < left; });
    }
    prefetch_up_to(min(first + 2 * kColumns, end_));
    return batches;
  }

 private:
  static constexpr int kColumns = kBatches * WarpSelectPlan::kBatch;

  __device__ static T read_once(const T* score) {
    if constexpr (std::is_same_v<T, float>) {
      return __ldcs(score);
    } else {
      return {__ldcs(&score->bits)};
    }
  }

  // This keeps the memory busy while the warp works. Only whole vectors of the row are prefetched.
  __device__ void prefetch_up_to(int end) {
    const uintptr_t low = (reinterpret_cast<uintptr_t>(scores_ + prefetched_) + 15) / 16 * 16;
    const int bytes = static_cast<int>(reinterpret_cast<uintptr_t>(scores_ + end) - low) & -16;
    if (bytes > 0) prefetch_range(std::bit_cast<const void*>(low), bytes);
    prefetched_ = max(prefetched_, end);
  }

  const T* scores_;
  int end_;
  int prefetched_;
};

struct WarpSelectHeader {
  static constexpr int kDigitBits = 8;
  static constexpr int kBins = 1 << kDigitBits;

  // From the highest keys down. The last bin takes all keys outside the others, and is never read.
  alignas(16) std::array<int, kBins + 1> bins;

  // For the warp that absorbs this one's result.
  int count;
  uint32_t highest;
};
static_assert(sizeof(WarpSelectHeader) == WarpSelectPlan::kHeaderBytes);

// The whole warp calls each function together.
class WarpSelect {
 public:
  // `offset` is the place of the warp's own part of the dynamic shared memory.
  __device__ WarpSelect(const WarpSelectPlan& plan, int offset) : plan_(plan), offset_(offset) {}

  // Selects among the columns from `first` up to `end`.
  template <typename T>
  __device__ __forceinline__ void scan(const T* scores, int first, int end) {
    if (end - first > plan_.capacity) guess_threshold(scores + first, end - first);
#pragma unroll 1
    while (true) {
      ScoreStream<T> stream(scores, first, end);
      int next = first;
#pragma unroll 1
      do {
        next = fill(stream, next, end);
        count_ = min(count_, end - first);  // This drops the last batch's padding, if all got in.
        convert();
        trim(next < end ? kSlack : 0);
      } while (next < end && !has_nan());
      if (count_ >= min(plan_.k, end - first) || has_nan()) [[likely]]
        return;
      *this = WarpSelect(plan_, offset_);  // The guess was too high.
    }
  }

  // Lets another warp absorb the result, after a barrier.
  __device__ void publish() const {
    if (lane_index() == 0) header().count = count_, header().highest = highest_;
  }

  // Selects among both results. The other's columns all follow this one's.
  __device__ __forceinline__ void absorb(const WarpSelect& other) {
    const int count = other.header().count;
    for (int i = lane_index(); i < count; i += kWarpSize)
      keys()[count_ + i] = other.keys()[i], columns()[count_ + i] = other.columns()[i];
    count_ += count;
    highest_ = max(highest_, other.header().highest);
    trim(0);
  }

  // With NaN, there is no result.
  [[nodiscard]] __device__ bool has_nan() const { return highest_ > radix_key(kInfinity); }

  // The result, in ascending order.
  [[nodiscard]] __device__ int* columns() const {
    return reinterpret_cast<int*>(keys() + plan_.capacity);
  }

  // Room for k words, which the result does not need.
  [[nodiscard]] __device__ int* scratch() const { return reinterpret_cast<int*>(keys()); }

 private:
  static constexpr int kBatch = WarpSelectPlan::kBatch;
  static constexpr int kBins = WarpSelectHeader::kBins;
  static constexpr int kRun = 4 * kWarpSize;  // The candidates of one step of a trim.
  static constexpr int kSlack = 64;  // A trim before the last may keep so many more than k.

  [[nodiscard]] __device__ WarpSelectHeader& header() const {
    return *dynamic_shared<WarpSelectHeader>(offset_);
  }

  // Candidates from `converted_` on still have their scores here, and not their radix keys.
  [[nodiscard]] __device__ uint32_t* keys() const {
    return dynamic_shared<uint32_t>(offset_ + WarpSelectPlan::kHeaderBytes);
  }

  // Appends candidates to the first `count`. It stores by predicates, where the compiler would take
  // a branch for each.
  class Appender {
   public:
    __device__ Appender(const WarpSelect& selection, int count)
        : start_(shared_address(selection.keys())),
          end_(start_ + count * kWordBytes),
          to_column_(selection.plan_.capacity * kWordBytes) {}

    [[nodiscard]] __device__ int count() const {
      return not_negative((end_ - start_) / kWordBytes);
    }

    // Those of all lanes that have one, in the order of the lanes.
    __device__ __forceinline__ void append(bool has_candidate, uint32_t key, int column) {
      const uint32_t lanes = ballot(has_candidate);
      const SharedAddress place = end_ + __popc(lanes & earlier_lanes()) * kWordBytes;
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %0, 0;"
          " @p st.shared.b32 [%1], %2; @p st.shared.b32 [%3], %4; }" ::"r"(
              static_cast<uint32_t>(has_candidate)),
          "r"(place), "r"(key), "r"(place + to_column_), "r"(column)
          : "memory");
      end_ = opaque(static_cast<int>(end_ + __popc(lanes) * kWordBytes));
    }

   private:
    static constexpr uint32_t kWordBytes = sizeof(uint32_t);

    SharedAddress start_;
    SharedAddress end_;
    uint32_t to_column_;
  };

  __device__ static uint32_t earlier_lanes() { return (1U << lane_index()) - 1; }

  // ---- Reading the row --------------------------------------------------------------------------

  // Sets a threshold that somewhat more than k scores are likely to exceed. The sample is made of
  // short runs from all over the row, so a trend along the row does not mislead it.
  template <typename T>
  __device__ __forceinline__ void guess_threshold(const T* scores, int count) {
    constexpr int kSampleRun = kWarpSize / 2;
    constexpr int kRuns = WarpSelectPlan::kSample / kSampleRun;
    constexpr int kLaneScores = WarpSelectPlan::kSample / kWarpSize;
    const int row_runs = not_negative(count) / kSampleRun;
    const T* own = std::bit_cast<const T*>(
        opaque(std::bit_cast<uint64_t>(scores + lane_index() % kSampleRun)));
    std::array<T, kLaneScores> sample;
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      const int run = 2 * i + late_lane_index() / kSampleRun;
      sample[i] = own[not_negative(run * row_runs) / kRuns * kSampleRun];
    }
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      const uint32_t key = radix_key(to_float(sample[i]));
      keys()[lane_index() + i * kWarpSize] = key;
      highest_ = max(highest_, key);
    }
    highest_ = __reduce_max_sync(kAllLanes, highest_);
    if (has_nan()) return;

    // On average, `mean` of the sample are among the best k. The rank adds four standard
    // deviations.
    const float mean = __fdividef(static_cast<float>(plan_.k * WarpSelectPlan::kSample),
                                  static_cast<float>(count));
    const int rank = static_cast<int>(mean + 4 * mean * rsqrtf(mean)) + 2;
    count_ = WarpSelectPlan::kSample;
    raise_threshold(rank, rank / 8);
    count_ = 0;
    has_threshold_ = lowest_ > radix_key(-kInfinity);
    if (has_threshold_) --lowest_;  // Scores that tie with the guess may still be needed.
  }

  // Admits batches until the row ends or the next might not fit. Returns the next column.
  template <typename T>
  __device__ __forceinline__ int fill(ScoreStream<T>& stream, int first, int end) {
#pragma unroll 1
    while (true) {
      const auto batches = stream.load(first);
#pragma unroll
      for (int i = 0; i < ScoreStream<T>::kBatches; ++i) {
        admit(batches[i], first + lane_index());
        first += kBatch;
        if (first >= end || count_ > plan_.capacity - kBatch) return first;
      }
    }
  }

  template <typename Batch>
  __device__ __forceinline__ void admit(const Batch& batch, int column) {
    if (!has_threshold_) {
#pragma unroll
      for (int i = 0; i < kBatch / kWarpSize; ++i) {
        const int place = count_ + lane_index() + i * kWarpSize;
        keys()[place] = bits_of(to_float(batch[i]));
        columns()[place] = column + i * kWarpSize;
      }
      count_ += kBatch;
      return;
    }
    const float threshold = score_of_key(lowest_);
    Appender candidates(*this, count_);
#pragma unroll
    for (int i = 0; i < kBatch / kWarpSize; ++i) {
      const float score = to_float(batch[i]);
      const bool is_admitted = !(score <= threshold);  // So is NaN.
      candidates.append(is_admitted, bits_of(score), column + i * kWarpSize);
    }
    count_ = candidates.count();
  }

  // Turns the new candidates' scores into radix keys.
  __device__ __forceinline__ void convert() {
    __syncwarp();
#pragma unroll 1
    for (int first = converted_ + lane_index(); first < count_; first += kRun) {
      std::array<uint32_t, kRun / kWarpSize> words;
#pragma unroll
      for (int i = 0; i < kRun / kWarpSize; ++i)
        words[i] =
            first + i * kWarpSize < count_ ? keys()[first + i * kWarpSize] : bits_of(-kInfinity);
#pragma unroll
      for (int i = 0; i < kRun / kWarpSize; ++i) {
        const uint32_t key = radix_key(float_of(words[i]));
        if (first + i * kWarpSize < count_) keys()[first + i * kWarpSize] = key;
        highest_ = max(highest_, key);
      }
    }
    highest_ = __reduce_max_sync(kAllLanes, highest_);
  }

  // ---- Trimming ---------------------------------------------------------------------------------

  // Keeps the best k candidates, and at most `slack` more. All must be keys by now.
  __device__ __forceinline__ void trim(int slack) {
    if (has_nan()) count_ = 0;
    if (count_ > plan_.k) {
      // The last run is padded with keys of 0, which is below every score's.
#pragma unroll
      for (int i = 0; i < kRun; i += kWarpSize) {
        const int place = (count_ - 1) / kRun * kRun + i + lane_index();
        if (place >= count_) keys()[place] = 0;
      }
      if (const int ties = raise_threshold(plan_.k, slack); ties > 0) break_ties(ties);
      has_threshold_ = true;
      drop_losers();
    }
    converted_ = count_;
    __syncwarp();
  }

  // The key of rank `needed` lies from `lowest_` to `highest`, and each histogram narrows that
  // range. Returns 0 once at most `slack` keys too many reach `lowest_`. If ties prevent that, it
  // returns how many of those are needed.
  __device__ __forceinline__ int raise_threshold(int needed, int slack) {
    uint32_t highest = highest_;
#pragma unroll 1
    while (true) {
      const int shift =
          max(32 - WarpSelectHeader::kDigitBits - __clz(static_cast<int>(highest - lowest_)), 0);
      count_keys(highest, shift);
      const Bin bin = find_bin(needed);
      needed -= bin.above;
      highest -= static_cast<uint32_t>(bin.index) << shift;
      lowest_ = highest - min(highest - lowest_, (1U << shift) - 1);
      if (bin.count - needed <= slack) return 0;
      if (lowest_ == highest) return needed;
    }
  }

  [[nodiscard]] __device__ uint4* own_bins() const {
    return reinterpret_cast<uint4*>(header().bins.data()) + 2 * lane_index();
  }

  // A key above `highest` wraps around, to beyond the bins of any range that has been narrowed.
  __device__ __forceinline__ void count_keys(uint32_t highest, int shift) const {
    own_bins()[0] = own_bins()[1] = uint4{};
    __syncwarp();
    const auto* quads = reinterpret_cast<const uint4*>(keys()) + lane_index();
    uint4 next = quads[0];
#pragma unroll 2
    for (int first = 0; first < count_; first += kRun) {
      const uint4 quad = next;
      next = quads[first / 4 + kWarpSize];  // Past the last key lie the columns.
#pragma unroll
      for (const uint32_t key : {quad.x, quad.y, quad.z, quad.w})
        atomicAdd(&header().bins[min((highest - key) >> shift, uint32_t{kBins})], 1);
    }
    __syncwarp();
  }

  struct Bin {
    int index;
    int count;
    int above;  // How many keys the earlier bins hold.
  };

  // The bin of the key that has the rank `needed`, from 1.
  [[nodiscard]] __device__ __forceinline__ Bin find_bin(int needed) const {
    constexpr int kLaneBins = kBins / kWarpSize;
    const auto counts =
        std::bit_cast<std::array<int, kLaneBins>>(std::array{own_bins()[0], own_bins()[1]});
    int own = 0;
#pragma unroll
    for (const int count : counts) own += count;
    const int through = running_sum(own);
    Bin bin{.index = lane_index() * kLaneBins, .count = counts[0], .above = through - own};
#pragma unroll
    for (int i = 1; i < kLaneBins; ++i) {
      if (bin.above + bin.count < needed) bin = {bin.index + 1, counts[i], bin.above + bin.count};
    }
    const int lane = __popc(ballot(through < needed));
    return {from_lane(bin.index, lane), from_lane(bin.count, lane), from_lane(bin.above, lane)};
  }

  // Of the candidates at the threshold, only the first `needed` keep their keys.
  __device__ void break_ties(int needed) const {
#pragma unroll 1
    for (int first = 0; first < count_; first += kWarpSize) {
      uint32_t& key = keys()[first + lane_index()];
      const uint32_t ties = ballot(key == lowest_);
      if (key == lowest_ && __popc(ties & earlier_lanes()) >= needed) key = 0;
      needed -= __popc(ties);
    }
  }

  __device__ __forceinline__ void drop_losers() {
    Appender kept(*this, 0);
#pragma unroll 1
    for (int first = 0; first < count_; first += kRun) {
      std::array<uint32_t, kRun / kWarpSize> own_keys;
      std::array<int, kRun / kWarpSize> own_columns;
#pragma unroll
      for (int i = 0; i < kRun / kWarpSize; ++i) {
        own_keys[i] = keys()[first + lane_index() + i * kWarpSize];
        own_columns[i] = columns()[first + lane_index() + i * kWarpSize];
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kRun / kWarpSize; ++i)
        kept.append(own_keys[i] >= lowest_, own_keys[i], own_columns[i]);
    }
    count_ = kept.count();
  }

  WarpSelectPlan plan_;
  int offset_;
  int count_ = 0;
  int converted_ = 0;
  bool has_threshold_ = false;
  uint32_t lowest_ = radix_key(-kInfinity);  // The threshold. No candidate has a lower key.
  uint32_t highest_ = 0;                     // Of the converted keys.
};

}  // namespace onepass
