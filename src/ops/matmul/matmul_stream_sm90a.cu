// The product for few tokens, whose time goes into reading the weights once.
//
// Weights are the left operand, so that as few as 8 tokens fill an instruction. A block takes one
// block of weight rows, 64 to a warpgroup, over a part of the steps, and has two more warps that
// load. A cluster has all the parts and, if the product is gated, both a gate and its up.
//
// Two blocks fit a multiprocessor. So the next product's blocks can move in and load their first
// weights while this one's finish, and memory stays busy from one product to the next.
#include <array>
#include <cstddef>
#include <optional>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "ops/matmul/operands_sm90a.cuh"
#include "ops/matmul/stream_merge_sm90a.cuh"

namespace onepass {
namespace {

constexpr int kThreads = (kStreamWarps + 2) * kWarpSize;

// Two rings. Inputs come from L2, so theirs is the shorter one where room is scarce.
template <int kTokens>
struct StreamMemory {
  static constexpr int kWeightStages = weight_stages(kTokens);
  static constexpr int kInputStages = kTokens <= 16 ? 6 : 3;
  static_assert(kInputStages <= kWeightStages);

  struct Rings {
    std::array<std::array<std::byte, kBlockBytes>, kWeightStages> weights;
    std::array<std::array<std::byte, kTokens * kStepBytes>, kInputStages> x;
  };
  struct alignas(8) Scales {
    std::array<float, kTokens> tokens;
    float weights;
  };

  union {
    Rings rings;
    std::array<TokenSums, kTokens> sums;  // After the last step.
  };
  std::array<Scales, kInputStages> scales;
  std::array<uint64_t, kWeightStages> weights_arrived;
  std::array<uint64_t, kInputStages> inputs_arrived;
  std::array<uint64_t, kWeightStages> step_ended;  // Which frees a slot of each ring.

  __device__ static StreamMemory& get() { return *dynamic_shared<StreamMemory>(); }
};

template <int kTokens>
struct StepCursor {
  PipelineState weights{StreamMemory<kTokens>::kWeightStages, 0, 1};
  PipelineState inputs{StreamMemory<kTokens>::kInputStages, 0, 1};

  __device__ void advance() { weights.advance(), inputs.advance(); }
};

struct StreamGrid {
  Divisor splits;
  Divisor token_tiles;
  StreamPace pace;
};

// A block's part of the product.
struct Share {
  int weight_block;
  bool is_up;
  int first_token;
  int first_step;
  int steps;

  __device__ Share(const MatmulShape& shape, const StreamGrid& grid, int tile_tokens) {
    const auto [column_tile, token_tile] = grid.token_tiles.divide(cluster_index());
    const auto start_of = [&](int split) {
      return grid.splits.divide(split * shape.steps()).quotient;
    };
    const int split = shape.is_gated ? cluster_rank() / 2 : cluster_rank();
    weight_block = column_tile;
    is_up = shape.is_gated && cluster_rank() % 2 == 1;
    first_token = token_tile * tile_tokens;
    first_step = start_of(split);
    steps = start_of(split + 1) - first_step;
  }
};

// Weights need not wait for the previous kernel.
template <typename Memory>
__device__ void load_weights(const OperandMaps& maps, const StreamGrid& grid, const Share& share) {
  const bool reads_once = grid.token_tiles.value() == 1;
  const L2Policy policy = reads_once ? L2Policy::kEvictFirst : L2Policy::kNormal;
  Memory& memory = Memory::get();
  const PipelineBarriers arrived(memory.weights_arrived);
  PipelineState ring(Memory::kWeightStages, 0, 1);
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step, ring.advance()) {
    PipelineBarriers(memory.step_ended).wait_for_previous(ring);
    const int in_flight =
        step < Memory::kWeightStages ? int{StreamPace::kFirstInFlight} : grid.pace.in_flight;
    arrived.wait(ring.behind(in_flight));
    arrived[ring.slot()].arrive_expecting(kBlockBytes);
    tma_load(shared_address(&memory.rings.weights[ring.slot()]), maps.weights(share.is_up),
             OperandMaps::corner(share.weight_block * kWeightBlock, share.first_step + step),
             arrived[ring.slot()], policy);
  }
}

// A warp copies the scales word by word, since they may have any strides.
template <int kTokens>
class ScaleCopies {
 public:
  __device__ ScaleCopies(const MatmulParams& params, const Share& share)
      : weights_(ScaleRow::of_weights(params, share.weight_block, share.is_up)) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      tokens_[i] = ScaleRow::of_token(params, share.first_token + i * kWarpSize + lane_index());
    // Like the weights, their scales are in no cache.
    for (int step = lane_index(); step < share.steps; step += kWarpSize)
      prefetch_to_l2(weights_[share.first_step + step]);
  }

