// What the few-rows kernel relies on in any plan, however the heuristics choose.
#include "ops/attention/few_rows/few_rows_plan.h"

#include <gtest/gtest.h>

#include <bit>
#include <functional>
#include <vector>

#include "gpus.h"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/masked/masked_plan.h"
#include "ops/attention/sparse/sparse_plan.h"

namespace onepass {
namespace {

constexpr int kKibibyte = 1024;
constexpr int kLongestCache = 1 << 24;  // In splits.

struct Problem {
  HeadSizes sizes;
  AttentionWork work;
  Gpu gpu;

  [[nodiscard]] SplitPlan plan() const {
    return plan_few_rows({.kv_heads = 1, .group = work.rows_per_set, .sizes = sizes}, work, gpu);
  }
};

// The head sizes and key sources of gqa, masked_attention and sparse_attention.
std::vector<Problem> variants() {
  std::vector<Problem> problems;
  for (const int size : {64, 96, 128, 256, 512, 576}) {
    const HeadSizes sizes{.key = size, .value = std::min(size, kMaxValueSize)};
    if (std::has_single_bit(static_cast<unsigned>(size))) {
      for (const bool quantized : {false, true})
        problems.push_back({sizes, {.source_bytes = sizeof(TileBarriers), .quantized = quantized}});
    }
    for (const bool shared : {false, true}) {
      for (const int source_bytes : {int{sizeof(ColumnQueue)}, FewRowsQueue::bytes(!shared)}) {
        problems.push_back({sizes,
                            {.source_bytes = source_bytes,
                             .values_in_keys = shared,
                             .blocks_per_multiprocessor = kGatherBlocksPerMultiprocessor}});
      }
    }
  }
  problems.push_back({{.key = 128, .value = 96}, {.source_bytes = sizeof(ColumnQueue)}});
  for (const auto format : {ONEPASS_ROWS_FP8_656, ONEPASS_ROWS_FP8_584, ONEPASS_ROWS_FP8_528}) {
    problems.push_back(
        {{.key = fp8_layout(format).channels(), .value = kMaxValueSize},
         {.source_bytes = sizeof(FewRowsQueue), .values_in_keys = true, .format = format}});
  }
  return problems;
}

// Stops at the first problem that fails.
void for_each_plan(const std::function<void(const Problem&, const SplitPlan&)>& check) {
  for (Problem problem : variants()) {
    AttentionWork& work = problem.work;
    for (const Gpu& gpu : every_gpu()) {
      for (const int key_sets : {1, 2, 3, 5, 8, 16, 17, 33, 64, 66, 67, 132, 133, 1025, 1 << 20}) {
        for (const int rows : {1, 4, 8, 9, 16, 17, 64, 128, 1000}) {
          for (const int max_splits : {1, 2, 3, 7, 8, 9, 31, 64, 1000, kLongestCache}) {
            problem.gpu = gpu;
            work.key_sets = key_sets;
            work.rows_per_set = rows;
            work.max_splits = max_splits;
            check(problem, problem.plan());
            ASSERT_FALSE(testing::Test::HasFailure())
                << key_sets << " sets of " << rows << " rows in at most " << max_splits
                << " splits, key size " << problem.sizes.key << ", " << gpu.multiprocessors
                << " SMs of " << gpu.block_shared_bytes << " bytes in clusters of "
                << gpu.largest_cluster;
          }
        }
      }
    }
  }
}

int rows_per_tile(const SplitPlan& plan) { return plan.row_fragments * kRowsPerFragment; }

int64_t work_tiles_of(const Problem& problem, const SplitPlan& plan) {
  return int64_t{problem.work.key_sets} * plan.row_tiles.value();
}

TEST(FewRowsPlan, GivesEachSplitOfEachWorkTileABlock) {
  for_each_plan([](const Problem& problem, const SplitPlan& plan) {
    ASSERT_TRUE(plan.row_fragments == 1 || plan.row_fragments == 2);
    EXPECT_EQ(plan.row_tiles.value(), ceil_div(problem.work.rows_per_set, rows_per_tile(plan)));
    EXPECT_GE(plan.splits.value(), 1);
    EXPECT_LE(plan.splits.value(), problem.work.max_splits);
    EXPECT_EQ(plan.blocks, work_tiles_of(problem, plan) * plan.splits.value());
  });
}

TEST(FewRowsPlan, DealsSplitsToWholeClusters) {
  for_each_plan([](const Problem& problem, const SplitPlan& plan) {
    const int size = plan.cluster_size.value();
    EXPECT_TRUE(std::has_single_bit(static_cast<unsigned>(size))) << size;
    EXPECT_LE(size, std::min(kMaxClusterSize, problem.gpu.largest_cluster));
    EXPECT_EQ(plan.clusters * size, plan.splits.value());
  });
}

TEST(FewRowsPlan, HasRoomForItsLayoutInALaunchThatTheGpuAccepts) {
  for_each_plan([](const Problem& problem, const SplitPlan& plan) {
    FewRowsLayout layout{.sizes = problem.sizes,
                         .rows = rows_per_tile(plan),
                         .values_in_keys = plan.values_in_keys,
                         .format = problem.work.format,
                         .wide_slices = plan.wide_slices,
                         .quantized = problem.work.quantized};
    EXPECT_GE(plan.stages, problem.gpu.arch == Arch::kSm90a ? layout.most_stages() : 1);
    EXPECT_LE(plan.stages, layout.most_stages());
    layout.dropped_stages = layout.most_stages() - plan.stages;
    EXPECT_GE(plan.shared_bytes, layout.total_bytes(problem.work.source_bytes));
    EXPECT_NO_THROW(static_cast<void>(problem.gpu.accept(few_rows_shape(plan))));
  });
}

TEST(FewRowsPlan, AsksForTheScratchThatMergingClustersUse) {
  for_each_plan([](const Problem& problem, const SplitPlan& plan) {
    const size_t merged_tiles = plan.clusters > 1 ? work_tiles_of(problem, plan) : 0;
    const size_t result = cluster_result_bytes(rows_per_tile(plan), problem.sizes.value);
    EXPECT_GE(plan.workspace_bytes, merged_tiles * plan.clusters * result);
    EXPECT_GE(plan.counter_bytes, merged_tiles * plan.cluster_size.value() * sizeof(uint32_t));
  });
}

TEST(FewRowsPlan, BoundsItsScratchHoweverLongTheCache) {
  for_each_plan([](const Problem& /*problem*/, const SplitPlan& plan) {
    EXPECT_LE(plan.counter_bytes, ONEPASS_COUNTER_BYTES);
    EXPECT_LE(plan.workspace_bytes, 32 * kKibibyte * kKibibyte);
  });
}

// Eight heads on 2048 keys and values of 512 channels, whose stages have 32 KB each.
SplitPlan plan_on(int capability, int multiprocessors, int queries) {
  const DeviceFacts device = nominal_facts(capability, multiprocessors);
  const AttentionWork work{.key_sets = queries,
                           .rows_per_set = 8,
                           .max_splits = 2048 / 8,
                           .source_bytes = sizeof(ColumnQueue),
                           .blocks_per_multiprocessor = kGatherBlocksPerMultiprocessor};
  return Problem{{512, 512}, work, gpu_of(device, multiprocessors, device.largest_cluster)}.plan();
}

TEST(FewRowsPlan, SpreadsALoneQueryOverAGpuWithoutClusters) {
  EXPECT_GE(plan_on(86, 20, 1).blocks, 20);
  EXPECT_GE(plan_on(86, 82, 1).blocks, 82 / 2);
}

TEST(FewRowsPlan, GivesUpStagesForASecondBlockOnlyIfTheLaunchHasOne) {
  EXPECT_EQ(plan_on(86, 82, 1).stages, 2);
  EXPECT_EQ(plan_on(86, 82, 1000).stages, 1);
  EXPECT_EQ(plan_on(121, 48, 1000).stages, 1);
  EXPECT_EQ(plan_on(80, 108, 1).stages, 3);
  EXPECT_EQ(plan_on(80, 108, 1000).stages, 2);
}

}  // namespace
}  // namespace onepass
