// The mid-rows attention core: FP8 rows for 16 or 32 query rows. Like the few-rows core it computes
// S^T = K Q^T and O^T = V^T P^T in float16, but with wgmma. Keys and values are dequantised into
// its left operand, in registers, and Q and P are its right one, in shared memory. So one
// instruction covers all query rows, and no warp repeats another's softmax.
//
// Two warpgroups, the *teams*, take the queue's tiles of 64 keys in turn, each through two stages
// of its own. A warp copies and scores 16 keys. In P V it has 32 channels of each scale group, of
// all keys. The values' scales are folded into P, so there is a P for each group.
//
//   Barrier        Arrives and waits  When
//   __syncthreads  the block          the queries and the first gains are stored
//   named, `team`  the team           each tile: P is stored and the keys have arrived; a vote
//   the same       the team           to renew: maxima, magnitudes, gains and P are stored
//   the same       the team           each tile: its stage and P may be overwritten
//   named, kTeams  the block          the maxima are stored
//   __syncthreads  the block          the sums are stored, and half of each team's output
//
// Those of the merge follow.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <span>

#include "device/async_copy.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "device/tma_sm90.cuh"
#include "ops/attention/common/dequantize.cuh"
#include "ops/attention/common/split_merge_sm90.cuh"
#include "ops/attention/mid_rows/team_softmax_sm90a.cuh"

namespace onepass::mid_rows {

inline constexpr int kGroupChannels = kMaxValueSize / kGroups;
inline constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;

// In the epilogue, the block's partial result overwrites the tiles.
template <int kRows>
struct Memory {
  using Panel = std::array<std::byte, kRows * kPanelChannels * 2>;

  std::array<std::array<std::byte, kTileKeys * kRowPitch>, kTeams * kStages> tiles;
  std::array<Panel, kMaxValueSize / kPanelChannels> queries;
  std::array<std::array<Panel, kGroups>, kTeams> probabilities;  // A row has a tile's keys.
  alignas(16) std::array<float, kRows> score_factors;
  SoftmaxMemory<kRows> softmax;

  __device__ static Memory& get() {
    static_assert(sizeof(Memory) == memory_bytes(kRows));
    return *dynamic_shared<Memory>();
  }
};

// ---- Queries ------------------------------------------------------------------------------------

// Adjacent lanes bring a bfloat16 query into float16's range, each with some of its steps.
template <int kRows>
class QueryLoader {
 public:
  __device__ static int row() { return thread_index() / kLanes; }

  // A row that does not exist is null.
  __device__ explicit QueryLoader(const BFloat16* query) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      vectors_[i] = query != nullptr ? load_vector(query + channel(i / 2) + i % 2 * kVectorSize)
                                     : Vector<BFloat16>{};
    }
  }

  // A step's even pairs of channels come first, as dequantize_key_fragments has them.
  __device__ void store(float score_scale) const {
    const Float16Scale scale(max_lanes<kLanes>(largest_power()));
    Memory<kRows>& memory = Memory<kRows>::get();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      Vector<Float16> converted;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const uint32_t word = vectors_[i / 2 * 2 + pair / 2].words[pair % 2 * 2 + i % 2];
        converted.words[pair] = pack_pair<Float16>(float_of(word << 16) * scale.inverse(),
                                                   float_of(word & 0xFFFF0000) * scale.inverse());
      }
      store_shared(shared_address(&memory.queries) +
                       swizzled_offset<kRows>(row(), channel(i / 2) + i % 2 * kVectorSize),
                   converted);
    }
    if (thread_index() % kLanes == 0) memory.score_factors[row()] = scale.value() * score_scale;
    fence_async_proxy();
    __syncthreads();
  }

 private:
  static constexpr int kLanes = kThreads / kRows;
  static constexpr int kSteps = kMaxValueSize / 16 / kLanes;

  __device__ static int channel(int step) { return (step * kLanes + thread_index() % kLanes) * 16; }

  [[nodiscard]] __device__ float largest_power() const {
    constexpr uint32_t kExponents = 0x7F807F80;
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const auto& words = vectors_[i / 2].words;
      largest = __vimax3_u16x2(largest, words[i % 2] & kExponents, words[i % 2 + 2] & kExponents);
    }
    return float_of(max(largest << 16, largest & 0xFFFF0000));
  }

  std::array<Vector<BFloat16>, 2 * kSteps> vectors_;
};

// ---- A team -------------------------------------------------------------------------------------

template <onepass_row_format kFormat, int kRows>
class Team {
 public:
  static_assert(takes(kFormat) && fp8_layout(kFormat).group_channels == kGroupChannels);

  // The block's keys are `count` pointers to rows, which are filled up to a whole tile.
  __device__ Team(const std::byte* const* rows, int count) : rows_(rows), count_(count) {}

  __device__ void fetch_first_tile(int stage) const {
    fetch(team_ * kTileKeys + stage * kStride, stage);
  }