  __device__ void copy(int step, const StreamMemory<kTokens>::Scales& scales) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int token = i * kWarpSize + lane_index();
      if (token < kTokens) copy_word_async(shared_address(&scales.tokens[token]), tokens_[i][step]);
    }
    if (lane_index() == 0) copy_word_async(shared_address(&scales.weights), weights_[step]);
  }

 private:
  static constexpr int kPerLane = ceil_div(kTokens, kWarpSize);

  ScaleRow weights_;
  std::array<ScaleRow, kPerLane> tokens_;
};

template <bool kScaled, int kTokens>
__device__ void load_inputs(const MatmulParams& params, const OperandMaps& maps,
                            const Share& share) {
  auto& memory = StreamMemory<kTokens>::get();
  prefetch_tensor_map(maps.x);
  const auto scales = kScaled ? std::optional(ScaleCopies<kTokens>(params, share)) : std::nullopt;
  wait_for_previous_launch();

  StepCursor<kTokens> cursor;
#pragma unroll 1
  for (int step = share.first_step; step < share.first_step + share.steps;
       ++step, cursor.advance()) {
    PipelineBarriers(memory.step_ended)
        .wait(cursor.weights.behind(StreamMemory<kTokens>::kInputStages));
    const int slot = cursor.inputs.slot();
    const Mbarrier arrived = PipelineBarriers(memory.inputs_arrived)[slot];
    if (elect_one()) {
      arrived.arrive_expecting(kTokens * kStepBytes);
      tma_load(shared_address(&memory.rings.x[slot]), maps.x,
               OperandMaps::corner(share.first_token, step), arrived);
    }
    if constexpr (kScaled) scales->copy(step, memory.scales[slot]);
    arrived.arrive_after_copies();
  }
}

// A warpgroup's 64 rows of weights by all tokens.
template <typename Element, int kTokens>
class RowSums {
 public:
  using Memory = StreamMemory<kTokens>;

  __device__ void add_step(const StepCursor<kTokens>& cursor) {
    PipelineBarriers(Memory::get().weights_arrived).wait(cursor.weights);
    PipelineBarriers(Memory::get().inputs_arrived).wait(cursor.inputs);
    if constexpr (std::is_same_v<Element, Float8>) {
      Accumulator<kTokens> unscaled;
      start(unscaled, cursor, false);
      const Factors factors = read_factors(cursor.inputs.slot());
      finish(unscaled, cursor.weights);
#pragma unroll
      for (int e = 0; e < kTokens / 2; ++e)
        sums_[e / 4][e % 4] =
            fmaf(factors[e / 4][e % 2], unscaled[e / 4][e % 4], sums_[e / 4][e % 4]);
    } else {
      start(sums_, cursor, true);
      finish(sums_, cursor.weights);
    }
  }

  __device__ void store() const {
    const int row = warp_index() * 16 + lane_index() / 4;
#pragma unroll
    for (int e = 0; e < kTokens / 2; ++e)
      Memory::get().sums[e / 4 * 8 + first_token() + e % 2][row + e / 2 % 2 * 8] =
          sums_[e / 4][e % 4];
  }

 private:
  using Factors = std::array<std::array<float, 2>, kTokens / 8>;  // For the lane's tokens.

  __device__ static int first_token() { return lane_index() % 4 * 2; }

