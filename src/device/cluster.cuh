// Thread-block clusters: reading a neighbour's shared memory. A plain launch is a cluster of one,
// which is all that there is before sm_90.
//
// Every thread of the cluster goes through these steps in order:
//
//   write own shared memory;  publish_to_cluster();  read anyone's;  finish_cluster_reads();
//   wait_for_cluster_reads();  overwrite own shared memory, or exit
#pragma once

#include <cstdint>

#include "device/arch.cuh"
#include "device/shared_memory.cuh"

namespace onepass {

// Whether a cluster can have more than one block.
inline constexpr bool kHasClusters = kHasSm90;

__device__ inline int cluster_rank() {
  if constexpr (kHasSm90) {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
  } else {
    return 0;
  }
}

__device__ inline int cluster_size() {
  if constexpr (kHasSm90) {
    int size;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    return size;
  } else {
    return 1;
  }
}

__device__ inline int cluster_index() {
  if constexpr (kHasSm90) {
    int index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
  } else {
    return static_cast<int>(blockIdx.x);
  }
}

// Whether the instruction set has clusters of that many blocks, of up to 8.
__device__ inline bool can_form_cluster(int blocks) { return kHasSm90 || blocks == 1; }

// The two sides of a barrier across blocks. They cover shared memory only: a barrier's default
// fences would also wait for all of the thread's global stores.
__device__ inline void release_shared_memory() {
  if constexpr (kHasSm90)
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

__device__ inline void acquire_shared_memory() {
  if constexpr (kHasSm90)
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// The cluster's barrier. Before sm_90 the block's takes its place, and a thread arrives only as it
// waits. So between the two it must not depend on another thread's having passed the barrier.
__device__ inline void arrive_at_cluster() {
  if constexpr (kHasSm90) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void wait_for_cluster() {
  if constexpr (kHasSm90) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
  } else {
    asm volatile("barrier.sync 0;" ::: "memory");
  }
}

// The halves of publish_to_cluster(), for a thread that has other work in between.
__device__ inline void start_publishing() {
  release_shared_memory();
  arrive_at_cluster();
}

__device__ inline void finish_publishing() {
  wait_for_cluster();
  acquire_shared_memory();
}

__device__ inline void publish_to_cluster() {
  start_publishing();
  finish_publishing();
}

// The values that were read must have been used by now.
__device__ inline void finish_cluster_reads() { arrive_at_cluster(); }

__device__ inline void wait_for_cluster_reads() { wait_for_cluster(); }

// For blocks that also write to each other: waits until that has all landed. They must before they
// exit.
__device__ inline void sync_cluster() {
  __syncwarp();
  if constexpr (kHasSm90) asm volatile("barrier.cluster.arrive.release;" ::: "memory");
  wait_for_cluster();
}

// An address in the shared memory of any block of the cluster.
class ClusterAddress {
 public:
  // The place in block `rank` that `local` is in this one.
  __device__ ClusterAddress(SharedAddress local, [[maybe_unused]] int rank) : address_(local) {
    if constexpr (kHasSm90)
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address_) : "r"(local), "r"(rank));
  }

  [[nodiscard]] __device__ uint32_t value() const { return address_; }

  [[nodiscard]] __device__ float load_float() const { return float_of(load_int()); }

  [[nodiscard]] __device__ int load_int() const {
    int value;
    if constexpr (kHasSm90) {
      asm volatile("ld.shared::cluster.s32 %0, [%1];" : "=r"(value) : "r"(address_) : "memory");
    } else {
      value = static_cast<int>(load_shared_word(address_));
    }
    return value;
  }

  [[nodiscard]] __device__ float2 load_float2(uint32_t offset) const {
    float2 value;
    if constexpr (kHasSm90) {
      asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];"
                   : "=f"(value.x), "=f"(value.y)
                   : "r"(address_ + offset)
                   : "memory");
    } else {
      const auto words = load_shared_words<uint2>(address_ + offset);
      value = {float_of(words.x), float_of(words.y)};
    }
    return value;
  }

  [[nodiscard]] __device__ int2 load_int2() const {
    const float2 both = load_float2(0);
    return {static_cast<int>(bits_of(both.x)), static_cast<int>(bits_of(both.y))};
  }

  [[nodiscard]] __device__ float4 load_float4(uint32_t offset) const {
    float4 value;
    if constexpr (kHasSm90) {
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                   : "r"(address_ + offset)
                   : "memory");
    } else {
      const auto words = load_shared_words<uint4>(address_ + offset);
      value = {float_of(words.x), float_of(words.y), float_of(words.z), float_of(words.w)};
    }
    return value;
  }

  [[nodiscard]] __device__ uint4 load_words(uint32_t offset) const {
    const float4 all = load_float4(offset);
    return {bits_of(all.x), bits_of(all.y), bits_of(all.z), bits_of(all.w)};
  }

 private:
  uint32_t address_;
};

}  // namespace onepass
