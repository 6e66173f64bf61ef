#include "ops/attention/gqa/gqa.h"

#include <array>
#include <vector>

#include "core/overlap.h"
#include "onepass/attention.h"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/gqa/gqa_values.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

void expect_pair(const Tensor& first, const Tensor& second, std::string_view kind = "a tensor") {
  if (static_cast<bool>(first) == static_cast<bool>(second)) return;
  reject(first ? second.name() : first.name(), concat(kind, ", since the other is given"), "none");
}

void expect_none(const Tensor& tensor, std::string_view reason) {
  if (tensor) reject(tensor.name(), concat("none ", reason), "a tensor");
}

int check_head_size(const Tensor& q) {
  const int size = q.count(-1);
  if (size != kMaxValueSize && (size == 0 || size % 8 != 0 || size > kMaxValueSize / 2)) {
    reject("q", "a head size that is a multiple of 8 up to 256, or 512", size, ONEPASS_UNSUPPORTED);
  }
  return size;
}

RotaryTables check_rotary(const Tensor& cos, const Tensor& sin, const Tensor& q, bool interleaved) {
  expect_pair(cos, sin, "a table");
  if (!cos) return {};
  cos.expect_dtype({q.dtype(), ONEPASS_FLOAT32}).expect_shape({kAny, kAny});
  const int pairs = cos.checked_width(8, q.size(-1) / 2);
  if (cos.size(0) == 0) reject("cos", "at least 1 row", 0);
  cos.expect_rows_aligned_to(16);
  sin.expect_dtype({cos.dtype()}).expect_shape(cos.shape()).expect_rows_aligned_to(16);
  return {.cos = cos.float_array(),
          .sin = sin.float_array(),
          .cos_stride = cos.stride(0),
          .sin_stride = sin.stride(0),
          .rows = cos.count(0),
          .pairs = pairs,
          .interleaved = interleaved};
}

// The axes that count tokens: [B, S], or [T] in a packed batch.
class TokenAxes {
 public:
  TokenAxes(const Tensor& q, bool packed) : packed_(packed) {
    q.expect_shape(std::vector(packed ? 3 : 4, kAny)).expect_countable_rows();
    sizes_.assign(q.shape().begin(), q.shape().end() - 2);
  }

  [[nodiscard]] int tokens() const { return static_cast<int>(sizes_.back()); }

  [[nodiscard]] std::vector<int64_t> followed_by(std::initializer_list<int64_t> rest) const {
    std::vector<int64_t> shape = sizes_;
    shape.insert(shape.end(), rest);
    return shape;
  }

  // As [batch, token, head].
  [[nodiscard]] Strided view(Strided tensor) const {
    if (packed_) tensor.strides = {0, tensor.strides[0], tensor.strides[1]};
    return tensor;
  }

 private:
  bool packed_;
  std::vector<int64_t> sizes_;
};

class Gqa {
 public:
  Gqa(const onepass_gqa_args& args, Call& call)
      : q_(call.required("q", args.q)),
        cu_seqlens_(call.optional("cu_seqlens", args.cu_seqlens)),
        axes_(q_, static_cast<bool>(cu_seqlens_)) {
    const auto given = [](const onepass_tensor& tensor) { return tensor.dtype != ONEPASS_ABSENT; };
    params_.has = {.new_keys = given(args.k),
                   .packed = given(args.cu_seqlens),
                   .q_lens = given(args.q_lens),
                   .first_slots = given(args.first_slots),
                   .positions = given(args.positions),
                   .norms = given(args.q_norm_weight) || given(args.k_norm_weight),
                   .bias = given(args.bias),
                   .log_sum_exp = given(args.log_sum_exp)};
    check_queries(args, call);
    check_requests(args, call);
    check_keys(args, call);
    check_transforms(args, call);
    check_scores(args, call);
  }

  [[nodiscard]] bool empty() const { return q_.empty() && !params_.past.is_separate; }
  void run_cpu() const { gqa_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    if (params_.attention.empty()) return;
    checker.read_offsets(cu_seqlens_, params_.offsets.tokens, params_.attention.queries);
    GqaParams host = params_;
    std::array<std::vector<int64_t>, 6> copies;
    host.seq_lens = checker.host_view(seq_lens_, copies[0]);
    host.q_lens = checker.host_view(q_lens_, copies[1]);
    host.first_slots = checker.host_view(first_slots_, copies[2]);
    host.offsets.cu_seqlens = checker.host_view(cu_seqlens_, copies[3]);
    host.positions = checker.host_view(positions_, copies[4]);
    host.cache.page_table = checker.host_view(page_table_, copies[5]);
    refuse_bad_values(host);
  }

  [[nodiscard]] GqaPlan plan(const Gpu& gpu) const { return plan_gqa(params_, gpu); }

