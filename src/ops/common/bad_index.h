// What an index list holds where a float result would be NaN.
#pragma once

#include <cstdint>

namespace onepass {

// It is neither a row nor padding, so sparse_attention does not pass over it.
inline constexpr int32_t kBadIndex = -2;

}  // namespace onepass
