// The many-rows core's score warps: queries times keys, and the running softmax.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/swizzle.cuh"
#include "math/activations.h"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/common/round_query.cuh"
#include "ops/attention/many_rows/many_rows_items_sm90a.cuh"

namespace onepass {

template <typename T, typename Query, typename Memory>
class TileScorer {
 public:
  __device__ explicit TileScorer(int warp) : warp_(warp) {}

  // For an item of one split, it also calls report(query, head, highest score, sum) for each row.
  template <typename Report>
  __device__ void run(const ItemRows& rows, PostedItem item, bool is_split, Report report) {
    named_barrier_sync<kWarpgroupWarps>(
        kScoreWarpgroup);  // No product reads the previous queries any more.
    if constexpr (std::is_same_v<Query, T>) {
      copy_queries(rows);
    } else {
      round_queries(rows);
    }
    const std::array sinks{rows.sink(own_row(0)), rows.sink(own_row(1))};
    wait_for_all_copies();
    fence_async_proxy();
    named_barrier_sync<kWarpgroupWarps>(kScoreWarpgroup);

    Softmax softmax;
    if (item.is_bad) softmax.sum = {NAN, NAN};
    for (int tile = 0; tile < item.tiles; ++tile) weigh_tile(rows.params, softmax, tile > 0);

    const std::array<float, 2> factors = softmax.finish();
    const int half = lane_index() % 2;
    const auto own = [&](const std::array<float, 2>& pair) {
      return half == 0 ? pair[0] : pair[1];
    };
    const float max = own(softmax.max);
    const float sum = own(softmax.sum);
    const int row = own_row(half);
    float factor = own(factors);
    if (!is_split) factor = sum == 0 ? 0.0F : factor * normalizer(max, sum, own(sinks));
    const bool writes = lane_index() % 4 < 2;
    if (writes) {
      Memory::get().weights[buffer_ ^ 1].factors[row] = factor;
      Memory::get().totals[row] = {max, sum};
    }
    fence_async_proxy();
    __syncwarp();
    announce_weights(true);
    if (writes && !is_split && rows.exists(row)) report(rows.query(row), rows.head(row), max, sum);
  }

 private:
  using Scores = Accumulator<Memory::kKeys>;
  using Softmax = LazySoftmax<KeysOn::kColumns>;

  static constexpr uint32_t kAllVisible = (1U << Memory::kKeys / kWarpgroupWarps) - 1;

  [[nodiscard]] __device__ int own_row(int half) const {
    return warp_ * 16 + half * 8 + lane_index() / 4;
  }

  __device__ static void copy_queries(const ItemRows& rows) {
    const int channel = lane_index() % 8 * kVectorSize;
#pragma unroll
    for (int first = 0; first < kManyRows; first += kWarpgroupSize / 8) {
      const int row = first + thread_index() % kWarpgroupSize / 8;
      const T* query = rows.in<const T>(rows.params.q, row) + channel;
      const SharedAddress place = (shared_address(&Memory::get().queries) + row * 128) ^
                                  (swizzled_offset<kManyRows>(row, channel) % 128);
#pragma unroll
      for (int panel = 0; panel < Memory::kKeyPanels; ++panel)
        stream_async(place + panel * sizeof(typename Memory::RowPanel),
                     query + panel * kPanelChannels, rows.exists(row));
    }
  }

  // Two lanes take a row, and there are registers for a panel at a time.
  __device__ static void round_queries(const ItemRows& rows) {
    constexpr int kVectors = kPanelChannels / kVectorSize / 2;
    const int row = thread_index() % kWarpgroupSize / 2;
    const auto* query = rows.in<const Query>(rows.params.q, row);
#pragma unroll 1
    for (int first = lane_index() % 2 * kVectorSize; first < Memory::kKeySize;
         first += kPanelChannels) {
      std::array<Vector<Query>, kVectors> vectors{};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (rows.exists(row)) vectors[i] = load_vector(query + first + 2 * i * kVectorSize);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        store_shared(shared_address(&Memory::get().queries) +
                         swizzled_offset<kManyRows>(row, first + 2 * i * kVectorSize),
                     round_query<T>(vectors[i]));
      }
    }
  }

  // A tile's weights are announced once the next tile's product has started. Their own product then
  // runs beside that tile's softmax, when the tensor cores would otherwise be idle.
  __device__ void weigh_tile(const AttentionParams& params, Softmax& softmax,
                             bool follows_another) {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.gathered).wait(ring_);
    const auto& mask = memory.masks[ring_.slot()];
    const std::array<uint32_t, 2> visible{mask.visible[2 * warp_][lane_index() % 4],
                                          mask.visible[2 * warp_ + 1][lane_index() % 4]};
    const bool hides = any_lane((visible[0] & visible[1]) != kAllVisible);
    fence_async_proxy();  // For the keys, and for the previous weights.
    __syncwarp();
    Scores scores;
    start_product(scores, ring_.slot());
    announce_weights(follows_another);
    wgmma_wait<0>(std::span(scores));

    scale(params, scores, mask);
    if (hides)
      for_each(scores, [&](float& score, int row, int number) {
        score = (visible[row] >> number & 1) != 0 ? score : -kInfinity;
      });
    const std::array<float, 2> shrinks = softmax.update(scores);
    PipelineBarriers(memory.consumed)
        .wait(ring_.behind(2));  // That tile's weights had this buffer.
    store_weights(scores, shrinks);
    ring_.advance();
    buffer_ ^= 1;
  }

  __device__ void announce_weights(bool condition) const {
    PipelineBarriers(Memory::get().weighed)[buffer_ ^ 1].arrive_if(condition && lane_index() == 0);
  }

  __device__ static void start_product(Scores& scores, int stage) {
    const Memory& memory = Memory::get();
    const SharedTiles queries(shared_address(&memory.queries));
    const SharedTiles keys(shared_address(&memory.tiles[stage]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Memory::kKeySize / 16; ++step) {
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

  __device__ void scale(const AttentionParams& params, Scores& scores,
                        const Memory::TileMask& mask) const {
    for_each(scores, [&](float& score, int, int) { score *= params.scale; });
    if constexpr (Memory::kBias != Bias::kNone) {
      if (params.softcap > 0)
        for_each(scores,
                 [&](float& score, int, int) { score = apply_softcap(score, params.softcap); });
      for_each(scores, [&](float& score, int row, int number) {
        score += mask.bias[Memory::kBias == Bias::kByQuery ? 2 * warp_ + row : 0][lane_index() % 4]
                          [number];
      });
    }
  }

  __device__ void store_weights(Scores& weights, const std::array<float, 2>& shrinks) const {
    auto& buffer = Memory::get().weights[buffer_];
    const auto rounded = to_operands<T>(std::span(weights));
#pragma unroll
    for (int step = 0; step < Memory::kKeySteps; ++step)
      UnswizzledOperand::store(buffer.steps[step], warp_, rounded[step]);
    if (lane_index() % 4 < 2)
      buffer.shrinks[own_row(lane_index() % 2)] = lane_index() % 2 == 0 ? shrinks[0] : shrinks[1];
  }

  int warp_;
  PipelineState ring_{Memory::kStages, 0, 1};
  int buffer_ = 0;  // For the next weights.
};

}  // namespace onepass
