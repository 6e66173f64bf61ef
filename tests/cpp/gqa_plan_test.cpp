// What gqa's kernels rely on in any plan, however the heuristics choose.
#include "ops/attention/gqa/gqa_plan.h"

#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "core/error.h"
#include "gpus.h"

namespace onepass {
namespace {

struct Problem {
  int batch = 1;
  int tokens = 1;
  int kv_heads = 8;
  int group = 4;
  int head_size = 128;
  int capacity = 8192;
  Gpu gpu{.multiprocessors = 132};
  bool packed = false;
  onepass_dtype cache_type = ONEPASS_BFLOAT16;

  [[nodiscard]] GqaParams params() const {
    return {.attention = {.batch = batch,
                          .queries = tokens,
                          .kv_heads = kv_heads,
                          .group = group,
                          .sizes = {head_size, head_size}},
            .max_length = capacity,
            .window = capacity,
            .has = {.packed = packed},
            .cache = {.dtype = cache_type},
            .offsets = {.tokens = tokens}};
  }

  [[nodiscard]] GqaPlan plan() const { return plan_gqa(params(), gpu); }
};

Gpu ampere() { return gpu_of(nominal_facts(86, 82), 82, 1); }

// Stops at the first problem that fails.
void for_each_plan(const std::function<void(const Problem&, const GqaPlan&)>& check) {
  for (const Gpu& gpu : every_gpu()) {
    for (const int batch : {1, 2, 3, 7, 8, 33, 64, 132, 5000}) {
      for (const int tokens : {1, 4, 16, 17, 1000}) {
        for (const auto& [kv_heads, group] : {std::pair{1, 1}, {1, 64}, {4, 7}, {8, 4}, {32, 1}}) {
          for (const int head_size : {8, 128, 136, 512}) {
            for (const int capacity : {0, 100, 4096, 1 << 30}) {
              const Problem problem{batch, tokens, kv_heads, group, head_size, capacity, gpu};
              check(problem, problem.plan());
              ASSERT_FALSE(testing::Test::HasFailure())
                  << batch << " x " << tokens << " tokens, " << kv_heads << " x " << group
                  << " heads of " << head_size << ", " << capacity << " slots, "
                  << gpu.multiprocessors << " multiprocessors, clusters of " << gpu.largest_cluster;
            }
          }
        }
      }
    }
  }
}

TEST(GqaPlan, BoundsItsScratchHoweverLongTheCache) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    EXPECT_LE(plan.counter_bytes, ONEPASS_COUNTER_BYTES);
    EXPECT_LE(plan.workspace_bytes, (problem.gpu.multiprocessors <= 132 ? 36 : 40) << 20);
  });
}

TEST(GqaPlan, DecodesOnlyWhatOneTileOfNewTokensHolds) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    EXPECT_TRUE(problem.tokens > 1 || plan.kernel == GqaKernel::kDecode);
    EXPECT_TRUE(problem.tokens <= kTileKeys || plan.kernel != GqaKernel::kDecode);
  });
}

TEST(GqaPlan, HasScratchForEverySplitSetOfADecode) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    if (plan.kernel != GqaKernel::kDecode) return;
    const auto& [split, budget, set_blocks] = plan.decode;
    EXPECT_EQ(set_blocks.value() * problem.batch, split.blocks);
    size_t sets = budget.total_splits > 1 ? budget.total_splits : 0;
    if (split.clusters > 1) sets = problem.batch + budget.total_splits - 1;
    const size_t clusters = sets * set_blocks.value() / split.cluster_size.value();
    EXPECT_GE(plan.workspace_bytes,
              clusters * cluster_result_bytes(split.row_fragments * kRowsPerFragment,
                                              padded_head_size(problem.head_size)));
  });
}

// With cu_seqlens of 0, 128, 0, 128, two requests have 8 work tiles each, of two KV splits.
TEST(GqaPlan, HasScratchForPackedRequestsThatOverlap) {
  const Problem problem{
      .batch = 3, .tokens = 128, .kv_heads = 1, .group = 8, .capacity = 2048, .packed = true};
  EXPECT_GE(problem.plan().workspace_bytes, 32 * PrefillShape{128}.partial_bytes());
}

