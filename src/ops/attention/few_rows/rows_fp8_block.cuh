// The few-rows core's row format for FP8 rows with a scale for each group of channels, or none.
//
// Two e4m3 values convert to float16 in one instruction, so the products are in float16, and the
// scales are applied around them. Queries are first brought into float16's range by a power of two.
// The values' scales are folded into the probabilities P, and a *gain* for each query and group of
// channels keeps P in float16's range however much the scales differ.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>

#include "device/pairs.cuh"
#include "ops/attention/common/dequantize.cuh"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/few_rows/rows_16bit.cuh"

namespace onepass {

// ---- The tile in shared memory ------------------------------------------------------------------

// 16 rows, and the calling warp's slice of their channels:
//
//   [ four swizzled panels of FP8 | any bfloat16 channels, as a panel | each warp's scales ]
template <onepass_row_format kFormat, int kWarps>
struct Fp8Tile {
  static constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  static constexpr int kTeamWarps = kWarps;
  static constexpr int kSlice = kMaxValueSize / kTeamWarps;
  static constexpr int kGroupChannels = kLayout.group_channels;
  static constexpr int kGroups = kSlice / kGroupChannels;  // Of a slice.
  static constexpr int kGroupSteps = kGroupChannels / 16;

  // The bfloat16 channels either end the last slice, or lie beyond the values and are divided
  // among the warps.
  static constexpr bool kEndsPlain = kLayout.fp8_channels < kMaxValueSize;
  static constexpr int kExtraSteps = (kLayout.channels() - kMaxValueSize) / (16 * kTeamWarps);

  using Scales = std::array<float, kGroups>;

  SharedAddress keys;
  SharedAddress values;  // Equal to `keys`.

  __device__ static int slice() { return warp_index() % kTeamWarps; }

  __device__ static bool is_plain(int group) {
    return kEndsPlain && group == kGroups - 1 &&
           uniform_warp_index() % kTeamWarps == kTeamWarps - 1;
  }

