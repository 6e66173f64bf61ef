// The split-K GEMM, for few tokens. Its time goes into reading the weights once.
//
// The operands are swapped: weights are wgmma's A operand, so as few as 8 tokens fill an
// instruction. A thread block multiplies one weight block by one tile of tokens over a range of K
// blocks. A cluster holds all the splits of a tile and, in a gated GEMM, both the gate and the up.
//
//   Warps 0-7  consumers: two warpgroups with 64 weight rows each, which also run the epilogue
//   Warp 8     weight producer: one lane issues TMA loads
//   Warp 9     input producer: x by TMA, and the FP8 scales by cp.async
//
//   Barrier          Count    Arrives                               Waits
//   weights_full[s]  1        weight producer, with TMA's bytes     consumers; weight producer,
//                                                                   to limit the loads in flight
//   inputs_full[s]   1 + 32   input producer: one lane with TMA's   consumers
//                             bytes, and each after its cp.async
//   empty[s]         8        each consumer warp, after its wgmma   both producers
//   named barrier 0  8 warps  consumers, after the main loop        consumers, before their sums
//                                                                   overwrite the stages
//   cluster, first   all      once the block's sums are stored      all, before the epilogue
//   cluster, second  all      after the epilogue                    all, before they exit
//
// Two blocks fit a multiprocessor. So the next GEMM's blocks can start and load their first weights
// while this one's finish, and memory stays busy from one GEMM to the next.
#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/cluster.cuh"
#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "ops/common/swiglu_steps.cuh"
#include "ops/matmul/operands_sm90a.cuh"

namespace onepass {
namespace {

using namespace split_k;

constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
static_assert(kThreads == (kConsumerWarps + 2) * kWarpSize);

// ---- Shared memory ------------------------------------------------------------------------------

// One token's partial sums for a weight block. Each of 16 lanes reads 8 columns as two runs of 4.
// A run lies next to the following lane's, as distributed shared memory is slow to read otherwise.
class alignas(16) TokenSums {
 public:
  __device__ float& operator[](int column) {
    return values_[column / 8 * 4 + column / 4 % 2 * kSecondRun + column % 4];
  }

  [[nodiscard]] __device__ Floats load_from(int rank) const {
    const ClusterAddress first(shared_address(&values_[lane_index() % 16 * 4]), rank);
    const float4 low = first.load_float4(0);
    const float4 high = first.load_float4(kSecondRun * sizeof(float));
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

 private:
  static constexpr int kSecondRun = 68;  // The gap spreads a fragment's stores over the banks.

  std::array<float, kSecondRun + 64> values_;
};

// The weights and the inputs have a pipeline each.
template <int kTokens>
struct SharedStorage {
  static constexpr int kWeightStages = weight_stages(kTokens);
  static constexpr int kInputStages = input_stages(kTokens);
  static_assert(kInputStages <= kWeightStages);

  struct Stages {
    std::array<std::array<std::byte, kWeightTileBytes>, kWeightStages> weights;
    std::array<std::array<std::byte, kTokens * kKBlockBytes>, kInputStages> x;
  };
  struct alignas(8) Scales {
    std::array<float, kTokens> tokens;
    float weights;
  };

  union {
    Stages stages;
    std::array<TokenSums, kTokens> sums;  // After the main loop.
  };
  std::array<Scales, kInputStages> scales;
  std::array<uint64_t, kWeightStages> weights_full;
  std::array<uint64_t, kInputStages> inputs_full;
  std::array<uint64_t, kWeightStages> empty;  // Releases a K block's stage in both pipelines.

  __device__ static SharedStorage& get() { return *dynamic_shared<SharedStorage>(); }
};

// The stages that hold one K block.
template <int kTokens>
struct PipelineStates {
  PipelineState weights{SharedStorage<kTokens>::kWeightStages, 0, 1};
  PipelineState inputs{SharedStorage<kTokens>::kInputStages, 0, 1};

  __device__ void advance() { weights.advance(), inputs.advance(); }
};

// ---- Work tiles ---------------------------------------------------------------------------------

struct Schedule {
  Divisor splits;
  Divisor token_tiles;
  Pacing pacing;
};

// This thread block's part of the GEMM. In a gated GEMM, even ranks take the gate and odd ranks the
// up.
struct WorkTile {
  int weight_block;
  bool is_up;
  int first_token;
  int first_k_block;
  int k_blocks;

