// The many-rows core's producer, which gathers scattered rows into 16-bit tiles and writes each
// tile's mask. mainloop_sm90a.cuh describes its key source and its barriers.
//
// A warp's lanes l and l + 16 look up its key number l, and eight lanes then move each row.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/many_rows/config_sm90a.cuh"

namespace onepass {

// `body` is null for a row that does not exist. The second pointer is to a 16-bit row's value, or
// to an FP8 row's scales.
struct FoundRow {
  const std::byte* body;
  const std::byte* value_or_scales;
};

struct FoundKey {
  int key = kNoKey;
  uint32_t query_mask = 0;  // A bit for each 8 rows that see it; valid for the lane's own groups.
  std::array<float, kRowGroups / 2> biases{};  // Of the lane's own groups, or one for all.
};

// The two lanes that look up a key take alternate groups of 8 rows.
__device__ inline int own_row_group(int i) { return 2 * i + lane_index() / 16; }

inline constexpr int kRowsAtOnce = kWarpSize / 8;

// The key number that the lane helps to move in a round, and that number's row in the tile.
__device__ inline int moved_number(int round) { return round * kRowsAtOnce + lane_index() / 8; }
__device__ inline int row_of_number(int number, int warp) {
  return number / 2 * 8 + 2 * warp + number % 2;
}

// Stands in for an FP8 row that does not exist, and for its scales. Under a condition, the loads
// would go to other registers, and the moves from those would wait for them at once.
inline constexpr int kLongestFp8Body = fp8_layout(ONEPASS_ROWS_FP8_656).body_bytes;
alignas(16) __device__ const std::array<std::byte, kLongestFp8Body> kZeroRow{};

// An FP8 row on its way to bfloat16. A lane has 8 channels of each panel.
template <onepass_row_format kFormat>
class Fp8Row {
 public:
  Fp8Row() = default;

  __device__ Fp8Row(const FoundRow& own, int number) {
    const std::byte* body = pointer_from_lane(own.body, number);
    const std::byte* scales =
        kExponents ? pointer_from_lane(own.value_or_scales, number) : body + kMaxValueSize;
    const int lane = lane_index() % 8;
#pragma unroll
    for (int panel = 0; panel < kFp8Panels; ++panel)
      fp8_[panel] = __ldca(reinterpret_cast<const uint2*>(body + panel * kPanelChannels) + lane);
    if constexpr (kLayout.has_scales()) scales_ = __ldca(reinterpret_cast<const Scales*>(scales));
    constexpr int kPlainOffset = kLayout.plain_offset;
    if constexpr (kHasPlain)
      plain_ = __ldca(reinterpret_cast<const uint4*>(body + kPlainOffset) + lane);
  }

  __device__ void store(SharedAddress first, int panel_bytes) const {
#pragma unroll
    for (int panel = 0; panel < kFp8Panels; ++panel) {
      const uint2 low = dequantize_e4m3(fp8_[panel].x);
      const uint2 high = dequantize_e4m3(fp8_[panel].y);
      Floats values = unpack(Vector<Float16>{{low.x, low.y, high.x, high.y}});
#pragma unroll
      for (float& value : values) value *= scale(panel);
      store_shared(first + panel * panel_bytes, pack<BFloat16>(values));
    }
    if constexpr (kHasPlain)
      store_shared(first + kFp8Panels * panel_bytes, to_vector<BFloat16>(plain_));
  }

 private:
  static constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  static constexpr bool kExponents = kLayout.scales_apart();

  using Scales = std::conditional_t<kExponents, uint2, float4>;

  static constexpr int kFp8Panels = kLayout.fp8_channels / kPanelChannels;
  static constexpr bool kHasPlain = kLayout.plain_channels > 0;

  [[nodiscard]] __device__ float scale(int panel) const {
    if constexpr (!kLayout.has_scales()) {
      return 1;
    } else if constexpr (kExponents) {
      return float_of(__byte_perm(panel < 4 ? scales_.x : scales_.y, 0, 0x4440 + panel % 4) << 23);
    } else {
      return std::array{scales_.x, scales_.y, scales_.z, scales_.w}[panel / 2];
    }
  }

  std::array<uint2, kFp8Panels> fp8_{};
  Scales scales_{};
  uint4 plain_{};
};

template <typename Memory, onepass_row_format kFormat>
class TileProducer {
 public:
  static constexpr bool kPlain = kFormat == ONEPASS_ROWS_PLAIN;

  // Each warp arrives once, and each thread again when its copies are complete.
  static constexpr int kArrivals = kWarpgroupWarps + (kPlain ? kWarpgroupSize : 0);

  __device__ explicit TileProducer(int warp) : warp_(warp) {}

  // Loads return in order, so a load that follows a tile's copies takes as long as they do. A key's
  // lookup is therefore software-pipelined: seek, find and finish run in successive steps. The
  // loads that cross from one step to the next share a scoreboard, so a step starts by waiting for
  // the last of them. That is why it looks up keys before it moves rows.
  template <typename Source>
  __device__ void run(const Source& source, int first_tile, int tiles, bool backwards) {
    const auto seek = [&](int step) {
      const int tile = first_tile + (backwards ? tiles - 1 - step : step);
      const int number = lane_index() % 16;
      return source.seek(tile * Memory::kKeys + row_of_number(number, warp_),
                         number < kNumbers && step < tiles);
    };
    if constexpr (kPlain) {
      copy_tiles(source, seek, tiles);
    } else {
      dequantize_tiles(source, seek, tiles);
    }
  }

