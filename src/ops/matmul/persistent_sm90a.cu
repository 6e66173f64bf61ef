// The persistent FP8 GEMM, for many tokens. Its time goes into the tensor cores.
//
// A thread block multiplies 128 tokens by two weight blocks, which are called the tile's halves.
// Blocks usually form clusters of two with the same weights, and each multicasts one half to both.
//
//   Warps 0-7  consumers: two warpgroups with 64 tokens each, which also run the epilogue
//   Warps 8-9  scale producers, by cp.async
//   Warp 10    operand producer: one lane issues TMA loads
//   Warp 11    idle; it completes the warpgroup that gives its registers to the consumers
//
//   Barrier          Count       Arrives                               Waits
//   full[s]          1 + 64      operand producer, with TMA's bytes;   consumers
//                                each scale lane, after its cp.async
//   empty[s]         8 a block   each consumer warp of the cluster,    all producers
//                                after its second wgmma on the stage
//   cluster, first   all         once the mbarriers are initialised    all, before they use any
//   cluster, second  all         after the last tile                   all, before they exit
//
// A consumer takes both halves, so a gate, its up and their whole FP8 group of 128 outputs are in
// the registers of four adjacent lanes.
#include <algorithm>
#include <array>
#include <cstddef>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "device/swizzle.cuh"
#include "ops/common/swiglu_steps.cuh"
#include "ops/matmul/operands_sm90a.cuh"

namespace onepass {
namespace {

using namespace persistent;

constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
static_assert(kThreads == 3 * kWarpgroupSize);

// ---- Shared memory ------------------------------------------------------------------------------

struct Stage {
  std::array<std::byte, kBlockTokens * kKBlockBytes> x;
  std::array<std::array<std::byte, kWeightTileBytes>, 2> weights;
};

struct StageScales {
  std::array<float, kBlockTokens> tokens;
  std::array<float, 2> weights;
};

template <typename Epilogue>
struct SharedStorage {
  static constexpr int kStages = pipeline_stages(Epilogue::kIsGated);

  std::array<Stage, kStages> stages;
  std::array<typename Epilogue::Staging, kConsumerWarps> staging;
  std::array<StageScales, kStages> scales;
  std::array<uint64_t, kStages> full;
  std::array<uint64_t, kStages> empty;

  __device__ static SharedStorage& get() { return *dynamic_shared<SharedStorage>(); }
};

// ---- Tile scheduler -----------------------------------------------------------------------------

struct WorkTile {
  int first_token;
  int column_tile;

  // A half's weight block, counted within its own matrix.
  [[nodiscard]] __device__ int weight_block(bool is_gated, int half) const {
    return is_gated ? column_tile : 2 * column_tile + half;
  }
};

// Clusters take the tiles in turn. The order covers all columns for one band of tokens before the
// next band, so that a band's rows of x stay in L2.
class TileScheduler {
 public:
  explicit TileScheduler(const MatmulPlan& plan)
      : tiles_(plan.token_tiles * plan.column_tiles),
        clusters_(static_cast<int>(plan.launch.shape().blocks) / plan.launch.shape().cluster_size),
        full_bands_(plan.token_tiles / kBand),
        last_band_(std::max(plan.token_tiles % kBand, 1)),
        band_tiles_(kBand * plan.column_tiles) {}

  template <typename Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (int index = cluster_index(); index < tiles_; index += clusters_) {
      const auto [band, in_band] = band_tiles_.divide(index);
      const auto [column_tile, row] = (band < full_bands_ ? band_ : last_band_).divide(in_band);
      const int token_tile = band * kBand + row;
      body(WorkTile{.first_token = (token_tile * cluster_size() + cluster_rank()) * kBlockTokens,
                    .column_tile = column_tile});
    }
  }

 private:
  static constexpr int kBand = 8;  // In token tiles.

