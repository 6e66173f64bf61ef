// hyper_connection for many tokens, with one trip through memory.
//
// The projection is too large for one multiprocessor, and too costly to read again for each few
// tokens. So persistent clusters keep it in shared memory: a block has a group, and a warp a strip.
// A tile needs two sums over the whole cluster. To wait for neither, a warp keeps three tiles in
// registers: in one round it writes back the newest, collapses the second and normalises the third.
#include <algorithm>

#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "ops/hyper/mixers_sm90.cuh"

namespace onepass {
namespace {

constexpr int kMostThreads = kMixerThreads + HyperPlan::kMostGroupStrips * kWarpSize;

template <typename T>
class Strip {
 public:
  __device__ Strip(const HyperParams& params, const HyperPlan& plan, TileRounds rounds)
      : params_(&params),
        rounds_(rounds),
        strip_(cluster_rank() * plan.group_strips + in_block()),
        projection_(shared_address(&TileMemory::get() + 1) +
                    in_block() * StripProjection<T>::kBytes) {}

  __device__ void load_projection() const {
    constexpr int kBatch = StripProjection<T>::kPieces / 2;
#pragma unroll 1
    for (int first = 0; first < StripProjection<T>::kPieces; first += kBatch) {
      std::array<StoredFloatVector<T>, kBatch> pieces;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        pieces[i] = StripProjection<T>::load_piece(*params_, strip_, first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        projection_.store_piece(first + i, pieces[i].unpack(params_->projection.dtype));
    }
  }

  __device__ void load_norm_weights() const {
    const int column = Spot::column_in(strip_);
    if (params_->norm_weight && lane_index() < kStripLanes && column < params_->width)
      norm_weights() = load_float_vectors<T, true, 1>({params_->norm_weight.from(column)})[0];
  }

  __device__ __forceinline__ void run() const {
    TileMemory& memory = TileMemory::get();
    const int token = lane_index() / kStripLanes;
    WriteBack<T> next(*params_, spot(0));
    StreamVectors<T> previous_x{};
    Vector<T> previous_h{};
#pragma unroll 1
    for (int round = 0; rounds_.has_tile(round - 2); ++round) {
      StreamVectors<T> x{};
      StripSums sums;
      if (rounds_.has_tile(round)) {
        x = next.finish(*params_, spot(round), load_weights(round));
        next = {*params_, spot(round + 1)};
        sums = projection_.multiply(x);
      }

      memory.mixed().wait((round - 1) & 1);
      const float inverse_rms = memory.inverse_rms[token];
      const Vector<T> h = collapse(previous_x, load_quad(memory.pre[token].data()));
      hand_over(sums, squares_of_strip(h));

      spot(round - 2).store(params_->out,
                            normalize(*params_, previous_h, inverse_rms, norm_weights()));
      previous_x = x;
      previous_h = h;
    }
  }

 private:
  __device__ static int in_block() { return warp_index() - kMixerWarps; }

  __device__ static Floats& norm_weights() {
    return TileMemory::get().norm_weights[in_block() * kStripLanes + lane_index() % kStripLanes];
  }

  [[nodiscard]] __device__ Spot spot(int round) const {
    return Spot::in_strip(*params_, rounds_.tile(round), strip_);
  }

  __device__ static TokenWeights load_weights(int round) {
    const TokenWeights& stored = TileMemory::get().weights[round & 1][lane_index() / kStripLanes];
    TokenWeights weights;
#pragma unroll
    for (int row = 0; row < kWriteRows; ++row) weights[row] = load_quad(stored[row].data());
    return weights;
  }

  __device__ static void hand_over(const StripSums& sums, float out_squares) {
    TileMemory::Terms& terms = TileMemory::get().of_strips[in_block()];
    sums.for_each([&](int row, int token, float sum) { terms[row * kTileTokens + token] = sum; });
    if (lane_index() % kStripLanes == 0)
      terms[kOutSquaresRow * kTileTokens + lane_index() / kStripLanes] = out_squares;
    __syncwarp();
    TileMemory::get().terms_stored().arrive_if(lane_index() == 0);
  }

  const HyperParams* params_;
  TileRounds rounds_;
  int strip_;
  StripProjection<T> projection_;
};

template <typename T>
__global__ void __launch_bounds__(kMostThreads, 1)
    hyper_connection_tiles(const __grid_constant__ HyperParams params,
                           const __grid_constant__ HyperPlan plan, TileRounds rounds) {
  set_up_barriers([&] {
    const TileMemory& memory = TileMemory::get();
    memory.terms_stored().initialize(plan.group_strips);
    memory.mixed().initialize(kMixerWarps);
    for (int round = 0; round < 2; ++round)
      memory.shared(round).initialize(plan.groups * kMixerWarps);
  });
  if (uniform_warp_index() < kMixerWarps) {
    const Mixers<T> mixers(params, plan, rounds);
    follow_previous_launch();
    mixers.prepare();
    publish_to_cluster();
    mixers.run();
    leave_cluster();
    mixers.finish_combs();
  } else {
    const Strip<T> strip(params, plan, rounds);
    strip.load_projection();
    follow_previous_launch();
    strip.load_norm_weights();
    publish_to_cluster();
    strip.run();
    leave_cluster();
  }
}

}  // namespace

void hyper_tiles_cuda(const HyperParams& params, const HyperPlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    const ClusterShape cluster{.blocks = plan.groups,
                               .threads = kMixerThreads + plan.group_strips * kWarpSize,
                               .shared_bytes = static_cast<int>(sizeof(TileMemory)) +
                                               plan.group_strips * StripProjection<T>::kBytes};
    const Occupancy room =
        occupancy(reinterpret_cast<const void*>(hyper_connection_tiles<T>), cluster, stream);
    const int within_limit = room.blocks_per_multiprocessor * plan.multiprocessors / plan.groups;
    const int resident = std::max(std::min(room.clusters, within_limit), 1);
    const TileRounds rounds{.clusters = std::min(ceil_div(params.tokens, kTileTokens), resident),
                            .tokens = params.tokens};
    const LaunchShape shape{.blocks = int64_t{rounds.clusters} * plan.groups,
                            .threads = dim3(cluster.threads),
                            .cluster_size = cluster.blocks,
                            .shared_bytes = cluster.shared_bytes};
    launch<hyper_connection_tiles<T>>(shape, stream, params, plan, rounds);
  });
}

}  // namespace onepass
