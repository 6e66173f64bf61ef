// The prefill kernel's loader warps, which fill the tiles of keys and of values in *parts* of half
// their rows.
//
// Slots that the request does not see may hold NaN, so a part that reaches them is copied row by
// row, with zeros in their place. So are small pages, and 8-bit codes, which widen on the way.
#pragma once

#include <algorithm>
#include <array>

#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/gqa/cache_copies_hopper.cuh"
#include "ops/attention/gqa/prefill_memory_hopper.cuh"

namespace onepass {

template <typename T, int kSize>
class TileLoader {
  using Memory = PrefillMemory<kSize>;

 public:
  static constexpr int kPartKeys = Memory::kKeys / kTileParts;
  static constexpr int kSpareWarp = kWarpgroupWarps - 1;

  __device__ TileLoader(const GqaParams& params, const CacheMaps& maps, int warp)
      : params_(params), maps_(maps), warp_(warp), stage_(Memory::first_stage(params.cache)) {}

  // Takes the item's keys from the last to the first, so that those under a causal mask come with
  // the first step, which is slower anyway. Codes are fetched a step ahead, so they also have a
  // step -1.
  __device__ void load(const PrefillItem& item, int step) {
    const SlotRange valid = params_.visible(item.request);
    const int parts = has_spare_warp() && warp_ == kSpareWarp - 1 ? 2 : 1;
#pragma unroll 1
    for (part_ = warp_; part_ < warp_ + parts; ++part_) {
      const int first = item.first_key + (item.steps - 1 - step) * Memory::kKeys + first_row();
      if (params_.cache.is_coded()) {
        const bool has_next = step + 1 < item.steps;
        load_codes(item, first - Memory::kKeys, has_next ? valid : SlotRange{}, step >= 0);
      } else if (any_lane(maps_.box_rows > 0 && first >= valid.begin &&
                          first + kPartKeys <= valid.end)) {
        load_boxes(item, first);
      } else {
        load_rows(item, first, valid);
      }
    }
    if (step >= 0) stage_.advance();
  }

  // Each warp has its own part, but boxes are so little work that one takes its neighbour's too.
  [[nodiscard]] __device__ bool has_spare_warp() const { return maps_.box_rows > 0; }

  [[nodiscard]] __device__ int first_step() const { return params_.cache.is_coded() ? -1 : 0; }

 private:
  static constexpr int kRuns = kPartKeys / kRunKeys;

  [[nodiscard]] __device__ Operand operand() const {
    return static_cast<Operand>(part_ / kTileParts);
  }

  [[nodiscard]] __device__ int first_row() const { return part_ % kTileParts * kPartKeys; }

  [[nodiscard]] __device__ SharedAddress part() const {
    return Memory::tile(operand(), stage_) + first_row() * 128;
  }

  // Each lane finds where up to two of the part's rows are.
  class Rows {
   public:
    __device__ Rows(const TileLoader& loader, const PrefillItem& item, int first, SlotRange valid) {
      const KvCache& cache = loader.params_.cache;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int slot = first + i * kWarpSize + lane_index() % kPartKeys;
        own_[i] =
            cache.row(loader.operand(), cache.place(item.request.batch, slot, valid), item.kv_head);
      }
    }

    // Gives a function from a row of the run to its address.
    [[nodiscard]] __device__ auto of_run(int run) const {
      return [own = run < kWarpSize ? own_.front() : own_.back(), run](int row) {
        return pointer_from_lane(own, run + row);
      };
    }

   private:
    static constexpr int kEach = ceil_div(kPartKeys, kWarpSize);

    std::array<const std::byte*, kEach> own_;
  };

  __device__ void wait_for_stage() const { Memory::releases(operand()).wait_for_previous(stage_); }

  __device__ void announce_stores() const {
    fence_before_tma();
    Memory::loads(operand()).arrive_as_warp(stage_);
  }

