// The router for many tokens: a GEMM whose logits stay in shared memory.
//
// A cluster takes 128 tokens. Each of its blocks multiplies them by a tile of the experts over a
// part of the hidden size, and leaves the sums where its stages were. Each block also *owns* an
// equal share of the tokens. A warp collects such a token's sums, adds them in order and chooses
// its routes.
//
//   Warps 0-7   consumers: two warpgroups with 64 tokens each
//   Warp 8      producer: one lane issues TMA loads
//   Warps 9-15  load the biases
//
//   Barrier          Count  Arrives                                Waits
//   full[s]          1      the producer, with TMA's bytes         consumers
//   empty[s]         8      each consumer warp, after its wgmmas   the producer
//   named 0          8      each consumer warp, after its product  the same, before they store sums
//   cluster, first   all    after the sums are stored              all, before they collect any
//   cluster, second  all    after the last is collected            all, before they exit
#include <array>
#include <bit>
#include <cstddef>
#include <span>

#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/moe/route/selection.cuh"

namespace onepass::many_tokens {
namespace {

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
constexpr int kEqualRegisters = 128;  // For each thread, before and after the product.
constexpr int kRowBytes = 2 * kKBlockColumns;
constexpr int kRowPadding = 8;  // Floats between the rows of sums, against bank conflicts.

// A tile of experts is two halves of kHalf, each the width of one wgmma.
struct Stage {
  std::array<std::byte, kTokens * kRowBytes> x;
  std::array<std::array<std::byte, kMaxTileExperts / 2 * kRowBytes>, 2> weights;
};

// The biases follow this.
struct SharedStorage {
  std::array<Stage, kStages> stages;
  std::array<uint64_t, kStages> full;
  std::array<uint64_t, kStages> empty;

  __device__ static SharedStorage& get() { return *dynamic_shared<SharedStorage>(); }
};

struct Problem {
  CUtensorMap x;
  CUtensorMap weight;
  Divisor splits;
  int owned_tokens;
  int k_blocks;
};

// What one block multiplies.
struct Share {
  int first_token;
  int expert_tile;
  int split;
  int first_k_block;
  int k_blocks;

  __device__ static Share of_block(const Problem& problem) {
    const auto [expert_tile, split] = problem.splits.divide(cluster_rank());
    const auto start = [&](int part) {
      return problem.splits.divide(part * problem.k_blocks).quotient;
    };
    return {cluster_index() * kTokens, expert_tile, split, start(split),
            start(split + 1) - start(split)};
  }
};

// ---- The product --------------------------------------------------------------------------------

template <int kHalf>
__device__ void produce(const Problem& problem, const Share& share) {
  auto& storage = SharedStorage::get();
  PipelineState state(kStages, 0, 1);
#pragma unroll 1
  for (int k_block = 0; k_block < share.k_blocks; ++k_block, state.advance()) {
    PipelineBarriers(storage.empty).wait_for_previous(state);
    const Mbarrier full = PipelineBarriers(storage.full)[state.slot()];
    const auto& stage = storage.stages[state.slot()];
    const int column = (share.first_k_block + k_block) * kKBlockColumns;
    full.arrive_expecting((kTokens + 2 * kHalf) * kRowBytes);
    tma_load(shared_address(&stage.x), problem.x, {0, 0, share.first_token, column}, full,
             L2Policy::kEvictFirst);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tma_load(shared_address(&stage.weights[half]), problem.weight,
               {0, 0, (2 * share.expert_tile + half) * kHalf, column}, full);
    }
  }
}

template <int kHalf>
using Sums = std::array<Accumulator<kHalf>, 2>;

// A stage is released once the next one's wgmmas have been issued.
template <typename T, int kHalf>
__device__ __forceinline__ Sums<kHalf> multiply(int k_blocks, int warp) {
  auto& storage = SharedStorage::get();
  Sums<kHalf> sums{};
  PipelineState state(kStages, 0, 1);
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block, state.advance()) {
    PipelineBarriers(storage.full).wait(state);
    const SharedTiles stage(shared_address(&storage.stages[state.slot()]));
    const auto x = stage.at<SumOver::kColumns>(warp / kWarpgroupWarps * 64 * kRowBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kKBlockColumns / 16; ++i) {
      const auto weights =
          stage.at<SumOver::kColumns>(offsetof(Stage, weights) + i % 2 * sizeof(Stage::weights[0]));
      wgmma<T>(std::span(sums[i % 2]), x, i / 2, weights, i / 2);
    }
    wgmma_commit();
    wgmma_wait<1>();
    PipelineBarriers(storage.empty)[state.behind(1).slot()].arrive_if(k_block > 0 &&
                                                                      lane_index() == 0);
  }
  wgmma_wait<0>(std::span(sums[0]), std::span(sums[1]));
  return sums;
}

template <int kHalf>
constexpr int kRowFloats = 2 * kHalf + kRowPadding;

template <int kHalf>
__device__ __forceinline__ void store_sums(const Sums<kHalf>& sums, int warp) {
  float* const first = dynamic_shared<float>() +
                       (16 * warp + lane_index() / 4) * kRowFloats<kHalf> + lane_index() % 4 * 2;
#pragma unroll
  for (int tile = 0; tile < 2 * kHalf / 8; ++tile) {
    const FragmentC& fragment = sums[tile / (kHalf / 8)][tile % (kHalf / 8)];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      *reinterpret_cast<float2*>(first + 8 * row * kRowFloats<kHalf> + 8 * tile) = {
          fragment[2 * row], fragment[2 * row + 1]};
    }
  }
}

// ---- The owner ----------------------------------------------------------------------------------

template <int kOwn>
constexpr int kExpertTiles = kOwn / 8;

