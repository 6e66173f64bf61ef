#include "ops/select/part_select.h"

#include <algorithm>

#include "onepass/core.h"

namespace onepass {

std::optional<PartSelectPlan> plan_part_select(int rows, int columns, int k, size_t room,
                                               const Gpu& gpu) {
  if (gpu.arch == Arch::kSm90a) return {};
  const int longest_run = RadixSelectPlan::longest_run(gpu);
  const int to_fit = ceil_div(ceil_div(columns, 32), longest_run);

  PartSelectPlan plan{.k = k};
  plan.parts = std::min(plan.useful_parts(columns), std::max(gpu.multiprocessors / rows, to_fit));
  if (plan.counter_bytes(rows) > ONEPASS_COUNTER_BYTES) plan.parts = 1;
  while (plan.workspace_bytes(rows) > room) --plan.parts;  // One part needs none.

  // The second selection takes back what twice as many blocks would gain.
  const int cluster = gpu.largest_cluster;
  if (to_fit <= cluster && plan.parts <= 2 * cluster) return {};

  // Parts end at whole vectors of 8 scores. Whatever does not fit is taken in segments.
  const int longest = std::max(
      {ceil_div(columns, plan.parts) + 8, plan.finalists(), int{PartSelectPlan::kShortRow}});
  plan.max_words = std::min(RadixSelectPlan::block_words(longest, 1), longest_run + 1);
  return plan;
}

}  // namespace onepass
