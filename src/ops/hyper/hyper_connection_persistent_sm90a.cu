// hyper_connection for many tokens, as a persistent kernel that reads the streams once.
//
// The projection is too large for one multiprocessor, and too costly to read again for each few
// tokens. So persistent clusters keep it on chip: a block has a group of strips, and each of its
// *panel warps* two of them. Two thirds of the weights are in those warps' registers, which leaves
// shared memory room for three tiles of tokens, so that TMA can move all the streams.
//
// A tile needs two sums over the whole cluster, for its logits and then for its norm, which the
// reducer warps make. To wait for neither, a panel warp works on three tiles in a round: it mixes
// and projects the newest, collapses the second and normalises the third.
//
//   Barrier             Who arrives                      Count  Who waits
//   weights_full[3]     the producer, with a logit tile  1      the panel warps
//   weights_taken       each panel warp                  8      the producer
//   tile_full[3]        the producer, with a tile        33     the panel warps
//   round_done[3]       each panel warp                  8      the producer, the reducers
//   group_sums_full[2]  each reducer warp, with the      2      the reducers
//                       other blocks' sums
//   mix_full            each reducer warp                2      the panel warps
//   named               the reducers and the Sinkhorn warp, for each tile that the block owns
//
// No buffer needs an empty barrier. A warp arrives only after it has read what it last waited for,
// and each buffer's writer waits for such an arrival before it writes again. All threads pass a
// cluster barrier after the set-up. None is needed at the end, since a block's reducers wait for
// every byte that is sent to it.
#include <array>
#include <cstdint>

#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/hyper/persistent_producer_sm90.cuh"
#include "ops/hyper/persistent_reducers_sm90.cuh"
#include "runtime/occupancy.h"
#include "runtime/tensor_map.h"

namespace onepass {
namespace persistent_hyper {
namespace {

constexpr int kThreads = HyperLaunchPlan::kPersistentWarps * kWarpSize;
constexpr int kPanelWarpRegisters = 224;
constexpr int kOtherRegisters = 56;
static_assert(kFirstPanelWarp == kWarpgroupWarps && kPanels == kTileTokens);

// ---- A panel's part of the projection -----------------------------------------------------------

// What a lane holds of the sums over a panel's strips: two tokens' for one row of each logit tile,
// and on the Gram matrix's diagonal one token's squares.
struct PanelSums {
  std::array<std::array<float, 2>, kLogitTiles> products{};
  float squares = 0;

  __device__ void add(const StripSums& strip) {
#pragma unroll
    for (int e = 0; e < 2 * kLogitTiles; ++e)
      products[e / 2][e % 2] += strip.products[e / 2][e % 2] + strip.products[e / 2][2 + e % 2];
    squares += lane_index() / 4 % 2 == 0 ? strip.gram[0] : strip.gram[1];
  }

  __device__ void store(TileSums& sums) const {
    const int row = lane_index() / 4;
    const int pair = lane_index() % 4;
#pragma unroll
    for (int e = 0; e < 2 * kLogitTiles; ++e)
      sums[2 * pair + e % 2][e / 2 * 8 + row] = products[e / 2][e % 2];
    if (row / 2 == pair) sums[row][kSquaresRow] = squares;
  }
};

// Asks L2 for the block's columns of the projection before TMA does, a line to a thread. The first
// clusters cover it all.
__device__ void prefetch_projection(const HyperParams& params, int panel) {
  constexpr int kStrips = HyperPlan::kGroupStrips;
  const int line = (cluster_index() * kPanels + panel) * kWarpSize + lane_index();
  const int column = first_block_column() + line % kStrips * HyperPlan::kStripColumns;
  const int stream = line / kStrips % kStreams;
  const int row = line / (kStrips * kStreams);
  if (row >= params.logits || column >= params.width) return;
  const int64_t first = row * params.projection_stride + (stream * params.width + column);
  prefetch_to_l2(params.projection.from(first).data);
}

// A panel's weights, as operands of mma.
template <typename T>
class PanelProjection {
 public:
  // Turns the weights that TMA brings into operands.
  __device__ __forceinline__ PanelProjection(const HyperParams& params, int panel)
      : first_strip_(panel * kPanelStrips) {
    if (params.projection.dtype == ONEPASS_FLOAT32) {
      take_weights<float>();
    } else {
      take_weights<T>();
    }
  }

