// The layout of 16-bit matrices that TMA writes and wgmma reads.
//
// A matrix is a run of *panels*, each holding 64 of its columns in rows of 128 bytes. Within a row,
// the 16-byte vectors are at place (vector ^ row % 8), which lets a matrix load read eight rows
// without a bank conflict. In shared memory, a panel is aligned to 1024 bytes.
#pragma once

#include <cstdint>

#include "device/warp.cuh"

namespace onepass {

// The byte offset of the vector that starts at `column`.
template <int kRows>
__device__ uint32_t swizzled_offset(uint32_t row, uint32_t column) {
  return column / 64 * (kRows * 128) + row * 128 + (column % 64 / 8 ^ row % 8) * 16;
}

// What this lane passes to a matrix load or store of the 16 x 16 block at (row, column), for its
// four 8 x 8 blocks to come down and then across, or across and then down.
template <int kRows>
__device__ uint32_t blocks_down(int row, int column) {
  return swizzled_offset<kRows>(row + lane_index() % 16, column + lane_index() / 16 * 8);
}

template <int kRows>
__device__ uint32_t blocks_across(int row, int column) {
  const int lane = lane_index();
  return swizzled_offset<kRows>(row + lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8);
}

}  // namespace onepass
