#include "device/runtime.h"

#include <atomic>
#include <vector>

#include "device/cluster_probe.h"
#include "device/cuda_check.h"
#include "device/diagnosis.h"
#include "device/relaxed_capture.h"

namespace onepass {
namespace {

Machine read_machine() {
  Machine machine{.toolkit = CUDART_VERSION};
  cuda_check(cudaDriverGetVersion(&machine.driver), "read the driver's version");
  if (!machine.has_recent_driver()) return machine;

  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorNoDevice) return machine;
  cuda_check(result, "count the GPUs");
  for (int device = 0; device < count; ++device) {
    const auto read = [device](cudaDeviceAttr attribute) {
      int value = 0;
      cuda_check(cudaDeviceGetAttribute(&value, attribute, device), "read a GPU's attributes");
      return value;
    };
    machine.devices.push_back({.major = read(cudaDevAttrComputeCapabilityMajor),
                               .minor = read(cudaDevAttrComputeCapabilityMinor),
                               .multiprocessors = read(cudaDevAttrMultiProcessorCount)});
  }
  return machine;
}

const Machine& this_machine() {
  static const Machine kMachine = read_machine();
  return kMachine;
}

}  // namespace

void require_gpu(int device) { usable_device(this_machine(), device); }

Gpu describe_gpu(int device) {
  const DeviceFacts& facts = usable_device(this_machine(), device);
  // The probe needs a context, so it waits until a device is used.
  static std::vector<std::atomic<int>> largest_clusters(this_machine().devices.size());
  std::atomic<int>& largest_cluster = largest_clusters[device];
  if (largest_cluster == 0) {
    const DeviceScope scope(device);
    largest_cluster = find_largest_cluster();
  }
  return usable_gpu(facts, largest_cluster);
}

int current_device() {
  int device = 0;
  cuda_check(cudaGetDevice(&device), "read the current device");
  return device;
}

int exchange_current_device(int device) {
  const int previous = current_device();
  if (previous != device) cuda_check(cudaSetDevice(device), "select the device");
  return previous;
}

void restore_current_device(int device) noexcept { (void)cudaSetDevice(device); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda_check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void* map_to_gpus(void* memory, size_t bytes) {
  const RelaxedCaptureScope relaxed;
  cuda_check(cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
             "pin host memory");
  void* mapped = nullptr;
  cuda_check(cudaHostGetDevicePointer(&mapped, memory, 0), "map host memory");
  return mapped;
}

void copy_to_host(void* destination, const void* source, size_t bytes, void* stream) {
  auto* const handle = static_cast<cudaStream_t>(stream);
  cuda_check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, handle),
             "copy to the host");
  cuda_check(cudaStreamSynchronize(handle), "wait for the stream");
}

}  // namespace onepass
