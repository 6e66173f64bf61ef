// Attention for a few query rows over many keys, where the time goes into fetching the keys.
// few_rows_plan.h describes items, splits and teams.
//
// Each warp streams its own slice of its team's tiles through a ring in shared memory, so the main
// loop has no block-wide barrier. A team of several warps meets once a tile, to add up scores.
//
// Keys come from a *source*, which tells one team:
//   int steps()                        how many tiles it has
//   KeyRow<T> row(step, key)           where each of a tile's 16 keys is
//   void arrived(step, tile)           a chance to edit the tile in shared memory
//   auto mask(step, key)               a function (score, query) -> score, or -inf to hide the key
// `query` counts the lane's own queries; lane_query_row() gives their rows.
#pragma once

#include <array>
#include <cstddef>

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "math/activations.h"
#include "ops/attention/few_rows_plan.h"
#include "ops/attention/online_softmax.cuh"
#include "ops/attention/split_merge.cuh"

namespace onepass {

// A key that does not exist is not read, and counts as zeros.
template <typename T>
struct KeyRow {
  const T* key;
  const T* value;
  bool exists;
};

// Rows in shared memory.
template <typename T>
struct SharedRows {
  std::byte* base;
  int pitch;

  __device__ T* operator[](int row) const { return reinterpret_cast<T*>(base + row * pitch); }
};

// What a block works on. Row r of a key set is head r % group of query first_query + r / group.
struct FewRowsItem {
  int index;
  int split;
  int sequence;  // The key set, apart from its KV head.
  int kv_head;
  int first_row;
};

__device__ inline int lane_query_row(int query) {
  return query / 2 * kRowsPerFragment + lane_index() % 4 * 2 + query % 2;
}

template <typename T, int kKeySize, int kValueSize, int kFragments>
class FewRowsAttention {
 public:
  static constexpr int kRows = kFragments * kRowsPerFragment;
  static constexpr FewRowsLayout kLayout{.sizes = {kKeySize, kValueSize}, .rows = kRows};
  static constexpr int kTeamWarps = kLayout.team_warps();
  static constexpr int kTeams = kLayout.teams();

  __device__ static int team() { return warp_index() / kTeamWarps; }

  // Later row tiles go first: under a causal mask they have the most keys.
  __device__ static FewRowsItem find_item(const FewRowsPlan& plan) {
    const auto [index, split] = plan.splits.divide(block_index());
    const auto [key_set, tile] = plan.row_tiles.divide(index);
    const auto [sequence, kv_head] = plan.kv_heads.divide(key_set);
    return {index, split, sequence, kv_head, (plan.row_tiles.value() - 1 - tile) * kRows};
  }

  // The item's key set serves `queries` queries of request `batch`, from `first_query` on.
  __device__ FewRowsAttention(const AttentionParams& params, const FewRowsPlan& plan,
                              const FewRowsItem& item, bool values_in_keys, int batch,
                              int first_query, int queries)
      : params_(params),
        plan_(plan),
        item_(item),
        layout_{.sizes = {kKeySize, kValueSize}, .rows = kRows, .values_in_keys = values_in_keys},
        batch_(batch),
        first_query_(first_query),
        rows_(min(queries * params.group - item.first_row, kRows)) {}

  // How many of the item's rows exist.
  [[nodiscard]] __device__ int rows() const { return rows_; }

  [[nodiscard]] __device__ SharedRows<T> staged_queries() const {
    return {shared() + layout_.queries_offset(), layout_.query_pitch()};
  }

  [[nodiscard]] __device__ void* source_memory() const { return shared() + layout_.source_offset(); }

  // Starts copying the queries to staged_queries(), as one group of copies.
  __device__ void fetch_queries() const {
    constexpr int kThreadsPerRow = kFewRowsThreads / kRowsPerFragment;
#pragma unroll
    for (int row = thread_index() / kThreadsPerRow, i = 0; i < kFragments;
         row += kRowsPerFragment, ++i) {
      const T* source = address_of<const T>(params_.q, row);
      copy_row<kKeySize, kThreadsPerRow>(staged_queries()[row], source, row < rows_);
    }
    commit_copies();
  }

