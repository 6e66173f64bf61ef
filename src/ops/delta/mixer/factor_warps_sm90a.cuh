// The mixer's second stage: a team of two warps turns a chunk's inputs into its factors.
//
// Each decays one panel and sums the products over its channels. They then trade sums: the first
// warp makes `solve` from the keys' and sends the chunk off, and the second makes `mix` from the
// queries'.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "ops/delta/mixer/chunk_solve_sm90.cuh"
#include "ops/delta/mixer/panel_decay_sm90a.cuh"
#include "ops/delta/mixer/panel_levels_sm90a.cuh"
#include "ops/delta/mixer/pipeline_sm90a.cuh"

namespace onepass {

// A warp's scratch memory holds its scales, and then the sums that it gives away. The warps swap
// theirs at each trade, so that no second barrier is needed.
class TeamScratch {
 public:
  __device__ TeamScratch(int team, int panel) : team_(team), own_(panel) {}

  template <typename Content>
  [[nodiscard]] __device__ Content& as() const {
    static_assert(sizeof(Content) <= sizeof(FactorScratch));
    return *reinterpret_cast<Content*>(&preparer_memory().scratch[team_][own_]);
  }

  __device__ void offer(LowerTriangle& given) const {
    __syncwarp();
    for_each_fragment(given, [](const FragmentC& own, float* place) { store_quad(place, own); });
  }

  // Adds what the other warp offered before the team's last barrier.
  __device__ void add_offer(LowerTriangle& kept) {
    own_ ^= 1;
    for_each_fragment(kept,
                      [](FragmentC& own, const float* place) { add_to(own, load_quad(place)); });
    __syncwarp();
  }

 private:
  template <typename Body>
  __device__ void for_each_fragment(LowerTriangle& matrix, Body body) const {
    auto& places = as<std::array<std::array<FragmentC, kWarpSize>, 6>>();
#pragma unroll
    for (int i = 0; i < 6; ++i)
      body((i < 4 ? matrix.diagonal[i / 2] : matrix.below)[i % 2], places[i][lane_index()].data());
  }

  int team_;
  int own_;
};

// Above the diagonal the products may have overflowed, so they are replaced, not multiplied by 0.
__device__ inline void clear_above_diagonal(LowerTriangle& matrix) {
#pragma unroll
  for (Block& block : matrix.diagonal) {
    for_each_pair(block, [](float& left, float& right, int row, int column) {
      left = column <= row ? left : 0;
      right = column < row ? right : 0;
    });
  }
}

template <typename T>
__device__ void store_triangle(Panel& panel, int first_column, const LowerTriangle& matrix,
                               float factor = 1) {
  const auto store = [&](int row, int column, Block block) {
    for_each_pair(block, [&](float& left, float& right, int, int) {
      left *= factor;
      right *= factor;
    });
    store_fragment_a(
        shared_address(&panel) +
            blocks_down<kChunkTokens>(row * kBlockTokens, first_column + column * kBlockTokens),
        to_fragment_a<T>(block[0], block[1]));
  };
  store(0, 0, matrix.diagonal[0]);
  store(0, 1, {});
  store(1, 0, matrix.below);
  store(1, 1, matrix.diagonal[1]);
}

__device__ inline void send_factors(const ChunkFactors& factors, const Share& share, int slot) {
  const ScannerMemory& theirs = scanner_memory();
#pragma unroll 1
  for (int scanner = 0; scanner < share.scanners; ++scanner) {
    const RemoteMbarrier filled(PipelineBarriers(theirs.filled)[slot], scanner);
    filled.arrive_expecting(sizeof(factors));
    bulk_copy_to_cluster({shared_address(&theirs.slots[slot].factors), scanner},
                         shared_address(&factors), sizeof(factors), filled);
  }
}

// One warp of a team.
template <typename T, MixerRange kRange>
class FactorWarp {
 public:
  __device__ FactorWarp(const DeltaParams& layer, int team, int panel)
      : layer_(layer), team_(team), panel_(panel), scratch_(team, panel) {}

  [[nodiscard]] __device__ bool solves() const { return panel_ == 0; }

  // Sends for the lane's token's beta, if this warp needs it.
  __device__ void load_beta(const Chunk& chunk, int head) {
    raw_beta_ = {};
    if (may_be_raw() || solves())
      raw_beta_.load(layer_.beta.at(min(chunk.token(lane_index()), chunk.last_token()), head));
  }

