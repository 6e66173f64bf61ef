// What hyper_connection's kernels rely on in any plan.
#include <gtest/gtest.h>

#include <algorithm>

#include "gpus.h"
#include "ops/hyper/hyper_connection.h"
#include "runtime/finishers.h"

namespace onepass {
namespace {

constexpr int kWidthStep = 8;
constexpr Gpu kH100{.multiprocessors = 132};

// A call with both the write-back and the read.
HyperLaunchPlan plan_of(int tokens, int width, const Gpu& gpu = kH100) {
  return plan_hyper_connection(
      {.tokens = tokens, .width = width, .logits = kMixLogits, .writes_back = true, .reads = true},
      gpu);
}

int strips_in_groups(const HyperPlan& plan) {
  int strips = 0;
  for (int group = 0; group < HyperPlan::kMaxGroups; ++group)
    strips += std::max(plan.strips_of(group), 0);
  return strips;
}

TEST(HyperPlan, GroupsFitAClusterAndCoverTheWidth) {
  for (int width = kWidthStep; width <= kMaxHyperWidth; width += kWidthStep) {
    SCOPED_TRACE(width);
    const HyperLaunchPlan plan = plan_of(1, width);
    ASSERT_LE(plan.groups, HyperPlan::kMaxGroups);
    ASSERT_GT(plan.strips_of(plan.groups - 1), 0);
    ASSERT_EQ(strips_in_groups(plan), ceil_div(width, HyperPlan::kStripColumns));
  }
}

TEST(HyperPlan, ATokensBlockHasAWarpForEachGroupAndALaneForEachVector) {
  for (int width = kWidthStep; width <= kMaxHyperWidth; width += kWidthStep) {
    const HyperLaunchPlan plan = plan_of(64, width);
    ASSERT_LE(plan.groups, ceil_div(width, 32 * kWidthStep));
    ASSERT_GE(plan.read.shape().threads * kWidthStep, width);
    ASSERT_GE(plan_of(1, width).few_tokens.shape().threads, plan.read.shape().threads);
  }
}

TEST(HyperPlan, TheBatchChangesNeitherTheOrderOfSumsNorTheWorkspacesBound) {
  for (const int width : {8, 520, 4096, kMaxHyperWidth}) {
    const HyperLaunchPlan alone = plan_of(1, width);
    for (int bits = 0; bits < 31; ++bits) {
      const HyperLaunchPlan plan = plan_of(1 << bits, width);
      ASSERT_EQ(plan.groups, alone.groups);
      ASSERT_LE(plan.workspace_bytes, size_t{4} << 20);
    }
  }
}

TEST(HyperPlan, ClustersServeOnlyLargeProjections) {
  EXPECT_EQ(plan_of(64, 4096).kernel, HyperKernel::kSplit);
  EXPECT_EQ(plan_of(8192, 4096).kernel, HyperKernel::kPersistent);
  EXPECT_EQ(plan_of(640, 520).kernel, HyperKernel::kSplit);
  EXPECT_EQ(plan_of(641, 520).kernel, HyperKernel::kPersistent);
  const HyperLaunchPlan mean =
      plan_hyper_connection({.tokens = 8192, .width = 4096, .reads = true}, kH100);
  EXPECT_EQ(mean.kernel, HyperKernel::kSplit);
  EXPECT_EQ(mean.workspace_bytes, 0);
}

TEST(HyperPlan, OneLaunchServesFewTokensWithAProjection) {
  const HyperLaunchPlan few = plan_of(17, 4096);
  EXPECT_EQ(few.kernel, HyperKernel::kFewTokens);
  EXPECT_FALSE(few.write || few.read);
  EXPECT_GT(few.counter_bytes, 0);
  EXPECT_EQ(plan_of(18, 4096).kernel, HyperKernel::kSplit);
  EXPECT_EQ(plan_of(18, 4096).counter_bytes, 0);
  EXPECT_EQ(plan_hyper_connection({.tokens = 1, .width = 4096, .reads = true}, kH100).kernel,
            HyperKernel::kSplit);
}

// A finisher waits for the other blocks, and a lone one is the last to arrive.
void check_finishers(const HyperLaunchPlan& plan, int tokens, const Gpu& gpu) {
  const LaunchShape& shape = plan.few_tokens.shape();
  EXPECT_EQ(shape.blocks, plan.strips);
  EXPECT_LE(tokens, shape.blocks);
  EXPECT_LE(tokens - 1, gpu.multiprocessors / 8);
  EXPECT_LE(tokens, kMaxFinishers);
  EXPECT_GE(shape.threads, 32 * HyperLaunchPlan::kWriteWarps);  // A warp for each subtile.
  EXPECT_GE(shape.threads, 32 * kStreams * ceil_div(tokens, HyperPlan::kTileTokens));
}

TEST(HyperPlan, EachOfFewTokensHasABlockThatLeavesTheOthersRoom) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int width : {8, 520, kMaxHyperWidth}) {
      for (int tokens = 1; tokens <= 32; ++tokens) {
        const HyperLaunchPlan plan = plan_of(tokens, width, gpu);
        if (plan.kernel == HyperKernel::kFewTokens) check_finishers(plan, tokens, gpu);
      }
    }
  }
}

