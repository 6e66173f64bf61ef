// The persistent FP8 GEMM, for many tokens. Its time goes into the tensor cores.
//
// A thread block multiplies 128 tokens by two weight blocks, which are called the tile's halves.
// Blocks usually form clusters of two with the same weights, and each multicasts one half to both.
// A cluster's last tile may be split along K instead. The blocks then exchange the sums of one
// warpgroup each, through distributed shared memory.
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
//   named barrier 0  8 warps     consumers, after a split main loop    the same, before they store
//   cluster, split   all         once those sums are stored            all, before any are read
//   cluster, last    all         after the last tile                   all, before they exit
//
// The consumers' main loop is in wide_tile_sm90a.cuh.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/pipeline_sm90.cuh"
#include "ops/matmul/wide_tile_sm90a.cuh"

namespace onepass {
namespace {

using namespace persistent;

static_assert(kThreads == 3 * kWarpgroupSize && kMaxCluster == 2);

// ---- Shared memory ------------------------------------------------------------------------------

template <typename Epilogue>
struct SharedStorage {
  static constexpr int kStages = pipeline_stages(Epilogue::kIsGated);
  static constexpr bool kGathersRows = false;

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
  int first_k_block;
  int end_k_block;
  bool is_split;

  // A half's weight block, counted within its own matrix.
  [[nodiscard]] __device__ int weight_block(bool is_gated, int half) const {
    return is_gated ? column_tile : 2 * column_tile + half;
  }
};

// Clusters take the tiles in turn. The order covers all columns for one band of tokens before the
// next band, so that a band's rows of x stay in L2.
class TileScheduler {
 public:
  TileScheduler(const MatmulShape& shape, const MatmulPlan& plan)
      : k_blocks_(shape.k_blocks()),
        whole_tiles_(plan.whole_tiles),
        split_tiles_((plan.token_tiles * plan.column_tiles - whole_tiles_) * kMaxCluster),
        clusters_(static_cast<int>(plan.launch.shape().blocks) / plan.launch.shape().cluster_size),
        full_bands_(plan.token_tiles / kBand),
        last_band_(std::max(plan.token_tiles % kBand, 1)),
        band_tiles_(kBand * plan.column_tiles) {}

  // The whole tiles before it are whole waves.
  [[nodiscard]] __device__ bool has_split_tile() const { return cluster_index() < split_tiles_; }

  template <typename Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (int turn = cluster_index(); turn < whole_tiles_ + split_tiles_; turn += clusters_) {
      const bool is_split = turn >= whole_tiles_;
      const int in_last_wave = max(turn - whole_tiles_, 0);
      const auto [band, in_band] = band_tiles_.divide(min(turn, whole_tiles_) + in_last_wave / 2);
      const auto [column_tile, row] = (band < full_bands_ ? band_ : last_band_).divide(in_band);
      const int token_block =
          (band * kBand + row) * cluster_size() + (is_split ? in_last_wave % 2 : cluster_rank());
      body(WorkTile{.first_token = token_block * kBlockTokens,
                    .column_tile = column_tile,
                    .first_k_block = is_split ? start_of(cluster_rank()) : 0,
                    .end_k_block = is_split ? start_of(cluster_rank() + 1) : k_blocks_,
                    .is_split = is_split});
    }
  }

 private:
  static constexpr int kBand = 8;  // In token tiles.

  // A stage is released by both blocks, so their splits may differ by only one K block.
  [[nodiscard]] __device__ int start_of(int split) const { return split * k_blocks_ / 2; }

  int k_blocks_;
  int whole_tiles_;
  int split_tiles_;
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
    for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block, state.advance()) {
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
        if (cluster_size() == 1 || tile.is_split) {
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
    const auto first = token_scales(params, tile.first_token + token);
    const auto second = token_scales(params, tile.first_token + token + kWarpSize);
    const auto weights =
        weight_scales(params, tile.weight_block(is_gated, half), is_gated && half == 1);
#pragma unroll 1
    for (int k_block = tile.first_k_block; k_block < tile.end_k_block; ++k_block, state.advance()) {
      PipelineBarriers(Storage::get().empty).wait_for_previous(state);
      const StageScales& scales = Storage::get().scales[state.slot()];
      copy_word_async(shared_address(&scales.tokens[token]), first.address(k_block));
      copy_word_async(shared_address(&scales.tokens[token + kWarpSize]), second.address(k_block));
      if (lane_index() == 0)
        copy_scale(shared_address(&scales.weights[half]), weights.address(k_block), weights.dtype);
      arrive_after_scales(PipelineBarriers(Storage::get().full)[state.slot()], weights.dtype);
    }
  });
  wait_for_all_copies();
}

// ---- Split tiles --------------------------------------------------------------------------------

