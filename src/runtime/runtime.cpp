#include "runtime/runtime.h"

#include "core/settings.h"
#include "runtime/cluster_probe.h"
#include "runtime/diagnosis.h"
#include "runtime/driver.h"
#include "runtime/memo.h"
#include "runtime/stream_context.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

Machine read_machine() {
  Machine machine{.toolkit = CUDART_VERSION, .targets = kTargets};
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
    const int capability =
        10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor);
    machine.devices.push_back(
        {.capability = capability,
         .multiprocessors = read(cudaDevAttrMultiProcessorCount),
         .block_shared_bytes = read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
         .multiprocessor_shared_bytes = read(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
         .largest_cluster = largest_cluster_of(capability)});
  }
  simulate(machine, ONEPASS_SIMULATED != 0, setting("ONEPASS_SIMULATE"));
  return machine;
}

const Machine& this_machine() {
  static const Machine kMachine = read_machine();
  return kMachine;
}

CUcontext current_handle() {
  CUcontext handle = nullptr;
  cuda_check(driver().ctx_get_current(&handle), "read the current context");
  return handle;
}

// cudaDeviceReset leaves a destroyed context current.
bool is_alive(CUcontext handle) {
  unsigned long long id = 0;
  return handle != nullptr && driver().ctx_get_id(handle, &id) == CUDA_SUCCESS;
}

// A device's attribute counts all of its multiprocessors, even in a green context.
int count_multiprocessors(const Context& context) {
  const SideStream side(context);
  CUgreenCtx green = nullptr;
  cuda_check(driver().stream_get_green_ctx(side.get(), &green), "find the stream's green context");
  if (green == nullptr) return require_gpu(current_device()).multiprocessors;
  CUdevResource resource{};
  cuda_check(driver().green_ctx_get_dev_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM),
             "count the green context's multiprocessors");
  return static_cast<int>(resource.sm.smCount);
}

}  // namespace

const DeviceFacts& require_gpu(int device) { return usable_device(this_machine(), device); }

std::optional<void*> enter_device(int device) {
  require_gpu(device);
  CUcontext previous = current_handle();
  if (is_alive(previous) && current_device() == device) return std::nullopt;
  cuda_check(cudaSetDevice(device), "select the device");
  return previous;
}

void restore_context(void* handle) noexcept {
  (void)driver().ctx_set_current(static_cast<CUcontext>(handle));
}

int current_device() {
  int device = 0;
  cuda_check(cudaGetDevice(&device), "read the current device");
  return device;
}

Context current_context() { return identify(current_handle()); }

Gpu describe_gpu(void* stream) {
  static Memo<Context, Gpu> known;
  const Context context = context_of(stream);
  return known.get(context, [&] {
    const DeviceFacts& facts = require_gpu(current_device());
    return gpu_of(facts, count_multiprocessors(context), find_largest_cluster(facts, stream));
  });
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cuda_check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void* map_to_gpu(void* memory, size_t bytes) {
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
