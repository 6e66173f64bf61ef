#include "onepass/attention.h"

#include <cmath>
#include <cstdint>
#include <string>

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

onepass_tensor to_absent_tensor(const Argument& argument) {
  if (!argument.is_none()) argument.reject("none in gqa_read", "a tensor");
  return {};
}

float to_scale(const Argument& argument) {
  if (!argument.is_none()) return to_float(argument);
  const Tensor& q = argument.first_tensor;
  if (q.dim() == 0) return 1;
  return static_cast<float>(1 / std::sqrt(static_cast<double>(q.size(q.dim() - 1))));
}

int32_t to_lookahead(const Argument& argument) {
  return argument.as<int64_t>() > INT32_MAX ? INT32_MAX : to_int32(argument);
}

int32_t to_masked_row_format(const Argument& argument) {
  if (argument.is_none()) return ONEPASS_ROWS_PLAIN;
  const auto& name = argument.as<std::string>();
  if (name == "q8_0") return ONEPASS_ROWS_Q8_0;
  argument.reject("None or 'q8_0'", "'" + name + "'");
}

int32_t to_sparse_row_format(const Argument& argument) {
  if (argument.is_none()) return ONEPASS_ROWS_PLAIN;
  const auto& name = argument.as<std::string>();
  if (name == "fp8_656") return ONEPASS_ROWS_FP8_656;
  if (name == "fp8_584") return ONEPASS_ROWS_FP8_584;
  if (name == "fp8_528") return ONEPASS_ROWS_FP8_528;
  if (name == "fp8_512") return ONEPASS_ROWS_FP8_512;
  argument.reject("None, 'fp8_656', 'fp8_584', 'fp8_528' or 'fp8_512'", "'" + name + "'");
}

constexpr Kind<onepass_tensor> kAbsent{{Type::kTensor}, to_absent_tensor};
constexpr Kind<float> kScale{{Type::kFloat}, to_scale};
constexpr Kind<int32_t> kLookahead{{Type::kSymInt}, to_lookahead};
constexpr Kind<int32_t> kMaskedRowFormat{{Type::kString}, to_masked_row_format};
constexpr Kind<int32_t> kSparseRowFormat{{Type::kString}, to_sparse_row_format};

template <bool kWritesCache>
struct Gqa : Operation<onepass_gqa_args, onepass_gqa_query, onepass_gqa> {
  static constexpr const char* kName = "gqa";
  static constexpr auto kCache = kWritesCache ? kWrite : kRead;
  static constexpr auto kKeysToStore = kWritesCache ? kRead : kAbsent;

  void fields(auto& field) {
    field("q", args.q, kRead);
    field("k", args.k, or_none(kKeysToStore));
    field("v", args.v, or_none(kRead));
    field("k_cache", args.k_cache, kCache);
    field("v_cache", args.v_cache, kCache);
    field("seq_lens", args.seq_lens, or_none(kRead));
    field("q_lens", args.q_lens, or_none(kRead));
    field("first_slots", args.first_slots, or_none(kRead));
    field("cu_seqlens", args.cu_seqlens, or_none(kRead));
    field("page_table", args.page_table, or_none(kRead));
    field("past_k", args.past_k, or_none(kKeysToStore));
    field("past_v", args.past_v, or_none(kRead));
    field("k_scale", args.k_scale, or_none(kRead));
    field("v_scale", args.v_scale, or_none(kRead));
    field("q_norm_weight", args.q_norm_weight, or_none(kRead));
    field("k_norm_weight", args.k_norm_weight, or_none(kRead));
    field("cos", args.cos, or_none(kRead));
    field("sin", args.sin, or_none(kRead));
    field("positions", args.positions, or_none(kRead));
    field("bias", args.bias, or_none(kRead));
    field("sinks", args.sinks, or_none(kRead));
    field("out", args.out, kWrite);
    field("log_sum_exp", args.log_sum_exp, or_none(kWrite));
    field("scale", args.scale, or_none(kScale));
    field("softcap", args.softcap, or_none(kPositiveFloat));
    field("norm_eps", args.norm_eps, kFloat);
    field("max_tokens", args.max_tokens, or_none(kSaturatedSize));
    field("window", args.window, or_none(kSaturatedSize));
    field("lookahead", args.lookahead, kLookahead);
    field("length_offset", args.length_offset, kInt32);
    field("interleaved", args.interleaved, kFlag);
    field("smooth_softmax", args.smooth_softmax, kFlag);
  }
};