  void run_cuda(const GqaPlan& plan, const onepass_context& context) const {
    GqaParams params = params_;
    params.log = BadValueLog(gqa_rules());
    gqa_cuda(params, plan, context);
  }

 private:
  void check_queries(const onepass_gqa_args& args, Call& call) {
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const Tensor log_sum_exp = call.optional("log_sum_exp", args.log_sum_exp, Access::kWrite);
    const int size = check_head_size(q_.expect_activation_dtype());
    q_.expect_rows_aligned_to(16);
    out.expect_shape(q_.shape()).expect_dtype({q_.dtype()}).expect_rows_aligned_to(16);
    log_sum_exp.expect_dtype({ONEPASS_FLOAT32}).expect_shape(axes_.followed_by({q_.size(-2)}));
    cu_seqlens_.expect_index_dtype().expect_shape({kAny});
    if (cu_seqlens_ && cu_seqlens_.empty()) reject("cu_seqlens", "at least 1 element", 0);

    params_.attention = {.q = axes_.view(q_.strided()),
                         .out = axes_.view(out.strided()),
                         .batch = cu_seqlens_ ? cu_seqlens_.count(0) - 1 : q_.count(0),
                         .queries = axes_.tokens(),
                         .sizes = {size, size},
                         .dtype = q_.dtype()};
    params_.log_sum_exp = axes_.view(log_sum_exp.strided());
  }

  void check_requests(const onepass_gqa_args& args, Call& call) {
    const int batch = params_.attention.batch;
    seq_lens_ = call.optional("seq_lens", args.seq_lens);
    q_lens_ = call.optional("q_lens", args.q_lens);
    first_slots_ = call.optional("first_slots", args.first_slots);
    for (const Tensor& each : {seq_lens_, q_lens_, first_slots_}) {
      each.expect_index_dtype().expect_shape({batch});
    }
    if (!seq_lens_ && params_.has.new_keys)
      reject("seq_lens", "a tensor, since k is given", "none");
    if (!seq_lens_ && args.length_offset != 0) {
      reject("length_offset", "0 without seq_lens", args.length_offset);
    }
    params_.seq_lens = seq_lens_.integers();
    params_.q_lens = q_lens_.integers();
    params_.first_slots = first_slots_.integers();
    params_.offsets = {cu_seqlens_.integers(), axes_.tokens(), batch};
    params_.length_offset = args.length_offset;

    if (args.max_tokens < 0) reject("max_tokens", "a positive number", args.max_tokens);
    if (args.max_tokens == 0) return;
    if (!cu_seqlens_) reject("max_tokens", "none without cu_seqlens", args.max_tokens);
    params_.attention.queries = std::min(args.max_tokens, axes_.tokens());
  }

  void check_keys(const onepass_gqa_args& args, Call& call) {
    const Tensor k = call.optional("k", args.k);
    const Tensor v = call.optional("v", args.v);
    const Tensor past_k = call.optional("past_k", args.past_k);
    const Tensor past_v = call.optional("past_v", args.past_v);
    const Access access = k || past_k ? Access::kWrite : Access::kRead;
    const Tensor k_cache = call.required("k_cache", args.k_cache, access);
    const Tensor v_cache = call.required("v_cache", args.v_cache, access);
    page_table_ = call.optional("page_table", args.page_table);
    const Tensor k_scale = call.optional("k_scale", args.k_scale);
    const Tensor v_scale = call.optional("v_scale", args.v_scale);

    AttentionParams& attention = params_.attention;
    params_.cache = check_kv_cache({k_cache, v_cache, page_table_, k_scale, v_scale}, q_,
                                   attention.batch, static_cast<bool>(first_slots_));
    attention.kv_heads = k_cache.count(1);
    attention.group = check_group(q_.count(-2), attention.kv_heads, "k_cache");
    params_.max_length = params_.max_past = params_.cache.capacity;

    expect_pair(k, v);
    for (const Tensor& each : {k, v}) {
      each.expect_shape(axes_.followed_by({attention.kv_heads, attention.sizes.key}))
          .expect_dtype({q_.dtype()})
          .expect_rows_aligned_to(16);
    }
    params_.k = axes_.view(k.strided());
    params_.v = axes_.view(v.strided());

    expect_pair(past_k, past_v);
    if (past_k) check_past({past_k, past_v}, {k_cache, v_cache}, call);
  }

