// The prefill kernel's producer warpgroup. prefill_sm90a.cuh has the consumers and the barriers.
//
//   Warp   16-bit cache by TMA   Otherwise             In the append       Afterwards
//   0      loads the K tiles     their first halves                        paces the claims
//   1                            their second halves   claims the shares   prefetches Q to L2
//   2      loads the V tiles     their first halves    counts them in
//   3                            their second halves   is the scheduler    is the scheduler
//
// The producers' instructions take issue slots from the consumers, so the usual loops are short.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <type_traits>

#include "device/dependent_launch.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/gqa/cache_copies_sm90.cuh"
#include "ops/attention/gqa/prefill_append_sm90a.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"
#include "ops/attention/gqa/prefill_scheduler.cuh"

namespace onepass {

// ---- Loads of K and V tiles ---------------------------------------------------------------------
//
// In shared memory a tile is a panel for every 64 channels, with a swizzled row of 128 bytes for
// each key. For each of its tiles, a warp waits on the buffer's empty barrier, and arrives once on
// its full one. Rows come by TMA, or by cp.async if the pages are small or uneven and the maps'
// box_rows is 0.
//
// A TMA box may reach beyond the slots that a request sees, and those may hold NaN. In K the mask
// hides them. In V a weight of 0 would not, so the warp waits for such rows and writes zeros there.

// What both loaders use. Warps 0 and 1 of the producer warpgroup have the K tiles, and warps 2 and
// 3 the V tiles.
template <typename Variant>
class LoaderWarp {
 public:
  // `warp` counts within the producer warpgroup.
  __device__ LoaderWarp(const GqaParams& params, const CacheMaps& maps, int warp)
      : params_(params), maps_(maps), warp_(warp), ring_(Smem::kBuffers, warp / 2, 2) {}

  __device__ void prefetch_map() const {
    if (maps_.box_rows != 0 && elect_one()) prefetch_tensor_map(maps_[operand()]);
  }

 protected:
  using Smem = PrefillSharedMemory<Variant>;
  static constexpr int kSize = Variant::kSize;
  static constexpr int kKeys = Smem::kKeys;
  static constexpr int kHalfKeys = kKeys / 2;

  // The rows of a work tile's KV head.
  struct Source {
    int batch;
    int kv_head;
    SlotRange valid;
    int highest;  // The first slot of the tile that is loaded first.

    // The highest keys come first, so that those under a causal mask come with the first step,
    // which is slower anyway.
    [[nodiscard]] __device__ int first_slot(int tile) const { return highest - tile * kKeys; }
  };

  [[nodiscard]] __device__ Source source_of(const PrefillWorkTile& work) const {
    const SlotRange valid = params_.visible(work.request);
    return {.batch = uniform(work.request.batch),
            .kv_head = uniform(work.kv_head),
            .valid = {uniform(valid.begin), uniform(valid.end)},
            .highest = uniform(work.first_key + (work.steps - 1) * kKeys)};
  }

  [[nodiscard]] __device__ Operand operand() const { return static_cast<Operand>(warp_ / 2); }
  [[nodiscard]] __device__ int half_row() const { return warp_ % 2 * kHalfKeys; }
  [[nodiscard]] __device__ SharedAddress tile() const { return Smem::tile(ring_.slot()); }

  // One of the warp's two barriers for the copies that it waits for itself.
  [[nodiscard]] __device__ Mbarrier landed(int which) const {
    return PipelineBarriers(Smem::get().landed)[2 * warp_ + which];
  }

  // Waits until all consumers have released the buffer's previous tile. On the first lap of the
  // ring there is none, and this returns at once.
  __device__ void wait_until_empty() const { Smem::empty().wait_for_previous(ring_); }

  // Follows ordinary stores and cp.async, whose bytes wgmma sees only after a proxy fence.
  __device__ void arrive_on_full() const {
    fence_async_proxy();
    Smem::full().arrive_as_warp(ring_);
  }

  // ---- By TMA -----------------------------------------------------------------------------------

  // The TMA boxes of up to a tile's rows. A box that has no valid row arrives as zeros.
  class Boxes {
   public:
    // Each lane looks up the page of one run of the `rows` slots from `first` on.
    __device__ Boxes(const LoaderWarp& loader, const Source& source, int first, int rows)
        : loader_(loader), source_(source), first_(first) {
      const int slot = first + lane_index() * kRunKeys % rows;
      if (cache().page_table && slot < source.valid.end) own_ = cache().locate(source.batch, slot);
    }

