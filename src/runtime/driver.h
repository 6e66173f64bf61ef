// The functions of CUDA's driver that its runtime has no counterpart of.
#pragma once

#include <cuda.h>

#include <string_view>

#include "runtime/cuda_check.h"

namespace onepass {

struct Driver {
  decltype(&cuCtxGetCurrent) ctx_get_current;
  decltype(&cuCtxSetCurrent) ctx_set_current;
  decltype(&cuCtxGetId) ctx_get_id;
  decltype(&cuStreamGetCtx) stream_get_ctx;
  decltype(&cuStreamGetGreenCtx) stream_get_green_ctx;
  decltype(&cuGreenCtxGetDevResource) green_ctx_get_dev_resource;
  decltype(&cuTensorMapEncodeTiled) tensor_map_encode_tiled;
};

// Looked up rather than linked, so that the library loads where there is no driver.
const Driver& driver();

// The driver and the runtime number their errors alike.
inline void cuda_check(CUresult result, std::string_view action) {
  cuda_check(static_cast<cudaError_t>(result), action);
}

}  // namespace onepass
