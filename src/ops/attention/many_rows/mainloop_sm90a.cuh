// The many-rows attention core: 64 query rows over scattered keys, on wgmma.
//
// It is a persistent, warp-specialised kernel of four warpgroups, so that one work tile's output
// leaves while the next one's queries and keys arrive:
//
//   producer         claims work tiles, and gathers tiles of keys (producer_sm90a.cuh)
//   score consumer   S = Q K^T and the softmax; leaves P in one of two buffers in shared memory
//   value consumers  two of them; O += P V, each for half of the channels, and the epilogue
//
//   Barrier                Arrives                    Waits                       Count
//   work_full[2]           the first producer warp    all consumer warps          1
//   work_empty[2]          each consumer warp         that producer warp          12
//   tile_full[kStages]     each producer warp, and    score warps                 4, or 4 + 128
//                          each thread's cp.async                                 with 16-bit rows
//   probabilities_full[2]  each score warp            value warps                 4
//   tile_empty[kStages]    each value warp            producer warps; score       8
//                                                     warps, to reuse P's buffer
//   named 0 and 1          a value warpgroup, before it stages its output         128
//   named 2                the score warpgroup, before and after it loads Q       128
//   named 3                the producer, around claims and the source's scratch   128
//   named 4                both value warpgroups, before they store a split       256
//
// The value warps never wait for tile_full: probabilities_full implies it. They alone take part in
// the merge of KV splits, whose barriers are in common/cluster_merge.cuh.
//
// A work tile's *source* has keys at the positions from 0 on:
//   int count(scratch)                of the positions, or kBadCount; the whole producer calls it
//   auto seek(position, bool wanted)  starts the loads that identify a key
//   auto find(sought)                 has the member `key`, and starts any loads that need the key
//   FoundKey finish(found)            waits for those loads
//   FoundRow locate(key)              with no body for kNoKey
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/swizzle.cuh"
#include "math/activations.h"
#include "ops/attention/common/cluster_merge.cuh"
#include "ops/attention/common/round_query.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/many_rows/producer_sm90a.cuh"
#include "ops/attention/many_rows/scheduler_sm90a.cuh"

namespace onepass {

// ---- The score consumer: S = Q K^T and the softmax ----------------------------------------------

template <typename T, typename Query, typename Memory, bool kGrouped>
class ScoreConsumer {
 public:
  __device__ explicit ScoreConsumer(int warp) : warp_(warp) {}

  // Takes one work tile. Unless that is split, it calls report(query, head, maximum, sum) for each
  // row.
  template <typename Report>
  __device__ void run(const WorkRows& rows, ScheduledWork work, bool is_split, Report report) {
    // Load Q, once no wgmma reads the previous work tile's.
    named_barrier_sync<kWarpgroupWarps>(kScoreWarpgroup);
    if constexpr (std::is_same_v<Query, T>) {
      copy_queries(rows);
    } else {
      round_queries(rows);
    }
    const std::array sinks{rows.sink(own_row(0)), rows.sink(own_row(1))};
    wait_for_all_copies();
    fence_async_proxy();
    named_barrier_sync<kWarpgroupWarps>(kScoreWarpgroup);

    // The main loop.
    Softmax softmax;
    if (work.is_bad) softmax.sum = {NAN, NAN};
    for (int tile = 0; tile < work.tiles; ++tile) score_tile(rows.params, softmax, tile > 0);

    // The last tile's P goes out with the factors that finish the output. A split's output is
    // normalised by the merge instead.
    const std::array<float, 2> factors = softmax.finish();
    const int half = lane_index() % 2;
    const auto own = [&](const std::array<float, 2>& pair) {
      return half == 0 ? pair[0] : pair[1];
    };
    const float max = own(softmax.max);
    const float sum = own(softmax.sum);
    const int row = own_row(half);
    float factor = own(factors);
    if (!is_split) factor = sum == 0 ? 0.0F : factor * normalizer(max, sum, own(sinks));
    const bool writes = lane_index() % 4 < 2;
    if (writes) {
      Memory::get().probabilities[buffer_ ^ 1].factors[row] = factor;
      Memory::get().totals[row] = {max, sum};
    }
    fence_async_proxy();
    __syncwarp();
    publish_probabilities(true);
    if (writes && !is_split && rows.exists(row)) report(rows.query(row), rows.head(row), max, sum);
  }

 private:
  using Scores = Accumulator<Memory::kKeys>;
  using Softmax = LazySoftmax<KeysOn::kColumns>;

