// The many-rows core's score warps: queries times keys, and the running softmax.
#pragma once

#include <array>
#include <span>

#include "device/swizzle.cuh"
#include "device/wgmma_shared_hopper.cuh"
#include "math/activations.h"
#include "ops/attention/many_rows_memory_hopper.cuh"
#include "ops/attention/online_softmax.cuh"

namespace onepass {

template <typename T, int kKeySize, bool kHasBias>
class TileScorer {
 public:
  using Memory = ManyRowsMemory<kKeySize>;

  __device__ TileScorer(const AttentionParams& params, int warp) : params_(params), warp_(warp) {}

  // A tile's weights are announced once the next tile's product has started. Their own product then
  // runs beside that tile's softmax, when the tensor cores would otherwise be idle.
  __device__ void run(int tiles) {
    Memory& memory = Memory::get();
    RingCursor ring(Memory::kStages, 0, 1);
    RingCursor two_back(Memory::kStages, 0, 1);
    for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
      RingBarriers(memory.gathered).wait(ring);
      const auto& mask = memory.masks[ring.slot()];
      const std::array<uint32_t, 2> visible{mask.visible[2 * warp_][lane_index() % 4],
                                            mask.visible[2 * warp_ + 1][lane_index() % 4]};
      const bool hides = any_lane((visible[0] & visible[1]) != kAllVisible);
      fence_before_tma();  // For the keys, and for the previous weights.
      __syncwarp();
      Scores scores;
      start_product(scores, ring.slot());
      RingBarriers(memory.weighed)[~tile & 1].arrive_if(tile > 0 && lane_index() == 0);
      wgmma_wait<0>(std::span(scores));

      scale(scores, mask);
      if (hides)
        for_each(scores, [&](float& score, int row, int number) {
          score = (visible[row] >> number & 1) != 0 ? score : -kInfinity;
        });
      const std::array<float, 2> shrinks = softmax_.absorb(scores);
      if (tile >= 2) RingBarriers(memory.consumed).wait(two_back), two_back.advance();
      store_weights(scores, shrinks, tile & 1);
    }
    store_totals();
    fence_before_tma();
    __syncwarp();
    RingBarriers(memory.weighed)[~tiles & 1].arrive_if(lane_index() == 0);
  }

 private:
  using Scores = Accumulator<Memory::kKeys>;

  static constexpr uint32_t kAllVisible = (1U << Memory::kKeys / kWarpgroupWarps) - 1;

  [[nodiscard]] __device__ int own_row(int half) const {
    return warp_ * 16 + half * 8 + lane_index() / 4;
  }

  __device__ static void start_product(Scores& scores, int stage) {
    const Memory& memory = Memory::get();
    const SharedTiles queries(shared_address(&memory.queries));
    const SharedTiles keys(shared_address(&memory.tiles[stage]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySize / 16; ++step) {
      wgmma<T>(std::span(scores),
               queries.at<SumOver::kColumns>(step / 4 * sizeof(typename Memory::RowPanel)),
               step % 4, keys.at<SumOver::kColumns>(step / 4 * sizeof(typename Memory::KeyPanel)),
               step % 4, step > 0);
    }
    wgmma_commit();
  }

  // Calls body(score, the lane's row, the key's number).
  template <typename Body>
  __device__ static void for_each(Scores& scores, Body body) {
#pragma unroll
    for (int e = 0; e < Memory::kKeys / 2; ++e)
      body(scores[e / 4][e % 4], e / 2 % 2, e / 4 * 2 + e % 2);
  }

  __device__ void scale(Scores& scores, const Memory::TileMask& mask) const {
    for_each(scores, [&](float& score, int, int) { score *= params_.scale; });
    if constexpr (kHasBias) {
      if (params_.softcap > 0)
        for_each(scores,
                 [&](float& score, int, int) { score = apply_softcap(score, params_.softcap); });
      for_each(scores, [&](float& score, int, int number) {
        score += mask.bias[lane_index() % 4][number];
      });
    }
  }

  __device__ void store_weights(Scores& weights, const std::array<float, 2>& shrinks,
                                int buffer) const {
    Memory& memory = Memory::get();
    const auto rounded = to_operands<T>(std::span(weights));
#pragma unroll
    for (int step = 0; step < Memory::kKeySteps; ++step) {
      store_fragment_a(
          shared_address(&memory.weights) +
              (blocks_down<kManyRows>(warp_ * 16, step * 16) ^ buffer * Memory::kWeightsApart),
          rounded[step]);
    }
    if (lane_index() % 4 < 2)
      memory.shrinks[buffer][own_row(lane_index() % 2)] =
          lane_index() % 2 == 0 ? shrinks[0] : shrinks[1];
  }

  __device__ void store_totals() {
    const std::array<float, 2> factors = softmax_.finish();
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      Memory::get().totals[own_row(half)] = {softmax_.max[half], softmax_.sum[half], factors[half]};
  }

  const AttentionParams& params_;
  int warp_;
  LazySoftmax<KeysOn::kColumns> softmax_;
};

}  // namespace onepass
