// The key source for a contiguous cache, fetched by TMA.
//
// Tiles start at multiples of 16 slots, and are dealt to all the item's teams in turn, so the
// splits stay even at any length. New tokens that this launch appends cannot be read from the
// cache. They make one more tile, which the kernel writes straight into the ring of the item's last
// team.
#pragma once

#include <array>

#include "device/tma_hopper.cuh"
#include "ops/attention/few_rows.cuh"
#include "ops/attention/gqa.h"

namespace onepass {

struct CacheMaps {
  CUtensorMap keys;
  CUtensorMap values;
};

template <typename T, int kSize, int kFragments>
class CachedKeys {
  using Core = FewRowsAttention<T, kSize, kSize, kFragments>;
  using Tile = Core::Tile;

 public:
  // Does all that needs no length. If a team has several warps, the block must synchronise before
  // the first fetch.
  __device__ CachedKeys(const GqaParams& params, const CacheMaps& maps, const SplitPlan& plan,
                        const ItemSplit& item, const Core& core, bool block_has_new_tile)
      : params_(params),
        maps_(maps),
        batch_(item.key_set),
        kv_head_(item.kv_head),
        first_channel_(
            Core::kTeamWarps == 1 ? 0 : uniform_warp_index() % Core::kTeamWarps * Tile::kSlice),
        barriers_(
            shared_address(&core.template source_memory<TileBarriers>()[core.team() * kMaxStages])),
        new_tiles_(block_has_new_tile && core.team() == Core::kTeams - 1 ? 1 : 0),
        stride_(plan.splits.value() * Core::kTeams * kTileKeys),
        first_slot_((item.split * Core::kTeams + core.team()) * kTileKeys) {
    if (!elect_one()) return;
    if (first_channel_ == 0) {
#pragma unroll
      for (int stage = 0; stage < kMaxStages; ++stage) barrier(stage).initialize(Core::kTeamWarps);
      fence_barrier_initialization();
    }
    // Without a window, the first tile is known already. A GPU with few blocks would otherwise sit
    // idle while the length makes its trip from memory.
    if (plan.splits.value() > 1 && params.window == params.max_length) {
      for_each_box([&](const CUtensorMap& map, bool /*is_value*/, int channel) {
        prefetch_box(map, {batch_, kv_head_, first_slot_, channel});
      });
    } else {
      prefetch_tensor_map(maps.keys);
      prefetch_tensor_map(maps.values);
    }
  }

  // The block's first `rows` rows are not padding.
  __device__ void select(GqaRequest request, int rows, const SplitPlan& plan, const Core& core) {
    request_ = request;
    const auto slot_of = [&](int row) { return request.past + core.query_of(row); };
    begin_ = params_.window_start(slot_of(0));
    if (rows > 0) end_ = params_.appends_in_place() ? request.past : slot_of(rows - 1) + 1;
    first_slot_ += begin_ & -kTileKeys;
    const int rounds = ceil_div<unsigned>(max(end_ - first_slot_, 0), Core::kTeams * kTileKeys);
    steps_ = plan.splits.divide(rounds + plan.splits.value() - 1).quotient + new_tiles_;
    first_slot_ -= new_tiles_ * stride_;
#pragma unroll
    for (int query = 0; query < 2 * kFragments; ++query) {
      const int row = lane_query_row(query);
      query_slots_[query] = row < rows ? slot_of(row) : -1;
    }
  }

  [[nodiscard]] __device__ int steps() const { return steps_; }

  __device__ void fetch(const Turn& turn, const Tile& tile) const {
    if (turn.step >= steps_ || !elect_one()) return;
    const bool is_new = turn.step < new_tiles_;
    barrier(turn.stage).arrive_expecting(is_new ? 0 : 2 * Tile::kSlicePanels * kPanelBytes);
    if (is_new) return;
    for_each_box([&](const CUtensorMap& map, bool is_value, int channel) {
      load_box((is_value ? tile.values : tile.keys) + swizzled(0, channel), map,
               {batch_, kv_head_, first_slot_ + turn.step * stride_, channel}, barrier(turn.stage));
    });
  }

  __device__ void wait(const Turn& turn, const Tile& tile) const {
    const auto [first, end] = slots_of(turn.step);
    barrier(turn.stage).wait(turn.phase);
    if (first >= begin_ && first + kTileKeys <= end && turn.step >= new_tiles_) [[likely]]
      return;

    // A hidden key's score is replaced, but its value is multiplied by zero, and it may be NaN.
    const int row = lane_index() % kTileKeys;
    if (first + row < begin_ || first + row >= end) {
#pragma unroll
      for (int channel = 0; channel < Tile::kSlice; channel += 2 * kVectorSize) {
        const int own = first_channel_ + channel + lane_index() / kTileKeys * kVectorSize;
        store_shared(tile.values + swizzled(row, own), Vector<T>{});
      }
    }
    if (turn.step + kMaxStages < steps_) fence_before_tma();
    __syncwarp();
  }

  [[nodiscard]] __device__ auto mask(int step, int key) const {
    const auto [first, end] = slots_of(step);
    const int slot = first + key < end ? first + key : INT32_MAX;
    return [this, slot](float score, int query) {
      // A slot after the query's wraps around to a large age.
      const auto age = static_cast<unsigned>(query_slots_[query]) - static_cast<unsigned>(slot);
      return age < static_cast<unsigned>(params_.window) ? score : -kInfinity;
    };
  }

 private:
  static_assert(kBoxChannels == kPanelChannels);

  // The slot of a tile's first row, and the slot at which its rows stop being valid.
  struct Slots {
    int first;
    int end;
  };

  [[nodiscard]] __device__ Slots slots_of(int step) const {
    if (step < new_tiles_) return {request_.past, request_.past + request_.tokens};
    return {first_slot_ + step * stride_, end_};
  }

  [[nodiscard]] __device__ TransferBarrier barrier(int stage) const {
    return {barriers_ + stage * 8};
  }

  // Calls body(map, is_value, first channel) for the boxes of the warp's slice.
  template <typename Body>
  __device__ void for_each_box(Body body) const {
#pragma unroll
    for (int box = 0; box < 2 * Tile::kSlicePanels; ++box) {
      const bool is_value = box >= Tile::kSlicePanels;
      body(is_value ? maps_.values : maps_.keys, is_value,
           first_channel_ + box % Tile::kSlicePanels * kPanelChannels);
    }
  }

  const GqaParams& params_;
  const CacheMaps& maps_;
  int batch_;
  int kv_head_;
  int first_channel_;  // Of the warp's slice.
  SharedAddress barriers_;
  int new_tiles_;   // 1 if the team's first step is the tile of new tokens.
  int stride_;      // Slots from one of the team's cached tiles to the next.
  int first_slot_;  // Where its step 0 would start.
  GqaRequest request_{};
  int begin_ = 0;  // The first slot that any of the block's rows sees.
  int end_ = 0;    // Just past the last one that comes from the cache.
  int steps_ = 0;
  std::array<int, 2 * kFragments> query_slots_{};  // -1 for padding.
};

}  // namespace onepass
