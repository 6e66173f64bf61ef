#pragma once

#include "device/cuda_check.h"

namespace onepass {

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

}  // namespace onepass
