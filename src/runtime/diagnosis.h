// Decides whether the kernels can run on a machine, and words what went wrong on one. It makes no
// CUDA call, so every message is tested without a GPU.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/gpu.h"

namespace onepass {

struct DeviceFacts {
  int capability;  // 10 * major + minor.
  int multiprocessors;
  int block_shared_bytes;
  int multiprocessor_shared_bytes;
  int largest_cluster;  // An upper bound: CUDA tells the real one only about a kernel.
};

// What the programming guide gives for a compute capability. Throws if it is not a known one.
DeviceFacts nominal_facts(int capability, int multiprocessors);

// The bound of DeviceFacts, for any compute capability.
int largest_cluster_of(int capability);

// The part of a device that a stream has.
Gpu gpu_of(const DeviceFacts& device, int multiprocessors, int largest_cluster);

// Versions are 1000 * major + 10 * minor.
struct Machine {
  int driver;                // The latest CUDA that it supports; 0 if there is none.
  int toolkit;               // That this library was built with.
  std::vector<int> targets;  // Likewise; see targets.h.
  std::vector<DeviceFacts> devices;

  [[nodiscard]] bool has_recent_driver() const { return driver / 1000 >= toolkit / 1000; }
};

// Throws if the kernels cannot run there.
const DeviceFacts& usable_device(const Machine& machine, int device);

// Makes each Hopper pass for a GPU of the capability that `setting` names, with its own
// multiprocessors. A simulated library needs a setting, and any other refuses one.
void simulate(Machine& machine, bool is_simulated_library, std::string_view setting);

// CUDA's errors, grouped by what the caller can do about them.
enum class Cause : uint8_t { kKernelFault, kOutOfMemory, kStream, kCapture, kDriver, kOther };

// Throws "could not <action>: <CUDA's description>; <what to try>".
[[noreturn]] void report_cuda_failure(std::string_view action, std::string_view description,
                                      Cause cause);

}  // namespace onepass
