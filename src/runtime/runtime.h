// What host code needs from CUDA, declared without CUDA's headers. In a build without CUDA, each
// of these throws ONEPASS_UNSUPPORTED.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "runtime/diagnosis.h"
#include "runtime/gpu.h"

namespace onepass {

// A CUDA context: a device's primary one, a green one, or one from cuCtxCreate. CUDA reuses the
// handle of a destroyed context, but never its id.
struct Context {
  void* handle;
  uint64_t id;

  auto operator<=>(const Context&) const = default;
};

// Throws if the device does not exist or the kernels were not built for it. Creates no context.
const DeviceFacts& require_gpu(int device);

// Makes the primary context of `device` current, unless one of that device's is current already.
// If it does, it returns the handle that was current, which is null in a thread that had none.
std::optional<void*> enter_device(int device);

void restore_context(void* handle) noexcept;

// Restores the thread's context, and not its device: a thread without a context counts as being on
// device 0, and selecting that device would create one there.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : previous_(enter_device(device)) {}
  ~DeviceScope() {
    if (previous_) restore_context(*previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  std::optional<void*> previous_;
};

// The rest are for use inside a DeviceScope. All but copy_to_host are safe during capture.

int current_device();
Context current_context();

// The part of the GPU that `stream` runs on, before any limits.
Gpu describe_gpu(void* stream);

bool is_capturing(void* stream);

// Waits for the stream.
void copy_to_host(void* destination, const void* source, size_t bytes, void* stream);

// Pins host memory for the life of the current context, and returns its address on the GPU.
void* map_to_gpu(void* memory, size_t bytes);

// See onepass_stream_counters.
void* lend_counters(void* stream);

}  // namespace onepass
