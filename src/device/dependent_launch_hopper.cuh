// Programmatic dependent launch: a kernel launched with LaunchShape::overlaps_previous may start
// once every block of the stream's previous kernel has allowed it or exited.
#pragma once

#include <cuda_runtime.h>

namespace onepass {

__device__ inline void allow_next_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns once the previous kernel has finished and its writes are visible.
__device__ inline void wait_for_previous_launch() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace onepass
