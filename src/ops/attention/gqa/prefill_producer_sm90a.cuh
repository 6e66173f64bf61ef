// The prefill kernel's producer warpgroup. prefill_sm90a.cuh has the consumers and the barriers.
//
// Warps 0 and 1 load the K tiles, and warps 2 and 3 the V tiles, each warp one *half* of a tile's
// rows. In shared memory a tile is a panel for every 64 channels, with a swizzled row of 128 bytes
// for each key. For each half, a warp waits on the stage's empty barrier, and arrives once on its
// full barrier, before or after the copies. There are four ways to load:
//
//   Cache                      Function           Copies by               Arrives on full
//   16-bit, no page table      produce_16bit      TMA                     before, with expect_tx
//   16-bit, paged              tma_load_pages     TMA, page by page       before, with expect_tx
//   16-bit, where TMA cannot   copy_rows          cp.async                after
//   8-bit                      dequantize_rows    cp.async and registers  after
//
// TMA cannot load small or uneven pages, for which the maps' box_rows is 0. Nor may it load a half
// that reaches beyond the slots that the request sees: those may hold NaN, so zeros must take their
// place.
//
// The producers' instructions take issue slots from the consumers, so the usual loop is kept short.
#pragma once

#include <algorithm>
#include <array>

#include "device/dependent_launch.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/gqa/cache_copies_sm90.cuh"
#include "ops/attention/gqa/prefill_config_sm90a.cuh"
#include "ops/attention/gqa/prefill_scheduler_sm90a.cuh"

namespace onepass {

template <typename Variant>
class PrefillProducer {
  static constexpr int kSize = Variant::kSize;
  using Smem = PrefillSharedMemory<Variant>;

 public:
  static constexpr int kHalfKeys = Smem::kKeys / kProducerWarpsPerTile;

  // `warp` counts within the producer warpgroup.
  __device__ PrefillProducer(const GqaParams& params, const CacheMaps& maps, int warp)
      : params_(params), maps_(maps), warp_(warp), stage_(Smem::first_stage()) {}

  // Loads the work tile's K or V tiles [begin, end), counted in the order of loading. That starts
  // with the highest keys, so that those under a causal mask come with the first step, which is
  // slower anyway.
  __device__ void produce(const PrefillWorkTile& work, int begin, int end) {
    const SlotRange valid = params_.visible(work.request);
    const int last = uniform(work.first_key + (work.steps - 1) * Smem::kKeys) + first_row();
    const int first = last - begin * Smem::kKeys;
    const int stop = last - end * Smem::kKeys;
    if constexpr (Variant::kQuantized) {
      const SlotRange own{max(valid.begin, work.first_key), valid.end};
      produce_8bit(work, first, stop, own, /*starts=*/begin == 0);
    } else {
      produce_16bit(work, first, stop, {uniform(valid.begin), uniform(valid.end)});
    }
  }

 private:
  static constexpr int kRuns = kHalfKeys / kRunKeys;

  // ---- This warp's half of the current stage, and its barriers ----------------------------------

  [[nodiscard]] __device__ Operand operand() const {
    return static_cast<Operand>(warp_ / kProducerWarpsPerTile);
  }

  [[nodiscard]] __device__ int first_row() const {
    return warp_ % kProducerWarpsPerTile * kHalfKeys;
  }

  [[nodiscard]] __device__ SharedAddress half_tile() const {
    return Smem::tile(operand(), stage_) + first_row() * 128;
  }

  __device__ Mbarrier full_barrier() const { return Smem::full(operand())[stage_.slot()]; }

  // Waits until all consumers have released the stage's previous tile. On the first lap of the
  // pipeline there is none, and this returns at once.
  __device__ void wait_until_empty() const { Smem::empty(operand()).wait_for_previous(stage_); }

  // Precedes TMA loads. The full barrier completes once their bytes, and the other half's, are in.
  __device__ void acquire_for_tma() const {
    wait_until_empty();
    if (elect_one()) full_barrier().arrive_expecting(kHalfKeys * kSize * 2);
  }