  int tiles_;
  int clusters_;
  int full_bands_;
  Divisor band_{kBand};
  Divisor last_band_;
  Divisor band_tiles_;
};

// ---- Producers ----------------------------------------------------------------------------------

template <typename Storage>
__device__ void produce_operands(const MatmulShape& shape, const OperandMaps& maps,
                                 const TileScheduler& scheduler) {
  PipelineState state(Storage::kStages, 0, 1);
  scheduler.for_each_tile([&](const WorkTile& tile) {
#pragma unroll 1
    for (int k_block = 0; k_block < shape.k_blocks(); ++k_block, state.advance()) {
      PipelineBarriers(Storage::get().empty).wait_for_previous(state);
      const Mbarrier full = PipelineBarriers(Storage::get().full)[state.slot()];
      const Stage& stage = Storage::get().stages[state.slot()];
      // The count includes the half that the cluster's other block sends.
      full.arrive_expecting(sizeof(Stage));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const SharedAddress destination = shared_address(&stage.weights[half]);
        const CUtensorMap& map = maps.weights(shape.is_gated && half == 1);
        const TmaCoordinates source = OperandMaps::coordinates(
            tile.weight_block(shape.is_gated, half) * kWeightBlock, k_block);
        if (cluster_size() == 1) {
          tma_load(destination, map, source, full);
        } else if (half == cluster_rank()) {
          tma_load_multicast<kMaxCluster>(destination, map, source, full);
        }
      }
      tma_load(shared_address(&stage.x), maps.x,
               OperandMaps::coordinates(tile.first_token, k_block), full);
    }
  });
}

// Scales may have any strides, so two warps copy them word by word. Each takes the scales of 64
// tokens and of one half of the weights.
template <typename Storage>
__device__ void produce_scales(const MatmulParams& params, const TileScheduler& scheduler,
                               int half) {
  const bool is_gated = params.shape.is_gated;
  const int token = half * 64 + lane_index();
  PipelineState state(Storage::kStages, 0, 1);
  scheduler.for_each_tile([&](const WorkTile& tile) {
    const auto first = ScaleRow::of_token(params, tile.first_token + token);
    const auto second = ScaleRow::of_token(params, tile.first_token + token + kWarpSize);
    const auto weights =
        ScaleRow::of_weights(params, tile.weight_block(is_gated, half), is_gated && half == 1);
#pragma unroll 1
    for (int k_block = 0; k_block < params.shape.k_blocks(); ++k_block, state.advance()) {
      PipelineBarriers(Storage::get().empty).wait_for_previous(state);
      const StageScales& scales = Storage::get().scales[state.slot()];
      copy_word_async(shared_address(&scales.tokens[token]), first[k_block]);
      copy_word_async(shared_address(&scales.tokens[token + kWarpSize]), second[k_block]);
      if (lane_index() == 0)
        copy_word_async(shared_address(&scales.weights[half]), weights[k_block]);
      PipelineBarriers(Storage::get().full)[state.slot()].arrive_after_copies();
    }
  });
  wait_for_all_copies();
}

// ---- Consumers ----------------------------------------------------------------------------------

// A warp's 16 tokens by the columns of each half.
using TileSums = std::array<Accumulator<kWeightBlock>, 2>;

// Each K block has scales of its own, so a half's wgmmas must end before their result is scaled and
// added. Meanwhile the tensor cores have only the other warpgroup's work. So everything else, such
// as waiting for the next stage and reading its scales, is done while wgmmas run.
template <typename Storage>
class Consumer {
 public:
  __device__ explicit Consumer(int warp) : warp_(warp) {}

  __device__ __forceinline__ TileSums main_loop(int k_blocks) {
    TileSums sums{};
    Accumulator<kWeightBlock> unscaled;
    Factors factors = wait_for_stage();
#pragma unroll 1
    for (int remaining = k_blocks - 1; remaining >= 0; --remaining) {
      issue_wgmmas(unscaled, 0);
      wgmma_wait<0>(std::span(unscaled));
      add_scaled(sums[0], unscaled, factors[0]);

      issue_wgmmas(unscaled, 1);
      // Every block of the cluster multicasts into this stage, so lane i releases it to block i.
      const RemoteMbarrier empty(PipelineBarriers(Storage::get().empty)[state_.slot()],
                                 lane_index() & (cluster_size() - 1));
      const RowFactors second = factors[1];
      // The last K block waits for its own stage again, which returns at once.
      if (remaining > 0) state_.advance();
      factors = wait_for_stage();
      wgmma_wait<0>(std::span(unscaled));
      empty.arrive_if(lane_index() < cluster_size());
      add_scaled(sums[1], unscaled, second);
    }
    state_.advance();
    return sums;
  }

