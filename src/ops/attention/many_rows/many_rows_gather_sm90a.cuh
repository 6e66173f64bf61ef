// The many-rows core's gather warps, which fill its ring of tiles with 16-bit rows.
//
// A warp's lanes l and l + 16 find its key number l, and eight lanes then move each row.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/common/row_formats.h"
#include "ops/attention/many_rows/many_rows_memory_sm90a.cuh"

namespace onepass {

// A row that does not exist has no body. Its companion is its scales or its value.
struct FoundRow {
  const std::byte* body;
  const std::byte* companion;
};

struct FoundKey {
  int key = kNoKey;
  uint32_t viewers = 0;  // A bit for each group of 8 rows that sees it, at least the lane's own.
  std::array<float, kRowGroups / 2> biases{};  // Of the lane's own groups, or one for all.
};

// The two lanes that find a key share the groups of rows between them.
__device__ inline int own_row_group(int i) { return 2 * i + lane_index() / 16; }

inline constexpr int kRowsAtOnce = kWarpSize / 8;

// The key number that the lane helps to move in a round, and its place in the tile.
__device__ inline int moved_number(int round) { return round * kRowsAtOnce + lane_index() / 8; }
__device__ inline int place_of_number(int number, int warp) {
  return number / 2 * 8 + 2 * warp + number % 2;
}

// An FP8 row on its way to bfloat16. A lane has 8 channels of each panel.
template <onepass_row_format kFormat>
class WidenedRow {
 public:
  WidenedRow() = default;

  __device__ WidenedRow(const FoundRow& own, int number) {
    const std::byte* body = pointer_from_lane(own.body, number);
    const std::byte* scales =
        kExponents ? pointer_from_lane(own.companion, number) : body + kMaxValueSize;
    if (body == nullptr) return;
    const int lane = lane_index() % 8;
#pragma unroll
    for (int panel = 0; panel < kCodedPanels; ++panel)
      codes_[panel] = __ldca(reinterpret_cast<const uint2*>(body + panel * kPanelChannels) + lane);
    scales_ = __ldca(reinterpret_cast<const Scales*>(scales));
    constexpr int kPlainOffset = kLayout.plain_offset;
    if constexpr (kHasPlain)
      plain_ = __ldca(reinterpret_cast<const uint4*>(body + kPlainOffset) + lane);
  }

  __device__ void store(SharedAddress first, int panel_bytes) const {
#pragma unroll
    for (int panel = 0; panel < kCodedPanels; ++panel) {
      const uint2 low = dequantize_e4m3(codes_[panel].x);
      const uint2 high = dequantize_e4m3(codes_[panel].y);
      Floats values = unpack(Vector<Float16>{{low.x, low.y, high.x, high.y}});
#pragma unroll
      for (float& value : values) value *= scale(panel);
      store_shared(first + panel * panel_bytes, pack<BFloat16>(values));
    }
    if constexpr (kHasPlain)
      store_shared(first + kCodedPanels * panel_bytes, to_vector<BFloat16>(plain_));
  }

 private:
  static constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  static constexpr bool kExponents = kLayout.scales_apart;

  using Scales = std::conditional_t<kExponents, uint2, float4>;

  static constexpr int kCodedPanels = kLayout.fp8_channels / kPanelChannels;
  static constexpr bool kHasPlain = kLayout.plain_channels > 0;

  [[nodiscard]] __device__ float scale(int panel) const {
    if constexpr (kExponents) {
      return float_of(__byte_perm(panel < 4 ? scales_.x : scales_.y, 0, 0x4440 + panel % 4) << 23);
    } else {
      return std::array{scales_.x, scales_.y, scales_.z, scales_.w}[panel / 2];
    }
  }

  std::array<uint2, kCodedPanels> codes_{};
  Scales scales_{};
  uint4 plain_{};
};

template <typename Memory, onepass_row_format kFormat>
class TileGatherer {
 public:
  static constexpr bool kPlain = kFormat == ONEPASS_ROWS_PLAIN;

  // Each warp arrives once, and each thread again when its copies are complete.
  static constexpr int kArrivals = kWarpgroupWarps + (kPlain ? kWarpgroupSize : 0);

  __device__ explicit TileGatherer(int warp) : warp_(warp) {}

