// The FP8 product for many tokens, whose time goes into the tensor cores.
//
// Persistent blocks usually work in pairs on the same weights, of which each loads half for both. A
// block's last warpgroup loads. Each of the other two takes 64 tokens by both halves of the
// weights, so a gate, its up and their whole group of 128 are in the registers of four adjacent
// lanes.
#include <algorithm>
#include <array>
#include <cstddef>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "ops/matmul/tile_output_sm90a.cuh"

namespace onepass {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kProductWarps = 2 * kWarpgroupWarps;

struct Stage {
  std::array<std::byte, kTileBlockTokens * kStepBytes> x;
  std::array<std::array<std::byte, kBlockBytes>, 2> weights;
};

struct StageScales {
  std::array<float, kTileBlockTokens> tokens;
  std::array<float, 2> weights;
};

// Plain output is four times the size, and takes the room of a stage.
template <typename Output>
struct TilesMemory {
  static constexpr int kStages = Output::kIsGated ? 4 : 3;

  std::array<Stage, kStages> stages;
  std::array<typename Output::Staging, kProductWarps> staging;
  std::array<StageScales, kStages> scales;
  std::array<uint64_t, kStages> filled;
  std::array<uint64_t, kStages> emptied;  // By all blocks of the cluster.

  __device__ static TilesMemory& get() { return *dynamic_shared<TilesMemory>(); }
};

struct Tile {
  int first_token;
  int column_tile;

  // The block of its matrix that one half of the weights is.
  [[nodiscard]] __device__ int weight_block(bool is_gated, int half) const {
    return is_gated ? column_tile : 2 * column_tile + half;
  }
};

// Tiles go through all columns for one band of tokens after another, so that the band stays in L2.
class TileOrder {
 public:
  explicit TileOrder(const MatmulPlan& plan)
      : tiles_(plan.token_tiles * plan.column_tiles),
        clusters_(static_cast<int>(plan.blocks) / plan.cluster_size),
        full_bands_(plan.token_tiles / kBand),
        last_band_(std::max(plan.token_tiles % kBand, 1)),
        band_tiles_(kBand * plan.column_tiles) {}

  template <typename Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (int index = cluster_index(); index < tiles_; index += clusters_) {
      const auto [band, place] = band_tiles_.divide(index);
      const auto [column_tile, row] = (band < full_bands_ ? band_ : last_band_).divide(place);
      const int token_tile = band * kBand + row;
      body(Tile{.first_token = (token_tile * cluster_size() + cluster_rank()) * kTileBlockTokens,
                .column_tile = column_tile});
    }
  }

 private:
  static constexpr int kBand = 8;  // In tiles.

  int tiles_;
  int clusters_;
  int full_bands_;
  Divisor band_{kBand};
  Divisor last_band_;
  Divisor band_tiles_;
};

template <typename Memory>
__device__ void load_operands(const MatmulShape& shape, const OperandMaps& maps,
                              const TileOrder& order) {
  PipelineState ring(Memory::kStages, 0, 1);
  order.for_each_tile([&](const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < shape.steps(); ++step, ring.advance()) {
      PipelineBarriers(Memory::get().emptied).wait_for_previous(ring);
      const Mbarrier barrier = PipelineBarriers(Memory::get().filled)[ring.slot()];
      const Stage& stage = Memory::get().stages[ring.slot()];
      barrier.arrive_expecting(sizeof(Stage));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const SharedAddress place = shared_address(&stage.weights[half]);
        const CUtensorMap& map = maps.weights(shape.is_gated && half == 1);
        const TmaCoordinates corner =
            OperandMaps::corner(tile.weight_block(shape.is_gated, half) * kWeightBlock, step);
        if (cluster_size() == 1) {
          tma_load(place, map, corner, barrier);
        } else if (half == cluster_rank()) {
          tma_load_multicast<kMaxTileCluster>(place, map, corner, barrier);
        }
      }
      tma_load(shared_address(&stage.x), maps.x, OperandMaps::corner(tile.first_token, step),
               barrier);
    }
  });
}

// Scales may have any strides, so a warp copies them word by word: each of two takes 64 tokens and
// one half of the weights.
template <typename Memory>
__device__ void load_scales(const MatmulParams& params, const TileOrder& order, int half) {
  const bool is_gated = params.shape.is_gated;
  const int token = half * 64 + lane_index();
  PipelineState ring(Memory::kStages, 0, 1);
  order.for_each_tile([&](const Tile& tile) {
    const auto first = ScaleRow::of_token(params, tile.first_token + token);
    const auto second = ScaleRow::of_token(params, tile.first_token + token + kWarpSize);
    const auto weights =
        ScaleRow::of_weights(params, tile.weight_block(is_gated, half), is_gated && half == 1);
#pragma unroll 1
    for (int step = 0; step < params.shape.steps(); ++step, ring.advance()) {
      PipelineBarriers(Memory::get().emptied).wait_for_previous(ring);
      const StageScales& scales = Memory::get().scales[ring.slot()];
      copy_word_async(shared_address(&scales.tokens[token]), first[step]);
      copy_word_async(shared_address(&scales.tokens[token + kWarpSize]), second[step]);
      if (lane_index() == 0) copy_word_async(shared_address(&scales.weights[half]), weights[step]);
      PipelineBarriers(Memory::get().filled)[ring.slot()].arrive_after_copies();
    }
  });
  wait_for_all_copies();
}