TEST(GqaPlan, TakesAPackedBatchOfMostlyEmptyRequests) {
  EXPECT_EQ((Problem{.batch = 1 << 29, .packed = true}.plan().kernel), GqaKernel::kPrefill);
}

// The H100 holds only 62 clusters of four such blocks.
TEST(GqaPlan, KeepsClustersSmallWhereBlocksFillTheGpu) {
  const SplitPlan split = Problem{.batch = 8, .cache_type = ONEPASS_INT8}.plan().decode.split;
  EXPECT_EQ(split.blocks, 256);
  EXPECT_EQ(split.cluster_size.value(), 2);
}

TEST(GqaPlan, LaunchesTheGridThatItsKernelAssumes) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    const LaunchShape& shape = plan.attention.shape();
    const bool decodes = plan.kernel == GqaKernel::kDecode;
    EXPECT_EQ(shape.blocks, decodes ? plan.decode.attention_blocks() : plan.prefill.blocks);
    EXPECT_EQ(shape.blocks % shape.cluster_size, 0);
    EXPECT_LE(shape.cluster_size, problem.gpu.largest_cluster);
    EXPECT_TRUE(decodes || shape.blocks <= problem.gpu.multiprocessors);
    EXPECT_FALSE(plan.copy_past || plan.append || plan.audit);
  });
}

// Three requests append to one page of 2^19 rows, which takes two blocks to check for collisions.
GqaPlan plan_appends_to_a_shared_cache(int tokens, onepass_dtype cache_type = ONEPASS_BFLOAT16,
                                       const Gpu& gpu = {.multiprocessors = 132}) {
  const Problem problem{.batch = 3, .tokens = tokens, .gpu = gpu};
  GqaParams params = problem.params();
  params.has.new_keys = true;
  params.cache = {
      .pages = 1, .dtype = cache_type, .page_size = Divisor(1 << 19), .is_shared = true};
  return plan_gqa(params, problem.gpu);
}

TEST(GqaPlan, AppendsTo16BitsWithinThePrefillKernel) {
  const GqaPlan plan = plan_appends_to_a_shared_cache(101);
  EXPECT_FALSE(plan.append || plan.attention.shape().overlaps_previous);
  EXPECT_EQ(plan.prefill.append.shares, 19);  // 606 bundles, 32 to a share.
  EXPECT_EQ(plan.audit.shape().blocks, 2 + 3);
}

TEST(GqaPlan, LeavesOnlyAShortAppendToSomeOfTheBlocks) {
  const GqaPlan few = plan_appends_to_a_shared_cache(1600);
  EXPECT_LT(few.prefill.append.finishing_blocks, few.prefill.blocks / 2);
  const GqaPlan many = plan_appends_to_a_shared_cache(16000);
  EXPECT_GE(many.prefill.append.finishing_blocks, many.prefill.blocks);
}

TEST(GqaPlan, SurroundsAn8BitPrefillWithItsAppendAndItsAudit) {
  const GqaPlan plan = plan_appends_to_a_shared_cache(101, ONEPASS_INT8);
  EXPECT_EQ(plan.prefill.append.shares, 0);
  EXPECT_EQ(plan.append.shape().blocks, 76);  // 2,424 heads, 32 to a block.
  EXPECT_FALSE(plan.append.shape().overlaps_previous);
  EXPECT_TRUE(plan.attention.shape().overlaps_previous);
  EXPECT_EQ(plan.audit.shape().blocks, 2 + 3);
}

TEST(GqaPlan, AppendsBeforeAnyPrefillWithoutWgmma) {
  for (const onepass_dtype cache_type : {ONEPASS_BFLOAT16, ONEPASS_INT8}) {
    const GqaPlan plan = plan_appends_to_a_shared_cache(101, cache_type, ampere());
    EXPECT_EQ(plan.prefill.append.shares, 0);
    EXPECT_EQ(plan.append.shape().blocks, 76);
    EXPECT_EQ(plan.audit.shape().blocks, 2 + 3);
  }
}

