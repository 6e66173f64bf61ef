// Merges the partial results of an item's splits inside the launch that made them.
//
// The item's output is cut into quads of 4 channels, and each block of a cluster owns a run of
// them. It merges those from its neighbours' shared memory. If the item has several clusters, the
// owners of a run then meet in the workspace, and the last to arrive merges again. Parts are always
// taken in the same order, so the result does not depend on who that is.
#pragma once

#include <array>
#include <cstdint>

#include "device/cluster_hopper.cuh"
#include "device/vector.cuh"
#include "ops/attention/few_rows_plan.h"
#include "ops/attention/online_softmax.cuh"

namespace onepass {

struct MergeScratch {
  PartialQuad* partials;  // [item][cluster][quad]
  uint32_t* counters;     // [item][rank in cluster]
};

__device__ inline PartialQuad empty_quad() { return {.values = {}, .max = -kInfinity, .sum = 0}; }

template <size_t kCount>
__device__ PartialQuad combine(const PartialQuad& first,
                               const std::array<PartialQuad, kCount>& others) {
  PartialQuad total{.values = {}, .max = first.max, .sum = 0};
#pragma unroll
  for (const PartialQuad& part : others) total.max = fmaxf(total.max, part.max);
  const auto add = [&](const PartialQuad& part) {
    const float weight = softmax_weight(part.max, total.max);
    total.sum = fmaf(weight, part.sum, total.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] = fmaf(weight, part.values[i], total.values[i]);
  };
  add(first);
#pragma unroll
  for (const PartialQuad& part : others) add(part);
  return total;
}

// For each quad in [first, end), calls store(quad, the merge of load(quad, part) over all parts).
// When there are fewer quads than threads, several lanes share each quad's parts.
template <int kLoadsInFlight, typename Load, typename Store>
__device__ void merge_quads(int first, int end, int parts, Load load, Store store) {
  int lane_bits = 0;
  while ((2 << lane_bits) <= min(parts, kWarpSize) &&
         (end - first) << (lane_bits + 1) <= kFewRowsThreads) {
    ++lane_bits;
  }
  const int lanes = 1 << lane_bits;
  const int lane = thread_index() & (lanes - 1);

  for (int round = first; round < end; round += kFewRowsThreads >> lane_bits) {
    const int quad = round + (thread_index() >> lane_bits);
    PartialQuad total = empty_quad();
    for (int part = lane; part < parts && quad < end; part += kLoadsInFlight * lanes) {
      std::array<PartialQuad, kLoadsInFlight> batch;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        batch[i] = part + i * lanes < parts ? load(quad, part + i * lanes) : empty_quad();
      }
      total = combine(total, batch);
    }

    float max = total.max;
    for (int bit = 1; bit < lanes; bit *= 2) max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, bit));
    total = combine(total, std::array{PartialQuad{.values = {}, .max = max, .sum = 0}});
    for (int bit = 1; bit < lanes; bit *= 2) {
      total.sum += __shfl_xor_sync(kAllLanes, total.sum, bit);
#pragma unroll
      for (float& value : total.values) value += __shfl_xor_sync(kAllLanes, value, bit);
    }
    if (lane == 0 && quad < end) store(quad, total);
  }
}

// Counts this block in, once its threads' stores are done. The last of `expected` blocks gets true,
// sees everyone's stores, and leaves the counter at zero.
__device__ inline bool arrive_last(uint32_t* counter, int expected) {
  __syncthreads();
  uint32_t earlier = UINT32_MAX;
  if (thread_index() == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
  }
  return __syncthreads_or(static_cast<int>(earlier == static_cast<uint32_t>(expected - 1))) != 0;
}

// Divides by the softmax's denominator, to which the sink is added exactly once, here.
template <typename T>
__device__ void store_normalized(T* destination, const PartialQuad& total, float sink) {
  const float factor = 1.0F / (total.sum + softmax_weight(sink, total.max));
  const auto& values = total.values;
  uint2 words{pack_pair<T>(values[0] * factor, values[1] * factor),
              pack_pair<T>(values[2] * factor, values[3] * factor)};
  if (total.sum == 0) words = {0, 0};
  *reinterpret_cast<uint2*>(destination) = words;
}

// `partials` is this block's shared memory: [team][row] as FewRowsLayout describes. Calls
// finish(row, channel, total) for each quad of the first `rows` rows, in exactly one block.
template <typename Core, typename Finish>
__device__ void merge_splits(const std::byte* partials, int rows, int item, int split,
                             const FewRowsPlan& plan, MergeScratch scratch, Finish finish) {
  constexpr FewRowsLayout kLayout = Core::kLayout;
  constexpr int kQuadsPerRow = kLayout.sizes.value / 4;
  constexpr int kTeams = kLayout.teams();
  constexpr int kRows = kLayout.rows;
  constexpr int kPitch = kLayout.partial_pitch();
  const int cluster_size = plan.cluster_size.value();
  const auto [cluster, rank] = plan.cluster_size.divide(split);
  const int quads = rows * kQuadsPerRow;
  const int run = plan.cluster_size.divide(quads + cluster_size - 1).quotient;
  const int first = min(rank * run, quads);
  const int end = min(first + run, quads);

  const auto from_neighbour = [&](int quad, int part) {
    const int row = part % kTeams * kRows + quad / kQuadsPerRow;
    const auto* floats =
        reinterpret_cast<const float4*>(in_cluster_block(partials + row * kPitch, part / kTeams));
    const float4 values = floats[quad % kQuadsPerRow];
    const float2 stats = *reinterpret_cast<const float2*>(floats + kQuadsPerRow);
    return PartialQuad{{values.x, values.y, values.z, values.w}, stats.x, stats.y};
  };
  const auto in_workspace = [&](int quad, int part) -> PartialQuad& {
    return scratch.partials[(item * plan.clusters + part) * kRows * kQuadsPerRow + quad];
  };
  const auto finish_quad = [&](int quad, const PartialQuad& total) {
    finish(quad / kQuadsPerRow, quad % kQuadsPerRow * 4, total);
  };

  publish_to_cluster();
  const int own_cluster = cluster;
  merge_quads<4>(first, end, cluster_size * kTeams, from_neighbour,
                 [&](int quad, const PartialQuad& total) {
                   if (plan.clusters == 1) {
                     finish_quad(quad, total);
                   } else {
                     in_workspace(quad, own_cluster) = total;
                   }
                 });
  finish_cluster_reads();
  if (plan.clusters > 1 &&
      arrive_last(scratch.counters + item * cluster_size + rank, plan.clusters)) {
    merge_quads<8>(first, end, plan.clusters, in_workspace, finish_quad);
  }
  wait_for_cluster_reads();
}

}  // namespace onepass
