// A block's share of the scores of a chunk of tokens: each query's, for every key that it sees.
//
// The block is warp-specialised. The four warps of the last warpgroup are producers: they take
// turns to copy tiles of 64 keys, from pages of any size, into a pipeline of stages. The other
// three warpgroups are consumers: each multiplies every tile by 128 query heads of its own. While
// one consumer is in its epilogue, the weighted sum over heads, the tensor cores work for the next.
// Where one consumer can hold all of a group's queries, as in a decode step, all three do so, and
// take turns with the tiles.
//
//   Barrier            Who arrives                                  Count  Who waits
//   full[stage]        a producer warp, once its copies have landed     1  all consumer warps
//   empty[stage]       each consumer warp, after its wgmma             12  the next producer warp
//   named, a consumer  its warps, before and after loading queries    128  the same warps
//
// One __syncthreads publishes the scheduler's result. The pipeline runs on from one share to the
// next, so its barriers are set up only once.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/select/key_copier.cuh"
#include "ops/select/query_loader_sm90a.cuh"
#include "ops/select/score_scheduler.cuh"

namespace onepass::scoring {

// ---- Configuration and shared memory ------------------------------------------------------------

inline constexpr int kTileKeys = SelectKeysPlan::kTileKeys;
inline constexpr int kConsumers = SelectKeysPlan::kBlockHeads / QueryOperand::kHeads;
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
static_assert(kThreads == SelectKeysPlan::kScoreThreads);

template <typename Element>
struct Memory {
  static constexpr bool kIsFp8 = std::is_same_v<Element, Float8>;
  static constexpr int kRowBytes = kIndexChannels * sizeof(Element);
  static constexpr int kStages = kIsFp8 ? 16 : 8;

  // These last as long as the block. `spare` is the kernel's, and the scorer never touches it.
  alignas(16) std::array<std::byte, 48> spare;
  std::array<uint64_t, kStages> full;
  std::array<uint64_t, kStages> empty;
  int tiles;  // That have passed through the pipeline, modulo two laps.

  // Between two shares, the kernel may use the rest for something else.
  alignas(16) std::array<FoundKeys, kWarpgroupWarps> found;
  std::array<std::array<float, QueryOperand::kHeads>, kConsumers> weights;
  ScoreScheduler scheduler;
  std::array<std::array<float, kTileKeys>, kIsFp8 ? kStages : 0> scales;
  alignas(1024) std::array<std::array<std::byte, kTileKeys * kRowBytes>, kStages> keys;
  std::array<std::array<std::byte, QueryOperand::kHeads * kRowBytes>, kConsumers> queries;

  __device__ static Memory& get() { return *dynamic_shared<Memory>(); }

  // The state of a warp that takes every `stride`-th tile from number `tile` on.
  __device__ static PipelineState state_at(int tile, int stride) {
    const PipelineState state(kStages, tile % kStages, stride);
    return tile / kStages % 2 == 0 ? state : state.behind(kStages);
  }
};

// ---- Producer -----------------------------------------------------------------------------------

// A warp hands over each tile once it has started to copy its next. The fence that wgmma needs
// waits for a warp's stores, so it costs far less here than in a consumer.
template <typename Element>
__device__ __forceinline__ void run_producer(const SelectKeysParams& params,
                                             const QueryGroups& groups, int earlier_tiles) {
  Memory<Element>& memory = Memory<Element>::get();
  const int warp = uniform_warp_index() - kConsumerWarps;
  const KeyCopier<Element, kTileKeys, /*kIsReadOnce=*/false> copier(params, memory.found[warp]);
  PipelineState state = memory.state_at(earlier_tiles + warp, kWarpgroupWarps);
  bool is_copying = false;
  const auto hand_over = [&] {
    if (!is_copying) return;
    fence_async_proxy();
    PipelineBarriers(memory.full).arrive_as_warp(state.behind(kWarpgroupWarps));
  };
  int skipped = warp;
  memory.scheduler.for_each_group(groups, [&](const QueryGroup& group, int first, int end) {
    int tile = first + skipped;
    const KeyWalk walk{group.request, tile * kTileKeys, kWarpgroupWarps * kTileKeys, group.keys};
#pragma unroll 1
    for (int turn = 0; tile < end; ++turn, tile += kWarpgroupWarps, state.advance()) {
      PipelineBarriers(memory.empty).wait_for_previous(state);
      copier.copy(walk, turn, shared_address(&memory.keys[state.slot()]),
                  shared_address(&memory.scales) + state.slot() * kTileKeys * sizeof(float));
      commit_copies();
      wait_for_copies<1>();
      hand_over();
      is_copying = true;
    }
    skipped = tile - end;
    earlier_tiles = (earlier_tiles + end - first) % (2 * memory.kStages);
  });
  wait_for_all_copies();
  hand_over();
  if (thread_index() == kThreads - 1) memory.tiles = earlier_tiles;
}

// ---- Consumer -----------------------------------------------------------------------------------

// One warpgroup. A lane has 32 heads of one query, for two keys of each tile.
template <typename Element>
class Consumer {
 public:
  __device__ explicit Consumer(int earlier_tiles)
      : memory_(find_memory()),
        warpgroup_(uniform_warp_index() / kWarpgroupWarps),
        state_(Shared::state_at(earlier_tiles, 1)) {}