  static constexpr uint32_t kAllVisible = (1U << Memory::kKeys / kWarpgroupWarps) - 1;

  [[nodiscard]] __device__ int own_row(int half) const {
    return warp_ * 16 + half * 8 + lane_index() / 4;
  }

  __device__ static void copy_queries(const WorkRows& rows) {
    const int channel = lane_index() % 8 * kVectorSize;
#pragma unroll
    for (int first = 0; first < kManyRows; first += kWarpgroupSize / 8) {
      const int row = first + thread_index() % kWarpgroupSize / 8;
      const T* query = rows.in<const T>(rows.params.q, row) + channel;
      const SharedAddress place = (shared_address(&Memory::get().queries) + row * 128) ^
                                  (swizzled_offset<kManyRows>(row, channel) % 128);
#pragma unroll
      for (int panel = 0; panel < Memory::kKeyPanels; ++panel)
        stream_async(place + panel * sizeof(typename Memory::RowPanel),
                     query + panel * kPanelChannels, rows.exists(row));
    }
  }

  // Two lanes take a row, and there are registers for a panel at a time.
  __device__ static void round_queries(const WorkRows& rows) {
    constexpr int kVectors = kPanelChannels / kVectorSize / 2;
    const int row = thread_index() % kWarpgroupSize / 2;
    const auto* query = rows.in<const Query>(rows.params.q, row);
#pragma unroll 1
    for (int first = lane_index() % 2 * kVectorSize; first < Memory::kKeySize;
         first += kPanelChannels) {
      std::array<Vector<Query>, kVectors> vectors{};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (rows.exists(row)) vectors[i] = load_vector(query + first + 2 * i * kVectorSize);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        store_shared(shared_address(&Memory::get().queries) +
                         swizzled_offset<kManyRows>(row, first + 2 * i * kVectorSize),
                     round_query<T>(vectors[i]));
      }
    }
  }

  // A tile's P is published only once the next tile's Q K^T has started. Its P V then runs beside
  // that tile's softmax, when the tensor cores would otherwise be idle.
  __device__ void score_tile(const AttentionParams& params, Softmax& softmax,
                             bool follows_another) {
    Memory& memory = Memory::get();
    PipelineBarriers(memory.tile_full).wait(stage_);
    fence_async_proxy();  // For the keys, and for the previous tile's P.
    __syncwarp();
    Scores scores;
    start_product(scores, stage_.slot());
    publish_probabilities(follows_another);
    finish_scores(params, scores, memory.masks[stage_.slot()]);
    const std::array<float, 2> rescales =
        Memory::kHasSpareRegisters ? softmax.update_optimistically(scores) : softmax.update(scores);
    store_probabilities(scores, rescales);
    stage_.advance();
    buffer_ ^= 1;
  }

  // Waits for the product, and scales and masks it.
  //
  // A group hides keys in nearly every tile, by adding -inf, which it prepares during the product.
  // That does not hide a NaN or an infinity, but then the group's queries attend singly anyway.
  __device__ void finish_scores(const AttentionParams& params, Scores& scores,
                                const Memory::TileMask& mask) const {
    const std::array<uint32_t, 2> visible{mask.visible[2 * warp_][lane_index() % 4],
                                          mask.visible[2 * warp_ + 1][lane_index() % 4]};
    const auto hide = [&](float& score, int row, int number) {
      score = (visible[row] >> number & 1) != 0 ? score : -kInfinity;
    };
    if constexpr (kGrouped && Memory::kHasSpareRegisters) {
      Scores addends{};
      for_each(addends, hide);
      pin(std::span(addends));
      wait_for_product(scores);
#pragma unroll
      for (int e = 0; e < Memory::kKeys / 2; ++e)
        scores[e / 4][e % 4] = fmaf(scores[e / 4][e % 4], params.scale, addends[e / 4][e % 4]);
    } else {
      const bool hides = any_lane((visible[0] & visible[1]) != kAllVisible);
      wait_for_product(scores);
      scale(params, scores, mask);
      if (hides) for_each(scores, hide);
    }
  }

  // It also waits for P's buffer, which the tile before the previous one had.
  __device__ void wait_for_product(Scores& scores) const {
    PipelineBarriers(Memory::get().tile_empty).wait(stage_.behind(2));
    wgmma_wait<0>(std::span(scores));
  }

  __device__ void publish_probabilities(bool condition) const {
    PipelineBarriers(Memory::get().probabilities_full)[buffer_ ^ 1].arrive_if(condition &&
                                                                              lane_index() == 0);
  }

