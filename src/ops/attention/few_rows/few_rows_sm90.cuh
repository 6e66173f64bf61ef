// Attention for a few query rows over many keys, where the time goes into fetching the keys.
// few_rows_plan.h describes items, splits and teams.
//
// Each warp streams its own slice of its team's tiles through a ring in shared memory, so the main
// loop has no block-wide barrier. A team of several warps meets once a tile, to add up scores.
//
// Keys come from a *source*, which gives one team:
//   int steps()             the number of its tiles
//   void fetch(turn, tile)  starts loading the warp's slice; also called for steps past the last
//   void wait(turn, tile)   returns when the whole warp can read that slice
//   auto mask(step, key)    a function (score, query) -> score, or -inf to hide the key
//   void add_bias(step, scores, core)  optional; comes before that function
// `query` counts the lane's own queries; lane_query_row() gives their rows.
//
// The products with a tile are those of a *row format*: plain_rows.cuh, fp8_rows.cuh or
// gqa/coded_rows.cuh.
#pragma once

#include <algorithm>
#include <array>

#include "device/launch.cuh"
#include "math/activations.h"
#include "ops/attention/common/split_merge_sm90.cuh"
#include "ops/attention/few_rows/few_rows_plan.h"
#include "ops/attention/few_rows/plain_rows.cuh"

namespace onepass {

// The queries that a key set serves.
struct QueryRange {
  int batch;
  int first;
  int count;
};

// A tile's place in the ring.
struct Turn {
  int step;
  int stage;
  int phase;  // Flips with each lap.
};

__device__ inline int lane_query_row(int query) {
  return query / 2 * kRowsPerFragment + lane_index() % 4 * 2 + query % 2;
}

template <typename T, int kKeySize, int kValueSize, int kFragments,
          typename Format = PlainRows<T, kKeySize, kValueSize, kFragments>>
class FewRowsAttention {
 public:
  using Tile = Format::Tile;
  static constexpr int kRows = kFragments * kRowsPerFragment;
  static constexpr bool kCoded = Format::kCoded;
  static constexpr int kTeamWarps = Tile::kTeamWarps;
  static constexpr int kTeams = kFewRowsWarps / kTeamWarps;

  static constexpr FewRowsLayout layout_of(bool values_in_keys) {
    return {{kKeySize, kValueSize},
            kRows,
            values_in_keys,
            Format::kFormat,
            kTeamWarps * kMaxSlice < kValueSize,
            kCoded};
  }
  static constexpr int kStages = layout_of(false).stages();

  __device__ FewRowsAttention(const AttentionParams& params, const SplitPlan& plan,
                              const ItemSplit& item, const QueryRange& range, bool values_in_keys)
      : params_(params),
        plan_(plan),
        item_(item),
        range_(range),
        layout_(layout_of(values_in_keys)),
        team_(kTeams == 1 ? 0 : uniform_warp_index() / kTeamWarps),
        rows_(min(range.count * params.group - item.first_row, kRows)) {}

  [[nodiscard]] __device__ int team() const { return team_; }

  [[nodiscard]] __device__ Format& format() { return format_; }

  // How many of the item's rows exist.
  [[nodiscard]] __device__ int rows() const { return rows_; }

  // The row's query, counted from the range's first.
  [[nodiscard]] __device__ int query_of(int row) const {
    return plan_.group.divide(item_.first_row + row).quotient;
  }

  [[nodiscard]] __device__ int head_of(int row) const {
    return item_.kv_head * params_.group + plan_.group.divide(item_.first_row + row).remainder;
  }

  template <typename Query = T>
  [[nodiscard]] __device__ const Query* query_row(int row) const {
    return address_of<const Query>(params_.q, row);
  }

  // Where take_queries expects a query. Rows that do not exist may hold anything.
  [[nodiscard]] __device__ SharedAddress staged_query(int row, int channel) const {
    return shared_address(dynamic_shared<char>(layout_.queries_offset())) +
           row * layout_.query_pitch() + channel * 2;
  }

  [[nodiscard]] __device__ Tile tile_of(int team, int stage) const {
    const SharedAddress keys =
        shared_address(dynamic_shared<char>()) + (team * kStages + stage) * layout_.tile_bytes();
    return {keys, keys + layout_.value_offset()};
  }

  template <typename Memory>
  [[nodiscard]] __device__ Memory& source_memory() const {
    return *dynamic_shared<Memory>(layout_.source_offset());
  }

