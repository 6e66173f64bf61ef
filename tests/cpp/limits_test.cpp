// The table of limits in docs/c-api.md: a call at each limit is accepted, and the next one refused.
#include <gmock/gmock.h>

#include "core/error.h"
#include "named_call.h"

namespace onepass {
namespace {

using testing::StartsWith;

constexpr int64_t power(int bits) { return int64_t{1} << bits; }

struct Limit {
  std::string_view size;
  int64_t most;
  int64_t step = 1;  // To the next size that nothing else forbids.
};

void expect_limit(std::string_view op, Form form, const Limit& limit, std::string_view refusal) {
  SCOPED_TRACE(concat(op, " with ", limit.size, " = ", limit.most));
  form[limit.size] = limit.most;
  EXPECT_EQ(NamedCall(op, form).query(), "ok");

  form[limit.size] += limit.step;
  NamedCall past(op, form);
  const std::string message = past.query();
  ASSERT_THAT(message, StartsWith(concat(op, ": ", refusal)));
  EXPECT_EQ(past.run(), message);
}

using Limits = StandInTest;

TEST_F(Limits, Axes) {
  NamedCall call("rms_norm", {});
  for (const TensorField& tensor : call.draft().tensors) {
    if (tensor.name != "x" && tensor.name != "out") continue;
    tensor.value->rank = ONEPASS_MAX_RANK;
    std::ranges::copy(std::array{1, 1, 1, 1, 1, 128}, tensor.value->shape);
    std::ranges::fill(tensor.value->strides, 1);
  }
  EXPECT_EQ(call.query(), "ok");
  ++call.draft().tensors[0].value->rank;
  EXPECT_EQ(call.query(), "rms_norm: x: expected at most 6 axes, got 7");
}

TEST_F(Limits, OfAnyTensor) {
  expect_limit("top_k", {}, {"k", power(30)}, "indices: expected sizes of at most 1073741824");
  expect_limit("rms_norm", {{"width", 1024}}, {"tokens", power(29)},
               "x: expected a span of at most 2^40 bytes");
  expect_limit("rms_norm", {{"width", 8}, {"batched", 1}}, {"tokens", power(29)},
               "x: expected at most 1073741824 rows");
  expect_limit("gqa", {{"heads", 4}}, {"tokens", power(28)}, "q: expected at most 1073741824 rows");
  expect_limit("gqa", {{"page_table", 1}, {"batch", 4}}, {"columns", power(28)},
               "page_table: expected at most 1073741824 rows");
}

TEST_F(Limits, Norms) {
  expect_limit("rms_norm", {}, {"width", 16384, 8}, "x: expected a width of at most 16384");
  for (const char* op : {"mtp_norm", "mtp_project"})
    expect_limit(op, {}, {"width", 16384, 8}, "embeddings: expected a width of at most 16384");
  expect_limit("mtp_project", {}, {"tokens", 64}, "embeddings: expected at most 64 tokens");
}

TEST_F(Limits, Linear) {
  expect_limit("linear", {}, {"tokens", 64}, "x: expected at most 64 tokens");
  expect_limit("linear", {{"batched", 1}, {"grouped", 1}}, {"tokens", 32},
               "x: expected at most 64 tokens");
  expect_limit("linear", {{"grouped", 1}, {"groups", 4}, {"depth", 8}}, {"outputs_0", power(28)},
               "weight_0: expected at most 1073741824 rows");
}

TEST_F(Limits, FeedForward) {
  expect_limit("swiglu", {{"width", 256}}, {"tokens", power(29)},
               "gate_up: expected at most 1073741824 groups");
  for (const char* op : {"fp8_gate_up", "fp8_ffn"}) {
    for (const char* wide : {"width", "depth"})
      expect_limit(op, {{wide, 256}}, {"tokens", power(29)},
                   "x: expected at most 1073741824 groups");
  }
}

TEST_F(Limits, RoutedExperts) {
  expect_limit("route", {}, {"experts", 1024}, "weight: expected at most 1024 experts");
  expect_limit("route", {{"experts", 64}}, {"top_k", 32}, "k: expected at most 32");
  expect_limit("route", {{"experts", 192}}, {"groups", 32, 16}, "groups: expected at most 32");
  for (const char* op : {"moe", "grouped_ffn"})
    expect_limit(op, {}, {"experts", 1024}, "gate_up_weight: expected at most 1024 experts");
  expect_limit("moe", {}, {"top_k", 32}, "ids: expected at most 32 routes");
}

// GLM-5.3 Flash, whole and on one rank of eight.
TEST_F(Limits, TheExpertsWorkspaceAtAnyNumberOfTokens) {
  for (const int64_t format : {ONEPASS_BFLOAT16, ONEPASS_FLOAT8_E4M3, ONEPASS_UINT8}) {
    for (const int64_t width : {256, 2048}) {
      for (const int64_t tokens : {8192, 81920, 1 << 22}) {
        SCOPED_TRACE(concat(tokens, " tokens, width ", width, ", format ", format));
        Form form{{"tokens", tokens}, {"experts", 288}, {"depth", 4096}, {"width", width}};
        form["format"] = format;
        NamedCall grouped("grouped_ffn", form);
        form["top_k"] = 8;
        NamedCall routed("moe", form);
        for (NamedCall* call : {&grouped, &routed}) {
          ASSERT_EQ(call->query(), "ok");
          EXPECT_LE(call->needs.workspace_bytes, 480 << 20);
        }
      }
    }
  }
}

TEST_F(Limits, Delta) {
  expect_limit("kda_prepare", {{"heads", 2}}, {"sequences", power(28)},
               "slots: expected at most 268435456 sequences of 4 heads");
  for (const char* op : {"delta_mixer", "delta_step"}) {
    expect_limit(op, {}, {"heads", 65536}, "v: expected at most 65536 heads");
    expect_limit(op, {{"heads", 4}}, {"sequences", power(28)},
                 "slots: expected at most 268435456 sequences of 4 heads");
  }
  expect_limit("delta_step", {}, {"tokens_each", 8}, "slots: expected 1 to 8 columns");
  expect_limit("delta_step", {{"draft_states", 1}}, {"tokens_each", 8},
               "draft_states: expected 1 to 8 tokens a row");
  expect_limit("delta_step", {{"conv_weight", 1}}, {"heads", 8}, "v: expected at most 8 heads");
}

TEST_F(Limits, Attention) {
  for (const int64_t size : {256, 512})
    expect_limit("gqa", {}, {"head_size", size, 8}, "q: expected a head size");
  expect_limit("gqa", {{"past_k", 1}, {"batch", 4}}, {"slots", power(28)},
               "k_cache: expected at most 1073741824 rows");
  for (const char* op : {"masked_attention", "mask_to_indices"}) {
    expect_limit(op, {{"broadcast", 1}, {"tokens", power(20)}}, {"keys", power(20)},
                 "mask: expected at most 2^40 elements");
  }
  expect_limit("sparse_attention", {{"broadcast", 1}}, {"pages", power(30) - 1},
               "k: expected fewer than 2^31 rows");
  expect_limit("sparse_append", {{"head_size", 8}}, {"pages", power(30) - 1},
               "cache: expected fewer than 2^31 rows");
  expect_limit("sparse_attention", {{"extra_k", 1}, {"indices", power(29)}},
               {"extra_indices", power(29)}, "extra_indices: expected at most 1073741824 columns");
  expect_limit("sparse_append", {}, {"head_size", 8192, 8},
               "rows: expected a width of at most 8192");
  expect_limit("sparse_append", {{"norm_weight", 1}}, {"head_size", 768, 8},
               "rows: expected at most 768 channels with norm_weight");
}

TEST_F(Limits, Selection) {
  expect_limit("top_k", {}, {"keys", power(22)}, "scores: expected at most 4194304 columns");
  expect_limit("top_k", {{"broadcast", 1}, {"keys", power(22)}}, {"tokens", power(18)},
               "scores: expected at most 2^40 elements");
  for (const char* op : {"select_keys", "select_append"}) {
    expect_limit(op, {}, {"keys", power(22)}, "cache: expected room for at most 4194304 keys");
    expect_limit(op, {}, {"pool_size", 128}, "pool_size: expected 1 to 128");
  }
  expect_limit("select_keys", {}, {"k", power(22)}, "k: expected 1 to 4194304");
  expect_limit("select_keys", {}, {"heads", 128}, "q: expected 1 to 128 heads");
}

TEST_F(Limits, HyperConnections) {
  expect_limit("hyper_connection", {}, {"width", 8192, 8},
               "streams: expected a width of at most 8192");
  expect_limit("hyper_connection", {}, {"rounds", 1000}, "sinkhorn_rounds: expected 1 to 1000");
  stand_in().largest_cluster = 8;
  expect_limit("hyper_connection", {{"width", 8192}}, {"tokens", power(17)},
               "streams: expected at most 131072 tokens of this width on a GPU without clusters");
}

// These have no limit of their own, but would need 2^31 blocks.
TEST_F(Limits, TheSpanOfAnOutputBoundsAGrid) {
  const Form rows{{"broadcast", 1}, {"tokens", power(30)}, {"width", 8192}};
  for (const char* op : {"mtp_norm", "hyper_connection"})
    EXPECT_THAT(NamedCall(op, rows).query(), StartsWith(concat(op, ": out: expected a span")));
  EXPECT_THAT(
      NamedCall("kda_prepare", {{"broadcast", 1}, {"tokens", power(30)}, {"heads", 128}}).query(),
      StartsWith("kda_prepare: v: expected a span"));
}

}  // namespace
}  // namespace onepass
