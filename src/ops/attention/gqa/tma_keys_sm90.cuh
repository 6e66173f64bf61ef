// Brings the decode kernel's key tiles by TMA, or by cp.async where the pages are too small or
// uneven for its boxes.
//
//   Barrier             Count            Who arrives                  Who waits
//   full[team][stage]   kTeamWarps       each warp of the team, and   the team's warps, before they
//                                        the bytes of its TMA loads   read the key tile
//     with cp.async     kTeamWarps * 32  each lane, after its copies  the same
#pragma once

#include "ops/attention/gqa/cache_copies_sm90.cuh"
#include "ops/attention/gqa/paged_keys.cuh"

namespace onepass {

template <typename T, typename Core>
class TmaKeys : public CachedKeys<T, Core> {
  using Base = CachedKeys<T, Core>;
  using Tile = Core::Tile;

 public:
  static constexpr bool kUsesTma = true;

  using Base::in_tile;

  // Does all the set-up that needs no length. If a team has several warps, the block must
  // synchronise before the first fetch.
  __device__ TmaKeys(const GqaParams& params, const CacheMaps& maps, const SplitPlan& plan,
                     const WorkTile& work, const Core& core, bool block_has_new_tile)
      : Base(params, work, core, block_has_new_tile),
        maps_(maps),
        barriers_(
            shared_address(&core.template source_memory<TileBarriers>()[core.team() * kMaxStages])),
        policy_(plan.row_tiles.value() == 1 ? L2Policy::kEvictFirst : L2Policy::kNormal) {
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

  // Replaces the core's function of this name, which would inline fetch() three times.
  __device__ void fetch_first_tiles(const Core& core) const {
    if (!uses_tma() || params_.cache.page_table) {
#pragma unroll 1
      for (int step = 0; step < stages_; ++step)
        fetch({step, step, 0}, core.tile_of(core.team(), step));
    } else if (elect_one()) {
#pragma unroll
      for (int step = 0; step < kMaxStages; ++step) {
        if (step < stages_ && step < steps_)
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
    const auto [first, end] = Base::slots_of(state.step);
    full_barrier(state.stage).wait(state.phase);
    if (first >= cached_.begin && first + kTileKeys <= end && state.step >= new_tiles_) [[likely]]
      return;
    Base::zero_invalid_values({first, end}, tile);
    if (state.step + stages_ < steps_) fence_async_proxy();
    __syncwarp();
  }

 private:
  static_assert(kRunKeys == kTileKeys);

  using Base::cached_, Base::first_byte_, Base::first_slot_, Base::kSliceBytes, Base::kSlicePanels,
      Base::new_tiles_, Base::params_, Base::stages_, Base::steps_, Base::stride_, Base::work_;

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

  const CacheMaps& maps_;
  SharedAddress barriers_;
  L2Policy policy_;  // Keys that are read once should not push other data out of L2.
};

}  // namespace onepass