// The order in which a fragment is exchanged. A 16-byte store fixes its registers' banks. In their
// own order, the sums would get the banks of wgmma's results, and the main loop's FMAs, which read
// both, would conflict.
__device__ inline FragmentC swap_pairs(const FragmentC& fragment) {
  return {fragment[1], fragment[0], fragment[3], fragment[2]};
}

// All consumer warps of the pair call this. Warpgroup r of block r gets the totals of its tokens,
// and true. The other one leaves its sums in the stages.
template <typename Storage>
__device__ __forceinline__ bool add_splits(TileSums& sums, int warp) {
  constexpr int kFragments = sizeof(TileSums) / sizeof(FragmentC);
  static_assert(sizeof(Storage::stages) >= sizeof(TileSums) * kConsumerWarps * kWarpSize);
  const SharedAddress own =
      shared_address(&Storage::get().stages) + (warp * kFragments * kWarpSize + lane_index()) * 16;
  const auto fragment = [&](int i) -> FragmentC& { return sums[i / 16][i % 16]; };
  const bool is_owner = warp / kWarpgroupWarps == cluster_rank();
  named_barrier_sync<kConsumerWarps>(0);
  if (!is_owner) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      store_shared(own + i * kWarpSize * 16, std::bit_cast<uint4>(swap_pairs(fragment(i))));
  }
  publish_to_cluster();
  if (!is_owner) return false;
  const ClusterAddress theirs(own, 1 - cluster_rank());
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    const float4 words = theirs.load_float4(i * kWarpSize * 16);
    add_to(fragment(i), swap_pairs(std::bit_cast<FragmentC>(words)));
  }
  return true;
}

// ---- Epilogues ----------------------------------------------------------------------------------

// Adds any bias, and rounds the sums. TMA stores them while the next tile's main loop runs.
template <typename T>
class PlainEpilogue {
 public:
  static constexpr bool kIsGated = false;
  using Staging = std::array<Panel, 2 * kWeightBlock / kPanelChannels>;

  explicit PlainEpilogue(const MatmulParams& params)
      : map_(make_tensor_map(
            {params.out.values.data, {0, 0, params.out.values.stride * int64_t{sizeof(T)}}},
            {1, 1, params.shape.tokens, params.shape.width}, {.rows = 16})),
        bias_(params.biased.bias),
        width_(params.shape.width) {}

  __device__ __forceinline__ void store(TileSums& sums, SharedAddress staging, int first_token,
                                        int column_tile) const {
    if (bias_) {
      bias_.dtype == ONEPASS_FLOAT32 ? add_bias<float>(sums, column_tile)
                                     : add_bias<T>(sums, column_tile);
    }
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
  template <typename Stored>
  __device__ __forceinline__ void add_bias(TileSums& sums, int column_tile) const {
    const int first = column_tile * 2 * kWeightBlock + lane_index() % 4 * 2;
    const Stored* own = static_cast<const Stored*>(bias_.data) + first;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const float bias = to_float(first + i / 2 * 8 < width_ ? own[column] : Stored{});
      FragmentC& fragment = sums[i / 32][i / 2 % 16];
      fragment[i % 2] += bias;
      fragment[2 + i % 2] += bias;
    }
  }

  CUtensorMap map_;
  FloatArray bias_;
  int width_;
};

// Applies SwiGLU and quantises to FP8.
template <typename T, bool kInPairs>
class SwigluEpilogue {
 public:
  static constexpr bool kIsGated = true;
  using Staging = Panel;

  explicit SwigluEpilogue(const MatmulParams& params)
      : steps_(params.swiglu), out_(params.out), tokens_(params.shape.tokens) {}

  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int first_token, int group) const {
    store_quantized_swiglu<T, kInPairs>(sums, steps_, staging, out_, group, [&](int row) {
      return first_token + row < tokens_ ? first_token + row : -1;
    });
  }

 private:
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
    Consumer<Storage, Float8> consumer(warp);
    scheduler.for_each_tile([&](const WorkTile& tile) {
      TileSums sums = consumer.main_loop(tile.end_k_block - tile.first_k_block);
      if (tile.is_split && !add_splits<Storage>(sums, warp)) return;
      epilogue.store(sums, shared_address(&Storage::get().staging[warp]),
                     tile.first_token + 16 * warp, tile.column_tile);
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
    __syncwarp();
    if (scheduler.has_split_tile()) publish_to_cluster();
  }
  sync_cluster();
}

}  // namespace

void matmul_persistent_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream) {
  const auto run_with = [&]<typename Epilogue>() {
    static_assert(sizeof(SharedStorage<Epilogue>) == shared_bytes(Epilogue::kIsGated));
    launch<matmul_persistent<Epilogue>>(plan.launch, stream, TileScheduler(params.shape, plan),
                                        params, OperandMaps::of(params, kBlockTokens),
                                        Epilogue(params));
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
