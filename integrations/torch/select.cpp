#include "onepass/select.h"

#include <optional>
#include <string>
#include <string_view>

#include "bridge.h"

namespace onepass::torch_bridge {
namespace {

onepass_listing listing_named(const OpCall& call, const std::string& name) {
  if (name == "pools") return ONEPASS_LIST_POOLS;
  if (name == "tokens") return ONEPASS_LIST_TOKENS;
  if (name == "tokens_and_tail") return ONEPASS_LIST_TOKENS_AND_TAIL;
  call.reject("listing", "'pools', 'tokens' or 'tokens_and_tail'", "'" + name + "'");
}

// The C API reads 0 as "not given". Unlike a window, these sizes must not saturate either.
int32_t size_or_zero(const OpCall& call, std::string_view name, std::optional<int64_t> size) {
  return call.positive(name, size) == 0 ? 0 : call.narrow(name, size.value_or(0));
}

void top_k(const Tensor& scores, const OptionalTensor& starts, const OptionalTensor& ends,
           const Tensor& indices) {
  const OpCall call("top_k");
  const onepass_top_k_args args{.struct_size = sizeof(args),
                                .scores = call.tensor("scores", scores),
                                .starts = call.tensor("starts", starts),
                                .ends = call.tensor("ends", ends),
                                .indices = call.tensor("indices", indices)};
  OpCall::run(onepass_top_k_query, onepass_top_k, args, args.scores.device);
}

void select_keys(const Tensor& q, const Tensor& weights, const Tensor& cache,
                 const OptionalTensor& cache_scales, const OptionalTensor& page_table,
                 const Tensor& seq_lens, const OptionalTensor& cu_seqlens,
                 const OptionalTensor& row_offsets, const OptionalTensor& row_table,
                 const Tensor& indices, const OptionalTensor& counts, int64_t k, int64_t pool_size,
                 const std::string& listing, std::optional<int64_t> row_page_size, bool ue8m0,
                 std::optional<double> amax_floor) {
  const OpCall call("select_keys");
  const onepass_select_keys_args args{
      .struct_size = sizeof(args),
      .q = call.tensor("q", q),
      .weights = call.tensor("weights", weights),
      .cache = call.tensor("cache", cache),
      .cache_scales = call.tensor("cache_scales", cache_scales),
      .page_table = call.tensor("page_table", page_table),
      .seq_lens = call.tensor("seq_lens", seq_lens),
      .cu_seqlens = call.tensor("cu_seqlens", cu_seqlens),
      .row_offsets = call.tensor("row_offsets", row_offsets),
      .row_table = call.tensor("row_table", row_table),
      .indices = call.tensor("indices", indices),
      .counts = call.tensor("counts", counts),
      .k = call.narrow("k", k),
      .pool_size = size_or_zero(call, "pool_size", pool_size),
      .listing = listing_named(call, listing),
      .row_page_size = size_or_zero(call, "row_page_size", row_page_size),
      .fp8 = {.amax_floor = call.positive("amax_floor", amax_floor), .ue8m0 = ue8m0}};
  OpCall::run(onepass_select_keys_query, onepass_select_keys, args, args.q.device);
}

void select_append(const Tensor& keys, const OptionalTensor& gates,
                   const OptionalTensor& position_bias, const OptionalTensor& norm_weight,
                   const OptionalTensor& norm_bias, const Tensor& cache,
                   const OptionalTensor& cache_scales, const OptionalTensor& page_table,
                   const Tensor& seq_lens, const OptionalTensor& cu_seqlens,
                   const OptionalTensor& recent, const OptionalTensor& slots, int64_t pool_size,
                   double norm_eps, bool ue8m0, std::optional<double> amax_floor) {
  const OpCall call("select_append");
  const onepass_select_append_args args{
      .struct_size = sizeof(args),
      .keys = call.tensor("keys", keys),
      .gates = call.tensor("gates", gates),
      .position_bias = call.tensor("position_bias", position_bias),
      .norm_weight = call.tensor("norm_weight", norm_weight),
      .norm_bias = call.tensor("norm_bias", norm_bias),
      .cache = call.tensor("cache", cache),
      .cache_scales = call.tensor("cache_scales", cache_scales),
      .page_table = call.tensor("page_table", page_table),
      .seq_lens = call.tensor("seq_lens", seq_lens),
      .cu_seqlens = call.tensor("cu_seqlens", cu_seqlens),
      .recent = call.tensor("recent", recent),
      .slots = call.tensor("slots", slots),
      .pool_size = size_or_zero(call, "pool_size", pool_size),
      .norm_eps = static_cast<float>(norm_eps),
      .fp8 = {.amax_floor = call.positive("amax_floor", amax_floor), .ue8m0 = ue8m0}};
  OpCall::run(onepass_select_append_query, onepass_select_append, args, args.keys.device);
}

void register_kernels(Library& library) {
  library.impl("top_k", TORCH_BOX(top_k));
  library.impl("select_keys", TORCH_BOX(select_keys));
  library.impl("select_append", TORCH_BOX(select_append));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  library.def("top_k(Tensor scores, Tensor? starts, Tensor? ends, Tensor(a!) indices) -> ()");
  library.def(
      "select_keys(Tensor q, Tensor weights, Tensor cache, Tensor? cache_scales,"
      " Tensor? page_table, Tensor seq_lens, Tensor? cu_seqlens, Tensor? row_offsets,"
      " Tensor? row_table, Tensor(a!) indices, Tensor(b!)? counts, SymInt k, SymInt pool_size,"
      " str listing, SymInt? row_page_size, bool ue8m0, float? amax_floor) -> ()");
  library.def(
      "select_append(Tensor keys, Tensor? gates, Tensor? position_bias, Tensor? norm_weight,"
      " Tensor? norm_bias, Tensor(a!) cache, Tensor(b!)? cache_scales, Tensor? page_table,"
      " Tensor seq_lens, Tensor? cu_seqlens, Tensor(c!)? recent, Tensor? slots, SymInt pool_size,"
      " float norm_eps, bool ue8m0, float? amax_floor) -> ()");
}

ONEPASS_TORCH_IMPLEMENT(register_kernels)

}  // namespace onepass::torch_bridge
