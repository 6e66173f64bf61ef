// The order of the prefill kernel's work, which one warp of each block works out from the lengths.
//
// Blocks claim the work's numbers from a counter. Long work comes first, so that they finish
// together: requests by the *rank* of their longest item, and a request's items from its last rows
// to its first.
#pragma once

#include "ops/attention/common/split_merge.cuh"
#include "ops/attention/gqa/prefill_memory_sm90a.cuh"

namespace onepass {

// The whole warp calls each method together.
template <typename Variant>
class PrefillSchedule {
  using T = Variant::T;

 public:
  __device__ PrefillSchedule(const GqaParams& params, const PrefillPlan& plan, int alignment,
                             PrefillCounters* counters)
      : params_(params), plan_(plan), alignment_(alignment), counters_(counters) {}

  __device__ void survey() const {
    int64_t total = 0;
    int longest = 0;
    int shortest = INT32_MAX;
#pragma unroll 1
    for (int index = lane_index(); index < requests(); index += kWarpSize) {
      const RequestWork work = work_of(index);
      total += int64_t{work.row_tiles} * work.steps;
      longest = max(longest, work.steps);
      if (work.row_tiles > 0) shortest = min(shortest, work.steps);
    }
    const int length = plan_.balance.share_length(sum_warp(total) * params_.attention.kv_heads);
    longest = min(max_warp(longest), length);
    const int last_rank = rank_of(min_warp(shortest), longest);
    if (lane_index() == 0)
      Memory::get().cursor = {.share_length = length, .longest = longest, .last_rank = last_rank};
    __syncwarp();
  }

  // Fills in the block's next item, announces it, and sends for its queries.
  __device__ void post(const PipelineState& ring, bool is_first) const {
    uint32_t number = block_index();
    if (!is_first && lane_index() == 0) number = plan_.blocks + atomicAdd(&counters_->claimed, 1);
    number = uniform(static_cast<int>(number));

    Memory& memory = Memory::get();
    const RequestWork& found = memory.cursor.found;
    PrefillItem item{};
    if (any_lane(number - found.first_number < found.numbers) || search(number)) {
      item = describe(found, number - found.first_number);
    } else if (lane_index() == 0 && arrives_last(&counters_->finished_blocks, plan_.blocks)) {
      counters_->claimed = 0;
    }
    PipelineBarriers(memory.finished).wait_for_previous(ring);
    if (lane_index() == 0) memory.items[ring.slot()] = item;
    PipelineBarriers(memory.posted).arrive_as_warp(ring);
    if (!is_first) prefetch_queries(item);
  }

 private:
  using Memory = PrefillMemory<Variant>;

  // The keys and values of a section should fit in L2.
  static constexpr uint32_t kStepsInL2 = (32 << 20) / (2 * Memory::kTileBytes);

  [[nodiscard]] __device__ int requests() const {
    return params_.attention.batch + (params_.has.packed ? 2 : 0);
  }

  [[nodiscard]] __device__ RequestWork work_of(int index) const {
    if (index >= requests()) return {};
    const GqaRequest request = params_.request_or_end(params_.has.packed ? index - 1 : index);
    const int keys = min(params_.visible(request).size(), plan_.item_keys);
    const int tokens = request.is_bad() ? 0 : request.span;
    return {.request = request,
            .row_tiles = tiles_of(tokens * params_.attention.group, Memory::kRows),
            .steps = tiles_of(keys, Memory::kKeys)};
  }

  __device__ static int tiles_of(uint32_t count, uint32_t each) {
    return static_cast<int>(ceil_div(count, each));
  }

  __device__ static int rank_of(int steps, int longest) {
    if (steps >= longest / 2) return 0;
    return steps >= longest / 8 ? 1 : 2;
  }

  // Finds the request that has `number`. Those only grow, so it goes on from where it last ended.
  [[nodiscard]] __device__ bool search(uint32_t number) const {
    ScheduleCursor& cursor = Memory::get().cursor;
    do {
      __syncwarp();
      if (lane_index() == 0 && cursor.has_looked &&
          number - cursor.before.numbers >= cursor.after.numbers - cursor.before.numbers) {
        cursor.before = cursor.after;
        cursor.first_request += kWarpSize;
        if (cursor.first_request >= requests()) cursor.first_request = 0, ++cursor.rank;
      }
      __syncwarp();
      if (any_lane(cursor.rank > cursor.last_rank)) return false;
    } while (!look_for(number, cursor));
    __syncwarp();
    return true;
  }

