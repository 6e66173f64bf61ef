// Attention for 64 query rows over scattered keys whose first 512 channels are their values, on
// wgmma.
//
// A block is a pipeline of four warpgroups. One gathers tiles of keys, one turns each into weights,
// and two add the weighted values to half of the output's channels each.
//
// An item's `Rows` say where its rows are:
//   bool exists(row);  int batch(row), query(row), head(row)
//   void report(row, log of the sum of exp(score), highest score)
//   void report_not_finite()           some output is not
// Its `Source` has keys at the places from 0 on:
//   int count(scratch)                 of the places; the whole block calls it together
//   auto find(place, bool wanted)      starts looking one up, for increasing places
//   FoundKey finish(found)
//   FoundRow locate(key)                 with no body for kNoKey
//   kHasBias
#pragma once

#include <array>
#include <span>

#include "device/launch.cuh"
#include "ops/attention/many_rows_gather_hopper.cuh"
#include "ops/attention/many_rows_scores_hopper.cuh"
#include "ops/attention/split_merge.cuh"

namespace onepass {

inline constexpr int kManyRowsThreads = kManyRowsWarps * kWarpSize;

// A value warp's part of the output: 16 rows by half of the channels.
template <typename T, int kKeySize>
class ValueSums {
 public:
  using Memory = ManyRowsMemory<kKeySize>;

  static constexpr int kThreads = 2 * kWarpgroupSize;

  __device__ ValueSums(int half, int warp)
      : first_channel_(half * kChannels), first_row_(warp * 16) {}

  __device__ void add_tiles(int tiles) {
    Memory& memory = Memory::get();
    RingCursor ring(Memory::kStages, 0, 1);
    RingCursor buffer(2, 0, 1);
    pin(std::span(sums_));
    for (int tile = 0; tile < tiles; ++tile, ring.advance(), buffer.advance()) {
      RingBarriers(memory.weighed).wait(buffer);
      const auto& shrinks = memory.shrinks[buffer.slot()];
      const std::array factors{shrinks[own_row(0)], shrinks[own_row(1)]};
      if (any_lane(factors[0] != 1 || factors[1] != 1)) multiply(factors);

      const SharedTiles weights(shared_address(&memory.weights) +
                                buffer.slot() * Memory::kWeightsApart);
      const SharedTiles values(
          shared_address(&memory.tiles[ring.slot()][first_channel_ / kPanelChannels]));
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Memory::kKeySteps; ++step) {
        // In two products, since one would need more registers than a thread of this block starts
        // with.
        constexpr int kPanel = sizeof(typename Memory::KeyPanel);
        const auto left = weights.at<SumOver::kColumns>(0);
        wgmma<T>(std::span(sums_).template first<16>(), left, step,
                 values.at<SumOver::kRows>(0, kPanel), step);
        wgmma<T>(std::span(sums_).template last<16>(), left, step,
                 values.at<SumOver::kRows>(2 * kPanel, kPanel), step);
      }
      wgmma_commit();
      wgmma_wait<0>(std::span(sums_));
      RingBarriers(memory.consumed).arrive_as_warp(ring);
    }
  }

