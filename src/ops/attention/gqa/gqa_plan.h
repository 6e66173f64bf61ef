// The plan of gqa, and its launches.
//
// A few new tokens take the *decode* kernel, which also appends them. More take
// an append pass and the *prefill* kernel. The host sees no lengths, so both kernels balance their
// own work: they cut the keys of a request that is long beside the others into *shares*.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "ops/attention/few_rows/few_rows_plan.h"
#include "ops/attention/gqa/gqa.h"

namespace onepass {

// Kernels are compiled for these sizes. A smaller head is filled up with zeros on the chip.
constexpr int padded_head_size(int size) {
  return std::max(static_cast<int>(std::bit_ceil(static_cast<unsigned>(size))), kPanelChannels);
}

// All that is cut has at most `pieces` shares together, which bounds their workspace.
struct Balance {
  int pieces;
  int shortest_share;
  int most_shares;

  [[nodiscard]] ONEPASS_INLINE int share_length(int64_t total_length) const {
    const auto even = ceil_div<uint64_t>(total_length, pieces);
    return static_cast<int>(std::clamp<uint64_t>(even, shortest_share, INT32_MAX));
  }

  // From this total on, a piece of work of `length` is not cut, whatever else the total holds.
  [[nodiscard]] ONEPASS_INLINE int64_t total_that_spares(int length) const {
    return int64_t{length / 2} * pieces + 1;
  }

  [[nodiscard]] ONEPASS_INLINE int shares(int length, int share_length) const {
    return length / 2 < share_length ? 1 : std::min(length / share_length, most_shares);
  }
};

// One for each team and stage of the few-rows core.
using TileBarriers = std::array<uint64_t, size_t{kFewRowsWarps} * kMaxStages>;

// `split` lays one share of each request over the GPU. The blocks of further shares follow those.
// Lengths are in keys.
struct DecodePlan {
  SplitPlan split;
  Balance balance;
  Divisor request_blocks;

  [[nodiscard]] ONEPASS_INLINE int share_blocks() const {
    return split.blocks + (balance.pieces - 1) * request_blocks.value();
  }
};

// An item of the prefill kernel is `rows` query rows of one KV head, which take their keys in
// steps of `keys`. Each of two warpgroups has 64 of the rows or, where its registers cannot hold
// that much output, half of the channels.
struct PrefillShape {
  static constexpr int kWarpgroups = 2;
  static constexpr int kWarpgroupRows = 64;

  int head_size;

  [[nodiscard]] constexpr int channels() const { return std::min(head_size, 256); }
  [[nodiscard]] constexpr int rows() const {
    return kWarpgroups * kWarpgroupRows * channels() / head_size;
  }
  [[nodiscard]] constexpr int keys() const { return std::min(128 * 128 / head_size, 128); }

  // What a warpgroup leaves in the workspace for a share: its sums, and a quad of totals a thread.
  [[nodiscard]] constexpr size_t result_bytes() const {
    return sizeof(float) * kWarpgroupRows * (channels() + 8);
  }
};

// The counters of the prefill kernel. One for each warpgroup of each piece follows them.
struct PrefillCounters {
  uint32_t claimed;
  uint32_t finished_blocks;
};

// Lengths are in steps.
struct PrefillPlan {
  int blocks;
  Balance balance;
  Divisor group;
  int item_keys;  // About the most that an item sees.
};

struct GqaPlan {
  bool decodes;
  DecodePlan decode;
  PrefillPlan prefill;
  size_t workspace_bytes;
  size_t counter_bytes;
};

GqaPlan plan_gqa(const GqaParams& params, const Gpu& gpu);
void gqa_cuda(const GqaParams& params, const GqaPlan& plan, const onepass_context& context);

void gqa_copy_past_cuda(const GqaParams& params, void* stream);
void gqa_append_cuda(const GqaParams& params, void* stream);
void gqa_prefill_cuda(const GqaParams& params, const PrefillPlan& plan,
                      const onepass_context& context);
void gqa_prefill_coded_cuda(const GqaParams& params, const PrefillPlan& plan,
                            const onepass_context& context);
void gqa_audit_cuda(const GqaParams& params, void* stream);
void gqa_decode_cuda(const GqaParams& params, const DecodePlan& plan,
                     const onepass_context& context);
void gqa_decode_coded_cuda(const GqaParams& params, const DecodePlan& plan,
                           const onepass_context& context);

}  // namespace onepass
