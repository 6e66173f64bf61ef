// The persistent kernel's warps that turn a tile's sums into the weights that mix its streams.
//
// Every block needs each tile's `pre` and inverse RMS. Only one needs its post and comb, so the
// cluster's blocks take turns to *own* a tile.
#pragma once

#include "ops/hyper/persistent_config_sm90.cuh"

namespace onepass::persistent_hyper {

// Passes an owned tile's logits from the reducers to the Sinkhorn warp.
__device__ inline void hand_over_logits() { named_barrier_sync<kReducerWarps + 1>(0); }

// A lane has a *quad*: four rows of one token's sums. It adds them over the panels, and then over
// the blocks.
template <typename T>
class Reducer {
 public:
  __device__ Reducer(const HyperParams& params, TileScheduler scheduler)
      : params_(&params), scheduler_(scheduler) {
    if (4 * quad() < params.logits) {
      scale_ = load_float(params.mix.scale, MixFormula::scale_index(4 * quad()));
#pragma unroll
      for (int i = 0; i < 4; ++i) biases_[i] = load_float(params.mix.bias, 4 * quad() + i);
    }
  }

  // The panel warps see these once they have waited for a mix.
  __device__ void load_norm_weights() const {
    static_assert(kReducerWarps * kWarpSize * kVectorSize == kGroupColumns);
    const int column = first_block_column() + index() * kVectorSize;
    Floats weights{};
    if (params_->norm_weight && column < params_->width)
      weights = load_float_vectors<T, true, 1>({params_->norm_weight.from(column)})[0];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      Storage::get().norm_weights[i / 4][index()][i % 4] = weights[i];
  }

  __device__ void run() const {
    const Storage& storage = Storage::get();
    clear_absent_groups();
    PipelineState state(kStages, 0, 1);
    PipelineState owner(cluster_size(), 0, 1);  // Its phase alternates between a block's turns.

    // The last tile's norm takes one more round.
#pragma unroll 1
    for (int round = 0; scheduler_.has_tile(round - 1); ++round, state.advance(), owner.advance()) {
      const bool owns = owner.slot() == cluster_rank();
      PipelineBarriers(storage.round_done).wait(state);
      send_group_sums(round, owner.slot());
      barrier(storage.group_sums_full[round & 1]).wait(round >> 1 & 1);

      const Quad sums = add_groups(round);
      const Quad logits = logits_of(sums);
      publish_mix(logits, sums);
      if (owns && params_->next_weights && scheduler_.has_tile(round))
        store_next_weights(round, owner.phase(), logits);
    }
  }

 private:
  static constexpr int kTokenLanes = 8;
  static constexpr int kQuadBytes = sizeof(Quad);
  static constexpr int kPreQuad = 0;
  static constexpr int kPostQuad = 1;
  static constexpr int kFirstCombQuad = 2;
  static constexpr int kSquaresQuad = kSquaresRow / 4;
  static constexpr int kMixQuads = 2;  // Those of `pre` and of the squares.
  static_assert(kReducerWarps * kWarpSize == kTileTokens * kTokenLanes && kSumQuads <= kTokenLanes);
  static_assert(kSquaresRow % 4 == 0, "Both sums of squares lead their quad.");

  __device__ static int index() { return thread_index() % (kReducerWarps * kWarpSize); }
  __device__ static int place() { return index() / kTokenLanes; }
  __device__ static int quad() { return index() % kTokenLanes; }
  __device__ static bool has_sums() { return quad() < kSumQuads; }
  __device__ static float* own(TileSums& sums) { return &sums[place()][4 * quad()]; }

  // The first kCount values of the token's lane that has quad `source`.
  template <int kCount>
  __device__ static Quad from_quad(const Quad& values, int source) {
    Quad result{};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      result[i] = from_lane(values[i], lane_index() - quad() + source);
    return result;
  }

  // Groups beyond the width count as zeros.
  __device__ static void clear_absent_groups() {
    if (!has_sums()) return;
#pragma unroll 1
    for (int group = cluster_size(); group < HyperPlan::kMaxGroups; ++group) {
      for (auto& groups : Storage::get().group_sums) store_quad(own(groups[group]), {});
    }
  }