  [[nodiscard]] __device__ StripSums multiply(int strip, const StreamVectors<T>& x) const {
    return Strip::multiply(x, [&](int tile, int step) {
      return tile < kRegisterTiles ? operands_[strip][tile][step]
                                   : resident(strip).operand(0, step);
    });
  }

 private:
  using Strip = StripProjection<T>;

  template <typename Stored>
  __device__ __forceinline__ void take_weights() {
    Storage& storage = Storage::get();
#pragma unroll
    for (int tile = 0; tile < kRegisterTiles; ++tile) {
      barrier(storage.weights_full[tile]).wait(0);
#pragma unroll
      for (int i = 0; i < kPanelStrips * kStreams; ++i) {
        const int strip = i / kStreams;
        const int stream = i % kStreams;
        const auto steps = Strip::split(load_weights<Stored>(tile, strip, stream));
        operands_[strip][tile][2 * stream] = steps[0];
        operands_[strip][tile][2 * stream + 1] = steps[1];
      }
    }
    __syncwarp();
    barrier(storage.weights_taken).arrive_if(lane_index() == 0);

    // The last tile's operands replace their weights.
    barrier(storage.weights_full[kRegisterTiles]).wait(0);
#pragma unroll 1
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      std::array<Floats, kStreams> weights;
#pragma unroll
      for (int j = 0; j < kStreams; ++j)
        weights[j] = load_weights<Stored>(kRegisterTiles, strip, j);
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kStreams; ++j) resident(strip).store_subtile(j, weights[j]);
    }
  }

  [[nodiscard]] __device__ Strip resident(int strip) const {
    return Strip(shared_address(&Storage::get().resident_weights[first_strip_ + strip]));
  }

  template <typename Stored>
  [[nodiscard]] __device__ Floats load_weights(int tile, int strip, int stream) const {
    const Panel& rows = Storage::get().logit_tile(tile)[first_strip_ + strip][stream];
    const auto vector = [&](int index) {
      return load_shared<T>(shared_address(&rows) +
                            swizzled_offset<kTileTokens>(lane_index() / 4, index * kVectorSize));
    };
    if (sizeof(Stored) == 2) return unpack(vector(lane_index() % 4));
    const auto low = vector(lane_index() % 4 * 2).words;
    const auto high = vector(lane_index() % 4 * 2 + 1).words;
    return unpack(
        Vector<float>{{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}});
  }

  int first_strip_;
  std::array<std::array<std::array<FragmentA, Strip::kSteps>, kRegisterTiles>, kPanelStrips>
      operands_;
};

// ---- Panel warps --------------------------------------------------------------------------------

// Until the norm, a lane has 8 columns of one token in each of its panel's strips. In the norm, a
// warp has all of the block's columns of one token, and so whole groups to quantise.
template <typename T>
class PanelWarp {
 public:
  __device__ PanelWarp(const HyperParams& params, TileScheduler scheduler, int panel)
      : params_(&params), scheduler_(scheduler), panel_(panel) {}

  __device__ __forceinline__ void run(const PanelProjection<T>& projection) const {
    Storage& storage = Storage::get();
    PipelineState state(kStages, 0, 1);
#pragma unroll 1
    for (int round = 0; scheduler_.has_tile(round - 2); ++round, state.advance()) {
      PanelSums sums;
      if (scheduler_.has_tile(round)) {
        PipelineBarriers(storage.tile_full).wait(state);
        sums = params_->weights ? mix_and_project<true>(state.slot(), projection)
                                : mix_and_project<false>(state.slot(), projection);
      }

      // In round 0 the wait returns at once.
      barrier(storage.mix_full).wait((round - 1) & 1);
      const float inverse_rms = storage.inverse_rms[panel_];
      const Slice::Stored<T> h = load_collapsed(state.behind(1).slot());
      if (scheduler_.has_tile(round - 1)) {
        if (round > 0) collapse_panel(state);
        sums.store(storage.tokens.panel_sums[panel_]);
        PipelineBarriers(storage.round_done).arrive_as_warp(state);
      }

      const int token = scheduler_.first_token(round - 2) + panel_;
      if (token >= 0 && token < params_->tokens) store_output(token, h, inverse_rms);
    }
  }