  // There is at least one tile.
  __device__ __forceinline__ void score(const SelectKeysParams& params, const ScoreChunk& chunk,
                                        int lane_bits, const QueryGroup& group, int first_tile,
                                        int end_tile) {
    const int tiles = uniform(end_tile - first_tile);
    const int lanes = 1 << lane_bits;  // For each query.
    const bool takes_turns = group.queries * lanes <= 4;
    const int first_query = takes_turns ? 0 : warpgroup_ * 4 >> lane_bits;
    if (first_query >= group.queries) {
      skip_tiles(tiles);
      return;
    }
    const int first_token = group.first_token + first_query;
    const Weights weights =
        load_queries({params, lane_bits, first_token, group.queries - first_query});

    // Without opaque(), the compiler would work out the row's address again for each tile.
    const int query = lane_index() % 4 >> lane_bits;
    float* scores = chunk.of(first_token + query) + first_tile * kTileKeys + own_key();
    const Output output{
        .scores = std::bit_cast<float*>(opaque(std::bit_cast<uint64_t>(scores))),
        .is_stored = (lane_index() & (lanes - 1)) == 0 && first_query + query < group.queries};
    if (takes_turns) {
      score_in_turns(weights, lanes, tiles, output);
    } else if (lanes == 1) {  // The constant takes a branch out of the loop.
      score_all(weights, 1, tiles, output);
    } else {
      score_all(weights, lanes, tiles, output);
    }
  }

 private:
  using Shared = Memory<Element>;
  using Weights = std::array<float, QueryOperand::kLaneHeads>;
  using Sums = std::array<float, 2>;

  // Where a lane's two scores of a tile go.
  struct Output {
    float* scores;
    bool is_stored;

    // A branch here would cost the loop its uniform registers.
    __device__ void store(int tile, const Sums& sums, bool exists = true) const {
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %0, 0;"
          " @p st.global.f32 [%1], %2; @p st.global.f32 [%1 + 32], %3; }" ::"r"(
              static_cast<uint32_t>(is_stored && exists)),
          "l"(scores + int64_t{tile} * kTileKeys), "f"(sums[0]), "f"(sums[1])
          : "memory");
    }
  };

  // The shuffle keeps the address in a register. Otherwise each tile would begin by deriving it
  // from a special register, which is slow to read.
  __device__ static Shared* find_memory() {
    const int address = uniform(static_cast<int>(shared_address(&Shared::get())));
    return static_cast<Shared*>(__cvta_shared_to_generic(address));
  }

  __device__ static int own_key() { return warp_index() % kWarpgroupWarps * 16 + lane_index() / 4; }

  __device__ void wait_for_tile() const { PipelineBarriers(memory_->full).wait(state_); }