  __device__ WorkTile(const MatmulShape& shape, const Schedule& schedule, int tile_tokens) {
    const auto [column_tile, token_tile] = schedule.token_tiles.divide(cluster_index());
    const auto start_of = [&](int split) {
      return schedule.splits.divide(split * shape.k_blocks()).quotient;
    };
    const int split = shape.is_gated ? cluster_rank() / 2 : cluster_rank();
    weight_block = column_tile;
    is_up = shape.is_gated && cluster_rank() % 2 == 1;
    first_token = token_tile * tile_tokens;
    first_k_block = start_of(split);
    k_blocks = start_of(split + 1) - first_k_block;
  }
};

// ---- Producers ----------------------------------------------------------------------------------

// The previous kernel does not write the weights, so this producer does not wait for it.
template <typename Storage>
__device__ void produce_weights(const OperandMaps& maps, const Schedule& schedule,
                                const WorkTile& tile) {
  const bool reads_once = schedule.token_tiles.value() == 1;
  const L2Policy policy = reads_once ? L2Policy::kEvictFirst : L2Policy::kNormal;
  Storage& storage = Storage::get();
  const PipelineBarriers full(storage.weights_full);
  PipelineState state(Storage::kWeightStages, 0, 1);
#pragma unroll 1
  for (int k_block = 0; k_block < tile.k_blocks; ++k_block, state.advance()) {
    PipelineBarriers(storage.empty).wait_for_previous(state);
    const int in_flight =
        k_block < Storage::kWeightStages ? int{Pacing::kFirstInFlight} : schedule.pacing.in_flight;
    full.wait(state.behind(in_flight));
    full[state.slot()].arrive_expecting(kWeightTileBytes);
    tma_load(
        shared_address(&storage.stages.weights[state.slot()]), maps.weights(tile.is_up),
        OperandMaps::coordinates(tile.weight_block * kWeightBlock, tile.first_k_block + k_block),
        full[state.slot()], policy);
  }
}

// Scales may have any strides, so a warp copies them word by word.
template <int kTokens>
class ScaleCopies {
 public:
  __device__ ScaleCopies(const MatmulParams& params, const WorkTile& tile)
      : weights_(weight_scales(params, tile.weight_block, tile.is_up)) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      tokens_[i] = token_scales(params, tile.first_token + i * kWarpSize + lane_index());
    // Like the weights, their scales are in no cache.
    for (int k_block = lane_index(); k_block < tile.k_blocks; k_block += kWarpSize)
      prefetch_to_l2(weights_.address(tile.first_k_block + k_block));
  }

  // Ends with the lane's arrival at `full`.
  __device__ void copy(int k_block, const SharedStorage<kTokens>::Scales& scales,
                       Mbarrier full) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int token = i * kWarpSize + lane_index();
      if (token < kTokens)
        copy_word_async(shared_address(&scales.tokens[token]), tokens_[i].address(k_block));
    }
    if (lane_index() == 0)
      copy_scale(shared_address(&scales.weights), weights_.address(k_block), weights_.dtype);
    arrive_after_scales(full, weights_.dtype);
  }

 private:
  static constexpr int kPerLane = ceil_div(kTokens, kWarpSize);

  ScaleRow weights_;
  std::array<ScaleRow, kPerLane> tokens_;
};

template <bool kScaled, int kTokens>
__device__ void produce_inputs(const MatmulParams& params, const OperandMaps& maps,
                               const WorkTile& tile) {
  auto& storage = SharedStorage<kTokens>::get();
  prefetch_tensor_map(maps.x);
  const auto scales = kScaled ? std::optional(ScaleCopies<kTokens>(params, tile)) : std::nullopt;
  wait_for_previous_launch();

  PipelineStates<kTokens> states;
#pragma unroll 1
  for (int k_block = tile.first_k_block; k_block < tile.first_k_block + tile.k_blocks;
       ++k_block, states.advance()) {
    // The empty barriers are numbered by weight stage. This one is that of the K block which last
    // used the input stage.
    PipelineBarriers(storage.empty)
        .wait(states.weights.behind(SharedStorage<kTokens>::kInputStages));
    const int slot = states.inputs.slot();
    const Mbarrier full = PipelineBarriers(storage.inputs_full)[slot];
    if (elect_one()) {
      full.arrive_expecting(kTokens * kKBlockBytes);
      tma_load(shared_address(&storage.stages.x[slot]), maps.x,
               OperandMaps::coordinates(tile.first_token, k_block), full);
    }
    if constexpr (kScaled) {
      scales->copy(k_block, storage.scales[slot], full);
    } else {
      full.arrive_after_copies();
    }
  }
}

