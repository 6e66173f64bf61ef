// Each operation through the C API on the CPU: one call whose answer is plain from the formula, and
// one that its query and its run must both refuse.
#include <cmath>

#include "math/rounding.h"
#include "support.h"

namespace onepass {
namespace {

using testing::StartsWith;
using Ops = TensorTest;

// Two keys whose scores differ by this much get the weights 1/4 and 3/4.
constexpr float kLog3 = 1.0986123F;

constexpr float kE4m3One = 0x38;

TEST_F(Ops, RmsNorm) {
  const Operation<onepass_rms_norm_args> call{onepass_rms_norm_query, onepass_rms_norm};
  onepass_rms_norm_args args{.struct_size = sizeof(args),
                             .x = bf16({1, 8}, {1, -3}),
                             .weight = bf16({8}, {2, 4, 6, 8}),
                             .residual = bf16({1, 8}, {1}),
                             .out = bf16({1, 8}),
                             .eps = 12};  // The root is sqrt(4 + 12).
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.residual), cycles(4, {2, -2}));
  EXPECT_EQ(values_of(args.out), cycles(2, {1, -2, 3, -4}));

  args.gate_activation = 2;
  EXPECT_THAT(call(&args), StartsWith("invalid: rms_norm: gate_activation: "));
}

TEST_F(Ops, MtpNorm) {
  const Operation<onepass_mtp_norm_args> call{onepass_mtp_norm_query, onepass_mtp_norm};
  onepass_mtp_norm_args args{.struct_size = sizeof(args),
                             .embeddings = bf16({1, 8}, {2}),
                             .hidden = bf16({1, 8}, {-4}),
                             .embedding_weight = bf16({8}, {3}),
                             .hidden_weight = bf16({8}, {5}),
                             .out = bf16({1, 16})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), runs(8, {3, -5}));

  args.out = bf16({1, 8});
  EXPECT_THAT(call(&args), StartsWith("invalid: mtp_norm: out: "));
}

TEST_F(Ops, MtpProject) {
  const Operation<onepass_mtp_project_args> call{onepass_mtp_project_query, onepass_mtp_project};
  onepass_mtp_project_args args{.struct_size = sizeof(args),
                                .embeddings = bf16({1, 8}, {2}),
                                .hidden = bf16({1, 8}, {-4}),
                                .embedding_weight = bf16({8}, {3}),
                                .hidden_weight = bf16({8}, {5}),
                                .weight = bf16({8, 16}, runs(8, {1, 0, 2, 1})),
                                .out = bf16({1, 8})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), cycles(4, {8 * 3, 8 * (2 * 3 - 5)}));

  args.embeddings = args.hidden = bf16({ONEPASS_MTP_PROJECT_MAX_TOKENS + 1, 8});
  args.out = bf16({ONEPASS_MTP_PROJECT_MAX_TOKENS + 1, 8});
  EXPECT_THAT(call(&args), StartsWith("unsupported: mtp_project: embeddings: "));
}

TEST_F(Ops, Swiglu) {
  const Operation<onepass_swiglu_args> call{onepass_swiglu_query, onepass_swiglu};
  onepass_swiglu_args args{.struct_size = sizeof(args),
                           .gate_up = bf16({1, 128}, {32}),  // So large that silu(g) = g.
                           .up = bf16({1, 128}, {28, -14}),
                           .out = tensor(ONEPASS_FLOAT8_E4M3, {1, 128}),
                           .scales = tensor(ONEPASS_FLOAT32, {1, 1})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.scales), Values{32 * 28 / 448.0F});
  EXPECT_EQ(values_of(args.out), cycles(64, {0x7E, 0xF6}));  // 448 and -224.

  args.limit = -1;
  EXPECT_THAT(call(&args), StartsWith("invalid: swiglu: limit: "));
}

