// The prefill kernel's warps, and the shared memory through which they work together.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/attention/gqa/prefill_work.cuh"

namespace onepass {

inline constexpr int kRowWarps = PrefillShape::kWarpgroups * kWarpgroupWarps;
inline constexpr int kPrefillWarps = kRowWarps + kWarpgroupWarps;
inline constexpr int kTileParts = kWarpgroupWarps / 2;

// The named barriers that follow each row warpgroup's own.
inline constexpr int kAllRowsTeam = PrefillShape::kWarpgroups;
inline constexpr int kFirstTurnTeam = kAllRowsTeam + 1;

// What a prefill kernel is compiled for.
template <typename Activation, int kHeadSize, bool kHasCodes>
struct PrefillVariant {
  using T = Activation;
  static constexpr int kSize = kHeadSize;
  static constexpr bool kQuantized = kHasCodes;

  // The type of the products' operands. Codes widen to float16 in a quarter of the instructions.
  using Element = std::conditional_t<kQuantized, Float16, T>;
};

// Queries and tiles are swizzled matrices.
template <typename Variant>
struct PrefillMemory {
  static constexpr int kSize = Variant::kSize;
  static constexpr PrefillShape kShape{kSize};
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys();
  static constexpr int kPanels = kSize / kPanelChannels;
  static constexpr int kQueryPanelBytes = kRows * 128;
  static constexpr int kKeyPanelBytes = kKeys * 128;
  static constexpr int kTileBytes = kPanels * kKeyPanelBytes;
  static constexpr int kTiles = std::min((224 * 1024 - kPanels * kQueryPanelBytes) / kTileBytes, 9);
  static constexpr int kStages = (Variant::kQuantized ? kTiles - 1 : kTiles) / 2;
  static constexpr int kPostedItems = 4;

  using StageBarriers = std::array<std::array<uint64_t, kStages>, 2>;  // For each operand.

  // Once an item's last scores are done, its output passes through here.
  std::array<std::byte, size_t{kPanels} * kQueryPanelBytes> queries;

  // Keys and values in turn, a stage for each pair. 8-bit codes wait in the last to be widened.
  std::array<std::array<std::byte, kTileBytes>, kTiles> tiles;

  StageBarriers loaded;
  StageBarriers consumed;
  std::array<uint64_t, kPostedItems> posted;
  std::array<uint64_t, kPostedItems> finished;
  std::array<PrefillItem, kPostedItems> items;
  ScheduleCursor cursor;
  std::array<float, kRows> query_scales;  // That undo their conversion to another type.

  __device__ static PrefillMemory& get() { return *dynamic_shared<PrefillMemory>(); }

  __device__ static PipelineState first_stage() { return {kStages, 0, 1}; }

  __device__ static SharedAddress tile(Operand operand, const PipelineState& stage) {
    return shared_address(&get().tiles) +
           (2 * stage.slot() + static_cast<int>(operand)) * kTileBytes;
  }

  __device__ static PipelineBarriers loads(Operand operand) {
    return PipelineBarriers(get().loaded[static_cast<int>(operand)]);
  }

  __device__ static PipelineBarriers releases(Operand operand) {
    return PipelineBarriers(get().consumed[static_cast<int>(operand)]);
  }

  // The whole block calls this together.
  __device__ static void initialize_barriers() {
    set_up_barriers([] {
      for (const auto& ring : get().loaded) initialize_pipeline(ring, kTileParts);
      for (const auto& ring : get().consumed) initialize_pipeline(ring, kRowWarps);
      initialize_pipeline(get().posted, 1);
      initialize_pipeline(get().finished, kPrefillWarps);
    });
    __syncthreads();
  }

  __device__ static PipelineState first_item() { return {kPostedItems, 0, 1}; }

  // Calls body(item, its place in the ring) for each of the block's items.
  template <typename Body>
  __device__ static void for_each_item(Body body) {
    for (PipelineState ring = first_item();; ring.advance()) {
      PipelineBarriers(get().posted).wait(ring);
      const PrefillItem& item = get().items[ring.slot()];
      if (uniform(item.rows) == 0) return;
      body(item, ring);
      PipelineBarriers(get().finished).arrive_as_warp(ring);
    }
  }
};

}  // namespace onepass
