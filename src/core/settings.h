// The process's switches.
#pragma once

#include <string_view>

namespace onepass {

// The value of an environment variable, or nothing.
std::string_view setting(const char* name);

// Whether the environment variable `name` is 1.
bool is_requested(const char* name);

// See onepass_set_gpu_limits. Zero is no limit.
struct alignas(8) GpuLimits {
  int multiprocessors;
  int cluster_size;
};

GpuLimits gpu_limits();
void set_gpu_limits(GpuLimits limits);

}  // namespace onepass
