// The first step of select_keys: every query's score for every key that it sees.
//
// The kernel is persistent and warp-specialised. The four warps of the last warpgroup are
// producers: they take turns to copy tiles of 64 keys, from pages of any size, into a pipeline of
// stages. The other three warpgroups are consumers: each multiplies every tile by 128 query heads
// of its own. While one consumer is in its epilogue, the weighted sum over heads, the tensor cores
// work for the next. Where one consumer can hold all of a group's queries, as in a decode step, all
// three do so, and take turns with the tiles.
//
//   Barrier            Who arrives                                  Count  Who waits
//   full[stage]        a producer warp's lanes, as their copies end    32  all consumer warps
//   empty[stage]       each consumer warp, after its wgmma             12  the next producer warp
//   named, a consumer  its warps, before and after loading queries    128  the same warps
//
// One __syncthreads publishes the barriers and the scheduler's result.
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/select/index_operands.cuh"
#include "ops/select/key_copier.cuh"
#include "ops/select/score_scheduler.cuh"

namespace onepass {
namespace {

// ---- Configuration and shared memory ------------------------------------------------------------

constexpr int kLaneHeads = 32;
constexpr int kOperandHeads = 4 * kLaneHeads;
constexpr int kTileKeys = SelectKeysPlan::kTileKeys;
constexpr int kConsumers = SelectKeysPlan::kBlockHeads / kOperandHeads;  // In warpgroups.
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
static_assert(kThreads == SelectKeysPlan::kScoreThreads);

template <typename Element>
struct ScoreMemory {
  static constexpr bool kIsFp8 = std::is_same_v<Element, Float8>;
  static constexpr int kRowBytes = kIndexChannels * sizeof(Element);
  static constexpr int kStages = kIsFp8 ? 16 : 8;

  std::array<std::array<std::byte, kTileKeys * kRowBytes>, kStages> keys;
  std::array<std::array<std::byte, kOperandHeads * kRowBytes>, kConsumers> queries;
  std::array<std::array<float, kOperandHeads>, kConsumers> weights;
  std::array<std::array<float, kTileKeys>, kIsFp8 ? kStages : 0> scales;
  std::array<FoundKeys, kWarpgroupWarps> found;
  std::array<uint64_t, kStages> full;
  std::array<uint64_t, kStages> empty;
  ScoreScheduler scheduler;

  __device__ static ScoreMemory& get() { return *dynamic_shared<ScoreMemory>(); }
};

struct ScoreGrid {
  QueryGroups groups;
  ScoreChunk chunk;
  int lane_bits;  // A query's heads take 2^lane_bits adjacent lanes.
};

// ---- Producer -----------------------------------------------------------------------------------

template <typename Element>
__device__ void run_producer(const SelectKeysParams& params, const QueryGroups& groups, int warp) {
  using Memory = ScoreMemory<Element>;
  Memory& memory = Memory::get();
  const KeyCopier<Element, kTileKeys, /*kIsReadOnce=*/false> copier(params, memory.found[warp]);
  PipelineState state(Memory::kStages, warp, kWarpgroupWarps);
  int skipped = warp;
  memory.scheduler.for_each_group(groups, [&](const QueryGroup& group, int first, int end) {
    int tile = first + skipped;
    const KeyWalk walk{group.request, tile * kTileKeys, kWarpgroupWarps * kTileKeys, group.keys};
#pragma unroll 1
    for (int turn = 0; tile < end; ++turn, tile += kWarpgroupWarps, state.advance()) {
      PipelineBarriers(memory.empty).wait_for_previous(state);
      copier.copy(walk, turn, shared_address(&memory.keys[state.slot()]),
                  shared_address(&memory.scales) + state.slot() * kTileKeys * sizeof(float));
      PipelineBarriers(memory.full)[state.slot()].arrive_after_copies();
    }
    skipped = tile - end;
  });
  wait_for_all_copies();
}

// ---- A consumer's queries -----------------------------------------------------------------------

// The queries are the B operand of the wgmma. In its accumulator, each of four adjacent lanes holds
// 32 columns: two in every eight. The operand's rows are ordered so that those columns are 32 heads
// of one query, whose weighted sum then needs no shuffle. A query with more heads takes two or four
// lanes.
struct QueryOperand {
  SharedAddress rows;  // Swizzled.
  float* weights;      // By lane, then by head.
};

// Loads up to `queries` from `first_token` on. Missing heads and queries get zeros.
template <typename Element>
class QueryLoader {
 public:
  __device__ QueryLoader(const SelectKeysParams& params, int lane_bits, int first_token,
                         int queries)
      : params_(&params),
        head_bits_(lane_bits + std::countr_zero(unsigned{kLaneHeads})),
        first_token_(first_token),
        queries_(queries) {}

