// The inverse of I + L, for the strictly lower triangular 64 x 64 matrix L of a chunk.
//
// Four warps hold a row of 16 x 16 blocks each, indexed by their distance from the diagonal. The
// diagonal blocks are inverted by substitution in float32, and the others follow from tf32
// products. A power series would be quicker, but with repeated keys its terms grow to thousands and
// must cancel.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "device/warp.cuh"

namespace onepass {

inline constexpr int kBlock = 16;
inline constexpr int kBlocks = 4;

using Block = std::array<FragmentC, 2>;  // Its left and right halves.
using BlockRow = std::array<Block, kBlocks>;

// The padding keeps a right operand's loads free of bank conflicts.
struct alignas(16) SharedBlock {
  std::array<std::array<float, kBlock + 4>, kBlock> rows;
};

// Calls body(element, row, column) for the lane's elements of a block.
template <typename Body>
__device__ void for_each_element(Block& block, Body body) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      body(block[half][e], lane_index() / 4 + e / 2 * 8, half * 8 + lane_index() % 4 * 2 + e % 2);
    }
  }
}

// sum += left * right. Taking the summed axis in the order in which a result's fragment holds its
// columns lets one product feed the next without a shuffle.
__device__ inline void add_product(Block& sum, const Block& left, const SharedBlock& right) {
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const FragmentC& c = left[step];
    const FragmentA a{to_tf32(c[0]), to_tf32(c[2]), to_tf32(c[1]), to_tf32(c[3])};
    const int row = step * 8 + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = half * 8 + lane_index() / 4;
      mma_tf32(sum[half], a,
               {to_tf32(right.rows[row][column]), to_tf32(right.rows[row + 1][column])});
    }
  }
}

// Replaces a strictly lower triangular block by the inverse of I plus it. A lane takes a column.
__device__ inline void invert_diagonal_block(SharedBlock& block) {
  const int column = lane_index() % kBlock;
  std::array<float, kBlock> inverse;
#pragma unroll
  for (int row = 0; row < kBlock; ++row) {
    inverse[row] = row == column ? 1.0F : 0.0F;
#pragma unroll
    for (int m = 0; m < row; ++m)
      inverse[row] = fmaf(-block.rows[row][m], inverse[m], inverse[row]);
  }
  __syncwarp();
  if (lane_index() >= kBlock) return;
#pragma unroll
  for (int row = 0; row < kBlock; ++row) block.rows[row][column] = inverse[row];
}

// Returns the warp's row of the inverse. shared_block(row, distance) gives scratch memory, of which
// a warp writes only its own row's before the block's threads meet.
template <typename SharedBlocks>
__device__ BlockRow invert_unit_lower(BlockRow lower, int own_row, SharedBlocks shared_block) {
#pragma unroll
  for (int distance = 0; distance < kBlocks; ++distance) {
    if (distance > own_row) break;
    SharedBlock& block = shared_block(own_row, distance);
    for_each_element(lower[distance],
                     [&](float value, int row, int column) { block.rows[row][column] = value; });
  }
  __syncwarp();
  invert_diagonal_block(shared_block(own_row, 0));
  __syncthreads();

  // From X (I + L) = I: each block of X follows from those to its right.
  BlockRow inverse{};
  for_each_element(inverse[0], [&](float& value, int row, int column) {
    value = shared_block(own_row, 0).rows[row][column];
  });
#pragma unroll
  for (int distance = 1; distance < kBlocks; ++distance) {
    if (distance > own_row) break;
    Block sum{};
#pragma unroll
    for (int known = 0; known < distance; ++known) {
      add_product(sum, inverse[known], shared_block(own_row - known, distance - known));
    }
    for_each_element(sum, [](float& value, int, int) { value = -value; });
    add_product(inverse[distance], sum, shared_block(own_row - distance, 0));
  }
  return inverse;
}

}  // namespace onepass
