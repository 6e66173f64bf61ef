// The prefill kernels' tile scheduler. One warp of each block runs it, from the lengths in device
// memory, so there is no planning launch.
//
// Work tiles are numbered. A block starts with the number of its own index, and claims further ones
// from an atomic counter. Long work comes first, so that the blocks finish together: requests in
// three *ranks* by their longest row tile, and a request's tiles from its last rows to its first.
#pragma once

#include <cstdint>

#include "device/counters.cuh"
#include "device/warp.cuh"
#include "ops/attention/gqa/prefill_work_tile.cuh"

namespace onepass {

// The scheduler's view of one request, whose work tiles have consecutive numbers.
struct RequestTiles {
  GqaRequest request;
  int row_tiles;
  int steps;  // Of its longest row tile, roughly.
  int kv_splits;
  int section_heads;  // The KV heads whose work tiles run side by side.
  uint32_t first_number;
  uint32_t numbers;
  int first_partial;
};

// Where the scheduler's search for the block's next work tile stands. It lives in shared memory,
// because its warp has no registers to spare for it.
struct PrefillSchedulerState {
  struct Counts {
    uint32_t numbers;
    int partials;
  };

  int split_length;
  int longest;
  int last_rank;

  // The search passes over the batch once for each rank, 32 requests at a time.
  int rank;
  int first_request;
  Counts before;    // Of all that precedes these 32 requests.
  Counts after;     // With these 32 added.
  bool has_looked;  // Whether `after` is known yet.
  RequestTiles found;
};

// The whole warp calls each method together.
template <typename Variant>
class PrefillScheduler {
 public:
  __device__ PrefillScheduler(const GqaParams& params, const PrefillPlan& plan, int alignment,
                              PrefillCounters* counters)
      : params_(params), plan_(plan), alignment_(alignment), counters_(counters) {}

  // Reads all lengths, to choose the length of a KV split and the bounds of the ranks.
  __device__ void survey() const {
    int64_t total = 0;
    int longest = 0;
    int shortest = INT32_MAX;
#pragma unroll 1
    for (int index = lane_index(); index < requests(); index += kWarpSize) {
      const RequestTiles tiles = request_tiles(index);
      total += int64_t{tiles.row_tiles} * tiles.steps;
      longest = max(longest, tiles.steps);
      if (tiles.row_tiles > 0) shortest = min(shortest, tiles.steps);
    }
    const int length = plan_.budget.split_length(sum_warp(total) * params_.attention.kv_heads);
    longest = min(max_warp(longest), length);
    const int last_rank = rank_of(min_warp(shortest), longest);
    if (lane_index() == 0)
      Smem::get().scheduler = {.split_length = length, .longest = longest, .last_rank = last_rank};
    __syncwarp();
  }

  // Claims the block's work tile of that `index`. When none is left it returns one of no rows, and
  // the last block to do so resets the counter.
  [[nodiscard]] __device__ PrefillWorkTile claim(uint32_t index) const {
    uint32_t number = block_index();
    if (index > 0 && lane_index() == 0) number = plan_.blocks + atomicAdd(&counters_->claimed, 1);
    number = uniform(static_cast<int>(number));

    const RequestTiles& found = Smem::get().scheduler.found;
    PrefillWorkTile work{};
    if (any_lane(number - found.first_number < found.numbers) || search(number)) {
      work = describe(found, number - found.first_number);
    } else if (lane_index() == 0 && arrives_last(&counters_->finished_blocks, plan_.blocks)) {
      counters_->claimed = 0;
    }
    return work;
  }

 private:
  using Smem = Variant::Smem;

  // A *section* is the KV heads that run side by side. Their keys and values should fit in L2.
  static constexpr uint32_t kStepsInL2 = (32 << 20) / (2 * Smem::kTileBytes);

  // A packed batch also has the padding before and after its requests.
  [[nodiscard]] __device__ int requests() const {
    return params_.attention.batch + (params_.has.packed ? 2 : 0);
  }

  [[nodiscard]] __device__ RequestTiles request_tiles(int index) const {
    if (index >= requests()) return {};
    const GqaRequest request = params_.request_or_end(params_.has.packed ? index - 1 : index);
    const int keys = min(params_.visible(request).size(), plan_.work_tile_keys);
    const int tokens = request.is_bad() ? 0 : request.span;
    return {.request = request,
            .row_tiles = tiles_of(tokens * params_.attention.group, Smem::kRows),
            .steps = tiles_of(keys, Smem::kKeys)};
  }

