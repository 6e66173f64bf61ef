// What gqa's kernels rely on in any plan, however the heuristics choose.
#include "ops/attention/gqa/gqa_plan.h"

#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <random>
#include <vector>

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
  int multiprocessors = 132;
  bool packed = false;
  onepass_dtype cache_type = ONEPASS_BFLOAT16;

  [[nodiscard]] GqaPlan plan() const {
    return plan_gqa({.attention = {.batch = batch,
                                   .queries = tokens,
                                   .kv_heads = kv_heads,
                                   .group = group,
                                   .sizes = {head_size, head_size}},
                     .max_length = capacity,
                     .window = capacity,
                     .has = {.packed = packed},
                     .cache = {.dtype = cache_type},
                     .offsets = {.tokens = tokens}},
                    {.multiprocessors = multiprocessors});
  }
};

// Stops at the first problem that fails.
void for_each_plan(const std::function<void(const Problem&, const GqaPlan&)>& check) {
  for (const int multiprocessors : kMultiprocessorCounts) {
    for (const int batch : {1, 2, 3, 7, 8, 33, 64, 132, 5000}) {
      for (const int tokens : {1, 4, 16, 17, 1000}) {
        for (const auto& [kv_heads, group] : {std::pair{1, 1}, {1, 64}, {4, 7}, {8, 4}, {32, 1}}) {
          for (const int head_size : {8, 128, 136, 512}) {
            for (const int capacity : {0, 100, 4096, 1 << 30}) {
              const Problem problem{batch,     tokens,   kv_heads,       group,
                                    head_size, capacity, multiprocessors};
              check(problem, problem.plan());
              ASSERT_FALSE(testing::Test::HasFailure())
                  << batch << " x " << tokens << " tokens, " << kv_heads << " x " << group
                  << " heads of " << head_size << ", " << capacity << " slots, " << multiprocessors;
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
    EXPECT_LE(plan.workspace_bytes, (problem.multiprocessors <= 132 ? 36 : 40) << 20);
  });
}

TEST(GqaPlan, DecodesOnlyWhatOneTileOfNewTokensHolds) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    EXPECT_TRUE(problem.tokens > 1 || plan.decodes);
    EXPECT_TRUE(problem.tokens <= kTileKeys || !plan.decodes);
  });
}

TEST(GqaPlan, HasScratchForEveryShareOfADecode) {
  for_each_plan([](const Problem& problem, const GqaPlan& plan) {
    if (!plan.decodes) return;
    const auto& [split, balance, request_blocks] = plan.decode;
    EXPECT_EQ(request_blocks.value() * problem.batch, split.blocks);
    size_t shares = balance.pieces > 1 ? balance.pieces : 0;
    if (split.clusters > 1) shares = problem.batch + balance.pieces - 1;
    const size_t clusters = shares * request_blocks.value() / split.cluster_size.value();
    EXPECT_GE(plan.workspace_bytes,
              clusters * cluster_result_bytes(split.row_fragments * kRowsPerFragment,
                                              padded_head_size(problem.head_size)));
  });
}

// With cu_seqlens of 0, 128, 0, 128, two requests have 8 items each, and each of those two shares.
TEST(GqaPlan, HasScratchForPackedRequestsThatOverlap) {
  const Problem problem{
      .batch = 3, .tokens = 128, .kv_heads = 1, .group = 8, .capacity = 2048, .packed = true};
  EXPECT_GE(problem.plan().workspace_bytes, 64 * PrefillShape{128}.result_bytes());
}

TEST(GqaPlan, TakesAPackedBatchOfMostlyEmptyRequests) {
  EXPECT_FALSE((Problem{.batch = 1 << 29, .packed = true}.plan().decodes));
}

// The H100 holds only 62 clusters of four such blocks.
TEST(GqaPlan, KeepsClustersSmallWhereBlocksFillTheGpu) {
  const SplitPlan split = Problem{.batch = 8, .cache_type = ONEPASS_INT8}.plan().decode.split;
  EXPECT_EQ(split.blocks, 256);
  EXPECT_EQ(split.cluster_size.value(), 2);
}

TEST(Balance, CutsIntoNoMorePiecesThanItHas) {
  std::mt19937 random(0);  // NOLINT(*-msc*,*-random-generator-seed): a test must repeat.
  for (int trial = 0; trial < 10000; ++trial) {
    std::vector<int> lengths(1 + random() % 70);
    for (int& length : lengths) length = static_cast<int>(random() % (2U << random() % 30));
    const Balance balance{.pieces = 1 + trial % 100, .shortest_share = 8, .most_shares = 64};
    const int each = balance.share_length(std::reduce(lengths.begin(), lengths.end(), int64_t{0}));
    int pieces = 0;
    for (const int length : lengths) {
      const int shares = balance.shares(length, each);
      if (shares > 1) pieces += shares;
    }
    ASSERT_LE(pieces, balance.pieces) << trial;
  }
}

// A decode block stops adding up lengths there, and must decide as those that read them all do.
TEST(Balance, KnowsFromWhichTotalALengthIsNotCut) {
  for (const int pieces : {2, 66, 528}) {
    const Balance balance{.pieces = pieces, .shortest_share = 8, .most_shares = 64};
    for (const int length : {16, 17, 1024, 4097, 1 << 30}) {
      const int64_t total = balance.total_that_spares(length);
      EXPECT_EQ(balance.shares(length, balance.share_length(total)), 1);
      EXPECT_EQ(balance.shares(length, balance.share_length(total - 1)), 2);
    }
  }
}

TEST(Balance, CutsOnlyTheLongRequestOfADecodeBatch) {
  const Balance balance = Problem{.batch = 64, .capacity = 32768}.plan().decode.balance;
  EXPECT_EQ(balance.shares(32768, balance.share_length(int64_t{64} * 32768)), 1);
  const int each = balance.share_length(32768 + 63 * 256);
  EXPECT_GE(balance.shares(32768, each), 32);
  EXPECT_EQ(balance.shares(256, each), 1);
}

}  // namespace
}  // namespace onepass
