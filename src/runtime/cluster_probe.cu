// Finds the largest cluster that fits. That depends on how the multiprocessors are grouped, which
// CUDA tells only about a kernel.
#include "runtime/cluster_probe.h"
#include "runtime/gpu.h"
#include "runtime/occupancy.h"

namespace onepass {
namespace {

__global__ void never_launched() {}

bool fits(int blocks, void* stream) {
  constexpr int kMostOfAMultiprocessor = 200 << 10;
  const ClusterShape shape{
      .blocks = blocks, .threads = 128, .shared_bytes = kMostOfAMultiprocessor};
  return occupancy(reinterpret_cast<const void*>(never_launched), shape, stream).clusters > 0;
}

}  // namespace

int find_largest_cluster(void* stream) {
  int size = Gpu::kLargestCluster;
  while (size > 1 && !fits(size, stream)) size /= 2;
  return size;
}

}  // namespace onepass
