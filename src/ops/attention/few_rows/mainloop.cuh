// The few-rows attention core: split-KV decoding with swapped operands. It computes S^T = K Q^T and
// O^T = V^T P^T, so that keys take the 16-row side of an mma and as few as 8 query rows fill the
// other. Its time goes into fetching keys. few_rows_plan.h describes teams and slices.
//
// Each warp is its own producer and consumer: it streams its slice of its team's key tiles through
// a few stages of shared memory, so the main loop has no block-wide barrier.
//
//   Barrier               Arrives and waits        Count            When
//   the source's own      each warp                see the source   a stage is full
//   named, number `team`  the team's warps         kTeamWarps * 32  partial scores are stored
//   __syncthreads         the block                128              queries are in registers
//   __syncthreads         the block                128              the stages may be overwritten
//   cluster, twice        the cluster's blocks     all threads      around the merge's remote reads
//   workspace counter     a block of each cluster  clusters         nobody waits; the last merges
//     without clusters    each block               splits           the last few wait, and merge
//
// A team of one warp skips the second and third. A warp refills only the slice that it has just
// read itself, so no barrier says that a stage is empty.
//
// Keys come from a *source*, which serves one team:
//   bool kUsesTma            whether its loads may come by TMA
//   int steps()              the number of its tiles
//   void fetch(state, tile)  starts loading the warp's slice; also called for steps past the last
//   void wait(state, tile)   returns when the whole warp can read that slice
//   auto mask(step, key)     a function (score, query) -> score, or -inf to hide the key
//   void add_bias(step, scores, core)  optional; is applied before the mask
// `query` counts the lane's own queries; lane_query_row() gives their rows.
//
// A *row format* has the products with a tile and the softmax state: rows_16bit.cuh, rows_8bit.cuh
// or rows_fp8_block.cuh.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "device/dependent_launch.cuh"
#include "device/stages.cuh"
#include "math/activations.h"
#include "ops/attention/common/cluster_merge.cuh"
#include "ops/attention/common/workspace_merge.cuh"
#include "ops/attention/few_rows/few_rows_plan.h"
#include "ops/attention/few_rows/rows_16bit.cuh"

namespace onepass {

// The queries that a key set serves.
struct QueryRange {
  int batch;
  int first;
  int count;
};

// A key tile's position in its team's pipeline.
struct PipelineStep {
  int step;
  int stage;
  int phase;  // Flips each time the stages wrap around.
};

template <typename T, int kKeySize, int kValueSize, int kFragments,
          typename Format = PlainRows<T, kKeySize, kValueSize, kFragments>>
class FewRowsAttention {
 public:
  using Tile = Format::Tile;
  static constexpr int kRows = kFragments * kRowsPerFragment;
  static constexpr bool kQuantized = Format::kQuantized;
  static constexpr int kTeamWarps = Tile::kTeamWarps;
  static constexpr int kTeams = kFewRowsWarps / kTeamWarps;

  static constexpr FewRowsLayout layout_of(bool values_in_keys) {
    return {{kKeySize, kValueSize},
            kRows,
            values_in_keys,
            Format::kFormat,
            kTeamWarps * kMaxSlice < kValueSize,
            kQuantized};
  }
  static constexpr int kMostStages = layout_of(false).most_stages();

  __device__ FewRowsAttention(const AttentionParams& params, const SplitPlan& plan,
                              const WorkTile& work, const QueryRange& range, bool values_in_keys)
      : params_(params),
        plan_(plan),
        work_(work),
        range_(range),
        layout_(layout_of(values_in_keys)),
        team_(kTeams == 1 ? 0 : uniform_warp_index() / kTeamWarps),
        rows_(min(range.count * params.group - work.first_row, kRows)) {
    layout_.dropped_stages = kMostStages - stages();
  }

  [[nodiscard]] __device__ int stages() const { return stage_count<kMostStages>(plan_.stages); }

  [[nodiscard]] __device__ int team() const { return team_; }

  [[nodiscard]] __device__ Format& format() { return format_; }

  // How many of the work tile's rows exist.
  [[nodiscard]] __device__ int rows() const { return rows_; }

  // The row's query, counted from the range's first.
  [[nodiscard]] __device__ int query_of(int row) const {
    return plan_.group.divide(work_.first_row + row).quotient;
  }

