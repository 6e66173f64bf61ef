// A tile of 16 FP8 rows in shared memory, and one warp's slice of its channels.
//
//   [ four swizzled panels of codes | any bfloat16 channels, as a panel | each warp's scales ]
#pragma once

#include <array>
#include <cstddef>

#include "device/pairs.cuh"
#include "ops/attention/common/coded_fragments.cuh"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/few_rows/key_tile.cuh"

namespace onepass {

template <onepass_row_format kFormat, int kWarps>
struct Fp8Tile {
  static constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  static constexpr int kTeamWarps = kWarps;
  static constexpr int kSlice = kMaxValueSize / kTeamWarps;
  static constexpr int kGroupChannels = kLayout.group_channels;
  static constexpr int kGroups = kSlice / kGroupChannels;  // Of a slice.
  static constexpr int kGroupSteps = kGroupChannels / 16;

  // The bfloat16 channels either end the last slice, or lie beyond the values and are dealt out.
  static constexpr bool kEndsPlain = kLayout.coded_channels < kMaxValueSize;
  static constexpr int kExtraSteps = (kLayout.channels() - kMaxValueSize) / (16 * kTeamWarps);

  using Scales = std::array<float, kGroups>;

  SharedAddress keys;
  SharedAddress values;  // The same.

  __device__ static int slice() { return warp_index() % kTeamWarps; }

  __device__ static bool is_plain(int group) {
    return kEndsPlain && group == kGroups - 1 &&
           uniform_warp_index() % kTeamWarps == kTeamWarps - 1;
  }

  // Starts copying the warp's slice of 16 rows. `scales` is read only where they lie apart.
  __device__ void gather(const std::byte* const* bodies, const std::byte* const* scales) const {
    constexpr int kCodes = kLayout.coded_channels;
    constexpr int kPlainOffset = kLayout.plain_offset;
    const int byte = lane_index() % 8 * 16;
    const int own = lane_index() % kTileKeys;
    const int half = lane_index() / kTileKeys;
    std::array<const std::byte*, kTileKeys / 4> rows;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) rows[i] = bodies[4 * i + lane_index() / 8];
    const std::byte* own_body = bodies[own];
    const std::byte* own_scales = kEndsPlain ? scales[own] : own_body + kCodes;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      const auto place_in = [&](SharedAddress panel) {
        return ((panel + swizzled(lane_index() / 8, byte / 2)) ^ i % 2 * 64) + i * 4 * 128;
      };
      const int first = slice() * kSlice + byte;
#pragma unroll
      for (int panel = 0; panel < kSlicePanels; ++panel) {
        if (!kEndsPlain || panel + 1 < kSlicePanels || first + panel * 128 < kCodes)
          copy_async(place_in(codes()) + panel * kPanelBytes, rows[i] + first + panel * 128);
      }
      if (is_plain(kGroups - 1)) copy_async(place_in(plain()), rows[i] + kPlainOffset + byte);
    }
#pragma unroll
    for (int step = 0; step != kExtraSteps; ++step) {
      const int channel = (slice() * kExtraSteps + step) * 16 + half * kVectorSize;
      copy_async(plain() + swizzled(own, channel), own_body + kPlainOffset + 2 * channel);
    }
    const int first_word = kEndsPlain ? slice() * kGroups / 4 : slice() * kGroups;
    if (half < kScaleWords)
      copy_word_async(scale_words(own) + 4 * half, own_scales + 4 * (first_word + half));
  }

  [[nodiscard]] __device__ Scales scales_of(int key) const {
    if constexpr (kScaleWords == 2) {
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
    return coded_key_fragments(code_rows(pair),
                               [](uint32_t codes) { return dequantize_e4m3(codes); });
  }

  [[nodiscard]] __device__ std::array<FragmentA, 2> value_fragments(int pair) const {
    return coded_value_fragments(code_rows(pair),
                                 [](uint32_t codes) { return dequantize_e4m3(codes); });
  }

  [[nodiscard]] __device__ FragmentA plain_keys(int step) const {
    return load_fragment_a(plain() + blocks_down<kTileKeys>(0, step * 16));
  }

  [[nodiscard]] __device__ FragmentA plain_values(int step) const {
    return load_fragment_a_transposed(plain() + blocks_across<kTileKeys>(0, step * 16));
  }

 private:
  static constexpr int kSlicePanels = kSlice / 128;
  static constexpr int kCodeBytes = kTileKeys * kMaxValueSize;
  static constexpr int kPlainBytes = kTileKeys * kLayout.plain_channels * 2;
  static constexpr int kScaleWords = kEndsPlain ? 1 : kGroups;  // A word holds four exponents.

  [[nodiscard]] __device__ SharedAddress codes() const {
    return keys + slice() * kSlicePanels * kPanelBytes;
  }
  [[nodiscard]] __device__ SharedAddress plain() const { return keys + kCodeBytes; }

  [[nodiscard]] __device__ SharedAddress code_rows(int pair) const {
    return ((codes() + blocks_down<kTileKeys>(0, 0)) ^ pair % 4 * 32) + pair / 4 * kPanelBytes;
  }

  [[nodiscard]] __device__ SharedAddress scale_words(int key) const {
    return plain() + kPlainBytes + (slice() * kTileKeys + key) * kScaleWords * 4;
  }
};

}  // namespace onepass
