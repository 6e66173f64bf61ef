// Brings the decode kernel's key tiles by cp.async, on a GPU without TMA.
//
// Each tile is one group of copies, which only the warp that started them waits for. So this source
// has no barrier, and needs no shared memory of its own. Rows that are not valid arrive as zeros.
#pragma once

#include <algorithm>
#include <cstddef>

#include "device/stages.cuh"
#include "ops/attention/gqa/paged_keys.cuh"

namespace onepass {

// Takes the place of the kernel's tensor maps.
struct NoMaps {
  static NoMaps of(const GqaParams& /*params*/, int /*most_rows*/) { return {}; }
};

template <typename T, typename Core>
class CopiedKeys : public CachedKeys<T, Core> {
  using Base = CachedKeys<T, Core>;
  using Tile = Core::Tile;

 public:
  static constexpr bool kUsesTma = false;

  __device__ CopiedKeys(const GqaParams& params, const NoMaps& /*maps*/, const SplitPlan& /*plan*/,
                        const WorkTile& work, const Core& core, bool block_has_new_tile)
      : Base(params, work, core, block_has_new_tile) {}

  __device__ void fetch_first_tiles(const Core& core) {
#pragma unroll 1
    for (int step = 0; step < stages_; ++step) {
      find_rows(step);
      fetch({step, step, 0}, core.tile_of(core.team(), step));
    }
  }

  // Follows find_rows for the same step. Eight lanes take a row, so that each request is a whole
  // cache line.
  __device__ void fetch(const PipelineStep& state, const Tile& tile) const {
    if (is_cached(state.step)) {
      __syncwarp();
      const int own_byte = first_byte_ + lane_index() % kRowLanes * 16;
#pragma unroll
      for (int first = 0; first < kWarpSize; first += kWarpSize / kRowLanes) {
        const auto operand = first < kTileKeys ? Operand::kKeys : Operand::kValues;
        const int key = first % kTileKeys + lane_index() / kRowLanes;
        const std::byte* row = pointer_from_lane(own_row_, first + lane_index() / kRowLanes);
#pragma unroll
        for (int panel = 0; panel < kSlicePanels; ++panel) {
          const int byte = own_byte + panel * 2 * kPanelChannels;
          const int bytes = max(min(params_.cache.row_bytes - byte, 16), 0);
          copy_part_async(Base::in_tile(tile, operand, key, own_byte) + panel * kPanelBytes,
                          row + byte, row != nullptr ? bytes : 0);
        }
      }
    }
    commit_copies();
  }

  // The page table is read for the next fetch here, where the warp would wait anyway.
  __device__ void wait(const PipelineStep& state, const Tile& tile) {
    find_rows(state.step + stages_);
    wait_for_copies<kMaxStages - 1>(stages_ - 1);
    if (state.step < new_tiles_) [[unlikely]]
      Base::zero_invalid_values(Base::slots_of(state.step), tile);
    __syncwarp();
  }

 private:
  using Base::cached_, Base::first_byte_, Base::first_slot_, Base::kSliceBytes, Base::kSlicePanels,
      Base::new_tiles_, Base::params_, Base::stages_, Base::steps_, Base::stride_, Base::work_;

  static constexpr int kRowLanes = std::min(kSliceBytes / 16, 8);

  [[nodiscard]] __device__ bool is_cached(int step) const {
    return step >= new_tiles_ && step < steps_;
  }

  // The first 16 lanes find the tile's keys, and the others its values.
  __device__ void find_rows(int step) {
    if (!is_cached(step)) return;
    const KvCache& cache = params_.cache;
    const int slot = first_slot_ + step * stride_ + lane_index() % kTileKeys;
    own_row_ = cache.row(lane_index() < kTileKeys ? Operand::kKeys : Operand::kValues,
                         cache.locate(work_.key_set, slot, cached_), work_.kv_head);
  }

  const std::byte* own_row_ = nullptr;  // Null if the row is not valid.
};

}  // namespace onepass