  __device__ void start(Accumulator<kTokens>& result, const StepCursor<kTokens>& cursor,
                        bool accumulate) const {
    const SharedTiles rings(shared_address(&Memory::get().rings));
    const auto weights = rings.at<SumOver::kColumns>(cursor.weights.slot() * kBlockBytes +
                                                     warpgroup_ * kBlockBytes / 2);
    const auto x = rings.at<SumOver::kColumns>(offsetof(typename Memory::Rings, x) +
                                               cursor.inputs.slot() * kTokens * kStepBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProductsPerStep; ++i)
      wgmma<Element>(std::span(result), weights, i, x, i, accumulate || i > 0);
    wgmma_commit();
  }

  __device__ static void finish(Accumulator<kTokens>& result, const PipelineState& ring) {
    wgmma_wait<0>(std::span(result));
    PipelineBarriers(Memory::get().step_ended).arrive_as_warp(ring);
  }

  __device__ static Factors read_factors(int slot) {
    const auto& scales = Memory::get().scales[slot];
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

// Leaves the block's sums in shared memory.
template <typename Element, int kTokens>
__device__ void multiply(int steps, const StreamPace& pace) {
  const int launch_step = max(steps - pace.lead, 0);
  RowSums<Element, kTokens> sums;
  StepCursor<kTokens> cursor;
  wait_for_previous_launch();
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    if (step == launch_step) allow_next_launch();
    sums.add_step(cursor);
  }
  named_barrier_sync<kStreamWarps>(0);
  sums.store();
}

template <typename Element, int kTokens>
__global__ void __launch_bounds__(kThreads, kResidentStreamBlocks)
    matmul_stream(const __grid_constant__ StreamGrid grid,
                  const __grid_constant__ MatmulParams params,
                  const __grid_constant__ OperandMaps maps) {
  using Memory = StreamMemory<kTokens>;
  static_assert(sizeof(Memory) <= size_t{228} * 1024 / kResidentStreamBlocks - 1024);
  Memory& memory = Memory::get();
  const Share share(params.shape, grid, kTokens);
  if (thread_index() == kWarpSize) prefetch_tensor_map(maps.weights(share.is_up));
  set_up_barriers([&] {
    initialize_pipeline(memory.weights_arrived, 1);
    initialize_pipeline(memory.inputs_arrived, 1 + kWarpSize);
    initialize_pipeline(memory.step_ended, kStreamWarps);
  });
  __syncthreads();

  const int warp = uniform_warp_index();
  if (warp < kStreamWarps) {
    multiply<Element, kTokens>(share.steps, grid.pace);
  } else if (warp == kStreamWarps) {
    if (elect_one()) load_weights<Memory>(maps, grid, share);
    __syncwarp();
  } else {
    load_inputs<std::is_same_v<Element, Float8>, kTokens>(params, maps, share);
  }

  const int tokens = min(kTokens, params.shape.tokens - share.first_token);
  publish_to_cluster();
  if (warp < kStreamWarps)
    merge_and_store(params, memory.sums.data(), tokens, share.first_token, share.weight_block);
  finish_cluster_reads();
  wait_for_cluster_reads();
}

}  // namespace

void matmul_stream_cuda(const MatmulParams& params, const MatmulPlan& plan, bool overlaps_previous,
                        void* stream) {
  const StreamGrid grid{
      .splits = Divisor(plan.splits), .token_tiles = Divisor(plan.token_tiles), .pace = plan.pace};
  const OperandMaps maps = OperandMaps::of(params, plan.tile_tokens);
  const auto run = [&]<typename Element>() {
    with_constant<8, 16, 32, kMaxStreamTokens>(plan.tile_tokens, [&]<int kTokens>() {
      const LaunchShape shape{.blocks = plan.blocks,
                              .threads = kThreads,
                              .cluster_size = plan.cluster_size,
                              .shared_bytes = sizeof(StreamMemory<kTokens>),
                              .overlaps_previous = overlaps_previous};
      launch<matmul_stream<Element, kTokens>>(shape, stream, grid, params, maps);
    });
  };
  params.shape.is_fp8 ? run.template operator()<Float8>() : with_activation_type(params.dtype, run);
}

}  // namespace onepass