  // Moves the staged queries, which the whole block must be able to see, into registers.
  __device__ void take_queries() {
    format_.take_queries([&](int row, int channel) { return staged_query(row, channel); });
    if constexpr (kTeamWarps > 1) __syncthreads();  // Partial scores take their place.
  }

  template <typename Source>
  __device__ void fetch_first_tiles(const Source& source) const {
#pragma unroll
    for (int step = 0; step < kStages; ++step) source.fetch({step, step, 0}, tile_of(team_, step));
  }

  // Takes in all of the source's keys. Follows fetch_first_tiles.
  template <typename Source>
  __device__ void attend(const Source& source) {
    for (Turn turn{}; turn.step < source.steps(); turn = after(turn)) {
      const Tile tile = tile_of(team_, turn.stage);
      const auto mask_top = source.mask(turn.step, lane_index() / 4);
      const auto mask_bottom = source.mask(turn.step, lane_index() / 4 + 8);
      source.wait(turn, tile);

      Scores scores = format_.multiply_keys(tile);
      const auto values = format_.load_values(tile);
      if constexpr (kTeamWarps > 1) add_team_scores(scores, turn.step);
      scale_scores(scores);
      if constexpr (requires { source.add_bias(turn.step, scores, *this); })
        source.add_bias(turn.step, scores, *this);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const FragmentC raw = scores[i];
        scores[i] = {mask_top(raw[0], 2 * i), mask_top(raw[1], 2 * i + 1),
                     mask_bottom(raw[2], 2 * i), mask_bottom(raw[3], 2 * i + 1)};
      }
      format_.absorb(scores, values);
      source.fetch({turn.step + kStages, turn.stage, turn.phase ^ 1}, tile);
    }
  }

  // Merges with the item's other teams and splits. One thread of the item calls
  // store(row, channel, total) for each quad of the output.
  template <typename Store>
  __device__ void merge(MergeScratch scratch, Meeting meeting, Store store) {
    const SplitMerge<kValueSize, kRows, kTeams, kFewRowsThreads> splits(plan_, scratch, meeting,
                                                                        item_.split, rows_);
    format_.finish();
    __syncthreads();
    store_partials();
    splits.run(store);
  }

  // Merges, and stores the output. For each row, one thread of the item also calls
  // report(query, head, highest score, sum).
  template <bool kMayBeWide = false, typename Report = IgnoreTotals>
  __device__ void finish(MergeScratch scratch, Report report = {}) {
    merge(scratch, Meeting::of(plan_, item_), [&](int row, int channel, const PartialQuad& total) {
      const auto store = [&](auto* out) {
        store_normalized(out + channel, total, params_.sink(head_of(row)));
      };
      if (kMayBeWide && params_.is_wide) {
        store(address_of<float>(params_.out, row));
      } else {
        store(address_of<T>(params_.out, row));
      }
      if (channel == 0) report(range_.first + query_of(row), head_of(row), total.max, total.sum);
    });
  }

 private:
  static constexpr FewRowsLayout kLayout = layout_of(false);

  using Scores = std::array<FragmentC, kFragments>;

  __device__ static Turn after(const Turn& turn) {
    const bool laps = turn.stage + 1 == kStages;
    return {turn.step + 1, laps ? 0 : turn.stage + 1, laps ? turn.phase ^ 1 : turn.phase};
  }

  template <typename Element>
  [[nodiscard]] __device__ Element* address_of(const Strided& tensor, int row) const {
    return tensor.at<Element>(range_.batch, range_.first + query_of(row), head_of(row));
  }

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
    named_barrier_sync<kTeamWarps>(team_);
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
    constexpr int kPitch = kLayout.partial_pitch();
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
  ItemSplit item_;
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

// The kernel takes the plan, the scratch memory, and then `arguments`.
template <auto kKernel, typename... Arguments>
void launch_few_rows(const SplitPlan& plan, const onepass_context& context,
                     const Arguments&... arguments) {
  const LaunchShape shape{.blocks = plan.blocks,
                          .threads = kFewRowsThreads,
                          .cluster_size = plan.cluster_size.value(),
                          .shared_bytes = plan.shared_bytes};
  launch<kKernel>(shape, context.stream, plan, MergeScratch::of(context), arguments...);
}

}  // namespace onepass