  // Lane i finds the page of row i * box_rows.
  __device__ void load_boxes(const PrefillItem& item, int first) const {
    const int own = min(lane_index() * maps_.box_rows, kPartKeys - 1);
    const CachePlace place = params_.cache.place(item.request.batch, first + own);
    const int kv_head = uniform(item.kv_head);
    const TransferBarrier barrier = Memory::loads(operand())[stage_.slot()];
    wait_for_stage();
    if (elect_one()) barrier.arrive_expecting(kPartKeys * kSize * 2);
#pragma unroll 1
    for (int row = 0, lane = 0; row < kPartKeys; row += maps_.box_rows, ++lane) {
      const int page = from_lane(place.page, lane);
      const int row_in_page = from_lane(place.row, lane);
      if (!elect_one()) continue;
#pragma unroll
      for (int panel = 0; panel < Memory::kPanels; ++panel)
        load_box(part() + row * 128 + panel * Memory::kKeyPanelBytes, maps_[operand()],
                 {page, kv_head, row_in_page, panel * kPanelChannels}, barrier);
    }
    __syncwarp();
  }

  __device__ void load_rows(const PrefillItem& item, int first, SlotRange valid) const {
    const Rows rows(*this, item, first, valid);
    const RunVectors<2 * kSize> vectors;
    wait_for_stage();
#pragma unroll 1
    for (int run = 0; run < kPartKeys; run += kRunKeys) {
      vectors.copy(rows.of_run(run), params_.cache.row_bytes, [&](int row, int byte) {
        return part() + run * 128 + swizzled_offset<Memory::kKeys>(row, byte / 2);
      });
    }
    wait_for_all_copies();
    announce_stores();
  }

  // Each lane widens the codes that it copied itself, and then fetches the next tile's in their
  // place. Every run commits a group of copies, so a run's own are the oldest of kRuns.
  __device__ void load_codes(const PrefillItem& item, int next_first, SlotRange next_valid,
                             bool widens) const {
    const Rows rows(*this, item, next_first, next_valid);
    const RunVectors<kSize> vectors;
    if (widens) {
      wait_for_stage();
    } else {
      wait_for_all_copies();
    }
#pragma unroll 1
    for (int run = 0; run < kPartKeys; run += kRunKeys) {
      const SharedAddress codes =
          shared_address(&Memory::get().tiles.back()) + (part_ * kPartKeys + run) * kSize;
      if (widens) widen_run(vectors, codes, part() + run * 128);
      vectors.copy(rows.of_run(run), params_.cache.row_bytes,
                   [&](int row, int byte) { return codes + row * kSize + byte; });
      commit_copies();
    }
    if (widens) announce_stores();
  }

  __device__ void widen_run(const RunVectors<kSize>& vectors, SharedAddress codes,
                            SharedAddress destination) const {
    constexpr int kBatch = std::min(RunVectors<kSize>::kCount, 4);
    wait_for_copies<kRuns - 1>();
    with_widening<T>(params_.cache.dtype, [&](auto widen) {
#pragma unroll 1
      for (int first = 0; first < RunVectors<kSize>::kCount; first += kBatch) {
        // Lanes of adjacent panels take their halves in opposite order, to use different banks.
        const int swap = vectors.byte(0) / kPanelChannels % 2 * kVectorSize;
        std::array<uint2, 2 * kBatch> words;
#pragma unroll
        for (int e = 0; e < 2 * kBatch; ++e)
          words[e] = load_shared_words(codes + vectors.row(first + e / 2) * kSize +
                                       vectors.byte(0) + (e % 2 * kVectorSize ^ swap));
#pragma unroll
        for (int e = 0; e < 2 * kBatch; ++e) {
          const uint2 low = widen(words[e].x);
          const uint2 high = widen(words[e].y);
          const int channel = vectors.byte(0) + (e % 2 * kVectorSize ^ swap);
          store_shared(
              destination + swizzled_offset<Memory::kKeys>(vectors.row(first + e / 2), channel),
              uint4{low.x, low.y, high.x, high.y});
        }
      }
    });
  }

  const GqaParams& params_;
  const CacheMaps& maps_;
  int warp_;
  int part_ = 0;  // Counted through both tiles.
  RingCursor stage_;
};

}  // namespace onepass
