// Rows of ggml's q8_0 blocks. See ONEPASS_ROWS_Q8_0.
#pragma once

#include <array>
#include <cstdint>

#include "core/formats.h"

namespace onepass {

struct Q8Block {
  static constexpr int kChannels = 32;

  Float16 scale;
  std::array<int8_t, kChannels> codes;
};
static_assert(sizeof(Q8Block) == 34);

}  // namespace onepass
