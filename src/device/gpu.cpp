#include "device/gpu.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/settings.h"

namespace onepass {

int Gpu::require_cluster(int blocks) const {
  if (blocks > hardware_cluster) {
    reject("stream", concat("room for a cluster of ", blocks, " thread blocks"),
           concat("room for ", hardware_cluster), ONEPASS_UNSUPPORTED);
  }
  return blocks;
}

Gpu Gpu::limited() const {
  const auto within = [](int value, int limit) {
    return limit > 0 ? std::min(value, limit) : value;
  };
  const GpuLimits limits = gpu_limits();
  const int count = within(multiprocessors, limits.multiprocessors);
  const int cluster = std::min(within(largest_cluster, limits.cluster_size), count);
  return {.multiprocessors = count,
          .largest_cluster = static_cast<int>(std::bit_floor<unsigned>(cluster)),
          .hardware_cluster = hardware_cluster};
}

}  // namespace onepass
