#include "device/runtime.h"

#include <vector>

#include "device/cuda_check.h"

namespace onepass {
namespace {

struct Attributes {
  Gpu gpu;
  int major;
  int minor;
};

void require_driver() {
  int driver = 0;
  cuda_check(cudaDriverGetVersion(&driver), "read the driver's version");
  if (driver == 0) throw Error(ONEPASS_UNSUPPORTED, "no NVIDIA driver is installed");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    reject("driver", concat("one for CUDA ", CUDART_VERSION / 1000, " or later"),
           concat("one for CUDA ", driver / 1000, ".", driver % 1000 / 10), ONEPASS_UNSUPPORTED);
  }
}

std::vector<Attributes> read_all_devices() {
  require_driver();
  int count = 0;
  cuda_check(cudaGetDeviceCount(&count), "count the GPUs");
  std::vector<Attributes> devices;
  for (int device = 0; device < count; ++device) {
    const auto read = [device](cudaDeviceAttr attribute) {
      int value = 0;
      cuda_check(cudaDeviceGetAttribute(&value, attribute, device), "read a GPU's attributes");
      return value;
    };
    const Gpu gpu{.multiprocessors = read(cudaDevAttrMultiProcessorCount)};
    devices.push_back(
        {gpu, read(cudaDevAttrComputeCapabilityMajor), read(cudaDevAttrComputeCapabilityMinor)});
  }
  return devices;
}

}  // namespace

Gpu describe_gpu(int device) {
  static const std::vector<Attributes> kDevices = read_all_devices();
  if (device < 0 || device >= std::ssize(kDevices)) {
    reject("device", concat("an index below ", kDevices.size()), device);
  }
  const auto& [gpu, major, minor] = kDevices[device];
  if (major != 9 || minor != 0) {
    reject("device", "a Hopper GPU (compute capability 9.0)",
           concat("compute capability ", major, ".", minor), ONEPASS_UNSUPPORTED);
  }
  return gpu;
}

int exchange_current_device(int device) {
  int previous = 0;
  cuda_check(cudaGetDevice(&previous), "read the current device");
  if (previous != device) cuda_check(cudaSetDevice(device), "select the device");
  return previous;
}

void restore_current_device(int device) noexcept { (void)cudaSetDevice(device); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda_check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(void* destination, const void* source, size_t bytes, void* stream) {
  auto* const handle = static_cast<cudaStream_t>(stream);
  cuda_check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, handle),
             "copy to the host");
  cuda_check(cudaStreamSynchronize(handle), "wait for the stream");
}

}  // namespace onepass
