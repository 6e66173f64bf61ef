#include "ops/attention/sparse/sparse_attention.h"
#include "ops/common/bad_index.h"

#include <array>
#include <vector>

#include "onepass/attention.h"
#include "ops/attention/sparse/sparse_plan.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

constexpr auto kRules = std::to_array<ValueRule>({
    {"sparse_attention", "indices", "-1 or a row of k"},
    {"sparse_attention", "extra_indices", "-1 or a row of extra_k"},
    {"sparse_attention", "lengths", "from 0 to the width of indices"},
    {"sparse_attention", "extra_lengths", "from 0 to the width of extra_indices"},
});

struct ListTensors {
  Tensor k;
  Tensor v;
  Tensor indices;
  Tensor lengths;
};

ListTensors main_list(const onepass_key_list& list, Call& call) {
  return {call.required("k", list.k), call.optional("v", list.v),
          call.required("indices", list.indices), call.optional("lengths", list.lengths)};
}

ListTensors extra_list(const onepass_key_list& list, Call& call) {
  const auto given = [](const onepass_tensor& tensor) { return tensor.dtype != ONEPASS_ABSENT; };
  if (!given(list.k) && !given(list.v) && !given(list.indices) && !given(list.lengths)) return {};
  return {call.required("extra_k", list.k), call.optional("extra_v", list.v),
          call.required("extra_indices", list.indices),
          call.optional("extra_lengths", list.lengths)};
}

// Returns the bytes from a key to its value.
int64_t check_values_beside(const Tensor& v, const Tensor& k, int value_size) {
  v.expect_dtype({k.dtype()}).expect_rows_like(k, value_size).expect_rows_aligned_to(16);
  if (v.empty()) return 0;
  for (int axis = 0; axis + 1 < k.rank(); ++axis) {
    if (k.size(axis) == 1 || v.stride(axis) == k.stride(axis)) continue;
    reject(v.name(), concat("the strides of ", k.name(), ", ", list_text(k.strides())),
           list_text(v.strides()));
  }
  return reinterpret_cast<intptr_t>(v.data()) - reinterpret_cast<intptr_t>(k.data());
}

KeyList check_list(const ListTensors& list, const PagedRows& rows,
                   const AttentionParams& attention) {
  const auto& [k, v, indices, lengths] = list;
  const int64_t value_offset = check_values_beside(v, k, attention.sizes.value);
  indices.expect_dtype({ONEPASS_INT32})
      .expect_shape({attention.queries, kAny})
      .expect_contiguous_rows();
  lengths.expect_index_dtype().expect_shape({attention.queries});
  return {.rows = rows,
          .value_offset = value_offset,
          .indices = static_cast<const int32_t*>(indices.data()),
          .index_stride = indices.stride(0),
          .lengths = lengths.integers(),
          .width = indices.count(1)};
}

// Engines keep latent caches as [pages, P, Dk], which would otherwise pass for P KV heads.
void check_head_axis(const Tensor& k) {
  if (k.rank() != 3 || k.size(1) == 1 || k.size(2) < kMaxValueSize) return;
  reject(k.name(), "[pages, P, Hkv, Dk] or [rows, 1, Dk] for latent rows", list_text(k.shape()));
}

// [query, head] as [batch, query, head].
Strided as_one_batch(const Tensor& tensor) {
  return {.data = tensor.data(), .strides = {0, tensor.stride(0), tensor.stride(1)}};
}

// Entries beyond a list's length may hold anything.
void check_entries(const ListTensors& tensors, const KeyList& list, const ValueChecker& checker) {
  const std::vector<int64_t> lengths = checker.read(tensors.lengths);
  const std::vector<int64_t> entries = checker.read(tensors.indices);
  for (int64_t i = 0; i < std::ssize(entries); ++i) {
    const int64_t query = i / list.width;
    const int64_t place = i % list.width;
    if (!lengths.empty() && place >= lengths[query]) continue;
    if (entries[i] == -1 || entries[i] == kBadIndex || list.rows.contains(entries[i])) continue;
    reject(concat(tensors.indices.name(), "[", query, ", ", place, "]"),
           concat("-1 to ", list.rows.count - 1), entries[i]);
  }
}

