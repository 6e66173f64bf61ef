// Takes the place of the CUDA runtime in a build without it.
#include "core/error.h"
#include "runtime/runtime.h"

namespace onepass {
namespace {

[[noreturn]] void no_cuda() {
  throw Error(ONEPASS_UNSUPPORTED,
              "this build has only the CPU backend; rebuild with CMAKE_ARGS=-DONEPASS_CUDA=ON");
}

}  // namespace

const DeviceFacts& require_gpu(int /*device*/) { no_cuda(); }
std::optional<void*> enter_device(int /*device*/) { no_cuda(); }
void restore_context(void* /*handle*/) noexcept {}
int current_device() { no_cuda(); }
Context current_context() { no_cuda(); }
Gpu describe_gpu(void* /*stream*/) { no_cuda(); }
bool is_capturing(void* /*stream*/) { no_cuda(); }
void copy_to_host(void* /*to*/, const void* /*from*/, size_t /*bytes*/, void* /*stream*/) {
  no_cuda();
}
void* map_to_gpu(void* /*memory*/, size_t /*bytes*/) { no_cuda(); }
void* lend_counters(void* /*stream*/) { no_cuda(); }

}  // namespace onepass