  // Moves the staged queries, which the whole block must be able to see, into registers.
  __device__ void take_queries() {
    const SharedRows<T> staged = staged_queries();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        queries_[fragment][step] =
            load_fragment_b(staged[fragment * kRowsPerFragment] + key_channel(step), staged.pitch);
      }
    }
    if constexpr (kTeamWarps > 1) __syncthreads();  // Partial scores take their place.
  }

  // Starts copying the first tiles, as kStages groups of copies.
  template <typename Source>
  __device__ void fetch_first_tiles(const Source& source) const {
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) fetch_tile(source, step, step);
  }

  // Takes in all of the source's keys. Follows fetch_first_tiles.
  template <typename Source>
  __device__ void attend(const Source& source) {
    for (int step = 0, stage = 0; step < source.steps(); ++step) {
      const int key = lane_index() / 4;
      const auto mask_top = source.mask(step, key);
      const auto mask_bottom = source.mask(step, key + 8);
      const SharedRows<T> tile = tile_in(stage);
      wait_for_copies<kStages - 1>();
      __syncwarp();
      source.arrived(step, tile);

      Scores scores = multiply_keys(tile);
      if constexpr (kTeamWarps > 1) add_team_scores(scores, step);
      scale_scores(scores);
      std::array<FragmentB, kFragments> weights;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const FragmentC& raw = scores[i];
        weights[i] =
            softmax_[i].absorb({mask_top(raw[0], 2 * i), mask_top(raw[1], 2 * i + 1),
                                mask_bottom(raw[2], 2 * i), mask_bottom(raw[3], 2 * i + 1)});
      }
      multiply_values(tile, weights);

      __syncwarp();
      fetch_tile(source, step + kStages, stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

  // Merges with the item's other teams and splits, and stores the output.
  __device__ void finish(MergeScratch scratch) {
    __syncthreads();
    store_partials();
    const auto store = [&](int row, int channel, const PartialQuad& total) {
      const float sink = params_.sinks ? load_real(params_.sinks, head_of(row)) : -kInfinity;
      store_normalized(address_of<T>(params_.out, row) + channel, total, sink);
    };
    merge_splits<FewRowsAttention>(shared(), rows_, item_.index, item_.split, plan_, scratch, store);
  }

 private:
  // A warp's slice of a key is the channels of its slice of the value, and a share of any beyond.
  static constexpr int kSlice = kValueSize / kTeamWarps;
  static constexpr int kExtraSlice = (kKeySize - kValueSize) / kTeamWarps;
  static constexpr int kValueSteps = kSlice / 16;
  static constexpr int kKeySteps = (kSlice + kExtraSlice) / 16;

  using Scores = std::array<FragmentC, kFragments>;

  __device__ static std::byte* shared() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<std::byte*>(dynamic_shared);
  }

  __device__ static int slice() { return warp_index() % kTeamWarps; }

  __device__ static int key_channel(int step) {
    if (step < kValueSteps) return slice() * kSlice + step * 16;
    return kValueSize + slice() * kExtraSlice + (step - kValueSteps) * 16;
  }

  // kLanes adjacent threads copy kChannels channels.
  template <int kChannels, int kLanes>
  __device__ static void copy_row(T* destination, const T* source, bool exists) {
#pragma unroll
    for (int first = 0; first < kChannels; first += kLanes * kVectorSize) {
      const int channel = first + thread_index() % kLanes * kVectorSize;
      if (first + kLanes * kVectorSize <= kChannels || channel < kChannels) {
        copy_async(destination + channel, source + channel, exists);
      }
    }
  }

  [[nodiscard]] __device__ int head_of(int row) const {
    return item_.kv_head * params_.group + plan_.group.divide(item_.first_row + row).remainder;
  }

  template <typename Element>
  [[nodiscard]] __device__ Element* address_of(const Strided& tensor, int row) const {
    const int query = first_query_ + plan_.group.divide(item_.first_row + row).quotient;
    return tensor.at<Element>(batch_, query, head_of(row));
  }

  [[nodiscard]] __device__ SharedRows<T> tile_in(int stage) const {
    return {shared() + (team() * kStages + stage) * layout_.tile_bytes(), layout_.tile_pitch()};
  }

  [[nodiscard]] __device__ int value_channel() const {
    return layout_.value_offset() / static_cast<int>(sizeof(T)) + slice() * kSlice;
  }

  // Eight lanes take a row, so that each request is a whole cache line.
  template <typename Source>
  __device__ void fetch_tile(const Source& source, int step, int stage) const {
    constexpr int kLanes = 8;
    if (step < source.steps()) {
#pragma unroll
      for (int first = 0; first < kTileKeys; first += kWarpSize / kLanes) {
        const int key = first + lane_index() / kLanes;
        const KeyRow<T> row = source.row(step, key);
        T* destination = tile_in(stage)[key];
        const int main = key_channel(0);
        copy_row<kSlice, kLanes>(destination + main, row.key + main, row.exists);
        const int extra = key_channel(kValueSteps);
        copy_row<kExtraSlice, kLanes>(destination + extra, row.key + extra, row.exists);
        if (!layout_.values_in_keys) {
          copy_row<kSlice, kLanes>(destination + value_channel(), row.value + main, row.exists);
        }
      }
    }
    commit_copies();
  }

  [[nodiscard]] __device__ Scores multiply_keys(SharedRows<T> tile) const {
    Scores scores{};
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const FragmentA keys = load_fragment_a(tile[0] + key_channel(step), tile.pitch);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma<T>(scores[i], keys, queries_[i][step]);
    }
    return scores;
  }

  // Steps alternate between two buffers, so one barrier a step is enough.
  __device__ void add_team_scores(Scores& scores, int step) const {
    using Buffer = std::array<std::array<std::array<float4, kWarpSize>, kFragments>, kFewRowsWarps>;
    static_assert(2 * sizeof(Buffer) <= size_t{kRows} * kLayout.query_pitch());
    Buffer& buffer = reinterpret_cast<Buffer*>(staged_queries().base)[step % 2];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      buffer[warp_index()][i][lane_index()] = {scores[i][0], scores[i][1], scores[i][2],
                                               scores[i][3]};
    }
    sync_team<kTeamWarps>(team());
    scores = {};
