#include "onepass/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "bridge.h"

namespace onepass::torch_bridge {
namespace {

double default_scale(const Tensor& q) {
  return q.dim() == 0 ? 1 : 1 / std::sqrt(static_cast<double>(q.size(q.dim() - 1)));
}

onepass_row_format row_format_named(const OpCall& call, const std::optional<std::string>& name) {
  if (!name) return ONEPASS_ROWS_PLAIN;
  if (*name == "fp8_656") return ONEPASS_ROWS_FP8_656;
  if (*name == "fp8_584") return ONEPASS_ROWS_FP8_584;
  if (*name == "fp8_528") return ONEPASS_ROWS_FP8_528;
  call.reject("row_format", "None, 'fp8_656', 'fp8_584' or 'fp8_528'", "'" + *name + "'");
}

// The schemas `gqa` and `gqa_read` differ only in whether they declare the caches as written.
template <bool kWrites>
void gqa(const Tensor& q, const OptionalTensor& k, const OptionalTensor& v, const Tensor& k_cache,
         const Tensor& v_cache, const OptionalTensor& seq_lens, const OptionalTensor& q_lens,
         const OptionalTensor& first_slots, const OptionalTensor& cu_seqlens,
         const OptionalTensor& page_table, const OptionalTensor& past_k,
         const OptionalTensor& past_v, const OptionalTensor& k_scale, const OptionalTensor& v_scale,
         const OptionalTensor& q_norm_weight, const OptionalTensor& k_norm_weight,
         const OptionalTensor& cos, const OptionalTensor& sin, const OptionalTensor& positions,
         const OptionalTensor& bias, const OptionalTensor& sinks, const Tensor& out,
         const OptionalTensor& log_sum_exp, std::optional<double> scale,
         std::optional<double> softcap, double norm_eps, std::optional<int64_t> max_tokens,
         std::optional<int64_t> window, int64_t lookahead, int64_t length_offset, bool interleaved,
         bool smooth_softmax) {
  const OpCall call("gqa");
  if (!kWrites && (k || past_k)) call.reject(k ? "k" : "past_k", "none in gqa_read", "a tensor");
  const onepass_gqa_args args{
      .struct_size = sizeof(args),
      .q = call.tensor("q", q),
      .k = call.tensor("k", k),
      .v = call.tensor("v", v),
      .k_cache = call.tensor("k_cache", k_cache),
      .v_cache = call.tensor("v_cache", v_cache),
      .seq_lens = call.tensor("seq_lens", seq_lens),
      .q_lens = call.tensor("q_lens", q_lens),
      .first_slots = call.tensor("first_slots", first_slots),
      .cu_seqlens = call.tensor("cu_seqlens", cu_seqlens),
      .page_table = call.tensor("page_table", page_table),
      .past_k = call.tensor("past_k", past_k),
      .past_v = call.tensor("past_v", past_v),
      .k_scale = call.tensor("k_scale", k_scale),
      .v_scale = call.tensor("v_scale", v_scale),
      .q_norm_weight = call.tensor("q_norm_weight", q_norm_weight),
      .k_norm_weight = call.tensor("k_norm_weight", k_norm_weight),
      .cos = call.tensor("cos", cos),
      .sin = call.tensor("sin", sin),
      .positions = call.tensor("positions", positions),
      .bias = call.tensor("bias", bias),
      .sinks = call.tensor("sinks", sinks),
      .out = call.tensor("out", out),
      .log_sum_exp = call.tensor("log_sum_exp", log_sum_exp),
      .scale = static_cast<float>(scale ? *scale : default_scale(q)),
      .softcap = call.positive("softcap", softcap),
      .norm_eps = static_cast<float>(norm_eps),
      .max_tokens = call.positive("max_tokens", max_tokens),
      .window = call.positive("window", window),
      .lookahead = call.narrow("lookahead", std::min<int64_t>(lookahead, INT32_MAX)),
      .length_offset = call.narrow("length_offset", length_offset),
      .interleaved = interleaved,
      .smooth_softmax = smooth_softmax};
  OpCall::run(onepass_gqa_query, onepass_gqa, args, args.q.device);
}

std::string gqa_schema(const std::string& name, const std::string& caches) {
  return name + "(Tensor q, Tensor? k, Tensor? v, " + caches +
         ", Tensor? seq_lens, Tensor? q_lens, Tensor? first_slots, Tensor? cu_seqlens,"
         " Tensor? page_table, Tensor? past_k, Tensor? past_v, Tensor? k_scale, Tensor? v_scale,"
         " Tensor? q_norm_weight, Tensor? k_norm_weight, Tensor? cos, Tensor? sin,"
         " Tensor? positions, Tensor? bias, Tensor? sinks, Tensor(c!) out, Tensor(d!)? log_sum_exp,"
         " float? scale, float? softcap, float norm_eps, SymInt? max_tokens, SymInt? window,"
         " SymInt lookahead, SymInt length_offset, bool interleaved, bool smooth_softmax) -> ()";
}

void masked_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                      const OptionalTensor& sinks, const Tensor& out, double scale,
                      std::optional<double> softcap, const std::optional<std::string>& row_format) {
  const OpCall call("masked_attention");
  if (row_format && *row_format != "q8_0")
    call.reject("row_format", "None or 'q8_0'", "'" + *row_format + "'");
  const onepass_masked_attention_args args{
      .struct_size = sizeof(args),
      .q = call.tensor("q", q),
      .k = call.tensor("k", k),
      .v = call.tensor("v", v),
      .mask = call.tensor("mask", mask),
      .sinks = call.tensor("sinks", sinks),
      .out = call.tensor("out", out),
      .scale = static_cast<float>(scale),
      .softcap = call.positive("softcap", softcap),
      .row_format = row_format ? ONEPASS_ROWS_Q8_0 : ONEPASS_ROWS_PLAIN};
  OpCall::run(onepass_masked_attention_query, onepass_masked_attention, args, args.q.device);
}

void mask_to_indices(const Tensor& mask, const Tensor& indices, const Tensor& counts,
                     int64_t group) {
  const OpCall call("mask_to_indices");
  const onepass_mask_to_indices_args args{.struct_size = sizeof(args),
                                          .mask = call.tensor("mask", mask),
                                          .indices = call.tensor("indices", indices),
                                          .counts = call.tensor("counts", counts),
                                          .group = call.positive("group", std::optional(group))};
  OpCall::run(onepass_mask_to_indices, args, args.mask.device);
}

void sparse_attention(const Tensor& q, const Tensor& k, const Tensor& indices,
                      const OptionalTensor& v, const OptionalTensor& lengths,
                      const OptionalTensor& extra_k, const OptionalTensor& extra_indices,
                      const OptionalTensor& extra_v, const OptionalTensor& extra_lengths,
                      const OptionalTensor& sinks, const Tensor& out,
                      const OptionalTensor& log_sum_exp, const OptionalTensor& max_scores,
                      double scale, const std::optional<std::string>& row_format,
                      bool skip_outside) {
  const OpCall call("sparse_attention");
  const onepass_sparse_attention_args args{
      .struct_size = sizeof(args),
      .q = call.tensor("q", q),
      .keys = {.k = call.tensor("k", k),
               .indices = call.tensor("indices", indices),
               .v = call.tensor("v", v),
               .lengths = call.tensor("lengths", lengths)},
      .extra_keys = {.k = call.tensor("extra_k", extra_k),
                     .indices = call.tensor("extra_indices", extra_indices),
                     .v = call.tensor("extra_v", extra_v),
                     .lengths = call.tensor("extra_lengths", extra_lengths)},
      .sinks = call.tensor("sinks", sinks),
      .out = call.tensor("out", out),
      .log_sum_exp = call.tensor("log_sum_exp", log_sum_exp),
      .max_scores = call.tensor("max_scores", max_scores),
      .scale = static_cast<float>(scale),
      .row_format = row_format_named(call, row_format),
      .skip_outside = skip_outside};
  OpCall::run(onepass_sparse_attention_query, onepass_sparse_attention, args, args.q.device);
}

void sparse_append(const Tensor& rows, const Tensor& cache, const Tensor& slots,
                   const std::optional<std::string>& row_format, bool ue8m0) {
  const OpCall call("sparse_append");
  const onepass_sparse_append_args args{.struct_size = sizeof(args),
                                        .rows = call.tensor("rows", rows),
                                        .cache = call.tensor("cache", cache),
                                        .slots = call.tensor("slots", slots),
                                        .row_format = row_format_named(call, row_format),
                                        .ue8m0 = ue8m0};
  OpCall::run(onepass_sparse_append, args, args.rows.device);
}

void register_kernels(Library& library) {
  library.impl("gqa", TORCH_BOX(gqa<true>));
  library.impl("gqa_read", TORCH_BOX(gqa<false>));
  library.impl("masked_attention", TORCH_BOX(masked_attention));
  library.impl("mask_to_indices", TORCH_BOX(mask_to_indices));
  library.impl("sparse_attention", TORCH_BOX(sparse_attention));
  library.impl("sparse_append", TORCH_BOX(sparse_append));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  library.def(gqa_schema("gqa", "Tensor(a!) k_cache, Tensor(b!) v_cache").c_str());
  library.def(gqa_schema("gqa_read", "Tensor k_cache, Tensor v_cache").c_str());
  library.def(
      "masked_attention(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor? sinks, Tensor(a!) out,"
      " float scale, float? softcap, str? row_format=None) -> ()");
  library.def(
      "mask_to_indices(Tensor mask, Tensor(a!) indices, Tensor(b!) counts, SymInt group) -> ()");
  library.def(
      "sparse_attention(Tensor q, Tensor k, Tensor indices, Tensor? v, Tensor? lengths,"
      " Tensor? extra_k, Tensor? extra_indices, Tensor? extra_v, Tensor? extra_lengths,"
      " Tensor? sinks, Tensor(a!) out, Tensor(b!)? log_sum_exp, Tensor(c!)? max_scores,"
      " float scale, str? row_format, bool skip_outside) -> ()");
  library.def(
      "sparse_append(Tensor rows, Tensor(a!) cache, Tensor slots, str? row_format, bool ue8m0)"
      " -> ()");
}

ONEPASS_TORCH_IMPLEMENT(register_kernels)

}  // namespace onepass::torch_bridge
