// hyper_connection for many tokens, as a persistent kernel that reads the streams once.
//
// The projection is too large for one multiprocessor, and too costly to read again for each few
// tokens. So persistent clusters keep it in shared memory: a block has a group of strips, with a
// *strip warp* for each. A tile of tokens needs two sums over the whole cluster, for its logits and
// then for its norm, which each block's four *reducer warps* make. To wait for neither sum, a strip
// warp pipelines three tiles through its registers: in one round it mixes and projects the newest,
// stores and collapses the second and normalises the third.
//
//   mbarrier            Who arrives                       Count         Who waits
//   strip_sums_full     each strip warp of the block      group_strips  the reducer warps
//   block_sums_full[2]  each reducer warp of the cluster  4 * groups    the reducer warps
//   mix_full            each reducer warp of the block    4             the strip warps
//
// No buffer needs an empty barrier. A warp arrives on a full barrier only after it has read what it
// last waited for, and each buffer's writer waits for such an arrival before it writes again. All
// threads also pass a cluster barrier after the set-up, and another before any block may exit.
#include <algorithm>
#include <array>
#include <cstdint>

#include "device/cluster_sm90.cuh"
#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "device/mbarrier_sm90.cuh"
#include "ops/hyper/projection.cuh"
#include "runtime/occupancy.h"

namespace onepass {
namespace {

// ---- Shared memory and scheduler ----------------------------------------------------------------

constexpr int kReducerWarps = HyperLaunchPlan::kReducerWarps;
constexpr int kReducerThreads = kReducerWarps * kWarpSize;
constexpr int kMaxThreads = kReducerThreads + HyperPlan::kMaxGroupStrips * kWarpSize;

// One more row of sums holds the squares of the previous round's collapsed streams.
constexpr int kOutSquaresRow = kSquaresRow + 1;

// The strips' parts of the projection follow this struct. Arrays of two are double buffers, for
// even and odd rounds.
struct alignas(16) PersistentMemory {
  using Sums = std::array<float, (kOutSquaresRow + 1) * kTileTokens>;  // By row, then token.

  std::array<Sums, HyperPlan::kMaxGroupStrips> strip_sums;
  std::array<Sums, 2> block_sums;
  std::array<std::array<TokenWeights, kTileTokens>, 2> weights;
  std::array<Floats, HyperPlan::kMaxGroupStrips * kStripLanes> norm_weights;
  std::array<PerStream, kTileTokens> pre;
  std::array<float, kTileTokens> inverse_rms;
  std::array<MixFormula::Affine, kMixLogits> affines;
  uint64_t strip_sums_barrier;
  uint64_t mix_barrier;
  std::array<uint64_t, 2> block_sums_barriers;

  __device__ static PersistentMemory& get() { return *dynamic_shared<PersistentMemory>(); }

  __device__ Mbarrier strip_sums_full() const { return {shared_address(&strip_sums_barrier)}; }
  __device__ Mbarrier mix_full() const { return {shared_address(&mix_barrier)}; }
  __device__ Mbarrier block_sums_full(int round) const {
    return {shared_address(&block_sums_barriers[round & 1])};
  }
};
static_assert(sizeof(PersistentMemory) == HyperLaunchPlan::kPersistentMemoryBytes);

// Deals the tiles of tokens to the clusters in turn. A cluster starts one tile in each round.
struct TileScheduler {
  int clusters;
  int tokens;

  [[nodiscard]] __device__ int tile(int round) const { return round * clusters + cluster_index(); }
  [[nodiscard]] __device__ bool has_tile(int round) const {
    return tile(round) * kTileTokens < tokens;
  }
};

// ---- Reducer warps ------------------------------------------------------------------------------

// In each round these warps add the strips' sums, exchange the block's sums with the cluster, and
// publish the tile's *mix*: its `pre` weights, and the previous tile's inverse RMS. They also
// prefetch for the strip warps.
template <typename T>
class Reducer {
 public:
  __device__ Reducer(const HyperParams& params, const HyperPlan& plan, TileScheduler scheduler)
      : params_(&params), plan_(&plan), scheduler_(scheduler) {}