 private:
  using Slice = Fp8GroupSlice<kFp8GroupSize / kPanelChannels, true>;
  using PanelStreams = std::array<StreamVectors<T>, kPanelStrips>;

  // The column of mma's B operand that this lane helps to fill.
  __device__ static int place() { return lane_index() / kStripLanes; }

  __device__ static SharedAddress own_vector(const Panel& panel, int strip) {
    return shared_address(&panel) +
           swizzled_offset<kTileTokens>(token_at(place()), Coord::column_in(strip));
  }

  [[nodiscard]] __device__ StreamVectors<T> load_streams(int slot, int strip) const {
    StreamVectors<T> x;
#pragma unroll
    for (int j = 0; j < kStreams; ++j)
      x[j] =
          load_shared<T>(own_vector(Storage::get().tokens.stages[slot].streams[panel_][j], strip));
    return x;
  }

  template <bool kWritesBack>
  [[nodiscard]] __device__ PanelSums mix_and_project(int slot,
                                                     const PanelProjection<T>& projection) const {
    const Stage& stage = Storage::get().tokens.stages[slot];
    TokenWeights weights;
#pragma unroll
    for (int row = 0; row < kWriteRows; ++row)
      weights[row] = load_quad(Storage::get().write_weights[slot][token_at(place())][row].data());

    PanelSums sums;
#pragma unroll
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      // NOLINTNEXTLINE(misc-const-correctness): a write-back replaces it.
      StreamVectors<T> x = load_streams(slot, strip);
      if constexpr (kWritesBack) {
        const Vector<T> update = load_shared<T>(own_vector(stage.update[panel_], strip));
        x = WriteBack<T>(x, update).new_streams(*params_, weights);
#pragma unroll
        for (int j = 0; j < kStreams; ++j)
          store_shared(own_vector(stage.streams[panel_][j], strip), x[j]);
      }
      sums.add(projection.multiply(strip, x));
    }
    return sums;
  }

  // Collapses the previous round's tile. The result replaces this round's update, which is spent.
  __device__ void collapse_panel(const PipelineState& state) const {
    const int previous = state.behind(1).slot();
    Storage& storage = Storage::get();
    const PerStream pre = load_quad(storage.pre[token_at(place())].data());
    const PanelStreams x{load_streams(previous, 0), load_streams(previous, 1)};
    float squares = 0;
#pragma unroll
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      const Vector<T> h = collapse(x[strip], pre);
      store_shared(own_vector(storage.tokens.stages[state.slot()].update[panel_], strip), h);
      squares += squares_of_strip(h);
    }
    if (lane_index() % kStripLanes == 0)
      storage.tokens.panel_sums[panel_][place()][kOutSquaresRow] = squares;
  }

  // The first column of a lane's vector in the norm, within the block.
  __device__ static int norm_column(int vector) {
    return lane_index() / Slice::kLanes * kFp8GroupSize + vector * kPanelChannels +
           lane_index() % Slice::kLanes * kVectorSize;
  }

  [[nodiscard]] __device__ Slice::Stored<T> load_collapsed(int slot) const {
    const SharedAddress panels = shared_address(&Storage::get().tokens.stages[slot].update);
    return {load_shared<T>(panels + swizzled_offset<kTileTokens>(panel_, norm_column(0))),
            load_shared<T>(panels + swizzled_offset<kTileTokens>(panel_, norm_column(1)))};
  }

  __device__ void store_output(int token, Slice::Stored<T> h, float inverse_rms) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = norm_column(i) / kVectorSize;
      const Quad low = load_quad(Storage::get().norm_weights[0][vector].data());
      const Quad high = load_quad(Storage::get().norm_weights[1][vector].data());
      h[i] = normalize(*params_, h[i], inverse_rms,
                       {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]});
    }
    const Slice slice((first_block_column() + norm_column(0)) / kFp8GroupSize, params_->width);
    slice.store(params_->out.at<T>(token, 0), h);
    if (const RowOutput& quantized = params_->quantized; quantized.scales)
      slice.quantize<true>({unpack(h[0]), unpack(h[1])}, quantized.values, quantized.scales, token);
  }

  const HyperParams* params_;
  TileScheduler scheduler_;
  int panel_;
};

// ---- The kernel ---------------------------------------------------------------------------------