  __device__ static void start_product(Scores& scores, int stage) {
    const Memory& memory = Memory::get();
    const SharedTiles queries(shared_address(&memory.queries));
    const SharedTiles keys(shared_address(&memory.tiles[stage]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Memory::kKeySize / 16; ++step) {
      wgmma<T>(std::span(scores),
               queries.at<SumOver::kColumns>(step / 4 * sizeof(typename Memory::RowPanel)),
               step % 4, keys.at<SumOver::kColumns>(step / 4 * sizeof(typename Memory::KeyPanel)),
               step % 4, step > 0);
    }
    wgmma_commit();
  }

  // Calls body(score, the lane's row, the key's number).
  template <typename Body>
  __device__ static void for_each(Scores& scores, Body body) {
#pragma unroll
    for (int e = 0; e < Memory::kKeys / 2; ++e)
      body(scores[e / 4][e % 4], e / 2 % 2, e / 4 * 2 + e % 2);
  }

  __device__ void scale(const AttentionParams& params, Scores& scores,
                        const Memory::TileMask& mask) const {
    for_each(scores, [&](float& score, int, int) { score *= params.scale; });
    if constexpr (Memory::kBias != ScoreBias::kNone) {
      if (params.softcap > 0)
        for_each(scores,
                 [&](float& score, int, int) { score = apply_softcap(score, params.softcap); });
      for_each(scores, [&](float& score, int row, int number) {
        score += mask.bias[Memory::kBias == ScoreBias::kByQuery ? 2 * warp_ + row : 0]
                          [lane_index() % 4][number];
      });
    }
  }

  __device__ void store_probabilities(Scores& probabilities,
                                      const std::array<float, 2>& rescales) const {
    auto& buffer = Memory::get().probabilities[buffer_];
    const auto rounded = to_operands<T>(std::span(probabilities));
#pragma unroll
    for (int step = 0; step < Memory::kKeySteps; ++step)
      UnswizzledOperand::store(buffer.steps[step], warp_, rounded[step]);
    if (lane_index() % 4 < 2)
      buffer.rescales[own_row(lane_index() % 2)] =
          lane_index() % 2 == 0 ? rescales[0] : rescales[1];
  }

  int warp_;
  PipelineState stage_{Memory::kStages, 0, 1};
  int buffer_ = 0;  // For the next tile's P.
};

// ---- The value consumers: O += P V --------------------------------------------------------------

// Each warp accumulates 16 rows by half of the output's channels.
template <typename T, typename Query, typename Memory>
class ValueConsumer {
 public:
  static constexpr int kWarps = kValueWarpgroups * kWarpgroupWarps;

  __device__ ValueConsumer(int warpgroup, int warp) : warpgroup_(warpgroup), warp_(warp) {}

  // The main loop. It does not release the last tile's stage, which the epilogue may use.
  __device__ void add_tiles(int tiles) {
    Memory& memory = Memory::get();
    output_ = {};
    pin(std::span(output_));
    for (int tile = 1;; ++tile) {
      PipelineBarriers(memory.probabilities_full).wait(buffer_);
      const std::array rescales = own_pair(memory.probabilities[buffer_.slot()].rescales);
      if (any_lane(rescales[0] != 1 || rescales[1] != 1)) multiply(rescales);
      add_product();
      if (tile == tiles) break;
      release_stage();
    }
    multiply(own_pair(memory.probabilities[buffer_.slot()].factors));
  }

  // ---- Epilogue ---------------------------------------------------------------------------------

  // For a work tile that is not split. Rows pass through the last tile's stage, so that they leave
  // in whole cache lines.
  __device__ void store(const WorkRows& rows)
    requires std::is_same_v<Query, T>
  {
    constexpr int kRowsAtOnce = kWarpSize / 8;
    constexpr int kPanelSteps = kPanelChannels / 16;
    const auto rounded = to_operands<T>(std::span(output_));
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

  // In float32, four lanes fill a sector, so the output needs no staging.
  __device__ void store(const WorkRows& rows)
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
        store_words(out + tile * 8, float2{output_[tile][2 * half], output_[tile][2 * half + 1]});
    }
  }