  // Starts copying the warp's slice of 16 rows. `scales` is read only where they lie apart.
  __device__ void gather(const std::byte* const* bodies, const std::byte* const* scales) const {
    constexpr int kFp8Channels = kLayout.fp8_channels;
    constexpr int kPlainOffset = kLayout.plain_offset;
    const int byte = lane_index() % 8 * 16;
    const int own = lane_index() % kTileKeys;
    const int half = lane_index() / kTileKeys;
    std::array<const std::byte*, kTileKeys / 4> rows;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) rows[i] = bodies[4 * i + lane_index() / 8];
    const std::byte* own_body = bodies[own];
    const std::byte* own_scales = kEndsPlain ? scales[own] : own_body + kFp8Channels;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      const auto address_in = [&](SharedAddress panel) {
        return ((panel + swizzled(lane_index() / 8, byte / 2)) ^ i % 2 * 64) + i * 4 * 128;
      };
      const int first = slice() * kSlice + byte;
#pragma unroll
      for (int panel = 0; panel < kSlicePanels; ++panel) {
        if (!kEndsPlain || panel + 1 < kSlicePanels || first + panel * 128 < kFp8Channels)
          copy_async(address_in(fp8_panels()) + panel * kPanelBytes, rows[i] + first + panel * 128);
      }
      if (is_plain(kGroups - 1)) copy_async(address_in(plain()), rows[i] + kPlainOffset + byte);
    }
#pragma unroll
    for (int step = 0; step != kExtraSteps; ++step) {
      const int channel = (slice() * kExtraSteps + step) * 16 + half * kVectorSize;
      copy_async(plain() + swizzled(own, channel), own_body + kPlainOffset + 2 * channel);
    }
    const int first_word = kEndsPlain ? slice() * kGroups / 4 : slice() * kGroups;
    if (kLayout.has_scales() && half < kScaleWords)
      copy_word_async(scale_words(own) + 4 * half, own_scales + 4 * (first_word + half));
  }

  [[nodiscard]] __device__ Scales scales_of(int key) const {
    if constexpr (!kLayout.has_scales()) {
      Scales ones;
      ones.fill(1);
      return ones;
    } else if constexpr (kScaleWords == 2) {
      const auto words = load_shared_words<uint2>(scale_words(key));
      return {float_of(words.x), float_of(words.y)};
    } else if constexpr (!kEndsPlain) {
      return {float_of(load_shared_word(scale_words(key)))};
    } else {
      const uint32_t exponents = load_shared_word(scale_words(key));
      Scales scales;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint32_t byte = __byte_perm(exponents, 0, 0x4440 + slice() * kGroups % 4 + group);
        scales[group] = is_plain(group) ? 1.0F : float_of(byte << 23);
      }
      return scales;
    }
  }

  // For the steps 2 * `pair` and the next, in float16.
  [[nodiscard]] __device__ std::array<FragmentA, 2> key_fragments(int pair) const {
    return dequantize_key_fragments(load_fragment_a(fp8_rows(pair)),
                                    [](uint32_t word) { return dequantize_e4m3(word); });
  }

  [[nodiscard]] __device__ std::array<FragmentA, 2> value_fragments(int pair) const {
    return dequantize_value_fragments(load_fragment_a_transposed(fp8_rows(pair)),
                                      [](uint32_t word) { return dequantize_e4m3(word); });
  }

  [[nodiscard]] __device__ FragmentA plain_keys(int step) const {
    return load_fragment_a(plain() + blocks_down<kTileKeys>(0, step * 16));
  }

  [[nodiscard]] __device__ FragmentA plain_values(int step) const {
    return load_fragment_a_transposed(plain() + blocks_across<kTileKeys>(0, step * 16));
  }

 private:
  static constexpr int kSlicePanels = kSlice / 128;
  static constexpr int kFp8Bytes = kTileKeys * kMaxValueSize;
  static constexpr int kPlainBytes = kTileKeys * kLayout.plain_channels * 2;
  static constexpr int kScaleWords = kEndsPlain ? 1 : kGroups;  // A word holds four exponents.

  [[nodiscard]] __device__ SharedAddress fp8_panels() const {
    return keys + slice() * kSlicePanels * kPanelBytes;
  }
  [[nodiscard]] __device__ SharedAddress plain() const { return keys + kFp8Bytes; }

  [[nodiscard]] __device__ SharedAddress fp8_rows(int pair) const {
    return ((fp8_panels() + blocks_down<kTileKeys>(0, 0)) ^ pair % 4 * 32) + pair / 4 * kPanelBytes;
  }

  [[nodiscard]] __device__ SharedAddress scale_words(int key) const {
    return plain() + kPlainBytes + (slice() * kTileKeys + key) * kScaleWords * 4;
  }
};

// ---- The products -------------------------------------------------------------------------------

template <onepass_row_format kRowFormat, int kFragments, int kTeamWarps>
class Fp8Rows {
 public:
  static constexpr onepass_row_format kFormat = kRowFormat;
  static constexpr bool kQuantized = false;  // The format has its own layout.

  using Tile = Fp8Tile<kFormat, kTeamWarps>;
  using Scores = std::array<FragmentC, kFragments>;
  using Values = Tile;  // There are no registers to load them early.

  // staged(row, channel) is the address of a query's channel.
  template <typename Staged>
  __device__ void load_query_fragments(Staged staged) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      Queries& queries = queries_[i];
      queries.load_as_float16(
          staged(i * kRowsPerFragment + lane_index() / 4, first_channel(0) + lane_index() % 4 * 4));
      const auto plain = [&](int channel) {
        return load_fragment_b(staged(i * kRowsPerFragment + lane_index() % 8,
                                      channel + lane_index() / 8 % 2 * kVectorSize));
      };
      if (Tile::is_plain(kGroups - 1)) {
#pragma unroll
        for (int step = 0; step < kGroupSteps; ++step)
          queries.steps[kSteps - kGroupSteps + step] =
              plain(first_channel(kGroups - 1) + step * 16);
      }
#pragma unroll
      for (int step = 0; step != Tile::kExtraSteps; ++step)
        queries.steps[kSteps + step] = plain(kMaxValueSize + extra_step(step) * 16);
    }
  }

  // The scores, summed over the warp's slice only.
  [[nodiscard]] __device__ Scores multiply_keys(const Tile& tile) const {
    const KeyScales scales = scales_of(tile);
    Scores fp8{};
    Scores plain{};
#pragma unroll
    for (int step = 0; step != Tile::kExtraSteps; ++step)
      add_scores<BFloat16>(plain, tile.plain_keys(extra_step(step)), kSteps + step);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int first = group * kGroupSteps;
      if (Tile::is_plain(group)) {
#pragma unroll
        for (int step = 0; step < kGroupSteps; ++step)
          add_scores<BFloat16>(plain, tile.plain_keys(step), first + step);
        continue;
      }
      Scores sums{};
#pragma unroll
      for (int step = first; step < first + kGroupSteps; step += 2) {
        const auto pair = tile.key_fragments(step / 2);
        add_scores<Float16>(sums, pair[0], step);
        add_scores<Float16>(sums, pair[1], step + 1);
      }
#pragma unroll
      for (int e = 0; e < 4 * kFragments; ++e)
        fp8[e / 4][e % 4] = fmaf(sums[e / 4][e % 4], scales[e / 2 % 2][group], fp8[e / 4][e % 4]);
    }
