// The decode kernel's producer: the few-rows core's key source for a cache, paged or not.
//
// Key tiles start at multiples of 16 slots, and are dealt to the teams of all KV splits in turn, so
// the splits stay even at any length. New tokens that this launch appends cannot be read from the
// cache. They make one more tile, which the kernel writes straight into stage 0 of one block's last
// team. decode_sm90.cuh has the table of barriers.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "ops/attention/few_rows/mainloop_sm90.cuh"
#include "ops/attention/gqa/cache_copies_sm90.cuh"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {

template <typename T, typename Core>
class CachedKeys {
  using Tile = Core::Tile;

 public:
  // Does all the set-up that needs no length. If a team has several warps, the block must
  // synchronise before the first fetch.
  __device__ CachedKeys(const GqaParams& params, const CacheMaps& maps, const SplitPlan& plan,
                        const WorkTile& work, const Core& core, bool block_has_new_tile)
      : params_(params),
        maps_(maps),
        work_(work),
        first_byte_(Core::kTeamWarps == 1 ? 0
                                          : uniform_warp_index() % Core::kTeamWarps * kSliceBytes),
        barriers_(
            shared_address(&core.template source_memory<TileBarriers>()[core.team() * kMaxStages])),
        new_tiles_(block_has_new_tile && core.team() == Core::kTeams - 1 ? 1 : 0),
        policy_(plan.row_tiles.value() == 1 ? L2Policy::kEvictFirst : L2Policy::kNormal),
        first_slot_((work.split * Core::kTeams + core.team()) * kTileKeys) {
    if (!elect_one()) return;
    if (first_byte_ == 0) {
#pragma unroll
      for (int stage = 0; stage < kMaxStages; ++stage)
        full_barrier(stage).initialize(Core::kTeamWarps * (uses_tma() ? 1 : kWarpSize));
      fence_barrier_initialization();
    }
    if (!uses_tma()) return;
    // Without a window, the first tile is known already. A GPU with few blocks would otherwise sit
    // idle while the length makes its trip from memory.
    if (plan.splits.value() > 1 && params.window == params.max_length && !params.cache.page_table) {
      for_each_box([&](Operand operand, int byte) {
        tma_prefetch(maps[operand], {work.key_set, work.kv_head, first_slot_, byte / 2});
      });
    } else {
      prefetch_tensor_map(maps[Operand::kKeys]);
      prefetch_tensor_map(maps[Operand::kValues]);
    }
  }

  // Chooses the team's key tiles, now that the request's length is known.
  __device__ void select(const GqaRequest& request, int split_sets, const SplitPlan& plan,
                         const Core& core) {
    request_ = request;
    const int rows = min(request.tokens * params_.attention.group - work_.first_row, core.rows());
    if (rows > 0) cached_ = params_.visible(request, core.query_of(0), core.query_of(rows - 1));
    if (params_.has.new_keys) cached_.end = min(cached_.end, request.past);

    constexpr int kRoundKeys = Core::kTeams * kTileKeys;
    stride_ = split_sets * plan.splits.value() * kRoundKeys;
    first_slot_ += cached_.begin & -kTileKeys;
    const int rounds = ceil_div<unsigned>(max(cached_.end - first_slot_, 0), kRoundKeys);
    steps_ = plan.splits.divide(rounds + plan.splits.value() - 1).quotient;
    if (split_sets > 1) [[unlikely]]
      steps_ = ceil_div<unsigned>(steps_, split_sets);
    steps_ += new_tiles_;
    first_slot_ -= new_tiles_ * stride_;
  }

  // Follows select(). The first fetches need not wait for it.
  __device__ void prepare_masks(const Core& core) {
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const int row = lane_query_row(query);
      const SlotRange slots = params_.visible(request_, core.query_of(row));
      seen_[query] = {slots.begin, row < core.rows() ? slots.size() : 0};
    }
  }

  [[nodiscard]] __device__ int steps() const { return steps_; }

  // Replaces the core's function of this name, which would inline fetch() three times.
  __device__ void fetch_first_tiles(const Core& core) const {
    if (!uses_tma() || params_.cache.page_table) {
#pragma unroll 1
      for (int step = 0; step < kMaxStages; ++step)
        fetch({step, step, 0}, core.tile_of(core.team(), step));
    } else if (elect_one()) {
#pragma unroll
      for (int step = 0; step < kMaxStages; ++step) {
        if (step < steps_)
          tma_load_tile({step, step, 0}, core.tile_of(core.team(), step), [&](int slot) {
            return params_.cache.locate_unpaged(work_.key_set, slot);
          });
      }
    }
  }

  __device__ void fetch(const PipelineStep& state, const Tile& tile) const {
    if (state.step >= steps_) return;
    if (!uses_tma()) [[unlikely]] {
      if (state.step >= new_tiles_) copy_rows(first_slot_ + state.step * stride_, tile);
      full_barrier(state.stage).arrive_after_copies();
    } else if (elect_one()) {
      tma_load_tile(state, tile,
                    [&](int slot) { return params_.cache.locate(work_.key_set, slot); });
    }
  }

  __device__ void wait(const PipelineStep& state, const Tile& tile) const {
    const auto [first, end] = slots_of(state.step);
    full_barrier(state.stage).wait(state.phase);
    if (first >= cached_.begin && first + kTileKeys <= end && state.step >= new_tiles_) [[likely]]
      return;

    // A masked key's score is replaced, but its value is only multiplied by zero, and may be NaN.
    // So the values of invalid rows are zeroed.
    const int row = lane_index() % kTileKeys;
    if (first + row < cached_.begin || first + row >= end) {
#pragma unroll
      for (int byte = 0; byte < kSliceBytes; byte += 32) {
        const int own = first_byte_ + byte + lane_index() / kTileKeys * 16;
        store_shared(in_tile(tile, Operand::kValues, row, own), uint4{});
      }
    }
    if (state.step + kMaxStages < steps_) fence_async_proxy();
    __syncwarp();
  }

  [[nodiscard]] __device__ auto mask(int step, int key) const {
    return [this, slot = slot_of(step, key)](float score, int query) {
      return seen_[query].holds(slot) ? score : -kInfinity;
    };
  }

  template <typename Scores>
  __device__ void add_bias(int step, Scores& scores, const Core& core) const {
    if (!params_.has.bias) [[likely]]
      return;
    std::array<StoredFloat<T>, 2 * kQueries> biases;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const int row = lane_query_row(query);
      const FloatArray bias = params_.bias_row(request_, core.query_of(row), core.head_of(row));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int slot = slot_of(step, lane_index() / 4 + half * 8);
        if (seen_[query].holds(slot)) biases[query / 2 * 4 + half * 2 + query % 2].load(bias, slot);
      }
    }
