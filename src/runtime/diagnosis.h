// Decides whether the kernels can run on a machine, and words what went wrong on one. It makes no
// CUDA call, so every message is tested without a GPU.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace onepass {

struct DeviceFacts {
  int major;  // Of the compute capability.
  int minor;
  int multiprocessors;
  int block_shared_bytes;
  int multiprocessor_shared_bytes;
};

// Versions are 1000 * major + 10 * minor.
struct Machine {
  int driver;   // The latest CUDA that it supports; 0 if there is none.
  int toolkit;  // That this library was built with.
  std::vector<DeviceFacts> devices;

  [[nodiscard]] bool has_recent_driver() const { return driver / 1000 >= toolkit / 1000; }
};

// Throws if the kernels cannot run there.
const DeviceFacts& usable_device(const Machine& machine, int device);

// CUDA's errors, grouped by what the caller can do about them.
enum class Cause : uint8_t { kKernelFault, kOutOfMemory, kStream, kCapture, kDriver, kOther };

// Throws "could not <action>: <CUDA's description>; <what to try>".
[[noreturn]] void report_cuda_failure(std::string_view action, std::string_view description,
                                      Cause cause);

}  // namespace onepass