#pragma unroll
    for (int e = 0; e < 4 * kFragments; ++e)
      plain[e / 4][e % 4] =
          fmaf(fp8[e / 4][e % 4], queries_[e / 4].factors[e % 2], plain[e / 4][e % 4]);
    return plain;
  }

  __device__ static Values load_values(const Tile& tile) { return tile; }

  // The softmax update, and O += P V.
  __device__ void accumulate(const Scores& scores, const Tile& tile) {
    const KeyScales scales = scales_of(tile);
    std::array<Probabilities, kFragments> probabilities;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) probabilities[i] = sums_[i].update(scores[i], scales);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (Tile::is_plain(group)) {
        add_values<BFloat16>(group, probabilities, [&](int step) {
          return std::array{tile.plain_values(step), tile.plain_values(step + 1)};
        });
      } else {
        add_values<Float16>(group, probabilities, [&](int step) {
          return tile.value_fragments((group * kGroupSteps + step) / 2);
        });
      }
    }
  }

  // Makes the result of every query NaN.
  __device__ void poison() {
#pragma unroll
    for (Sums& sums : sums_) sums.softmax.sum = {NAN, NAN};
  }

  __device__ void finish() {
#pragma unroll
    for (Sums& sums : sums_) sums.finish();
  }

  // Holds the maximum and the sum of a fragment's queries.
  [[nodiscard]] __device__ const auto& totals(int fragment) const {
    return sums_[fragment].softmax;
  }

  // Stores the lane's part of the unnormalised output of its `query` in that query's row.
  __device__ void store_values(int query, float* row) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const bool plain = Tile::is_plain(group);
      float* channels = row + first_channel(group) + lane_index() / 4 * (plain ? 1 : 2);
#pragma unroll
      for (int step = 0; step < kGroupSteps; ++step) {
        const FragmentC& output = sums_[query / 2].output[group][step];
        channels[step * 16] = output[query % 2];
        channels[step * 16 + (plain ? 8 : 1)] = output[query % 2 + 2];
      }
    }
  }

 private:
  static constexpr int kGroups = Tile::kGroups;
  static constexpr int kGroupSteps = Tile::kGroupSteps;
  static constexpr int kSteps = kGroups * kGroupSteps;

  using KeyScales = std::array<typename Tile::Scales, 2>;  // Of the lane's two keys.
  using Probabilities = std::array<FragmentC, kGroups>;

  // The warp's slice of 8 queries.
  struct Queries {
    std::array<FragmentB, kSteps + Tile::kExtraSteps> steps;
    std::array<float, 2> factors;  // Undo the scaling in the lane's two columns of scores.

    // Converts to float16, with a scale that suits the channels that meet FP8 keys. In each step
    // the lane has four channels, the first step's at `first`.
    __device__ void load_as_float16(SharedAddress first) {
      constexpr uint32_t kExponents = 0x7F807F80;
      uint32_t largest = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto words = load_shared_words<uint2>(first + step * 32);
        steps[step] = {words.x, words.y};
        if (!Tile::is_plain(step / kGroupSteps))
          largest = __vimax3_u16x2(largest, words.x & kExponents, words.y & kExponents);
      }
      const float power = max_lanes<4>(float_of(max(largest << 16, largest & 0xFFFF0000)));
      const Float16Scale scale(power);
      const float inverse = scale.inverse();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (uint32_t& word : steps[step])
          word = pack_pair<Float16>(float_of(word << 16) * inverse,
                                    float_of(word & 0xFFFF0000) * inverse);
      }
