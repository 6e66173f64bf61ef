#include "runtime/driver.h"

#include <dlfcn.h>

namespace onepass {
namespace {

// This bypasses the runtime, which may create a context on the thread's device when it is called.
Driver load_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw Error(ONEPASS_UNSUPPORTED, "no NVIDIA driver is installed");
  const auto find = [library]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) throw Error(ONEPASS_UNSUPPORTED, concat("the driver lacks ", name));
  };
  Driver found{};
  find(found.ctx_get_current, "cuCtxGetCurrent");
  find(found.ctx_set_current, "cuCtxSetCurrent");
  find(found.ctx_get_id, "cuCtxGetId");
  find(found.stream_get_ctx, "cuStreamGetCtx");
  find(found.stream_get_green_ctx, "cuStreamGetGreenCtx");
  find(found.green_ctx_get_dev_resource, "cuGreenCtxGetDevResource");
  find(found.tensor_map_encode_tiled, "cuTensorMapEncodeTiled");
  return found;
}

}  // namespace

const Driver& driver() {
  static const Driver kDriver = load_driver();
  return kDriver;
}

}  // namespace onepass
