// What the matrix products' kernels rely on in any plan, however the heuristics choose.
#include "ops/matmul/matmul_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <tuple>

#include "gpus.h"

namespace onepass {
namespace {

enum class Product : uint8_t { k16Bit, kFp8, kGatedFp8 };

// Tokens, width and depth.
class MatmulPlans : public testing::TestWithParam<std::tuple<int, int, int>> {
 protected:
  static MatmulShape shape_of(Product product) {
    const auto [tokens, width, depth] = GetParam();
    return {tokens, width, depth, product != Product::k16Bit, product == Product::kGatedFp8};
  }
};

void check_stream(const MatmulShape& shape, const MatmulPlan& plan) {
  EXPECT_GE(plan.column_tiles * kWeightBlock, shape.width);
  EXPECT_LE(plan.tile_tokens, kMaxStreamTokens);
  EXPECT_LE(plan.splits, shape.steps()) << "a block without a step has no sums to merge";
  EXPECT_EQ(plan.cluster_size, plan.splits * (shape.is_gated ? 2 : 1));
  EXPECT_GT(plan.pace.in_flight, 0);
  EXPECT_LE(plan.pace.in_flight, weight_stages(plan.tile_tokens));
  EXPECT_LE(plan.cluster_size, kMaxStreamCluster);
  EXPECT_EQ(plan.blocks, int64_t{plan.token_tiles} * plan.column_tiles * plan.cluster_size);
}

void check_tiles(const MatmulShape& shape, const MatmulPlan& plan, const Gpu& gpu) {
  EXPECT_TRUE(shape.is_fp8);
  EXPECT_GE(plan.column_tiles * kWeightBlock * (shape.is_gated ? 1 : 2), shape.width);
  EXPECT_LE(plan.blocks, gpu.multiprocessors);
  EXPECT_LE(plan.cluster_size, kMaxTileCluster);
  EXPECT_EQ(plan.blocks % plan.cluster_size, 0);
  EXPECT_EQ(plan.tile_tokens, plan.cluster_size * kTileBlockTokens);
}

TEST_P(MatmulPlans, CoverTheOutput) {
  for (const Product product : {Product::k16Bit, Product::kFp8, Product::kGatedFp8}) {
    const MatmulShape shape = shape_of(product);
    for (const Gpu& gpu : every_gpu()) {
      SCOPED_TRACE(testing::Message() << gpu.multiprocessors << " in " << gpu.largest_cluster);
      const MatmulPlan plan = plan_matmul(shape, gpu);
      EXPECT_TRUE(std::has_single_bit<unsigned>(plan.cluster_size));
      EXPECT_LE(plan.cluster_size, std::max(gpu.largest_cluster, shape.is_gated ? 2 : 1));
      EXPECT_EQ(plan.token_tiles, ceil_div(shape.tokens, plan.tile_tokens));
      plan.streams ? check_stream(shape, plan) : check_tiles(shape, plan, gpu);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Shapes, MatmulPlans,
                         testing::Combine(testing::Values(1, 63, 65, 8191),
                                          testing::Values(128, 12288), testing::Values(128, 4096)));

}  // namespace
}  // namespace onepass
