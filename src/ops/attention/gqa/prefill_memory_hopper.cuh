// The shared memory of the prefill kernel, and the items that pass through it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/ring_hopper.cuh"
#include "device/wgmma_hopper.cuh"
#include "ops/attention/gqa_plan.h"

namespace onepass {

inline constexpr int kRowWarps = PrefillShape::kWarpgroups * kWarpgroupWarps;
inline constexpr int kPrefillWarps = kRowWarps + kWarpgroupWarps;
inline constexpr int kTileParts = kWarpgroupWarps / 2;

// The named barriers that follow each row warpgroup's own.
inline constexpr int kAllRowsTeam = PrefillShape::kWarpgroups;
inline constexpr int kFirstTurnTeam = kAllRowsTeam + 1;

// One share of an item. Row r of a request is head r % group of its token r / group.
struct PrefillItem {
  GqaRequest request;
  int kv_head;
  int first_row;
  int rows;       // That exist, padding included. None marks the end of a block's work.
  int real_rows;  // Those before any padding.
  int first_key;
  int steps;
  int share;
  int shares;
  int first_result;  // In the workspace, if there are several shares.
};

struct TokenHead {
  int token;
  int head;
};

__device__ inline TokenHead identify_row(const GqaParams& params, const PrefillPlan& plan,
                                         const PrefillItem& item, int row) {
  const auto [token, head] = plan.group.divide(item.first_row + row);
  return {token, item.kv_head * params.attention.group + head};
}

// A request's part of the work. Each share of each of its items has a number.
struct RequestWork {
  GqaRequest request;
  int row_tiles;
  int steps;  // Of its longest item, roughly.
  int shares;
  int section_heads;  // The KV heads whose items run side by side.
  uint32_t first_number;
  uint32_t numbers;
  int first_result;
};

// Where the search for the block's next item stands. The loaders have no registers to spare for it.
struct ScheduleCursor {
  struct Counts {
    uint32_t numbers;
    int results;
  };

  int share_length;
  int longest;
  int last_rank;

  // The search takes 32 requests at a time, once for each rank.
  int rank;
  int first_request;
  Counts before;
  Counts after;
  bool has_looked;  // At those 32, so that `after` is known.
  RequestWork found;
};

// What a prefill kernel is compiled for.
template <typename Activation, int kHeadSize, bool kHasCodes>
struct PrefillVariant {
  using T = Activation;
  static constexpr int kSize = kHeadSize;
  static constexpr bool kCoded = kHasCodes;

  // The type of the products' operands. Codes widen to float16 in a quarter of the instructions.
  using Element = std::conditional_t<kCoded, Float16, T>;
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
  static constexpr int kStages = (Variant::kCoded ? kTiles - 1 : kTiles) / 2;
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

  __device__ static RingCursor first_stage() { return {kStages, 0, 1}; }

  __device__ static SharedAddress tile(Operand operand, const RingCursor& stage) {
    return shared_address(&get().tiles) +
           (2 * stage.slot() + static_cast<int>(operand)) * kTileBytes;
  }

  __device__ static RingBarriers loads(Operand operand) {
    return RingBarriers(get().loaded[static_cast<int>(operand)]);
  }

  __device__ static RingBarriers releases(Operand operand) {
    return RingBarriers(get().consumed[static_cast<int>(operand)]);
  }

  // The whole block calls this together.
  __device__ static void initialize_barriers() {
    const int slot = thread_index() / 2;
    const auto operand = static_cast<Operand>(thread_index() % 2);
    if (slot < kStages) {
      loads(operand)[slot].initialize(kTileParts);
      releases(operand)[slot].initialize(kRowWarps);
    }
    if (thread_index() < kPostedItems) {
      RingBarriers(get().posted)[thread_index()].initialize(1);
      RingBarriers(get().finished)[thread_index()].initialize(kPrefillWarps);
    }
    fence_barrier_initialization();
    __syncthreads();
  }

  __device__ static RingCursor first_item() { return {kPostedItems, 0, 1}; }

  // Calls body(item, its place in the ring) for each of the block's items.
  template <typename Body>
  __device__ static void for_each_item(Body body) {
    for (RingCursor ring = first_item();; ring.advance()) {
      RingBarriers(get().posted).wait(ring);
      const PrefillItem& item = get().items[ring.slot()];
      if (uniform(item.rows) == 0) return;
      body(item, ring);
      RingBarriers(get().finished).arrive_as_warp(ring);
    }
  }
};

}  // namespace onepass