  __device__ void make_factors(ChunkFactors& factors, const Chunk& chunk) {
    store_squares<T>(factors, solves() ? kKey : kQuery);
    const RunDecays runs = sum_runs(factors.panels[panel_].written_keys);
    store_decay(factors, panel_, runs);
    const bool moderate = !kIsScaled<T> && (kRange == MixerRange::kBounded || is_moderate(runs));
    if (moderate) make_scales(scratch_.as<ScaleTable>(), runs);
    named_barrier_sync<kPanels>(team_);
    const TokenScales<T> scales(layer_, factors);
    const bool is_raw = may_be_raw() && needs_recurrence(scales, beta(chunk));
    if (kRange == MixerRange::kAny && solves()) instruct_scan(factors, scales, chunk, is_raw);
    if (is_raw) return;

    TokenProducts products = moderate ? PanelDecay(factors, panel_, scales.by_run(),
                                                   scratch_.as<ScaleTable>(), triangle_)
                                            .apply()
                                      : PanelLevels<T>(factors, panel_, scales).apply();
    solves() ? scratch_.offer(products.queries) : scratch_.offer(products.keys);
    named_barrier_sync<kPanels>(team_);
    if (solves()) {
      scratch_.add_offer(products.keys);
      const LowerTriangle solve =
          solve_chunk(products.keys, scales.strength(beta(chunk)), scratch_.as<SolveScratch>());
      // The scaled keys' strength is 1 / c^2 of the true one.
      store_triangle<T>(factors.triangles, 0, solve, kIsScaled<T> ? kGain * kGain * kGain : 1);
    } else {
      scratch_.add_offer(products.queries);
      clear_above_diagonal(products.queries);
      store_triangle<T>(factors.triangles, kChunkTokens, products.queries);
    }
  }

 private:
  // Up to here, repeated keys cost the factors under 4% in bfloat16. The margin above 1 is for
  // keys that the caller normalised and then rounded.
  static constexpr float kLargestCorrection = 1.25F;

  // In float16, beta * m^2 beyond this could overflow `solve` and the updates; see range.cuh.
  static constexpr float kLargestStrength = 4 / (kGain * kGain);

  [[nodiscard]] __device__ float beta(const Chunk& chunk) const {
    const float beta = layer_.write_strength(raw_beta_.value(layer_.beta.first.dtype));
    return chunk.tokens_from(lane_index()) > 0 ? beta : 0;
  }

  [[nodiscard]] __device__ bool may_be_raw() const {
    return kRange == MixerRange::kAny && !(layer_.normalize && layer_.activate_beta);
  }

  // Both warps come to the same answer.
  __device__ static bool needs_recurrence(const TokenScales<T>& scales, float beta) {
    return any_lane(scales.correction(beta) > kLargestCorrection ||
                    (kIsScaled<T> && fabsf(scales.strength(beta)) > kLargestStrength));
  }

  __device__ void instruct_scan(ChunkFactors& factors, const TokenScales<T>& scales,
                                const Chunk& chunk, bool is_raw) const {
    if (lane_index() == 0) {
      if constexpr (kIsScaled<T>) factors.range = scales.range();
      factors.is_raw = is_raw;
    }
    if (!is_raw) return;
    factors.tokens.scales[kQuery][lane_index()] = scales.of(kQuery);
    factors.tokens.scales[kKey][lane_index()] = scales.of(kKey);
    factors.tokens.strengths[lane_index()] = scales.strength(beta(chunk));
  }

  const DeltaParams& layer_;
  int team_;
  int panel_;
  TeamScratch scratch_;
  FragmentA triangle_ = summing_triangle();
  StoredFloat<T> raw_beta_;
};

template <typename T, MixerRange kRange>
__device__ void run_factor_warp(const DeltaMixerParams& params, const Share& share, int preparer,
                                int team, int panel) {
  PreparerMemory& memory = preparer_memory();
  const Turns turns{preparer + team * share.preparers, kFactorTeams * share.preparers};
  FactorWarp<T, kRange> warp(params.layer, team, panel);
  PipelineState ring(kPreparerSlots, team, kFactorTeams);
  PipelineState theirs(kScannerSlots, turns.first % kScannerSlots, turns.stride % kScannerSlots);
  for_each_sequence(params, share, turns, [&](Chunk chunk) {
    for (; chunk.exists(); chunk = chunk.next(), ring.advance(), theirs.advance()) {
      warp.load_beta(chunk, share.head);
      ChunkFactors& factors = memory.slots[ring.slot()];
      PipelineBarriers(memory.filled).wait(ring);
      warp.make_factors(factors, chunk);
      fence_async_proxy();
      PipelineBarriers(memory.wanted).arrive_as_warp(ring);
      if (!warp.solves()) continue;
      PipelineBarriers(memory.wanted).wait(ring);
      if (elect_one()) send_factors(factors, share, theirs.slot());
    }
  });
}

}  // namespace onepass
