#include "onepass/delta.h"

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

// The C API reads 0 as "not given", and refuses a positive bound itself.
float to_lower_bound(const Argument& argument) {
  if (!argument.is_none() && argument.as<double>() == 0) argument.reject("a negative number", "0");
  return to_float(argument);
}

constexpr Kind<float> kLowerBound{{Type::kFloat}, to_lower_bound};

struct KdaPrepare
    : Operation<onepass_kda_prepare_args, onepass_kda_prepare_query, onepass_kda_prepare> {
  static constexpr const char* kName = "kda_prepare";

  void fields(auto& field) {
    field("x", args.x, kRead);
    field("weight", args.weight, kRead);
    field("bias", args.bias, or_none(kRead));
    field("conv_states", args.conv_states, kWrite);
    field("cu_seqlens", args.cu_seqlens, kRead);
    field("slots", args.slots, kRead);
    field("has_history", args.has_history, kRead);
    field("dst_slots", args.dst_slots, or_none(kRead));
    field("q", args.q, kWrite, "out[0]");
    field("k", args.k, kWrite, "out[1]");
    field("v", args.v, kWrite, "out[2]");
    field("activate", args.skip_activation, kNegatedFlag);
    field("normalize_qk", args.skip_qk_norm, kNegatedFlag);
  }
};

// The first rows of delta_mixer and delta_step, whose arguments point to these two structs.
struct LayerFields {
  onepass_delta_tensors tensors{.struct_size = sizeof(tensors)};
  onepass_delta_layer layer{.struct_size = sizeof(layer)};

  void fields(auto& field, auto& args, const Kind<onepass_tensor>& pool = kWrite) {
    args.tensors = &tensors;
    args.layer = &layer;
    field("q", tensors.q, kRead);
    field("k", tensors.k, kRead);
    field("v", tensors.v, kRead);
    field("gate", tensors.gate, kRead);
    field("beta", tensors.beta, kRead);
    field("z", tensors.z, or_none(kRead));
    field("out", tensors.out, kWrite);
    field("states", tensors.states, pool);
    field("conv_states", tensors.conv_states, or_none(pool));
    field("conv_slots", tensors.conv_slots, or_none(kRead));
    field("conv_weight", layer.conv_weight, or_none(kRead));
    field("conv_bias", layer.conv_bias, or_none(kRead));
    field("a_log", layer.a_log, or_none(kRead));
    field("dt_bias", layer.dt_bias, or_none(kRead));
    field("norm_weight", layer.norm_weight, or_none(kRead));
    field("scale", layer.scale, kFloat);
    field("lower_bound", layer.lower_bound, or_none(kLowerBound));
    field("norm_eps", layer.norm_eps, kFloat);
    field("gate_activation", layer.gate_activation, kGateActivation);
    field("normalize_qk", layer.skip_qk_norm, kNegatedFlag);
    field("activate_beta", layer.skip_beta_activation, kNegatedFlag);
  }
};

struct DeltaMixer
    : Operation<onepass_delta_mixer_args, onepass_delta_mixer_query, onepass_delta_mixer> {
  static constexpr const char* kName = "delta_mixer";
  LayerFields layer;

  void fields(auto& field) {
    layer.fields(field, args);
    field("cu_seqlens", args.cu_seqlens, kRead);
    field("slots", args.slots, kRead);
    field("has_history", args.has_history, kRead);
    field("checkpoint_tokens", args.checkpoint_tokens, or_none(kRead), "checkpoints.tokens");
    field("checkpoint_slots", args.checkpoint_slots, or_none(kRead), "checkpoints.slots");
    field("checkpoint_conv_slots", args.checkpoint_conv_slots, or_none(kRead),
          "checkpoints.conv_slots");
    field("checkpoint_mask", args.checkpoint_mask, or_none(kRead), "checkpoints.mask");
    field("checkpoint_history_rows", args.checkpoint_history_rows, or_none(kRead),
          "checkpoints.history_rows");
    field("padding_slot", layer.tensors.padding_slot, kPaddingSlot);
  }
};

// With drafts the pools are only read.
template <bool kDrafts>
struct DeltaStep
    : Operation<onepass_delta_step_args, onepass_delta_step_query, onepass_delta_step> {
  static constexpr const char* kName = "delta_step";
  LayerFields layer;

  void fields(auto& field) {
    layer.fields(field, args, kDrafts ? kRead : kWrite);
    field("slots", args.slots, kRead);
    field("cu_seqlens", args.cu_seqlens, or_none(kRead));
    field("accepted", args.accepted, or_none(kRead));
    field("draft_states", args.draft_states, kDrafts ? kWrite : or_none(kWrite), "drafts.states");
    field("draft_rows", args.draft_rows, or_none(kRead), "drafts.rows");
    field("draft_conv_states", args.draft_conv_states, or_none(kWrite), "drafts.conv_states");
    field("padding_slot", layer.tensors.padding_slot, kPaddingSlot);
    field("checkpoint_slots", args.checkpoint_slots, kRarelyRead, "checkpoints.slots");
    field("checkpoint_conv_slots", args.checkpoint_conv_slots, kRarelyRead,
          "checkpoints.conv_slots");
    field("checkpoint_mask", args.checkpoint_mask, kRarelyRead, "checkpoints.mask");
    field("gate_weight", args.gate_weight, kRarelyRead);
    field("z_weight", args.z_weight, kRarelyRead);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  bind<KdaPrepare>(library);
  bind<DeltaMixer>(library);
  bind<DeltaStep<false>>(library);
  bind<DeltaStep<true>>(library, "delta_step_drafts");
}

}  // namespace onepass::torch_bridge
