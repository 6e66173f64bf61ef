// What the mixer's kernel relies on in any plan, and what its Python tests assume of an H100's.
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "gpus.h"
#include "ops/delta/delta_mixer.h"

namespace onepass {
namespace {

constexpr Gpu kH100{.multiprocessors = 132};

void expect_runnable(const DeltaMixerPlan& plan, int sequences) {
  EXPECT_TRUE(plan.scanners == 1 || plan.scanners == 2);
  EXPECT_TRUE(plan.preparers >= 1 && plan.preparers <= kMaxPreparers);
  EXPECT_LE(plan.shares, sequences);
  EXPECT_EQ(plan.shares > 0, sequences > 0);
}

TEST(DeltaMixerPlan, SuitsTheKernelOnAnyGpu) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int heads : {1, 8, 12, 24, 32, 48, 64, 96, 1 << 16}) {
      for (const int sequences : {0, 1, 6, 1000}) {
        const DeltaMixerPlan plan = plan_delta_mixer(heads, sequences, 1 << 20, gpu);
        expect_runnable(plan, sequences);
        EXPECT_LE(plan.scanners + plan.preparers, std::max(gpu.largest_cluster, 2));
      }
    }
  }
}

TEST(DeltaMixerPlan, WidensTheClusterForFewHeads) {
  const auto shape = [](int heads) {
    const DeltaMixerPlan plan = plan_delta_mixer(heads, 1, 8192, kH100);
    return std::pair{plan.scanners, plan.preparers};
  };
  EXPECT_EQ(shape(3), std::pair(2, 4));
  EXPECT_EQ(shape(18), std::pair(2, 3));
  EXPECT_EQ(shape(22), std::pair(2, 2));
  EXPECT_EQ(shape(30), std::pair(1, 2));
  EXPECT_EQ(shape(64), std::pair(1, 1));
}

TEST(DeltaMixerPlan, SharesOutSequencesOnlyWhereAWaveIsNotFull) {
  EXPECT_EQ(plan_delta_mixer(64, 6, 8192, kH100).shares, 1);
  EXPECT_EQ(plan_delta_mixer(16, 256, 256, kH100).shares, 1);
  EXPECT_GT(plan_delta_mixer(48, 6, 8192, kH100).shares, 1);
  EXPECT_GT(plan_delta_mixer(8, 6, 100, kH100).shares, 1);
  EXPECT_GT(plan_delta_mixer(17, 256, 256, kH100).shares, 1);
}

}  // namespace
}  // namespace onepass