  // A lane takes a request.
  [[nodiscard]] __device__ bool look_for(uint32_t number, ScheduleCursor& cursor) const {
    const uint32_t kv_heads = params_.attention.kv_heads;
    RequestWork work = work_of(cursor.first_request + lane_index());
    work.shares = plan_.balance.shares(work.steps, cursor.share_length);
    work.section_heads = min(max(kStepsInL2 / max(work.steps, 1U), 1U), kv_heads);
    if (rank_of(work.steps, cursor.longest) == cursor.rank)
      work.numbers = kv_heads * work.row_tiles * work.shares;
    const auto count = static_cast<int>(work.numbers);
    const PrefixSum numbers = warp_prefix_sum(count);
    const PrefixSum results = warp_prefix_sum(work.shares > 1 ? count : 0);
    work.first_number = cursor.before.numbers + numbers.before;
    work.first_result = cursor.before.results + results.before;
    if (lane_index() == 0) {
      cursor.after = {cursor.before.numbers + numbers.total, cursor.before.results + results.total};
      cursor.has_looked = true;
    }
    const bool is_own = number - work.first_number < work.numbers;
    if (is_own) cursor.found = work;
    return any_lane(is_own);
  }

  // From the fastest, `number` counts shares, a section's heads, row tiles and sections.
  [[nodiscard]] __device__ PrefillItem describe(const RequestWork& work, uint32_t number) const {
    const GqaRequest& request = work.request;
    const uint32_t shares = work.shares;
    const uint32_t section = work.section_heads;
    const uint32_t index = shares > 1 ? number / shares : number;
    const uint32_t first_head = index / (section * work.row_tiles) * section;
    const uint32_t in_section = index - first_head * work.row_tiles;
    const uint32_t heads = min(section, params_.attention.kv_heads - first_head);
    const int first_row =
        (work.row_tiles - 1 - static_cast<int>(in_section / heads)) * Memory::kRows;
    const auto rows_of = [&](int tokens) {
      return min(tokens * params_.attention.group - first_row, Memory::kRows);
    };
    PrefillItem item{.request = request,
                     .kv_head = static_cast<int>(first_head + in_section % heads),
                     .first_row = first_row,
                     .rows = rows_of(request.span),
                     .real_rows = rows_of(request.tokens),
                     .share = static_cast<int>(number - index * shares),
                     .shares = work.shares,
                     .first_result = work.first_result + static_cast<int>(index * shares)};
    if (item.real_rows > 0) choose_keys(item);
    return item;
  }

  __device__ void choose_keys(PrefillItem& item) const {
    const SlotRange slots =
        params_.visible(item.request, plan_.group.divide(item.first_row).quotient,
                        plan_.group.divide(item.first_row + item.real_rows - 1).quotient);
    if (slots.size() == 0) return;
    item.first_key = slots.begin & -alignment_;
    item.steps = tiles_of(slots.end - item.first_key, Memory::kKeys);
    if (item.shares == 1) return;
    const int each = tiles_of(item.steps, item.shares);
    item.first_key += item.share * each * Memory::kKeys;
    item.steps = max(min(item.steps - item.share * each, each), 0);
  }

  __device__ void prefetch_queries(const PrefillItem& item) const {
#pragma unroll 1
    for (int row = lane_index(); row < item.real_rows; row += kWarpSize) {
      const auto [token, head] = identify_row(params_, plan_, item, row);
      const T* query = item.request.in<const T>(params_.attention.q, token, head);
#pragma unroll
      for (int channel = 0; channel < Variant::kSize; channel += kPanelChannels) {
        if (channel < params_.attention.sizes.key) prefetch_to_l2(query + channel);
      }
    }
    __syncwarp();
  }

  const GqaParams& params_;
  const PrefillPlan& plan_;
  int alignment_;
  PrefillCounters* counters_;
};

}  // namespace onepass