  // Stores what the first rounds need, and zeroes the sums of the strips that the block lacks.
  __device__ void prepare() const {
    if (thread_index() < params_->logits)
      memory().affines[thread_index()] = params_->mix.affine(thread_index());
    for (int strip = plan_->group_strips; strip < HyperPlan::kMaxGroupStrips; ++strip) {
      for (int index = thread_index(); index < kSums; index += kReducerThreads)
        memory().strip_sums[strip][index] = 0;
    }
    for (int round = 0; round < 2; ++round) prefetch(round);
    for (int round = 0; round < 2; ++round) store_weights(round, load_weights(round));
  }

  __device__ void run() const {
    // The last tile's norm takes one more round.
#pragma unroll 1
    for (int round = 0; scheduler_.has_tile(round - 1); ++round) {
      prefetch(round + 2);
      const PerStream weights = load_weights(round + 2);
      memory().strip_sums_full().wait(round & 1);
      publish_block_sums(round);
      store_weights(round + 2, weights);
      memory().block_sums_full(round).wait(round >> 1 & 1);
      acquire_shared_memory();
      publish_mix(round);
    }
  }

  // The Sinkhorn rounds are a long chain that nothing here waits for. So they are left to the end,
  // when the cluster deals its tiles to its blocks in turn, and each token to a thread.
  __device__ void finish_combs() const {
    if (!params_->next_weights) return;
    const Strided& combs = params_->next_weights.comb;
#pragma unroll 1
    for (int index = thread_index();; index += kReducerThreads) {
      const int token = token_of(index / kTileTokens * plan_->groups + cluster_rank(), index);
      if (token >= params_->tokens) return;
      StreamMatrix comb;
#pragma unroll
      for (int i = 0; i < kStreams; ++i) comb[i] = load_quad(combs.at<const float>(token, i));
      comb = params_->mix.comb(comb);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) store_quad(combs.at<float>(token, i), comb[i]);
    }
  }

 private:
  static constexpr int kSums = std::tuple_size_v<PersistentMemory::Sums>;

  __device__ static PersistentMemory& memory() { return PersistentMemory::get(); }

  // An `index` counts by row, then token.
  __device__ static int row_of(int index) { return index / kTileTokens; }
  [[nodiscard]] __device__ int token_of(int round, int index) const {
    return scheduler_.tile(round) * kTileTokens + index % kTileTokens;
  }

  // The projection leaves L1 too small for a tile's loads in flight from memory, so this prefetches
  // the tile into L2. Each warp takes half of the block's cache lines in two of the streams.
  __device__ void prefetch(int round) const {
    constexpr int kLineStrips = 2;
    const int token = token_of(round, thread_index());
    const int strip = row_of(lane_index()) * kLineStrips + warp_index() % 2 * 8;
    const int column = (cluster_rank() * plan_->group_strips + strip) * HyperPlan::kStripColumns;
    if (token >= params_->tokens || strip >= plan_->group_strips || column >= params_->width)
      return;
    const int first = warp_index() / 2 * 2;
    prefetch_to_l2(params_->streams.at<const T>(token, first) + column);
    prefetch_to_l2(params_->streams.at<const T>(token, first + 1) + column);
    if (first == 0 && params_->weights)
      prefetch_to_l2(params_->update.at<const T>(token, 0) + column);
  }

  [[nodiscard]] __device__ PerStream load_weights(int round) const {
    const int row = row_of(thread_index());
    return row < kWriteRows ? load_weight_row(*params_, token_of(round, thread_index()), row)
                            : PerStream{};
  }

  __device__ static void store_weights(int round, const PerStream& weights) {
    const int row = row_of(thread_index());
    if (row < kWriteRows)
      store_quad(memory().weights[round & 1][thread_index() % kTileTokens][row].data(), weights);
  }

  __device__ void publish_block_sums(int round) const {
    if (const int index = 2 * thread_index(); index < kSums) {
      float2 sums{};
#pragma unroll
      for (const PersistentMemory::Sums& partials : memory().strip_sums) {
        const auto pair = *reinterpret_cast<const float2*>(&partials[index]);
        sums = {sums.x + pair.x, sums.y + pair.y};
      }
      *reinterpret_cast<float2*>(&memory().block_sums[round & 1][index]) = sums;
    }
    release_shared_memory();
    __syncwarp();
    RemoteMbarrier(memory().block_sums_full(round), lane_index() & (plan_->groups - 1))
        .arrive_if(lane_index() < plan_->groups);
  }

  [[nodiscard]] __device__ float cluster_sum(int round, int index) const {
    const SharedAddress part = shared_address(&memory().block_sums[round & 1][index]);
    return sum_in_order(plan_->groups,
                        [&](int rank) { return ClusterAddress(part, rank).load_float(); });
  }

