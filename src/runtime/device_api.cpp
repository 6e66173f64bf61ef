// The C functions that concern a device rather than an operation.
#include "core/error.h"
#include "core/settings.h"
#include "onepass/core.h"
#include "runtime/bad_value_log.h"
#include "runtime/runtime.h"

onepass_status onepass_check_device(onepass_device device) {
  return onepass::guarded("check_device", [&] {
    if (device.backend == ONEPASS_CUDA) {
      onepass::require_gpu(device.index);
    } else if (device.backend != ONEPASS_CPU) {
      onepass::reject("device", "a onepass_backend", device.backend);
    }
  });
}

onepass_status onepass_compute_capability(onepass_device device, int32_t* capability) {
  return onepass::guarded("compute_capability", [&] {
    if (capability == nullptr) onepass::reject("capability", "a place for the result", "null");
    if (device.backend != ONEPASS_CUDA) onepass::reject("device", "ONEPASS_CUDA", device.backend);
    *capability = onepass::require_gpu(device.index).capability;
  });
}

onepass_status onepass_check_bad_values(onepass_device device) {
  return onepass::guarded("check_bad_values", [&] {
    if (device.backend == ONEPASS_CPU) return;
    if (device.backend != ONEPASS_CUDA)
      onepass::reject("device", "a onepass_backend", device.backend);
    onepass::require_gpu(device.index);
    onepass::raise_bad_value(device.index);
  });
}

onepass_status onepass_stream_counters(onepass_device device, void* stream, void** counters) {
  return onepass::guarded("stream_counters", [&] {
    if (counters == nullptr) onepass::reject("counters", "a place for the result", "null");
    if (device.backend != ONEPASS_CUDA) onepass::reject("device", "ONEPASS_CUDA", device.backend);
    const onepass::DeviceScope scope(device.index);
    *counters = onepass::lend_counters(stream);
  });
}

onepass_status onepass_set_gpu_limits(int32_t multiprocessors, int32_t cluster_size) {
  return onepass::guarded("set_gpu_limits", [&] {
    if (multiprocessors < 0) onepass::reject("multiprocessors", "0 or more", multiprocessors);
    if (cluster_size < 0) onepass::reject("cluster_size", "0 or more", cluster_size);
    onepass::set_gpu_limits({.multiprocessors = multiprocessors, .cluster_size = cluster_size});
  });
}

void onepass_gpu_limits(int32_t* multiprocessors, int32_t* cluster_size) {
  const onepass::GpuLimits limits = onepass::gpu_limits();
  if (multiprocessors != nullptr) *multiprocessors = limits.multiprocessors;
  if (cluster_size != nullptr) *cluster_size = limits.cluster_size;
}
