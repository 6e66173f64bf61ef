#include "runtime/stream_context.h"

namespace onepass {

Context identify(CUcontext handle) {
  unsigned long long id = 0;
  cuda_check(driver().ctx_get_id(handle, &id), "identify the context");
  return {.handle = handle, .id = id};
}

Context context_of(void* stream) {
  auto* const handle = static_cast<cudaStream_t>(stream);
  if (handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread)
    return current_context();
  CUcontext context = nullptr;
  cuda_check(driver().stream_get_ctx(handle, &context), "find the stream's context");
  return identify(context);
}

SideStream::SideStream(const Context& context) {
  cuda_check(driver().ctx_set_current(static_cast<CUcontext>(context.handle)),
             "select the stream's context");
  const cudaError_t result = cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
  if (result != cudaSuccess) restore_context(previous_.handle);
  cuda_check(result, "create a stream");
}

SideStream::~SideStream() {
  (void)cudaStreamDestroy(stream_);
  restore_context(previous_.handle);
}

}  // namespace onepass