// ---- Consumers ----------------------------------------------------------------------------------

// A warpgroup's accumulator: 64 rows of weights by all of the tile's tokens.
template <typename Element, int kTokens>
class Consumer {
 public:
  using Storage = SharedStorage<kTokens>;

  // In FP8 each K block has scales of its own, so it is summed apart, then scaled and added.
  __device__ void add_k_block(const PipelineStates<kTokens>& states) {
    PipelineBarriers(Storage::get().weights_full).wait(states.weights);
    PipelineBarriers(Storage::get().inputs_full).wait(states.inputs);
    if constexpr (std::is_same_v<Element, Float8>) {
      Accumulator<kTokens> unscaled;
      issue_wgmmas(unscaled, states, false);
      const Factors factors = read_factors(states.inputs.slot());
      wait_and_release(unscaled, states.weights);
#pragma unroll
      for (int e = 0; e < kTokens / 2; ++e)
        sums_[e / 4][e % 4] =
            fmaf(factors[e / 4][e % 2], unscaled[e / 4][e % 4], sums_[e / 4][e % 4]);
    } else {
      issue_wgmmas(sums_, states, true);
      wait_and_release(sums_, states.weights);
    }
  }

  // Transposes the accumulator into shared memory, where the sums lie token by token.
  __device__ void store() const {
    const int row = warp_index() * 16 + lane_index() / 4;
#pragma unroll
    for (int e = 0; e < kTokens / 2; ++e)
      Storage::get().sums[e / 4 * 8 + first_token() + e % 2][row + e / 2 % 2 * 8] =
          sums_[e / 4][e % 4];
  }

 private:
  // The weights' scale times that of each of the lane's tokens.
  using Factors = std::array<std::array<float, 2>, kTokens / 8>;

  __device__ static int first_token() { return lane_index() % 4 * 2; }

  __device__ void issue_wgmmas(Accumulator<kTokens>& result, const PipelineStates<kTokens>& states,
                               bool accumulate) const {
    const SharedTiles stages(shared_address(&Storage::get().stages));
    const auto weights = stages.at<SumOver::kColumns>(states.weights.slot() * kWeightTileBytes +
                                                      warpgroup_ * kWeightTileBytes / 2);
    const auto x = stages.at<SumOver::kColumns>(offsetof(typename Storage::Stages, x) +
                                                states.inputs.slot() * kTokens * kKBlockBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kWgmmasPerKBlock; ++i)
      wgmma<Element>(std::span(result), weights, i, x, i, accumulate || i > 0);
    wgmma_commit();
  }

  __device__ static void wait_and_release(Accumulator<kTokens>& result,
                                          const PipelineState& state) {
    wgmma_wait<0>(std::span(result));
    PipelineBarriers(Storage::get().empty).arrive_as_warp(state);
  }

  __device__ static Factors read_factors(int slot) {
    const auto& scales = Storage::get().scales[slot];
    Factors factors;
#pragma unroll
    for (int tile = 0; tile < kTokens / 8; ++tile) {
      const auto pair = *reinterpret_cast<const float2*>(&scales.tokens[tile * 8 + first_token()]);
      factors[tile] = {pair.x * scales.weights, pair.y * scales.weights};
    }
    return factors;
  }

  Accumulator<kTokens> sums_{};
  int warpgroup_ = uniform_warp_index() / kWarpgroupWarps;
};

// Leaves the block's partial sums in shared memory.
template <typename Element, int kTokens>
__device__ void main_loop(int k_blocks, const Pacing& pacing) {
  const int launch_k_block = max(k_blocks - pacing.lead, 0);
  Consumer<Element, kTokens> consumer;
  PipelineStates<kTokens> states;
  wait_for_previous_launch();
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block, states.advance()) {
    if (k_block == launch_k_block) allow_next_launch();
    consumer.add_k_block(states);
  }
  named_barrier_sync<kConsumerWarps>(0);
  consumer.store();
}

// ---- Epilogue -----------------------------------------------------------------------------------

// The totals of the even ranks and of the odd ones, which in a gated GEMM are the gate and the up.
using RankSums = std::array<Floats, 2>;

// The split-K reduction. It adds in the order of the ranks, so its bits are reproducible.
template <int kRanks>
__device__ RankSums reduce_splits(const TokenSums& sums) {
  std::array<Floats, std::max(kRanks, 2)> parts{};
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) parts[rank] = sums.load_from(rank);
#pragma unroll
  for (int e = 2 * kVectorSize; e < kRanks * kVectorSize; ++e)
    parts[e / kVectorSize % 2][e % kVectorSize] += parts[e / kVectorSize][e % kVectorSize];
  return {parts[0], parts[1]};
}

