// Launches a kernel in the shape that its plan fixed and the Gpu accepted.
#pragma once

#include <cuda_runtime.h>

#include <array>

#include "device/dependent_launch.cuh"
#include "runtime/cuda_check.h"
#include "runtime/gpu.h"
#include "runtime/occupancy.h"

namespace onepass {

template <auto kKernel, typename... Arguments>
void launch(const Launch& planned, void* stream, const Arguments&... arguments) {
  const LaunchShape& shape = planned.shape();
  if (shape.blocks == 0) throw Error(ONEPASS_INTERNAL_ERROR, "the plan has no such launch");
  if (shape.shared_bytes > 0 || shape.cluster_size > 1)
    allow_large_launches(reinterpret_cast<const void*>(kKernel));

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (shape.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  }
  if (planned.may_start_early()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.makes_room_for_next) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(shape.blocks)),
                                  .blockDim = dim3(shape.threads, shape.thread_rows),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  cuda_check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launch the kernel");
}

}  // namespace onepass
