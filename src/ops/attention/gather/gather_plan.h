// Which cores run attention over scattered keys, for masks and index lists alike.
//
// Neighbouring queries with few heads each form *groups*, which fill the many-rows core's rows
// together and gather the union of their keys once. A call then has three steps:
//
//   1. Find each group's union, or that it is too long to pay.
//   2. Attend to the unions. A key that a query does not see has a weight of 0, which does not
//      hide a NaN, so a group whose output is not finite counts as *spoiled*.
//   3. Attend singly for the queries of the groups that are not shared or are spoiled.
//
// Without groups, there is only the last.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/attention/few_rows/few_rows_plan.h"

namespace onepass {

struct alignas(8) GroupState {
  static constexpr int kNotShared = -1;

  int32_t union_size;
  int32_t spoiled;
};

struct QueryGroups {
  int count;
  int query_bits;    // A group has 2^query_bits queries.
  int percent;       // Of its queries' keys together, beyond which a union does not pay.
  bool single_wave;  // Either step takes as long for one group as for all.
  Divisor queries_per_batch;
  Divisor groups_per_batch;
  GroupState* states;

  [[nodiscard]] ONEPASS_INLINE int64_t longest_union(int64_t keys) const {
    return keys * percent / 100;
  }

  // The first of the queries whose keys make a group's union. A last group that is short borrows
  // earlier ones, and so shares if its neighbours do: alone in either step, it would add a wave.
  [[nodiscard]] ONEPASS_INLINE int first_in_union(int group) const {
    return std::max(std::min(group << query_bits, queries_per_batch.value() - (1 << query_bits)),
                    0);
  }

  [[nodiscard]] ONEPASS_INLINE bool has_finished(int batch, int query) const {
    if (count == 0) return false;
    const GroupState state = states[batch * groups_per_batch.value() + (query >> query_bits)];
    return state.union_size != GroupState::kNotShared && state.spoiled == 0;
  }
};

struct GatherLaunch : SplitPlan {
  bool many_rows;  // Its core.
};

// The launches of step 2 or 3. A few items more than fill the GPU would take as long again, so they
// get a launch of their own, in which they are split.
struct GatherStep {
  std::array<GatherLaunch, 2> all;
  int count;

  [[nodiscard]] std::span<const GatherLaunch> launches() const {
    return {all.data(), static_cast<size_t>(count)};
  }
  [[nodiscard]] bool has_many_rows() const { return count > 0 && all[0].many_rows; }
};

// The workspace is [ what the splits merge in | the groups' states | the operation's own part ].
struct GatherPlan {
  QueryGroups groups;
  GatherStep shared;
  GatherStep single;
  size_t states_offset;
  size_t own_offset;
  size_t workspace_bytes;
  size_t counter_bytes;

  [[nodiscard]] QueryGroups groups_in(void* workspace) const;
  [[nodiscard]] void* own_part(void* workspace) const;
};

// When an operation's groups pay.
struct SharingTerms {
  int least_items;
  // What a 16-bit key costs a single query of up to 8 heads, against what it costs a group.
  int key_cost_percent;
};

// `work` is that of single queries.
GatherPlan plan_gather(const AttentionParams& params, const AttentionWork& work, SharingTerms terms,
                       const Gpu& gpu);

// For rows that the many-rows core cannot read.
GatherPlan plan_few_rows_gather(const AttentionParams& params, const AttentionWork& work,
                                const Gpu& gpu);

}  // namespace onepass