TEST_F(Ops, Fp8GateUp) {
  const Operation<onepass_fp8_gate_up_args> call{onepass_fp8_gate_up_query, onepass_fp8_gate_up};
  onepass_fp8_gate_up_args args{
      .struct_size = sizeof(args),
      .x = tensor(ONEPASS_FLOAT8_E4M3, {1, 128}, {kE4m3One}),
      .x_scales = tensor(ONEPASS_FLOAT32, {1, 1}, {1.0F / 128}),
      .gate_up_weight = tensor(ONEPASS_FLOAT8_E4M3, {256, 128}, {kE4m3One}),
      .gate_up_scales = tensor(ONEPASS_FLOAT32, {2, 1}, {32, -28}),  // The gate and the up value.
      .out = tensor(ONEPASS_FLOAT8_E4M3, {1, 128}),
      .scales = tensor(ONEPASS_FLOAT32, {1, 1})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.scales), Values{32 * 28 / 448.0F});
  EXPECT_EQ(values_of(args.out), Values(128, 0xFE));  // -448

  args.activation_dtype = ONEPASS_FLOAT32;
  EXPECT_THAT(call(&args), StartsWith("invalid: fp8_gate_up: activation_dtype: "));
}

TEST_F(Ops, Fp8Ffn) {
  const Operation<onepass_fp8_ffn_args> call{onepass_fp8_ffn_query, onepass_fp8_ffn};
  onepass_fp8_ffn_args args{.struct_size = sizeof(args),
                            .x = bf16({1, 128}, {7.0F / 128}),
                            .gate_up_weight = tensor(ONEPASS_FLOAT8_E4M3, {256, 128}, {kE4m3One}),
                            .gate_up_scales = tensor(ONEPASS_FLOAT32, {2, 1}, {4, 1}),
                            .down_weight = tensor(ONEPASS_FLOAT8_E4M3, {128, 128}, {kE4m3One}),
                            .down_scales = tensor(ONEPASS_FLOAT32, {1, 1}, {1.0F / 128}),
                            .out = bf16({1, 128})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), Values(128, 28 * 7));

  args.up_scales = tensor(ONEPASS_FLOAT32, {1, 1});  // Without their weights.
  EXPECT_THAT(call(&args), StartsWith("invalid: fp8_ffn: up_"));
}

TEST_F(Ops, Route) {
  const Operation<onepass_route_args> call{onepass_route_query, onepass_route};
  onepass_route_args args{.struct_size = sizeof(args),
                          .x = bf16({1, 8}, {1}),
                          .weight = bf16({4, 8}, runs(8, {0, -8, 8, 0})),  // Scores 1/2, 0, 1, 1/2.
                          .bias = tensor(ONEPASS_FLOAT32, {4}, {0, 0, 0, 1}),
                          .weights = tensor(ONEPASS_FLOAT32, {1, 2}),
                          .ids = tensor(ONEPASS_INT32, {1, 2}),
                          .k = 2,
                          .scale = 3};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.ids), (Values{3, 2}));
  EXPECT_THAT(values_of(args.weights), testing::Pointwise(testing::FloatEq(), Values{1, 2}));

  args.score = 3;
  EXPECT_THAT(call(&args), StartsWith("invalid: route: score: "));
}

TEST_F(Ops, Moe) {
  const Operation<onepass_moe_args> call{onepass_moe_query, onepass_moe};
  onepass_moe_args args{.struct_size = sizeof(args),
                        .x = bf16({1, 128}, {1.0F / 4}),
                        .weights = tensor(ONEPASS_FLOAT32, {1, 2}, {0.5F, 9}),
                        .ids = tensor(ONEPASS_INT32, {1, 2}, {0, -1}),
                        .experts = {.gate_up_weight = bf16({1, 256, 128}, {1}),
                                    .down_weight = bf16({1, 128, 128}, {1.0F / 128})},
                        .out = bf16({1, 128})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), Values(128, 32 * 32 * 0.5F));

  args.experts.down_scales = tensor(ONEPASS_FLOAT32, {1, 1, 1});
  EXPECT_THAT(call(&args), StartsWith("invalid: moe: down_scales: "));
}

