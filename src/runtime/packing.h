// How many multiprocessors a launch can count on.
#pragma once

#include "runtime/runtime.h"

namespace onepass {

// A cluster lies within one group of multiprocessors. Those of more than two blocks leave a
// remainder in each group, about a tenth of the GPU in all.
constexpr int usable_multiprocessors(const Gpu& gpu, int cluster_size) {
  return gpu.multiprocessors - (cluster_size > 2 ? gpu.multiprocessors / 10 : 0);
}

}  // namespace onepass
