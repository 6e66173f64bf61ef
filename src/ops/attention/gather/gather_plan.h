// Which cores run attention over scattered keys, for masks and index lists alike.
//
// Neighbouring queries with few heads each form *groups*, which fill the many-rows core's rows
// together and gather the union of their keys once. A call then has three steps:
//
//   1. Find each group's union, or that it is too long to pay.
//   2. Attend to the unions. A key that a query does not see has a probability of 0, which does
//      not hide a NaN, so a group whose output is not finite is marked.
//   3. Attend singly for the queries of the groups that are not shared or are marked.
//
// Without groups, there is only the last step.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/attention/common/query_groups.h"
#include "ops/attention/few_rows/few_rows_plan.h"

namespace onepass {

enum class AttentionCore : uint8_t { kFewRows, kMidRows, kManyRows };

struct CoreLaunch {
  AttentionCore core;
  SplitPlan split;
  Launch launch;
};

// The launches of step 2 or 3. A tail of a few work tiles would take as long as a whole wave, so it
// gets a second launch, in which its keys are split.
struct GatherStep {
  std::array<CoreLaunch, 2> all;
  int count;

  [[nodiscard]] std::span<const CoreLaunch> launches() const {
    return {all.data(), static_cast<size_t>(count)};
  }
  [[nodiscard]] bool has_many_rows() const {
    return count > 0 && all[0].core == AttentionCore::kManyRows;
  }
};

// The workspace is [ the KV splits' merge slots | the groups' states | the operation's own part ].
struct GatherPlan {
  QueryGroups groups;
  GatherStep shared;  // Step 2.
  GatherStep single;  // Step 3.
  size_t states_offset;
  size_t own_offset;
  size_t workspace_bytes;
  size_t counter_bytes;

  [[nodiscard]] QueryGroups groups_in(void* workspace) const;
  [[nodiscard]] void* own_part(void* workspace) const;
};

// The conditions under which an operation's groups pay.
struct SharingTerms {
  int least_work_tiles;
  // What a 16-bit key costs a single query of up to 8 heads, against what it costs a group.
  int key_cost_percent;
};

// `work` is that of single queries.
GatherPlan plan_gather(const AttentionParams& params, const AttentionWork& work, SharingTerms terms,
                       const Gpu& gpu);

// For rows that the many-rows core cannot read, and GPUs that cannot run it.
GatherPlan plan_few_rows_gather(const AttentionParams& params, const AttentionWork& work,
                                const Gpu& gpu);

}  // namespace onepass