// A warp's 16 tokens by both halves of the weights.
//
// A half's product must end before it can be scaled and added, and meanwhile the tensor cores have
// only the other warpgroup's. So all else is done while a product runs.
template <typename Memory>
class Products {
 public:
  __device__ explicit Products(int warp) : warp_(warp) {}

  __device__ __forceinline__ TileSums multiply(int steps) {
    TileSums sums{};
    Accumulator<kWeightBlock> unscaled;
    Factors factors = wait_for_stage();
#pragma unroll 1
    for (int remaining = steps - 1; remaining >= 0; --remaining) {
      start(unscaled, 0);
      wgmma_wait<0>(std::span(unscaled));
      add_scaled(sums[0], unscaled, factors[0]);

      start(unscaled, 1);
      const RemoteMbarrier emptied(PipelineBarriers(Memory::get().emptied)[ring_.slot()],
                                   lane_index() & (cluster_size() - 1));
      const RowFactors second = factors[1];
      if (remaining > 0) ring_.advance();
      factors = wait_for_stage();
      wgmma_wait<0>(std::span(unscaled));
      emptied.arrive_if(lane_index() < cluster_size());
      add_scaled(sums[1], unscaled, second);
    }
    ring_.advance();
    return sums;
  }

 private:
  using RowFactors = std::array<float, 2>;
  using Factors = std::array<RowFactors, 2>;  // By half.

  [[nodiscard]] __device__ Factors wait_for_stage() const {
    PipelineBarriers(Memory::get().filled).wait(ring_);
    const StageScales& scales = Memory::get().scales[ring_.slot()];
    const float* tokens = &scales.tokens[16 * warp_ + lane_index() / 4];
    const auto times = [&](float weights) {
      return RowFactors{tokens[0] * weights, tokens[8] * weights};
    };
    return {times(scales.weights[0]), times(scales.weights[1])};
  }

  __device__ void start(Accumulator<kWeightBlock>& result, int half) const {
    const SharedTiles stage(shared_address(&Memory::get().stages[ring_.slot()]));
    const auto x = stage.at<SumOver::kColumns>(warp_ / kWarpgroupWarps * 64 * kStepBytes);
    const auto weights = stage.at<SumOver::kColumns>(offsetof(Stage, weights) + half * kBlockBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProductsPerStep; ++i)
      wgmma<Float8>(std::span(result), x, i, weights, i, i > 0);
    wgmma_commit();
  }

  __device__ static void add_scaled(Accumulator<kWeightBlock>& sums,
                                    const Accumulator<kWeightBlock>& unscaled,
                                    const RowFactors& factors) {
#pragma unroll
    for (int e = 0; e < kWeightBlock / 2; ++e)
      sums[e / 4][e % 4] = fmaf(factors[e / 2 % 2], unscaled[e / 4][e % 4], sums[e / 4][e % 4]);
    pin(std::span(sums));
  }

  int warp_;
  PipelineState ring_{Memory::kStages, 0, 1};
};

template <typename Output>
__global__ void __launch_bounds__(kThreads, 1)
    matmul_tiles(const __grid_constant__ TileOrder order,
                 const __grid_constant__ MatmulParams params,
                 const __grid_constant__ OperandMaps maps, const __grid_constant__ Output output) {
  using Memory = TilesMemory<Output>;
  static_assert(sizeof(Memory) <= kMaxSharedBytes);
  set_up_barriers([] {
    initialize_pipeline(Memory::get().filled, 1 + 2 * kWarpSize);
    initialize_pipeline(Memory::get().emptied, cluster_size() * kProductWarps);
  });
  publish_to_cluster();
  follow_previous_launch();

  const int warp = uniform_warp_index();
  if (warp < kProductWarps) {
    grow_registers_to<232>();
    Products<Memory> products(warp);
    order.for_each_tile([&](const Tile& tile) {
      output.store(products.multiply(params.shape.steps()),
                   shared_address(&Memory::get().staging[warp]), tile.first_token + 16 * warp,
                   tile.column_tile);
    });
    if constexpr (!Output::kIsGated) wait_for_tma_stores();
  } else {
    shrink_registers_to<40>();
    const int job = warp - kProductWarps;
    if (job < 2) {
      load_scales<Memory>(params, order, job);
    } else if (job == 2 && elect_one()) {
      load_operands<Memory>(params.shape, maps, order);
    }
  }
  leave_cluster();
}

}  // namespace

void matmul_tiles_cuda(const MatmulParams& params, const MatmulPlan& plan, bool overlaps_previous,
                       void* stream) {
  const auto run = [&]<typename Output>() {
    const LaunchShape shape{.blocks = plan.blocks,
                            .threads = kThreads,
                            .cluster_size = plan.cluster_size,
                            .shared_bytes = sizeof(TilesMemory<Output>),
                            .overlaps_previous = overlaps_previous};
    launch<matmul_tiles<Output>>(shape, stream, TileOrder(plan), params,
                                 OperandMaps::of(params, kTileBlockTokens), Output(params));
  };
  with_activation_type(params.dtype, [&]<typename T>() {
    if (!params.shape.is_gated) {
      run.template operator()<PlainOutput<T>>();
    } else if (params.swiglu.is_exact_on_pairs(params.dtype)) {
      run.template operator()<GatedOutput<T, true>>();
    } else {
      run.template operator()<GatedOutput<T, false>>();
    }
  });
}

}  // namespace onepass