  __device__ __forceinline__ void load(const QueryOperand& operand) const {
    if constexpr (std::is_same_v<Element, Float8>) {
      if (params_->q_dtype != ONEPASS_FLOAT8_E4M3) {
        quantize(operand);
        return;
      }
    }
    constexpr int kRowVectors = kIndexChannels * sizeof(Element) / 16;
    const int vector = thread() % kRowVectors;
#pragma unroll 4
    for (int index = thread() / kRowVectors; index < kOperandHeads;
         index += kWarpgroupSize / kRowVectors) {
      const std::byte* row = source(index);
      copy_async(address(operand, index, vector), row + vector * 16, row != nullptr);
    }
    operand.weights[thread()] = weight(thread());
    wait_for_all_copies();
  }

 private:
  __device__ static int thread() { return thread_index() % kWarpgroupSize; }

  [[nodiscard]] __device__ int head(int index) const { return index & ((1 << head_bits_) - 1); }
  [[nodiscard]] __device__ bool exists(int index) const {
    return index >> head_bits_ < queries_ && head(index) < params_->heads;
  }

  [[nodiscard]] __device__ const std::byte* source(int index) const {
    return exists(index) ? params_->head(first_token_ + (index >> head_bits_), head(index))
                         : nullptr;
  }

  [[nodiscard]] __device__ float weight(int index) const {
    return exists(index) ? params_->weight(first_token_ + (index >> head_bits_), head(index)) : 0;
  }

  __device__ static SharedAddress address(const QueryOperand& operand, int index, int vector) {
    const int row = index % kLaneHeads / 2 * 8 + index / kLaneHeads * 2 + index % 2;
    return operand.rows + swizzled_offset<kOperandHeads>(row, 8 * vector);
  }

  __device__ void quantize(const QueryOperand& operand) const {
    const int vector = thread() % kHeadLanes;
#pragma unroll 4
    for (int index = thread() / kHeadLanes; index < kOperandHeads;
         index += kWarpgroupSize / kHeadLanes) {
      const float scale = quantize_head(*params_, source(index), address(operand, index, vector));
      if (vector == 0) operand.weights[index] = weight(index) * scale;
    }
  }

  const SelectKeysParams* params_;
  int head_bits_;
  int first_token_;
  int queries_;
};

// ---- Consumer -----------------------------------------------------------------------------------

// One warpgroup. A lane has 32 heads of one query, for two keys of each tile.
template <typename Element>
class Consumer {
 public:
  using Memory = ScoreMemory<Element>;

  __device__ explicit Consumer(int warpgroup) : warpgroup_(warpgroup) {}

  __device__ __forceinline__ void score(const SelectKeysParams& params, const ScoreGrid& grid,
                                        const QueryGroup& group, int first_tile, int end_tile) {
    const int lanes = 1 << grid.lane_bits;  // For each query.
    const bool takes_turns = group.queries * lanes <= 4;
    const int first_query = takes_turns ? 0 : warpgroup_ * 4 >> grid.lane_bits;
    if (first_query >= group.queries) {
      skip_tiles(end_tile - first_tile);
      return;
    }
    const int first_token = group.first_token + first_query;
    const Weights weights =
        load_queries({params, grid.lane_bits, first_token, group.queries - first_query});

    const int query = lane_index() % 4 >> grid.lane_bits;
    const bool stores = (lane_index() & (lanes - 1)) == 0 && first_query + query < group.queries;
    const int step = takes_turns ? kConsumers : 1;
    int tile = min(first_tile + (takes_turns ? warpgroup_ : 0), end_tile);
    skip_tiles(tile - first_tile);
    float* scores = grid.chunk.of(first_token + query) + tile * kTileKeys + own_key();
#pragma unroll 1
    for (; tile < end_tile; tile += step, scores += step * kTileKeys) {
      std::array<float, 2> sums = score_tile(weights);
      if (lanes > 1) sums = {sum_lanes<2>(sums[0]), sum_lanes<2>(sums[1])};
      if (lanes > 2) sums = {sum_lanes<4, 2>(sums[0]), sum_lanes<4, 2>(sums[1])};
      if (stores) scores[0] = sums[0], scores[8] = sums[1];
      state_.advance();
      if (takes_turns) skip_tiles(min(kConsumers, end_tile - tile) - 1);
    }
  }

