// What host code needs from CUDA, declared without CUDA's headers. In a build without CUDA, each
// of these throws ONEPASS_UNSUPPORTED.
#pragma once

#include <cstddef>

namespace onepass {

// The properties that plans depend on.
struct Gpu {
  static constexpr int kPortableCluster = 8;  // Any plan may count on clusters this large.
  static constexpr int kLargestCluster = 16;

  int multiprocessors;

  // In blocks that each fill a multiprocessor. A power of two.
  int largest_cluster = kLargestCluster;
};

// Throws if the device does not exist or the kernels were not built for it. Creates no context.
void require_gpu(int device);

// Also throws if it is too small.
Gpu describe_gpu(int device);

int current_device();

// Makes `device` current, and returns the device that was.
int exchange_current_device(int device);

// Undoes exchange_current_device.
void restore_current_device(int device) noexcept;

class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device), previous_(exchange_current_device(device)) {}
  ~DeviceScope() {
    if (previous_ != device_) restore_current_device(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_;
  int previous_;
};

bool is_capturing(void* stream);

// Waits for the stream.
void copy_to_host(void* destination, const void* source, size_t bytes, void* stream);

// Pins host memory for good, and returns its address on the GPUs. Safe during capture.
void* map_to_gpus(void* memory, size_t bytes);

// See onepass_stream_counters.
void* lend_counters(int device, void* stream);

}  // namespace onepass
