// The epilogue of the mma.sync GEMMs, dense and grouped.
//
// Plain sums go from the registers to the output, while the run's next weight block loads. A gate
// waits in registers for its up. Both then pass through shared memory, since a token's FP8 group is
// spread over four warps.
#pragma once

#include <array>
#include <cstddef>

#include "device/async_copy.cuh"
#include "device/fp8_group.cuh"
#include "ops/common/row_output.h"
#include "ops/common/swiglu_steps.cuh"
#include "ops/matmul/biased_output.h"
#include "ops/matmul/warp_product_sm80.cuh"

namespace onepass::tiled {

// A tile of the output. If it is gated, its two weight blocks make one block of columns.
struct OutputTile {
  int tokens;
  int weight_blocks;
  int first_block;  // Of the output's columns.
  int width;        // Of the whole output.
  bool is_gated;
  const BiasedOutput* biased;  // If there is one, it takes the place of the plain output.
};

// One token's rounded sums. The gap spreads a warp's stores over the banks.
template <typename T>
struct alignas(16) GateAndUp {
  std::array<T, kWeightBlock> gate;
  std::array<T, kWeightBlock> up;
  std::array<std::byte, 16> gap;
};

static_assert(kMaxTokens * sizeof(GateAndUp<Float16>) <= kPipelineBytes);

template <typename T, int kTokens, typename RowOf>
__device__ __forceinline__ void store_biased(const OutputTile& tile, int column, RowOf row_of,
                                             Sums<kTokens>& sums) {
#pragma unroll
  for (int i = 0; i < Sums<kTokens>::kLaneTokens; ++i) {
    const int token = Sums<kTokens>::token(i);
    if (token < tile.tokens)
      tile.biased->store<T>(row_of(token), column, sums.quad(i), tile.width - column);
  }
}

// Takes sums_of(i) for each of the tile's weight blocks in turn. It stores a plain tile, with each
// token in row_of(token), and leaves a gated one for store_swiglu().
template <typename T, int kTokens, typename RowOf, typename SumsOf>
__device__ __forceinline__ void store_sums(const OutputTile& tile, const Rows& out, RowOf row_of,
                                           SumsOf sums_of) {
  using Own = Sums<kTokens>;
  std::array<uint2, Own::kLaneTokens> previous{};
#pragma unroll 1
  for (int block = 0; block < tile.weight_blocks; ++block) {
    Own sums = sums_of(block);
    const int column = (tile.first_block + block) * kWeightBlock + Own::column();
    if (tile.biased != nullptr) {
      store_biased<T>(tile, column, row_of, sums);
      continue;
    }
    std::array<uint2, Own::kLaneTokens> rounded;
#pragma unroll
    for (int i = 0; i < Own::kLaneTokens; ++i) rounded[i] = pack_quad<T>(sums.quad(i));

    if (!tile.is_gated) {
      const int tokens = opaque(column < tile.width ? tile.tokens : 0);
#pragma unroll
      for (int i = 0; i < Own::kLaneTokens; ++i) {
        if (Own::token(i) < tokens)
          store_words(out.row<T, true>(row_of(Own::token(i))) + column, rounded[i]);
      }
    } else if (block == 1) {
      wait_for_all_copies();
      __syncthreads();
#pragma unroll
      for (int i = 0; i < Own::kLaneTokens; ++i) {
        const GateAndUp<T>& staged = dynamic_shared<GateAndUp<T>>()[Own::token(i)];
        store_shared(shared_address(&staged.gate[Own::column()]), previous[i]);
        store_shared(shared_address(&staged.up[Own::column()]), rounded[i]);
      }
    }
    previous = rounded;
  }
}

// Follows store_sums() for a gated tile. Sixteen lanes take each token.
template <typename T, bool kQuantizes, typename RowOf>
__device__ __forceinline__ void store_swiglu(const OutputTile& tile, const SwigluSteps& steps,
                                             const RowOutput& out, RowOf row_of) {
  using Slice = Fp8GroupSlice<1, true>;
  const int column = thread_index() % Slice::kLanes * kVectorSize;
  __syncthreads();
#pragma unroll 1
  for (int pair = 2 * uniform_warp_index(); pair < tile.tokens; pair += kThreads / Slice::kLanes) {
    const int token = pair + lane_index() / Slice::kLanes;
    const GateAndUp<T>& staged = dynamic_shared<GateAndUp<T>>()[token];
    const Floats values =
        swiglu_in_float(load_shared<T>(shared_address(&staged.gate[column])),
                        load_shared<T>(shared_address(&staged.up[column])), steps);
    // Past the last token, an empty width keeps these lanes in their warp's reductions.
    const Slice slice(tile.first_block, token < tile.tokens ? tile.width : 0);
    if constexpr (kQuantizes) {
      slice.quantize({values}, out.values, out.scales, row_of(token));
    } else {
      slice.store(out.values.row<T, true>(row_of(token)), {pack<T>(values)});
    }
  }
}

}  // namespace onepass::tiled