TEST(HyperPlan, AReadOverlapsOnlyAWriteOfItsOwnCall) {
  EXPECT_TRUE(plan_of(64, 4096).read.shape().overlaps_previous);
  const HyperLaunchPlan mean =
      plan_hyper_connection({.tokens = 1, .width = 4096, .reads = true}, kH100);
  EXPECT_FALSE(mean.write);
  EXPECT_FALSE(mean.read.shape().overlaps_previous);
  EXPECT_FALSE(
      plan_hyper_connection({.tokens = 1, .width = 4096, .writes_back = true}, kH100).read);
}

TEST(HyperPlan, AClusterThatDoesNotFitGivesWayToTwoKernelsWithTheSameSums) {
  constexpr Gpu kSlice{.multiprocessors = 16, .largest_cluster = 8};
  EXPECT_EQ(plan_of(8192, 4096, kSlice).kernel, HyperKernel::kPersistent);

  const HyperLaunchPlan whole = plan_of(8192, 4104);
  const HyperLaunchPlan split = plan_of(8192, 4104, kSlice);
  EXPECT_EQ(whole.kernel, HyperKernel::kPersistent);
  EXPECT_EQ(split.kernel, HyperKernel::kSplit);
  EXPECT_EQ(split.groups, whole.groups);
  EXPECT_EQ(split.workspace_bytes, sizeof(float) * 8192 * split.strips * HyperPlan::kStripSums);
}

TEST(HyperPlan, SoDoesAHopperWithoutTheSharedMemory) {
  EXPECT_EQ(plan_of(8192, 512).kernel, HyperKernel::kPersistent);
  EXPECT_EQ(plan_of(8192, 512, {.multiprocessors = 132, .block_shared_bytes = 99 << 10}).kernel,
            HyperKernel::kSplit);
}

void check_panels(const HyperLaunchPlan& plan) {
  const HyperPanels& panels = plan.panels;
  EXPECT_EQ(panels.count, ceil_div(plan.strips, HyperPanels::kPanelStrips));
  EXPECT_EQ(plan.write.shape().blocks, panels.count * panels.panel_blocks);
  EXPECT_LE(panels.panel_blocks, panels.chunk_tiles);
  EXPECT_EQ(plan.read.shape().blocks, panels.chunk_tiles * HyperPlan::kTileTokens);
  EXPECT_GT(plan.workspace_bytes,
            sizeof(float) * panels.chunk_tiles * panels.count * HyperPanels::kTileSums);
  EXPECT_LE(plan.workspace_bytes, size_t{16} << 20);
}

TEST(HyperPlan, OtherGpusTakeAnyLargeCallInPanelsWithABoundedWorkspace) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int width : {8, 520, 4096, kMaxHyperWidth}) {
      for (const int tokens : {641, 8192, 81'920, 1 << 30}) {
        SCOPED_TRACE(testing::Message()
                     << tokens << " x " << width << " on " << gpu.multiprocessors);
        if (gpu.arch == Arch::kSm90a) {
          EXPECT_NE(plan_of(std::min(tokens, 8192), width, gpu).kernel, HyperKernel::kPanels);
        } else {
          ASSERT_EQ(plan_of(tokens, width, gpu).kernel, HyperKernel::kPanels);
          check_panels(plan_of(tokens, width, gpu));
        }
      }
    }
  }
}

void check_persistent_grid(const HyperLaunchPlan& plan, int tokens, const Gpu& gpu) {
  const LaunchShape& shape = plan.persistent.shape();
  const int tiles = ceil_div(tokens, HyperPlan::kTileTokens);
  EXPECT_LE(shape.cluster_size, gpu.largest_cluster);
  EXPECT_EQ(shape.blocks % plan.groups, 0);
  EXPECT_LE(shape.blocks / plan.groups, tiles);
  EXPECT_GE(shape.blocks / plan.groups, std::min(tiles, gpu.multiprocessors / plan.groups));
}

TEST(HyperPlan, APersistentGridCanFillEveryGpuAndHasATileForEachCluster) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int width : {8, 520, 4096, kMaxHyperWidth}) {
      for (const int tokens : {129, 1025, 1 << 16}) {
        SCOPED_TRACE(testing::Message()
                     << tokens << " x " << width << " on " << gpu.multiprocessors);
        const HyperLaunchPlan plan = plan_of(tokens, width, gpu);
        if (plan.kernel == HyperKernel::kPersistent) check_persistent_grid(plan, tokens, gpu);
      }
    }
  }
}

TEST(HyperPlan, WhateverIsResidentTheGridOnlyShrinksAndKeepsACluster) {
  const Launch planned = plan_of(8192, 4096).persistent;
  EXPECT_EQ(planned.shape().blocks, 16 * 8);
  EXPECT_EQ(planned.shrunk_to(1000).shape().blocks, 16 * 8);
  EXPECT_EQ(planned.shrunk_to(15).shape().blocks, 15 * 8);
  EXPECT_EQ(planned.shrunk_to(0).shape().blocks, 8);
}

}  // namespace
}  // namespace onepass