  [[nodiscard]] __device__ int head_of(int row) const {
    return work_.kv_head * params_.group + plan_.group.divide(work_.first_row + row).remainder;
  }

  template <typename Query = T>
  [[nodiscard]] __device__ const Query* query_row(int row) const {
    return address_of<const Query>(params_.q, row);
  }

  // Where load_query_fragments expects a query. Rows that do not exist may hold anything.
  [[nodiscard]] __device__ SharedAddress staged_query(int row, int channel) const {
    return shared_address(dynamic_shared<char>(layout_.queries_offset())) +
           row * layout_.query_pitch() + channel * 2;
  }

  [[nodiscard]] __device__ Tile tile_of(int team, int stage) const {
    const SharedAddress keys =
        shared_address(dynamic_shared<char>()) + (team * stages() + stage) * layout_.tile_bytes();
    return {keys, keys + layout_.value_offset()};
  }

  template <typename Memory>
  [[nodiscard]] __device__ Memory& source_memory() const {
    return *dynamic_shared<Memory>(layout_.source_offset());
  }

  // ---- Prologue ---------------------------------------------------------------------------------

  // Moves the staged queries, which the whole block must be able to see, into registers.
  __device__ void load_query_fragments() {
    format_.load_query_fragments([&](int row, int channel) { return staged_query(row, channel); });
    if constexpr (kTeamWarps > 1) __syncthreads();  // Partial scores will overwrite them.
  }

  template <typename Source>
  __device__ void fetch_first_tiles(const Source& source) const {
#pragma unroll
    for (int step = 0; step < kMostStages; ++step) {
      if (step < stages()) source.fetch({step, step, 0}, tile_of(team_, step));
    }
  }

  // ---- Main loop --------------------------------------------------------------------------------

  // Attends to all of the source's keys. Follows fetch_first_tiles.
  template <typename Source>
  __device__ void attend(Source& source) {
    for (PipelineStep state{}; state.step < source.steps(); state = after(state)) {
      const Tile tile = tile_of(team_, state.stage);
      const auto mask_top = source.mask(state.step, lane_index() / 4);
      const auto mask_bottom = source.mask(state.step, lane_index() / 4 + 8);
      source.wait(state, tile);

      // S = Q K^T.
      Scores scores = format_.multiply_keys(tile);
      const auto values = format_.load_values(tile);
      if constexpr (kRefillsEarly<Source>) source.fetch(next_in_stage(state), tile);
      if constexpr (kTeamWarps > 1) add_team_scores(scores, state.step);

      // Scale, bias and mask.
      scale_scores(scores);
      if constexpr (requires { source.add_bias(state.step, scores, *this); })
        source.add_bias(state.step, scores, *this);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const FragmentC raw = scores[i];
        scores[i] = {mask_top(raw[0], 2 * i), mask_top(raw[1], 2 * i + 1),
                     mask_bottom(raw[2], 2 * i), mask_bottom(raw[3], 2 * i + 1)};
      }

      // The softmax update and O += P V, after which the stage is surely free for a later tile.
      format_.accumulate(scores, values);
      if constexpr (!kRefillsEarly<Source>) source.fetch(next_in_stage(state), tile);
    }
  }

  // ---- Epilogue ---------------------------------------------------------------------------------

  // Merges with the work tile's other teams and KV splits. One of its threads calls
  // store(row, channel, total) for each quad of the output.
  template <typename Store>
  __device__ void merge(MergeScratch scratch, MergeSlot slot, Store store) {
    const Merge splits(plan_, scratch, slot, work_.split, rows_);
    format_.finish();
    __syncthreads();
    store_partials();
    splits.run(store);
  }

  // Merges, and stores the output. For each row, one thread of the work tile also calls
  // report(query, head, maximum, sum).
  template <bool kMayBeFp32 = false, typename Report = IgnoreTotals>
  __device__ void finish(MergeScratch scratch, Report report = {}) {
    merge(scratch, MergeSlot::of(plan_, work_),
          [&](int row, int channel, const PartialQuad& total) {
            const auto store = [&](auto* out) {
              store_normalized(out + channel, total, params_.sink(head_of(row)));
            };
            if (kMayBeFp32 && params_.is_fp32) {
              store(address_of<float>(params_.out, row));
            } else {
              store(address_of<T>(params_.out, row));
            }
            if (channel == 0)
              report(range_.first + query_of(row), head_of(row), total.max, total.sum);
          });
  }

