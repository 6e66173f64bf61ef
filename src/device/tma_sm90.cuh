// Copies by the tensor memory accelerator (TMA).
//
// A load into the block's own memory must say shared::cta. For sm_120, ptxas turns the cluster form
// into a call of the driver, whose stack takes gigabytes of the GPU's memory.
#pragma once

#include <array>
#include <cstdint>

#include "device/bulk_prefetch.cuh"
#include "device/cluster.cuh"
#include "device/mbarrier_sm90.cuh"
#include "device/shared_memory.cuh"
#include "runtime/tensor_map.h"

namespace onepass {

// Orders ordinary shared-memory stores that this thread has made or seen before later TMA copies
// and wgmma products, which reach that memory by another path.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Copies from this block's shared memory to that of the barrier's block. Both addresses and the
// size are multiples of 16.
__device__ inline void bulk_copy_to_cluster(ClusterAddress destination, SharedAddress source,
                                            int bytes, RemoteMbarrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(destination.value()),
      "r"(source), "r"(bytes), "r"(barrier.address.value())
      : "memory");
}

// Returns once this thread's later bulk copies would read what it has stored.
__device__ inline void bulk_store(void* destination, SharedAddress source, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      " cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(destination),
      "r"(source), "r"(bytes)
      : "memory");
}

// Both addresses and the size are multiples of 16.
__device__ inline void bulk_load(SharedAddress destination, const void* source, int bytes,
                                 Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Copies to the same place, and barrier, in each of the cluster's first kBlocks blocks.
template <int kBlocks>
__device__ void bulk_load_multicast(SharedAddress destination, const void* source, int bytes,
                                    Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address), "h"(static_cast<uint16_t>((1 << kBlocks) - 1))
      : "memory");
}

// The first element of a box, from the slowest axis to the fastest.
using TmaCoordinates = std::array<int, 4>;

__device__ inline void tma_load(SharedAddress destination, const CUtensorMap& map,
                                const TmaCoordinates& corner, Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
      "l"(&map), "r"(corner[3]), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]),
      "r"(barrier.address)
      : "memory");
}

__device__ inline void tma_load(SharedAddress destination, const CUtensorMap& map,
                                const TmaCoordinates& corner, Mbarrier barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner[3]), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]),
      "r"(barrier.address), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Loads a box to the same place, and barrier, in each block of a cluster of kBlocks.
template <int kBlocks>
__device__ void tma_load_multicast(SharedAddress destination, const CUtensorMap& map,
                                   const TmaCoordinates& corner, Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner[3]), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]),
      "r"(barrier.address), "h"(static_cast<uint16_t>((1 << kBlocks) - 1))
      : "memory");
}

template <int kBlocks>
__device__ void tma_load_multicast(SharedAddress destination, const CUtensorMap& map,
                                   const TmaCoordinates& corner, Mbarrier barrier,
                                   L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(destination),
      "l"(&map), "r"(corner[3]), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]),
      "r"(barrier.address), "h"(static_cast<uint16_t>((1 << kBlocks) - 1)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// What lies outside the tensor is left out.
__device__ inline void tma_store(const CUtensorMap& map, const TmaCoordinates& corner,
                                 SharedAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(corner[3]), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]), "r"(source)
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ inline void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void tma_prefetch(const CUtensorMap& map, const TmaCoordinates& corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner[3]), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace onepass