  // For an item of one split. The rows pass through the place of the queries, to leave in whole
  // lines.
  template <typename Rows>
  __device__ void store(const AttentionParams& params, const Rows& rows) {
    const Memory& memory = Memory::get();
    std::array<float, 2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row(half);
      const auto [max, sum, factor] = memory.totals[row];
      factors[half] = sum == 0 ? 0.0F : factor * normalizer(max, sum, sink_of(params, rows, row));
      if (first_channel_ == 0 && lane_index() % 4 == 0 && rows.exists(row))
        rows.report(row, max + log_approx(sum), max);
    }
    multiply(factors);
    float zero_if_finite = 0;
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
#pragma unroll
      for (int e = 0; e < 8; ++e)
        zero_if_finite = fmaf(sums_[2 * step + e / 4][e % 4], 0.0F, zero_if_finite);
      store_fragment_a(shared_address(&memory.queries) +
                           blocks_down<kManyRows>(first_row_, first_channel_ + step * 16),
                       to_fragment_a<T>(sums_[2 * step], sums_[2 * step + 1]));
    }
    if (zero_if_finite != 0) rows.report_not_finite();
    __syncwarp();
    const int channel = first_channel_ + lane_index() * kVectorSize;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = first_row_ + i;
      const auto* staged = reinterpret_cast<const uint4*>(memory.queries[0].data() +
                                                          swizzled_offset<kManyRows>(row, channel));
      if (rows.exists(row))
        __stcs(reinterpret_cast<uint4*>(address_of<T>(params.out, rows, row) + channel), *staged);
    }
  }

  // For an item of several, whose first `count` rows exist.
  template <typename Rows>
  __device__ void merge(const AttentionParams& params, const Rows& rows, int count,
                        const FewRowsPlan& plan, MergeScratch scratch, const FewRowsItem& item) {
    constexpr int kPitch = FewRowsLayout{.sizes = {kMaxValueSize, kMaxValueSize}}.partial_pitch();
    const std::array totals{Memory::get().totals[own_row(0)], Memory::get().totals[own_row(1)]};
    multiply({totals[0].factor, totals[1].factor});
    sync_team<kThreads / kWarpSize>(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* row = dynamic_shared<float2>(own_row(half) * kPitch);
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; ++tile)
        row[first_channel_ / 2 + tile * 4 + lane_index() % 4] = {sums_[tile][2 * half],
                                                                 sums_[tile][2 * half + 1]};
      if (first_channel_ == 0 && lane_index() % 4 == 0)
        row[kMaxValueSize / 2] = {totals[half].max, totals[half].sum};
    }
    const SplitMerge<kMaxValueSize, kManyRows, 1, kThreads> splits(plan, scratch, item.index,
                                                                   item.split, count);
    splits.run([&](int row, int channel, const PartialQuad& total) {
      store_normalized(address_of<T>(params.out, rows, row) + channel, total,
                       sink_of(params, rows, row));
      if (channel == 0) rows.report(row, total.max + log_approx(total.sum), total.max);
    });
  }

  template <typename Element, typename Rows>
  __device__ static Element* address_of(const Strided& tensor, const Rows& rows, int row) {
    return tensor.at<Element>(rows.batch(row), rows.query(row), rows.head(row));
  }

 private:
  static constexpr int kChannels = kMaxValueSize / 2;

  [[nodiscard]] __device__ int own_row(int half) const {
    return first_row_ + half * 8 + lane_index() / 4;
  }

  template <typename Rows>
  __device__ static float sink_of(const AttentionParams& params, const Rows& rows, int row) {
    return params.sinks && rows.exists(row) ? load_real(params.sinks, rows.head(row)) : -kInfinity;
  }

  __device__ void multiply(const std::array<float, 2>& factors) {
#pragma unroll
    for (FragmentC& tile : sums_) {
#pragma unroll
      for (int e = 0; e < 4; ++e) tile[e] *= factors[e / 2];
    }
  }

  Accumulator<kChannels> sums_{};
  int first_channel_;
  int first_row_;
};

// The rows of one query, from some head on.
struct QueryRows {
  int own_batch;
  int own_query;
  int first_head;
  int count;

  __device__ QueryRows(const AttentionParams& params, const FewRowsItem& item, int batch, int query)
      : own_batch(batch),
        own_query(query),
        first_head(item.kv_head * params.group + item.first_row),
        count(min(params.group - item.first_row, kManyRows)) {}

  [[nodiscard]] __device__ bool exists(int row) const { return row < count; }
  [[nodiscard]] __device__ int batch(int /*row*/) const { return own_batch; }
  [[nodiscard]] __device__ int query(int /*row*/) const { return own_query; }
  [[nodiscard]] __device__ int head(int row) const { return first_head + row; }
  __device__ static void report(int /*row*/, float /*log_sum*/, float /*max*/) {}
  __device__ static void report_not_finite() {}
};

// The item of the block that is likely to follow this one on its multiprocessor, if there is one.
template <typename Body>
__device__ void with_next_item(const FewRowsPlan& plan, Body body) {
  const int block = block_index() + multiprocessor_count();
  if (block < plan.blocks) body(FewRowsItem::of_block(plan, kManyRows, block));
}

