// Barriers in shared memory, which count threads' arrivals and the bytes of asynchronous copies.
#pragma once

#include <array>
#include <cstdint>

#include "device/cluster.cuh"
#include "device/elect.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"

namespace onepass {

// racecheck takes an arrival to order only that thread's accesses, even after __syncwarp(). So in
// the build for it, each arrival counts once for every lane, and all lanes share in their warp's.
#ifdef ONEPASS_RACECHECK
inline constexpr bool kAllLanesArrive = true;
#else
inline constexpr bool kAllLanesArrive = false;
#endif

// Shows this thread's newly initialised barriers to TMA.
__device__ inline void fence_barrier_initialization() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The whole block calls this, and synchronises before it uses the barriers that body() initialises.
// One thread does them all: lanes with a barrier each would take turns, with a fence for each turn,
// under predicates that racecheck ignores.
template <typename Body>
__device__ void set_up_barriers(Body body) {
  if (uniform_warp_index() != 0 || !elect_one()) return;
  body();
  fence_barrier_initialization();
}

// Eight bytes of shared memory. A phase ends once all its arrivals and their bytes are in.
struct Mbarrier {
  SharedAddress address;

  __device__ void initialize(int arrivals) const {
    if constexpr (kAllLanesArrive) arrivals *= kWarpSize;
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    stand_in_for_other_lanes();
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // The whole warp calls this, and at most one lane arrives. A branch in its place would make the
  // compiler wait for any wgmma in flight.
  __device__ void arrive_if(bool condition) const {
    if constexpr (kAllLanesArrive) condition = any_lane(condition);
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
            address),
        "r"(static_cast<uint32_t>(condition))
        : "memory");
  }

  // Arrives once this thread's asynchronous copies so far are complete.
  __device__ void arrive_after_copies() const {
    stand_in_for_other_lanes();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    stand_in_for_other_lanes();
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // `phase` is the lowest bit of the phase's number. Waiting again returns at once.
  __device__ void wait(int phase) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(address),
        "r"(phase)
        : "memory");
  }

 private:
  __device__ void stand_in_for_other_lanes() const {
    if constexpr (kAllLanesArrive) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(address), "n"(kWarpSize - 1)
                   : "memory");
    }
  }
};

// The Mbarrier of any block of the cluster. Arriving orders no memory access by itself.
struct RemoteMbarrier {
  ClusterAddress address;

  __device__ RemoteMbarrier(Mbarrier local, int rank) : address(local.address, rank) {}

  // The whole warp calls this. Its lanes may have different barriers.
  __device__ void arrive_if(bool condition) const {
    if constexpr (kAllLanesArrive) {
      for (uint32_t lanes = ballot(condition); lanes != 0;)
        arrive_at<1>(from_lane(address.value(), pop_lowest_bit(lanes)), true);
    } else {
      arrive_at<1>(address.value(), condition);
    }
  }

  __device__ void arrive_expecting(int bytes) const {
    if constexpr (kAllLanesArrive) arrive_at<kWarpSize - 1>(address.value(), true);
    asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     address.value()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives, and stores a word in the barrier's block that those who wait for it will see.
  __device__ void arrive_with_word(ClusterAddress destination, uint32_t word) const {
    arrive_expecting(sizeof(word));
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            destination.value()),
        "r"(word), "r"(address.value())
        : "memory");
  }

  // Stores four floats in the barrier's block, and counts their bytes at it without arriving.
  __device__ void store_if(bool condition, ClusterAddress destination,
                           const std::array<float, 4>& values) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
        " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5]; }" ::"r"(destination.value()),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(address.value()),
        "r"(static_cast<uint32_t>(condition))
        : "memory");
  }

 private:
  template <int kCount>
  __device__ static void arrive_at(uint32_t barrier, bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0;"
        " @p mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0], %2; }" ::"r"(barrier),
        "r"(static_cast<uint32_t>(condition)), "n"(kCount)
        : "memory");
  }
};

}  // namespace onepass
