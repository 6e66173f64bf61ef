// Merges the partial results of a work tile's KV splits, inside the launch that made them.
// workspace_merge.cuh does the same on a GPU without clusters.
//
// The output is cut into *quads* of 4 channels, and each block of a cluster owns a run of quads,
// which it merges from distributed shared memory. If the work tile has several clusters, each owner
// then stores its run in the workspace, and the last of that run's owners to arrive merges again.
// Parts are always taken in the same order, so the bits do not depend on which block is last.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "device/cluster.cuh"
#include "ops/attention/common/split_merge.cuh"

namespace onepass {

// Each block has left its partial results at the start of its shared memory, as [team][row].
// The wgmma cores have one team. Clusters of kOneRoundFrom blocks or more merge in one round.
template <int kValueSize, int kRows, int kTeams, int kThreads, int kOneRoundFrom = kMaxClusterSize>
class ClusterMerge {
 public:
  static constexpr int kPitch = partial_pitch(kValueSize);

  // Only the first `rows` rows exist.
  __device__ ClusterMerge(const SplitPlan& plan, MergeScratch scratch, MergeSlot slot, int split,
                          int rows)
      : plan_(plan), clusters_(slot.clusters) {
    const auto [cluster, rank] = plan.cluster_size.divide(split);
    const int run = plan.cluster_size.divide(rows * kQuadsPerRow).quotient;
    cluster_ = cluster;
    first_ = rank * run;
    end_ = first_ + run;
    results_ = static_cast<ClusterResult*>(scratch.partials) + slot.first_result;
    counter_ = scratch.counters + slot.work_tile * plan.cluster_size.value() + rank;
  }

  // Calls finish(row, channel, total) for each quad, in exactly one thread of the work tile.
  template <typename Finish>
  __device__ void run(Finish finish) const {
    const auto finish_quad = [&](unsigned quad, const PartialQuad& total) {
      finish(quad / kQuadsPerRow, quad % kQuadsPerRow * 4, total);
    };
    publish_to_cluster();
    merge_cluster([&](int quad, const PartialQuad& total) {
      if (clusters_ == 1) {
        finish_quad(quad, total);
      } else {
        results_[cluster_].store(quad, total);
      }
    });
    finish_cluster_reads();
    if (clusters_ > 1 && block_arrives_last(counter_, clusters_)) merge_workspace(finish_quad);
    wait_for_cluster_reads();
  }

 private:
  static constexpr int kQuadsPerRow = kValueSize / 4;
  static constexpr int kQuads = kRows * kQuadsPerRow;

  __device__ static constexpr int quads_of_thread(int cluster_size) {
    return ceil_div(kQuads * kTeams, cluster_size * kThreads);
  }

  // The quads that a thread has in flight. Each of a quad's lanes then stores another of them.
  static constexpr int kBatch = round_up(quads_of_thread(kOneRoundFrom), kTeams);
  using Batch = std::array<PartialQuad, kBatch>;

  using ClusterResult = StoredPartial<kValueSize, kRows>;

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

  // Threads beyond the run's end repeat its last quad, since their warp still shuffles.
  template <int kClusterSize>
  [[nodiscard]] __device__ Batch merge_batch(int first) const {
    Batch totals{};
#pragma unroll
    for (int i = 0; i < std::min(quads_of_thread(kClusterSize), +kBatch); ++i)
      totals[i] = merge_quad<kClusterSize>(min(first + i * (kThreads / kTeams), end_ - 1));
    return totals;
  }

  [[nodiscard]] __device__ Batch merge_batch(int first, int cluster_size) const {
    if (cluster_size == 8) return merge_batch<8>(first);
    if (cluster_size == 4) return merge_batch<4>(first);
    return cluster_size == 2 ? merge_batch<2>(first) : merge_batch<1>(first);
  }

  template <typename Store>
  __device__ void merge_cluster(Store store) const {
#pragma unroll 1
    for (int round = first_; round < end_; round += kBatch * kThreads / kTeams) {
      const int first = round + thread_index() / kTeams;
      if (round + warp_index() * (kWarpSize / kTeams) >= end_) break;
      const Batch totals = merge_batch(first, plan_.cluster_size.value());
      const int team = thread_index() % kTeams;
#pragma unroll
      for (int i = 0; i < kBatch; i += kTeams) {
        PartialQuad total = totals[i];
#pragma unroll
        for (int other = 1; other < kTeams; ++other) {
          if (team == other) total = totals[i + other];
        }
        const int quad = first + (i + team) * (kThreads / kTeams);
        if (quad < end_) store(quad, total);
      }
    }
  }

  // The many-rows core has long runs in few clusters, the few-rows core short runs in many.
  template <typename Store>
  __device__ void merge_workspace(Store store) const {
    constexpr bool kLongRuns = kRows > 2 * kRowsPerFragment;
    constexpr int kQuadsAtOnce = kLongRuns ? 8 : 1;
    constexpr int kClustersAtOnce = kLongRuns ? 2 : 8;
#pragma unroll 1
    for (int first = first_ + thread_index(); first < end_; first += kQuadsAtOnce * kThreads) {
      std::array<PartialQuad, kQuadsAtOnce> totals;
      totals.fill(empty_quad());
#pragma unroll 1
      for (int cluster = 0; cluster < clusters_; cluster += kClustersAtOnce) {
#pragma unroll
        for (int i = 0; i < kQuadsAtOnce; ++i)
          add_clusters<kClustersAtOnce>(totals[i], min(first + i * kThreads, end_ - 1), cluster);
      }
#pragma unroll
      for (int i = 0; i < kQuadsAtOnce; ++i) {
        if (first + i * kThreads < end_) store(first + i * kThreads, totals[i]);
      }
    }
  }

  template <int kCount>
  __device__ void add_clusters(PartialQuad& total, int quad, int first) const {
    std::array<PartialQuad, 1 + kCount> parts{total};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      parts[1 + i] = first + i < clusters_ ? results_[first + i].load(quad) : empty_quad();
    total = combine<1>(parts);
  }

  const SplitPlan& plan_;
  int clusters_;
  ClusterResult* results_;  // The work tile's, one for each cluster.
  uint32_t* counter_;
  int cluster_;
  int first_;  // The block's run of quads.
  int end_;
};

}  // namespace onepass
