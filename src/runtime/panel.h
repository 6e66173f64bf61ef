// The width of a panel, which plans and tensor maps need too. See swizzle.cuh.
#pragma once

namespace onepass {

// The channels of a 16-bit row that fill the 128-byte swizzle.
inline constexpr int kPanelChannels = 64;

}  // namespace onepass
