// What all split-KV merges share: the partial results, their slots in the workspace, and the
// counters that find the last split to arrive. See cluster_merge.cuh and workspace_merge.cuh.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "device/counters.cuh"
#include "device/vector.cuh"
#include "onepass/core.h"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/common/split_plan.h"

namespace onepass {

// A work tile, and the KV split of it that a block takes. Row r of a key set is head r % group of
// the set's query number r / group.
struct WorkTile {
  int index;
  int split;
  int key_set;  // The request, query or group; the KV head is not part of this number.
  int kv_head;
  int first_row;

  // Later row tiles go first: under a causal mask they have the most keys.
  __device__ static WorkTile of_block(const SplitPlan& plan, int rows_per_tile,
                                      int block = block_index()) {
    const auto [index, split] = plan.splits.divide(block);
    const auto [set_and_head, tile] = plan.row_tiles.divide(index);
    const auto [key_set, kv_head] = plan.kv_heads.divide(plan.first_key_set + set_and_head);
    return {index, split, key_set, kv_head, (plan.row_tiles.value() - 1 - tile) * rows_per_tile};
  }
};

struct MergeScratch {
  void* partials;      // [work tile][cluster]
  uint32_t* counters;  // [work tile][rank in cluster]

  static MergeScratch of(const onepass_context& context) {
    return {context.workspace, static_cast<uint32_t*>(context.counters)};
  }
};

// Where in the MergeScratch a work tile's clusters merge, if it has several.
struct MergeSlot {
  int clusters;
  int first_result;
  int work_tile;  // Selects the counters.

  __device__ static MergeSlot of(const SplitPlan& plan, const WorkTile& work) {
    return {plan.clusters, work.index * plan.clusters, work.index};
  }
};

// A split's result for four adjacent channels of one row: the sums of exp(score - max) * value and
// of exp(score - max).
struct PartialQuad {
  Quad values;
  float max;
  float sum;
};

// A cluster's result in the workspace. See cluster_result_bytes.
template <int kValueSize, int kRows>
struct StoredPartial {
  static constexpr int kQuads = kRows * kValueSize / 4;
  static constexpr unsigned kShortestRun = kValueSize / 4 / kMaxClusterSize;
  static_assert(kValueSize / 4 % kMaxClusterSize == 0);

  std::array<float4, kQuads> values;
  std::array<float2, kQuads / kShortestRun> totals;

  __device__ void store(unsigned quad, const PartialQuad& part) {
    static_assert(sizeof(*this) == cluster_result_bytes(kRows, kValueSize));
    values[quad] = {part.values[0], part.values[1], part.values[2], part.values[3]};
    if (quad % kShortestRun == 0) totals[quad / kShortestRun] = {part.max, part.sum};
  }

  [[nodiscard]] __device__ PartialQuad load(unsigned quad) const {
    const float4 own = values[quad];
    const float2 shared = totals[quad / kShortestRun];
    return {{own.x, own.y, own.z, own.w}, shared.x, shared.y};
  }
};

struct IgnoreTotals {
  __device__ void operator()(int /*query*/, int /*head*/, float /*max*/, float /*sum*/) const {}
};

__device__ inline PartialQuad empty_quad() { return {.values = {}, .max = -kInfinity, .sum = 0}; }

// Merges the parts that kLanes adjacent lanes hold. All of them get the result.
template <int kLanes, size_t kCount>
__device__ PartialQuad combine(const std::array<PartialQuad, kCount>& parts) {
  PartialQuad total = empty_quad();
#pragma unroll
  for (const PartialQuad& part : parts) total.max = fmaxf(total.max, part.max);
  total.max = max_lanes<kLanes>(total.max);
#pragma unroll
  for (const PartialQuad& part : parts) {
    const float weight = softmax_exp(part.max, total.max);
    total.sum = fmaf(weight, part.sum, total.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] = fmaf(weight, part.values[i], total.values[i]);
  }
  total.sum = sum_lanes<kLanes>(total.sum);
#pragma unroll
  for (float& value : total.values) value = sum_lanes<kLanes>(value);
  return total;
}

// The inverse of the softmax's denominator, to which the sink is added exactly once, here.
__device__ inline float normalizer(float max, float sum, float sink) {
  return reciprocal_approx(sum + softmax_exp(sink, max));
}

template <typename T>
__device__ void store_normalized(T* destination, const PartialQuad& total, float sink) {
  const float factor = normalizer(total.max, total.sum, sink);
  const auto& values = total.values;
  if constexpr (std::is_same_v<T, float>) {
    const float4 all{values[0] * factor, values[1] * factor, values[2] * factor,
                     values[3] * factor};
    store_words(destination, total.sum == 0 ? float4{} : all);
  } else {
    uint2 words{pack_pair<T>(values[0] * factor, values[1] * factor),
                pack_pair<T>(values[2] * factor, values[3] * factor)};
    if (total.sum == 0) words = {0, 0};
    store_words(destination, words);
  }
}

}  // namespace onepass
