// The first step of select_keys: every query's score for every key that it sees.
//
// The warps of a block's last warpgroup take turns to copy tiles of 64 keys, from pages of any
// size. The other three multiply each tile by 128 heads of their own. While one of them weighs and
// adds its products, the tensor cores work for the next.
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/select/score_queries_sm90a.cuh"
#include "ops/select/score_schedule.cuh"

namespace onepass {
namespace {

constexpr int kTileKeys = SelectKeysPlan::kTileKeys;
constexpr int kScorers = SelectKeysPlan::kBlockHeads / kOperandHeads;  // In warpgroups.
constexpr int kScoringWarps = kScorers * kWarpgroupWarps;
constexpr int kThreads = (kScorers + 1) * kWarpgroupSize;

template <typename Element>
struct ScoreMemory {
  static constexpr bool kIsFp8 = std::is_same_v<Element, Float8>;
  static constexpr int kRowBytes = kIndexChannels * sizeof(Element);
  static constexpr int kStages = kIsFp8 ? 16 : 8;

  std::array<std::array<std::byte, kTileKeys * kRowBytes>, kStages> keys;
  std::array<std::array<std::byte, kOperandHeads * kRowBytes>, kScorers> queries;
  std::array<std::array<float, kOperandHeads>, kScorers> weights;
  std::array<std::array<float, kTileKeys>, kIsFp8 ? kStages : 0> scales;
  std::array<uint64_t, kStages> filled;
  std::array<uint64_t, kStages> emptied;
  ScoreSchedule schedule;

  __device__ static ScoreMemory& get() { return *dynamic_shared<ScoreMemory>(); }
};

struct ScoreGrid {
  ScoreGroups groups;
  ScoreChunk chunk;
  int lane_bits;
};

// It stands in for the keys and scales of a bad page, so that no token that sees one gets a list.
// Set bits are NaN in every format. Nothing writes it, but StoredKey has no constant form.
// NOLINTNEXTLINE(*-throwing-static-initialization,*-non-const-global-variables)
alignas(16) __device__ std::array<uint32_t, kIndexChannels / 2> nan_key = [] {
  std::array<uint32_t, kIndexChannels / 2> words{};
  words.fill(UINT32_MAX);
  return words;
}();

__device__ StoredKey find_key(const SelectKeysParams& params, int request, int pool) {
  const StoredKey key = params.cache.key(request, pool);
  if (key.channels != nullptr) [[likely]]
    return key;
  params.cache.report_page(request, pool, params.log);
  return {reinterpret_cast<std::byte*>(&nan_key), reinterpret_cast<float*>(&nan_key)};
}

// Each lane looks up two keys, and then the lanes of a row copy it together.
template <typename Memory>
__device__ void copy_tile(const SelectKeysParams& params, const ScoreGroup& group, int tile,
                          const PipelineState& ring) {
  constexpr int kRowLanes = Memory::kRowBytes / 16;
  Memory& memory = Memory::get();
  std::array<StoredKey, 2> keys;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pool = tile * kTileKeys + half * kWarpSize + lane_index();
    keys[half] = pool < group.keys ? find_key(params, group.request, pool) : StoredKey{};
  }
  PipelineBarriers(memory.emptied).wait_for_previous(ring);
  const int vector = lane_index() % kRowLanes;
#pragma unroll
  for (int first = 0; first < kTileKeys; first += kWarpSize / kRowLanes) {
    const int row = first + lane_index() / kRowLanes;
    const std::byte* source = pointer_from_lane(keys[first / kWarpSize].channels, row % kWarpSize);
    copy_async(
        shared_address(&memory.keys[ring.slot()]) + swizzled_offset<kTileKeys>(row, 8 * vector),
        source + 16 * vector, source != nullptr);
  }
  if constexpr (Memory::kIsFp8) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      copy_word_async(shared_address(&memory.scales[ring.slot()][half * kWarpSize + lane_index()]),
                      keys[half].scale, keys[half].scale != nullptr);
    }
  }
  PipelineBarriers(memory.filled)[ring.slot()].arrive_after_copies();
}

template <typename Memory>
__device__ void copy_keys(const SelectKeysParams& params, const ScoreGroups& groups, int warp) {
  PipelineState ring(Memory::kStages, warp, kWarpgroupWarps);
  int skipped = warp;
  Memory::get().schedule.for_each_group(groups, [&](const ScoreGroup& group, int first, int end) {
    int tile = first + skipped;
#pragma unroll 1
    for (; tile < end; tile += kWarpgroupWarps, ring.advance())
      copy_tile<Memory>(params, group, tile, ring);
    skipped = tile - end;
  });
  wait_for_all_copies();
}

// A warpgroup's part. A lane has 32 heads of one query, for two keys of each tile.
template <typename Element>
class Scorer {
 public:
  using Memory = ScoreMemory<Element>;

  __device__ explicit Scorer(int warpgroup) : warpgroup_(warpgroup) {}