  void check_past(const std::array<Tensor, 2>& past, const std::array<Tensor, 2>& caches,
                  Call& call) {
    expect_none(page_table_, "with a separate past");
    const auto& [k, v] = past;
    const Tensor& cache = caches[0];
    k.expect_shape({cache.size(0), cache.size(1), kAny, cache.size(3)});
    if (k.size(2) > cache.size(2)) {
      reject("past_k", concat("at most k_cache's ", cache.size(2), " slots"), k.size(2));
    }
    for (const Tensor& each : past) {
      each.expect_shape(k.shape()).expect_dtype({cache.dtype()}).expect_rows_aligned_to(16);
    }
    call.allow_in_place(caches[0], k);
    call.allow_in_place(caches[1], v);
    const bool is_shared = same_view(caches[0], k) && same_view(caches[1], v);
    if (!is_shared) cache.expect_countable_rows();
    params_.past = {.k = k.byte_strided(),
                    .v = v.byte_strided(),
                    .capacity = k.count(2),
                    .is_separate = !is_shared && !cache.empty()};

    // The zeros that follow the past are no keys.
    params_.max_past = k.count(2);
    if (!params_.has.new_keys) limit_lengths(k, k.count(2), " slots");
  }

  void check_transforms(const onepass_gqa_args& args, Call& call) {
    const Tensor q_weight = call.optional("q_norm_weight", args.q_norm_weight);
    const Tensor k_weight = call.optional("k_norm_weight", args.k_norm_weight);
    const int size = params_.attention.sizes.key;
    if (!params_.has.new_keys) expect_none(k_weight, "without k");
    for (const Tensor& weight : {q_weight, k_weight}) {
      weight.expect_dtype({q_.dtype(), ONEPASS_FLOAT32})
          .expect_shape({size})
          .expect_rows_aligned_to(16);
    }
    require_not_negative("norm_eps", args.norm_eps);
    params_.q_norm_weight = q_weight.float_array();
    params_.k_norm_weight = k_weight.float_array();
    params_.norm = {.width = size,
                    .inverse_width = 1.0F / static_cast<float>(size),
                    .eps = args.norm_eps,
                    .weight_offset = -0.0F};

    const Tensor cos = call.optional("cos", args.cos);
    const Tensor sin = call.optional("sin", args.sin);
    positions_ = call.optional("positions", args.positions);
    params_.rotary = check_rotary(cos, sin, q_, args.interleaved);
    positions_.expect_index_dtype().expect_shape(axes_.followed_by({}));
    if (positions_ && !cos) reject("cos", "a table, since positions are given", "none");
    params_.positions = positions_.integers();
    if (cos && !positions_) limit_lengths(cos, params_.rotary.rows, " rows");
  }

  void limit_lengths(const Tensor& tensor, int most, std::string_view unit) {
    if (!seq_lens_ && most < params_.max_length) {
      reject(tensor.name(), concat("the cache's ", params_.max_length, unit, ", without seq_lens"),
             most);
    }
    params_.max_length = std::min(params_.max_length, most);
  }

  // Comes last, since the window depends on all that limits a length.
  void check_scores(const onepass_gqa_args& args, Call& call) {
    AttentionParams& attention = params_.attention;
    attention.sinks = check_sinks(call.optional("sinks", args.sinks), q_.dtype(), q_.count(-2));
    require_finite("scale", args.scale);
    require_not_negative("softcap", args.softcap);
    attention.scale = args.scale;
    attention.softcap = args.softcap;
    attention.smooth_softmax = args.smooth_softmax;
    if (const Tensor bias = call.optional("bias", args.bias)) check_bias(bias);

    if (args.window < 0) reject("window", "a positive number", args.window);
    if (args.lookahead < 0) reject("lookahead", "at least 0", args.lookahead);
    params_.window = std::min(args.window == 0 ? INT32_MAX : args.window, params_.max_length);
    params_.lookahead = std::min(args.lookahead, std::max(attention.queries - 1, 0));
  }

  // Its heads come before its tokens, as in other libraries.
  void check_bias(const Tensor& bias) {
    std::vector<int64_t> shape = axes_.followed_by({q_.size(-2), kAny});
    const size_t heads_axis = shape.size() - 3;
    std::swap(shape[heads_axis], shape[heads_axis + 1]);
    Strided view = bias.byte_strided();
    for (int axis = 0; bias.rank() == q_.rank() && axis + 1 < bias.rank(); ++axis) {
      if (bias.size(axis) == 1) shape.at(axis) = 1, view.strides.at(axis) = 0;
    }
    bias.expect_dtype({q_.dtype(), ONEPASS_FLOAT32}).expect_shape(shape).expect_contiguous_rows();
    std::swap(view.strides.at(heads_axis), view.strides.at(heads_axis + 1));
    params_.bias = axes_.view(view);
    params_.bias_dtype = bias.dtype();
    limit_lengths(bias, bias.count(-1), " columns");
  }

  Tensor q_;
  Tensor cu_seqlens_;
  TokenAxes axes_;
  Tensor seq_lens_;
  Tensor q_lens_;
  Tensor first_slots_;
  Tensor page_table_;
  Tensor positions_;
  GqaParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_gqa_query(const onepass_gqa_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::Gqa>("gqa", args, needs);
}

onepass_status onepass_gqa(const onepass_gqa_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::Gqa>("gqa", args, context);
}
