// Thread-block clusters: reading a neighbour's shared memory. A plain launch is a cluster of one.
//
// Every thread of the cluster goes through these steps in order:
//
//   write own shared memory;  publish_to_cluster();  read anyone's;  finish_cluster_reads();
//   wait_for_cluster_reads();  overwrite own shared memory, or exit
#pragma once

#include <cuda_runtime.h>

namespace onepass {

// The fences cover shared memory only. The barrier's default ones would also wait for all of the
// thread's global stores.
__device__ inline void publish_to_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed;"
      "barrier.cluster.wait;"
      "fence.acquire.sync_restrict::shared::cluster.cluster;" ::
          : "memory");
}

// The values that were read must have been used by now.
__device__ inline void finish_cluster_reads() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void wait_for_cluster_reads() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// The same place as `local` in the shared memory of the cluster's block `rank`.
template <typename T>
__device__ const T* in_cluster_block(const T* local, int rank) {
  const T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

}  // namespace onepass