    // Calls issue(row less `first_row`, its place) in one lane, for each box of kRows of the rows.
    template <int kRows, typename Issue>
    __device__ void for_each(int first_row, Issue issue) const {
#pragma unroll 1
      for (int row = 0; row < kRows; row += loader_.maps_.box_rows) {
        const CacheLocation place = place_of(first_row + row);
        if (elect_one()) issue(row, place);
      }
    }

   private:
    [[nodiscard]] __device__ const KvCache& cache() const { return loader_.params_.cache; }

    [[nodiscard]] __device__ CacheLocation place_of(int row) const {
      if (cache().page_table) {
        const int lane = not_negative(row) / kRunKeys;
        return {from_lane(own_.page, lane), from_lane(own_.row, lane)};
      }
      const int slot = first_ + row;
      return slot < source_.valid.end ? cache().locate_unpaged(source_.batch, slot)
                                      : CacheLocation{};
    }

    const LoaderWarp& loader_;
    const Source& source_;
    int first_;
    CacheLocation own_;
  };

  // Whether the `rows` slots from `first` on need zero_invalid_rows().
  [[nodiscard]] __device__ bool needs_zeros(const Source& source, int first, int rows) const {
    return operand() == Operand::kValues &&
           (first < source.valid.begin || first + rows > source.valid.end);
  }

  // For the `rows` rows at `destination`, whose first is slot `first`.
  __device__ static void zero_invalid_rows(const Source& source, int first, int rows,
                                           SharedAddress destination) {
    const int lane = late_lane_index();
#pragma unroll 2
    for (int top = 0; top < rows; top += kWarpSize / 8) {
      const int row = top + lane / 8;
#pragma unroll
      for (int panel = 0; panel < Smem::kPanels; ++panel) {
        if (!source.valid.holds(first + row))
          store_shared(destination + panel * Smem::kKeyPanelBytes + row * 128 + lane % 8 * 16,
                       uint4{});
      }
    }
  }

  // ---- By cp.async ------------------------------------------------------------------------------

  // The addresses of half a tile's rows in the cache, up to two to a lane. An invalid row's is
  // null.
  class RowAddresses {
   public:
    __device__ RowAddresses(const LoaderWarp& loader, const Source& source, int first) {
      const KvCache& cache = loader.params_.cache;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int slot = first + i * kWarpSize + lane_index() % kHalfKeys;
        own_[i] = cache.row(loader.operand(), cache.locate(source.batch, slot, source.valid),
                            source.kv_head);
      }
    }

    // Gives a function from a row of the run to its address. `run` is the run's first row.
    [[nodiscard]] __device__ auto of_run(int run) const {
      return [own = run < kWarpSize ? own_.front() : own_.back(), run](int row) {
        return pointer_from_lane(own, run + row);
      };
    }

   private:
    static constexpr int kEach = ceil_div(kHalfKeys, kWarpSize);

    std::array<const std::byte*, kEach> own_;
  };

  const GqaParams& params_;
  const CacheMaps& maps_;
  int warp_;
  PipelineState ring_;
  int landed_phase_ = 0;
};

// Copies rows straight into the ring. By TMA, one warp suffices for a tile.
template <typename Variant>
class Loader16Bit : public LoaderWarp<Variant> {
  using Base = LoaderWarp<Variant>;
  using Base::kHalfKeys, Base::kKeys, Base::maps_, Base::params_, Base::ring_;
  using typename Base::Smem, typename Base::Source;

 public:
  using Base::Base;

  // On pages, a work tile starts at a multiple of the box, so a larger one would add masked keys.
  static CacheMaps make_maps(const GqaParams& params) { return CacheMaps::of(params, kHalfKeys); }

  __device__ static int warps_per_tile(const CacheMaps& maps) { return maps.box_rows != 0 ? 1 : 2; }