  __device__ static int tiles_of(uint32_t count, uint32_t each) {
    return static_cast<int>(ceil_div(count, each));
  }

  __device__ static int rank_of(int steps, int longest) {
    if (steps >= longest / 2) return 0;
    return steps >= longest / 8 ? 1 : 2;
  }

  // Finds the request that has `number`. A block's numbers only grow, so it never goes back.
  [[nodiscard]] __device__ bool search(uint32_t number) const {
    PrefillSchedulerState& state = Smem::get().scheduler;
    do {
      __syncwarp();
      if (lane_index() == 0 && state.has_looked &&
          number - state.before.numbers >= state.after.numbers - state.before.numbers) {
        state.before = state.after;
        state.first_request += kWarpSize;
        if (state.first_request >= requests()) state.first_request = 0, ++state.rank;
      }
      __syncwarp();
      if (any_lane(state.rank > state.last_rank)) return false;
    } while (!look_for(number, state));
    __syncwarp();
    return true;
  }

  // Numbers the work tiles of the current 32 requests, one request to a lane.
  [[nodiscard]] __device__ bool look_for(uint32_t number, PrefillSchedulerState& state) const {
    const uint32_t kv_heads = params_.attention.kv_heads;
    RequestTiles tiles = request_tiles(state.first_request + lane_index());
    tiles.kv_splits = plan_.budget.splits(tiles.steps, state.split_length);
    tiles.section_heads = min(max(kStepsInL2 / max(tiles.steps, 1U), 1U), kv_heads);
    if (rank_of(tiles.steps, state.longest) == state.rank)
      tiles.numbers = kv_heads * tiles.row_tiles * tiles.kv_splits;
    const auto count = static_cast<int>(tiles.numbers);
    const PrefixSum numbers = warp_prefix_sum(count);
    const PrefixSum partials = warp_prefix_sum(tiles.kv_splits > 1 ? count : 0);
    tiles.first_number = state.before.numbers + numbers.before;
    tiles.first_partial = state.before.partials + partials.before;
    if (lane_index() == 0) {
      state.after = {state.before.numbers + numbers.total, state.before.partials + partials.total};
      state.has_looked = true;
    }
    const bool is_own = number - tiles.first_number < tiles.numbers;
    if (is_own) state.found = tiles;
    return any_lane(is_own);
  }

  // From its fastest digit to its slowest, `number` counts KV splits, a section's heads, row tiles
  // and sections.
  [[nodiscard]] __device__ PrefillWorkTile describe(const RequestTiles& tiles,
                                                    uint32_t number) const {
    const GqaRequest& request = tiles.request;
    const uint32_t splits = tiles.kv_splits;
    const uint32_t section = tiles.section_heads;
    const uint32_t index = splits > 1 ? number / splits : number;
    const uint32_t first_head = index / (section * tiles.row_tiles) * section;
    const uint32_t in_section = index - first_head * tiles.row_tiles;
    const uint32_t heads = min(section, params_.attention.kv_heads - first_head);
    const int first_row =
        (tiles.row_tiles - 1 - static_cast<int>(in_section / heads)) * Smem::kRows;
    const auto rows_of = [&](int tokens) {
      return min(tokens * params_.attention.group - first_row, Smem::kRows);
    };
    PrefillWorkTile work{.request = request,
                         .kv_head = static_cast<int>(first_head + in_section % heads),
                         .first_row = first_row,
                         .rows = rows_of(request.span),
                         .real_rows = rows_of(request.tokens),
                         .kv_split = static_cast<int>(number - index * splits),
                         .kv_splits = tiles.kv_splits,
                         .first_partial = tiles.first_partial + static_cast<int>(index * splits)};
    if (work.real_rows > 0) choose_keys(work);
    return work;
  }

  // Takes only the key tiles that the rows see, and of those the KV split's part.
  __device__ void choose_keys(PrefillWorkTile& work) const {
    const SlotRange slots =
        params_.visible(work.request, plan_.group.divide(work.first_row).quotient,
                        plan_.group.divide(work.first_row + work.real_rows - 1).quotient);
    if (slots.size() == 0) return;
    work.first_key = slots.begin & -alignment_;
    work.steps = tiles_of(slots.end - work.first_key, Smem::kKeys);
    if (work.kv_splits == 1) return;
    const int each = tiles_of(work.steps, work.kv_splits);
    work.first_key += work.kv_split * each * Smem::kKeys;
    work.steps = max(min(work.steps - work.kv_split * each, each), 0);
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  int alignment_;
  PrefillCounters* counters_;
};

}  // namespace onepass