  __device__ __forceinline__ void score(const SelectKeysParams& params, const ScoreGrid& grid,
                                        const ScoreGroup& group, int first_tile, int end_tile) {
    const int lanes = 1 << grid.lane_bits;  // To a query.
    const int first_query = warpgroup_ * 4 >> grid.lane_bits;
    if (first_query >= group.queries) {
      pass(end_tile - first_tile);
      return;
    }
    const int first_token = group.first_token + first_query;
    const Weights weights =
        load_queries({params, grid.lane_bits, first_token, group.queries - first_query});

    const int query = lane_index() % 4 >> grid.lane_bits;
    const bool stores = (lane_index() & (lanes - 1)) == 0 && first_query + query < group.queries;
    float* scores = grid.chunk.of(first_token + query) + first_tile * kTileKeys + own_key();
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; ++tile, scores += kTileKeys, ring_.advance()) {
      std::array<float, 2> sums = score_tile(weights);
      if (lanes > 1) sums = {sum_lanes<2>(sums[0]), sum_lanes<2>(sums[1])};
      if (lanes > 2) sums = {sum_lanes<4, 2>(sums[0]), sum_lanes<4, 2>(sums[1])};
      if (stores) scores[0] = sums[0], scores[8] = sums[1];
    }
  }

 private:
  using Weights = std::array<float, kLaneHeads>;

  __device__ static int own_key() { return warp_index() % kWarpgroupWarps * 16 + lane_index() / 4; }

  // For a group that has no queries left for this warpgroup.
  __device__ void pass(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, ring_.advance()) {
      PipelineBarriers(Memory::get().filled).wait(ring_);
      PipelineBarriers(Memory::get().emptied).arrive_as_warp(ring_);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Weights
  load_queries(const QueryLoader<Element>& loader) const {
    Memory& memory = Memory::get();
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    loader.load({shared_address(&memory.queries[warpgroup_]), memory.weights[warpgroup_].data()});
    fence_async_proxy();
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    Weights weights;
#pragma unroll
    for (int head = 0; head < kLaneHeads; ++head)
      weights[head] = memory.weights[warpgroup_][lane_index() % 4 * kLaneHeads + head];
    return weights;
  }

  __device__ __forceinline__ std::array<float, 2> score_tile(const Weights& weights) const {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.filled).wait(ring_);
    fence_async_proxy();
    const SharedTiles keys(shared_address(&memory.keys[ring_.slot()]));
    const SharedTiles queries(shared_address(&memory.queries[warpgroup_]));
    Accumulator<kOperandHeads> products;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Memory::kRowBytes / 32; ++step) {
      wgmma<Element>(std::span(products), keys.at<SumOver::kColumns>(step / 4 * kTileKeys * 128),
                     step % 4, queries.at<SumOver::kColumns>(step / 4 * kOperandHeads * 128),
                     step % 4, step > 0);
    }
    wgmma_commit();
    std::array<float, 2> scales{1, 1};
    if constexpr (Memory::kIsFp8)
      scales = {memory.scales[ring_.slot()][own_key()], memory.scales[ring_.slot()][own_key() + 8]};
    wgmma_wait<0>(std::span(products));
    PipelineBarriers(memory.emptied).arrive_as_warp(ring_);

    FragmentC sums{};
#pragma unroll
    for (int e = 0; e < kOperandHeads / 2; ++e)
      sums[e % 4] =
          fmaf(weights[e / 4 * 2 + e % 2], max_or_nan(products[e / 4][e % 4], 0), sums[e % 4]);
    return {(sums[0] + sums[1]) * scales[0], (sums[2] + sums[3]) * scales[1]};
  }

  int warpgroup_;
  PipelineState ring_{Memory::kStages, 0, 1};
};

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    select_keys_scores(const __grid_constant__ SelectKeysParams params,
                       const __grid_constant__ ScoreGrid grid) {
  using Memory = ScoreMemory<Element>;
  static_assert(sizeof(Memory) <= kMaxSharedBytes);
  Memory& memory = Memory::get();
  set_up_barriers([&] {
    initialize_pipeline(memory.filled, kWarpSize);
    initialize_pipeline(memory.emptied, kScoringWarps);
  });
  follow_previous_launch();
  memory.schedule.find(grid.groups);
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < kScoringWarps) {
    grow_registers_to<144>();
    Scorer<Element> scorer(warp / kWarpgroupWarps);
    memory.schedule.for_each_group(grid.groups, [&](const ScoreGroup& group, int first, int end) {
      scorer.score(params, grid, group, first, end);
    });
  } else {
    shrink_registers_to<80>();
    copy_keys<Memory>(params, grid.groups, warp - kScoringWarps);
  }
}

}  // namespace

void score_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                     const ScoreChunk& chunk, void* stream) {
  const ScoreGrid grid{.groups = {params, chunk, SelectKeysPlan::kBlockHeads / plan.query_heads},
                       .chunk = chunk,
                       .lane_bits = std::countr_zero<unsigned>(plan.query_heads / kLaneHeads)};
  const auto run = [&]<typename Element>() {
    const LaunchShape shape{.blocks = plan.score_blocks,
                            .threads = kThreads,
                            .shared_bytes = sizeof(ScoreMemory<Element>),
                            .overlaps_previous = chunk.first_token > 0};
    launch<select_keys_scores<Element>>(shape, stream, params, grid);
  };
  params.cache.is_fp8() ? run.template operator()<Float8>()
                        : with_activation_type(params.cache.dtype, run);
}

}  // namespace onepass