#pragma unroll
    for (int e = 0; e < 2 * kQueries; ++e)
      scores[e / 4][e % 4] += biases[e].value(params_.bias_dtype);
  }

  __device__ static SharedAddress in_tile(const Tile& tile, Operand operand, int row, int byte) {
    return (operand == Operand::kKeys ? tile.keys : tile.values) + swizzled(row, byte / 16 * 8) +
           byte % 16;
  }

 private:
  static constexpr int kQueries = 2 * Core::kRows / kRowsPerFragment;  // Of a lane.
  static constexpr int kSliceBytes = Tile::kSlice * (Core::kQuantized ? 1 : 2);
  static constexpr int kSlicePanels = ceil_div(kSliceBytes, 2 * kPanelChannels);
  static_assert(kRunKeys == kTileKeys);

  struct SeenSlots {
    int begin;
    int count;

    // An earlier slot wraps around to a large distance.
    [[nodiscard]] __device__ bool holds(int slot) const {
      return static_cast<unsigned>(slot) - static_cast<unsigned>(begin) <
             static_cast<unsigned>(count);
    }
  };

  // The slot of a tile's first row, and the slot at which its rows stop being valid.
  [[nodiscard]] __device__ SlotRange slots_of(int step) const {
    if (step < new_tiles_) return {request_.past, request_.length()};
    return {first_slot_ + step * stride_, cached_.end};
  }

  // No query sees the slot of an invalid row.
  [[nodiscard]] __device__ int slot_of(int step, int key) const {
    const auto [first, end] = slots_of(step);
    return first + key < end ? first + key : INT32_MAX;
  }

  [[nodiscard]] __device__ bool uses_tma() const { return maps_.box_rows > 0; }

  [[nodiscard]] __device__ Mbarrier full_barrier(int stage) const {
    return {barriers_ + stage * 8};
  }

  // Calls body(operand, first byte) for the TMA boxes of the warp's slice.
  template <typename Body>
  __device__ void for_each_box(Body body) const {
#pragma unroll
    for (int box = 0; box < 2 * kSlicePanels; ++box)
      body(box < kSlicePanels ? Operand::kKeys : Operand::kValues,
           first_byte_ + box % kSlicePanels * 2 * kPanelChannels);
  }

  template <typename Locate>
  __device__ void tma_load_tile(const PipelineStep& state, const Tile& tile, Locate locate) const {
    const bool is_new = state.step < new_tiles_;
    full_barrier(state.stage).arrive_expecting(is_new ? 0 : 2 * kSlicePanels * kPanelBytes);
    if (is_new) return;
    const CacheLocation location = locate(first_slot_ + state.step * stride_);
    for_each_box([&](Operand operand, int byte) {
      tma_load(in_tile(tile, operand, 0, byte), maps_[operand],
               {location.page, work_.kv_head, location.row, byte / 2}, full_barrier(state.stage),
               policy_);
    });
  }

  __device__ void copy_rows(int first, const Tile& tile) const {
    const KvCache& cache = params_.cache;
    const CacheLocation location =
        cache.locate(work_.key_set, first + lane_index() % kTileKeys, cached_);
    const RunVectors<kSliceBytes> vectors;
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const auto operand = static_cast<Operand>(i);
      const std::byte* own =
          location ? cache.row(operand, location, work_.kv_head) + first_byte_ : nullptr;
      vectors.copy(
          [&](int row) { return pointer_from_lane(own, row); }, cache.row_bytes - first_byte_,
          [&](int row, int byte) { return in_tile(tile, operand, row, first_byte_ + byte); });
    }
  }

  const GqaParams& params_;
  const CacheMaps& maps_;
  const WorkTile& work_;
  int first_byte_;  // Of the warp's slice of a row.
  SharedAddress barriers_;
  int new_tiles_;    // 1 if the team's first step is the tile of new tokens.
  L2Policy policy_;  // Keys that are read once should not push other data out of L2.
  int first_slot_;   // Where the team's step 0 would start.
  int stride_ = 0;   // Slots from one of the team's cached tiles to the next.
  int steps_ = 0;
  GqaRequest request_{};
  SlotRange cached_{};  // What any of the block's rows sees, and comes from the cache.
  std::array<SeenSlots, kQueries> seen_{};
};

}  // namespace onepass
