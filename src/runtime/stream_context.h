// Which context a stream belongs to, and how to work in one while a capture is under way.
#pragma once

#include "runtime/driver.h"
#include "runtime/runtime.h"

namespace onepass {

Context identify(CUcontext handle);

// A default stream, legacy or per-thread, belongs to the current context.
Context context_of(void* stream);

// Allows this thread to allocate and synchronise while a capture is under way.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() {
    cuda_check(cudaThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode");
  }
  ~RelaxedCaptureScope() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// A stream of `context`, which is current for as long as the stream lives. It stands in for the
// caller's stream, where most questions would end a capture.
class SideStream {
 public:
  explicit SideStream(const Context& context);
  ~SideStream();
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  [[nodiscard]] cudaStream_t get() const { return stream_; }

 private:
  RelaxedCaptureScope relaxed_;
  Context previous_ = current_context();
  cudaStream_t stream_ = nullptr;
};

}  // namespace onepass
