// Groups of neighbouring queries that gather the union of their keys once. gather/gather_plan.h
// describes the steps of such a *shared gather*.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.h"
#include "core/portable.h"

namespace onepass {

// What the earlier steps have found out about a group, in the workspace.
struct alignas(8) GroupState {
  static constexpr int kNotShared = -1;

  int32_t union_size;
  int32_t non_finite;  // 1 if attending to the union gave an output that is not finite.
};

struct QueryGroups {
  int count;
  int query_bits;    // A group has 2^query_bits queries.
  int percent;       // A union pays up to this percentage of its queries' summed key counts.
  bool single_wave;  // All groups fit the GPU at once, so one takes as long as all.
  Divisor queries_per_batch;
  Divisor groups_per_batch;
  GroupState* states;

  [[nodiscard]] ONEPASS_INLINE int64_t longest_union(int64_t keys) const {
    return keys * percent / 100;
  }

  // The first of the queries whose keys make a group's union. A short last group borrows earlier
  // queries, so that it decides as its neighbours do. Alone in either step, it would add a wave.
  [[nodiscard]] ONEPASS_INLINE int first_in_union(int group) const {
    return std::max(std::min(group << query_bits, queries_per_batch.value() - (1 << query_bits)),
                    0);
  }

  // Whether the query's group has produced its output already.
  [[nodiscard]] ONEPASS_INLINE bool has_finished(int batch, int query) const {
    if (count == 0) return false;
    const GroupState state = states[batch * groups_per_batch.value() + (query >> query_bits)];
    return state.union_size != GroupState::kNotShared && state.non_finite == 0;
  }
};

}  // namespace onepass
