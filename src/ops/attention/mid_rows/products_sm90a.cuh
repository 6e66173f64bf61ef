// The mid-rows core's two products. Their left operands are FP8 codes, which pass from a stage
// through registers, where they become float16. Their right operands are in shared memory.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "device/pairs.cuh"
#include "ops/attention/common/dequantize.cuh"
#include "ops/attention/mid_rows/softmax_sm90a.cuh"

namespace onepass::mid_rows {

// A product is a series of *batches* of four steps, two for each group of channels. The codes of a
// batch are loaded and dequantised while earlier batches are being multiplied.
inline constexpr int kBatches = 2 * kGroups;
inline constexpr int kPendingBatches = 2;

using Codes = std::array<FragmentA, 2>;
using Operands = std::array<std::array<FragmentA, 2>, 2>;

// Calls retire(batch) once that batch is complete.
template <typename Load, typename Dequantize, typename Issue, typename Retire>
__device__ __forceinline__ void multiply_in_batches(Load load, Dequantize dequantize, Issue issue,
                                                    Retire retire) {
  constexpr int kLead = 2;
  std::array<Codes, kBatches> codes;
#pragma unroll
  for (int batch = 0; batch < kLead; ++batch) codes[batch] = load(batch);
#pragma unroll
  for (int batch = 0; batch < kBatches; ++batch) {
    const Operands operands{dequantize(codes[batch][0]), dequantize(codes[batch][1])};
    if (batch + kLead < kBatches) codes[batch + kLead] = load(batch + kLead);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) issue(batch, i, operands[i / 2][i % 2]);
    wgmma_commit();
    if (batch >= kPendingBatches) {
      wgmma_wait<kPendingBatches>();
      retire(batch - kPendingBatches);
    }
  }
  wgmma_wait<0>();
#pragma unroll
  for (int batch = kBatches - kPendingBatches; batch < kBatches; ++batch) retire(batch);
}

// What this lane passes to a matrix load of the first 32 bytes of 16 keys.
template <typename Memory>
__device__ SharedAddress key_blocks(SharedAddress stage, int first_key) {
  return stage + Memory::Layout::offset_of_key(first_key + lane_index() % 16) +
         lane_index() / 16 * 16;
}

// S^T = K Q^T, with the keys' scales. The warp has 16 keys. issued() follows the last batch.
template <typename Memory, typename Issued>
__device__ __forceinline__ Accumulator<Memory::kRows> multiply_keys(SharedAddress stage, int warp,
                                                                    const KeyScales& scales,
                                                                    Issued issued) {
  using Scores = Accumulator<Memory::kRows>;
  constexpr int kGroupBatches = kBatches / Memory::kScaleGroups;
  const SharedTiles queries(shared_address(&Memory::get().queries));
  const SharedAddress keys = key_blocks<Memory>(stage, warp * kWarpKeys);
  std::array<Scores, Memory::kScaleGroups> unscaled;
  Scores scores;
  multiply_in_batches(
      [&](int batch) {
        return Codes{load_fragment_a(keys + batch * 64), load_fragment_a(keys + batch * 64 + 32)};
      },
      [](const FragmentA& codes) {
        return dequantize_key_fragments(codes, [](uint32_t word) { return dequantize_e4m3(word); });
      },
      [&](int batch, int step, const FragmentA& operand) {
        wgmma<Float16>(std::span(unscaled[batch / kGroupBatches]), operand,
                       queries.at<SumOver::kColumns>(batch * Memory::kPanelBytes), step,
                       batch % kGroupBatches > 0 || step > 0);
      },
      [&](int batch) {
        if (batch == kBatches - kPendingBatches - 1) issued();
        if ((batch + 1) % kGroupBatches != 0) return;
        const int group = batch / kGroupBatches;
        pin(std::span(unscaled[group]));
#pragma unroll
        for (int e = 0; e < Memory::kRows / 2; ++e) {
          const float part = unscaled[group][e / 4][e % 4];
          const float scale = scales[key_of(e)][group];
          float& score = scores[e / 4][e % 4];
          score = group == 0 ? part * scale : fmaf(part, scale, score);
        }
      });
  return scores;
}

// A warp's part of O^T: two steps of 16 channels of each group.
template <int kRows>
using Output = std::array<Accumulator<kRows>, 2 * kGroups>;

// O^T += V^T P^T.
template <typename Memory>
__device__ __forceinline__ void multiply_values(Output<Memory::kRows>& output, SharedAddress stage,
                                                int warp, int buffer) {
  const SharedTiles panels(shared_address(&Memory::get().probabilities[buffer]));
  const SharedAddress values = key_blocks<Memory>(stage, 0) + warp * 32;
  multiply_in_batches(
      [&](int batch) {
        const auto load = [&](int key) {
          return load_fragment_a_transposed(values + Memory::Layout::offset_of_key(key) +
                                            batch / 2 * kGroupChannels);
        };
        return Codes{load(batch % 2 * 32), load(batch % 2 * 32 + 16)};
      },
      [](const FragmentA& codes) {
        return dequantize_value_fragments(codes,
                                          [](uint32_t word) { return dequantize_e4m3(word); });
      },
      [&](int batch, int i, const FragmentA& operand) {
        const int group = batch / 2;
        wgmma<Float16>(
            std::span(output[2 * group + i % 2]), operand,
            panels.at<SumOver::kColumns>(group % Memory::kScaleGroups * Memory::kPanelBytes),
            batch % 2 * 2 + i / 2);
      },
      [](int /*batch*/) {});
#pragma unroll
  for (auto& channels : output) pin(std::span(channels));
}

}  // namespace onepass::mid_rows
