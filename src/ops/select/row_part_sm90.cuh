// A block's part of a row of scores, which may start anywhere.
//
// The row is cut into words of 32 scores, from the multiple of 16 bytes at or before its start. A
// block's first and last word may thus reach past the row. Two warps hold these *edges* in
// registers, a score to a lane, and all other words are read in whole vectors.
#pragma once

#include <array>
#include <cstdint>

#include "device/cluster_sm90.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/select/top_k.h"

namespace onepass {

template <typename T>
class RowPart {
 public:
  __device__ RowPart(const T* scores, int count) : scores_(scores) {
    const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(scores) % 16 / sizeof(T));
    const int row_words = ceil_div(skew + count, kWarpSize);
    int share = row_words;
    if (cluster_size() > 1) {
      share = max(ceil_div(row_words, cluster_size()), TopKPlan::kFewestWords);
      blocks_ = ceil_div(row_words, share);
    }
    words_ = min(share, row_words - cluster_rank() * share);
    first_place_ = cluster_rank() * share * kWarpSize - skew;

    const int edge = place(edge_word(), lane_index());
    has_edge_score_ = edge_word() >= 0 && edge >= 0 && edge < count;
    if (has_edge_score_) edge_score_ = scores[edge];
  }

  // Of the cluster's, those that have a part.
  [[nodiscard]] __device__ int blocks() const { return blocks_; }
  [[nodiscard]] __device__ int words() const { return words_; }

  [[nodiscard]] __device__ int place(int word, int index) const {
    return first_place_ + word * kWarpSize + index;
  }
  __device__ float operator[](int place) const { return to_float(scores_[place]); }

  // This warp's, or -1.
  [[nodiscard]] __device__ int edge_word() const {
    if (warp_index() >= min(words_, 2)) return -1;
    return warp_index() == 0 ? 0 : words_ - 1;
  }
  [[nodiscard]] __device__ bool has_edge_score() const { return has_edge_score_; }
  [[nodiscard]] __device__ float edge_score() const { return to_float(edge_score_); }

  // Calls body(vector, scores) for this thread's share of what lies between the edges.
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
            scores_ + (first_place_ + min(first + i * block_size(), end - 1) * kVectorSize));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int vector = first + i * block_size();
        if (vector < end) body(vector, unpack(loaded[i]));
      }
    }
  }

 private:
  const T* scores_;
  int first_place_;
  int words_;
  int blocks_ = 1;
  T edge_score_{};
  bool has_edge_score_;
};

}  // namespace onepass