struct MaskedAttention : Operation<onepass_masked_attention_args, onepass_masked_attention_query,
                                   onepass_masked_attention> {
  static constexpr const char* kName = "masked_attention";

  void fields(auto& field) {
    field("q", args.q, kRead);
    field("k", args.k, kRead);
    field("v", args.v, kRead);
    field("mask", args.mask, kRead);
    field("sinks", args.sinks, or_none(kRead));
    field("out", args.out, kWrite);
    field("scale", args.scale, kFloat);
    field("softcap", args.softcap, or_none(kPositiveFloat));
    field("row_format", args.row_format, with_default(or_none(kMaskedRowFormat), "None"));
  }
};

struct MaskToIndices : Operation<onepass_mask_to_indices_args, onepass_mask_to_indices_query,
                                 onepass_mask_to_indices> {
  static constexpr const char* kName = "mask_to_indices";

  void fields(auto& field) {
    field("mask", args.mask, kRead);
    field("indices", args.indices, kWrite, "out[0]");
    field("counts", args.counts, kWrite, "out[1]");
    field("group", args.group, kSaturatedSize);
  }
};

struct SparseAttention : Operation<onepass_sparse_attention_args, onepass_sparse_attention_query,
                                   onepass_sparse_attention> {
  static constexpr const char* kName = "sparse_attention";

  void fields(auto& field) {
    field("q", args.q, kRead);
    field("k", args.keys.k, kRead);
    field("indices", args.keys.indices, kRead);
    field("v", args.keys.v, or_none(kRead));
    field("lengths", args.keys.lengths, or_none(kRead));
    field("extra_k", args.extra_keys.k, or_none(kRead), "extra_keys.k");
    field("extra_indices", args.extra_keys.indices, or_none(kRead), "extra_keys.indices");
    field("extra_v", args.extra_keys.v, or_none(kRead), "extra_keys.v");
    field("extra_lengths", args.extra_keys.lengths, or_none(kRead), "extra_keys.lengths");
    field("sinks", args.sinks, or_none(kRead));
    field("out", args.out, kWrite);
    field("log_sum_exp", args.log_sum_exp, or_none(kWrite));
    field("max_scores", args.max_scores, or_none(kWrite));
    field("scale", args.scale, kFloat);
    field("row_format", args.row_format, or_none(kSparseRowFormat));
    field("skip_outside", args.skip_outside, kFlag);
  }
};

struct SparseAppend
    : Operation<onepass_sparse_append_args, onepass_sparse_append_query, onepass_sparse_append> {
  static constexpr const char* kName = "sparse_append";

  void fields(auto& field) {
    field("rows", args.rows, kRead);
    field("cache", args.cache, kWrite);
    field("slots", args.slots, kRead);
    field("row_format", args.row_format, or_none(kSparseRowFormat));
    field("ue8m0", args.ue8m0, kFlag);
    field("norm_weight", args.norm_weight, kRarelyRead);
    field("norm_eps", args.norm_eps, with_default(kFloat, "1e-6"));
    field("padding_slot", args.padding_slot, kPaddingSlot);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  bind<Gqa<true>>(library);
  bind<Gqa<false>>(library, "gqa_read");
  bind<MaskedAttention>(library);
  bind<MaskToIndices>(library);
  bind<SparseAttention>(library);
  bind<SparseAppend>(library);
}

}  // namespace onepass::torch_bridge