// For the gather warpgroup.
__device__ inline void prefetch_bytes(const void* first, int bytes) {
  for (int byte = thread_index() % kWarpgroupSize * 128; byte < bytes; byte += kWarpgroupSize * 128)
    prefetch_to_l2(static_cast<const std::byte*>(first) + byte);
}

template <typename T, int kKeySize>
__device__ void prefetch_queries(const AttentionParams& params, const QueryRows& rows) {
  const int row = thread_index() % kManyRows;
  if (!rows.exists(row)) return;
  const T* query = params.q.at<const T>(rows.own_batch, rows.own_query, rows.head(row));
  for (int panel = thread_index() / kManyRows % 2; panel < kKeySize / kPanelChannels; panel += 2)
    prefetch_to_l2(query + panel * kPanelChannels);
}

// The gather warpgroup, which finishes first, calls look_ahead() to prefetch for the next block.
template <typename T, int kKeySize, onepass_row_format kFormat, typename Rows, typename Source,
          typename LookAhead>
__device__ void attend_many_rows(const AttentionParams& params, const FewRowsPlan& plan,
                                 MergeScratch scratch, const FewRowsItem& item, const Rows& rows,
                                 Source source, LookAhead look_ahead) {
  using Memory = ManyRowsMemory<kKeySize>;
  using Gatherer = TileGatherer<kKeySize, kFormat>;
  using Sums = ValueSums<T, kKeySize>;
  Memory& memory = Memory::get();

  const int row = thread_index() / 8;
  const int channel = thread_index() % 8 * kVectorSize;
  const T* query = Sums::template address_of<const T>(params.q, rows, row) + channel;
#pragma unroll
  for (int panel = 0; panel < Memory::kPanels; ++panel) {
    copy_async(shared_address(&memory.queries[panel]) + swizzled_offset<kManyRows>(row, channel),
               query + panel * kPanelChannels, rows.exists(row));
  }
  commit_copies();
  if (thread_index() < Memory::kStages) {
    RingBarriers(memory.gathered)[thread_index()].initialize(Gatherer::kArrivals);
    RingBarriers(memory.consumed)[thread_index()].initialize(Sums::kThreads / kWarpSize);
    if (thread_index() < 2)
      RingBarriers(memory.weighed)[thread_index()].initialize(kWarpgroupWarps);
  }

  // A split with no keys takes one tile that hides them all.
  const int all_tiles = ceil_div(source.count(memory.scratch), Memory::kKeys);
  const int each = max(plan.splits.divide(all_tiles + plan.splits.value() - 1).quotient, 1);
  const int tiles = max(min(each, all_tiles - item.split * each), 1);
  wait_for_copies<0>();
  __syncthreads();

  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  const int warp = uniform_warp_index() % kWarpgroupWarps;
  if (warpgroup == 3) {
    shrink_registers_to<104>();
    Gatherer(warp).run(source, item.split * each, item.split * each + tiles);
    look_ahead();
    wait_for_all_copies();
  } else if (warpgroup == 2) {
    shrink_registers_to<72>();
    TileScorer<T, kKeySize, Source::kHasBias>(params, warp).run(tiles);
  } else {
    grow_registers_to<168>();
    Sums sums(warpgroup, warp);
    sums.add_tiles(tiles);
    if constexpr (std::is_base_of_v<QueryRows, Rows>) {
      if (plan.splits.value() > 1) return sums.merge(params, rows, rows.count, plan, scratch, item);
    }
    sums.store(params, rows);
  }
}

// The kernel takes the plan, the scratch memory, and then `arguments`.
template <auto kKernel, int kKeySize, typename... Arguments>
void launch_many_rows(const FewRowsPlan& plan, const onepass_context& context,
                      const Arguments&... arguments) {
  static_assert(sizeof(ManyRowsMemory<kKeySize>) <= size_t{227} * 1024);
  const LaunchShape shape{.blocks = plan.blocks,
                          .threads = kManyRowsThreads,
                          .cluster_size = plan.cluster_size.value(),
                          .shared_bytes = sizeof(ManyRowsMemory<kKeySize>)};
  const MergeScratch scratch{.partials = context.workspace,
                             .counters = static_cast<uint32_t*>(context.counters)};
  launch<kKernel>(shape, context.stream, plan, scratch, arguments...);
}

}  // namespace onepass