__device__ void initialize_barriers() {
  const Storage& storage = Storage::get();
  initialize_pipeline(storage.weights_full, 1);
  barrier(storage.weights_taken).initialize(kPanels);
  initialize_pipeline(storage.tile_full, Producer::kTileArrivals);
  initialize_pipeline(storage.round_done, kPanels);
  initialize_pipeline(storage.group_sums_full, kReducerWarps);
  barrier(storage.mix_full).initialize(kReducerWarps);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_tiles(const __grid_constant__ HyperParams params,
                           const __grid_constant__ TensorMaps maps, TileScheduler scheduler) {
  const int warp = uniform_warp_index();
  if (thread_index() == kSinkhornWarp * kWarpSize) {
    prefetch_tensor_map(maps.projection);
    prefetch_tensor_map(maps.streams);
    if (params.weights) {
      prefetch_tensor_map(maps.update);
      prefetch_tensor_map(maps.new_streams);
    }
  }
  if (warp >= kFirstPanelWarp) prefetch_projection(params, warp - kFirstPanelWarp);
  set_up_barriers(initialize_barriers);
  __syncwarp();
  start_publishing();

  if (warp >= kFirstPanelWarp) {
    finish_publishing();
    grow_registers_to<kPanelWarpRegisters>();
    const PanelProjection<T> projection(params, warp - kFirstPanelWarp);
    follow_previous_launch();
    PanelWarp<T>(params, scheduler, warp - kFirstPanelWarp).run(projection);
  } else {
    shrink_registers_to<kOtherRegisters>();
    const Producer producer(params, maps, scheduler);
    if (warp == kProducerWarp) producer.load_projection();
    __syncwarp();
    finish_publishing();
    follow_previous_launch();
    if (warp >= kFirstReducerWarp) {
      const Reducer<T> reducer(params, scheduler);
      reducer.load_norm_weights();
      reducer.run();
    } else if (warp == kProducerWarp) {
      producer.run();
    } else {
      run_sinkhorn_warp(params, scheduler);
    }
  }
}

// Maps rows of all streams. To TMA, an element of 4 `bytes` is two of 16 bits.
CUtensorMap map_panels(const Strided& tensor, int streams, int rows, int width, int bytes = 2) {
  const Strided by_stream{.data = tensor.data,
                          .strides = {0, tensor.strides[1] * bytes, tensor.strides[0] * bytes}};
  return make_tensor_map(by_stream, {1, streams, rows, width * bytes / 2},
                         {.matrices = streams, .rows = kTileTokens});
}

TensorMaps map_tensors(const HyperParams& params) {
  // NOLINTNEXTLINE(*-const-cast): TMA only reads it.
  const Strided projection{.data = const_cast<void*>(params.projection.data),
                           .strides = {params.projection_stride, params.width, 0}};
  TensorMaps maps{.streams = map_panels(params.streams, kStreams, params.tokens, params.width),
                  .projection = map_panels(projection, kStreams, params.logits, params.width,
                                           params.projection.dtype == ONEPASS_FLOAT32 ? 4 : 2)};
  if (params.weights) {
    maps.update = map_panels(params.update, 1, params.tokens, params.width);
    maps.new_streams = map_panels(params.new_streams, kStreams, params.tokens, params.width);
  }
  return maps;
}

}  // namespace
}  // namespace persistent_hyper

void hyper_persistent_cuda(const HyperParams& params, const HyperLaunchPlan& plan, void* stream) {
  using namespace persistent_hyper;
  const LaunchShape& shape = plan.persistent.shape();
  const ClusterShape cluster{
      .blocks = shape.cluster_size, .threads = shape.threads, .shared_bytes = shape.shared_bytes};
  with_activation_type(params.dtype, [&]<typename T>() {
    // Any number of clusters is correct, but one that is not resident would run as a tail wave.
    const Occupancy room =
        occupancy(reinterpret_cast<const void*>(hyper_connection_tiles<T>), cluster, stream);
    const Launch resident = plan.persistent.shrunk_to(room.clusters);
    const TileScheduler scheduler{
        .clusters = static_cast<int>(resident.shape().blocks / plan.groups),
        .tokens = params.tokens};
    launch<hyper_connection_tiles<T>>(resident, stream, params, map_tensors(params), scheduler);
  });
}

}  // namespace onepass