  [[nodiscard]] __device__ float logit(int round, int index) const {
    const float squares = cluster_sum(round, kSquaresRow * kTileTokens + index % kTileTokens);
    return memory().affines[row_of(index)].logit(cluster_sum(round, index),
                                                 params_->streams_norm.inverse_rms(squares));
  }

  // Warp 3 computes `pre`, warp 2 the inverse RMS, and warps 0 and 1 the other logits.
  __device__ void publish_mix(int round) const {
    const int token = lane_index() % kTileTokens;
    if (warp_index() == 3) {
      memory().pre[token][row_of(lane_index())] = params_->mix.pre(logit(round, lane_index()));
    } else if (warp_index() == 2 && lane_index() < kTileTokens) {
      memory().inverse_rms[token] =
          params_->out_norm.inverse_rms(cluster_sum(round, kOutSquaresRow * kTileTokens + token));
    }
    __syncwarp();
    memory().mix_full().arrive_if(lane_index() == 0);
    if (warp_index() < 2) store_other_logits(round);
  }

  // The cluster's blocks divide the logits of post and comb among them. Those of comb wait in the
  // output for finish_combs().
  __device__ void store_other_logits(int round) const {
    constexpr int kThreads = 2 * kWarpSize;
    const WriteWeights& next = params_->next_weights;
    const int token = token_of(round, thread_index());
    if (!next || token >= params_->tokens) return;
#pragma unroll 1
    for (int index = kStreams * kTileTokens + cluster_rank() * kThreads + thread_index();
         row_of(index) < kMixLogits; index += plan_->groups * kThreads) {
      const int row = row_of(index);
      const float value = logit(round, index);
      if (row < 2 * kStreams) {
        next.post.at<float>(token, 0)[row % kStreams] = MixFormula::post(value);
      } else {
        next.comb.at<float>(token, row / kStreams - 2)[row % kStreams] = value;
      }
    }
  }

  const HyperParams* params_;
  const HyperPlan* plan_;
  TileScheduler scheduler_;
};

// ---- Strip warps --------------------------------------------------------------------------------

template <typename T>
class StripWarp {
 public:
  __device__ StripWarp(const HyperParams& params, const HyperPlan& plan, TileScheduler scheduler)
      : params_(&params),
        scheduler_(scheduler),
        strip_(cluster_rank() * plan.group_strips + in_block()),
        projection_(shared_address(&PersistentMemory::get() + 1) +
                    in_block() * StripProjection<T>::kBytes) {}

