// How many blocks of a launch may wait for the others. See device/finishers.cuh.
#pragma once

#include <algorithm>

#include "core/portable.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kMaxFinishers = 17;

// They should leave ample room for the blocks that they wait for.
constexpr int most_finishers(const Gpu& gpu) {
  return std::min(ceil_div(gpu.multiprocessors, 8), kMaxFinishers);
}

}  // namespace onepass
