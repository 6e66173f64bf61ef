// Merges the partial results of an item's teams and splits inside the launch that made them.
//
// The item's output is cut into quads of 4 channels, and each block of a cluster owns a run of
// them. It merges those from its neighbours' shared memory. If the item has several clusters, the
// owners of a run then meet in the workspace, and the last to arrive merges again. Parts are always
// taken in the same order, so the result does not depend on who that is.
#pragma once

#include <array>
#include <cstdint>

#include "core/formats.h"
#include "device/cluster_hopper.cuh"
#include "device/vector.cuh"
#include "ops/attention/few_rows_plan.h"
#include "ops/attention/online_softmax.cuh"

namespace onepass {

// What a block works on. Row r of a key set is head r % group of its query number r / group.
struct FewRowsItem {
  int index;
  int split;
  int key_set;  // Counted apart from the KV head.
  int kv_head;
  int first_row;

  // Later row tiles go first: under a causal mask they have the most keys.
  __device__ static FewRowsItem of_block(const FewRowsPlan& plan, int rows_per_tile,
                                         int block = block_index()) {
    const auto [index, split] = plan.splits.divide(block);
    const auto [set_and_head, tile] = plan.row_tiles.divide(index);
    const auto [key_set, kv_head] = plan.kv_heads.divide(set_and_head);
    return {index, split, key_set, kv_head, (plan.row_tiles.value() - 1 - tile) * rows_per_tile};
  }
};

struct MergeScratch {
  PartialQuad* partials;  // [item][cluster][quad]
  uint32_t* counters;     // [item][rank in cluster]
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

// Counts this block in, once its threads' stores are done. The last of `expected` blocks gets true,
// sees everyone's stores, and leaves the counter at zero.
__device__ inline bool arrive_last(void* counter, uint32_t expected) {
  const auto count_in = [&] {
    uint32_t earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
    return earlier;
  };
  __syncthreads();
  return __syncthreads_or(static_cast<int>(thread_index() == 0 && count_in() == expected - 1)) != 0;
}

// The inverse of the softmax's denominator, to which the sink is added exactly once, here.
__device__ inline float normalizer(float max, float sum, float sink) {
  return reciprocal_approx(sum + softmax_weight(sink, max));
}

template <typename T>
__device__ void store_normalized(T* destination, const PartialQuad& total, float sink) {
  const float factor = normalizer(total.max, total.sum, sink);
  const auto& values = total.values;
  uint2 words{pack_pair<T>(values[0] * factor, values[1] * factor),
              pack_pair<T>(values[2] * factor, values[3] * factor)};
  if (total.sum == 0) words = {0, 0};
  store_words(destination, words);
}

// Each block has left its partial results at the start of its shared memory, as [team][row].
template <int kValueSize, int kRows, int kThreads = kFewRowsThreads>
class SplitMerge {
 public:
  // Only the first `rows` rows exist.
  __device__ SplitMerge(const FewRowsPlan& plan, MergeScratch scratch, int item, int split,
                        int rows)
      : plan_(plan) {
    const auto [cluster, rank] = plan.cluster_size.divide(split);
    const int run = plan.cluster_size.divide(rows * kQuadsPerRow).quotient;
    cluster_ = cluster;
    first_ = rank * run;
    end_ = first_ + run;
    workspace_ = scratch.partials + item * plan.clusters * kQuads;
    counter_ = scratch.counters + item * plan.cluster_size.value() + rank;
  }

  // Calls finish(row, channel, total) for each quad, in exactly one thread of the item.
  template <typename Finish>
  __device__ void run(Finish finish) const {
    const auto finish_quad = [&](unsigned quad, const PartialQuad& total) {
      finish(quad / kQuadsPerRow, quad % kQuadsPerRow * 4, total);
    };
    publish_to_cluster();
    merge_cluster([&](int quad, const PartialQuad& total) {
      if (plan_.clusters == 1) {
        finish_quad(quad, total);
      } else {
        workspace_[cluster_ * kQuads + quad] = total;
      }
    });
    finish_cluster_reads();
    if (plan_.clusters > 1 && arrive_last(counter_, plan_.clusters)) merge_workspace(finish_quad);
    wait_for_cluster_reads();
  }

 private:
  static constexpr FewRowsLayout kLayout{.sizes = {kValueSize, kValueSize}, .rows = kRows};
  static constexpr int kTeams = kLayout.teams();
  static constexpr int kPitch = kLayout.partial_pitch();
  static constexpr int kQuadsPerRow = kValueSize / 4;
  static constexpr int kQuads = kRows * kQuadsPerRow;
  static_assert(kQuadsPerRow % kMaxClusterSize == 0);

  // Adjacent lanes take a quad's teams, and each of them takes all the blocks.
  template <int kClusterSize>
  __device__ static PartialQuad merge_quad(unsigned quad) {
    const int row = thread_index() % kTeams * kRows + quad / kQuadsPerRow;
    const SharedAddress start = shared_address(dynamic_shared<char>()) + row * kPitch;
    std::array<PartialQuad, kClusterSize> parts;
#pragma unroll
    for (int rank = 0; rank < kClusterSize; ++rank) {
      const ClusterAddress remote(start, rank);
      const float4 values = remote.load_float4(quad % kQuadsPerRow * 16);
      const float2 stats = remote.load_float2(kValueSize * 4);
      parts[rank] = {{values.x, values.y, values.z, values.w}, stats.x, stats.y};
    }
    return combine<kTeams>(parts);
  }

  __device__ static PartialQuad merge_quad(int quad, int cluster_size) {
    if (cluster_size == 8) return merge_quad<8>(quad);
    if (cluster_size == 4) return merge_quad<4>(quad);
    return cluster_size == 2 ? merge_quad<2>(quad) : merge_quad<1>(quad);
  }

  template <typename Store>
  __device__ void merge_cluster(Store store) const {
#pragma unroll 1
    for (int round = first_; round < end_; round += kThreads / kTeams) {
      const int quad = round + thread_index() / kTeams;
      if (round + warp_index() * (kWarpSize / kTeams) >= end_) break;
      const int safe = min(quad, end_ - 1);  // The rest of the warp still shuffles.
      const PartialQuad total = merge_quad(safe, plan_.cluster_size.value());
      if (quad < end_ && thread_index() % kTeams == 0) store(quad, total);
    }
  }

  template <typename Store>
  __device__ void merge_workspace(Store store) const {
    constexpr int kBatch = 8;
#pragma unroll 1
    for (int quad = first_ + thread_index(); quad < end_; quad += kThreads) {
      std::array<PartialQuad, 1 + kBatch> parts{empty_quad()};
#pragma unroll 1
      for (int first = 0; first < plan_.clusters; first += kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int cluster = first + i;
          parts[1 + i] =
              cluster < plan_.clusters ? workspace_[cluster * kQuads + quad] : empty_quad();
        }
        parts[0] = combine<1>(parts);
      }
      store(quad, parts[0]);
    }
  }

  const FewRowsPlan& plan_;
  PartialQuad* workspace_;  // The item's.
  uint32_t* counter_;
  int cluster_;
  int first_;  // The block's run of quads.
  int end_;
};

}  // namespace onepass
