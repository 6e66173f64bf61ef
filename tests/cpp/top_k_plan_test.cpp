// What the selection relies on in any plan, however the heuristics choose.
#include <gtest/gtest.h>

#include <bit>

#include "gpus.h"
#include "ops/select/top_k.h"

namespace onepass {
namespace {

void check_plan(int rows, int columns, const Gpu& gpu) {
  constexpr int kLargestSkew = 7;  // Of a row of 16-bit scores from a multiple of 16 bytes.
  constexpr int kBitmapsRoom = 200 << 10;
  SCOPED_TRACE(testing::Message() << rows << " x " << columns << " on " << gpu.multiprocessors);
  const TopKPlan plan = plan_top_k(rows, columns, gpu);
  EXPECT_TRUE(std::has_single_bit<unsigned>(plan.cluster_size));
  // It exceeds the limit only if half as many blocks would each have more than 2^19 columns.
  if (plan.cluster_size > gpu.largest_cluster) {
    EXPECT_GT(columns, plan.cluster_size / 2 << 19);
  }
  EXPECT_EQ(plan.threads % TopKPlan::kFewestThreads, 0);
  EXPECT_LE(plan.threads, TopKPlan::kMostThreads);
  EXPECT_GE(plan.cluster_size * plan.most_words * 32, columns + kLargestSkew);
  EXPECT_LE(plan.most_words * 2 * sizeof(uint32_t), kBitmapsRoom);
}

TEST(TopKPlan, TheBitmapsHoldARowAndFitSharedMemory) {
  for (const int rows : {1, 9, 132, 265, 1 << 20}) {
    for (const int columns :
         {0, 1, 8191, 8192, 12288, 131072, 131073, 1 << 19, (1 << 19) + 1, 1 << 20, 1 << 22}) {
      for (const Gpu& gpu : every_gpu()) check_plan(rows, columns, gpu);
    }
  }
}

}  // namespace
}  // namespace onepass
