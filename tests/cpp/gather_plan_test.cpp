// What the kernels for masks and index lists rely on in any plan, however the heuristics choose.
#include "ops/attention/gather/gather_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "gpus.h"
#include "ops/attention/many_rows/many_rows_plan.h"
#include "ops/attention/masked/masked_plan.h"
#include "ops/attention/mid_rows/mid_rows_plan.h"
#include "ops/attention/sparse/sparse_plan.h"

namespace onepass {
namespace {

struct Problem {
  AttentionParams attention;
  int keys;  // The entries of a list, or the columns of a mask.
  Gpu gpu;

  [[nodiscard]] bool values_in_keys() const { return attention.sizes.value == kMaxValueSize; }

  [[nodiscard]] SparsePlan for_lists(int cache_rows = 1,
                                     onepass_row_format format = ONEPASS_ROWS_PLAIN) const {
    SparseAttentionParams params{
        .attention = attention, .format = format, .values_in_keys = values_in_keys()};
    params.lists[0] = {.rows = {.count = cache_rows}, .width = keys};
    return plan_sparse_attention(params, gpu);
  }

  [[nodiscard]] MaskedPlan for_mask() const {
    return plan_masked_attention(
        {.attention = attention, .columns = keys, .values_in_keys = values_in_keys()}, gpu);
  }
};

// Stops at the first problem that fails.
void for_each_problem(const std::function<void(const Problem&)>& check) {
  for (const HeadSizes sizes : {HeadSizes{256, 256}, HeadSizes{512, 512}, HeadSizes{576, 512}}) {
    for (const Gpu& gpu : every_gpu()) {
      for (const int queries : {1, 2, 7, 16, 33, 66, 133, 513, 4096, 1 << 17}) {
        for (const int group : {1, 8, 9, 16, 17, 32, 33, 64, 65, 128}) {
          for (const int keys : {0, 1, 100, 2048, 1 << 20}) {
            check({{.batch = 1, .queries = queries, .kv_heads = 2, .group = group, .sizes = sizes},
                   keys,
                   gpu});
            ASSERT_FALSE(testing::Test::HasFailure())
                << queries << " queries of " << group << " heads, " << keys << " keys of size "
                << sizes.key << ", " << gpu.multiprocessors << " SMs in clusters of "
                << gpu.largest_cluster;
          }
        }
      }
    }
  }
}

void for_each_plan(const std::function<void(const Problem&, const GatherPlan&)>& check) {
  for_each_problem([&](const Problem& problem) {
    check(problem, problem.for_lists());
    check(problem, problem.for_mask());
  });
}

void for_each_many_rows_launch(const std::function<void(const Gpu&, const SplitPlan&)>& check) {
  for_each_plan([&](const Problem& problem, const GatherPlan& plan) {
    for (const GatherStep& step : {plan.shared, plan.single}) {
      for (const CoreLaunch& launch : step.launches()) {
        if (launch.core == AttentionCore::kManyRows) check(problem.gpu, launch.split);
      }
    }
  });
}

TEST(GatherPlan, PutsEachQueryInOneGroupWithRoomForItsHeads) {
  int with_groups = 0;
  for_each_plan([&](const Problem& problem, const GatherPlan& plan) {
    if (plan.groups.count == 0) return;
    ++with_groups;
    const int queries = 1 << plan.groups.query_bits;
    EXPECT_GT(plan.groups.longest_union(100 * queries), 100) << "Equal lists would not share.";
    EXPECT_GE(kManyRows / queries, std::max(problem.attention.group, kRowsPerFragment));
    EXPECT_EQ(plan.groups.count, ceil_div(problem.attention.queries, queries));
  });
  EXPECT_GT(with_groups, 0);
}

// Requires that the launches take one key set after another, and returns how many that makes.
int count_key_sets(const GatherStep& step) {
  int next = 0;
  for (const CoreLaunch& launch : step.launches()) {
    EXPECT_EQ(launch.split.first_key_set, next);
    EXPECT_TRUE(step.has_many_rows() || launch.core != AttentionCore::kManyRows)
        << "A mask would have no bitmap.";
    next += launch.split.blocks / launch.split.splits.value() / launch.split.row_tiles.value();
  }
  return next;
}

TEST(GatherPlan, LaunchesEachKeySetOnce) {
  for_each_plan([](const Problem& problem, const GatherPlan& plan) {
    const AttentionParams& attention = problem.attention;
    EXPECT_EQ(count_key_sets(plan.shared), plan.groups.count * attention.kv_heads);
    EXPECT_EQ(count_key_sets(plan.single), attention.queries * attention.kv_heads);
  });
}

TEST(GatherPlan, LaunchesWhatItsKernelsAreToldOf) {
  for_each_plan([](const Problem& /*problem*/, const GatherPlan& plan) {
    for (const GatherStep& step : {plan.shared, plan.single}) {
      for (const auto& [core, split, launch] : step.launches()) {
        const LaunchShape& shape = launch.shape();
        const bool many_rows = core == AttentionCore::kManyRows;
        EXPECT_EQ(shape.arch, many_rows ? Arch::kSm90a : Arch::kSm80);
        EXPECT_EQ(shape.threads, many_rows ? kManyRowsThreads : kFewRowsThreads);
        EXPECT_EQ(shape.blocks, split.launched_blocks);
        EXPECT_EQ(shape.cluster_size, split.cluster_size.value());
        EXPECT_GT(shape.shared_bytes, 0);
      }
    }
  });
}

TEST(GatherPlan, TakesOnlyTheFewRowsCoreWithoutWgmma) {
  Problem problem{{.batch = 1, .queries = 4096, .kv_heads = 1, .group = 32, .sizes = {512, 512}},
                  2048,
                  {.multiprocessors = 132}};
  EXPECT_TRUE(problem.for_lists().single.has_many_rows());
  problem.gpu.arch = Arch::kSm90;
  EXPECT_FALSE(problem.for_lists().single.has_many_rows());
  EXPECT_EQ(problem.for_lists().groups.count, 0);
}

TEST(GatherPlan, SplitsTheFewQueriesThatWouldAddAWave) {
  const auto single = [](int queries) {
    const Problem problem{
        {.batch = 1, .queries = queries, .kv_heads = 1, .group = 64, .sizes = {512, 512}},
        2048,
        {.multiprocessors = 132}};
    return problem.for_lists().single;
  };
  for (const int queries : {67, 132, 200, 264}) EXPECT_EQ(single(queries).count, 1) << queries;
  for (const int queries : {133, 160, 265}) {
    ASSERT_EQ(single(queries).count, 2) << queries;
    EXPECT_GE(single(queries).all[1].split.splits.value(), 4) << queries;
  }
}

TEST(GatherPlan, AShortLastGroupBorrowsEarlierQueries) {
  const QueryGroups groups{.query_bits = 3, .queries_per_batch = Divisor(17)};
  EXPECT_EQ(groups.first_in_union(1), 8);
  EXPECT_EQ(groups.first_in_union(2), 9);
  EXPECT_EQ((QueryGroups{.query_bits = 3, .queries_per_batch = Divisor(5)}.first_in_union(0)), 0);
}

TEST(GatherPlan, KeepsThePartsOfTheWorkspaceApart) {
  for_each_plan([](const Problem& /*problem*/, const GatherPlan& plan) {
    for (const GatherStep& step : {plan.shared, plan.single}) {
      for (const CoreLaunch& launch : step.launches()) {
        EXPECT_GE(plan.states_offset, launch.split.workspace_bytes);
        EXPECT_GE(plan.counter_bytes, launch.split.counter_bytes);
      }
    }
    EXPECT_EQ(plan.states_offset % alignof(GroupState), 0U);
    EXPECT_GE(plan.own_offset, plan.states_offset + plan.groups.count * sizeof(GroupState));
    EXPECT_EQ(plan.own_offset % MaskBitmap::kVectorBytes, 0U);
    EXPECT_GE(plan.workspace_bytes, plan.own_offset);
    EXPECT_LE(plan.counter_bytes, ONEPASS_COUNTER_BYTES);
  });
}

// A block leaves once it has merged, and the counter that hands out work tiles is also the merge's.
TEST(ManyRowsPlan, EitherSplitsWorkTilesOrIsPersistent) {
  for_each_many_rows_launch([](const Gpu& gpu, const SplitPlan& plan) {
    EXPECT_LE(plan.launched_blocks, gpu.multiprocessors);
    EXPECT_LE(plan.cluster_size.value(), gpu.largest_cluster);
    EXPECT_EQ(plan.clusters * plan.cluster_size.value(), plan.splits.value());
    if (plan.launched_blocks == plan.blocks) return;
    EXPECT_EQ(plan.splits.value(), 1);
    EXPECT_GE(plan.counter_bytes, sizeof(uint32_t));
  });
}

TEST(SparsePlan, GivesTheMidRowsCoreOnlyWhatItCanHold) {
  int taken = 0;
  for_each_problem([&](const Problem& problem) {
    if (problem.attention.sizes.key != kMaxValueSize) return;
    for (const auto format : {ONEPASS_ROWS_FP8_528, ONEPASS_ROWS_FP8_584}) {
      const SparsePlan plan = problem.for_lists(1, format);
      EXPECT_EQ(count_key_sets(plan.single),
                problem.attention.queries * problem.attention.kv_heads);
      for (const auto& [core, split, launch] : plan.single.launches()) {
        if (core != AttentionCore::kMidRows) continue;
        ++taken;
        EXPECT_EQ(format, ONEPASS_ROWS_FP8_528);
        EXPECT_TRUE(launch.shape().blocks == split.blocks || split.splits.value() == 1)
            << "A block leaves once it has merged.";
        EXPECT_LE(split.cluster_size.value(), problem.gpu.largest_cluster);
      }
    }
  });
  EXPECT_GT(taken, 0);
}

TEST(SparsePlan, GivesEightHeadsTheMidRowsCoreExceptOverManyLongLists) {
  const auto core = [](int queries, int entries) {
    const Problem problem{
        {.batch = 1, .queries = queries, .kv_heads = 1, .group = 8, .sizes = {512, 512}},
        entries,
        {.multiprocessors = 132}};
    return problem.for_lists(1, ONEPASS_ROWS_FP8_528).single.all[0].core;
  };
  EXPECT_EQ(core(1, 2048), AttentionCore::kFewRows);
  EXPECT_EQ(core(32, 2048), AttentionCore::kMidRows);
  EXPECT_EQ(core(4096, 640), AttentionCore::kMidRows);
  EXPECT_EQ(core(4096, 2048), AttentionCore::kFewRows);
}

TEST(SparsePlan, HasRoomForEachUnionWhateverTheCache) {
  for_each_problem([](const Problem& problem) {
    const SparsePlan plan = problem.for_lists();
    const size_t entries = static_cast<size_t>(plan.groups.count) * plan.table.capacity;
    EXPECT_GE(plan.workspace_bytes - plan.own_offset, entries * (sizeof(int32_t) + 1));
    EXPECT_EQ(problem.for_lists(1 << 30).workspace_bytes, plan.workspace_bytes);
  });
}

TEST(SparsePlan, LeavesAFreeSlotInATableThatFitsSharedMemory) {
  for_each_problem([](const Problem& problem) {
    const auto [capacity, slot_bits] = problem.for_lists().table;
    EXPECT_EQ(capacity % UnionTable::kRunRows, 0);
    EXPECT_GT(1 << slot_bits, capacity + UnionTable::kRoundEntries);
    EXPECT_LE(UnionTable::kSlotBytes << slot_bits, problem.gpu.block_shared_bytes);
  });
}

TEST(MaskedPlan, LaunchesTheBitmapsThatTheManyRowsCoreReads) {
  for_each_problem([](const Problem& problem) {
    const MaskedPlan plan = problem.for_mask();
    EXPECT_EQ(plan.group_bitmaps.shape().blocks, plan.groups.count);
    const int64_t rows = plan.single.has_many_rows() ? problem.attention.queries : 0;
    const int parts = plan.blocks_per_query_bitmap.value();
    EXPECT_EQ(plan.query_bitmaps.shape().blocks, rows * parts);
    EXPECT_TRUE(rows == 0 || 8 * parts * kQueryBitmapBlockBytes >= problem.keys);
  });
}

TEST(MaskedPlan, LeavesTheManyRowsCoreRoomForItsBiases) {
  for_each_problem([](const Problem& problem) {
    const auto expect_room = [&](const GatherStep& step, ScoreBias bias) {
      const ManyRowsLayout layout{problem.attention.sizes.key, ONEPASS_ROWS_PLAIN, bias};
      for (const auto& [core, split, launch] : step.launches()) {
        if (core == AttentionCore::kFewRows) continue;
        EXPECT_EQ(launch.shape().shared_bytes, layout.total_bytes());
      }
    };
    const MaskedPlan plan = problem.for_mask();
    expect_room(plan.shared, ScoreBias::kByQuery);
    expect_room(plan.single, ScoreBias::kByKey);
  });
}

TEST(MaskedPlan, LetsPairsShareWhereSingleQueriesTakeTwiceTheWaves) {
  for (const int queries : {132, 133, 264, 397, 528}) {
    const Problem problem{
        {.batch = 1, .queries = queries, .kv_heads = 1, .group = 32, .sizes = {512, 512}},
        8192,
        {.multiprocessors = 132}};
    EXPECT_GT(problem.for_mask().groups.longest_union(2 * 8192), 8192) << queries;
  }
}

TEST(MaskedPlan, LetsAFewGroupsShareADenseMaskAndChooseTogether) {
  for (const int queries : {32, 64, 2048}) {
    const Problem problem{
        {.batch = 1, .queries = queries, .kv_heads = 1, .group = 8, .sizes = {512, 512}},
        8192,
        {.multiprocessors = 132}};
    const QueryGroups groups = problem.for_mask().groups;
    EXPECT_GT(groups.longest_union(8 * 8192), 8192) << queries;
    EXPECT_EQ(groups.single_wave, queries < 2048) << queries;
  }
}

TEST(MaskedPlan, TakesAtMostABitForEachQueryAndColumn) {
  for_each_problem([](const Problem& problem) {
    const MaskedPlan plan = problem.for_mask();
    const size_t queries = problem.attention.queries;
    const size_t bits = (plan.workspace_bytes - plan.own_offset) * 8;
    EXPECT_GE(bits, (plan.single.has_many_rows() ? queries : plan.groups.count) * problem.keys);
    EXPECT_LE(bits, queries * (problem.keys + MaskBitmap::kVectorColumns));
  });
}

}  // namespace
}  // namespace onepass
