// Thread indices, shuffles, barriers, and reductions and scans in a fixed order.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/portable.h"

namespace onepass {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Index arithmetic here is signed. Knowing the sign lets the compiler divide by shifting.
__device__ inline int not_negative(unsigned value) {
  const auto result = static_cast<int>(value);
  __builtin_assume(result >= 0);
  return result;
}

// Hides where a value came from, so that the compiler cannot rearrange the arithmetic around it.
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline uint64_t opaque(uint64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

__device__ inline void pause(uint32_t cycles) {
  const auto now = [] { return static_cast<uint32_t>(clock()); };
  for (const uint32_t start = now(); now() - start < cycles;) __nanosleep(40);
}

__device__ inline int thread_index() { return not_negative(threadIdx.x); }
__device__ inline int block_index() { return not_negative(blockIdx.x); }
__device__ inline int block_size() { return not_negative(blockDim.x); }
__device__ inline int lane_index() { return thread_index() % kWarpSize; }
__device__ inline int warp_index() { return thread_index() / kWarpSize; }

// What is worked out from this stays where it is, rather than leave its loop and be spilled.
__device__ inline int late_lane_index() { return not_negative(opaque(lane_index())); }

template <typename Number>
__device__ Number from_lane(Number value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// A value that is equal across the warp, in a form that the compiler knows to be so.
__device__ inline int uniform(int value) { return from_lane(value, 0); }

__device__ inline int uniform_warp_index() { return not_negative(uniform(warp_index())); }

// Combines `value` over the lanes that differ only in the bits from kLow up to kHigh, which are
// powers of two. All of them get the result.
template <int kHigh, int kLow = 1, typename T, typename Combine>
__device__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = kLow; bit < kHigh; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kHigh, int kLow = 1>
__device__ float sum_lanes(float value) {
  return reduce_lanes<kHigh, kLow>(value, [](float a, float b) { return a + b; });
}

template <int kHigh, int kLow = 1>
__device__ float max_lanes(float value) {
  return reduce_lanes<kHigh, kLow>(value, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline int sum_warp(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, static_cast<unsigned>(value)));
}

__device__ inline int64_t sum_warp(int64_t value) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

__device__ inline int min_warp(int value) { return __reduce_min_sync(kAllLanes, value); }
__device__ inline int max_warp(int value) { return __reduce_max_sync(kAllLanes, value); }

template <typename T>
__device__ T* pointer_from_lane(T* pointer, int lane) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane));
}

// Bit l is lane l's condition.
__device__ inline uint32_t ballot(bool condition) {
  return __ballot_sync(kAllLanes, static_cast<int>(condition));
}

__device__ inline bool any_lane(bool condition) {
  return __any_sync(kAllLanes, static_cast<int>(condition)) != 0;
}

// Also a barrier for the block.
__device__ inline bool any_thread(bool condition) {
  return __syncthreads_or(static_cast<int>(condition)) != 0;
}

// Removes the lowest set bit, and returns its place.
__device__ inline int pop_lowest_bit(uint32_t& bits) {
  const int place = __ffs(static_cast<int>(bits)) - 1;
  bits &= bits - 1;
  return place;
}

struct PrefixSum {
  int before;  // The sum over all earlier threads.
  int total;
};

// Over this lane and those before it.
__device__ inline int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

__device__ inline PrefixSum warp_prefix_sum(int value) {
  return {running_sum(value) - value, sum_warp(value)};
}

// Over `warps` warps, which meet in sync(). `scratch` has an element for each, and may be reused
// after their next barrier.
template <typename Sync>
__device__ PrefixSum prefix_sum(int value, int warp, int warps, int* scratch, Sync sync) {
  const int lane = lane_index();
  const int inclusive = running_sum(value);
  if (lane == kWarpSize - 1) scratch[warp] = inclusive;
  sync();
  const int warp_total = lane < warps ? scratch[lane] : 0;
  const int earlier_warps = sum_warp(lane < warp ? warp_total : 0);
  return {earlier_warps + inclusive - value, sum_warp(warp_total)};
}

__device__ inline PrefixSum block_prefix_sum(int value, int* scratch) {
  return prefix_sum(value, warp_index(), block_size() / kWarpSize, scratch,
                    [] { __syncthreads(); });
}

// A named barrier for the kWarps warps of the block that give the same `id`, which is below 15.
template <int kWarps>
__device__ void named_barrier_sync(int id) {
  if constexpr (kWarps == 1) {
    __syncwarp();
  } else {
    asm volatile("bar.sync %0, %1;" ::"r"(id + 1), "n"(kWarps * kWarpSize) : "memory");
  }
}

// The same for a number of warps that is known only at run time.
__device__ inline void named_barrier_sync(int id, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(id + 1), "r"(warps * kWarpSize) : "memory");
}

// Counts this warp in at such a barrier, without waiting there.
template <int kWarps>
__device__ void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id + 1), "n"(kWarps * kWarpSize) : "memory");
}

// Also such a barrier.
template <int kWarps>
__device__ bool named_barrier_any(int id, bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(static_cast<uint32_t>(condition)), "r"(id + 1), "n"(kWarps * kWarpSize)
      : "memory");
  return any != 0;
}

}  // namespace onepass