  // During a tile's products, it stores the previous tile's scores and waits for the next tile.
  __device__ __forceinline__ void score_all(const Weights& weights, int lanes, int tiles,
                                            const Output& output) {
    Sums sums{};
    wait_for_tile();
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      sums = score_tile(weights, lanes, [&] {
        output.store(tile - 1, sums, /*exists=*/tile > 0);
        if (tile + 1 < tiles) wait_for_tile();
      });
    }
    output.store(tiles - 1, sums);
  }

  __device__ __forceinline__ void score_in_turns(const Weights& weights, int lanes, int tiles,
                                                 const Output& output) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if (tile % kConsumers != warpgroup_) {
        skip_tiles(1);
        continue;
      }
      wait_for_tile();
      output.store(tile, score_tile(weights, lanes, [] {}));
    }
  }

  // Releases stages in which this warpgroup has nothing to do.
  __device__ void skip_tiles(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, state_.advance()) {
      wait_for_tile();
      PipelineBarriers(memory_->empty).arrive_as_warp(state_);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Weights
  load_queries(const QueryLoader<Element>& loader) const {
    Shared& memory = *memory_;
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    loader.load({shared_address(&memory.queries[warpgroup_]), memory.weights[warpgroup_].data()});
    fence_async_proxy();
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);
    Weights weights;
#pragma unroll
    for (int head = 0; head < QueryOperand::kLaneHeads; ++head)
      weights[head] =
          memory.weights[warpgroup_][lane_index() % 4 * QueryOperand::kLaneHeads + head];
    return weights;
  }

  // The tile has arrived. While the tensor cores work on it, the state is already the next tile's,
  // and meanwhile() is called.
  template <typename Meanwhile>
  __device__ __forceinline__ Sums score_tile(const Weights& weights, int lanes,
                                             Meanwhile meanwhile) {
    // Multiply the keys by the query heads, and release the stage.
    const PipelineState stage = state_;
    const SharedTiles keys(shared_address(&memory_->keys));
    const SharedTiles queries(shared_address(&memory_->queries[warpgroup_]));
    const uint32_t first_key = not_negative(stage.slot()) * kTileKeys * Shared::kRowBytes;
    Accumulator<QueryOperand::kHeads> products;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Shared::kRowBytes / 32; ++step) {
      wgmma<Element>(std::span(products),
                     keys.at<SumOver::kColumns>(first_key + step / 4 * kTileKeys * 128), step % 4,
                     queries.at<SumOver::kColumns>(step / 4 * QueryOperand::kHeads * 128), step % 4,
                     step > 0);
    }
    wgmma_commit();
    state_.advance();
    Sums scales{1, 1};
    if constexpr (Shared::kIsFp8)
      scales = {memory_->scales[stage.slot()][own_key()],
                memory_->scales[stage.slot()][own_key() + 8]};
    meanwhile();
    wgmma_wait<0>(std::span(products));
    PipelineBarriers(memory_->empty).arrive_as_warp(stage);

    // Epilogue: ReLU, the weighted sum over this lane's heads, and the keys' scales. Each of four
    // chains has every fourth head, as a lane of select_keys_few_tokens does.
    std::array<Quad, 2> chains{};
#pragma unroll
    for (int e = 0; e < QueryOperand::kHeads / 2; ++e) {
      const int head = e / 4 * 2 + e % 2;
      float& sum = chains[e / 2 % 2][head % 4];
      sum = fmaf(weights[head], max_or_nan(products[e / 4][e % 4], 0), sum);
    }
    const auto total = [](const Quad& sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    Sums sums{total(chains[0]) * scales[0], total(chains[1]) * scales[1]};
    if (lanes > 1) [[unlikely]] {
      sums = {sum_lanes<2>(sums[0]), sum_lanes<2>(sums[1])};
      if (lanes > 2) sums = {sum_lanes<4, 2>(sums[0]), sum_lanes<4, 2>(sums[1])};
    }
    return sums;
  }

  Shared* memory_;
  int warpgroup_;
  PipelineState state_;
};

// ---- The block ----------------------------------------------------------------------------------

// The whole block calls this once, before its first share.
template <typename Element>
__device__ void set_up() {
  static_assert(sizeof(Memory<Element>) ==
                SelectKeysPlan::score_memory_bytes(Memory<Element>::kIsFp8));
  Memory<Element>& memory = Memory<Element>::get();
  set_up_barriers([&] {
    initialize_pipeline(memory.full, 1);
    initialize_pipeline(memory.empty, kConsumerWarps);
    memory.tiles = 0;
  });
}

// The whole block calls this, and passes a barrier before it takes another share. There are as many
// shares as blocks.
template <typename Element>
__device__ __forceinline__ void score_share(const SelectKeysParams& params, const GroupShape& shape,
                                            const ScoreChunk& chunk, int share) {
  Memory<Element>& memory = Memory<Element>::get();
  const QueryGroups groups(params, shape, chunk);
  memory.scheduler.find(groups, share);
  const int earlier_tiles = not_negative(uniform(memory.tiles));
  __syncthreads();

  if (uniform_warp_index() < kConsumerWarps) {
    Consumer<Element> consumer(earlier_tiles);
    memory.scheduler.for_each_group(groups, [&](const QueryGroup& group, int first, int end) {
      consumer.score(params, chunk, shape.lane_bits, group, first, end);
    });
  } else {
    run_producer<Element>(params, groups, earlier_tiles);
  }
}

}  // namespace onepass::scoring
