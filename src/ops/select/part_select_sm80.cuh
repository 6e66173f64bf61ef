// Part select: the exact top k of a long row of scores, by blocks that share no cluster.
//
// Each block selects the best k of its *part* of the row, and stores these *finalists* to the
// workspace. The last block to finish selects among them all. They lie in the order of their
// columns, so ties fall as they would in the row, and the result is that of radix_select. A part
// with NaN passes that on as its finalists' scores.
//
// No block waits for another. Besides the selections' barriers, there are those of
// block_arrives_last.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/counters.cuh"
#include "ops/select/part_select.h"
#include "ops/select/radix_select.cuh"

namespace onepass {

struct PartSelectParams {
  PartSelectPlan plan;
  std::byte* workspace;
  int* counters;
};

// The whole block calls each function together.
class PartSelect {
 public:
  __device__ explicit PartSelect(const PartSelectParams& params)
      : params_(params),
        row_(block_index() / params.plan.parts),
        part_(block_index() % params.plan.parts) {}

  // Among those of the launch.
  [[nodiscard]] __device__ int row() const { return row_; }
  [[nodiscard]] __device__ bool is_first_part() const { return part_ == 0; }

  // Whether a row of so many scores has a part for this block. It always has a first one.
  [[nodiscard]] __device__ bool has_part(int count) const { return part_ < parts_of(count); }

  // For a block that has a part. One of the row's blocks gets what radix_select would give it, and
  // then sees what the others stored before this call. They store nothing, and get true.
  template <typename T, typename Store>
  __device__ __forceinline__ bool run(const T* scores, int count, Store store) const {
    const int k = params_.plan.k;
    const int parts = parts_of(count);
    const int vectors = ceil_div(count, kVectorSize);
    const auto start_of = [&](int part) {
      return min(vectors * part / parts * kVectorSize, count);
    };
    const int start = start_of(part_);
    const Finalists<T> all = finalists<T>();
    const Finalists<T> own{all.scores + part_ * k, all.columns + part_ * k};

    // As a loop, the second selection finds its instructions in the cache.
    scores += start;
    count = start_of(part_ + 1) - start;
#pragma unroll 1
    for (bool is_final = parts == 1;; is_final = true) {
      const bool is_listed = select(scores, count, [&](int first, int listed, auto index_of) {
        if (is_final) {
          store(first, listed,
                [&](int i) { return parts > 1 ? all.columns[index_of(i)] : index_of(i); });
          return;
        }
        for (int i = thread_index(); i < listed; i += kThreads) {
          own.scores[first + i] = scores[index_of(i)];
          own.columns[first + i] = start + index_of(i);
        }
      });
      if (is_final) return is_listed;
      for (int i = thread_index(); i < k && !is_listed; i += kThreads)
        own.scores[i] = from_float<T>(NAN);
      if (!block_arrives_last(params_.counters + row_, parts)) return true;
      scores = all.scores;
      count = parts * k;
    }
  }

 private:
  static constexpr int kThreads = PartSelectPlan::kThreads;

  template <typename T>
  struct Finalists {
    T* scores;
    int* columns;
  };

  template <typename T>
  [[nodiscard]] __device__ Finalists<T> finalists() const {
    const int each = params_.plan.finalists();
    int* columns = reinterpret_cast<int*>(params_.workspace) + int64_t{2} * row_ * each;
    return {reinterpret_cast<T*>(columns + each), columns};
  }

  [[nodiscard]] __device__ int parts_of(int count) const {
    return min(params_.plan.useful_parts(count), params_.plan.parts);
  }

  // By this block alone, however many scores there are.
  template <typename T, typename Store>
  __device__ __forceinline__ bool select(const T* scores, int count, Store store) const {
    const int k = params_.plan.k;
    const int segment = (params_.plan.max_words - 1) * kWarpSize;
    return count <= max(segment, k) ? radix_select(scores, count, k, store)
                                    : radix_select_in_segments(scores, count, k, segment, store);
  }

  const PartSelectParams& params_;
  int row_;
  int part_;
};

}  // namespace onepass
