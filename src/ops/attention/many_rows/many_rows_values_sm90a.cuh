// The many-rows core's value warps, each of which sums 16 rows by half of the output's channels.
#pragma once

#include <array>
#include <span>
#include <type_traits>

#include "device/swizzle.cuh"
#include "ops/attention/common/split_merge_sm90.cuh"
#include "ops/attention/many_rows/many_rows_items_sm90a.cuh"

namespace onepass {

template <typename T, typename Query, typename Memory>
class ValueSums {
 public:
  static constexpr int kWarps = kValueWarpgroups * kWarpgroupWarps;

  __device__ ValueSums(int warpgroup, int warp) : warpgroup_(warpgroup), warp_(warp) {}

  // It keeps the last tile's stage, for store() or merge() to follow.
  __device__ void add_tiles(int tiles) {
    Memory& memory = Memory::get();
    sums_ = {};
    pin(std::span(sums_));
    for (int tile = 1;; ++tile) {
      PipelineBarriers(memory.weighed).wait(buffer_);
      const std::array shrinks = own_pair(memory.weights[buffer_.slot()].shrinks);
      if (any_lane(shrinks[0] != 1 || shrinks[1] != 1)) multiply(shrinks);
      add_product();
      if (tile == tiles) break;
      release_stage();
    }
    multiply(own_pair(memory.weights[buffer_.slot()].factors));
  }

  // For an item of one split. Rows pass through the last tile's place, to leave in whole lines.
  __device__ void store(const ItemRows& rows)
    requires std::is_same_v<Query, T>
  {
    constexpr int kRowsAtOnce = kWarpSize / 8;
    constexpr int kPanelSteps = kPanelChannels / 16;
    const auto rounded = to_operands<T>(std::span(sums_));
    named_barrier_sync<kWarpgroupWarps>(warpgroup_);

    const int lane = late_lane_index();
    const SharedAddress staged = own_values() + warp_ * 16 * 128;
    const int channel = lane % 8 * kVectorSize;
    std::array<T*, 16 / kRowsAtOnce> outputs;
    std::array<bool, 16 / kRowsAtOnce> exist;
#pragma unroll
    for (int i = 0; i < 16 / kRowsAtOnce; ++i) {
      const int row = warp_ * 16 + i * kRowsAtOnce + lane / 8;
      outputs[i] = rows.in<T>(rows.params.out, row) + warpgroup_ * kChannels + channel;
      exist[i] = rows.exists(row);
    }
#pragma unroll
    for (int panel = 0; panel < kChannels / kPanelChannels; ++panel) {
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step)
        store_fragment_a(staged + swizzled_offset<16>(lane % 16, step * 16 + lane / 16 * 8),
                         rounded[panel * kPanelSteps + step]);
      __syncwarp();
      std::array<Vector<T>, 16 / kRowsAtOnce> vectors;
#pragma unroll
      for (int i = 0; i < 16 / kRowsAtOnce; ++i)
        vectors[i] =
            load_shared<T>(staged + swizzled_offset<16>(i * kRowsAtOnce + lane / 8, channel));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 16 / kRowsAtOnce; ++i) {
        if (exist[i]) store_streaming(outputs[i] + panel * kPanelChannels, vectors[i]);
      }
    }
    release_stage();
  }

  // In float32, four lanes fill a sector as they are.
  __device__ void store(const ItemRows& rows)
    requires std::is_same_v<Query, float>
  {
    release_stage();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!rows.exists(own_row(half))) continue;
      float* out = rows.in<float>(rows.params.out, own_row(half)) + warpgroup_ * kChannels +
                   late_lane_index() % 4 * 2;
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; ++tile)
        store_words(out + tile * 8, float2{sums_[tile][2 * half], sums_[tile][2 * half + 1]});
    }
  }

  // For an item of several, which is the block's only one. It overwrites the queries and the tiles.
  template <typename Report>
  __device__ void merge(const ItemRows& rows, const SplitPlan& plan, MergeScratch scratch,
                        const WorkTile& item, Report report) const {
    constexpr int kValueSize = Memory::kValueSize;
    using Merge = SplitMerge<kValueSize, kManyRows, 1, kWarps * kWarpSize>;
    named_barrier_sync<kWarps>(kAllValuesTeam);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* row = dynamic_shared<float2>(own_row(half) * Merge::kPitch);
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; ++tile)
        row[warpgroup_ * kChannels / 2 + tile * 4 + lane_index() % 4] = {sums_[tile][2 * half],
                                                                         sums_[tile][2 * half + 1]};
      if (warpgroup_ == 0 && lane_index() % 4 == 0)
        row[kValueSize / 2] = Memory::get().totals[own_row(half)];
    }
    const Merge splits(plan, scratch, MergeSlot::of(plan, item), item.split, rows.end());
    splits.run([&](int row, int channel, const PartialQuad& total) {
      if (!rows.exists(row)) return;
      store_normalized(rows.in<Query>(rows.params.out, row) + channel, total, rows.sink(row));
      if (channel == 0) report(rows.query(row), rows.head(row), total.max, total.sum);
    });
  }

  [[nodiscard]] __device__ bool are_finite() const {
    std::array<float, 4> zeros{};
#pragma unroll
    for (const FragmentC& tile : sums_) {
#pragma unroll
      for (int e = 0; e < 4; ++e) zeros[e] = fmaf(tile[e], 0.0F, zeros[e]);
    }
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }

 private:
  static constexpr int kChannels = Memory::kValueSize / kValueWarpgroups;

  [[nodiscard]] __device__ int own_row(int half) const {
    return warp_ * 16 + half * 8 + lane_index() / 4;
  }

  [[nodiscard]] __device__ std::array<float, 2> own_pair(
      const std::array<float, kManyRows>& all) const {
    return {all[own_row(0)], all[own_row(1)]};
  }

  [[nodiscard]] __device__ SharedAddress own_values() const {
    const int panel = Memory::kFirstValuePanel + warpgroup_ * kChannels / kPanelChannels;
    return shared_address(&Memory::get().tiles[ring_.slot()][panel]);
  }

  // In parts of 128 channels: one of 256 needs more registers than a thread starts with.
  __device__ void add_product() {
    constexpr int kPanel = sizeof(typename Memory::KeyPanel);
    const UnswizzledOperand weights(shared_address(&Memory::get().weights[buffer_.slot()].steps));
    const SharedTiles values(own_values());
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Memory::kKeySteps; ++step) {
#pragma unroll
      for (int part = 0; part < kChannels / 128; ++part)
        wgmma<T>(std::span<FragmentC, 16>(&sums_[16 * part], 16), weights, step,
                 values.at<SumOver::kRows>(2 * part * kPanel, kPanel), step);
    }
    wgmma_commit();
    wgmma_wait<0>(std::span(sums_));
  }

  __device__ void release_stage() {
    PipelineBarriers(Memory::get().consumed).arrive_as_warp(ring_);
    ring_.advance();
    buffer_.advance();
  }

  __device__ void multiply(const std::array<float, 2>& factors) {
#pragma unroll
    for (FragmentC& tile : sums_) {
#pragma unroll
      for (int e = 0; e < 4; ++e) tile[e] *= factors[e / 2];
    }
  }

  Accumulator<kChannels> sums_;
  int warpgroup_;
  int warp_;
  PipelineState ring_{Memory::kStages, 0, 1};
  PipelineState buffer_{2, 0, 1};
};

}  // namespace onepass