  // Loads the warp's part of the work tile's tiles [begin, end), counted in the order of loading.
  __device__ void load(const PrefillWorkTile& work, int begin, int end) {
    if (begin == end || this->warp_ % 2 >= warps_per_tile(maps_)) return;
    const Source source = this->source_of(work);
#pragma unroll 1
    for (int tile = begin; tile < end; ++tile, ring_.advance()) {
      const int first = source.first_slot(tile);
      maps_.box_rows != 0 ? load_boxes(source, first) : copy_half(source, first + this->half_row());
    }
  }

 private:
  __device__ void load_boxes(const Source& source, int first) {
    const typename Base::Boxes boxes(*this, source, first, kKeys);
    const bool needs_zeros = this->needs_zeros(source, first, kKeys);
    const Mbarrier barrier = needs_zeros ? this->landed(0) : Smem::full()[ring_.slot()];
    this->wait_until_empty();
    if (elect_one()) barrier.arrive_expecting(Smem::kTileBytes);
    boxes.template for_each<kKeys>(0, [&](int row, CacheLocation place) {
#pragma unroll
      for (int panel = 0; panel < Smem::kPanels; ++panel)
        tma_load(this->tile() + row * 128 + panel * Smem::kKeyPanelBytes, maps_[this->operand()],
                 {place.page, source.kv_head, place.row, panel * kPanelChannels}, barrier);
    });
    if (!needs_zeros) return;
    barrier.wait(this->landed_phase_);
    this->landed_phase_ ^= 1;
    Base::zero_invalid_rows(source, first, kKeys, this->tile());
    this->arrive_on_full();
  }

  __device__ void copy_half(const Source& source, int first) const {
    const typename Base::RowAddresses rows(*this, source, first);
    const RunVectors<2 * Variant::kSize> vectors;
    const SharedAddress half = this->tile() + this->half_row() * 128;
    this->wait_until_empty();
#pragma unroll 1
    for (int run = 0; run < kHalfKeys; run += kRunKeys) {
      vectors.copy(rows.of_run(run), params_.cache.row_bytes, [&](int row, int byte) {
        return half + run * 128 + swizzled_offset<kKeys>(row, byte / 2);
      });
    }
    wait_for_all_copies();
    this->arrive_on_full();
  }
};

// Fetches half a tile's codes a step ahead into a staging buffer, and dequantises them from there
// into the ring. It does so in two *parts*, so that one is in flight while it works on the other.
template <typename Variant>
class Loader8Bit : public LoaderWarp<Variant> {
  using Base = LoaderWarp<Variant>;
  using Base::kHalfKeys, Base::kKeys, Base::kSize, Base::maps_, Base::params_, Base::ring_;
  using typename Base::Smem, typename Base::Source;

 public:
  using Base::Base;

  static CacheMaps make_maps(const GqaParams& params) {
    return CacheMaps::of(params, kPartKeys, kBoxBytes / 2);
  }

  __device__ static int warps_per_tile(const CacheMaps& /*maps*/) { return 2; }

  // As Loader16Bit's.
  __device__ void load(const PrefillWorkTile& work, int begin, int end) {
    if (begin == end) return;
    const Source source = this->source_of(work);
    const int steps = uniform(work.steps);
    if (maps_.box_rows != 0) {
      load_with(source, begin, end, steps, [&](int first) { return box_fetcher(source, first); });
    } else {
      load_with(source, begin, end, steps, [&](int first) { return row_fetcher(source, first); });
    }
  }

 private:
  static constexpr int kPartKeys = std::max(kHalfKeys / 2, kRunKeys);
  static constexpr int kParts = kHalfKeys / kPartKeys;
  static constexpr int kBoxBytes = std::min(kSize, 128);  // Of a row.

