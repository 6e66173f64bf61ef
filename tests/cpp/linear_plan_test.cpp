// What linear's kernels rely on in any plan, and which of them a call gets.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "gpus.h"
#include "ops/linear/linear.h"

namespace onepass {
namespace {

constexpr int kGroups = 2;

// A 16-bit weight, and one of another type.
LinearParams params_of(int tokens, int k, int rows, onepass_dtype other) {
  LinearParams params{};
  params.tokens = tokens;
  params.groups = kGroups;
  params.k = k;
  for (const onepass_dtype dtype : {onepass_dtype{ONEPASS_BFLOAT16}, other}) {
    Projection& projection = params.projections.at(params.count++);
    projection.rows = rows;
    projection.weight_dtype = dtype;
  }
  return params;
}

void check_tokens(const LinearParams& params, const LinearPlan& plan) {
  const int blocks = plan.schedule.token_blocks.value();
  EXPECT_EQ(blocks, ceil_div(params.tokens, plan.layout.tokens()));
  EXPECT_TRUE(plan.layout.tokens() <= plan.layout.items() || plan.preparation.launch);
  EXPECT_TRUE(blocks == 1 || !plan.layout.is_cluster());
}

void check_rows(const LinearParams& params, const LinearPlan& plan) {
  int first = 0;
  for (int index = 0; index < params.count; ++index) {
    const LinearSchedule::RowBlocks& blocks = plan.schedule.blocks.at(index);
    EXPECT_EQ(blocks.first, first);
    EXPECT_LE(blocks.rows, plan.layout.rows());
    EXPECT_EQ(blocks.in_group.value(), ceil_div(params.projections.at(index).rows, blocks.rows));
    first += kGroups * blocks.in_group.value();
  }
  const LaunchShape& shape = plan.launch.shape();
  EXPECT_EQ(shape.blocks, first * plan.schedule.token_blocks.value() * shape.cluster_size);
}

// Part p takes each K block whose index is p modulo kParts. It is a warp, or a cluster's block.
void check_rings(const LinearParams& params, const LinearPlan& plan) {
  const LinearLayout& layout = plan.layout;
  const LaunchShape& shape = plan.launch.shape();
  const int warps = shape.threads / 32;
  const int bytes = std::max<int>(2, element_bytes(params.projections[1].weight_dtype));
  ASSERT_TRUE(layout.is_cluster() ? warps == LinearLayout::kWarps : shape.cluster_size == 1);
  for (int block = 0; block * kWarpTileRowBytes < params.k * bytes; ++block) {
    const int slot = block / LinearLayout::kParts % layout.stages;
    ASSERT_LT(block % LinearLayout::kParts, layout.is_cluster() ? shape.cluster_size : warps);
    ASSERT_LE(layout.stage_offset(slot, warps), shape.shared_bytes);
  }
}

// The two weights differ in type, so the workspace holds the tokens twice, one after the other.
void check_preparation(const LinearParams& params, const LinearPlan& plan) {
  const bool is_prepared = plan.layout.kernel == LinearKernel::kPrepared;
  ASSERT_EQ(static_cast<bool>(plan.preparation.launch), is_prepared);
  ASSERT_EQ(plan.workspace_bytes > 0, is_prepared);
  int64_t end = 0;
  for (int index = 0; is_prepared && index < params.count; ++index) {
    const int bytes = element_bytes(params.projections.at(index).weight_dtype);
    const int64_t start = plan.preparation.first_tiles.at(LinearPreparation::type_of(bytes)) *
                          LinearPreparation::kTileBytes;
    EXPECT_GE(start, end);
    end = start + int64_t{kGroups} * round_up(params.tokens, 8) * params.k * bytes;
  }
  EXPECT_LE(end, static_cast<int64_t>(plan.workspace_bytes));
}

void for_each_plan(auto check) {
  constexpr std::array<std::array<int, 2>, 5> kShapes{
      {{128, 1}, {384, 129}, {640, 33}, {1152, 4096}, {4096, 40}}};
  for (const Gpu& gpu : every_gpu()) {
    for (const auto [k, rows] : kShapes) {
      for (int tokens = 1; tokens <= ONEPASS_MAX_LINEAR_TOKENS; ++tokens) {
        for (const onepass_dtype other : {ONEPASS_FLOAT8_E4M3, ONEPASS_FLOAT32}) {
          const LinearParams params = params_of(tokens, k, rows, other);
          check(params, plan_linear(params, gpu));
        }
        ASSERT_FALSE(testing::Test::HasFailure())
            << tokens << " x " << k << " x " << rows << " on " << gpu.multiprocessors;
      }
    }
  }
}

TEST(LinearPlan, BlocksCoverTheTokensAndNoneIsEmpty) { for_each_plan(check_tokens); }
TEST(LinearPlan, BlocksCoverEachWeightsRowsInEachGroup) { for_each_plan(check_rows); }
TEST(LinearPlan, EachKBlockHasAWarpAndAStage) { for_each_plan(check_rings); }
TEST(LinearPlan, EachTypesTokensHaveRoomInTheWorkspace) { for_each_plan(check_preparation); }

LinearLayout layout_of(int tokens, int k, int rows, const Gpu& gpu) {
  return plan_linear(params_of(tokens, k, rows, ONEPASS_FLOAT8_E4M3), gpu).layout;
}

TEST(LinearPlan, MoreThanATileOfTokensTakesAClusterWithABlockForEachPart) {
  EXPECT_FALSE(layout_of(8, 512, 64, {132}).is_cluster());
  EXPECT_TRUE(layout_of(9, 512, 64, {132}).is_cluster());
  EXPECT_FALSE(layout_of(9, 512, 64, {132, 4}).is_cluster());
  EXPECT_TRUE(layout_of(9, 256, 64, {132, 4}).is_cluster());
}

TEST(LinearPlan, OnlyOtherGpusThanHopperPrepareTheTokensOfALargeProduct) {
  const auto kernel_on = [](int capability, int tokens, int rows) {
    const DeviceFacts facts = nominal_facts(capability, 100);
    return layout_of(tokens, 4096, rows, gpu_of(facts, 100, facts.largest_cluster)).kernel;
  };
  EXPECT_EQ(kernel_on(86, 1, 4096), LinearKernel::kFewTokens);
  EXPECT_EQ(kernel_on(86, 3, 4096), LinearKernel::kPrepared);
  EXPECT_EQ(kernel_on(120, 3, 4096), LinearKernel::kFewTokens);
  EXPECT_EQ(kernel_on(86, 16, 32), LinearKernel::kFewTokens);
  EXPECT_EQ(kernel_on(86, 16, 4096), LinearKernel::kPrepared);
  EXPECT_EQ(kernel_on(100, 16, 4096), LinearKernel::kSplitK);
  EXPECT_EQ(kernel_on(120, 16, 4096), LinearKernel::kPrepared);
  EXPECT_EQ(layout_of(16, 4096, 4096, {132, 1}).kernel, LinearKernel::kFewTokens);
}

// With one tile, each 128 rows of both weights in both groups are four clusters of 8 blocks.
TEST(LinearPlan, AWarpTakesTwoTilesOfRowsOnceTheBlocksOutgrowTheGpu) {
  EXPECT_EQ(layout_of(32, 512, 8 * 128, {128}).row_tiles, 1);
  EXPECT_EQ(layout_of(32, 512, 8 * 128 + 1, {128}).row_tiles, 2);
  EXPECT_EQ(layout_of(33, 512, 4 * 128, {128}).row_tiles, 1);
  EXPECT_EQ(layout_of(33, 512, 4 * 128 + 1, {128}).row_tiles, 2);
}

}  // namespace
}  // namespace onepass