#pragma unroll
      for (int column = 0; column < 2; ++column)
        factors[column] = from_lane(scale.value(), lane_index() % 4 * 8 + column * 4);
    }
  };

  // The running results of 8 queries. Until finish(), the output includes its gains.
  struct Sums {
    // A new gain brings the largest scaled probability to kTarget, and lasts until one passes
    // kLimit.
    static constexpr float kTarget = 0x1p8F;
    static constexpr float kLimit = 0x1p15F;

    LazySoftmax<KeysOn::kRows> softmax;
    std::array<std::array<FragmentC, kGroupSteps>, kGroups> output{};
    std::array<std::array<float, 2>, kGroups> gains;

    __device__ Sums() { gains.fill({1, 1}); }

    __device__ Probabilities update(const FragmentC& scores, const KeyScales& scales) {
      std::array<FragmentC, 1> unscaled{scores};
      const std::array<float, 2> rescales = softmax.update(unscaled);
      Probabilities scaled;
#pragma unroll
      for (int e = 0; e < 4 * kGroups; ++e)
        scaled[e / 4][e % 4] = unscaled[0][e % 4] * scales[e / 2 % 2][e / 4];
      Probabilities probabilities = with_gains(scaled);
      float largest = 0;
#pragma unroll
      for (int e = 0; e < 4 * kGroups; ++e)
        largest = fmaxf(largest, fabsf(probabilities[e / 4][e % 4]));
      if (any_lane(largest > kLimit || rescales[0] != 1 || rescales[1] != 1)) {
        renew_gains(scaled, rescales);
        probabilities = with_gains(scaled);
      }
      return probabilities;
    }

    __device__ void finish() {
      const std::array<float, 2> factors = softmax.finish();
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i)
        rescale_query(output[i / 2], i % 2,
                      factors[i % 2] * reciprocal_approx(gains[i / 2][i % 2]));
    }

   private:
    [[nodiscard]] __device__ Probabilities with_gains(Probabilities probabilities) const {
#pragma unroll
      for (int e = 0; e < 4 * kGroups; ++e) probabilities[e / 4][e % 4] *= gains[e / 4][e % 2];
      return probabilities;
    }

    __device__ void renew_gains(const Probabilities& scaled, const std::array<float, 2>& rescales) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int group = i / 2;
        const int query = i % 2;
        const float largest = max_lanes<kWarpSize, 4>(
            fmaxf(fabsf(scaled[group][query]), fabsf(scaled[group][query + 2])));
        // The true size of a 1 in the output.
        const float unit = rescales[query] * reciprocal_approx(gains[group][query]);
        const float gain = reciprocal_approx(fmaxf(fmaxf(unit, FLT_MIN), largest / kTarget));
        rescale_query(output[group], query, unit * gain);
        gains[group][query] = gain;
      }
    }
  };

  __device__ static int first_channel(int group) {
    return Tile::slice() * Tile::kSlice + group * Tile::kGroupChannels;
  }

  __device__ static int extra_step(int step) { return Tile::slice() * Tile::kExtraSteps + step; }

  __device__ static KeyScales scales_of(const Tile& tile) {
    return {tile.scales_of(lane_index() / 4), tile.scales_of(lane_index() / 4 + 8)};
  }

  template <typename Element>
  __device__ void add_scores(Scores& sums, const FragmentA& keys, int step) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) mma<Element>(sums[i], keys, queries_[i].steps[step]);
  }

  // two_steps(step) loads the values of a step of the group and of the next.
  template <typename Element, typename TwoSteps>
  __device__ void add_values(int group, const std::array<Probabilities, kFragments>& probabilities,
                             TwoSteps two_steps) {
    std::array<FragmentB, kFragments> operands;
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      operands[i] = probabilities_operand<Element>(probabilities[i][group]);
#pragma unroll
    for (int step = 0; step < kGroupSteps; step += 2) {
      const std::array<FragmentA, 2> values = two_steps(step);
#pragma unroll
      for (int e = 0; e < 2 * kFragments; ++e)
        mma<Element>(sums_[e / 2].output[group][step + e % 2], values[e % 2], operands[e / 2]);
    }
  }

  std::array<Queries, kFragments> queries_;
  std::array<Sums, kFragments> sums_;
};

}  // namespace onepass