  // For a split work tile. It overwrites the queries and the stages, which is safe because a block
  // with a split has no other work.
  template <typename Report>
  __device__ void merge(const WorkRows& rows, const SplitPlan& plan, MergeScratch scratch,
                        const WorkTile& work, Report report) const {
    constexpr int kValueSize = Memory::kValueSize;
    using Merge = ClusterMerge<kValueSize, kManyRows, 1, kWarps * kWarpSize>;
    named_barrier_sync<kWarps>(kBothValueWarpgroups);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* row = dynamic_shared<float2>(own_row(half) * Merge::kPitch);
#pragma unroll
      for (int tile = 0; tile < kChannels / 8; ++tile)
        row[warpgroup_ * kChannels / 2 + tile * 4 + lane_index() % 4] = {
            output_[tile][2 * half], output_[tile][2 * half + 1]};
      if (warpgroup_ == 0 && lane_index() % 4 == 0)
        row[kValueSize / 2] = Memory::get().totals[own_row(half)];
    }
    const Merge splits(plan, scratch, MergeSlot::of(plan, work), work.split, rows.end());
    splits.run([&](int row, int channel, const PartialQuad& total) {
      if (!rows.exists(row)) return;
      store_normalized(rows.in<Query>(rows.params.out, row) + channel, total, rows.sink(row));
      if (channel == 0) report(rows.query(row), rows.head(row), total.max, total.sum);
    });
  }

  [[nodiscard]] __device__ bool are_finite() const {
    std::array<float, 4> zeros{};
#pragma unroll
    for (const FragmentC& tile : output_) {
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
    return shared_address(&Memory::get().tiles[stage_.slot()][panel]);
  }

  // In parts of 128 channels: one of 256 needs more registers than a thread starts with.
  __device__ void add_product() {
    constexpr int kPanel = sizeof(typename Memory::KeyPanel);
    const UnswizzledOperand probabilities(
        shared_address(&Memory::get().probabilities[buffer_.slot()].steps));
    const SharedTiles values(own_values());
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Memory::kKeySteps; ++step) {
#pragma unroll
      for (int part = 0; part < kChannels / 128; ++part)
        wgmma<T>(std::span<FragmentC, 16>(&output_[16 * part], 16), probabilities, step,
                 values.at<SumOver::kRows>(2 * part * kPanel, kPanel), step);
    }
    wgmma_commit();
    wgmma_wait<0>(std::span(output_));
  }

  __device__ void release_stage() {
    PipelineBarriers(Memory::get().tile_empty).arrive_as_warp(stage_);
    stage_.advance();
    buffer_.advance();
  }

  __device__ void multiply(const std::array<float, 2>& factors) {
#pragma unroll
    for (FragmentC& tile : output_) {
#pragma unroll
      for (int e = 0; e < 4; ++e) tile[e] *= factors[e / 2];
    }
  }

  Accumulator<kChannels> output_;
  int warpgroup_;
  int warp_;
  PipelineState stage_{Memory::kStages, 0, 1};
  PipelineState buffer_{2, 0, 1};
};

// ---- The kernel ---------------------------------------------------------------------------------

// From a source that has met a bad value. The work tile's results are then NaN.
inline constexpr int kBadCount = -1;

// Query is the type of q and out.
template <typename T, int kKeySize, onepass_row_format kFormat, bool kGrouped,
          ScoreBias kBias = ScoreBias::kNone, typename Query = T>
class ManyRowsAttention {
 public:
  using Memory = ManyRowsMemory<kKeySize, kFormat, kBias>;
  static_assert(sizeof(Memory) == Memory::kLayout.total_bytes());

  __device__ ManyRowsAttention(const AttentionParams& params, const SplitPlan& plan,
                               const QueryGroups& groups, MergeScratch scratch)
      : work_tiles_{params, plan, groups}, scratch_(scratch) {}

  // source_of(work, rows) gives a work tile's source. One thread calls report(query, head, maximum,
  // sum) for each row.
  template <typename SourceOf, typename Report = IgnoreTotals>
  __device__ void run(SourceOf source_of, Report report = {}) const {
    initialize_barriers();
    const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
    const int warp = uniform_warp_index() % kWarpgroupWarps;
    if (warpgroup == kProducerWarpgroup) {
      shrink_registers_to<kProducerRegisters>();
      produce(warp, source_of);
    } else if (warpgroup == kScoreWarpgroup) {
      shrink_registers_to<kScoreRegisters>();
      consume_scores(warp, report);
    } else {
      grow_registers_to<kValueRegisters>();
      consume_values(warpgroup, warp, report);
    }
  }

 private:
  using Producer = TileProducer<Memory, kFormat>;
  using Values = ValueConsumer<T, Query, Memory>;
  using Schedule = WorkPipeline<Memory>;

