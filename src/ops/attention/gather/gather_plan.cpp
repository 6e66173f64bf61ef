#include "ops/attention/gather/gather_plan.h"

#include <algorithm>
#include <bit>

#include "ops/attention/many_rows/many_rows_plan.h"

namespace onepass {
namespace {

constexpr size_t kAlignment = 16;

// With less work than this, the few-rows core finishes before the other has filled its pipeline.
// Two full fragments of 16-bit rows are as much as it can keep up with, and only for a few waves.
bool has_many_rows(const AttentionParams& params, const AttentionWork& work, const Gpu& gpu) {
  constexpr int kFewRows = 2 * kRowsPerFragment;
  constexpr int kLeastRowTiles = 32;
  constexpr int kFewWaves = 4;
  if (params.sizes.value != kMaxValueSize || !work.values_in_keys) return false;
  if (work.rows_per_set > kFewRows)
    return int64_t{work.key_sets} * ceil_div(work.rows_per_set, kFewRows) >= kLeastRowTiles;
  return work.rows_per_set > kRowsPerFragment && work.format == ONEPASS_ROWS_PLAIN &&
         work.key_sets > kFewWaves * gpu.multiprocessors;
}

GatherLaunch plan_launch(const AttentionParams& params, const AttentionWork& work, bool many_rows,
                         const Gpu& gpu) {
  return {(many_rows ? plan_many_rows : plan_few_rows)(params, work, gpu), many_rows};
}

// The last key sets, if a launch of their own saves most of a wave.
int count_stragglers(const GatherLaunch& whole, const AttentionWork& work, const Gpu& gpu) {
  constexpr int kMostWaves = 8;   // After more, the blocks no longer finish together.
  constexpr int kLongWork = 256;  // In the least that a split may have.
  int wave = gpu.multiprocessors / whole.row_tiles.value();
  // Up to half a wave, items are split in two. Only FP8 rows gain much from that.
  if (whole.many_rows && work.format != ONEPASS_ROWS_PLAIN && work.key_sets <= wave) wave /= 2;
  if (work.key_sets <= wave || wave == 0) return 0;
  // Few-rows blocks share multiprocessors. Only 16-bit rows need two on each to keep memory busy.
  const int few_rows_waves = work.format == ONEPASS_ROWS_PLAIN ? 1 : 0;
  const int most_waves = whole.many_rows ? kMostWaves : few_rows_waves;
  const int stragglers = work.key_sets % wave;
  const bool are_few = 4 * kLongWork * stragglers <= wave * std::min(work.max_splits, kLongWork);
  return work.key_sets / wave <= most_waves && are_few ? stragglers : 0;
}

// `takes_many_rows(work)` chooses a launch's core.
template <typename Choice>
GatherStep plan_step(const AttentionParams& params, const AttentionWork& work,
                     Choice takes_many_rows, const Gpu& gpu) {
  const GatherLaunch whole = plan_launch(params, work, takes_many_rows(work), gpu);
  AttentionWork last = work;
  last.key_sets = count_stragglers(whole, work, gpu);
  if (last.key_sets == 0) return {.all = {whole}, .count = 1};
  AttentionWork first = work;
  first.key_sets -= last.key_sets;
  GatherStep step{.all = {plan_launch(params, first, whole.many_rows, gpu),
                          plan_launch(params, last, takes_many_rows(last), gpu)},
                  .count = 2};
  step.all[1].first_key_set = first.key_sets;
  return step;
}

void place_scratch(GatherPlan& plan) {
  for (const GatherStep* step : {&plan.shared, &plan.single}) {
    for (const GatherLaunch& launch : step->launches()) {
      plan.states_offset = std::max(plan.states_offset, launch.workspace_bytes);
      plan.counter_bytes = std::max(plan.counter_bytes, launch.counter_bytes);
    }
  }
  plan.own_offset =
      round_up(plan.states_offset + plan.groups.count * sizeof(GroupState), kAlignment);
  plan.workspace_bytes = plan.own_offset;
}

// What a key costs a single query, against what it costs a group. FP8 rows are cheap on the
// few-rows core, which keeps them as they are in shared memory.
int relative_cost_percent(const AttentionWork& work, SharingTerms terms) {
  if (work.rows_per_set > kRowsPerFragment) return 85;
  return work.format == ONEPASS_ROWS_PLAIN ? terms.key_cost_percent : 40;
}

// How much of a many-rows launch is useful: its last wave may not be full, and splits must merge.
int useful_percent(const SplitPlan& plan, const Gpu& gpu) {
  const int64_t blocks = plan.blocks;
  const auto busy = static_cast<int>(100 * blocks / round_up<int64_t>(blocks, gpu.multiprocessors));
  return std::max(plan.splits.value() > 1 ? busy * 3 / 4 : busy, 1);
}

void plan_groups(GatherPlan& plan, const AttentionParams& params, const AttentionWork& work,
                 SharingTerms terms, const Gpu& gpu) {
  if (params.group > kManyRows / 2 || !many_rows_takes(params.sizes, work.values_in_keys)) return;
  const auto rows = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::max(params.group, kRowsPerFragment))));
  const int queries = kManyRows / rows;
  const int per_batch = ceil_div(params.queries, queries);
  const int items = params.batch * per_batch * params.kv_heads;
  if (params.queries == 1 || items < terms.least_items) return;

  const AttentionWork shared_work{.key_sets = items,
                                  .rows_per_set = kManyRows,
                                  .max_splits = work.max_splits,
                                  .format = work.format};
  const SplitPlan shared = plan_many_rows(params, shared_work, gpu);
  const int useful = useful_percent(shared, gpu);
  const int useful_singly =
      plan.single.has_many_rows() ? useful_percent(plan_many_rows(params, work, gpu), gpu) : 100;
  const int percent = relative_cost_percent(work, terms) * useful / std::max(useful_singly, useful);
  if (percent * queries <= 100) return;  // Not even equal lists would pay.

  plan.shared = plan_step(params, shared_work, [](const AttentionWork&) { return true; }, gpu);
  plan.groups.count = params.batch * per_batch;
  plan.groups.query_bits = std::countr_zero(static_cast<unsigned>(queries));
  plan.groups.percent = percent;
  plan.groups.single_wave = shared.launched_blocks == shared.blocks;
  plan.groups.groups_per_batch = Divisor(per_batch);
}

}  // namespace

QueryGroups GatherPlan::groups_in(void* workspace) const {
  QueryGroups placed = groups;
  placed.states = reinterpret_cast<GroupState*>(static_cast<std::byte*>(workspace) + states_offset);
  return placed;
}

void* GatherPlan::own_part(void* workspace) const {
  return static_cast<std::byte*>(workspace) + own_offset;
}

GatherPlan plan_gather(const AttentionParams& params, const AttentionWork& work, SharingTerms terms,
                       const Gpu& gpu) {
  const auto takes_many_rows = [&](const AttentionWork& part) {
    return has_many_rows(params, part, gpu);
  };
  GatherPlan plan{.groups = {.queries_per_batch = Divisor(params.queries)},
                  .single = plan_step(params, work, takes_many_rows, gpu)};
  plan_groups(plan, params, work, terms, gpu);
  place_scratch(plan);
  return plan;
}

GatherPlan plan_few_rows_gather(const AttentionParams& params, const AttentionWork& work,
                                const Gpu& gpu) {
  GatherPlan plan{
      .groups = {.queries_per_batch = Divisor(params.queries)},
      .single = plan_step(params, work, [](const AttentionWork&) { return false; }, gpu)};
  place_scratch(plan);
  return plan;
}

}  // namespace onepass
