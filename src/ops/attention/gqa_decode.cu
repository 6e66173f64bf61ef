// gqa on the few-rows core.
//
// New keys are not read back from the cache, which another block may not have written yet. They are
// fetched from the input into the same tiles as cached keys, and rotated there. The one block that
// holds both a token's first query row and its key then appends it.
#include <array>

#include "ops/attention/few_rows.cuh"
#include "ops/attention/gqa.h"
#include "ops/attention/rotary.cuh"

namespace onepass {
namespace {

// A block's place in one request.
struct Place {
  int batch;
  int kv_head;
  GqaRequest request;
  int first_row;
  int rows;  // Those of its rows that are not padding.
};

// The key source. Tiles start at multiples of 16 slots and are dealt to all the item's teams in
// turn, so the splits stay even at any length.
template <typename T, int kSize, int kFragments>
class CachedKeys {
  using Core = FewRowsAttention<T, kSize, kSize, kFragments>;

 public:
  __device__ CachedKeys(const GqaParams& params, const FewRowsPlan& plan, const Place& place,
                        int split)
      : params_(params), place_(place), stride_(plan.splits.value() * Core::kTeams * kTileKeys) {
    const int past = place.request.past;
    const auto slot_of = [&](int row) {
      return past + plan.group.divide(place.first_row + row).quotient;
    };
    begin_ = params.window_start(slot_of(0));
    end_ = place.rows > 0 ? slot_of(place.rows - 1) + 1 : 0;
    first_owned_ = slot_of(plan.group.value() - 1);

    const int first_tile = begin_ / kTileKeys + split * Core::kTeams + Core::team();
    const int tiles_left = max(ceil_div(end_, kTileKeys) - first_tile, 0);
    first_slot_ = first_tile * kTileKeys;
    steps_ = plan.splits.divide(ceil_div(tiles_left, Core::kTeams) + plan.splits.value() - 1).quotient;
#pragma unroll
    for (int query = 0; query < 2 * kFragments; ++query) {
      const int row = lane_query_row(query);
      query_slots_[query] = row < place.rows ? slot_of(row) : -1;
    }
  }

  [[nodiscard]] __device__ int steps() const { return steps_; }

  [[nodiscard]] __device__ KeyRow<T> row(int step, int key) const {
    const int slot = slot_at(step, key);
    const bool exists = slot >= begin_ && slot < end_;
    const int token = slot - place_.request.past;
    if (token < 0) return {cached(params_.k_cache, slot), cached(params_.v_cache, slot), exists};
    return {params_.k.at<const T>(place_.batch, token, place_.kv_head),
            params_.v.at<const T>(place_.batch, token, place_.kv_head), exists};
  }

  __device__ void arrived(int step, SharedRows<T> tile) const {
    const int tile_start = slot_at(step, 0);
    const int first_new = max(tile_start, max(begin_, place_.request.past));
    const int end_new = min(tile_start + kTileKeys, end_);
    if (first_new >= end_new) return;

    sync_team<Core::kTeamWarps>(Core::team());
    if (params_.rotary) {
      const Divisor& chunks = params_.rotary.chunks;
      for (int i = team_thread(); i < (end_new - first_new) * chunks.value(); i += kTeamThreads) {
        const auto [offset, chunk] = chunks.divide(i);
        const int slot = first_new + offset;
        const int token = slot - place_.request.past;
        rotate_chunk(tile[slot - tile_start], params_.rotary,
                     params_.table_row(place_.batch, place_.request, token), chunk);
      }
      sync_team<Core::kTeamWarps>(Core::team());
    }
    append(tile, tile_start, max(first_new, first_owned_), end_new);
  }

  [[nodiscard]] __device__ auto mask(int step, int key) const {
    return [this, slot = slot_at(step, key)](float score, int query) {
      const auto age = static_cast<unsigned>(query_slots_[query] - slot);
      return age < static_cast<unsigned>(params_.window) ? score : -kInfinity;
    };
  }

 private:
  static constexpr int kTeamThreads = Core::kTeamWarps * kWarpSize;

  __device__ static int team_thread() { return thread_index() % kTeamThreads; }

  [[nodiscard]] __device__ int slot_at(int step, int key) const {
    return first_slot_ + step * stride_ + key;
  }

  [[nodiscard]] __device__ T* cached(const Strided& cache, int slot) const {
    return cache.at<T>(place_.batch, place_.kv_head, slot);
  }

