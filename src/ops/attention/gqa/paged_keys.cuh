// What the decode kernel's key sources share: which slots of a cache, paged or not, make a team's
// tiles, and which of them each query sees. tma_keys_sm90.cuh and copied_keys_sm8x.cuh add the
// loads.
//
// Key tiles start at multiples of 16 slots, and are dealt to the teams of all KV splits in turn, so
// the splits stay even at any length. New tokens that this launch appends cannot be read from the
// cache. They make one more tile, which the kernel writes straight into stage 0 of one block's last
// team.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "ops/attention/few_rows/mainloop.cuh"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {

template <typename T, typename Core>
class CachedKeys {
  using Tile = Core::Tile;

 public:
  __device__ CachedKeys(const GqaParams& params, const WorkTile& work, const Core& core,
                        bool block_has_new_tile)
      : params_(params),
        work_(work),
        stages_(core.stages()),
        first_byte_(Core::kTeamWarps == 1 ? 0
                                          : uniform_warp_index() % Core::kTeamWarps * kSliceBytes),
        new_tiles_(block_has_new_tile && core.team() == Core::kTeams - 1 ? 1 : 0),
        first_slot_((work.split * Core::kTeams + core.team()) * kTileKeys) {}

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

 protected:
  static constexpr int kQueries = 2 * Core::kRows / kRowsPerFragment;  // Of a lane.
  static constexpr int kSliceBytes = Tile::kSlice * (Core::kQuantized ? 1 : 2);
  static constexpr int kSlicePanels = ceil_div(kSliceBytes, 2 * kPanelChannels);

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

  // A masked key's score is replaced, but its value is only multiplied by zero, and may be NaN. So
  // the values of invalid rows are zeroed. `slots` are the tile's.
  __device__ void zero_invalid_values(SlotRange slots, const Tile& tile) const {
    const int row = lane_index() % kTileKeys;
    if (slots.begin + row < cached_.begin || slots.begin + row >= slots.end) {
#pragma unroll
      for (int byte = 0; byte < kSliceBytes; byte += 32) {
        const int own = first_byte_ + byte + lane_index() / kTileKeys * 16;
        store_shared(in_tile(tile, Operand::kValues, row, own), uint4{});
      }
    }
  }

  const GqaParams& params_;
  const WorkTile& work_;
  int stages_;
  int first_byte_;  // Of the warp's slice of a row.
  int new_tiles_;   // 1 if the team's first step is the tile of new tokens.
  int first_slot_;  // Where the team's step 0 would start.
  int stride_ = 0;  // Slots from one of the team's cached tiles to the next.
  int steps_ = 0;
  GqaRequest request_{};
  SlotRange cached_{};  // What any of the block's rows sees, and comes from the cache.
  std::array<SeenSlots, kQueries> seen_{};
};

}  // namespace onepass
