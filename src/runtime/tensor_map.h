// Describes a tensor to Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/views.h"
#include "runtime/panel.h"

namespace onepass {

// What one copy moves, along the second, third and fourth axes. In shared memory, the matrices
// follow one another. A row has kPanelChannels and the 128-byte swizzle, or half as many and the
// 64-byte one.
struct TensorBox {
  int matrices = 1;
  int rows;
  int channels = kPanelChannels;
};

// Maps a 16-bit tensor of `shape`, with strides in bytes and rows aligned to 16 of them. Whatever
// lies outside the tensor arrives as zeros.
CUtensorMap make_tensor_map(const Strided& tensor, const std::array<int, 4>& shape,
                            const TensorBox& box);

}  // namespace onepass