  __device__ void append(SharedRows<T> tile, int tile_start, int first, int end) const {
    constexpr int kVectors = kSize / kVectorSize;
    for (int i = team_thread(); i < (end - first) * kVectors; i += kTeamThreads) {
      const int slot = first + i / kVectors;
      const int channel = i % kVectors * kVectorSize;
      const T* key = tile[slot - tile_start] + channel;
      store_vector(cached(params_.k_cache, slot) + channel, load_vector(key));
      store_vector(cached(params_.v_cache, slot) + channel, load_vector(key + kSize));
    }
  }

  const GqaParams& params_;
  Place place_;
  int stride_;       // Slots from one of the team's tiles to the next.
  int begin_;        // The first slot that any of the block's rows sees.
  int end_;          // Just past the last.
  int first_owned_;  // New tokens from this slot on have their first query row in the block.
  int first_slot_;
  int steps_;
  std::array<int, 2 * kFragments> query_slots_;  // -1 for padding.
};

// Without a window, a team's first tile does not depend on the length. Asking for it at once hides
// the trip to memory that the length takes.
template <typename T, int kSize>
__device__ void prefetch_first_tile(const GqaParams& params, const FewRowsItem& item, int tile) {
  constexpr int kLineChannels = 64;
  const int slot = tile * kTileKeys + lane_index() % kTileKeys;
  if (params.window < params.max_length || slot >= params.max_length) return;
  const Strided& cache = lane_index() < kTileKeys ? params.k_cache : params.v_cache;
  const T* row = cache.at<const T>(item.sequence, item.kv_head, slot);
#pragma unroll
  for (int channel = 0; channel < kSize; channel += kLineChannels) {
    prefetch_to_l2(row + channel);
  }
}

template <typename T, int kSize, int kFragments>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    gqa_decode(const __grid_constant__ GqaParams params, const __grid_constant__ FewRowsPlan plan,
               MergeScratch scratch) {
  using Core = FewRowsAttention<T, kSize, kSize, kFragments>;
  const FewRowsItem item = Core::find_item(plan);
  const int batch = item.sequence;
  Core core(params.attention, plan, item, /*values_in_keys=*/false, batch, /*first_query=*/0,
            params.attention.queries);

  core.fetch_queries();
  for (int i = 0; i < params.tune; ++i)
  prefetch_first_tile<T, kSize>(params, item, (item.split + i * plan.splits.value()) * Core::kTeams + Core::team());
  const GqaRequest request = params.request_of_length(params.seq_lens[batch]);
  const int live_rows = request.tokens * params.attention.group - item.first_row;
  const Place place{.batch = batch,
                    .kv_head = item.kv_head,
                    .request = request,
                    .first_row = item.first_row,
                    .rows = min(live_rows, core.rows())};

  // Calls body(row, table row, chunk) for this thread's part of the queries' rotation.
  const auto for_query_chunks = [&](auto body) {
    const Divisor& chunks = params.rotary.chunks;
    for (int i = thread_index(); i < place.rows * chunks.value(); i += kFewRowsThreads) {
      const auto [row, chunk] = chunks.divide(i);
      const int token = plan.group.divide(item.first_row + row).quotient;
      body(row, params.table_row(batch, request, token), chunk);
    }
  };

  // The angles are requested first, or they would queue behind the keys.
  if (params.rotary) {
    for_query_chunks(
        [&](int, int table_row, int chunk) { prefetch_angles(params.rotary, table_row, chunk); });
  }
  const CachedKeys<T, kSize, kFragments> keys(params, plan, place, item.split);
  core.fetch_first_tiles(keys);

  wait_for_copies<kStages>();
  __syncthreads();
  if (params.rotary) {
    for_query_chunks([&](int row, int table_row, int chunk) {
      rotate_chunk(core.staged_queries()[row], params.rotary, table_row, chunk);
    });
    __syncthreads();
  }
  core.take_queries();
  core.attend(keys);
  core.finish(scratch);
}

}  // namespace

void gqa_cuda(const GqaParams& params, const FewRowsPlan& plan, const onepass_context& context) {
  with_few_rows_variant<64, 96, 128, 256>(
      params.attention, plan, [&]<typename T, int kSize, int, int kFragments>() {
        launch_few_rows<gqa_decode<T, kSize, kFragments>>(params, plan, context);
      });
}

}  // namespace onepass
