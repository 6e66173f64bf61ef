// The warps of a persistent block that turn its strips' sums into mixing weights and norms.
//
// Each round, they add the strips' terms, share the result with the cluster, add the blocks' parts,
// and hand back what the strips need next. They also fetch ahead for the strips.
#pragma once

#include <array>
#include <cstdint>

#include "device/tma_sm90.cuh"
#include "ops/hyper/projection.cuh"

namespace onepass {

inline constexpr int kMixerWarps = 4;
inline constexpr int kMixerThreads = kMixerWarps * kWarpSize;

// Squares of the previous round's collapsed streams.
inline constexpr int kOutSquaresRow = kSquaresRow + 1;

// The strips' parts of the projection follow it. Pairs are for even and odd rounds.
struct alignas(16) TileMemory {
  using Terms = std::array<float, (kOutSquaresRow + 1) * kTileTokens>;  // By row, then token.

  std::array<Terms, HyperPlan::kMostGroupStrips> of_strips;
  std::array<Terms, 2> of_block;
  std::array<std::array<TokenWeights, kTileTokens>, 2> weights;
  std::array<Floats, HyperPlan::kMostGroupStrips * kStripLanes> norm_weights;
  std::array<PerStream, kTileTokens> pre;
  std::array<float, kTileTokens> inverse_rms;
  std::array<MixFormula::Affine, kMixLogits> affines;
  uint64_t terms_barrier;
  uint64_t mixed_barrier;
  std::array<uint64_t, 2> shared_barriers;

  __device__ static TileMemory& get() { return *dynamic_shared<TileMemory>(); }

  __device__ Mbarrier terms_stored() const { return {shared_address(&terms_barrier)}; }
  __device__ Mbarrier mixed() const { return {shared_address(&mixed_barrier)}; }
  __device__ Mbarrier shared(int round) const {
    return {shared_address(&shared_barriers[round & 1])};
  }
};

// The tiles of a cluster, one a round.
struct TileRounds {
  int clusters;
  int tokens;

  [[nodiscard]] __device__ int tile(int round) const { return round * clusters + cluster_index(); }
  [[nodiscard]] __device__ bool has_tile(int round) const {
    return tile(round) * kTileTokens < tokens;
  }
};

template <typename T>
class Mixers {
 public:
  __device__ Mixers(const HyperParams& params, const HyperPlan& plan, TileRounds rounds)
      : params_(&params), plan_(&plan), rounds_(rounds) {}

  // What the strips need before they first hear from us.
  __device__ void prepare() const {
    if (thread_index() < params_->logits)
      memory().affines[thread_index()] = params_->mix.affine(thread_index());
    for (int strip = plan_->group_strips; strip < HyperPlan::kMostGroupStrips; ++strip) {
      for (int index = thread_index(); index < kTerms; index += kMixerThreads)
        memory().of_strips[strip][index] = 0;
    }
    for (int round = 0; round < 2; ++round) store_weights(round, load_weights(round));
    prefetch(1);
  }

  __device__ void run() const {
    // The last tile's norm takes one more round.
#pragma unroll 1
    for (int round = 0; rounds_.has_tile(round - 1); ++round) {
      prefetch(round + 2);
      const PerStream weights = load_weights(round + 2);
      memory().terms_stored().wait(round & 1);
      share_block_sums(round);
      store_weights(round + 2, weights);
      memory().shared(round).wait(round >> 1 & 1);
      acquire_shared_memory();
      hand_back(round);
    }
  }

  // The Sinkhorn rounds are a long chain that nothing here waits for. So they are left to the end,
  // when the cluster's tiles go to its blocks in turn, and each token to a thread.
  __device__ void finish_combs() const {
    if (!params_->next_weights) return;
    const Strided& combs = params_->next_weights.comb;
#pragma unroll 1
    for (int index = thread_index();; index += kMixerThreads) {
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
  static constexpr int kTerms = std::tuple_size_v<TileMemory::Terms>;

  __device__ static TileMemory& memory() { return TileMemory::get(); }

  // Everything here is indexed by row, then token.
  __device__ static int row_of(int index) { return index / kTileTokens; }
  [[nodiscard]] __device__ int token_of(int round, int index) const {
    return rounds_.tile(round) * kTileTokens + index % kTileTokens;
  }

  // The projection leaves L1 too small to have a tile on its way from memory. A warp fetches
  // half of the block's cache lines, of two streams.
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

  __device__ void share_block_sums(int round) const {
    if (const int index = 2 * thread_index(); index < kTerms) {
      float2 sums{};
#pragma unroll
      for (const TileMemory::Terms& terms : memory().of_strips) {
        const auto pair = *reinterpret_cast<const float2*>(&terms[index]);
        sums = {sums.x + pair.x, sums.y + pair.y};
      }
      *reinterpret_cast<float2*>(&memory().of_block[round & 1][index]) = sums;
    }
    release_shared_memory();
    __syncwarp();
    RemoteMbarrier(memory().shared(round), lane_index() & (plan_->groups - 1))
        .arrive_if(lane_index() < plan_->groups);
  }

  [[nodiscard]] __device__ float total(int round, int index) const {
    const SharedAddress part = shared_address(&memory().of_block[round & 1][index]);
    return sum_in_order(plan_->groups,
                        [&](int rank) { return ClusterAddress(part, rank).load_float(); });
  }

  [[nodiscard]] __device__ float logit(int round, int index) const {
    const float squares = total(round, kSquaresRow * kTileTokens + index % kTileTokens);
    return memory().affines[row_of(index)].logit(total(round, index),
                                                 params_->streams_norm.inverse_rms(squares));
  }

  // A warp each for what the strips need, and two for the rest.
  __device__ void hand_back(int round) const {
    const int token = lane_index() % kTileTokens;
    if (warp_index() == 3) {
      memory().pre[token][row_of(lane_index())] = params_->mix.pre(logit(round, lane_index()));
    } else if (warp_index() == 2 && lane_index() < kTileTokens) {
      memory().inverse_rms[token] =
          params_->out_norm.inverse_rms(total(round, kOutSquaresRow * kTileTokens + token));
    }
    __syncwarp();
    memory().mixed().arrive_if(lane_index() == 0);
    if (warp_index() < 2) store_other_logits(round);
  }

  // The blocks share these. Those of comb are stored as they are for now.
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
  TileRounds rounds_;
};

}  // namespace onepass
