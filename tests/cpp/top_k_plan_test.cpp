// What the radix select and select_keys rely on in any plan, however the heuristics choose.
#include <gtest/gtest.h>

#include <bit>

#include "core/error.h"
#include "gpus.h"
#include "ops/select/radix_select.h"
#include "ops/select/select_keys.h"

namespace onepass {
namespace {

constexpr Gpu kH100{.multiprocessors = 132};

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
      for (const Gpu& gpu : every_gpu()) check_plan(rows, columns, gpu);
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

SelectKeysParams one_request(int tokens, int capacity) {
  SelectKeysParams params{};
  params.requests.offsets.sequences = 1;
  params.requests.offsets.tokens = tokens;
  params.cache.capacity = capacity;
  params.cache.dtype = ONEPASS_BFLOAT16;
  params.heads = 32;
  params.k = 2048;
  return params;
}

int64_t clusters_of(const Launch& launch) {
  return launch.shape().blocks / launch.shape().cluster_size;
}

void check_chunks(int tokens, int capacity, const Gpu& gpu) {
  SCOPED_TRACE(testing::Message() << tokens << " x " << capacity << " on " << gpu.multiprocessors);
  const SelectKeysPlan plan = plan_select_keys(one_request(tokens, capacity), gpu);
  const int chunks = ceil_div(tokens, plan.chunk_tokens);
  EXPECT_EQ(clusters_of(plan.lists), plan.chunk_tokens);
  EXPECT_EQ((chunks - 1) * plan.chunk_tokens + clusters_of(plan.last_lists), tokens);
  EXPECT_LE(plan.first_scores.shape().blocks, gpu.multiprocessors);
  EXPECT_LE(plan.workspace_bytes, SelectKeysPlan::kMaxWorkspaceBytes);
}

TEST(SelectKeysPlan, TheChunksListEveryTokenOnce) {
  for (const int tokens : {1, 13, 24, 48, 1000, 8192}) {
    for (const int capacity : {2048, 2049, 1 << 17, 1 << 22}) {
      for (const Gpu& gpu : every_gpu()) check_chunks(tokens, capacity, gpu);
    }
  }
}

TEST(SelectKeysPlan, OnlyTheCallsFirstKernelWaitsForTheCallersWork) {
  const SelectKeysPlan scored = plan_select_keys(one_request(8192, 1 << 17), kH100);
  EXPECT_FALSE(scored.first_scores.shape().overlaps_previous);
  for (const Launch& launch : {scored.later_scores, scored.lists, scored.last_lists})
    EXPECT_TRUE(launch.shape().overlaps_previous);

  const SelectKeysPlan unscored = plan_select_keys(one_request(8192, 2048), kH100);
  EXPECT_FALSE(unscored.first_scores);
  EXPECT_FALSE(unscored.last_lists.shape().overlaps_previous);
}

TEST(SelectKeysPlan, OnlyTheScoresNeedWgmma) {
  constexpr Gpu kWithoutWgmma{.multiprocessors = 132, .arch = Arch::kSm90};
  EXPECT_TRUE(plan_select_keys(one_request(1, 2048), kWithoutWgmma).lists);
  EXPECT_THROW(plan_select_keys(one_request(1, 2049), kWithoutWgmma), Error);
}

}  // namespace
}  // namespace onepass
