// The prefill kernel's configuration: its warps, its work tiles and its shared memory.
// prefill_sm90a.cuh has the kernel and the table of its barriers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/gqa/prefill_scheduler.cuh"
#include "ops/attention/gqa/prefill_work_tile.cuh"

namespace onepass {

// The consumer warpgroups come first in the block, and the producer warpgroup last.
inline constexpr int kConsumerWarps = PrefillShape::kConsumerWarpgroups * kWarpgroupWarps;
inline constexpr int kPrefillWarps = kConsumerWarps + kWarpgroupWarps;
static_assert(PrefillShape::kThreads == kPrefillWarps * kWarpSize);

// Named barriers 0 and 1 are the consumer warpgroups' own.
inline constexpr int kAllConsumersBarrier = PrefillShape::kConsumerWarpgroups;
inline constexpr int kFirstPingPongBarrier = kAllConsumersBarrier + 1;
inline constexpr int kClaimBarrier = kFirstPingPongBarrier + PrefillShape::kConsumerWarpgroups;
inline constexpr int kShareBarrier = kClaimBarrier + 1;
inline constexpr int kFirstLoadBarrier = kShareBarrier + 1;

template <typename Variant>
struct PrefillSharedMemory;

// What the kernel is compiled for, in the form that prefill_work_tile.cuh asks.
template <typename Activation, int kHeadSize, bool kHas8BitCache>
struct PrefillVariant {
  using T = Activation;
  using Smem = PrefillSharedMemory<PrefillVariant>;
  static constexpr int kSize = kHeadSize;
  static constexpr bool kQuantized = kHas8BitCache;
  static constexpr bool kTakesScales = kQuantized;

  // The type of the wgmma operands. Dequantising to float16 takes a quarter of the instructions
  // that bfloat16 would.
  using Element = std::conditional_t<kQuantized, Float16, T>;
};

// Q and the K and V tiles are swizzled matrices, as swizzle.cuh describes.
template <typename Variant>
struct PrefillSharedMemory {
  static constexpr int kSize = Variant::kSize;
  static constexpr PrefillShape kShape{kSize};
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys();
  static constexpr int kChannels = kShape.channels();
  static constexpr int kPanels = kSize / kPanelChannels;
  static constexpr int kQueryPanelBytes = kRows * 128;
  static constexpr int kKeyPanelBytes = kKeys * 128;
  static constexpr int kTileBytes = kPanels * kKeyPanelBytes;
  static constexpr int kTiles = kShape.tile_buffers();
  static constexpr int kBuffers = kShape.ring_buffers(Variant::kQuantized);
  static constexpr int kWorkStages = PrefillShape::kWorkStages;

  // The epilogue reuses this buffer for the output.
  std::array<std::byte, size_t{kPanels} * kQueryPanelBytes> queries;

  // The first kBuffers are a ring, which K and V tiles enter in turn. With an 8-bit cache, one more
  // holds the rows that wait to be dequantised.
  std::array<std::array<std::byte, kTileBytes>, kTiles> tiles;

  std::array<uint64_t, kBuffers> kv_full;
  std::array<uint64_t, kBuffers> kv_empty;
  std::array<uint64_t, PrefillShape::kLandingBarriers> landed;
  std::array<uint64_t, kWorkStages> work_full;
  std::array<uint64_t, kWorkStages> work_empty;
  std::array<PrefillWorkTile, kWorkStages> work_tiles;
  PrefillSchedulerState scheduler;
  std::array<int, 2> claimed_shares;      // Of the append, in turn.
  std::array<float, kRows> query_scales;  // These undo the scaling of Q into float16's range.

  __device__ static PrefillSharedMemory& get() { return *dynamic_shared<PrefillSharedMemory>(); }

  __device__ static SharedAddress tile(int buffer) {
    return shared_address(&get().tiles) + buffer * kTileBytes;
  }

  __device__ static PipelineBarriers full() { return PipelineBarriers(get().kv_full); }
  __device__ static PipelineBarriers empty() { return PipelineBarriers(get().kv_empty); }

  // A block's work tiles are indexed from 0, and take the stages in turn. The scheduler posts each.
  // Every warp of the block waits for it, and releases it.

  __device__ static PrefillWorkTile& work_tile(uint32_t index) {
    return get().work_tiles[index % kWorkStages];
  }

  __device__ static void wait_for_release(uint32_t index) {
    barrier_of(get().work_empty, index).wait(phase_of(index));
  }

  // The stage's previous work tile must have been released.
  __device__ static void post_work(uint32_t index, const PrefillWorkTile& work) {
    if (lane_index() == 0) work_tile(index) = work;
    __syncwarp();
    barrier_of(get().work_full, index).arrive_if(lane_index() == 0);
  }

  __device__ static const PrefillWorkTile& wait_for_work(uint32_t index) {
    barrier_of(get().work_full, index).wait(phase_of(index));
    return work_tile(index);
  }

  __device__ static void release_work(uint32_t index) {
    __syncwarp();
    barrier_of(get().work_empty, index).arrive_if(lane_index() == 0);
  }

 private:
  __device__ static Mbarrier barrier_of(const std::array<uint64_t, kWorkStages>& words,
                                        uint32_t index) {
    return PipelineBarriers(words)[static_cast<int>(index % kWorkStages)];
  }

  __device__ static int phase_of(uint32_t index) {
    return static_cast<int>(index / kWorkStages % 2);
  }
};

}  // namespace onepass
