#include "runtime/cuda_check.h"

#include "runtime/diagnosis.h"

namespace onepass {
namespace {

Cause cause_of(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
      return Cause::kKernelFault;
    case cudaErrorMemoryAllocation:
      return Cause::kOutOfMemory;
    case cudaErrorContextIsDestroyed:
    case cudaErrorInvalidResourceHandle:
      return Cause::kStream;
    case cudaErrorStreamCaptureImplicit:
    case cudaErrorStreamCaptureInvalidated:
    case cudaErrorStreamCaptureUnsupported:
      return Cause::kCapture;
    case cudaErrorCompatNotSupportedOnDevice:
    case cudaErrorInitializationError:
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
    case cudaErrorSystemNotReady:
      return Cause::kDriver;
    default:
      return Cause::kOther;
  }
}

}  // namespace

void throw_cuda_error(cudaError_t error, std::string_view action) {
  (void)cudaGetLastError();  // Reported here, so it must not surface again in a later call.
  report_cuda_failure(action, cudaGetErrorString(error), cause_of(error));
}

}  // namespace onepass
