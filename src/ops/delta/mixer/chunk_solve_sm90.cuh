// inverse(I + diag(beta) * L) * diag(beta), for the strictly lower triangle L of a chunk, by one
// warp.
//
// The two 16 x 16 blocks on the diagonal come from substitution in float32, and the third from tf32
// products. A power series would be quicker, but with repeated keys its terms grow to thousands and
// must cancel.
#pragma once

#include <array>

#include "device/mma_sm90.cuh"
#include "device/warp.cuh"

namespace onepass {

using Block = std::array<FragmentC, 2>;  // 16 x 16: its left and right halves.

struct LowerTriangle {
  std::array<Block, 2> diagonal;
  Block below;
};

// Calls body(two adjacent elements, their row, the first's column) for the lane's part of a block.
template <typename Fragments, typename Body>
__device__ void for_each_pair(Fragments& block, Body body) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      body(block[half][e], block[half][e + 1], lane_index() / 4 + e * 4,
           half * 8 + lane_index() % 4 * 2);
    }
  }
}

struct alignas(16) SharedBlock {
  static constexpr int kSize = 16;

  // The paddings spare a right operand's loads, and those of two blocks at once, bank conflicts.
  std::array<std::array<float, kSize + 4>, kSize> rows;
  std::array<float, 16> padding;

  __device__ void store(const Block& block, const std::array<float, 2>& row_factors) {
    int pair = 0;
    for_each_pair(block, [&](float left, float right, int row, int column) {
      const float factor = row_factors[pair++ % 2];
      *reinterpret_cast<float2*>(&rows[row][column]) = {left * factor, right * factor};
    });
  }

  [[nodiscard]] __device__ Block load() const {
    Block block;
    for_each_pair(block, [&](float& left, float& right, int row, int column) {
      const float2 pair = *reinterpret_cast<const float2*>(&rows[row][column]);
      left = pair.x, right = pair.y;
    });
    return block;
  }
};

using SolveScratch = std::array<SharedBlock, 2>;

// Taking the summed axis in the order in which a result's fragment holds its columns lets one
// product feed the next without a shuffle.
__device__ inline Block multiply_blocks(const Block& left, const SharedBlock& right) {
  Block product{};
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const FragmentC& c = left[step];
    const FragmentA a{to_tf32(c[0]), to_tf32(c[2]), to_tf32(c[1]), to_tf32(c[3])};
    const int row = step * 8 + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = half * 8 + lane_index() / 4;
      mma_tf32(product[half], a,
               {to_tf32(right.rows[row][column]), to_tf32(right.rows[row + 1][column])});
    }
  }
  return product;
}

// Replaces the block by the inverse of I plus its strictly lower triangle. A lane takes one column,
// and multiplies it by `factor`.
__device__ inline void substitute(SharedBlock& block, int column, float factor) {
  std::array<float, SharedBlock::kSize> solution;
#pragma unroll
  for (int row = 0; row < SharedBlock::kSize; ++row) {
    solution[row] = row == column ? factor : 0.0F;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const Quad entries = load_quad(&block.rows[row][first]);
#pragma unroll
      for (int m = first; m < first + 4; ++m) {
        if (m < row) solution[row] = fmaf(-entries[m - first], solution[m], solution[row]);
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < SharedBlock::kSize; ++row) block.rows[row][column] = solution[row];
}

// Lane t has token t's beta. Nothing on or above the diagonal of `lower` is used.
__device__ inline LowerTriangle solve_chunk(const LowerTriangle& lower, float beta,
                                            SolveScratch& scratch) {
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const int row = block * SharedBlock::kSize + lane_index() / 4;
    scratch[block].store(lower.diagonal[block], {from_lane(beta, row), from_lane(beta, row + 8)});
  }
  __syncwarp();
  substitute(scratch[lane_index() / SharedBlock::kSize], lane_index() % SharedBlock::kSize, beta);
  __syncwarp();
  const Block second = scratch[1].load();
  __syncwarp();
  scratch[1].store(lower.below, {-1, -1});
  __syncwarp();
  return {.diagonal = {scratch[0].load(), second},
          .below = multiply_blocks(multiply_blocks(second, scratch[1]), scratch[0])};
}

}  // namespace onepass