template <int kOwn>
using LaneQuads = std::array<Quad, ceil_div(kOwn, 4)>;  // One in each 128 experts.

// Adds up the sums of one of the cluster's tokens. A block sends slowly, so a warp asks all at
// once.
template <int kHalf, int kOwn, int kSplits = 1>
__device__ LaneQuads<kOwn> collect(int splits, int token) {
  if constexpr (kExpertTiles<kOwn> * kSplits < kMaxCluster) {
    if (splits > kSplits) return collect<kHalf, kOwn, 2 * kSplits>(splits, token);
  }
  constexpr int kExperts = kExpertTiles<kOwn> * 2 * kHalf;
  constexpr int kQuads = ceil_div(kExperts, 4 * kWarpSize);
  const SharedAddress own = shared_address(dynamic_shared<float>() + token * kRowFloats<kHalf>) +
                            lane_index() * sizeof(Quad);
  std::array<std::array<float4, kSplits>, kQuads> parts{};
#pragma unroll
  for (int i = 0; i < kQuads * kSplits; ++i) {
    const int first = i / kSplits * 4 * kWarpSize;
    const ClusterAddress source(own, first / (2 * kHalf) * kSplits + i % kSplits);
    if (first + 4 * lane_index() < kExperts)
      parts[i / kSplits][i % kSplits] = source.load_float4(first % (2 * kHalf) * sizeof(float));
  }
  LaneQuads<kOwn> sums{};
#pragma unroll
  for (int i = 0; i < kQuads * kSplits; ++i)
    add_to(sums[i / kSplits], std::bit_cast<Quad>(parts[i / kSplits][i % kSplits]));
  return sums;
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename T, int kHalf, int kOwn>
__global__ void __launch_bounds__(kThreads, 1)
    route_many_tokens(const __grid_constant__ RouteParams params,
                      const __grid_constant__ Problem problem) {
  const auto& storage = SharedStorage::get();
  if (warp_index() == 1 && lane_index() < 2)
    prefetch_tensor_map(lane_index() == 0 ? problem.x : problem.weight);
  set_up_barriers([&] {
    initialize_pipeline(storage.full, 1);
    initialize_pipeline(storage.empty, kConsumerWarps);
  });
  __syncthreads();
  follow_previous_launch();

  const Share share = Share::of_block(problem);
  auto& biases = *dynamic_shared<Biases<kOwn>>(sizeof(storage));
  static_assert(sizeof(storage) + sizeof(biases) <= kSharedBytes);
  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers_to<200>();
    const Sums<kHalf> sums = multiply<T, kHalf>(share.k_blocks, warp);
    named_barrier_sync<kConsumerWarps>(0);
    store_sums<kHalf>(sums, warp);
    shrink_registers_to<kEqualRegisters>();
    publish_to_cluster();
  } else {
    shrink_registers_to<56>();
    if (warp > kConsumerWarps) {
      constexpr int kFirstThread = (kConsumerWarps + 1) * kWarpSize;
      biases.template load<T, kThreads - kFirstThread>(params, thread_index() - kFirstThread);
    } else if (elect_one()) {
      produce<kHalf>(problem, share);
    }
    __syncwarp();
    publish_to_cluster();
    grow_registers_to<kEqualRegisters>();  // Any earlier, this would spin beside the consumers.
  }

  // The warps' own memory lies behind the sums.
  constexpr int kSumsBytes = kTokens * kRowFloats<kHalf> * sizeof(float);
  static_assert(kSumsBytes + kWarps * sizeof(SelectionMemory<kOwn>) <= sizeof(storage.stages));
  SelectionMemory<kOwn>& memory = dynamic_shared<SelectionMemory<kOwn>>(kSumsBytes)[warp];
  const int first_row = cluster_rank() * problem.owned_tokens;
  const int end = min(params.shape.tokens - share.first_token, first_row + problem.owned_tokens);
#pragma unroll 1
  for (int row = first_row + warp; row < end; row += kWarps) {
    const LaneQuads<kOwn> sums = collect<kHalf, kOwn>(problem.splits.value(), row);
#pragma unroll
    for (int i = 0; i < ceil_div(kOwn, 4); ++i) {
      if (const int expert = 4 * (i * kWarpSize + lane_index()); expert < kOwn * kWarpSize)
        store_quad(&memory.row[expert],
                   to_scores<T>(params, biases, share.first_token + row, expert, sums[i]));
    }
    Selection<kOwn>(params, biases, memory).route(share.first_token + row);
  }
  finish_cluster_reads();
  wait_for_cluster_reads();
}

}  // namespace
}  // namespace onepass::many_tokens

void onepass::route_many_tokens_cuda(const RouteParams& params, const RoutePlan& plan,
                                     void* stream) {
  using namespace many_tokens;
  const RouteShape& shape = params.shape;
  const auto map = [&](const Rows& matrix, int rows, int box_rows) {
    return make_tensor_map({matrix.data, {0, 0, 2 * matrix.stride}}, {1, 1, rows, shape.hidden},
                           {.rows = box_rows});
  };
  const Problem problem{.x = map(params.x, shape.tokens, kTokens),
                        .weight = map(params.weight, shape.experts, plan.tile_experts / 2),
                        .splits = Divisor(plan.splits),
                        .owned_tokens = kTokens / (plan.splits * plan.expert_tiles),
                        .k_blocks = ceil_div(shape.hidden, kKBlockColumns)};
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<9, 17, 32>(lane_experts(shape.experts), [&]<int kOwn>() {
      with_constant<64, 128, 144>(plan.tile_experts / 2, [&]<int kHalf>() {
        if constexpr (kOwn == 9 || kHalf == 128)
          launch<route_many_tokens<T, kHalf, kOwn>>(plan.launch, stream, params, problem);
      });
    });
  });
}
