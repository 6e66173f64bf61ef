// Finds the nth set bit in a row of a mask's bitmap, for the many-rows core's gather warps.
//
// The row is cut into a *segment* for each thread, and the number of bits before each is kept in
// shared memory. Up to 65,536 columns, a lookup then takes one trip to that and one to the bitmap.
#pragma once

#include <array>

#include "ops/attention/many_rows/many_rows_memory_sm90a.cuh"
#include "ops/attention/masked/masked_plan.h"

namespace onepass {

class BitmapIndex {
 public:
  using Vectors = std::array<uint4, 4>;

  struct Sought {
    int first_vector = 0;
    int before = -1;  // The set bits from there up to the one that is sought.
    Vectors vectors{};

    [[nodiscard]] __device__ bool exists() const { return before >= 0; }
  };

  __device__ BitmapIndex(const MaskBitmap& bitmap, int row)
      : row_(reinterpret_cast<const uint4*>(bitmap.row(row))),
        vectors_(bitmap.vectors),
        segment_vectors_(ceil_div(bitmap.vectors, kSegments)) {}

  // Returns the number of set bits. The warpgroup calls this together.
  __device__ int build(SourceScratch& scratch) {
    const auto sync = [] { named_barrier_sync<kWarpgroupWarps>(kGatherWarpgroup); };
    const int segment = thread_index() % kSegments;
    const int end = min((segment + 1) * segment_vectors_, vectors_);
    int own = 0;
#pragma unroll 1
    for (int first = segment * segment_vectors_; first < end; first += 4) {
#pragma unroll
      for (const uint4& vector : load(first, end)) own += count_bits(vector);
    }
    const PrefixSum bits =
        prefix_sum(own, segment / kWarpSize, kWarpgroupWarps, scratch.by_warp.data(), sync);
    scratch.values[segment] = bits.before;
    sync();
    starts_ = scratch.values.data();
#pragma unroll
    for (int i = 0; i < kSegments / kRun; ++i) run_starts_[i] = starts_[i * kRun];
    return count_ = bits.total;
  }

  [[nodiscard]] __device__ Sought seek(int place, bool wanted) const {
    if (!wanted || place >= count_) return {};
    const int run = last_reached(run_starts_, place).index;
    const auto* quads = reinterpret_cast<const int4*>(starts_ + run * kRun);
    const int4 low = quads[0];
    const int4 high = quads[1];
    const auto [index, start] =
        last_reached(std::array{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, place);
    const int first = (run * kRun + index) * segment_vectors_;
    return {first, place - start, load(first, min(first + segment_vectors_, vectors_))};
  }

  // Returns the column.
  [[nodiscard]] __device__ int find(Sought sought) const {
    auto& [first, before, vectors] = sought;
    for (;; first += 4, vectors = load(first, vectors_)) {
      std::array<int, 5> starts{};
#pragma unroll
      for (int i = 0; i < 4; ++i) starts[i + 1] = starts[i] + count_bits(vectors[i]);
      const auto [index, start] = last_reached(starts, before);
      before -= start;
      if (index == 4) continue;
      uint4 vector = vectors[0];
#pragma unroll
      for (int i = 1; i < 4; ++i) vector = index == i ? vectors[i] : vector;
      return (first + index) * MaskBitmap::kVectorColumns + select_bit(vector, before);
    }
  }

 private:
  static constexpr int kSegments = kWarpgroupSize;
  static constexpr int kRun = 8;  // Segments, the first of which has its start in a register.

  struct Reached {
    int index;
    int start;
  };

  // The starts ascend, and `place` reaches the first.
  template <size_t kCount>
  __device__ static Reached last_reached(const std::array<int, kCount>& starts, int place) {
    Reached last{0, starts[0]};
#pragma unroll
    for (int i = 1; i < static_cast<int>(kCount); ++i) {
      if (starts[i] <= place) last = {i, starts[i]};
    }
    return last;
  }

  __device__ static int count_bits(const uint4& bits) {
    return __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
  }

  // The place of the set bit that has `before` others below it.
  __device__ static int select_bit(const uint4& bits, int before) {
    int place = 0;
    const auto skips = [&](int count, int width) {
      const bool upper = before >= count;
      before -= upper ? count : 0;
      place += upper ? width : 0;
      return upper;
    };
    const uint2 pair =
        skips(__popc(bits.x) + __popc(bits.y), 64) ? uint2{bits.z, bits.w} : uint2{bits.x, bits.y};
    uint32_t word = skips(__popc(pair.x), 32) ? pair.y : pair.x;
#pragma unroll
    for (int width = 16; width > 0; width /= 2) {
      if (skips(__popc(word & ((1U << width) - 1)), width)) word >>= width;
    }
    return place;
  }

  [[nodiscard]] __device__ Vectors load(int first, int end) const {
    Vectors vectors{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < end) vectors[i] = __ldca(row_ + first + i);
    }
    return vectors;
  }

  const uint4* row_;
  int vectors_;
  int segment_vectors_;
  const int* starts_ = nullptr;
  std::array<int, kSegments / kRun> run_starts_;
  int count_ = 0;
};

}  // namespace onepass