  // Loads return in order, so one that follows a tile's copies takes as long as they do. Each step
  // of a lookup therefore has a turn to itself.
  template <typename Source>
  __device__ void run(const Source& source, int first_tile, int tiles, bool backwards) {
    const auto seek = [&](int turn) {
      const int tile = first_tile + (backwards ? tiles - 1 - turn : turn);
      const int number = lane_index() % 16;
      return source.seek(tile * Memory::kKeys + place_of_number(number, warp_),
                         number < kNumbers && turn < tiles);
    };
    std::array<decltype(seek(0)), kLead> first;
#pragma unroll
    for (int turn = 0; turn < kLead; ++turn) first[turn] = seek(turn);
    auto sought = seek(kLead);
    std::array<decltype(source.find(sought)), kLead> found;
#pragma unroll
    for (int turn = 0; turn < kLead; ++turn) found[turn] = source.find(first[turn]);

    const auto row_of = [&](int lead) { return source.locate(found[lead].key); };
    [[maybe_unused]] CodedRows coded;  // NOLINT(misc-const-correctness): plain rows leave it alone.
    if constexpr (!kPlain) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) coded[round] = {row_of(0), moved_number(round)};
      prefetch(row_of(1));
    }
    for (int turn = 0; turn < tiles; ++turn, ring_.advance()) {
      if constexpr (!kPlain) prefetch(row_of(2));
      PipelineBarriers(memory().consumed).wait_for_previous(ring_);
      if constexpr (kPlain) {
        copy_rows(row_of(0), ring_.slot());
        PipelineBarriers(memory().gathered)[ring_.slot()].arrive_after_copies();
      } else {
        widen_rows(coded, row_of(1), ring_.slot());
      }
      store_mask(source.finish(found[0]), memory().masks[ring_.slot()]);
      PipelineBarriers(memory().gathered).arrive_as_warp(ring_);
#pragma unroll
      for (int lead = 1; lead < kLead; ++lead) found[lead - 1] = found[lead];
      found.back() = source.find(sought);
      sought = seek(turn + 1 + kLead);
    }
  }

 private:
  static constexpr int kNumbers = Memory::kKeys / kWarpgroupWarps;
  static constexpr int kRounds = kNumbers / kRowsAtOnce;
  static constexpr int kPanelBytes = sizeof(typename Memory::KeyPanel);

  // The tiles whose keys are known. FP8 rows take a turn into L2 and another into registers.
  static constexpr int kLead = kPlain ? 1 : 3;

  using CodedRows = std::array<WidenedRow<kFormat>, kRounds>;

  __device__ static Memory& memory() { return Memory::get(); }

  // In the first panel.
  [[nodiscard]] __device__ SharedAddress own_vector(int stage, int round) const {
    return shared_address(&memory().tiles[stage]) + place_of_number(round * kRowsAtOnce, 0) * 128 +
           swizzled_offset<Memory::kKeys>(place_of_number(moved_number(0), warp_),
                                          lane_index() % 8 * kVectorSize);
  }

  __device__ void copy_rows(const FoundRow& own, int stage) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const std::byte* key = pointer_from_lane(own.body, moved_number(round));
      const std::byte* value =
          Memory::kValuesApart ? pointer_from_lane(own.companion, moved_number(round)) : nullptr;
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
    if (row.body == nullptr) return;
#pragma unroll
    for (int first = 0; first < kBytes; first += 256)
      prefetch_to_l2(row.body + min(first + lane_index() / 16 * 128, kBytes - 1));
    prefetch_to_l2(row.companion);
  }

  __device__ void widen_rows(CodedRows& rows, const FoundRow& next, int stage) const {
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
      const uint32_t visible = ballot((own.viewers >> group & 1) != 0);
      if (number == 0) mask.visible[group][warp_] = static_cast<uint16_t>(visible >> lane_index());
      if (Memory::kBias == Bias::kByQuery && number < kNumbers)
        mask.bias[group][warp_][number] = own.biases[i];
    }
    if (Memory::kBias == Bias::kByKey && lane_index() < kNumbers)
      mask.bias[0][warp_][number] = own.biases[0];
  }

  int warp_;
  PipelineState ring_{Memory::kStages, 0, 1};
};

}  // namespace onepass