  // The main loop. Follows fetch_first_tile for each stage.
  __device__ __forceinline__ void attend() {
    static_assert(kStages == 2);
#pragma unroll 1
    for (int first = team_ * kTileKeys, stage = 0; first < count_; first += kStride, stage ^= 1) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      const KeyScales scales{scales_of(stage, own_key()), scales_of(stage, own_key() + 8)};
      const Scores scores = finish_scores(multiply_keys(stage, scales), count_ - first);
      softmax_.update(
          scores, scales, /*is_first=*/first < kStride,
          [&](int group, int row, const FragmentA& words) {
            store_probabilities(group, row, words);
          },
          [&](int group, Factors factors) { rescale_output(group, factors); });
      multiply_values(stage);
      named_barrier_sync<kWarpgroupWarps>(team_);
      fetch(first + kStages * kStride, stage);
    }
  }

  // Makes the result of every query NaN.
  __device__ void poison() { softmax_.sum.fill(NAN); }

  // The whole block calls this. It leaves the block's partial result as SplitMerge expects it.
  __device__ __forceinline__ void store_partials() {
    softmax_.finish([&](int group, const Factors& factors) { rescale_output(group, factors); });
    for_each_pair(1 - team_, [](float2& stored, float2 own) { stored = own; });
    __syncthreads();
    for_each_pair(
        team_, [](float2& stored, float2 own) { stored = {stored.x + own.x, stored.y + own.y}; });
    if (thread_index() < 4) {
      const Factors sum = softmax_.total_sum();
#pragma unroll
      for (int query = 0; query < kRows / 4; ++query)
        partial_row(query)[kMaxValueSize / 2] = {softmax_.max[query], sum[query]};
    }
  }

 private:
  using Shared = Memory<kRows>;
  using Scores = Accumulator<kRows>;
  using Factors = PerQuery<kRows>;
  using Codes = std::array<FragmentA, 2>;
  using Operands = std::array<std::array<FragmentA, 2>, 2>;

  static constexpr bool kHasScales = fp8_layout(kFormat).has_scales();
  static constexpr int kScaleGroups = kHasScales ? kGroups : 1;
  static constexpr int kStride = kTeams * kTileKeys;
  static constexpr int kPanelSize = sizeof(typename Shared::Panel);

  __device__ static uint2 dequantize(uint32_t codes) { return dequantize_e4m3(codes); }

  [[nodiscard]] __device__ int own_key() const { return warp_ * kWarpKeys + lane_index() / 4; }

  [[nodiscard]] __device__ SharedAddress row_at(int stage, int key) const {
    return shared_address(&Shared::get().tiles[team_ * kStages + stage]) + key * kRowPitch;
  }

  // What this lane passes to a matrix load of 32 bytes of 16 rows.
  [[nodiscard]] __device__ SharedAddress blocks_at(int stage, int key, int byte) const {
    return row_at(stage, key + lane_index() % 16) + byte + lane_index() / 16 * 16;
  }

  // Each stage is a group of copies, even past the last key.
  __device__ void fetch(int first, int stage) const {
    if (first < count_) {
      const std::byte* const* own = rows_ + first + warp_ * kWarpKeys;
      const SharedAddress destination = row_at(stage, warp_ * kWarpKeys);
      const int byte = lane_index() * 16;
      std::array<const std::byte*, kWarpKeys> sources;
#pragma unroll
      for (int key = 0; key < kWarpKeys; ++key) sources[key] = own[key] + byte;
      const std::byte* scales = own[lane_index() % kWarpKeys] + kMaxValueSize;
#pragma unroll
      for (int key = 0; key < kWarpKeys; ++key)
        copy_async(destination + key * kRowPitch + byte, sources[key]);
      if (kHasScales && lane_index() < kWarpKeys)
        copy_async(destination + lane_index() * kRowPitch + kMaxValueSize, scales);
    }
    commit_copies();
  }

  [[nodiscard]] __device__ Quad scales_of(int stage, int key) const {
    if constexpr (!kHasScales) return {1, 1, 1, 1};
    return std::bit_cast<Quad>(load_shared_words<uint4>(row_at(stage, key) + kMaxValueSize));
  }

  // ---- S = K Q^T --------------------------------------------------------------------------------

  // While a panel of channels is multiplied, the next is loaded and dequantised.
  [[nodiscard]] __device__ __forceinline__ Scores multiply_keys(int stage,
                                                                const KeyScales& scales) const {
    const SharedTiles queries(shared_address(&Shared::get().queries));
    const SharedAddress keys = blocks_at(stage, warp_ * kWarpKeys, 0);
    Scores scores{};
    Scores unscaled;
    const auto add_group = [&](int group) {
      pin(std::span(unscaled));
#pragma unroll
      for (int e = 0; e < kRows / 2; ++e) {
        float& score = scores[e / 4][e % 4];
        score = fmaf(unscaled[e / 4][e % 4], scales[key_of(e)][group], score);
      }
      pin(std::span(scores));
    };
    const auto load = [&](int panel) {
      return Codes{load_fragment_a(keys + panel * 64), load_fragment_a(keys + panel * 64 + 32)};
    };
    Codes codes = load(0);
#pragma unroll
    for (int panel = 0; panel < 2 * kGroups; ++panel) {
      const Operands operands{dequantize_key_fragments(codes[0], dequantize),
                              dequantize_key_fragments(codes[1], dequantize)};
      if (panel > 0) wgmma_wait<0>();
      if (panel + 1 < 2 * kGroups) codes = load(panel + 1);
      if (panel > 0 && panel % 2 == 0) add_group(panel / 2 - 1);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<Float16>(std::span(unscaled), operands[step / 2][step % 2],
                       queries.at<SumOver::kColumns>(panel * kPanelSize), step,
                       panel % 2 == 1 || step > 0);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
    add_group(kGroups - 1);
    return scores;
  }

  // Scales the scores, and hides those of the tile's keys from `keys` on.
  [[nodiscard]] __device__ Scores finish_scores(Scores scores, int keys) const {
#pragma unroll
    for (int e = 0; e < kRows / 2; ++e) {
      float& score = scores[e / 4][e % 4];
      const float factor = Shared::get().score_factors[lane_query_row(query_of(e))];
      score = own_key() + 8 * key_of(e) < keys ? score * factor : -kInfinity;
    }
    return scores;
  }

  // ---- O += V^T P^T -----------------------------------------------------------------------------

  __device__ void store_probabilities(int group, int row, const FragmentA& words) const {
    const SharedAddress panel = shared_address(&Shared::get().probabilities[team_][group]);
    store_fragment_a_transposed(panel + blocks_across<kRows>(0, warp_ * kWarpKeys) + row * 128,
                                words);
  }

  // While half of a group's keys are multiplied, the next half are loaded and dequantised.
  __device__ __forceinline__ void multiply_values(int stage) {
    const SharedTiles panels(shared_address(&Shared::get().probabilities[team_]));
    const SharedAddress values = blocks_at(stage, 0, warp_ * 32);
    const auto load = [&](int part) {
      const SharedAddress first = values + part % 2 * 32 * kRowPitch + part / 2 * kGroupChannels;
      return Codes{load_fragment_a_transposed(first),
                   load_fragment_a_transposed(first + 16 * kRowPitch)};
    };
    Codes codes = load(0);
#pragma unroll
    for (int part = 0; part < 2 * kGroups; ++part) {
      const int group = part / 2;
      const int step = part % 2 * 2;
      const Operands operands{dequantize_value_fragments(codes[0], dequantize),
                              dequantize_value_fragments(codes[1], dequantize)};
      if (part > 0) wgmma_wait<0>();
      if (part + 1 < 2 * kGroups) codes = load(part + 1);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wgmma<Float16>(std::span(output_[2 * group + i % 2]), operands[i / 2][i % 2],
                       panels.at<SumOver::kColumns>(kHasScales ? group * kPanelSize : 0),
                       step + i / 2);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (Scores& channels : output_) pin(std::span(channels));
  }

  __device__ __forceinline__ void rescale_output(int scale_group, const Factors& factors) {
    constexpr int kSteps = 2 * kGroups / kScaleGroups;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Scores& channels = output_[scale_group * kSteps + step];
#pragma unroll
      for (int e = 0; e < kRows / 2; ++e) channels[e / 4][e % 4] *= factors[query_of(e)];
    }
  }

  // ---- Epilogue ---------------------------------------------------------------------------------

  __device__ static float2* partial_row(int query) {
    return dynamic_shared<float2>(lane_query_row(query) * partial_pitch(kMaxValueSize));
  }

  // Calls body(place, values) for the lane's pairs of adjacent channels, in half of the groups.
  template <typename Body>
  __device__ __forceinline__ void for_each_pair(int half, Body body) const {
    const auto take = [&]<int kHalf>() {
#pragma unroll
      for (int query = 0; query < kRows / 4; ++query) {
        float2* const first = partial_row(query) + warp_ * 16 + lane_index() / 4;
#pragma unroll
        for (int i = kHalf * kGroups; i < (kHalf + 1) * kGroups; ++i) {
          const FragmentC& own = output_[i][query / 2];
          body(first[i / 2 * (kGroupChannels / 2) + i % 2 * 8],
               {own[query % 2], own[query % 2 + 2]});
        }
      }
    };
    half == 0 ? take.template operator()<0>() : take.template operator()<1>();
  }

  const std::byte* const* rows_;
  int count_;
  int team_ = uniform_warp_index() / kWarpgroupWarps;
  int warp_ = uniform_warp_index() % kWarpgroupWarps;
  TeamSoftmax<kRows, kScaleGroups> softmax_{Shared::get().softmax, team_, warp_};
  std::array<Scores, 2 * kGroups> output_{};  // Two steps of 16 channels of each group.
};

}  // namespace onepass::mid_rows
