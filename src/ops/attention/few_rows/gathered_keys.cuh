// The few-rows core's key source for scattered keys, for masks and index lists alike.
//
// A *scan* finds a block's keys, and the block attends to them whenever its `Queue` is full:
//   bool done()
//   int fill(queue)                          queues what fits; the whole block calls it together
//   void gather(tile, queue, first, count)   starts loading the warp's slice of a tile of them
//   float bias(queue, index)
#pragma once

#include "ops/attention/common/round_query.cuh"
#include "ops/attention/few_rows/mainloop.cuh"

namespace onepass {

// The block's teams take the queue's tiles in turn. Each tile is one cp.async group.
template <typename Scan, int kTeams, int kMostStages>
struct QueuedKeys {
  static constexpr bool kUsesTma = false;

  const Scan& scan;
  const Scan::Queue& queue;
  int team;
  int stages;
  int count;

  [[nodiscard]] __device__ int steps() const {
    return not_negative(count + (kTeams - team) * kTileKeys - 1) / (kTeams * kTileKeys);
  }

  [[nodiscard]] __device__ int index_of(int step, int key) const {
    return (step * kTeams + team) * kTileKeys + key;
  }

  template <typename Tile>
  __device__ void fetch(const PipelineStep& state, const Tile& tile) const {
    if (state.step < steps()) {
      __syncwarp();
      scan.gather(tile, queue, index_of(state.step, 0), count);
    }
    commit_copies();
  }

  template <typename Tile>
  __device__ void wait(const PipelineStep& /*state*/, const Tile& /*tile*/) const {
    wait_for_copies<kMostStages - 1>(stages - 1);
    __syncwarp();
  }

  [[nodiscard]] __device__ auto mask(int step, int key) const {
    const int index = index_of(step, key);
    const bool exists = index < count;
    const float bias = exists ? scan.bias(queue, index) : -0.0F;
    return
        [exists, bias](float score, int /*query*/) { return exists ? score + bias : -kInfinity; };
  }
};

// Starts copying the queries to where the core expects them, as one group of copies.
template <int kKeySize, typename Core>
__device__ void stage_queries(const Core& core) {
  constexpr int kThreadsPerRow = kFewRowsThreads / Core::kRows;
  const int row = thread_index() / kThreadsPerRow;
  const auto* source = core.query_row(row);
#pragma unroll
  for (int first = 0; first < kKeySize; first += kThreadsPerRow * kVectorSize) {
    const int channel = first + thread_index() % kThreadsPerRow * kVectorSize;
    if (channel < kKeySize) {
      copy_async(core.staged_query(row, channel), source + channel, row < core.rows());
    }
  }
  commit_copies();
}

// The same for float32 queries, which pass through registers to be rounded.
template <typename T, int kKeySize, typename Core>
__device__ void stage_fp32_queries(const Core& core) {
  constexpr int kThreadsPerRow = kFewRowsThreads / Core::kRows;
  constexpr int kVectors = ceil_div(kKeySize, kThreadsPerRow * kVectorSize);
  const int row = thread_index() / kThreadsPerRow;
  const auto* source = core.template query_row<float>(row);
  const auto channel = [](int i) {
    return (i * kThreadsPerRow + thread_index() % kThreadsPerRow) * kVectorSize;
  };
  std::array<Vector<float>, kVectors> vectors{};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (channel(i) < kKeySize && row < core.rows()) vectors[i] = load_vector(source + channel(i));
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (channel(i) < kKeySize)
      store_shared(core.staged_query(row, channel(i)), round_query<T>(vectors[i]));
  }
}

// Attends to all keys that the scan finds. Follows stage_queries or stage_fp32_queries.
template <typename Core, typename Scan>
__device__ void attend_to_scan(Core& core, Scan& scan) {
  auto& queue = core.template source_memory<typename Scan::Queue>();
  QueuedKeys<Scan, Core::kTeams, Core::kMostStages> source{
      .scan = scan, .queue = queue, .team = core.team(), .stages = core.stages(), .count = 0};
  for (bool first = true; first || !scan.done(); first = false) {
    if (!first) __syncthreads();  // The queue is about to be overwritten.
    source.count = scan.fill(queue);
    core.fetch_first_tiles(source);
    if (first) {
      wait_for_copies<Core::kMostStages>(core.stages());
      __syncthreads();
      core.load_query_fragments();
    }
    core.attend(source);
  }
}

}  // namespace onepass
