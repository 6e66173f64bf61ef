// The size of a tile of weights, as kernels for few tokens keep it in shared memory.
#pragma once

namespace onepass {

inline constexpr int kWarpTileRows = 16;
inline constexpr int kWarpTileRowBytes = 128;
inline constexpr int kWarpTileBytes = kWarpTileRows * kWarpTileRowBytes;

}  // namespace onepass