 private:
  using Weights = std::array<float, kLaneHeads>;

  __device__ static int own_key() { return warp_index() % kWarpgroupWarps * 16 + lane_index() / 4; }

  // Releases stages in which this warpgroup has nothing to do.
  __device__ void skip_tiles(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, state_.advance()) {
      PipelineBarriers(Memory::get().full).wait(state_);
      PipelineBarriers(Memory::get().empty).arrive_as_warp(state_);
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
    // Multiply the keys by the query heads, and release the stage.
    PipelineBarriers(memory.full).wait(state_);
    fence_async_proxy();
    const SharedTiles keys(shared_address(&memory.keys[state_.slot()]));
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
      scales = {memory.scales[state_.slot()][own_key()],
                memory.scales[state_.slot()][own_key() + 8]};
    wgmma_wait<0>(std::span(products));
    PipelineBarriers(memory.empty).arrive_as_warp(state_);

    // Epilogue: ReLU, the weighted sum over this lane's heads, and the keys' scales. Each of four
    // chains has every fourth head, as a lane of select_keys_few_tokens does.
    std::array<Quad, 2> chains{};
#pragma unroll
    for (int e = 0; e < kOperandHeads / 2; ++e) {
      const int head = e / 4 * 2 + e % 2;
      float& sum = chains[e / 2 % 2][head % 4];
      sum = fmaf(weights[head], max_or_nan(products[e / 4][e % 4], 0), sum);
    }
    const auto total = [](const Quad& sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    return {total(chains[0]) * scales[0], total(chains[1]) * scales[1]};
  }

  int warpgroup_;
  PipelineState state_{Memory::kStages, 0, 1};
};

// ---- The kernel ---------------------------------------------------------------------------------

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    select_keys_scores(const __grid_constant__ SelectKeysParams params,
                       const __grid_constant__ ScoreGrid grid) {
  using Memory = ScoreMemory<Element>;
  static_assert(sizeof(Memory) == SelectKeysPlan::score_memory_bytes(Memory::kIsFp8));
  Memory& memory = Memory::get();
  set_up_barriers([&] {
    initialize_pipeline(memory.full, kWarpSize);
    initialize_pipeline(memory.empty, kConsumerWarps);
  });
  follow_previous_launch();
  memory.scheduler.find(grid.groups);
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers_to<144>();
    Consumer<Element> consumer(warp / kWarpgroupWarps);
    memory.scheduler.for_each_group(grid.groups, [&](const QueryGroup& group, int first, int end) {
      consumer.score(params, grid, group, first, end);
    });
  } else {
    shrink_registers_to<80>();
    run_producer<Element>(params, grid.groups, warp - kConsumerWarps);
  }
}

}  // namespace

void score_keys_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                     const ScoreChunk& chunk, void* stream) {
  const ScoreGrid grid{.groups = {params, chunk, SelectKeysPlan::kBlockHeads / plan.query_heads},
                       .chunk = chunk,
                       .lane_bits = std::countr_zero<unsigned>(plan.query_heads / kLaneHeads)};
  const Launch& planned = chunk.first_token == 0 ? plan.first_scores : plan.later_scores;
  const auto run = [&]<typename Element>() {
    launch<select_keys_scores<Element>>(planned, stream, params, grid);
  };
  params.cache.is_fp8() ? run.template operator()<Float8>()
                        : with_activation_type(params.cache.dtype, run);
}

}  // namespace onepass