TEST(GqaPlan, AppendsAndChecksWithinTheDecodeKernel) {
  const GqaPlan plan = plan_appends_to_a_shared_cache(1);
  const LaunchShape& shape = plan.attention.shape();
  EXPECT_FALSE(plan.append || plan.audit || shape.overlaps_previous);
  EXPECT_GE(shape.blocks, plan.decode.attention_blocks() + 2);
  EXPECT_EQ(shape.blocks % shape.cluster_size, 0);
}

TEST(GqaPlan, CopiesASeparatePastEvenWithoutQueries) {
  const Problem problem{.batch = 3, .tokens = 0};
  GqaParams params = problem.params();
  params.cache = {.pages = 3, .capacity = 33};
  params.past.is_separate = true;
  const GqaPlan plan = plan_gqa(params, problem.gpu);
  EXPECT_EQ(plan.kernel, GqaKernel::kNone);
  EXPECT_EQ(plan.copy_past.shape().blocks, 3 * 8 * 2);
}

// Each GPU's build has only one of the two.
TEST(GqaPlan, PrefillsOnWgmmaExactlyWhereTheGpuHasIt) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    if (plan.kernel == GqaKernel::kDecode) return;
    EXPECT_EQ(plan.kernel,
              problem.gpu.arch == Arch::kSm90a ? GqaKernel::kPrefill : GqaKernel::kMmaPrefill);
  });
}

TEST(GqaPlan, HasScratchForEverySplitOfAPrefillWithoutWgmma) {
  for (const int head_size : {64, 128, 256, 512}) {
    const Problem problem{.batch = 64, .tokens = 64, .head_size = head_size, .gpu = ampere()};
    const GqaPlan plan = problem.plan();
    const MmaPrefillShape shape{head_size};
    const size_t splits = plan.prefill.budget.total_splits;
    ASSERT_GT(plan.prefill.budget.most_splits, 1);
    EXPECT_GT(plan.workspace_bytes, splits * shape.rows() * head_size * sizeof(float));
    EXPECT_GE(plan.counter_bytes, sizeof(PrefillCounters) + splits * sizeof(uint32_t));
  }
}

TEST(SplitBudget, MakesNoMoreSplitsThanItHas) {
  std::mt19937 random(0);  // NOLINT(*-msc*,*-random-generator-seed): a test must repeat.
  for (int trial = 0; trial < 10000; ++trial) {
    std::vector<int> lengths(1 + random() % 70);
    for (int& length : lengths) length = static_cast<int>(random() % (2U << random() % 30));
    const SplitBudget budget{
        .total_splits = 1 + trial % 100, .shortest_split = 8, .most_splits = 64};
    const int each = budget.split_length(std::reduce(lengths.begin(), lengths.end(), int64_t{0}));
    int total_splits = 0;
    for (const int length : lengths) {
      const int splits = budget.splits(length, each);
      if (splits > 1) total_splits += splits;
    }
    ASSERT_LE(total_splits, budget.total_splits) << trial;
  }
}

// A decode block stops adding up lengths there, and must decide as those that read them all do.
TEST(SplitBudget, KnowsFromWhichTotalALengthIsNotSplit) {
  for (const int total_splits : {2, 66, 528}) {
    const SplitBudget budget{.total_splits = total_splits, .shortest_split = 8, .most_splits = 64};
    for (const int length : {16, 17, 1024, 4097, 1 << 30}) {
      const int64_t total = budget.total_that_leaves_whole(length);
      EXPECT_EQ(budget.splits(length, budget.split_length(total)), 1);
      EXPECT_EQ(budget.splits(length, budget.split_length(total - 1)), 2);
    }
  }
}

TEST(SplitBudget, SplitsOnlyTheLongRequestOfADecodeBatch) {
  const SplitBudget budget = Problem{.batch = 64, .capacity = 32768}.plan().decode.budget;
  EXPECT_EQ(budget.splits(32768, budget.split_length(int64_t{64} * 32768)), 1);
  const int each = budget.split_length(32768 + 63 * 256);
  EXPECT_GE(budget.splits(32768, each), 32);
  EXPECT_EQ(budget.splits(256, each), 1);
}

}  // namespace
}  // namespace onepass