 private:
  static constexpr int kNumbers = Memory::kKeys / kWarpgroupWarps;
  static constexpr int kRounds = kNumbers / kRowsAtOnce;
  static constexpr int kPanelBytes = sizeof(typename Memory::KeyPanel);

  using Fp8RowSet = std::array<Fp8Row<kFormat>, kRounds>;

  __device__ static Memory& memory() { return Memory::get(); }

  template <typename Source, typename Seek>
  __device__ void copy_tiles(const Source& source, Seek seek, int tiles) {
    const auto first = seek(0);
    auto sought = seek(1);
    auto found = source.find(first);
    for (int step = 0; step < tiles; ++step) {
      const FoundKey own = source.finish(found);
      const FoundRow row = source.locate(own.key);
      found = source.find(sought);
      sought = seek(step + 2);
      PipelineBarriers(memory().tile_empty).wait_for_previous(stage_);
      copy_rows(row, stage_.slot());
      PipelineBarriers(memory().tile_full)[stage_.slot()].arrive_after_copies();
      commit_tile(own);
    }
  }

  // FP8 rows take two more steps to reach L2, and another to reach registers.
  template <typename Source, typename Seek>
  __device__ void dequantize_tiles(const Source& source, Seek seek, int tiles) {
    const auto locate = [&](int key) {
      const FoundRow row = source.locate(key);
      return row.body != nullptr ? row : FoundRow{kZeroRow.data(), kZeroRow.data()};
    };
    const std::array first{seek(0), seek(1), seek(2)};
    auto sought = seek(3);
    std::array found{source.find(first[0]), source.find(first[1]), source.find(first[2])};
    Fp8RowSet rows;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      rows[round] = {locate(found[0].key), moved_number(round)};
    std::array next{locate(found[1].key), locate(found[2].key)};
    prefetch(next[0]);
    prefetch(next[1]);
    for (int step = 0; step < tiles; ++step) {
      const auto newest = source.find(sought);
      sought = seek(step + 4);
      PipelineBarriers(memory().tile_empty).wait_for_previous(stage_);
      dequantize_rows(rows, next[0], stage_.slot());
      commit_tile(source.finish(found[0]));
      found = {found[1], found[2], newest};
      next = {next[1], locate(newest.key)};
      prefetch(next[1]);
    }
  }

  __device__ void commit_tile(const FoundKey& own) {
    store_mask(own, memory().masks[stage_.slot()]);
    PipelineBarriers(memory().tile_full).arrive_as_warp(stage_);
    stage_.advance();
  }

  // Where the lane's 16 bytes of a round go in the stage's first panel.
  [[nodiscard]] __device__ SharedAddress own_vector(int stage, int round) const {
    return shared_address(&memory().tiles[stage]) + row_of_number(round * kRowsAtOnce, 0) * 128 +
           swizzled_offset<Memory::kKeys>(row_of_number(moved_number(0), warp_),
                                          lane_index() % 8 * kVectorSize);
  }

  __device__ void copy_rows(const FoundRow& own, int stage) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const std::byte* key = pointer_from_lane(own.body, moved_number(round));
      const std::byte* value = Memory::kValuesApart
                                   ? pointer_from_lane(own.value_or_scales, moved_number(round))
                                   : nullptr;
#pragma unroll
      for (int panel = 0; panel < Memory::kPanels; ++panel) {
        const std::byte* row = panel < Memory::kKeyPanels ? key : value;
        const std::byte* source = row + lane_index() % 8 * 16 + panel % Memory::kKeyPanels * 128;
        copy_async(own_vector(stage, round) + panel * kPanelBytes, source, key != nullptr);
      }
    }
  }

  __device__ static void prefetch(const FoundRow& row) {
    constexpr int kBytes = fp8_layout(kFormat).body_bytes;
    if (row.body == kZeroRow.data()) return;  // All blocks would queue for the same lines.
#pragma unroll
    for (int first = 0; first < kBytes; first += 256)
      prefetch_to_l2(row.body + min(first + lane_index() / 16 * 128, kBytes - 1));
    if constexpr (fp8_layout(kFormat).scales_apart()) prefetch_to_l2(row.value_or_scales);
  }

  __device__ void dequantize_rows(Fp8RowSet& rows, const FoundRow& next, int stage) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      rows[round].store(own_vector(stage, round), kPanelBytes);
      __syncwarp();  // Keeps the loads from moving up, where they would need more registers.
      rows[round] = {next, moved_number(round)};
      issue_loads_now();
    }
  }

  __device__ void store_mask(const FoundKey& own, Memory::TileMask& mask) const {
    const int number = lane_index() % 16;
#pragma unroll
    for (int i = 0; i < kRowGroups / 2; ++i) {
      const int group = own_row_group(i);
      const uint32_t visible = ballot((own.query_mask >> group & 1) != 0);
      if (number == 0) mask.visible[group][warp_] = static_cast<uint16_t>(visible >> lane_index());
      if (Memory::kBias == ScoreBias::kByQuery && number < kNumbers)
        mask.bias[group][warp_][number] = own.biases[i];
    }
    if (Memory::kBias == ScoreBias::kByKey && lane_index() < kNumbers)
      mask.bias[0][warp_][number] = own.biases[0];
  }

  int warp_;
  PipelineState stage_{Memory::kStages, 0, 1};
};

}  // namespace onepass