  // The owner gets all of this block's sums, and the others only what their mix needs. A token's
  // lanes send that to a block each.
  __device__ static void send_group_sums(int round, int owner) {
    Storage& storage = Storage::get();
    const Mbarrier full = barrier(storage.group_sums_full[round & 1]);
    TileSums& destination = storage.group_sums[round & 1][cluster_rank()];
    const SharedAddress first = shared_address(&destination[place()]);
    const auto send = [&](const Quad& values, uint32_t index, int rank, bool condition) {
      RemoteMbarrier(full, rank)
          .store_if(condition && rank != cluster_rank(),
                    ClusterAddress(first + index * kQuadBytes, rank), values);
    };

    Quad sums{};
    if (has_sums()) {
      sums = sum_pairwise<kPanels>(
          [&](int panel) { return load_quad(own(storage.tokens.panel_sums[panel])); });
      store_quad(own(destination), sums);
    }
    const Quad pre = from_quad<kStreams>(sums, kPreQuad);
    const Quad squares = from_quad<2>(sums, kSquaresQuad);
    send(sums, quad(), owner, quad() > kPreQuad && quad() < kSquaresQuad);
#pragma unroll 1
    for (int rank = quad(); rank < cluster_size(); rank += kTokenLanes) {
      send(pre, kPreQuad, rank, true);
      send(squares, kSquaresQuad, rank, true);
    }

    const int quads = kWarpSize / kTokenLanes * (owner == cluster_rank() ? kSumQuads : kMixQuads);
    if (lane_index() == 0) full.arrive_expecting((cluster_size() - 1) * quads * kQuadBytes);
    __syncwarp();
  }

  // The sums that this block was not sent are stale, and go unused.
  __device__ static Quad add_groups(int round) {
    constexpr int kHalf = HyperPlan::kMaxGroups / 2;
    auto& groups = Storage::get().group_sums[round & 1];
    const auto half = [&](int first) {
      return sum_pairwise<kHalf>([&](int i) { return load_quad(own(groups[first + i])); });
    };
    if (!has_sums()) return {};
    const Quad sums = half(0);
    return cluster_size() > kHalf ? add(sums, half(kHalf)) : sums;
  }

  [[nodiscard]] __device__ Quad logits_of(const Quad& sums) const {
    const float squares = from_quad<1>(sums, kSquaresQuad)[0];
    const float inverse_rms = params_->streams_norm.inverse_rms(squares);
    Quad logits;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      logits[i] = MixFormula::Affine{scale_, biases_[i]}.logit(sums[i], inverse_rms);
    return logits;
  }

  // The *mix* is this round's `pre`, and the inverse RMS of the previous round's tile.
  __device__ void publish_mix(const Quad& logits, const Quad& sums) const {
    Storage& storage = Storage::get();
    const int token = token_at(place());
    PerStream pre;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) pre[i] = params_->mix.pre(logits[i]);
    const float inverse_rms = params_->out_norm.inverse_rms(sums[kOutSquaresRow % 4]);
    if (quad() == kPreQuad) store_quad(storage.pre[token].data(), pre);
    if (quad() == kSquaresQuad) storage.inverse_rms[token] = inverse_rms;
    __syncwarp();
    barrier(storage.mix_full).arrive_if(lane_index() == 0);
  }

  __device__ void store_next_weights(int round, int turn, const Quad& logits) const {
    StreamMatrix& comb = Storage::get().comb_logits[turn][token_at(place())];
    if (quad() >= kFirstCombQuad && quad() < kSquaresQuad)
      store_quad(comb[quad() - kFirstCombQuad].data(), logits);
    hand_over_logits();

    const int token = scheduler_.first_token(round) + token_at(place());
    PerStream post;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) post[i] = MixFormula::post(logits[i]);
    if (quad() == kPostQuad && token < params_->tokens)
      store_quad(params_->next_weights.post.at<float>(token, 0), post);
    __syncwarp();
  }

  const HyperParams* params_;
  TileScheduler scheduler_;
  float scale_ = 0;
  Quad biases_{};
};

// Sinkhorn's rounds are a long chain, which may take until the block owns its next tile.
__device__ inline void run_sinkhorn_warp(const HyperParams& params, TileScheduler scheduler) {
  if (!params.next_weights) return;
#pragma unroll 1
  for (int owned = 0;; ++owned) {
    const int round = owned * cluster_size() + cluster_rank();
    if (!scheduler.has_tile(round)) return;
    hand_over_logits();
    const StreamMatrix& logits = Storage::get().comb_logits[owned & 1][lane_index() % kTileTokens];
    StreamMatrix comb;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) comb[i] = load_quad(logits[i].data());
    comb = params.mix.comb(comb);

    const int token = scheduler.first_token(round) + lane_index();
    if (lane_index() < kTileTokens && token < params.tokens) {
#pragma unroll
      for (int i = 0; i < kStreams; ++i)
        store_quad(params.next_weights.comb.at<float>(token, i), comb[i]);
    }
    __syncwarp();
  }
}

}  // namespace onepass::persistent_hyper
