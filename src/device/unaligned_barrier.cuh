// A named barrier that warps may reach from different instructions.
#pragma once

#include "core/portable.h"

namespace onepass {

// As named_barrier_sync(), with the same ids. That is `bar.sync`, which PTX defines only where all
// its threads execute the same instruction.
template <int kWarps>
__device__ void unaligned_barrier_sync(int id) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id + 1), "n"(kWarps * kWarpSize) : "memory");
}

}  // namespace onepass