 private:
  // A half's scale times that of each of the lane's two tokens.
  using RowFactors = std::array<float, 2>;
  using Factors = std::array<RowFactors, 2>;  // By half.

  [[nodiscard]] __device__ Factors wait_for_stage() const {
    PipelineBarriers(Storage::get().full).wait(state_);
    const StageScales& scales = Storage::get().scales[state_.slot()];
    const float* tokens = &scales.tokens[16 * warp_ + lane_index() / 4];
    const auto times = [&](float weights) {
      return RowFactors{tokens[0] * weights, tokens[8] * weights};
    };
    return {times(scales.weights[0]), times(scales.weights[1])};
  }

  __device__ void issue_wgmmas(Accumulator<kWeightBlock>& result, int half) const {
    const SharedTiles stage(shared_address(&Storage::get().stages[state_.slot()]));
    const auto x = stage.at<SumOver::kColumns>(warp_ / kWarpgroupWarps * 64 * kKBlockBytes);
    const auto weights =
        stage.at<SumOver::kColumns>(offsetof(Stage, weights) + half * kWeightTileBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kWgmmasPerKBlock; ++i)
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
  PipelineState state_{Storage::kStages, 0, 1};
};

// ---- Epilogues ----------------------------------------------------------------------------------

// A warp stages its fragments in 16 swizzled rows of 128 bytes, so that it can store whole rows.
struct alignas(1024) Panel {
  using Fragments = std::array<FragmentA, 4>;

  std::array<std::byte, 16 * 128> bytes;

  __device__ static void store(SharedAddress panel, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_fragment_a(panel + blocks_down<16>(0, 16 * i), fragments[i]);
  }
};

// Rounds the sums. TMA stores them while the next tile's main loop runs.
template <typename T>
class PlainEpilogue {
 public:
  static constexpr bool kIsGated = false;
  using Staging = std::array<Panel, 2 * kWeightBlock / kPanelChannels>;

  explicit PlainEpilogue(const MatmulParams& params)
      : map_(make_tensor_map(
            {params.out.values.data, {0, 0, params.out.values.stride * int64_t{sizeof(T)}}},
            {1, 1, params.shape.tokens, params.shape.width}, 16)) {}

  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int first_token, int column_tile) const {
    wait_for_tma_stores();
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < 4; ++panel) {
      Panel::Fragments fragments;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const FragmentC* tiles = &sums[panel / 2][panel % 2 * 8 + 2 * i];
        fragments[i] = to_fragment_a<T>(tiles[0], tiles[1]);
      }
      Panel::store(staging + panel * sizeof(Panel), fragments);
    }
    fence_async_proxy();
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int panel = 0; panel < 4; ++panel) {
      tma_store(map_, {0, 0, first_token, (4 * column_tile + panel) * kPanelChannels},
                staging + panel * sizeof(Panel));
    }
  }

 private:
  CUtensorMap map_;
};

// Applies SwiGLU and quantises to FP8. Four lanes hold a token's whole group.
template <typename T, bool kInPairs>
class SwigluEpilogue {
 public:
  static constexpr bool kIsGated = true;
  using Staging = Panel;

