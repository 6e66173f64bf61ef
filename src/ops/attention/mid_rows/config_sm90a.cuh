// The mid-rows core's warpgroups and shared memory. mainloop_sm90a.cuh has a table of the barriers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/pipeline_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/mid_rows/mid_rows_plan.h"

namespace onepass::mid_rows {

// A warpgroup's number is also that of its named barrier.
inline constexpr int kValueWarpgroup = 0;
inline constexpr int kScoreWarpgroup = 1;
inline constexpr int kProducerWarpgroup = 2;

inline constexpr int kGroupChannels = kMaxValueSize / kGroups;
inline constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;

// In a stage, the padding after each bfloat16 query spreads eight of them over all banks.
inline constexpr int kQueryBytes = 2 * kMaxValueSize;
inline constexpr int kQueryPitch = kQueryBytes + 16;

// Where a tile's rows lie in its stage. The producer fills *places* in the order of the queue, and
// one copy can fill those that are adjacent. The products take *keys*, of which eight in a row must
// be an odd number of vectors apart, or their matrix loads would conflict.
//
// Rows of 528 bytes are so already. Those of 512 lie in padded runs of four, and eight keys in a
// row come from eight runs.
template <onepass_row_format kFormat>
struct TileLayout {
  static constexpr int kRowBytes = fp8_layout(kFormat).body_bytes;
  static constexpr bool kPadded = kRowBytes % 32 == 0;
  static constexpr int kAdjacent = kPadded ? 4 : kWarpKeys;

  __device__ static constexpr int place_of(int key) {
    return kPadded ? key / 32 * 32 + key % 8 * 4 + key / 8 % 4 : key;
  }

  __device__ static constexpr int offset_of_place(int place) {
    return place * kRowBytes + (kPadded ? place / kAdjacent * 16 : 0);
  }

  // The offset of a multiple of 16 keys can be added to that of a key below 16.
  __device__ static constexpr int offset_of_key(int key) { return offset_of_place(place_of(key)); }
};

// What a stage holds. Between two work tiles comes a *boundary*: a stage without keys, which ends
// the one and holds the queries of the other.
struct alignas(8) StageHeader {
  static constexpr int kNoBlock = -1;

  int next_block;  // The plan's block that a boundary starts.
  int16_t keys;
  bool was_bad;  // The source of the work tile that a boundary ends has met a bad value.
};

// A value for each of a lane's queries, whose rows lane_query_row() gives.
template <int kRows>
using PerQuery = std::array<float, kRows / 4>;

// A value for each row, in the order in which lanes have them.
template <int kRows>
struct alignas(16) PerRow {
  std::array<PerQuery<kRows>, 4> by_lane;

  __device__ static int row_at(int index) {
    const int query = index % (kRows / 4);
    return query / 2 * kRowsPerFragment + index / (kRows / 4) * 2 + query % 2;
  }

  __device__ float& operator[](int index) {
    return by_lane[index / (kRows / 4)][index % (kRows / 4)];
  }
  __device__ PerQuery<kRows>& own() { return by_lane[lane_index() % 4]; }
};

// Element e of a lane's scores is of this query, and of its upper or lower key.
__device__ constexpr int query_of(int e) { return e / 4 * 2 + e % 2; }
__device__ constexpr int key_of(int e) { return e / 2 % 2; }

// The rows of one of the plan's blocks: the heads of a query.
template <int kRows>
struct WorkRows {
  WorkTile work;
  int first_head;
  int heads;

  __device__ WorkRows(const AttentionParams& params, const SplitPlan& plan, int block)
      : work(WorkTile::of_block(plan, kRows, block)),
        first_head(work.kv_head * params.group),
        heads(params.group) {}

  template <typename Element>
  [[nodiscard]] __device__ Element* in(const Strided& tensor, int row) const {
    return tensor.at<Element>(0, work.key_set, first_head + row);
  }
};

// When a split ends, its partial result overwrites the stages.
template <onepass_row_format kFormat, int kRowCount>
struct Memory {
  static_assert(takes(kFormat) && fp8_layout(kFormat).group_channels == kGroupChannels);

  using Layout = TileLayout<kFormat>;
  static constexpr int kRows = kRowCount;
  static constexpr int kStages = stages_for(kRows);
  static constexpr bool kHasScales = fp8_layout(kFormat).has_scales();
  static constexpr int kScaleGroups = kHasScales ? kGroups : 1;
  static constexpr int kPanelBytes = kRows * kPanelChannels * 2;

  using Panel = std::array<std::byte, kPanelBytes>;
  template <typename Entry>
  using ByWarp = std::array<Entry, kWarpgroupWarps>;

  // What the value consumer multiplies its output by: before P V is added, or at a boundary.
  struct Factors {
    std::array<PerRow<kRows>, kScaleGroups> by_group;
    int are_new;
  };

  std::array<std::array<std::byte, kStageBytes>, kStages> stages;
  std::array<Panel, kMaxValueSize / kPanelChannels> queries;
  std::array<std::array<Panel, kGroups>, 2> probabilities;  // A row has a tile's keys.
  std::array<Factors, 2> factors;

  // The score warps exchange these.
  alignas(16) std::array<float, kRows> score_factors;
  ByWarp<PerRow<kRows>> maxima;
  ByWarp<PerRow<kRows>> sums;
  std::array<PerRow<kRows>, kScaleGroups> gains;
  // Cut to bfloat16, which is enough to choose a gain.
  std::array<ByWarp<std::array<uint32_t, kRows / 2>>, kScaleGroups> magnitudes;

  std::array<float2, kRows> totals;  // A split's maximum and sum.
  std::array<StageHeader, kStages> headers;
  std::array<uint64_t, kStages> stage_full;
  std::array<uint64_t, kStages> stage_empty;
  std::array<uint64_t, 2> probabilities_full;

  __device__ static Memory& get() {
    static_assert(sizeof(Memory) <= memory_bytes(kRows) && kRows * kQueryPitch <= kStageBytes);
    return *dynamic_shared<Memory>();
  }

  __device__ static SharedAddress stage(int slot) { return shared_address(&get().stages[slot]); }

  // Every lane reads it, and the compiler then knows that they agree on the block.
  __device__ static StageHeader header(int slot) {
    const StageHeader own = get().headers[slot];
    return {uniform(own.next_block), own.keys, own.was_bad};
  }
};

}  // namespace onepass::mid_rows
