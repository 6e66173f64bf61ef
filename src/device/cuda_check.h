// Turns a CUDA error code into an exception.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "core/error.h"

namespace onepass {

inline void cuda_check(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) return;
  (void)cudaGetLastError();  // Reported here, so it must not surface again in a later call.
  throw Error(ONEPASS_CUDA_ERROR, concat("could not ", action, ": ", cudaGetErrorString(result)));
}

}  // namespace onepass
