// What the radix select and select_keys rely on in any plan, however the heuristics choose.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "gpus.h"
#include "onepass/core.h"
#include "ops/select/part_select.h"
#include "ops/select/radix_select.h"
#include "ops/select/select_keys.h"

namespace onepass {
namespace {

constexpr Gpu kH100{.multiprocessors = 132};
constexpr size_t kRoom = size_t{64} << 20;

void check_cluster(const RadixSelectPlan& plan, int columns, const Gpu& gpu) {
  EXPECT_TRUE(std::has_single_bit<unsigned>(plan.cluster_size));
  // It exceeds the limit only if half as many blocks would each have more than 2^19 columns.
  if (plan.cluster_size > gpu.largest_cluster) {
    EXPECT_GT(columns, plan.cluster_size / 2 << 19);
  }
}

void check_plan(int rows, int columns, const Gpu& gpu) {
  constexpr int kLargestSkew = 7;  // Of a row of 16-bit scores from a multiple of 16 bytes.
  SCOPED_TRACE(testing::Message() << rows << " x " << columns << " on " << gpu.multiprocessors);
  const RadixSelectPlan plan = plan_radix_select(rows, columns, gpu);
  check_cluster(plan, columns, gpu);
  EXPECT_EQ(plan.threads % RadixSelectPlan::kMinThreads, 0);
  EXPECT_LE(plan.threads, RadixSelectPlan::kMaxThreads);
  EXPECT_GE(plan.cluster_size * plan.max_words * 32, columns + kLargestSkew);
  EXPECT_EQ(gpu.accept(plan.shape(rows)).shape().blocks, int64_t{rows} * plan.cluster_size);
}

TEST(RadixSelectPlan, TheBitmapsHoldARowAndFitSharedMemory) {
  for (const int rows : {1, 9, 132, 265, 1 << 20}) {
    for (const int columns :
         {0, 1, 8191, 8192, 12288, 131072, 131073, 1 << 19, (1 << 19) + 1, 1 << 20, 1 << 22}) {
      for (const Gpu& gpu : every_gpu()) {
        if (!plan_part_select(rows, columns, 512, kRoom, gpu)) check_plan(rows, columns, gpu);
      }
    }
  }
}

TEST(RadixSelectPlan, LessSharedMemoryTakesALargerCluster) {
  Gpu gpu{.multiprocessors = 132, .largest_cluster = 1};
  EXPECT_EQ(plan_radix_select(1, 1 << 20, gpu).cluster_size, 2);
  gpu.block_shared_bytes = 99 << 10;
  const RadixSelectPlan plan = plan_radix_select(1, 1 << 20, gpu);
  EXPECT_EQ(plan.cluster_size, 4);
  EXPECT_TRUE(gpu.accept(plan.shape(1)));
}

// Each part has a choice to make, even if cutting at whole vectors shortens it.
void check_parts(int rows, int columns, int k, const Gpu& gpu) {
  SCOPED_TRACE(concat(k, " of ", rows, " x ", columns, " on ", gpu.multiprocessors));
  const auto plan = plan_part_select(rows, columns, k, kRoom, gpu);
  if (!plan) return;
  EXPECT_NE(gpu.arch, Arch::kSm90a);
  EXPECT_EQ(gpu.accept(plan->shape(rows)).shape().blocks, int64_t{rows} * plan->parts);
  EXPECT_LE(plan->workspace_bytes(rows), kRoom);
  EXPECT_LE(plan->counter_bytes(rows), ONEPASS_COUNTER_BYTES);
  for (int count = columns; count > 0; count -= count / 8 + 1) {
    const int parts = std::min(plan->useful_parts(count), plan->parts);
    EXPECT_TRUE(parts == 1 || count / parts - 8 > k) << count;
  }
}

TEST(PartSelectPlan, FitsTheGpuAndItsRoom) {
  for (const int rows : {1, 9, 132, 1025, 1 << 18}) {
    for (const int columns : {1, 65537, 1 << 18, (1 << 19) + 1, 1 << 22}) {
      for (const int k : {1, 2048, 70'000, 1 << 20, 1 << 30}) {
        for (const Gpu& gpu : every_gpu()) check_parts(rows, columns, k, gpu);
      }
    }
  }
}

TEST(PartSelectPlan, ALoneLongRowTakesManyBlocksWithoutClusters) {
  const Gpu gpu = gpu_of(nominal_facts(86, 82), 82, 1);
  EXPECT_GE(plan_part_select(1, 1 << 20, 2048, kRoom, gpu).value_or(PartSelectPlan{}).parts, 16);
  EXPECT_EQ(plan_part_select(1, 1 << 20, 2048, 0, gpu).value_or(PartSelectPlan{}).parts, 1);
  const auto cramped = plan_part_select(1, 1 << 20, 2048, size_t{5} * 2048 * 8, gpu);
  EXPECT_EQ(cramped.value_or(PartSelectPlan{}).parts, 5);
  EXPECT_FALSE(plan_part_select(82, 1 << 17, 2048, kRoom, gpu));
}

constexpr int kLargeK = WarpSelectPlan::kMaxK + 1;

SelectKeysParams one_request(int tokens, int capacity, int k = 2048) {
  SelectKeysParams params{};
  params.requests.offsets.sequences = 1;
  params.requests.offsets.tokens = tokens;
  params.cache.capacity = capacity;
  params.cache.dtype = ONEPASS_BFLOAT16;
  params.heads = 32;
  params.k = k;
  return params;
}

int64_t clusters_of(const Launch& launch) {
  return launch.shape().blocks / launch.shape().cluster_size;
}

void check_chunks(int tokens, int capacity, const Gpu& gpu) {
  SCOPED_TRACE(testing::Message() << tokens << " x " << capacity << " on " << gpu.multiprocessors);
  const SelectKeysPlan plan = plan_select_keys(one_request(tokens, capacity, kLargeK), gpu);
  EXPECT_LE(plan.workspace_bytes, SelectKeysPlan::kMaxWorkspaceBytes);
  if (plan.few_tokens) return;
  const int chunks = ceil_div(tokens, plan.chunk_tokens);
  const int parts = plan.list_method == SelectMethod::kParts ? plan.part_selection.parts : 1;
  EXPECT_EQ(clusters_of(plan.lists) / parts, plan.chunk_tokens);
  EXPECT_EQ((chunks - 1) * plan.chunk_tokens + clusters_of(plan.last_lists) / parts, tokens);
  EXPECT_LE(plan.first_scores.shape().blocks, gpu.multiprocessors);
  EXPECT_EQ(plan.counter_bytes, parts > 1 ? sizeof(uint32_t) * plan.chunk_tokens : 0);
}

TEST(SelectKeysPlan, TheChunksListEveryTokenOnce) {
  for (const int tokens : {1, 13, 24, 48, 1000, 8192}) {
    for (const int capacity : {kLargeK, kLargeK + 1, 1 << 17, 1 << 22}) {
      for (const Gpu& gpu : every_gpu()) check_chunks(tokens, capacity, gpu);
    }
  }
}

// A chunk has at least one row, and a team's leader has room for its own result and another's.
void check_many_tokens(int capacity, int k, const Gpu& gpu) {
  SCOPED_TRACE(concat(k, " of ", capacity, " on ", gpu.multiprocessors));
  const SelectKeysPlan plan = plan_select_keys(one_request(8192, capacity, k), gpu);
  ASSERT_TRUE(plan.many_tokens);
  EXPECT_LE(plan.workspace_bytes, SelectKeysPlan::kMaxWorkspaceBytes);
  EXPECT_EQ(plan.many.room * sizeof(float), plan.workspace_bytes);
  EXPECT_GE(plan.many.room, plan.pitch);
  EXPECT_GE(plan.many.warps, 1);
  EXPECT_GE(plan.many.selection.capacity, std::max(2 * k, WarpSelectPlan::kSample));
}

TEST(SelectKeysPlan, APromptIsOneLaunchHoweverWideItsTable) {
  for (const int capacity : {2049, 1 << 15, 1 << 22}) {
    for (const int k : {1, 512, 1025, WarpSelectPlan::kMaxK}) {
      for (const Gpu& gpu : every_gpu()) check_many_tokens(capacity, k, gpu);
    }
  }
}

// Dealing the clusters takes one for each token, and the radix select takes the keys' memory.
void check_one_launch(const SelectKeysPlan& plan, int tokens, const Gpu& gpu) {
  const LaunchShape& shape = plan.few_tokens.shape();
  EXPECT_GE(clusters_of(plan.few_tokens), tokens);
  EXPECT_LE(shape.cluster_size, gpu.largest_cluster);
  EXPECT_LE(
      RadixSelectPlan::memory_bytes(RadixSelectPlan::block_words(plan.pitch, shape.cluster_size)),
      FewTokensSelection::kKeyBytes);
  EXPECT_EQ(plan.workspace_bytes, sizeof(float) * tokens * plan.pitch);
  EXPECT_EQ(plan.counter_bytes, sizeof(uint32_t) * tokens);
  EXPECT_FALSE(shape.overlaps_previous || plan.first_scores || plan.lists);
}

TEST(SelectKeysPlan, OneLaunchHasAClusterARowAndACounterForEachToken) {
  for (const Gpu& gpu : every_hopper()) {
    EXPECT_TRUE(plan_select_keys(one_request(1, 1 << 17), gpu).few_tokens);
    for (int tokens = 1; tokens <= FewTokensSelection::kMaxTokens; ++tokens) {
      for (const int capacity : {2049, 1 << 17, 1 << 20, 1 << 22}) {
        for (const onepass_dtype dtype : {ONEPASS_BFLOAT16, ONEPASS_FLOAT8_E4M3}) {
          SCOPED_TRACE(concat(tokens, " x ", capacity, " on ", gpu.multiprocessors));
          SelectKeysParams params = one_request(tokens, capacity);
          params.cache.dtype = dtype;
          const SelectKeysPlan plan = plan_select_keys(params, gpu);
          if (plan.few_tokens) check_one_launch(plan, tokens, gpu);
        }
      }
    }
  }
}

TEST(SelectKeysPlan, ADecodeStepIsOneLaunch) {
  const auto is_one_launch = [](int tokens, int heads, int capacity) {
    SelectKeysParams params = one_request(tokens, capacity);
    params.heads = heads;
    return static_cast<bool>(plan_select_keys(params, kH100).few_tokens);
  };
  EXPECT_TRUE(is_one_launch(32, 64, 1 << 17));
  EXPECT_TRUE(is_one_launch(1, 64, 1 << 19));
  EXPECT_FALSE(is_one_launch(33, 64, 1 << 17));
  EXPECT_FALSE(is_one_launch(1, 65, 1 << 17));
  EXPECT_FALSE(is_one_launch(1, 64, 1 << 20));
}

// The tests of rows that just fit a cluster's registers count on this.
TEST(SelectKeysPlan, UpToEightTokensWithFp8KeysTakeTheLargestClusterUpToEight) {
  SelectKeysParams params = one_request(8, 4097);
  params.cache.dtype = ONEPASS_FLOAT8_E4M3;
  for (const int largest : {1, 2, 8, 16}) {
    const SelectKeysPlan plan = plan_select_keys(params, {132, largest});
    EXPECT_EQ(plan.few_tokens.shape().cluster_size, std::min(largest, 8));
  }
}

TEST(SelectKeysPlan, OnlyTheCallsFirstKernelWaitsForTheCallersWork) {
  const SelectKeysPlan scored = plan_select_keys(one_request(8192, 1 << 17, kLargeK), kH100);
  EXPECT_FALSE(scored.first_scores.shape().overlaps_previous);
  for (const Launch& launch : {scored.later_scores, scored.lists, scored.last_lists})
    EXPECT_TRUE(launch.shape().overlaps_previous);

  const SelectKeysPlan unscored = plan_select_keys(one_request(8192, 2048), kH100);
  EXPECT_FALSE(unscored.first_scores);
  EXPECT_FALSE(unscored.last_lists.shape().overlaps_previous);
}

TEST(SelectKeysPlan, OnlyHopperScoresWithWgmma) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int tokens : {1, 40, 8192}) {
      const SelectKeysPlan plan = plan_select_keys(one_request(tokens, 1 << 17), gpu);
      EXPECT_EQ(plan.scorer == KeyScorer::kWgmma, gpu.arch == Arch::kSm90a);
      EXPECT_TRUE(plan.scorer == KeyScorer::kWgmma || !plan.few_tokens);
    }
  }
}

}  // namespace
}  // namespace onepass