  static constexpr int kValueRegisters = 160;
  static constexpr int kFewestScoreRegisters = kFormat == ONEPASS_ROWS_PLAIN ? 80 : 72;
  static constexpr int kScoreRegisters = Memory::kHasSpareRegisters ? 104 : kFewestScoreRegisters;
  static constexpr int kProducerRegisters =
      512 - kValueWarpgroups * kValueRegisters - kScoreRegisters;

  __device__ static void initialize_barriers() {
    set_up_barriers([] {
      const Memory& memory = Memory::get();
      initialize_pipeline(memory.tile_full, Producer::kArrivals);
      initialize_pipeline(memory.tile_empty, Values::kWarps);
      initialize_pipeline(memory.work_full, 1);
      initialize_pipeline(memory.work_empty, Schedule::kConsumerWarps);
      initialize_pipeline(memory.probabilities_full, kWarpgroupWarps);
    });
    __syncthreads();
  }

  template <typename SourceOf>
  __device__ void produce(int warp, SourceOf source_of) const {
    const SplitPlan& plan = work_tiles_.plan;
    Producer producer(warp);
    Schedule schedule;
    for (int block = block_index(); block < plan.blocks;
         block = claim_block<Memory>(plan, scratch_.counters)) {
      const WorkTile work = work_tiles_.at(block);
      if (any_lane(work_tiles_.is_left_out(work))) continue;
      const WorkRows rows = work_tiles_.rows(work);
      prefetch_queries(rows);
      auto source = source_of(work, rows);  // NOLINT(misc-const-correctness): count may change it.

      // A split with no keys takes one tile that hides them all.
      const int count = uniform(source.count(Memory::get().scratch));
      const int all = ceil_div(count, Memory::kKeys);
      const int each = max(plan.splits.divide(all + plan.splits.value() - 1).quotient, 1);
      const int tiles = max(min(each, all - work.split * each), 1);
      if (warp == 0) schedule.send({block, tiles, count == kBadCount});
      // Sorted lists sweep the cache. Each wave starts at the end that the previous one left in L2.
      const bool backwards = block / plan.launched_blocks % 2 != 0;
      producer.run(source, work.split * each, tiles, backwards);
    }
    if (warp == 0) schedule.send({});
    wait_for_all_copies();
  }

  __device__ static void prefetch_queries(const WorkRows& rows) {
    const int row = thread_index() % kManyRows;
    if (!rows.exists(row)) return;
    constexpr int kLineChannels = 128 / sizeof(Query);
    const auto* query = rows.in<const Query>(rows.params.q, row);
    for (int line = thread_index() / kManyRows % 2; line < kKeySize / kLineChannels; line += 2)
      prefetch_to_l2(query + line * kLineChannels);
  }

  template <typename Report>
  __device__ void consume_scores(int warp, Report report) const {
    ScoreConsumer<T, Query, Memory, kGrouped> scorer(warp);
    Schedule schedule;
    for (ScheduledWork next = schedule.receive(); next.tiles > 0; next = schedule.receive())
      scorer.run(work_tiles_.rows(work_tiles_.at(next.block)), next, work_tiles_.are_split(),
                 report);
  }

  template <typename Report>
  __device__ void consume_values(int warpgroup, int warp, Report report) const {
    Values values(warpgroup, warp);
    Schedule schedule;
    for (ScheduledWork next = schedule.receive(); next.tiles > 0; next = schedule.receive()) {
      values.add_tiles(next.tiles);
      const WorkTile work = work_tiles_.at(next.block);
      if (kGrouped && !values.are_finite()) work_tiles_.mark_non_finite(work);
      if (work_tiles_.are_split())
        return values.merge(work_tiles_.rows(work), work_tiles_.plan, scratch_, work, report);
      values.store(work_tiles_.rows(work));
    }
  }

  WorkTiles<kGrouped> work_tiles_;
  MergeScratch scratch_;
};

// Calls body<T, kKeySize>() for 16-bit rows. Only groups take the core at a head size of 256.
template <bool kGrouped, typename Body>
void with_many_rows_variant(const AttentionParams& params, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    const auto with_size = [&]<int kKeySize>() { body.template operator()<T, kKeySize>(); };
    if constexpr (kGrouped) {
      with_constant<256, 512, 576>(params.sizes.key, with_size);
    } else {
      with_constant<512, 576>(params.sizes.key, with_size);
    }
  });
}

}  // namespace onepass