class SparseAttention {
 public:
  SparseAttention(const onepass_sparse_attention_args& args, Call& call) {
    const Tensor q = call.required("q", args.q);
    lists_ = {main_list(args.keys, call), extra_list(args.extra_keys, call)};
    const auto& [keys, extra] = lists_;
    const Tensor sinks = call.optional("sinks", args.sinks);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const Tensor log_sum_exp = call.optional("log_sum_exp", args.log_sum_exp, Access::kWrite);
    const Tensor max_scores = call.optional("max_scores", args.max_scores, Access::kWrite);

    q.expect_activation_dtype().expect_shape({kAny, kAny, kAny}).expect_rows_aligned_to(16);
    q.expect_countable_rows();
    const int queries = q.count(0);
    const int heads = q.count(1);
    const onepass_row_format format = check_row_format(args.row_format, q);
    check_head_axis(keys.k);
    const PagedRows rows = check_cache(keys.k, format, q, kAny);
    const int kv_heads = keys.k.count(-2);
    const int group = check_group(heads, kv_heads);

    if (keys.v && format != ONEPASS_ROWS_PLAIN) reject("v", "none with FP8 rows", "a tensor");
    const HeadSizes sizes{
        .key = q.count(2),
        .value = keys.v ? keys.v.checked_width(1) : std::min(q.count(2), kMaxValueSize)};
    check_head_sizes(sizes, {{256, 256}, {512, 512}, {576, 512}});
    const FloatArray checked_sinks = check_sinks(sinks, q.dtype(), heads);
    out.expect_dtype({q.dtype()}).expect_rows_like(q, sizes.value).expect_rows_aligned_to(16);
    for (const Tensor& statistic : {log_sum_exp, max_scores}) {
      statistic.expect_dtype({ONEPASS_FLOAT32}).expect_shape({queries, heads});
    }
    require_finite("scale", args.scale);

    const AttentionParams attention{.q = as_one_batch(q),
                                    .out = as_one_batch(out),
                                    .sinks = checked_sinks,
                                    .batch = 1,
                                    .queries = queries,
                                    .kv_heads = kv_heads,
                                    .group = group,
                                    .sizes = sizes,
                                    .scale = args.scale,
                                    .softcap = 0,
                                    .dtype = q.dtype()};
    params_ = {.attention = attention,
               .lists = {check_list(keys, rows, attention)},
               .log_sum_exp = log_sum_exp.strided(),
               .max_scores = max_scores.strided(),
               .format = format,
               .skip_outside = args.skip_outside};
    if (extra.k) {
      if (keys.v && !extra.v) reject("extra_v", "a tensor, as v is given", "none");
      if (!keys.v && extra.v) reject("extra_v", "none, as v is not given", "a tensor");
      params_.lists[1] = check_list(extra, check_cache(extra.k, format, q, kv_heads), attention);
      const int64_t entries = keys.indices.size(1) + extra.indices.size(1);
      if (entries > kMaxCount)
        reject("extra_indices", concat("at most ", kMaxCount, " columns with indices"), entries);
    }
    params_.values_in_keys =
        params_.lists[0].value_offset == 0 && params_.lists[1].value_offset == 0;
  }

  void check_values(const ValueChecker& checker) const {
    if (empty()) return;
    for (size_t i = 0; i < lists_.size(); ++i) {
      checker.expect_between(lists_[i].lengths, 0, params_.lists[i].width);
      if (!params_.skip_outside) check_entries(lists_[i], params_.lists[i], checker);
    }
  }

  [[nodiscard]] bool empty() const { return params_.attention.empty(); }
  void run_cpu() const { sparse_attention_cpu(params_); }

  [[nodiscard]] SparsePlan plan(const Gpu& gpu) const {
    return plan_sparse_attention(params_, gpu);
  }

  void run_cuda(const SparsePlan& plan, const onepass_context& context) const {
    SparseAttentionParams params = params_;
    params.log = BadValueLog(kRules);
    sparse_attention_cuda(params, plan, context);
  }

 private:
  std::array<ListTensors, 2> lists_;
  SparseAttentionParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_sparse_attention_query(const onepass_sparse_attention_args* args,
                                              onepass_needs* needs) {
  return onepass::query_op<onepass::SparseAttention>("sparse_attention", args, needs);
}

onepass_status onepass_sparse_attention(const onepass_sparse_attention_args* args,
                                        const onepass_context* context) {
  return onepass::run_op<onepass::SparseAttention>("sparse_attention", args, context);
}
