// Describes a tensor to Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/views.h"
#include "runtime/panel.h"

namespace onepass {

// Maps a 16-bit tensor of `shape`, with strides in bytes and rows aligned to 16 of them. A copy
// moves a box of `box_rows` along the third axis by kPanelChannels, with the 128-byte swizzle,
// or by half as many with the 64-byte one. Whatever lies outside the tensor arrives as zeros.
CUtensorMap make_tensor_map(const Strided& tensor, const std::array<int, 4>& shape, int box_rows,
                            int box_channels = kPanelChannels);

}  // namespace onepass