__device__ inline RankSums reduce_splits(const TokenSums& sums, int ranks) {
  static_assert(kMaxCluster == 8);
  if (ranks > 2) return ranks == 4 ? reduce_splits<4>(sums) : reduce_splits<8>(sums);
  return ranks == 2 ? reduce_splits<2>(sums) : reduce_splits<1>(sums);
}

template <typename T>
__device__ void store_token(const MatmulParams& params, int token, int weight_block,
                            RankSums sums) {
  // Past the last token, an empty width keeps these lanes in their warp's reductions.
  const Fp8GroupSlice<1, true> columns(weight_block,
                                       token < params.shape.tokens ? params.shape.width : 0);
  const auto& [values, scales] = params.out;
  if (params.shape.is_gated) {
    const Floats activated = swiglu_in_float(pack<T>(sums[0]), pack<T>(sums[1]), params.swiglu);
    columns.quantize({activated}, values, scales, token);
    return;
  }
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sums[0][i] += sums[1][i];
  if (params.biased) [[unlikely]] {
    const int column = weight_block * kWeightBlock + lane_index() % 16 * kVectorSize;
    if (token < params.shape.tokens)
      params.biased.store<T>(token, column, sums[0], params.shape.width - column);
    return;
  }
  columns.store(values.row<T, true>(token), {pack<T>(sums[0])});
}

// The cluster's consumer warps divide the tile's tokens, and each takes two at a time.
__device__ inline void epilogue(const MatmulParams& params, const TokenSums* by_token, int tokens,
                                int first_token, int weight_block) {
  const int ranks = cluster_size();
#pragma unroll 1
  for (int pair = uniform_warp_index() * ranks + cluster_rank(); 2 * pair < tokens;
       pair += kConsumerWarps * ranks) {
    const int token = 2 * pair + lane_index() / 16;
    const RankSums sums = reduce_splits(by_token[token], ranks);
    if (params.dtype == ONEPASS_FLOAT16) {
      store_token<Float16>(params, first_token + token, weight_block, sums);
    } else {
      store_token<BFloat16>(params, first_token + token, weight_block, sums);
    }
  }
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename Element, int kTokens>
__global__ void __launch_bounds__(kThreads, kMaxResidentBlocks)
    matmul_split_k(const __grid_constant__ Schedule schedule,
                   const __grid_constant__ MatmulParams params,
                   const __grid_constant__ OperandMaps maps) {
  using Storage = SharedStorage<kTokens>;
  Storage& storage = Storage::get();
  const WorkTile tile(params.shape, schedule, kTokens);
  if (thread_index() == kWarpSize) prefetch_tensor_map(maps.weights(tile.is_up));
  set_up_barriers([&] {
    initialize_pipeline(storage.weights_full, 1);
    initialize_pipeline(storage.inputs_full, 1 + kWarpSize);
    initialize_pipeline(storage.empty, kConsumerWarps);
  });
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    main_loop<Element, kTokens>(tile.k_blocks, schedule.pacing);
  } else if (warp == kConsumerWarps) {
    if (elect_one()) produce_weights<Storage>(maps, schedule, tile);
    __syncwarp();
  } else {
    produce_inputs<std::is_same_v<Element, Float8>, kTokens>(params, maps, tile);
  }

  const int tokens = min(kTokens, params.shape.tokens - tile.first_token);
  publish_to_cluster();
  if (warp < kConsumerWarps)
    epilogue(params, storage.sums.data(), tokens, tile.first_token, tile.weight_block);
  finish_cluster_reads();
  wait_for_cluster_reads();
}

}  // namespace

void matmul_split_k_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream) {
  const Schedule schedule{.splits = Divisor(plan.splits),
                          .token_tiles = Divisor(plan.token_tiles),
                          .pacing = plan.pacing};
  const OperandMaps maps = OperandMaps::of(params, plan.tile_tokens);
  const auto run_as = [&]<typename Element>() {
    with_constant<8, 16, 32, kMaxTokens>(plan.tile_tokens, [&]<int kTokens>() {
      static_assert(sizeof(SharedStorage<kTokens>) == shared_bytes(kTokens));
      launch<matmul_split_k<Element, kTokens>>(plan.launch, stream, schedule, params, maps);
    });
  };
  params.shape.is_fp8 ? run_as.template operator()<Float8>()
                      : with_activation_type(params.dtype, run_as);
}

}  // namespace onepass
