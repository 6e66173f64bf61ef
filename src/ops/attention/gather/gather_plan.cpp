#include "ops/attention/gather/gather_plan.h"

#include <algorithm>
#include <bit>

#include "ops/attention/many_rows/many_rows_plan.h"
#include "ops/attention/mid_rows/mid_rows_plan.h"

namespace onepass {
namespace {

constexpr size_t kAlignment = 16;

// Its blocks take longer to start and to end than the few-rows core's. A few queries make up for
// that, or more if their lists are short. One fragment of rows over many long lists is bound by L2,
// and the few-rows core then does as well.
bool suits_mid_rows(const AttentionWork& work, const Gpu& gpu) {
  constexpr int kShortList = 256;
  constexpr int kLongList = 1024;
  constexpr int kManyWaves = 16;
  const int rows = mid_rows::rows_for(work.rows_per_set);
  const int least_sets = work.list_entries < kShortList ? 32 : 4;
  const bool is_bound_by_l2 = rows == kRowsPerFragment && work.list_entries > kLongList &&
                              work.key_sets > kManyWaves * gpu.multiprocessors;
  return mid_rows::takes(work.format) && work.rows_per_set <= rows && work.key_sets >= least_sets &&
         !is_bound_by_l2 && mid_rows::shared_bytes(rows) <= gpu.block_shared_bytes;
}

// With less work than this, the few-rows core finishes before the other has filled its pipeline.
// Two full fragments of 16-bit rows are as much as it can keep up with, and only for a few waves.
AttentionCore choose_core(const AttentionParams& params, const AttentionWork& work,
                          const Gpu& gpu) {
  constexpr int kFewRows = 2 * kRowsPerFragment;
  constexpr int kLeastRowTiles = 32;
  constexpr int kFewWaves = 4;
  if (params.sizes.value != kMaxValueSize || !work.values_in_keys) return AttentionCore::kFewRows;
  if (suits_mid_rows(work, gpu)) return AttentionCore::kMidRows;
  const bool has_many_rows =
      work.rows_per_set > kFewRows
          ? int64_t{work.key_sets} * ceil_div(work.rows_per_set, kFewRows) >= kLeastRowTiles
          : work.rows_per_set > kRowsPerFragment && work.format == ONEPASS_ROWS_PLAIN &&
                work.key_sets > kFewWaves * gpu.multiprocessors;
  return has_many_rows ? AttentionCore::kManyRows : AttentionCore::kFewRows;
}

CoreLaunch plan_launch(const AttentionParams& params, const AttentionWork& work, AttentionCore core,
                       const Gpu& gpu) {
  if (core == AttentionCore::kManyRows) {
    const SplitPlan split = plan_many_rows(params, work, gpu);
    return {core, split, gpu.accept(many_rows_shape(split))};
  }
  if (core == AttentionCore::kMidRows) {
    const SplitPlan split = mid_rows::plan(params, work, gpu);
    return {core, split, gpu.accept(mid_rows::shape_of(split))};
  }
  const SplitPlan split = plan_few_rows(params, work, gpu);
  return {core, split, gpu.accept(few_rows_shape(split))};
}

// Wave quantisation: a last wave of few key sets takes as long as a full one. Returns the size of
// that tail if a launch of its own, with its keys split, saves most of the wave, and otherwise 0.
int count_tail(const CoreLaunch& whole, const AttentionWork& work, const Gpu& gpu) {
  constexpr int kMostWaves = 8;   // After more, the blocks no longer finish together.
  constexpr int kLongWork = 256;  // In multiples of the shortest KV split.
  const bool fills_multiprocessor = whole.core != AttentionCore::kFewRows;
  int wave = gpu.multiprocessors / whole.split.row_tiles.value();
  // Up to half a wave, work tiles are split in two, so time also steps up at the half. Only FP8
  // rows gain enough from the split for that step to matter.
  if (fills_multiprocessor && work.format != ONEPASS_ROWS_PLAIN && work.key_sets <= wave) wave /= 2;
  if (work.key_sets <= wave || wave == 0) return 0;
  // Few-rows blocks share multiprocessors. Only 16-bit rows need two on each to keep memory busy.
  const int few_rows_waves = work.format == ONEPASS_ROWS_PLAIN ? 1 : 0;
  const int most_waves = fills_multiprocessor ? kMostWaves : few_rows_waves;
  const int tail = work.key_sets % wave;
  const bool is_short = 4 * kLongWork * tail <= wave * std::min(work.max_splits, kLongWork);
  return work.key_sets / wave <= most_waves && is_short ? tail : 0;
}

// core_for(work) chooses a launch's core.
template <typename Choice>
GatherStep plan_step(const AttentionParams& params, const AttentionWork& work, Choice core_for,
                     const Gpu& gpu) {
  const CoreLaunch whole = plan_launch(params, work, core_for(work), gpu);
  AttentionWork last = work;
  last.key_sets = count_tail(whole, work, gpu);
  if (last.key_sets == 0) return {.all = {whole}, .count = 1};
  AttentionWork first = work;
  first.key_sets -= last.key_sets;
  GatherStep step{.all = {plan_launch(params, first, whole.core, gpu),
                          plan_launch(params, last, core_for(last), gpu)},
                  .count = 2};
  step.all[1].split.first_key_set = first.key_sets;
  return step;
}

void place_scratch(GatherPlan& plan) {
  for (const GatherStep* step : {&plan.shared, &plan.single}) {
    for (const CoreLaunch& launch : step->launches()) {
      plan.states_offset = std::max(plan.states_offset, launch.split.workspace_bytes);
      plan.counter_bytes = std::max(plan.counter_bytes, launch.split.counter_bytes);
    }
  }
  plan.own_offset =
      round_up(plan.states_offset + plan.groups.count * sizeof(GroupState), kAlignment);
  plan.workspace_bytes = plan.own_offset;
}

// What a key costs a single query, against what it costs a group. FP8 rows are cheap on the
// few-rows and mid-rows cores, which keep them as they are in shared memory.
int relative_cost_percent(const AttentionWork& work, AttentionCore core, SharingTerms terms) {
  if (core == AttentionCore::kMidRows && work.rows_per_set > kRowsPerFragment) {
    // Pairs break even at about the union that real text gives them, so at 50 none are formed.
    return work.rows_per_set > mid_rows::kMaxRows / 2 ? 50 : 45;
  }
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
  const int work_tiles = params.batch * per_batch * params.kv_heads;
  if (params.queries == 1 || work_tiles < terms.least_work_tiles) return;

  const AttentionWork shared_work{
      .key_sets = work_tiles,
      .rows_per_set = kManyRows,
      .max_splits = work.max_splits,
      .format = work.format,
      .bias = work.bias == ScoreBias::kNone ? ScoreBias::kNone : ScoreBias::kByQuery};
  const SplitPlan shared = plan_many_rows(params, shared_work, gpu);
  const int useful = useful_percent(shared, gpu);
  const int useful_singly =
      plan.single.has_many_rows() ? useful_percent(plan_many_rows(params, work, gpu), gpu) : 100;
  const int percent = relative_cost_percent(work, plan.single.all[0].core, terms) * useful /
                      std::max(useful_singly, useful);
  if (percent * queries <= 100) return;  // Not even equal lists would pay.

  plan.shared = plan_step(
      params, shared_work, [](const AttentionWork&) { return AttentionCore::kManyRows; }, gpu);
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
  if (gpu.arch < Arch::kSm90a) return plan_few_rows_gather(params, work, gpu);
  const auto core_for = [&](const AttentionWork& part) { return choose_core(params, part, gpu); };
  GatherPlan plan{.groups = {.queries_per_batch = Divisor(params.queries)},
                  .single = plan_step(params, work, core_for, gpu)};
  plan_groups(plan, params, work, terms, gpu);
  place_scratch(plan);
  return plan;
}

GatherPlan plan_few_rows_gather(const AttentionParams& params, const AttentionWork& work,
                                const Gpu& gpu) {
  GatherPlan plan{
      .groups = {.queries_per_batch = Divisor(params.queries)},
      .single = plan_step(
          params, work, [](const AttentionWork&) { return AttentionCore::kFewRows; }, gpu)};
  place_scratch(plan);
  return plan;
}

}  // namespace onepass
