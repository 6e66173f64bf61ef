// The configuration of the prefill kernel for GPUs without wgmma. prefill_sm80.cu has the kernel.
#pragma once

#include <array>
#include <cstddef>

#include "device/shared_memory.cuh"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/gqa/prefill_scheduler.cuh"
#include "ops/attention/gqa/prefill_work_tile.cuh"

namespace onepass {

// Keys of a work tile, counted from its first.
struct WarpKeys {
  SlotRange seen;      // By any of the warp's rows.
  SlotRange unmasked;  // By all of them.
};

// Q and the K and V tiles are swizzled matrices, as swizzle.cuh describes.
template <int kSize>
struct MmaPrefillSharedMemory {
  static constexpr MmaPrefillShape kShape{kSize};
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys();
  static constexpr int kChannels = kShape.channels();
  static constexpr int kPanels = kSize / kPanelChannels;
  static constexpr int kQueryPanelBytes = kRows * 128;
  static constexpr int kKeyPanelBytes = kKeys * 128;
  static constexpr int kTileBytes = kPanels * kKeyPanelBytes;

  // The epilogue reuses this buffer for the output.
  std::array<std::byte, size_t{kPanels} * kQueryPanelBytes> queries;

  std::array<std::array<std::byte, kTileBytes>, 2> tiles;  // By Operand.

  // Where a step's rows of K, and then of V, lie in the cache. Steps take the two tables in turn.
  std::array<std::array<const std::byte*, size_t{2} * kKeys>, 2> cache_rows;

  // The steps have no registers for these.
  std::array<WarpKeys, MmaPrefillShape::kWarps> warp_keys;

  std::array<PrefillWorkTile, 2> work_tiles;  // The current one and the next, in turn.
  PrefillSchedulerState scheduler;

  __device__ static MmaPrefillSharedMemory& get() {
    return *dynamic_shared<MmaPrefillSharedMemory>();
  }

  __device__ static SharedAddress tile(Operand operand) {
    return shared_address(&get().tiles[static_cast<int>(operand)]);
  }
};

// What the kernel is compiled for, in the form that prefill_work_tile.cuh asks. An 8-bit tile is
// dequantised to T in shared memory, so one instance serves all types of cache.
template <typename Activation, int kHeadSize>
struct MmaPrefillVariant {
  using T = Activation;
  using Element = T;
  using Smem = MmaPrefillSharedMemory<kHeadSize>;
  static constexpr int kSize = kHeadSize;
  static constexpr bool kTakesScales = true;
};

}  // namespace onepass
