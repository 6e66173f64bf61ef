// Turns a CUDA error code into an exception.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "core/error.h"

namespace onepass {

[[noreturn]] void throw_cuda_error(cudaError_t error, std::string_view action);

inline void cuda_check(cudaError_t result, std::string_view action) {
  if (result != cudaSuccess) throw_cuda_error(result, action);
}

}  // namespace onepass
