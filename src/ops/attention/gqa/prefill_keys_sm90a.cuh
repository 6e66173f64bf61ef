// The prefill kernel's loader warps. Each fills a *part* of every tile of keys or of values: half
// of its rows. Their instructions delay the row warps, so the usual loop is kept short.
//
// Slots that the request does not see may hold NaN, so a part that reaches them is copied row by
// row, with zeros in their place. So are small pages, and 8-bit codes, which widen on the way.
#pragma once

#include <algorithm>
#include <array>

#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/gqa/cache_copies_sm90.cuh"
#include "ops/attention/gqa/prefill_memory_sm90a.cuh"

namespace onepass {

template <typename Variant>
class TileLoader {
  static constexpr int kSize = Variant::kSize;
  using Memory = PrefillMemory<Variant>;

 public:
  static constexpr int kPartKeys = Memory::kKeys / kTileParts;

  __device__ TileLoader(const GqaParams& params, const CacheMaps& maps, int warp)
      : params_(params), maps_(maps), warp_(warp), stage_(Memory::first_stage()) {}

  // Takes the steps from `begin` to `end`. Keys go from the last to the first, so that those under
  // a causal mask come with the first step, which is slower anyway.
  __device__ void load(const PrefillItem& item, int begin, int end) {
    const SlotRange valid = params_.visible(item.request);
    const int last = uniform(item.first_key + (item.steps - 1) * Memory::kKeys) + first_row();
    const int first = last - begin * Memory::kKeys;
    const int stop = last - end * Memory::kKeys;
    if constexpr (Variant::kQuantized) {
      const SlotRange own{max(valid.begin, item.first_key), valid.end};
      stream_codes(item, first, stop, own, /*starts=*/begin == 0);
    } else {
      stream_plain(item, first, stop, {uniform(valid.begin), uniform(valid.end)});
    }
  }

 private:
  static constexpr int kRuns = kPartKeys / kRunKeys;

  [[nodiscard]] __device__ Operand operand() const {
    return static_cast<Operand>(warp_ / kTileParts);
  }

  [[nodiscard]] __device__ int first_row() const { return warp_ % kTileParts * kPartKeys; }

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
        own_[i] = cache.row(loader.operand(), cache.locate(item.request.batch, slot, valid),
                            item.kv_head);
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
    fence_async_proxy();
    Memory::loads(operand()).arrive_as_warp(stage_);
  }

  // These two take the parts that start at `first` and each tile further down, until `stop`.
  __device__ void stream_plain(const PrefillItem& item, int first, int stop, SlotRange valid) {
    const int batch = uniform(item.request.batch);
    const int kv_head = uniform(item.kv_head);
    const auto is_whole = [&] { return first >= valid.begin && first + kPartKeys <= valid.end; };
    const auto advance = [&] { first -= Memory::kKeys, stage_.advance(); };
    while (first > stop) {
      if (maps_.box_rows == 0 || !is_whole()) {
        load_rows(item, first, valid);
        advance();
      } else if (params_.cache.page_table) {
        load_pages(batch, kv_head, first);
        advance();
      } else {
        const int lowest = max(stop + 1, valid.begin);
#pragma unroll 1
        for (; first >= lowest; first -= Memory::kKeys, stage_.advance()) {
          expect_boxes();
          load_boxes(params_.cache.locate_unpaged(batch, first), kv_head, 0);
        }
      }
    }
  }

  // Codes are fetched a step ahead.
  __device__ void stream_codes(const PrefillItem& item, int first, int stop, SlotRange valid,
                               bool starts) {
    if (first == stop) return;
    bool widens = !starts;
#pragma unroll 1
    for (int next = widens ? first - Memory::kKeys : first; next >= stop; next -= Memory::kKeys) {
      load_codes(item, next, valid, widens);
      if (widens) stage_.advance();
      widens = true;
    }
  }

  __device__ Mbarrier barrier() const { return Memory::loads(operand())[stage_.slot()]; }

  __device__ void expect_boxes() const {
    wait_for_stage();
    if (elect_one()) barrier().arrive_expecting(kPartKeys * kSize * 2);
  }

  // One for each panel, from the part's `row` on.
  __device__ void load_boxes(CacheLocation place, int kv_head, int row) const {
    if (!elect_one()) return;
#pragma unroll
    for (int panel = 0; panel < Memory::kPanels; ++panel)
      tma_load(part() + row * 128 + panel * Memory::kKeyPanelBytes, maps_[operand()],
               {place.page, kv_head, place.row, panel * kPanelChannels}, barrier());
  }

  // Each lane finds the page of one run.
  __device__ void load_pages(int batch, int kv_head, int first) const {
    const CacheLocation own = params_.cache.locate(batch, first + lane_index() % kRuns * kRunKeys);
    expect_boxes();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if ((run * kRunKeys & (maps_.box_rows - 1)) == 0)
        load_boxes({from_lane(own.page, run), from_lane(own.row, run)}, kv_head, run * kRunKeys);
    }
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
          shared_address(&Memory::get().tiles.back()) + (warp_ * kPartKeys + run) * kSize;
      if (widens) widen_run(vectors, codes, part() + run * 128);
      vectors.template copy<4>(rows.of_run(run), params_.cache.row_bytes,
                               [&](int row, int byte) { return codes + row * kSize + byte; });
      commit_copies();
    }
    if (widens) announce_stores();
  }

  __device__ void widen_run(const RunVectors<kSize>& vectors, SharedAddress codes,
                            SharedAddress destination) const {
    constexpr int kBatch = std::min(RunVectors<kSize>::kCount, 4);
    wait_for_copies<kRuns - 1>();
    with_dequantizer<typename Variant::Element>(params_.cache.dtype, [&](auto widen) {
#pragma unroll 1
      for (int first = 0; first < RunVectors<kSize>::kCount; first += kBatch) {
        // Lanes of adjacent panels take their halves in opposite order, to use different banks.
        const int swap = vectors.byte(0) / kPanelChannels % 2 * kVectorSize;
        std::array<uint2, 2 * kBatch> words;
#pragma unroll
        for (int e = 0; e < 2 * kBatch; ++e)
          words[e] = load_shared_words<uint2>(codes + vectors.row(first + e / 2) * kSize +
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
  PipelineState stage_;
};

}  // namespace onepass
