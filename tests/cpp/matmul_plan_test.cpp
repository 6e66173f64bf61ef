// What the GEMM kernels rely on in any plan, however the heuristics choose.
#include "ops/matmul/matmul_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <tuple>

#include "core/error.h"
#include "gpus.h"
#include "onepass/core.h"

namespace onepass {
namespace {

enum class Product : uint8_t { k16Bit, kFp8, kGatedFp8 };

// Tokens, width and K.
class MatmulPlans : public testing::TestWithParam<std::tuple<int, int, int>> {
 protected:
  static MatmulShape shape_of(Product product) {
    const auto [tokens, width, k] = GetParam();
    return {tokens, width, k, product != Product::k16Bit, product == Product::kGatedFp8};
  }
};

void check_split_k(const MatmulShape& shape, const MatmulPlan& plan) {
  const LaunchShape& launch = plan.launch.shape();
  EXPECT_GE(plan.column_tiles * kWeightBlock, shape.width);
  EXPECT_LE(plan.tile_tokens, split_k::kMaxTokens);
  EXPECT_LE(plan.splits, shape.k_blocks()) << "a split without a K block has no sums to reduce";
  EXPECT_EQ(launch.cluster_size, plan.splits * (shape.is_gated ? 2 : 1));
  EXPECT_GT(plan.pacing.in_flight, 0);
  EXPECT_LE(plan.pacing.in_flight, split_k::weight_stages(plan.tile_tokens));
  EXPECT_LE(launch.cluster_size, split_k::kMaxCluster);
  EXPECT_EQ(launch.blocks, int64_t{plan.token_tiles} * plan.column_tiles * launch.cluster_size);
}

void check_persistent(const MatmulShape& shape, const MatmulPlan& plan, const Gpu& gpu) {
  const LaunchShape& launch = plan.launch.shape();
  EXPECT_TRUE(shape.is_fp8);
  EXPECT_GE(plan.column_tiles * kWeightBlock * (shape.is_gated ? 1 : 2), shape.width);
  EXPECT_LE(launch.blocks, gpu.multiprocessors);
  EXPECT_LE(launch.cluster_size, persistent::kMaxCluster);
  EXPECT_EQ(launch.blocks % launch.cluster_size, 0);
  EXPECT_EQ(plan.tile_tokens, launch.cluster_size * persistent::kBlockTokens);
}

// A split tile's sums overwrite the stages, so it must be its cluster's last.
void check_split_tiles(const MatmulShape& shape, const MatmulPlan& plan) {
  const LaunchShape& launch = plan.launch.shape();
  const int64_t clusters = launch.blocks / launch.cluster_size;
  const int rest = plan.token_tiles * plan.column_tiles - plan.whole_tiles;
  EXPECT_EQ(plan.splits, rest > 0 ? 2 : 1);
  if (rest == 0) return;
  EXPECT_EQ(launch.cluster_size, 2);
  EXPECT_EQ(plan.whole_tiles % clusters, 0);
  EXPECT_LE(rest * plan.tile_tokens / persistent::kBlockTokens, clusters);
  EXPECT_LE(plan.splits, shape.k_blocks());
}

void check_hopper(const MatmulShape& shape, const MatmulPlan& plan, const Gpu& gpu) {
  EXPECT_EQ(plan.workspace_bytes + plan.counter_bytes, 0);
  if (plan.kernel == MatmulKernel::kSplitK) {
    check_split_k(shape, plan);
    return;
  }
  ASSERT_EQ(plan.kernel, MatmulKernel::kPersistent);
  check_persistent(shape, plan, gpu);
  check_split_tiles(shape, plan);
}

void check_stream_k(const MatmulShape& shape, const MatmulPlan& plan) {
  const int64_t blocks = plan.launch.shape().blocks;
  const int shares = ceil_div(shape.weight_blocks() * shape.k_blocks(), plan.share);
  EXPECT_EQ(blocks, int64_t{shares} * plan.token_tiles) << "a share must not be empty";
  EXPECT_LE(plan.tile_tokens, shape.is_fp8 ? tiled::kMaxTokens : tiled::kSomeTokens);
  EXPECT_GE(plan.workspace_bytes, tiled::part_bytes(plan.tile_tokens) * plan.token_tiles *
                                      (shares + shape.weight_blocks() - 1));
  EXPECT_GE(plan.counter_bytes, shares > 1 ? blocks * sizeof(uint32_t) : 0);
  EXPECT_LE(plan.counter_bytes, ONEPASS_COUNTER_BYTES);
}

void check_without_wgmma(const MatmulShape& shape, const MatmulPlan& plan) {
  EXPECT_EQ(plan.launch.shape().cluster_size, 1);
  if (plan.kernel == MatmulKernel::kStreamK) {
    check_stream_k(shape, plan);
    return;
  }
  ASSERT_EQ(plan.kernel, MatmulKernel::kTiled);
  EXPECT_TRUE(shape.is_fp8);
  EXPECT_TRUE(!shape.is_gated || plan.run_blocks == 2);
  EXPECT_EQ(plan.column_tiles, ceil_div(shape.weight_blocks(), plan.run_blocks));
  EXPECT_EQ(plan.launch.shape().blocks, int64_t{plan.token_tiles} * plan.column_tiles);
}

TEST_P(MatmulPlans, CoverTheOutput) {
  for (const Product product : {Product::k16Bit, Product::kFp8, Product::kGatedFp8}) {
    const MatmulShape shape = shape_of(product);
    for (const Gpu& gpu : every_gpu()) {
      SCOPED_TRACE(testing::Message() << gpu.multiprocessors << " in " << gpu.largest_cluster);
      const MatmulPlan plan = plan_matmul(shape, gpu, /*overlaps_previous=*/false);
      const int cluster_size = plan.launch.shape().cluster_size;
      EXPECT_TRUE(std::has_single_bit<unsigned>(cluster_size));
      EXPECT_LE(cluster_size, std::max(gpu.largest_cluster, shape.is_gated ? 2 : 1));
      EXPECT_EQ(plan.token_tiles, ceil_div(shape.tokens, plan.tile_tokens));
      gpu.arch == Arch::kSm90a ? check_hopper(shape, plan, gpu) : check_without_wgmma(shape, plan);
    }
  }
}

TEST_P(MatmulPlans, StartEarlyAfterAKernelOfTheSameCall) {
  const MatmulPlan plan = plan_matmul(shape_of(Product::kFp8), {132}, /*overlaps_previous=*/true);
  EXPECT_TRUE(plan.launch.may_start_early());
}

TEST_P(MatmulPlans, RefuseAGpuThatCannotRunThem) {
  const MatmulShape shape = shape_of(Product::kFp8);
  EXPECT_THROW(plan_matmul(shape, {.multiprocessors = 132, .block_shared_bytes = 99 << 10}, false),
               Error);
}

INSTANTIATE_TEST_SUITE_P(Shapes, MatmulPlans,
                         testing::Combine(testing::Values(1, 63, 65, 256, 380, 8191),
                                          testing::Values(128, 4096, 12288),
                                          testing::Values(128, 4096)));

// One GEMM overlaps the next only if their blocks can share a multiprocessor.
TEST(SplitKPlan, FitsTwoBlocksInAMultiprocessorOfHopper) {
  const Gpu smaller{.multiprocessors = 132, .multiprocessor_shared_bytes = 164 << 10};
  for (const int tile_tokens : {8, 16, 32, 64}) {
    EXPECT_EQ(split_k::resident_blocks(tile_tokens, {132}), 2);
    EXPECT_EQ(split_k::resident_blocks(tile_tokens, smaller), 1);
  }
}

}  // namespace
}  // namespace onepass