  explicit SwigluEpilogue(const MatmulParams& params)
      : steps_(params.swiglu), out_(params.out), tokens_(params.shape.tokens) {}

  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int first_token, int group) const {
    Panel::Fragments quantized;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      std::array<Floats, 4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector<T> gate = rounded(sums[0], row, i);
        const Vector<T> up = rounded(sums[1], row, i);
        values[i] = kInPairs ? unpack(swiglu_in_pairs(gate, up, steps_.formula))
                             : swiglu_in_float(gate, up, steps_);
      }
      const GroupScale scaling =
          out_.scales.options.scale_for(reduce_lanes<4>(largest_magnitude(values), max_or_nan));
      const int token = first_token + row * 8 + lane_index() / 4;
      if (lane_index() % 4 == 0 && token < tokens_) out_.scales.store(token, group, scaling.scale);
      const std::array<uint2, 4> words = quantize_e4m3(values, scaling);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        quantized[i][row] = words[i].x, quantized[i][2 + row] = words[i].y;
    }
    __syncwarp();
    Panel::store(staging, quantized);
    __syncwarp();
    store_rows(staging, first_token, group);
  }

 private:
  // The lane's 8 values of one of its two rows, in a quarter of the columns.
  __device__ static Vector<T> rounded(const Accumulator<kWeightBlock>& sums, int row, int quarter) {
    Vector<T> vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const FragmentC& tile = sums[4 * quarter + i];
      vector.words[i] = pack_pair<T>(tile[2 * row], tile[2 * row + 1]);
    }
    return vector;
  }

  // A staged word holds two FP8 values of one fragment and two of the next. The permutations put
  // them back in column order.
  __device__ void store_rows(SharedAddress panel, int first_token, int group) const {
    const int vector = lane_index() % 8;
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      const int row = first + lane_index() / 8;
      const auto [a, b, c, d] = load_shared<T>(panel + swizzled_offset<16>(row, 8 * vector)).words;
      if (first_token + row >= tokens_) continue;
      store_words(
          out_.values.row<uint8_t, true>(first_token + row) + group * kFp8GroupSize + 16 * vector,
          uint4{__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410), __byte_perm(a, b, 0x7632),
                __byte_perm(c, d, 0x7632)});
    }
  }

  SwigluSteps steps_;
  RowOutput out_;
  int tokens_;
};

// ---- Kernel -------------------------------------------------------------------------------------

template <typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    matmul_persistent(const __grid_constant__ TileScheduler scheduler,
                      const __grid_constant__ MatmulParams params,
                      const __grid_constant__ OperandMaps maps,
                      const __grid_constant__ Epilogue epilogue) {
  using Storage = SharedStorage<Epilogue>;
  set_up_barriers([] {
    initialize_pipeline(Storage::get().full, 1 + 2 * kWarpSize);
    initialize_pipeline(Storage::get().empty, cluster_size() * kConsumerWarps);
  });
  publish_to_cluster();
  follow_previous_launch();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers_to<232>();
    Consumer<Storage> consumer(warp);
    scheduler.for_each_tile([&](const WorkTile& tile) {
      epilogue.store(consumer.main_loop(params.shape.k_blocks()),
                     shared_address(&Storage::get().staging[warp]), tile.first_token + 16 * warp,
                     tile.column_tile);
    });
    if constexpr (!Epilogue::kIsGated) wait_for_tma_stores();
  } else {
    shrink_registers_to<40>();
    const int producer = warp - kConsumerWarps;
    if (producer < 2) {
      produce_scales<Storage>(params, scheduler, producer);
    } else if (producer == 2 && elect_one()) {
      produce_operands<Storage>(params.shape, maps, scheduler);
    }
  }
  leave_cluster();
}

}  // namespace

void matmul_persistent_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream) {
  const auto run_with = [&]<typename Epilogue>() {
    static_assert(sizeof(SharedStorage<Epilogue>) == shared_bytes(Epilogue::kIsGated));
    launch<matmul_persistent<Epilogue>>(plan.launch, stream, TileScheduler(plan), params,
                                        OperandMaps::of(params, kBlockTokens), Epilogue(params));
  };
  with_activation_type(params.dtype, [&]<typename T>() {
    if (!params.shape.is_gated) {
      run_with.template operator()<PlainEpilogue<T>>();
    } else if (params.swiglu.is_exact_on_pairs(params.dtype)) {
      run_with.template operator()<SwigluEpilogue<T, true>>();
    } else {
      run_with.template operator()<SwigluEpilogue<T, false>>();
    }
  });
}

}  // namespace onepass