  __device__ void load_projection() const {
    constexpr int kBatch = StripProjection<T>::kSubtiles / 2;
#pragma unroll 1
    for (int first = 0; first < StripProjection<T>::kSubtiles; first += kBatch) {
      std::array<StoredFloatVector<T>, kBatch> subtiles;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        subtiles[i] = StripProjection<T>::load_subtile(*params_, strip_, first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        projection_.store_subtile(first + i, subtiles[i].unpack(params_->projection.dtype));
    }
  }

  __device__ void load_norm_weights() const {
    const int column = Coord::column_in(strip_);
    if (params_->norm_weight && lane_index() < kStripLanes && column < params_->width)
      norm_weights() = load_float_vectors<T, true, 1>({params_->norm_weight.from(column)})[0];
  }

  __device__ __forceinline__ void run() const {
    PersistentMemory& memory = PersistentMemory::get();
    const int token = lane_index() / kStripLanes;
    WriteBack<T> next(*params_, coord(0));
    StreamVectors<T> previous_x{};
    Vector<T> previous_h{};
#pragma unroll 1
    for (int round = 0; scheduler_.has_tile(round - 2); ++round) {
      // Mix this round's tile, start loading the next, and project. Shared memory's loads queue
      // behind global stores, so the previous tile's go in two halves, each before arithmetic.
      const TokenWeights weights = load_weights(round);
      store_streams(round - 1, previous_x, 0, kStreams / 2);
      StreamVectors<T> x{};
      StripSums sums;
      if (scheduler_.has_tile(round)) {
        x = next.new_streams(*params_, weights);
        next = {*params_, coord(round + 1)};
        sums = projection_.multiply(x);
      }
      store_streams(round - 1, previous_x, kStreams / 2, kStreams);

      // Collapse the previous round's tile. In round 0 the wait returns at once.
      memory.mix_full().wait((round - 1) & 1);
      const float inverse_rms = memory.inverse_rms[token];
      const Vector<T> h = collapse(previous_x, load_quad(memory.pre[token].data()));
      publish_strip_sums(sums, squares_of_strip(h));

      // Epilogue: normalise and store the tile of two rounds ago.
      coord(round - 2).store(params_->out,
                             normalize(*params_, previous_h, inverse_rms, norm_weights()));
      previous_x = x;
      previous_h = h;
    }
  }

 private:
  __device__ static int in_block() { return warp_index() - kReducerWarps; }

  __device__ static Floats& norm_weights() {
    return PersistentMemory::get()
        .norm_weights[in_block() * kStripLanes + lane_index() % kStripLanes];
  }

  [[nodiscard]] __device__ Coord coord(int round) const {
    return Coord::in_strip(*params_, scheduler_.tile(round), strip_);
  }

  __device__ void store_streams(int round, const StreamVectors<T>& x, int first, int end) const {
    if (!params_->weights) return;
#pragma unroll
    for (int j = first; j < end; ++j) coord(round).store(params_->new_streams, x[j], j);
  }

  __device__ static TokenWeights load_weights(int round) {
    const TokenWeights& stored =
        PersistentMemory::get().weights[round & 1][lane_index() / kStripLanes];
    TokenWeights weights;
#pragma unroll
    for (int row = 0; row < kWriteRows; ++row) weights[row] = load_quad(stored[row].data());
    return weights;
  }

  __device__ static void publish_strip_sums(const StripSums& sums, float out_squares) {
    PersistentMemory::Sums& partials = PersistentMemory::get().strip_sums[in_block()];
    sums.for_each(
        [&](int row, int token, float sum) { partials[row * kTileTokens + token] = sum; });
    if (lane_index() % kStripLanes == 0)
      partials[kOutSquaresRow * kTileTokens + lane_index() / kStripLanes] = out_squares;
    __syncwarp();
    PersistentMemory::get().strip_sums_full().arrive_if(lane_index() == 0);
  }

  const HyperParams* params_;
  TileScheduler scheduler_;
  int strip_;
  StripProjection<T> projection_;
};

// ---- The kernel ---------------------------------------------------------------------------------

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    hyper_connection_tiles(const __grid_constant__ HyperParams params,
                           const __grid_constant__ HyperPlan plan, TileScheduler scheduler) {
  set_up_barriers([&] {
    const PersistentMemory& memory = PersistentMemory::get();
    memory.strip_sums_full().initialize(plan.group_strips);
    memory.mix_full().initialize(kReducerWarps);
    for (int round = 0; round < 2; ++round)
      memory.block_sums_full(round).initialize(plan.groups * kReducerWarps);
  });
  if (uniform_warp_index() < kReducerWarps) {
    const Reducer<T> reducer(params, plan, scheduler);
    follow_previous_launch();
    reducer.prepare();
    publish_to_cluster();
    reducer.run();
    sync_cluster();
    reducer.finish_combs();
  } else {
    const StripWarp<T> strip(params, plan, scheduler);
    strip.load_projection();
    follow_previous_launch();
    strip.load_norm_weights();
    publish_to_cluster();
    strip.run();
    sync_cluster();
  }
}

}  // namespace

void hyper_persistent_cuda(const HyperParams& params, const HyperLaunchPlan& plan, void* stream) {
  const HyperPlan& kernel_plan = plan;
  const LaunchShape& shape = plan.persistent.shape();
  const ClusterShape cluster{
      .blocks = shape.cluster_size, .threads = shape.threads, .shared_bytes = shape.shared_bytes};
  with_activation_type(params.dtype, [&]<typename T>() {
    // Any number of clusters is correct, but one that is not resident would run as a tail wave.
    const Occupancy room =
        occupancy(reinterpret_cast<const void*>(hyper_connection_tiles<T>), cluster, stream);
    const int within_limit = room.blocks_per_multiprocessor * plan.multiprocessors / plan.groups;
    const Launch resident = plan.persistent.shrunk_to(std::min(room.clusters, within_limit));
    const TileScheduler scheduler{
        .clusters = static_cast<int>(resident.shape().blocks / plan.groups),
        .tokens = params.tokens};
    launch<hyper_connection_tiles<T>>(resident, stream, params, kernel_plan, scheduler);
  });
}

}  // namespace onepass
