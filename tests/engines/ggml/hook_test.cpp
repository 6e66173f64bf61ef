// What test-backend-ops does not reach: which nodes the hook takes, and layouts and masks that the
// suite has no case for. ggml's CPU backend is the reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "attention.h"
#include "ggml-cpu.h"
#include "onepass_hook.h"
#include "problem.h"

namespace onepass_ggml {
namespace {

ggml_backend_t cpu() {
  static const ggml_backend_ptr kCpu(ggml_backend_cpu_init());
  return kCpu.get();
}

bool hook_takes(const Problem& problem) {
  return take_over(problem.node(), {}, nullptr, [](size_t) { return nullptr; });
}

bool hook_takes(const Shape& shape) { return hook_takes(Problem(shape, cpu())); }

bool translates(const Problem& problem) {
  return Attention::translate(problem.node(), {}, nullptr).has_value();
}

// Compares each head of each query by itself. ggml rounds its queries to 8 bits for a q8_0 cache.
void expect_ggml_agrees(Problem& problem) {
  const std::vector<float> ours = problem.output();
  problem.compute();
  const std::vector<float> theirs = problem.output();
  const auto width = static_cast<size_t>(problem.node().ne[0]);
  for (size_t row = 0; row < ours.size() / width; ++row) {
    double error = 0;
    double norm = 0;
    for (size_t i = row * width; i < (row + 1) * width; ++i) {
      error += std::pow(ours[i] - theirs[i], 2);
      norm += std::pow(theirs[i], 2);
    }
    ASSERT_LE(error, 5e-4 * norm) << "in row " << row;
  }
}

void expect_translation_agrees(const Shape& shape, size_t calls) {
  Problem problem(shape, cpu());
  const std::optional<Attention> attention = Attention::translate(problem.node(), {}, nullptr);
  if (!attention) FAIL() << "declined; the last error was: " << onepass_last_error();
  EXPECT_EQ(attention->call_count(), calls);
  ASSERT_EQ(attention->run(nullptr), ONEPASS_OK) << onepass_last_error();
  expect_ggml_agrees(problem);
}

TEST(GgmlAttention, ReadsEachCacheTypeWithSinksAndSoftcap) {
  for (const ggml_type cache : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0}) {
    SCOPED_TRACE(ggml_type_name(cache));
    expect_translation_agrees({.queries = 3, .cache = cache, .sinks = true, .softcap = 1}, 1);
    expect_translation_agrees({.key_size = 576,
                               .value_size = 512,
                               .values_in_keys = true,
                               .heads = 128,
                               .kv_heads = 1,
                               .cache = cache},
                              1);
  }
}

TEST(GgmlAttention, RepeatsMasksOverSequencesByModulo) {
  expect_translation_agrees({.queries = 2, .sequences = 4, .mask_sequences = 1}, 1);
  expect_translation_agrees({.queries = 2, .sequences = 4, .mask_sequences = 2}, 2);
  expect_translation_agrees({.queries = 2, .sequences = 4, .mask_sequences = 4}, 1);
}

TEST(GgmlAttention, RepeatsMasksOverHeadsByModulo) {
  for (const int mask_heads : {2, 4, 8, 16}) {
    expect_translation_agrees({.heads = 16, .kv_heads = 4, .queries = 2, .mask_heads = mask_heads},
                              mask_heads);
  }
}

TEST(GgmlAttention, IgnoresTheRowsThatPadAMask) {
  expect_translation_agrees(
      {.queries = 3, .sequences = 2, .mask_sequences = 2, .spare_mask_rows = 5}, 1);
}

TEST(GgmlAttention, GivesZerosUnderAnEmptyMask) { expect_translation_agrees({.visible = 0}, 1); }

TEST(GgmlAttention, StaysExactIfTheHintIsTooLow) {
  expect_translation_agrees({.visible = 500, .hint = 64}, 1);
}

TEST(GgmlAttention, DeclinesWhatItCannotCompute) {
  EXPECT_FALSE(translates({{.max_bias = 8}, cpu()}));
  EXPECT_FALSE(translates({{.cache = GGML_TYPE_Q4_0}, cpu()}));
  EXPECT_FALSE(translates({{.key_size = 72, .value_size = 72}, cpu()}));
  EXPECT_FALSE(translates({{.mask_heads = 2, .sinks = true}, cpu()}));
  EXPECT_FALSE(translates({{.heads = 6, .kv_heads = 2, .mask_heads = 2}, cpu()}));
}

TEST(GgmlAttention, DeclinesSourcesAndParametersThatItDoesNotKnow) {
  const Problem problem({}, cpu());
  ggml_tensor& node = problem.node();
  ASSERT_TRUE(translates(problem));
  node.op_params[5] = 1;
  EXPECT_FALSE(translates(problem));
  node.op_params[5] = 0;
  node.src[5] = node.src[3];
  EXPECT_FALSE(translates(problem));
}

TEST(GgmlAttention, DeclinesValuesWithOtherHeadsThanTheKeys) {
  const Problem problem({.heads = 6, .kv_heads = 2, .mask_heads = 6}, cpu());
  ASSERT_TRUE(translates(problem));
  problem.node().src[2]->ne[2] = 3;
  EXPECT_FALSE(translates(problem));
}

TEST(GgmlHook, ComputesASparseNode) {
  Problem problem({}, cpu());
  ASSERT_TRUE(hook_takes(problem));
  expect_ggml_agrees(problem);
}

TEST(GgmlHook, LeavesTheOutputOfADeclinedNodeAlone) {
  const Problem problem({.max_bias = 8}, cpu());
  ASSERT_FALSE(hook_takes(problem));
  EXPECT_TRUE(std::ranges::all_of(problem.output(), [](float x) { return std::isnan(x); }));
}

TEST(GgmlHook, DeclinesNodesWithoutAHintOrWithSeveralMasks) {
  EXPECT_FALSE(hook_takes(Shape{.hint = 0}));
  EXPECT_FALSE(hook_takes(Shape{.mask_heads = 2}));
}

TEST(GgmlHook, TakesEachKindOfNodeFromItsOwnSparsityOn) {
  const std::vector<std::pair<Shape, int>> sparsities = {
      {{}, 2},
      {{.values_in_keys = true, .queries = 8}, 2},
      {{.queries = 8}, 4},
      {{.sequences = 2}, 4},
      {{.key_size = 128, .value_size = 128, .queries = 8}, 8},
      {{.cache = GGML_TYPE_Q8_0}, 4},
      {{.heads = 128, .kv_heads = 1, .cache = GGML_TYPE_Q8_0}, 24},
      {{.queries = 32, .cache = GGML_TYPE_Q8_0}, 24}};
  for (auto [shape, sparsity] : sparsities) {
    SCOPED_TRACE(sparsity);
    shape.keys = sparsity * shape.hint;
    EXPECT_TRUE(hook_takes(shape));
    --shape.keys;
    EXPECT_FALSE(hook_takes(shape));
  }
}

TEST(GgmlHook, LeavesVerySparsePromptsOfFewWideHeadsToGgml) {
  Shape shape{.key_size = 512, .value_size = 512, .keys = 8 * 64, .queries = 33};
  EXPECT_FALSE(hook_takes(shape));
  --shape.keys;
  EXPECT_TRUE(hook_takes(shape));
}

TEST(GgmlHook, KeepsToWideMarginsOnUntimedGpus) {
  const auto takes = [](Shape shape, int sparsity) {
    shape.keys = sparsity * shape.hint;
    return is_far_ahead(Problem(shape, cpu()).node());
  };
  EXPECT_TRUE(takes({.heads = 128, .kv_heads = 1}, 24));
  EXPECT_FALSE(takes({.heads = 128, .kv_heads = 1}, 23));
  EXPECT_TRUE(takes({.heads = 16, .kv_heads = 1, .queries = 8}, 24));
  EXPECT_FALSE(takes({.heads = 32, .kv_heads = 1, .queries = 8}, 24));
  EXPECT_TRUE(takes({.cache = GGML_TYPE_Q8_0}, 24));
  EXPECT_FALSE(takes({.queries = 2, .cache = GGML_TYPE_Q8_0}, 24));
}

TEST(GgmlHook, LeavesPromptsOnAQuantisedCacheToGgml) {
  EXPECT_FALSE(hook_takes(Shape{.queries = 33, .cache = GGML_TYPE_Q8_0}));
}

}  // namespace
}  // namespace onepass_ggml
