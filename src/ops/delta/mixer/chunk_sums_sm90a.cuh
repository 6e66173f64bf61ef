// The sums that a chunk's factors start from, made on the tensor cores.
#pragma once

#include <array>
#include <cstddef>

#include "device/mma.cuh"
#include "ops/delta/mixer/pipeline_sm90a.cuh"

namespace onepass {

// Each token's sum of squares of q or k: the diagonal of its block's product with itself.
template <typename T>
__device__ void store_squares(ChunkFactors& factors, int stream) {
  const ChunkFactors::Channels& panel = factors.panels[0];
  SharedAddress first = shared_address(stream == kKey ? &panel.keys : &panel.queries) +
                        blocks_down<kChunkTokens>(0, 0);
  std::array<FragmentC, 2 * kBlocks> runs{};
#pragma unroll 1
  for (int i = 0; i < kPanels; ++i, first += sizeof(panel)) {
#pragma unroll
    for (int tile = 0; tile < kPanelSteps * kBlocks; ++tile) {
      const int block = tile % kBlocks;
      const FragmentA rows =
          load_fragment_a((first ^ tile / kBlocks * 32) + block * kBlockTokens * 128);
#pragma unroll
      for (int part = 0; part < 4; ++part)
        mma_half<T>(runs[2 * block + part % 2], {rows[part & 2], rows[part | 1]}, rows[part]);
    }
  }
  const int row = lane_index() / 4;
  if (row / 2 != lane_index() % 4) return;
#pragma unroll
  for (int run = 0; run < 2 * kBlocks; ++run) {
    factors.tokens.squares[stream][run * kRunTokens + row] =
        row % 2 == 0 ? runs[run][run % 2 * 2] : runs[run][run % 2 * 2 + 1];
  }
}

// For each block, a lane's two channels summed over its first run, and then over its second.
using RunDecays = std::array<FragmentC, kBlocks>;

// The left operand picks a run's tokens, and sends each 8 channels to their own row of the result.
__device__ inline RunDecays sum_runs(const Panel& decays) {
  const SharedAddress first = shared_address(&decays) + blocks_down<kChunkTokens>(0, 0);
  const uint32_t ones = pack_pair<Float16>(1 / kDecayScale, 1 / kDecayScale);
  const int row = late_lane_index() / 4;
  RunDecays sums{};
#pragma unroll
  for (int tile = 0; tile < kPanelSteps * kBlocks; ++tile) {
    const int step = tile / kBlocks;
    const int block = tile % kBlocks;
    const FragmentA columns =
        load_fragment_a_transposed((first ^ step * 32) + block * kBlockTokens * 128);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t own = row == 2 * step + half ? ones : 0;
      mma<Float16>(sums[block], {own, 0, 0, own}, {columns[2 * half], columns[2 * half + 1]});
    }
  }
  return sums;
}

// Stores the panel's part of the whole chunk's decay.
__device__ inline void store_decay(ChunkFactors& factors, int panel, const RunDecays& runs) {
  const auto& [upper, lower] = runs;
  const auto of = [&](int e) {
    return exp2_approx(upper[e] + upper[e + 2] + lower[e] + lower[e + 2]);
  };
  const int place = panel * kPanelChannels + ChunkFactors::decay_place(2 * lane_index());
  *reinterpret_cast<float2*>(&factors.decay[place]) = {of(0), of(1)};
}

}  // namespace onepass
