#include "core/settings.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

#include "onepass/core.h"

namespace onepass {
namespace {

std::atomic<bool>& dependent_launch() {
  static std::atomic<bool> enabled{is_requested("ONEPASS_DEPENDENT_LAUNCH")};
  return enabled;
}

std::atomic<GpuLimits>& current_limits() {
  static std::atomic<GpuLimits> limits;
  return limits;
}

}  // namespace

GpuLimits gpu_limits() { return current_limits(); }

void set_gpu_limits(GpuLimits limits) { current_limits() = limits; }

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): each is read once
  return value != nullptr ? value : "";
}

bool is_requested(const char* name) { return setting(name) == "1"; }

}  // namespace onepass

void onepass_set_dependent_launch(bool enabled) { onepass::dependent_launch() = enabled; }

bool onepass_dependent_launch(void) { return onepass::dependent_launch(); }