TEST_F(Ops, GroupedFfn) {
  const Operation<onepass_grouped_ffn_args> call{onepass_grouped_ffn_query, onepass_grouped_ffn};
  constexpr float kTwoOnes = 0x22;  // In MXFP4.
  onepass_grouped_ffn_args args{
      .struct_size = sizeof(args),
      .x = bf16({1, 2, 128}, runs(128, {1.0F / 4, NAN})),
      .counts = tensor(ONEPASS_INT32, {1}, {1}),
      .experts = {.gate_up_weight = tensor(ONEPASS_UINT8, {1, 256, 64}, {kTwoOnes}),
                  .gate_up_scales = tensor(ONEPASS_UINT8, {1, 256, 4}, {127}),
                  .down_weight = tensor(ONEPASS_UINT8, {1, 128, 64}, {kTwoOnes}),
                  .down_scales = tensor(ONEPASS_UINT8, {1, 128, 4}, {127 - 7})},
      .out = bf16({1, 2, 128}, {5})};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), runs(128, {32 * 32, 5}));

  args.alignment = 2;
  EXPECT_THAT(call(&args), StartsWith("invalid: grouped_ffn: alignment: "));
}

TEST_F(Ops, KdaPrepare) {
  const Operation<onepass_kda_prepare_args> call{onepass_kda_prepare_query, onepass_kda_prepare};
  constexpr int kChannels = 3 * 128;
  onepass_kda_prepare_args args{.struct_size = sizeof(args),
                                .x = bf16({2, kChannels}, runs(kChannels, {4, 5})),
                                .weight = bf16({kChannels, 4}, {1, 2, 3, 4}),
                                .conv_states = bf16({1, kChannels, 3}, {1, 2, 3}),
                                .cu_seqlens = tensor(ONEPASS_INT32, {2}, {0, 2}),
                                .slots = tensor(ONEPASS_INT32, {1}, {0}),
                                .has_history = tensor(ONEPASS_BOOL, {1}, {1}),
                                .q = bf16({2, 1, 128}),
                                .k = bf16({2, 1, 128}),
                                .v = bf16({2, 1, 128})};
  ASSERT_EQ(call(&args), "ok");
  const Values unit_heads(256, round_to<BFloat16>(1 / std::sqrt(128.0F)));
  EXPECT_EQ(values_of(args.q), unit_heads);
  EXPECT_EQ(values_of(args.k), unit_heads);
  EXPECT_EQ(values_of(args.v), runs(128, {1 + 4 + 9 + 16, 2 + 6 + 12 + 20}));
  EXPECT_EQ(values_of(args.conv_states), cycles(kChannels, {3, 4, 5}));

  args.k = args.q;
  EXPECT_THAT(call(&args), StartsWith("invalid: kda_prepare: q: expected no overlap with k"));
}

TEST_F(Ops, Gqa) {
  const Operation<onepass_gqa_args> call{onepass_gqa_query, onepass_gqa};
  onepass_gqa_args args{.struct_size = sizeof(args),
                        .q = bf16({1, 1, 2, 64}, runs(64, {1, -1})),
                        .k = bf16({1, 1, 1, 64}, {1}),
                        .v = bf16({1, 1, 1, 64}, {8}),
                        .k_cache = bf16({1, 1, 3, 64}, runs(64, {0, 9, 9})),
                        .v_cache = bf16({1, 1, 3, 64}, runs(64, {4, 9, 9})),
                        .seq_lens = tensor(ONEPASS_INT32, {1}, {2}),
                        .out = bf16({1, 1, 2, 64}),
                        .scale = kLog3 / 64};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), runs(64, {7, 5}));
  EXPECT_EQ(values_of(args.k_cache), runs(64, {0, 1, 9}));
  EXPECT_EQ(values_of(args.v_cache), runs(64, {4, 8, 9}));

  args.window = -1;
  EXPECT_THAT(call(&args), StartsWith("invalid: gqa: window: "));
}

