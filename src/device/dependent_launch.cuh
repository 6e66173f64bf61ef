// Programmatic dependent launch (PDL): a kernel may start once every block of the stream's previous
// kernel has allowed it or exited. With onepass_set_dependent_launch, any of ours may. Before
// sm_90 none does, and these functions do nothing.
//
// So every kernel waits before it touches a tensor, and allows the next launch only after that. The
// exceptions are weights, and a kernel that follows one of its own call and knows what that one
// leaves alone.
#pragma once

#include <cuda_runtime.h>

#include "device/arch.cuh"

namespace onepass {

__device__ inline void allow_next_launch() {
  if constexpr (kHasSm90) asm volatile("griddepcontrol.launch_dependents;");
}

// Returns once the previous kernel has finished and its writes are visible.
__device__ inline void wait_for_previous_launch() {
  if constexpr (kHasSm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// How a kernel usually begins.
__device__ inline void follow_previous_launch() {
  wait_for_previous_launch();
  allow_next_launch();
}

}  // namespace onepass
