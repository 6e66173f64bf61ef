// What merging an item's splits takes on any GPU: where they meet, their partial results, and the
// counters that tell the last to arrive. split_merge_sm90.cuh does the merge.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "device/vector.cuh"
#include "onepass/core.h"
#include "ops/attention/common/online_softmax.cuh"
#include "ops/attention/common/split_plan.h"

namespace onepass {

// What a block works on. Row r of a key set is head r % group of its query number r / group.
struct ItemSplit {
  int index;
  int split;
  int key_set;  // Counted apart from the KV head.
  int kv_head;
  int first_row;

  // Later row tiles go first: under a causal mask they have the most keys.
  __device__ static ItemSplit of_block(const SplitPlan& plan, int rows_per_tile,
                                       int block = block_index()) {
    const auto [index, split] = plan.splits.divide(block);
    const auto [set_and_head, tile] = plan.row_tiles.divide(index);
    const auto [key_set, kv_head] = plan.kv_heads.divide(plan.first_key_set + set_and_head);
    return {index, split, key_set, kv_head, (plan.row_tiles.value() - 1 - tile) * rows_per_tile};
  }
};

struct MergeScratch {
  void* partials;      // [item][cluster]
  uint32_t* counters;  // [item][rank in cluster]

  static MergeScratch of(const onepass_context& context) {
    return {context.workspace, static_cast<uint32_t*>(context.counters)};
  }
};

// Where an item's clusters meet in the scratch memory, if it has several.
struct Meeting {
  int clusters;
  int first_result;
  int item;  // Names its counters.

  __device__ static Meeting of(const SplitPlan& plan, const ItemSplit& item) {
    return {plan.clusters, item.index * plan.clusters, item.index};
  }
};

// A split's result for four adjacent channels of one row: the sums of exp(score - max) * value and
// of exp(score - max).
struct PartialQuad {
  Quad values;
  float max;
  float sum;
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
    const float weight = softmax_weight(part.max, total.max);
    total.sum = fmaf(weight, part.sum, total.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] = fmaf(weight, part.values[i], total.values[i]);
  }
  total.sum = sum_lanes<kLanes>(total.sum);
#pragma unroll
  for (float& value : total.values) value = sum_lanes<kLanes>(value);
  return total;
}

// Counts in one of `expected` parties, after a barrier for the threads whose stores it stands for.
// The last gets true, sees everyone's stores, and leaves the counter at zero.
__device__ inline bool count_in(void* counter, uint32_t expected) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

// The same for a whole block.
__device__ inline bool arrive_last(void* counter, uint32_t expected) {
  __syncthreads();
  return any_thread(thread_index() == 0 && count_in(counter, expected));
}

// The inverse of the softmax's denominator, to which the sink is added exactly once, here.
__device__ inline float normalizer(float max, float sum, float sink) {
  return reciprocal_approx(sum + softmax_weight(sink, max));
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