TEST_F(Ops, MaskedAttention) {
  const Operation<onepass_masked_attention_args> call{onepass_masked_attention_query,
                                                      onepass_masked_attention};
  onepass_masked_attention_args args{
      .struct_size = sizeof(args),
      .q = bf16({1, 1, 1, 64}, {1}),
      .k = bf16({1, 3, 1, 64}, {1}),
      .v = bf16({1, 3, 1, 64}, runs(64, {4, NAN, 8})),
      .mask = tensor(ONEPASS_FLOAT32, {1, 1, 3}, {0, -kInfinity, kLog3}),
      .out = bf16({1, 1, 1, 64}),
      .scale = 1};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), Values(64, 7));

  args.v = bf16({1, 3, 1, 32});
  EXPECT_THAT(call(&args), StartsWith("unsupported: masked_attention: v: "));
}

TEST_F(Ops, MaskToIndices) {
  const Operation<onepass_mask_to_indices_args> call{onepass_mask_to_indices_query,
                                                     onepass_mask_to_indices};
  onepass_mask_to_indices_args args{.struct_size = sizeof(args),
                                    .mask = bf16({2, 3}, {-kInfinity, 5, -kInfinity, 0, 0, 0}),
                                    .indices = tensor(ONEPASS_INT32, {2, 2}),
                                    .counts = tensor(ONEPASS_INT32, {2}),
                                    .group = 1};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.indices), (Values{1, -1, 0, 1}));
  EXPECT_EQ(values_of(args.counts), (Values{1, 3}));

  args.group = 0;
  EXPECT_THAT(call(&args), StartsWith("invalid: mask_to_indices: group: "));
}

TEST_F(Ops, SparseAttention) {
  const Operation<onepass_sparse_attention_args> call{onepass_sparse_attention_query,
                                                      onepass_sparse_attention};
  onepass_sparse_attention_args args{
      .struct_size = sizeof(args),
      .q = bf16({1, 1, 256}, {0}),
      .keys = {.k = bf16({1, 3, 1, 256}, runs(256, {4, NAN, 8})),
               .indices = tensor(ONEPASS_INT32, {1, 5}, {2, -1, 0, 2, 2})},
      .out = bf16({1, 1, 256}),
      .log_sum_exp = tensor(ONEPASS_FLOAT32, {1, 1}),
      .scale = 1};
  ASSERT_EQ(call(&args), "ok");
  EXPECT_EQ(values_of(args.out), Values(256, 7));
  EXPECT_FLOAT_EQ(values_of(args.log_sum_exp).at(0), std::log(4.0F));

  args.row_format = 4;
  EXPECT_THAT(call(&args), StartsWith("invalid: sparse_attention: row_format: "));
}

TEST_F(Ops, SparseAppend) {
  const Operation<onepass_sparse_append_args> call{onepass_sparse_append_query,
                                                   onepass_sparse_append};
  onepass_sparse_append_args args{.struct_size = sizeof(args),
                                  .rows = bf16({2, 512}, runs(512, {NAN, 896})),
                                  .cache = tensor(ONEPASS_UINT8, {1, 1, 528}),
                                  .slots = tensor(ONEPASS_INT32, {2}, {-1, 0}),
                                  .row_format = ONEPASS_ROWS_FP8_528};
  ASSERT_EQ(call(&args), "ok");
  const Values bytes = values_of(args.cache);
  EXPECT_EQ(Values(bytes.begin(), bytes.begin() + 512), Values(512, 0x7E));         // 448
  EXPECT_EQ(Values(bytes.begin() + 512, bytes.end()), cycles(4, {0, 0, 0, 0x40}));  // 2.0F

  args.row_format = ONEPASS_ROWS_FP8_656;
  EXPECT_THAT(call(&args), StartsWith("invalid: sparse_append: rows: "));
}

}  // namespace
}  // namespace onepass
