#include "onepass/select.h"

#include <cstdint>
#include <string>

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

int32_t to_listing(const Argument& argument) {
  const auto& name = argument.as<std::string>();
  if (name == "pools") return ONEPASS_LIST_POOLS;
  if (name == "tokens") return ONEPASS_LIST_TOKENS;
  if (name == "tokens_and_tail") return ONEPASS_LIST_TOKENS_AND_TAIL;
  argument.reject("'pools', 'tokens' or 'tokens_and_tail'", "'" + name + "'");
}

constexpr Kind<int32_t> kListing{{Type::kString}, to_listing};

struct TopK : Operation<onepass_top_k_args, onepass_top_k_query, onepass_top_k> {
  static constexpr const char* kName = "top_k";

  void fields(auto& field) {
    field("scores", args.scores, kRead);
    field("starts", args.starts, or_none(kRead));
    field("ends", args.ends, or_none(kRead));
    field("indices", args.indices, kWrite, "out");
  }
};

struct SelectKeys
    : Operation<onepass_select_keys_args, onepass_select_keys_query, onepass_select_keys> {
  static constexpr const char* kName = "select_keys";

  void fields(auto& field) {
    field("q", args.q, kRead);
    field("weights", args.weights, kRead);
    field("cache", args.cache, kRead);
    field("cache_scales", args.cache_scales, or_none(kRead));
    field("page_table", args.page_table, or_none(kRead));
    field("seq_lens", args.seq_lens, kRead);
    field("cu_seqlens", args.cu_seqlens, or_none(kRead));
    field("row_offsets", args.row_offsets, or_none(kRead));
    field("row_table", args.row_table, or_none(kRead));
    field("indices", args.indices, kWrite, "out");
    field("counts", args.counts, or_none(kWrite));
    field("k", args.k, kInt32);
    field("pool_size", args.pool_size, kPositiveInt32);
    field("listing", args.listing, kListing);
    field("row_page_size", args.row_page_size, or_none(kPositiveInt32));
    fp8_fields(field, args.fp8);
    field("table_page_size", args.table_page_size, with_default(or_none(kPositiveInt32), "None"));
    field("hadamard", args.hadamard, with_default(kFlag, "False"));
  }
};

struct SelectAppend
    : Operation<onepass_select_append_args, onepass_select_append_query, onepass_select_append> {
  static constexpr const char* kName = "select_append";

  void fields(auto& field) {
    field("keys", args.keys, kRead);
    field("gates", args.gates, or_none(kRead));
    field("position_bias", args.position_bias, or_none(kRead));
    field("norm_weight", args.norm_weight, or_none(kRead));
    field("norm_bias", args.norm_bias, or_none(kRead));
    field("cache", args.cache, kWrite);
    field("cache_scales", args.cache_scales, or_none(kWrite));
    field("page_table", args.page_table, or_none(kRead));
    field("seq_lens", args.seq_lens, kRead);
    field("cu_seqlens", args.cu_seqlens, or_none(kRead));
    field("recent", args.recent, or_none(kWrite));
    field("recent_gates", args.recent_gates, or_none(kWrite), "recent[1]");
    field("slots", args.slots, or_none(kRead));
    field("rows", args.rows, or_none(kRead));
    field("pool_size", args.pool_size, kPositiveInt32);
    field("norm_eps", args.norm_eps, kFloat);
    fp8_fields(field, args.fp8);
    field("table_page_size", args.table_page_size, with_default(or_none(kPositiveInt32), "None"));
    field("hadamard", args.hadamard, with_default(kFlag, "False"));
    field("padding_slot", args.padding_slot, kPaddingSlot);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  bind<TopK>(library);
  bind<SelectKeys>(library);
  bind<SelectAppend>(library);
}

}  // namespace onepass::torch_bridge
