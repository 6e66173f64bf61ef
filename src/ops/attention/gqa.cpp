#include "ops/attention/gqa.h"

#include "onepass/attention.h"
#include "ops/entry.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

RotaryTables check_rotary(const Tensor& cos, const Tensor& sin, const Tensor& q, bool interleaved) {
  if (!cos && !sin) return {};
  if (!cos || !sin) reject(cos ? "sin" : "cos", "a table, since the other is given", "none");
  cos.expect_dtype({q.dtype(), ONEPASS_FLOAT32}).expect_shape({kAny, kAny});
  const int pairs = cos.checked_width(8, q.size(3) / 2);
  if (cos.size(0) == 0) reject("cos", "at least 1 row", 0);
  cos.expect_rows_aligned_to(16);
  sin.expect_dtype({cos.dtype()}).expect_shape(cos.shape()).expect_rows_aligned_to(16);
  return {.cos = cos.reals(),
          .sin = sin.reals(),
          .cos_stride = cos.stride(0),
          .sin_stride = sin.stride(0),
          .rows = cos.count(0),
          .pairs = pairs,
          .interleaved = interleaved};
}

class Gqa {
 public:
  Gqa(const onepass_gqa_args& args, Call& call) {
    const Tensor q = call.required("q", args.q);
    const Tensor k = call.required("k", args.k);
    const Tensor v = call.required("v", args.v);
    const Tensor k_cache = call.required("k_cache", args.k_cache, Access::kWrite);
    const Tensor v_cache = call.required("v_cache", args.v_cache, Access::kWrite);
    seq_lens_ = call.required("seq_lens", args.seq_lens);
    const Tensor cos = call.optional("cos", args.cos);
    const Tensor sin = call.optional("sin", args.sin);
    positions_ = call.optional("positions", args.positions);
    const Tensor sinks = call.optional("sinks", args.sinks);
    const Tensor out = call.required("out", args.out, Access::kWrite);

    const AttentionParams attention =
        check_attention({q, k, v, sinks, out, args.scale, args.softcap},
                        {{64, 64}, {96, 96}, {128, 128}, {256, 256}});
    k.expect_shape({attention.batch, attention.queries, attention.kv_heads, attention.sizes.key});
    k_cache.expect_shape({attention.batch, attention.kv_heads, kAny, attention.sizes.key});
    v_cache.expect_shape(k_cache.shape());
    for (const Tensor& cache : {k_cache, v_cache}) {
      cache.expect_dtype({q.dtype()}).expect_rows_aligned_to(16);
    }
    seq_lens_.expect_index_dtype().expect_shape({attention.batch});
    positions_.expect_index_dtype().expect_shape({attention.batch, attention.queries});
    const RotaryTables rotary = check_rotary(cos, sin, q, args.interleaved);
    if (positions_ && !rotary) reject("cos", "a table, since positions are given", "none");
    if (args.window < 0) reject("window", "a positive number", args.window);

    const int capacity = k_cache.count(2);
    const int max_length = rotary && !positions_ ? std::min(capacity, rotary.rows) : capacity;
    params_ = {.attention = attention,
               .k = k.strided(),
               .v = v.strided(),
               .k_cache = k_cache.strided(),
               .v_cache = v_cache.strided(),
               .seq_lens = seq_lens_.integers(),
               .positions = positions_.integers(),
               .rotary = rotary,
               .max_length = max_length,
               .length_offset = args.length_offset,
               .window = args.window == 0 ? max_length : std::min(args.window, max_length)};
  }

  [[nodiscard]] bool empty() const { return params_.attention.empty(); }
  void run_cpu() const { gqa_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    const int64_t offset = params_.length_offset;
    checker.expect_between(seq_lens_, -offset, params_.max_length - offset);
    checker.expect_between(positions_, 0, params_.rotary.rows - 1);
  }

  [[nodiscard]] SplitPlan plan(const Gpu& gpu) const {
    const AttentionParams& attention = params_.attention;
    const int keys_per_round = FewRowsLayout{.sizes = attention.sizes}.teams() * kTileKeys;
    return plan_few_rows(attention,
                         {.key_sets = attention.batch * attention.kv_heads,
                          .rows_per_set = attention.queries * attention.group,
                          .max_splits = std::max(ceil_div(params_.window, keys_per_round), 1),
                          .source_bytes = sizeof(TileBarriers),
                          .values_in_keys = false},
                         gpu);
  }

  void run_cuda(const SplitPlan& plan, const onepass_context& context) const {
    if (!params_.appends_in_place()) gqa_append_cuda(params_, context.stream);
    gqa_attend_cuda(params_, plan, context);
  }

 private:
  GqaParams params_{};
  Tensor seq_lens_;
  Tensor positions_;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_gqa_query(const onepass_gqa_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::Gqa>("gqa", args, needs);
}

onepass_status onepass_gqa(const onepass_gqa_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::Gqa>("gqa", args, context);
}