 private:
  static constexpr FewRowsLayout kLayout = layout_of(false);

  using Scores = std::array<FragmentC, kFragments>;
  using Merge =
      std::conditional_t<kHasClusters, ClusterMerge<kValueSize, kRows, kTeams, kFewRowsThreads>,
                         WorkspaceMerge<kValueSize, kRows, kTeams, kFewRowsThreads>>;

  // Plain rows are all in registers before the softmax. Where there may be only one stage, it is
  // refilled at that point. TMA writes by another path, and could overtake the loads from it.
  template <typename Source>
  static constexpr bool kRefillsEarly =
      !kHasAllStages && !Source::kUsesTma && Format::kFormat == ONEPASS_ROWS_PLAIN;

  [[nodiscard]] __device__ PipelineStep next_in_stage(const PipelineStep& state) const {
    return {state.step + stages(), state.stage, state.phase ^ 1};
  }

  [[nodiscard]] __device__ PipelineStep after(const PipelineStep& state) const {
    const bool wraps = state.stage + 1 == stages();
    return {state.step + 1, wraps ? 0 : state.stage + 1, wraps ? state.phase ^ 1 : state.phase};
  }

  template <typename Element>
  [[nodiscard]] __device__ Element* address_of(const Strided& tensor, int row) const {
    return tensor.at<Element>(range_.batch, range_.first + query_of(row), head_of(row));
  }

  // Sums the scores over the slices of a team's warps.
  // Steps alternate between two buffers, so one barrier a step is enough.
  __device__ void add_team_scores(Scores& scores, int step) const {
    using Buffer = std::array<std::array<std::array<float4, kWarpSize>, kFragments>, kFewRowsWarps>;
    static_assert(2 * sizeof(Buffer) <= kLayout.source_offset() - kLayout.queries_offset());
    Buffer& buffer = dynamic_shared<Buffer>(layout_.queries_offset())[step & 1];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const FragmentC& own = scores[i];
      buffer[warp_index()][i][lane_index()] = {own[0], own[1], own[2], own[3]};
    }
    // An id in a register would reserve all 16 barriers, of the 24 that an SM of sm_120 has.
    static_assert(kTeams <= 2);
    team_ == 0 ? named_barrier_sync<kTeamWarps>(0) : named_barrier_sync<kTeamWarps>(1);
    scores = {};
#pragma unroll
    for (int warp = 0; warp < kTeamWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const float4 part = buffer[team_ * kTeamWarps + warp][i][lane_index()];
        add_to(scores[i], {part.x, part.y, part.z, part.w});
      }
    }
  }

  __device__ void scale_scores(Scores& scores) const {
    const auto for_each = [&](auto function) {
#pragma unroll
      for (FragmentC& fragment : scores) {
#pragma unroll
        for (float& score : fragment) score = function(score);
      }
    };
    for_each([&](float score) { return score * params_.scale; });
    if (params_.softcap > 0) [[unlikely]] {
      for_each([&](float score) { return apply_softcap(score, params_.softcap); });
    }
  }

  __device__ void store_partials() const {
    constexpr int kPitch = partial_pitch(kValueSize);
#pragma unroll
    for (int query = 0; query < 2 * kFragments; ++query) {
      const auto& softmax = format_.totals(query / 2);
      auto* row = dynamic_shared<float>((team_ * kRows + lane_query_row(query)) * kPitch);
      format_.store_values(query, row);
      if (Tile::slice() == 0 && lane_index() < 4) {
        row[kValueSize] = softmax.max[query % 2];
        row[kValueSize + 1] = softmax.sum[query % 2];
      }
    }
  }

  const AttentionParams& params_;
  const SplitPlan& plan_;
  WorkTile work_;
  QueryRange range_;
  FewRowsLayout layout_;
  int team_;
  int rows_;
  Format format_;
};

// Calls body<T, kKeySize, kValueSize, kFragments>(). The key size is one of kKeySizes.
template <int... kKeySizes, typename Body>
void with_few_rows_variant(const AttentionParams& params, const SplitPlan& plan, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<kKeySizes...>(params.sizes.key, [&]<int kKeySize>() {
      with_constant<1, 2>(plan.row_fragments, [&]<int kFragments>() {
        body.template operator()<T, kKeySize, std::min(kKeySize, kMaxValueSize), kFragments>();
      });
    });
  });
}

}  // namespace onepass