  // Follows ordinary stores and cp.async, whose bytes wgmma sees only after a proxy fence.
  __device__ void arrive_on_full() const {
    fence_async_proxy();
    Smem::full(operand()).arrive_as_warp(stage_);
  }

  // ---- 16-bit caches by TMA ---------------------------------------------------------------------

  // Loads the halves that start at cache slots first, first - kKeys and so on, while above `stop`.
  __device__ void produce_16bit(const PrefillWorkTile& work, int first, int stop, SlotRange valid) {
    const int batch = uniform(work.request.batch);
    const int kv_head = uniform(work.kv_head);
    const auto is_whole = [&] { return first >= valid.begin && first + kHalfKeys <= valid.end; };
    const auto advance = [&] { first -= Smem::kKeys, stage_.advance(); };
    while (first > stop) {
      if (maps_.box_rows == 0 || !is_whole()) {
        copy_rows(work, first, valid);
        advance();
      } else if (params_.cache.page_table) {
        tma_load_pages(batch, kv_head, first);
        advance();
      } else {
        const int lowest = max(stop + 1, valid.begin);
#pragma unroll 1
        for (; first >= lowest; first -= Smem::kKeys, stage_.advance()) {
          acquire_for_tma();
          tma_load_panels(params_.cache.locate_unpaged(batch, first), kv_head, 0);
        }
      }
    }
  }

  // Issues one TMA load for each panel of 64 channels, into the half from its `row` on.
  __device__ void tma_load_panels(CacheLocation place, int kv_head, int row) const {
    if (!elect_one()) return;
#pragma unroll
    for (int panel = 0; panel < Smem::kPanels; ++panel)
      tma_load(half_tile() + row * 128 + panel * Smem::kKeyPanelBytes, maps_[operand()],
               {place.page, kv_head, place.row, panel * kPanelChannels}, full_barrier());
  }

  // Each lane looks up the page of one run of 16 rows. A run that starts a TMA box is then loaded.
  __device__ void tma_load_pages(int batch, int kv_head, int first) const {
    const CacheLocation own = params_.cache.locate(batch, first + lane_index() % kRuns * kRunKeys);
    acquire_for_tma();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if ((run * kRunKeys & (maps_.box_rows - 1)) == 0)
        tma_load_panels({from_lane(own.page, run), from_lane(own.row, run)}, kv_head,
                        run * kRunKeys);
    }
  }

  // ---- 16-bit caches by cp.async ----------------------------------------------------------------

