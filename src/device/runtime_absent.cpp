// Takes the place of the CUDA runtime in a build without it.
#include "core/error.h"
#include "device/runtime.h"

namespace onepass {
namespace {

[[noreturn]] void no_cuda() {
  throw Error(ONEPASS_UNSUPPORTED,
              "this build has only the CPU backend; rebuild with nvcc on PATH");
}

}  // namespace

void require_gpu(int /*device*/) { no_cuda(); }
Gpu describe_gpu(int /*device*/) { no_cuda(); }
int current_device() { no_cuda(); }
int exchange_current_device(int /*device*/) { no_cuda(); }
void restore_current_device(int /*device*/) noexcept {}
bool is_capturing(void* /*stream*/) { no_cuda(); }
void copy_to_host(void* /*to*/, const void* /*from*/, size_t /*bytes*/, void* /*stream*/) {
  no_cuda();
}
void* map_to_gpus(void* /*memory*/, size_t /*bytes*/) { no_cuda(); }
void* lend_counters(int /*device*/, void* /*stream*/) { no_cuda(); }

}  // namespace onepass