  // fetcher(first slot) looks up a half's pages, and returns a function that fetches a part of it.
  template <typename Fetcher>
  __device__ void load_with(const Source& source, int begin, int end, int steps, Fetcher fetcher) {
    // A work tile starts with a round that only fetches.
#pragma unroll 1
    for (int tile = begin == 0 ? -1 : begin; tile < end; ++tile) {
      const int first = source.first_slot(tile) + this->half_row();
      const bool has_next = tile + 1 < steps;
      const auto fetch = fetcher(has_next ? first - kKeys : first);
      const SharedAddress half = this->tile() + this->half_row() * 128;
      if (tile >= 0) this->wait_until_empty();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (tile >= 0) dequantize_part(part, half + part * kPartKeys * 128);
        if (has_next) fetch(part);
      }
      if (tile < 0) continue;
      if (this->needs_zeros(source, first, kHalfKeys)) [[unlikely]]
        Base::zero_invalid_rows(source, first, kHalfKeys, half);
      this->arrive_on_full();
      this->landed_phase_ ^= 1;
      ring_.advance();
    }
  }

  [[nodiscard]] __device__ SharedAddress staging(int part) const {
    return Smem::tile(Smem::kBuffers) + (this->warp_ * kHalfKeys + part * kPartKeys) * kSize;
  }

  // A part has TMA's swizzle for rows of kBoxBytes.
  __device__ static uint32_t staged_offset(uint32_t row, uint32_t byte) {
    if constexpr (kBoxBytes == 128) return swizzled_offset<kPartKeys>(row, byte / 2);
    return row * 64 + (byte / 16 ^ row / 2 % 4) * 16;
  }

  [[nodiscard]] __device__ auto box_fetcher(const Source& source, int first) const {
    const typename Base::Boxes boxes(*this, source, first, kHalfKeys);
    return [this, boxes, kv_head = source.kv_head](int part) {
      const Mbarrier barrier = this->landed(part);
      if (elect_one()) barrier.arrive_expecting(kPartKeys * kSize);
      const auto issue = [&](int row, CacheLocation place) {
#pragma unroll
        for (int byte = 0; byte < kSize; byte += kBoxBytes)
          tma_load(staging(part) + row * kBoxBytes + byte * kPartKeys, maps_[this->operand()],
                   {place.page, kv_head, place.row, byte / 2}, barrier);
      };
      boxes.template for_each<kPartKeys>(part * kPartKeys, issue);
    };
  }

  [[nodiscard]] __device__ auto row_fetcher(const Source& source, int first) const {
    return [this, rows = typename Base::RowAddresses(*this, source, first)](int part) {
      const RunVectors<kSize> vectors;
#pragma unroll 1
      for (int run = 0; run < kPartKeys; run += kRunKeys) {
        vectors.template copy<2>(
            rows.of_run(part * kPartKeys + run), params_.cache.row_bytes,
            [&](int row, int byte) { return staging(part) + staged_offset(run + row, byte); });
      }
      this->landed(part).arrive_after_copies();
    };
  }

  // The warp takes *blocks* of 8 rows by 64 channels, 16 channels to a lane. Eight adjacent lanes
  // have the same channels of different rows, which the swizzles put in different banks.
  __device__ void dequantize_part(int part, SharedAddress destination) const {
    constexpr int kBlocks = kPartKeys / 8 * Smem::kPanels;
    constexpr int kBatch = 4;
    const int row = lane_index() % 8;
    const int channel = lane_index() / 8 * 16;
    const auto down = [](int block) { return block / Smem::kPanels * 8; };
    const auto panel = [](int block) { return block % Smem::kPanels; };
    const auto load_block = [&](int block) {
      const int across = panel(block) * kPanelChannels;
      const uint32_t in_block = staged_offset(row, channel + across % kBoxBytes);
      return load_shared_words<uint4>(staging(part) + in_block + down(block) * kBoxBytes +
                                      across / kBoxBytes * kBoxBytes * kPartKeys);
    };
    const auto store_vector = [&](int block, int vector, uint2 low, uint2 high) {
      const uint32_t in_block = swizzled_offset<kKeys>(row, channel + vector * kVectorSize);
      store_shared(destination + in_block + down(block) * 128 + panel(block) * Smem::kKeyPanelBytes,
                   uint4{low.x, low.y, high.x, high.y});
    };

    this->landed(part).wait(this->landed_phase_);
    std::array<uint4, kBatch> codes;
#pragma unroll
    for (int block = 0; block < kBatch; ++block) codes[block] = load_block(block);
    with_dequantizer<typename Variant::Element>(params_.cache.dtype, [&](auto dequantize) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint4 own = codes[block % kBatch];
        store_vector(block, 0, dequantize(own.x), dequantize(own.y));
        store_vector(block, 1, dequantize(own.z), dequantize(own.w));
        if (block + kBatch < kBlocks) codes[block % kBatch] = load_block(block + kBatch);
      }
    });
    __syncwarp();
  }
};

template <typename Variant>
using TileLoader =
    std::conditional_t<Variant::kQuantized, Loader8Bit<Variant>, Loader16Bit<Variant>>;