  // The addresses of a half's rows in the cache, up to two to a lane. An invalid row's is null.
  class RowAddresses {
   public:
    __device__ RowAddresses(const PrefillProducer& producer, const PrefillWorkTile& work, int first,
                            SlotRange valid) {
      const KvCache& cache = producer.params_.cache;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int slot = first + i * kWarpSize + lane_index() % kHalfKeys;
        own_[i] = cache.row(producer.operand(), cache.locate(work.request.batch, slot, valid),
                            work.kv_head);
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

  __device__ void copy_rows(const PrefillWorkTile& work, int first, SlotRange valid) const {
    const RowAddresses rows(*this, work, first, valid);
    const RunVectors<2 * kSize> vectors;
    wait_until_empty();
#pragma unroll 1
    for (int run = 0; run < kHalfKeys; run += kRunKeys) {
      vectors.copy(rows.of_run(run), params_.cache.row_bytes, [&](int row, int byte) {
        return half_tile() + run * 128 + swizzled_offset<Smem::kKeys>(row, byte / 2);
      });
    }
    wait_for_all_copies();
    arrive_on_full();
  }

  // ---- 8-bit caches -----------------------------------------------------------------------------

  // As produce_16bit. The 8-bit rows are fetched a step ahead into a staging buffer, so a work tile
  // `starts` with a round that only fetches.
  __device__ void produce_8bit(const PrefillWorkTile& work, int first, int stop, SlotRange valid,
                               bool starts) {
    if (first == stop) return;
    bool is_staged = !starts;
#pragma unroll 1
    for (int next = is_staged ? first - Smem::kKeys : first; next >= stop; next -= Smem::kKeys) {
      dequantize_rows(work, next, valid, is_staged);
      if (is_staged) stage_.advance();
      is_staged = true;
    }
  }

  // Each lane dequantises the staged bytes that it copied itself, and then fetches the next tile's
  // in their place. Every run commits one cp.async group, so a run's own is the oldest of kRuns.
  __device__ void dequantize_rows(const PrefillWorkTile& work, int next_first, SlotRange next_valid,
                                  bool is_staged) const {
    const RowAddresses rows(*this, work, next_first, next_valid);
    const RunVectors<kSize> vectors;
    if (is_staged) {
      wait_until_empty();
    } else {
      wait_for_all_copies();
    }
#pragma unroll 1
    for (int run = 0; run < kHalfKeys; run += kRunKeys) {
      const SharedAddress staging =
          shared_address(&Smem::get().tiles.back()) + (warp_ * kHalfKeys + run) * kSize;
      if (is_staged) dequantize_run(vectors, staging, half_tile() + run * 128);
      vectors.template copy<4>(rows.of_run(run), params_.cache.row_bytes,
                               [&](int row, int byte) { return staging + row * kSize + byte; });
      commit_copies();
    }
    if (is_staged) arrive_on_full();
  }

  __device__ void dequantize_run(const RunVectors<kSize>& vectors, SharedAddress staging,
                                 SharedAddress destination) const {
    constexpr int kBatch = std::min(RunVectors<kSize>::kCount, 4);
    wait_for_copies<kRuns - 1>();
    with_dequantizer<typename Variant::Element>(params_.cache.dtype, [&](auto dequantize) {
#pragma unroll 1
      for (int first = 0; first < RunVectors<kSize>::kCount; first += kBatch) {
        // Lanes of adjacent panels take their two 8-byte words in opposite order, to use different
        // banks.
        const int swap = vectors.byte(0) / kPanelChannels % 2 * kVectorSize;
        std::array<uint2, 2 * kBatch> words;
#pragma unroll
        for (int e = 0; e < 2 * kBatch; ++e)
          words[e] = load_shared_words<uint2>(staging + vectors.row(first + e / 2) * kSize +
                                              vectors.byte(0) + (e % 2 * kVectorSize ^ swap));
#pragma unroll
        for (int e = 0; e < 2 * kBatch; ++e) {
          const uint2 low = dequantize(words[e].x);
          const uint2 high = dequantize(words[e].y);
          const int channel = vectors.byte(0) + (e % 2 * kVectorSize ^ swap);
          store_shared(
              destination + swizzled_offset<Smem::kKeys>(vectors.row(first + e / 2), channel),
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

// ---- A producer warp, from the kernel's start to its end ----------------------------------------

// The warp that `is_scheduler` also posts each next work tile, shortly before it has loaded the
// current one. That is as late as still hides the search and the prefetch of Q to L2, since an
// early claim unbalances the blocks.
template <typename Variant>
__device__ void run_producer(const PrefillScheduler<Variant>& scheduler,
                             PrefillProducer<Variant> producer, bool is_scheduler) {
  constexpr int kStepsAhead = 2;
  using Smem = PrefillSharedMemory<Variant>;
  if (is_scheduler) {
    scheduler.survey();
    scheduler.post(Smem::first_work_stage(), /*is_first=*/true);
  }
  wait_for_previous_launch();
  Smem::for_each_work_tile([&](const PrefillWorkTile& work, PipelineState next) {
    next.advance();
#pragma unroll 1
    for (int late = 0; late < 2; ++late) {  // A loop, so that produce() is inlined only once.
      const int steps = uniform(work.steps);
      const int early = min(max(steps - kStepsAhead, 1), steps);
      producer.produce(work, late == 0 ? 0 : early, late == 0 ? early : steps);
      if (late == 0 && is_scheduler) scheduler.post(next, /*is_first=*/false);
    }
  });
  wait_for_all_copies();
}

}  // namespace onepass
