// What linear's kernel relies on in any plan.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "gpus.h"
#include "ops/linear/linear.h"

namespace onepass {
namespace {

// A 16-bit weight, and one of another type.
LinearParams params_of(int tokens, int k, int rows, onepass_dtype other) {
  LinearParams params{};
  params.tokens = tokens;
  params.groups = 2;
  params.k = k;
  for (const onepass_dtype dtype : {onepass_dtype{ONEPASS_BFLOAT16}, other}) {
    Projection& projection = params.projections.at(params.count++);
    projection.rows = rows;
    projection.weight_dtype = dtype;
  }
  return params;
}

void check_tokens(const LinearParams& params, const LinearPlan& plan) {
  const LinearSchedule& schedule = plan.schedule;
  EXPECT_EQ(ceil_div(params.tokens, schedule.block_tokens), schedule.token_blocks.value());
  EXPECT_LE(schedule.block_tokens, plan.layout.items());
  EXPECT_LE(plan.layout.items(), params.projections[1].is_fp8() ? LinearSchedule::kMaxFp8BlockTokens
                                                                : LinearSchedule::kMaxBlockTokens);
}

void check_rows(const LinearParams& params, const LinearPlan& plan) {
  const int each = params.groups * ceil_div(params.projections[0].rows, plan.layout.rows());
  EXPECT_EQ(plan.schedule.parts[0].first_block, 0);
  EXPECT_EQ(plan.schedule.parts[1].first_block, each);
  EXPECT_EQ(plan.launch.shape().blocks, 2 * each * plan.schedule.token_blocks.value());
}

// Warp w takes each K block whose index is w modulo kMaxWarps, whatever the block's size.
void check_rings(const LinearParams& params, const LinearPlan& plan) {
  const LinearLayout& layout = plan.layout;
  const LaunchShape& shape = plan.launch.shape();
  const int bytes = std::max<int>(2, element_bytes(params.projections[1].weight_dtype));
  for (int block = 0; block * kWarpTileRowBytes < params.k * bytes; ++block) {
    const int warp = block % LinearLayout::kMaxWarps;
    const int slot = block / LinearLayout::kMaxWarps % layout.stages();
    ASSERT_LT(32 * warp, shape.threads);
    ASSERT_LE(layout.stage_offset(slot, warp + 1), shape.shared_bytes);
  }
}

void for_each_plan(auto check) {
  constexpr std::array<std::array<int, 2>, 4> kShapes{
      {{128, 1}, {640, 33}, {1152, 4096}, {4096, 40}}};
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

}  // namespace
}  // namespace onepass
