// Finds the largest cluster that fits. That depends on how the multiprocessors are grouped, which
// CUDA tells only about a kernel.
#include "runtime/cluster_probe.h"
#include "runtime/occupancy.h"

namespace onepass {
namespace {

__global__ void never_launched() {}

}  // namespace

int find_largest_cluster(const DeviceFacts& device, void* stream) {
  const auto fits = [&](int blocks) {
    const ClusterShape shape{
        .blocks = blocks, .threads = 128, .shared_bytes = device.block_shared_bytes};
    return occupancy(reinterpret_cast<const void*>(never_launched), shape, stream).clusters > 0;
  };
  int size = device.largest_cluster;
  while (size > 1 && !fits(size)) size /= 2;
  return size;
}

}  // namespace onepass