#pragma unroll
    for (int warp = 0; warp < kTeamWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const float4 part = buffer[team() * kTeamWarps + warp][i][lane_index()];
        scores[i] = {scores[i][0] + part.x, scores[i][1] + part.y, scores[i][2] + part.z,
                     scores[i][3] + part.w};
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
    if (params_.softcap > 0) {
      for_each([&](float score) { return apply_softcap(score, params_.softcap); });
    }
  }

  __device__ void multiply_values(SharedRows<T> tile,
                                  const std::array<FragmentB, kFragments>& weights) {
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      const FragmentA values =
          load_fragment_a_transposed(tile[0] + value_channel() + step * 16, tile.pitch);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) mma<T>(softmax_[i].values[step], values, weights[i]);
    }
  }

  __device__ void store_partials() {
    constexpr int kPitch = kLayout.partial_pitch();
    const SharedRows<float> partials{shared() + team() * kRows * kPitch, kPitch};
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      softmax_[i].finish();
#pragma unroll
      for (int query = 0; query < 2; ++query) {
        float* row = partials[lane_query_row(2 * i + query)];
        float* channels = row + slice() * kSlice + lane_index() / 4;
#pragma unroll
        for (int step = 0; step < kValueSteps; ++step) {
          channels[step * 16] = softmax_[i].values[step][query];
          channels[step * 16 + 8] = softmax_[i].values[step][query + 2];
        }
        if (slice() == 0 && lane_index() < 4) {
          row[kValueSize] = softmax_[i].max[query];
          row[kValueSize + 1] = softmax_[i].sum[query];
        }
      }
    }
  }

  const AttentionParams& params_;
  const FewRowsPlan& plan_;
  FewRowsItem item_;
  FewRowsLayout layout_;
  int batch_;
  int first_query_;
  int rows_;
  std::array<std::array<FragmentB, kKeySteps>, kFragments> queries_;
  std::array<OnlineSoftmax<T, kValueSteps>, kFragments> softmax_;
};

// Calls body<T, kKeySize, kValueSize, kFragments>(). The key size is one of kKeySizes.
template <int... kKeySizes, typename Body>
void with_few_rows_variant(const AttentionParams& params, const FewRowsPlan& plan, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<kKeySizes...>(params.sizes.key, [&]<int kKeySize>() {
      with_constant<1, 2>(plan.row_fragments, [&]<int kFragments>() {
        body.template operator()<T, kKeySize, std::min(kKeySize, kMaxValueSize), kFragments>();
      });
    });
  });
}

template <auto kKernel, typename Params>
void launch_few_rows(const Params& params, const FewRowsPlan& plan, const onepass_context& context) {
  const LaunchShape shape{.blocks = plan.blocks,
                          .threads = kFewRowsThreads,
                          .cluster_size = plan.cluster_size.value(),
                          .shared_bytes = plan.shared_bytes};
  const MergeScratch scratch{.partials = static_cast<PartialQuad*>(context.workspace),
                             .counters = static_cast<uint32_t*>(context.counters)};
  launch<kKernel>(shape, context.stream, params, plan, scratch);
}

}  // namespace onepass
