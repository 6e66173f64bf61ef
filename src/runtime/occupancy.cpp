#include "runtime/occupancy.h"

#include <tuple>
#include <utility>
#include <variant>

#include "runtime/memo.h"
#include "runtime/stream_context.h"

namespace onepass {
namespace {

// The driver then holds a simulated GPU to its limit too, static shared memory included.
void lift_limits(const void* kernel) {
  const DeviceFacts& device = require_gpu(current_device());
  cudaFuncAttributes attributes{};
  cuda_check(cudaFuncGetAttributes(&attributes, kernel), "load the kernel");
  cuda_check(cudaFuncSetAttribute(
                 kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                 device.block_shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
             "allow the kernel's shared memory");
  if (device.largest_cluster == 1) return;
  cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
             "allow the kernel's cluster size");
}

Occupancy find_occupancy(const void* kernel, const ClusterShape& shape, const Context& context) {
  const SideStream side(context);
  allow_large_launches(kernel);
  Occupancy found{};
  cuda_check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&found.blocks_per_multiprocessor, kernel,
                                                           shape.threads, shape.shared_bytes),
             "count the blocks that fit");

  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(shape.blocks), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = side.get(),
                                  .attrs = &cluster,
                                  .numAttrs = 1};
  const cudaError_t result = cudaOccupancyMaxActiveClusters(&found.clusters, kernel, &config);
  if (result == cudaErrorInvalidClusterSize) {
    (void)cudaGetLastError();
    found.clusters = 0;
  } else {
    cuda_check(result, "count the clusters that fit");
  }
  return found;
}

}  // namespace

void allow_large_launches(const void* kernel) {
  static Memo<std::pair<const void*, Context>, std::monostate> lifted;
  lifted.get({kernel, current_context()}, [kernel] {
    lift_limits(kernel);
    return std::monostate();
  });
}

Occupancy occupancy(const void* kernel, const ClusterShape& shape, void* stream) {
  static Memo<std::tuple<const void*, ClusterShape, Context>, Occupancy> known;
  const Context context = context_of(stream);
  return known.get({kernel, shape, context},
                   [&] { return find_occupancy(kernel, shape, context); });
}

}  // namespace onepass
