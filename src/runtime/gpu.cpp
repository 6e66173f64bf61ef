#include "runtime/gpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "core/error.h"
#include "core/settings.h"

namespace onepass {
namespace {

const char* name_of(Arch arch) {
  constexpr std::array kNames{"sm_80", "sm_90", "sm_90a"};
  return kNames.at(static_cast<size_t>(arch));
}

}  // namespace

int Gpu::require_cluster(int blocks) const {
  if (blocks > hardware_cluster) {
    reject("stream", concat("room for a cluster of ", blocks, " thread blocks"),
           concat("room for ", hardware_cluster), ONEPASS_UNSUPPORTED);
  }
  return blocks;
}

Launch Gpu::accept(const LaunchShape& shape) const {
  if (shape.arch > arch) {
    reject("device", concat("the instructions of ", name_of(shape.arch)),
           concat("those of ", name_of(arch)), ONEPASS_UNSUPPORTED);
  }
  if (shape.shared_bytes > block_shared_bytes) {
    reject("device", concat(shape.shared_bytes, " bytes of shared memory for a thread block"),
           block_shared_bytes, ONEPASS_UNSUPPORTED);
  }
  if (shape.blocks > INT32_MAX)
    reject("device", "work for fewer than 2^31 thread blocks", shape.blocks, ONEPASS_UNSUPPORTED);
  require_cluster(shape.cluster_size);

  // Code for sm_80 does not wait for the previous kernel, so it must not start before that ends.
  return {shape, arch >= Arch::kSm90 && (shape.overlaps_previous || onepass_dependent_launch())};
}

Gpu Gpu::limited() const {
  const auto within = [](int value, int limit) {
    return limit > 0 ? std::min(value, limit) : value;
  };
  const GpuLimits limits = gpu_limits();
  Gpu gpu = *this;
  gpu.multiprocessors = within(multiprocessors, limits.multiprocessors);
  const int cluster = std::min(within(largest_cluster, limits.cluster_size), gpu.multiprocessors);
  gpu.largest_cluster = static_cast<int>(std::bit_floor<unsigned>(cluster));
  return gpu;
}

}  // namespace onepass