// ---- A producer warp ----------------------------------------------------------------------------

template <typename Variant>
__device__ void prefetch_queries(const GqaParams& params, const PrefillPlan& plan,
                                 const PrefillWorkTile& work) {
  using T = Variant::T;
  const int rows = uniform(work.real_rows);
#pragma unroll 1
  for (int first = 0; first < rows; first += kWarpSize) {
    const auto [token, head] =
        identify_row(params, plan, work, min(first + lane_index(), rows - 1));
    const T* query = work.request.in<const T>(params.attention.q, token, head);
#pragma unroll
    for (int channel = 0; channel < Variant::kSize; channel += kPanelChannels) {
      if (channel < params.attention.sizes.key) prefetch_to_l2(query + channel);
    }
  }
}

// `warp` counts within the warpgroup. All warps load, and each has one further duty.
template <typename Variant>
class PrefillProducer {
 public:
  __device__ PrefillProducer(const GqaParams& params, const PrefillPlan& plan,
                             const CacheMaps& maps, PrefillCounters* counters, int warp)
      : params_(params),
        plan_(plan),
        warp_(warp),
        scheduler_(params, plan, maps.alignment, counters),
        append_(params, plan, counters),
        loader_(params, maps, warp) {}

  __device__ __forceinline__ void run() {
    start();
    wait_for_previous_launch();
    // The bound is never reached. Without one, ptxas takes this for a spin loop whose lanes may
    // part.
    for (uint32_t index = 0; index < UINT32_MAX; ++index) {
      const PrefillWorkTile& work = Smem::wait_for_work(index);
      if (uniform(work.rows) == 0) break;
      if (warp_ == kPrefetchingWarp && index > 0) prefetch_queries<Variant>(params_, plan_, work);
      load(work, index);
      Smem::release_work(index);
    }
    if (warp_ == kSchedulerWarp && append_.is_needed()) append_.leave();
  }

 private:
  using Smem = PrefillSharedMemory<Variant>;

  static constexpr int kPacingWarp = 0;
  static constexpr int kPrefetchingWarp = 1;
  static constexpr int kCountingWarp = 2;
  static constexpr int kSchedulerWarp = 3;

  __device__ __forceinline__ void start() {
    if (warp_ == kSchedulerWarp) {
      scheduler_.survey();
      Smem::post_work(0, scheduler_.claim(0));
    } else {
      loader_.prefetch_map();
    }
    // The append looks at the first work tile, so here the loads wait for the cache, not the post.
    if (append_.is_needed()) {
      if (warp_ == kPrefetchingWarp) append_.claim_shares();
      if (warp_ == kCountingWarp) append_.count_shares();
      if (warp_ == kSchedulerWarp) ready_shares_ = append_.wait_for(Smem::work_tile(0), 0);
      named_barrier_sync<kWarpgroupWarps>(kFirstLoadBarrier);
    }
  }

  // An early claim unbalances the blocks, so the next work tile is claimed as late as still hides
  // the search and the prefetch of Q: before the current one's last step is loaded, and only once
  // the consumers have reached the previous one.
  __device__ __forceinline__ void load(const PrefillWorkTile& work, uint32_t index) {
#pragma unroll 1
    for (int late = 0; late < 2; ++late) {  // A loop, so that the loader is inlined only once.
      const int steps = uniform(work.steps);
      const int early = steps > 1 ? steps - 1 : steps;
      loader_.load(work, late == 0 ? 0 : early, late == 0 ? early : steps);
      if (late == 0 && warp_ == kPacingWarp) named_barrier_arrive<2>(kClaimBarrier);
      if (late == 0 && warp_ == kSchedulerWarp) {
        named_barrier_sync<2>(kClaimBarrier);
        if (index >= 2) Smem::wait_for_release(index - 2);
        const PrefillWorkTile next = scheduler_.claim(index + 1);
        if (append_.is_needed()) ready_shares_ = append_.wait_for(next, ready_shares_);
        Smem::post_work(index + 1, next);
      }
    }
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  int warp_;
  PrefillScheduler<Variant> scheduler_;
  PrefillAppend<Variant> append_;
  TileLoader<Variant> loader_;
  int ready_shares_ = 0;
};

}  // namespace onepass
