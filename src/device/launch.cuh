// Kernel launch.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <limits>

#include "device/cuda_check.h"
#include "device/dependent_launch_hopper.cuh"
#include "device/occupancy.h"

namespace onepass {

// Blocks lie along x, the one grid axis that is not limited to 65,535.
struct LaunchShape {
  int64_t blocks;
  dim3 threads;
  int cluster_size = 1;
  int shared_bytes = 0;

  // Dependent launch even while its switch is off. The previous kernel must be of the same call, so
  // that the call's first one waits for all of the caller's work.
  bool overlaps_previous = false;

  // A busy multiprocessor cannot turn L1 into shared memory, so a next kernel that needs much of
  // that only starts early if this one has done so.
  bool makes_room_for_next = false;
};

template <auto kKernel, typename... Arguments>
void launch(const LaunchShape& shape, void* stream, const Arguments&... arguments) {
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    reject("work", "fewer than 2^31 thread blocks", shape.blocks, ONEPASS_UNSUPPORTED);
  }
  if (shape.shared_bytes > 0 || shape.cluster_size > 1)
    allow_large_launches(reinterpret_cast<const void*>(kKernel));

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (shape.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  }
  if (shape.overlaps_previous || onepass_dependent_launch()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.makes_room_for_next) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(shape.blocks)),
                                  .blockDim = shape.threads,
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  cuda_check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launch the kernel");
}

}  // namespace onepass
