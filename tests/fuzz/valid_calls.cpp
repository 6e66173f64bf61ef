#include "valid_calls.h"

#include <algorithm>
#include <array>

#include "core/portable.h"

namespace onepass {
namespace {

using Shape = Draft::Shape;

constexpr int64_t kFloat = ONEPASS_FLOAT32;
constexpr int64_t kE4m3 = ONEPASS_FLOAT8_E4M3;
constexpr int64_t kInt = ONEPASS_INT32;

// With one more axis.
Shape operator+(Shape shape, int64_t size) {
  shape.push_back(size);
  return shape;
}

// Of an FP8 weight's scales.
int64_t scale_type(Draft& call) {
  return call.choose.pick("scale_dtype", {kFloat, ONEPASS_BFLOAT16, ONEPASS_UINT8});
}

// The types that a call chooses once.
struct Types {
  explicit Types(Draft& call)
      : activation(call.choose.pick("dtype", {ONEPASS_BFLOAT16, ONEPASS_FLOAT16})),
        weight(call.choose.pick("weight_dtype", {activation, kFloat})),
        index(call.choose.pick("index_dtype", {kInt, ONEPASS_INT64})) {}

  int64_t activation;
  int64_t weight;
  int64_t index;
};

Shape leading_axes(Draft& call) {
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3, 9});
  return call.choose.flag("batched") ? Shape{call.choose.size("batch", {2, 1}), tokens}
                                     : Shape{tokens};
}

void fp8_options(Draft& call, onepass_fp8_options& options) {
  call.option("amax_floor", options.amax_floor, 0);
  call.may_set("ue8m0", options.ue8m0);
}

template <typename Args>
void row_output(Draft& call, Args& args, const Shape& rows, int64_t width, int64_t dtype) {
  fp8_options(call, args.fp8);
  const bool packed = args.fp8.ue8m0 && call.choose.flag("packed_scales");
  call.writes("out", args.out, dtype, rows + width);
  call.writes("scales", args.scales, packed ? kInt : kFloat,
              rows + ceil_div<int64_t>(width, packed ? 512 : 128), dtype == kE4m3);
}

// Norms

void rms_norm(Draft& call) {
  auto& args = call.start(onepass_rms_norm_query, onepass_rms_norm);
  const Types types(call);
  const Shape rows = leading_axes(call);
  const int64_t width = call.choose.size("width", {128, 8, 136, 640});
  call.reads("x", args.x, types.activation, rows + width);
  call.reads("weight", args.weight, types.weight, {width});
  call.may_write("residual", args.residual, types.activation, rows + width);
  call.may_read("gate", args.gate, types.activation, rows + width);
  const bool quantizes = call.choose.flag("fp8") && width % 128 == 0;
  row_output(call, args, rows, width, quantizes ? kE4m3 : types.activation);
  call.option("eps", args.eps, 1e-6F);
  call.option("gate_activation", args.gate_activation, call.choose.flag("sigmoid") ? 1 : 0);
  call.may_set("unit_offset", args.unit_offset);
}

template <typename Args>
void mtp_inputs(Draft& call, Args& args, const Types& types, const Shape& rows, int64_t width) {
  call.may_set("write_back", args.write_back);
  call.updates("embeddings", args.embeddings, types.activation, rows + width, args.write_back);
  call.updates("hidden", args.hidden, types.activation, rows + width, args.write_back);
  call.reads("embedding_weight", args.embedding_weight, types.weight, {width});
  call.reads("hidden_weight", args.hidden_weight, types.weight, {width});
  call.may_read("final_weight", args.final_weight, types.weight, {width});
  call.may_read("positions", args.positions, types.index, rows);
  call.option("eps", args.eps, 1e-6F);
  call.may_set("unit_offset", args.unit_offset);
}

void mtp_norm(Draft& call) {
  auto& args = call.start(onepass_mtp_norm_query, onepass_mtp_norm);
  const Types types(call);
  const Shape rows = leading_axes(call);
  const int64_t width = call.choose.size("width", {8, 128, 520});
  mtp_inputs(call, args, types, rows, width);
  call.writes("out", args.out, types.activation, rows + 2 * width);
}

void mtp_project(Draft& call) {
  auto& args = call.start(onepass_mtp_project_query, onepass_mtp_project);
  const Types types(call);
  const Shape rows = leading_axes(call);
  const int64_t width = call.choose.size("width", {8, 72, 520});
  const int64_t outputs = call.choose.size("outputs", {8, 136});
  mtp_inputs(call, args, types, rows, width);
  call.reads("weight", args.weight, types.activation, {outputs, 2 * width});
  call.writes("out", args.out, types.activation, rows + outputs);
}

// Linear layers

void linear(Draft& call) {
  constexpr std::array<std::array<std::string_view, 6>, ONEPASS_MAX_PROJECTIONS> kNames{{
      {"weight_0", "scales_0", "bias_0", "out_0", "format_0", "outputs_0"},
      {"weight_1", "scales_1", "bias_1", "out_1", "format_1", "outputs_1"},
      {"weight_2", "scales_2", "bias_2", "out_2", "format_2", "outputs_2"},
      {"weight_3", "scales_3", "bias_3", "out_3", "format_3", "outputs_3"},
  }};
  auto& args = call.start(onepass_linear_query, onepass_linear);
  const Types types(call);
  const Shape groups =
      call.choose.flag("grouped") ? Shape{call.choose.size("groups", {2, 0, 3})} : Shape{};
  const Shape rows = groups.empty() ? leading_axes(call) : leading_axes(call) + groups[0];
  const int64_t depth = call.choose.size("depth", {128, 8, 72, 384});
  const int64_t count = call.choose.pick("weights", {1, 2, 3, 4});
  const int64_t scale_dtype = scale_type(call);
  call.reads("x", args.x, types.activation, rows + depth);
  for (int index = 0; index < ONEPASS_MAX_PROJECTIONS; ++index) {
    const auto [weight, scales, bias, out, format, size] = kNames.at(index);
    onepass_projection& own = args.projections[index];
    const bool is_given = index < count;
    const int64_t narrowest = depth % 128 == 0 ? kE4m3 : types.activation;
    const int64_t dtype = call.choose.pick(format, {types.activation, kFloat, narrowest});
    const int64_t outputs = call.choose.size(size, {8, 0, 1, 130});
    call.reads(weight, own.weight, dtype, groups + outputs + depth, is_given);
    call.reads(scales, own.scales, scale_dtype,
               groups + ceil_div<int64_t>(outputs, 128) + depth / 128, is_given && dtype == kE4m3);
    call.reads(bias, own.bias, types.weight, groups + outputs, call.choose.flag(bias) && is_given);
    call.writes(out, own.out, call.choose.pick(out, {types.activation, kFloat}), rows + outputs,
                is_given);
  }
  const bool norms = call.may_read("norm_weight", args.norm_weight, types.weight, {depth});
  call.option("norm_eps", args.norm_eps, 1e-6F);
  call.option("unit_offset", args.unit_offset, call.choose.flag("unit_offset") && norms);
  call.may_set("multiply_by_inverse", args.multiply_by_inverse);
  fp8_options(call, args.fp8);
}

// Feed-forward layers

template <typename Args>
void swiglu_options(Draft& call, Args& args) {
  call.option("limit", args.limit, call.choose.flag("limit") ? 7 : 0);
  call.option("alpha", args.alpha, 0);
  call.may_set("up_plus_one", args.up_plus_one);
  call.may_set("skip_activation_rounding", args.skip_activation_rounding);
  call.may_set("skip_product_rounding", args.skip_product_rounding);
}

void swiglu(Draft& call) {
  auto& args = call.start(onepass_swiglu_query, onepass_swiglu);
  const Types types(call);
  const Shape rows = leading_axes(call);
  const int64_t width = call.choose.size("width", {128, 8, 640});
  const bool apart = call.may_read("up", args.up, types.activation, rows + width);
  call.reads("gate_up", args.gate_up, types.activation, rows + (apart ? width : 2 * width));
  call.reads("counts", args.counts, types.index, {rows[0]},
             call.choose.flag("counts") && rows.size() == 2);
  const bool quantizes = call.choose.flag("fp8") && width % 128 == 0;
  row_output(call, args, rows, width, quantizes ? kE4m3 : types.activation);
  swiglu_options(call, args);
}

struct FfnSizes {
  explicit FfnSizes(Draft& call)
      : rows(leading_axes(call)),
        depth(call.choose.size("depth", {128, 256})),
        width(call.choose.size("width", {128, 256})) {}

  Shape rows;
  int64_t depth;
  int64_t width;
};

template <typename Args>
void gate_up_stage(Draft& call, Args& args, int64_t dtype, const FfnSizes& sizes) {
  const auto& [rows, depth, width] = sizes;
  const bool coded = call.may_read("x_scales", args.x_scales, kFloat, rows + depth / 128);
  call.reads("x", args.x, coded ? kE4m3 : dtype, rows + depth);
  const bool apart = call.may_read("up_weight", args.up_weight, kE4m3, {width, depth});
  call.reads("up_scales", args.up_scales, scale_type(call), {width / 128, depth / 128}, apart);
  const int64_t height = apart ? width : 2 * width;
  call.reads("gate_up_weight", args.gate_up_weight, kE4m3, {height, depth});
  call.reads("gate_up_scales", args.gate_up_scales, scale_type(call), {height / 128, depth / 128});
  swiglu_options(call, args);
}

void fp8_gate_up(Draft& call) {
  auto& args = call.start(onepass_fp8_gate_up_query, onepass_fp8_gate_up);
  const int64_t dtype = Types(call).activation;
  const FfnSizes sizes(call);
  gate_up_stage(call, args, dtype, sizes);
  row_output(call, args, sizes.rows, sizes.width, kE4m3);
  call.option("activation_dtype", args.activation_dtype, call.choose.pick("rounding", {0, dtype}));
}

void fp8_ffn(Draft& call) {
  auto& args = call.start(onepass_fp8_ffn_query, onepass_fp8_ffn);
  const int64_t dtype = Types(call).activation;
  const FfnSizes sizes(call);
  gate_up_stage(call, args, dtype, sizes);
  call.reads("down_weight", args.down_weight, kE4m3, {sizes.depth, sizes.width});
  call.reads("down_scales", args.down_scales, scale_type(call),
             {sizes.depth / 128, sizes.width / 128});
  call.writes("out", args.out, dtype, sizes.rows + sizes.depth);
  fp8_options(call, args.fp8);
}

// Routed experts

void route(Draft& call) {
  auto& args = call.start(onepass_route_query, onepass_route);
  const Types types(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3, 100});
  const int64_t hidden = call.choose.size("depth", {8, 136});
  const int64_t experts = call.choose.size("experts", {8, 40});
  const int64_t top_k = call.choose.size("top_k", {1, 3});
  const bool is_hashed = call.choose.flag("table");
  const bool has_shared = call.choose.flag("shared_weight");
  const int64_t groups = call.choose.size("groups", {1, 2});
  call.reads("x", args.x, types.activation, {tokens, hidden});
  call.reads("weight", args.weight, types.weight, {experts, hidden});
  call.reads("bias", args.bias, types.weight, {experts}, call.choose.flag("bias") && !is_hashed);
  call.may_read("logit_bias", args.logit_bias, types.weight, {experts});
  call.reads("table", args.table, types.index, {5, top_k}, is_hashed);
  call.reads("token_ids", args.token_ids, types.index, {tokens}, is_hashed);
  call.may_read("token_count", args.token_count, types.index, {1});
  const Shape routes{tokens, top_k + (has_shared ? 1 : 0)};
  call.writes("weights", args.weights, kFloat, routes);
  call.writes("ids", args.ids, kInt, routes);
  call.may_write("logits", args.logits, kFloat, {tokens, experts});
  call.option("k", args.k, top_k);
  call.option("score", args.score,
              call.choose.pick("score", {ONEPASS_SCORE_SIGMOID, ONEPASS_SCORE_SOFTMAX,
                                         ONEPASS_SCORE_SQRT_SOFTPLUS}));
  call.option("groups", args.groups, groups);
  call.option("top_groups", args.top_groups, is_hashed ? 0 : 1);
  call.option("scale", args.scale, 2.5F);
  call.option("shared_weight", args.shared_weight, has_shared ? 1.0F : 0.0F);
  call.may_set("skip_normalization", args.skip_normalization);
  call.may_set("round_logits", args.round_logits);
}

// The tensors and options that moe and grouped_ffn share. Returns the shape of x.
template <typename Args>
Shape expert_layers(Draft& call, Args& args, int64_t dtype, const Shape& rows, int64_t count) {
  const int64_t format = call.choose.pick("format", {dtype, kE4m3, ONEPASS_UINT8, ONEPASS_INT8});
  const int64_t wider = format == kE4m3 ? 256 : 192;
  const int64_t hidden = call.choose.size("depth", {128, wider});
  const int64_t width = call.choose.size("width", {128, wider});
  const bool is_x_fp8 = call.choose.flag("x_scales") && format == kE4m3;
  call.reads("x", args.x, is_x_fp8 ? kE4m3 : dtype, rows + hidden);
  call.reads("x_scales", args.x_scales, kFloat, rows + hidden / 128, is_x_fp8);
  call.writes("out", args.out, dtype, rows + hidden);

  const bool is_mxfp4 = format != dtype && format != kE4m3;
  const auto codes = [&](int64_t n, int64_t k) { return Shape{count, n, is_mxfp4 ? k / 2 : k}; };
  const auto scales = [&](int64_t n, int64_t k) {
    return is_mxfp4 ? Shape{count, n, k / 32} : Shape{count, n / 128, k / 128};
  };
  const int64_t scale_dtype = is_mxfp4 ? int64_t{ONEPASS_UINT8} : kFloat;
  onepass_experts& experts = args.experts;
  call.reads("gate_up_weight", experts.gate_up_weight, format, codes(2 * width, hidden));
  call.reads("gate_up_scales", experts.gate_up_scales, scale_dtype, scales(2 * width, hidden),
             format != dtype);
  call.reads("down_weight", experts.down_weight, format, codes(hidden, width));
  call.reads("down_scales", experts.down_scales, scale_dtype, scales(hidden, width),
             format != dtype);
  const int64_t bias_dtype = call.choose.pick("bias_type", {dtype, kFloat});
  const bool has_biases = call.choose.flag("biases") && format != kE4m3;
  call.reads("gate_up_bias", args.gate_up_bias, bias_dtype, {count, 2 * width}, has_biases);
  call.reads("down_bias", args.down_bias, bias_dtype, {count, hidden}, has_biases);
  call.option("interleaved", args.interleaved, call.choose.flag("interleaved") && format != kE4m3);
  call.option("limit", experts.limit, 10.0F);
  call.option("alpha", experts.alpha, 0.0F);
  call.may_set("up_plus_one", experts.up_plus_one);
  fp8_options(call, experts.fp8);
  return rows + hidden;
}

void moe(Draft& call) {
  auto& args = call.start(onepass_moe_query, onepass_moe);
  const Types types(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3});
  const int64_t top_k = call.choose.size("top_k", {1, 3});
  const int64_t experts = call.choose.size("experts", {1, 2});
  const Shape shape = expert_layers(call, args, types.activation, {tokens}, experts);
  call.reads("weights", args.weights, types.weight, {tokens, top_k});
  call.reads("ids", args.ids, types.index, {tokens, top_k});
  call.may_read("expert_map", args.expert_map, types.index, {4});
  call.may_read("token_count", args.token_count, types.index, {1});
  call.may_read("shared", args.shared, types.activation, shape);
  call.option("scale", args.scale, 2.5F);
}

void grouped_ffn(Draft& call) {
  auto& args = call.start(onepass_grouped_ffn_query, onepass_grouped_ffn);
  const Types types(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3});
  const int64_t experts = call.choose.size("experts", {1, 2});
  const bool has_counts = call.may_read("counts", args.counts, types.index, {experts});
  const Shape rows = has_counts ? Shape{experts, tokens} : Shape{tokens};
  call.reads("ends", args.ends, types.index, {experts}, !has_counts);
  expert_layers(call, args, types.activation, rows, experts);
  call.may_read("weights", args.weights, types.weight, rows);
  call.option("alignment", args.alignment, has_counts ? 0 : call.choose.size("alignment", {1, 2}));
}

// The delta rule

struct DeltaSizes {
  explicit DeltaSizes(Draft& call)
      : sequences(call.choose.size("sequences", {1, 0, 2, 3})),
        slots(call.choose.size("pool", {1, 0, 3})),
        qk_heads(call.choose.size("qk_heads", {1, 2})),
        heads(call.choose.size("heads", {qk_heads, 2 * qk_heads})),
        channels((2 * qk_heads + heads) * 128) {}

  int64_t sequences;
  int64_t slots;
  int64_t qk_heads;
  int64_t heads;
  int64_t channels;
};

template <typename Args>
void packed_sequences(Draft& call, Args& args, int64_t index_dtype, int64_t sequences) {
  call.reads("cu_seqlens", args.cu_seqlens, index_dtype, {sequences + 1});
  call.reads("slots", args.slots, index_dtype, {sequences});
  call.reads("has_history", args.has_history,
             call.choose.pick("flag_dtype", {ONEPASS_BOOL, index_dtype}), {sequences});
}

void kda_prepare(Draft& call) {
  auto& args = call.start(onepass_kda_prepare_query, onepass_kda_prepare);
  const Types types(call);
  const auto [sequences, slots, qk_heads, heads, channels] = DeltaSizes(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 5, 9});
  call.reads("x", args.x, types.activation, {tokens, channels});
  call.reads_whole("weight", args.weight, types.weight, {channels, 4});
  call.may_read("bias", args.bias, types.weight, {channels});
  call.writes("conv_states", args.conv_states,
              call.choose.pick("history_dtype", {types.activation, kFloat}),
              {slots, channels, call.choose.size("columns", {3, 5})});
  packed_sequences(call, args, types.index, sequences);
  call.may_read("dst_slots", args.dst_slots, types.index, {sequences});
  call.writes("q", args.q, types.activation, {tokens, qk_heads, 128});
  call.writes("k", args.k, types.activation, {tokens, qk_heads, 128});
  call.writes("v", args.v, types.activation, {tokens, heads, 128});
  call.may_set("skip_activation", args.skip_activation);
  call.may_set("skip_qk_norm", args.skip_qk_norm);
}

template <typename Args>
const onepass_delta_tensors& delta_layer(Draft& call, Args& args, const Types& types,
                                         const DeltaSizes& sizes, int64_t tokens, int64_t columns,
                                         bool writes_pools = true) {
  onepass_delta_layer& layer = call.nest("layer", args.layer);
  onepass_delta_tensors& tensors = call.nest("tensors", args.tensors);
  const auto [sequences, slots, qk_heads, heads, channels] = sizes;
  const Shape values{tokens, heads, 128};
  const bool scalar_gate = call.choose.flag("scalar_gate");
  call.reads("q", tensors.q, types.activation, {tokens, qk_heads, 128});
  call.reads("k", tensors.k, types.activation, {tokens, qk_heads, 128});
  call.reads("v", tensors.v, types.activation, values);
  call.reads("gate", tensors.gate, types.weight, scalar_gate ? Shape{tokens, heads} : values);
  call.reads("beta", tensors.beta, types.weight, {tokens, heads});
  call.writes("out", tensors.out, types.activation, values);
  call.updates("states", tensors.states,
               call.choose.pick("state_dtype", {kFloat, ONEPASS_BFLOAT16, ONEPASS_FLOAT16}),
               {slots, heads, 128, 128}, writes_pools);

  const bool convolves = call.choose.flag("conv_weight");
  const bool has_conv_slots = call.choose.flag("conv_slots") && convolves;
  call.reads_whole("conv_weight", layer.conv_weight, types.weight, {channels, 4}, convolves);
  call.reads("conv_bias", layer.conv_bias, types.weight, {channels},
             call.choose.flag("conv_bias") && convolves);
  call.updates("conv_states", tensors.conv_states,
               call.choose.pick("history_dtype", {types.activation, kFloat}),
               {call.choose.size("conv_pool", {slots, 2}), channels, columns}, writes_pools,
               convolves);
  call.reads("conv_slots", tensors.conv_slots, types.index, {sequences}, has_conv_slots);

  const bool decays = call.may_read("a_log", layer.a_log, types.weight, {heads});
  call.reads("dt_bias", layer.dt_bias, types.weight, {scalar_gate ? heads : heads * 128},
             call.choose.flag("dt_bias") && decays);
  call.option("lower_bound", layer.lower_bound, call.choose.flag("bounded") && decays ? -5 : 0);
  const bool norms = call.may_read("norm_weight", layer.norm_weight, types.weight, {128});
  call.reads("z", tensors.z, types.activation, values, call.choose.flag("z") && norms);
  call.option("scale", layer.scale, 0.1F);
  call.option("norm_eps", layer.norm_eps, 1e-6F);
  call.option("gate_activation", layer.gate_activation, call.choose.flag("sigmoid") ? 1 : 0);
  call.may_set("skip_qk_norm", layer.skip_qk_norm);
  call.may_set("skip_beta_activation", layer.skip_beta_activation);
  return tensors;
}

void delta_mixer(Draft& call) {
  auto& args = call.start(onepass_delta_mixer_query, onepass_delta_mixer);
  const Types types(call);
  const DeltaSizes sizes(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 2, 3, 4, 65});
  const bool has_conv_slots =
      delta_layer(call, args, types, sizes, tokens, 3).conv_slots.dtype != ONEPASS_ABSENT;
  packed_sequences(call, args, types.index, sizes.sequences);
  const Shape shape{sizes.sequences, call.choose.size("checkpoints", {1, 0, 2})};
  const bool given = call.may_read("checkpoint_tokens", args.checkpoint_tokens, types.index, shape);
  call.reads("checkpoint_slots", args.checkpoint_slots, types.index, shape, given);
  call.reads("checkpoint_conv_slots", args.checkpoint_conv_slots, types.index, shape,
             given && has_conv_slots);
}

void delta_step(Draft& call) {
  auto& args = call.start(onepass_delta_step_query, onepass_delta_step);
  const Types types(call);
  const DeltaSizes sizes(call);
  const int64_t each = call.choose.size("tokens_each", {1, 2, 3});
  const bool packed =
      call.may_read("cu_seqlens", args.cu_seqlens, types.index, {sizes.sequences + 1});
  const int64_t tokens = packed ? call.choose.size("tokens", {1, 0, 4}) : sizes.sequences * each;
  const bool drafts = call.choose.flag("draft_states");
  const onepass_delta_tensors& tensors =
      delta_layer(call, args, types, sizes, tokens, drafts ? 3 : each + 2, !drafts);
  call.reads("slots", args.slots, types.index,
             each == 1 || drafts ? Shape{sizes.sequences} : Shape{sizes.sequences, each});
  call.reads("accepted", args.accepted, types.index, {sizes.sequences},
             call.choose.flag("accepted") && !drafts);
  const int64_t rows = call.choose.size("draft_pool", {3, 0, 1});
  call.writes("draft_states", args.draft_states, tensors.states.dtype,
              {rows, each, sizes.heads, 128, 128}, drafts);
  call.reads("draft_rows", args.draft_rows, types.index, {sizes.sequences}, drafts);
  call.writes("draft_conv_states", args.draft_conv_states, tensors.conv_states.dtype,
              {rows, each, sizes.channels, 3},
              drafts && tensors.conv_states.dtype != ONEPASS_ABSENT);
  const Shape low_rank{sizes.heads * 128, 128};
  const bool has_full_gate = tensors.gate.rank == 3 && tensors.gate.dtype == types.activation;
  call.reads("gate_weight", args.gate_weight, types.activation, low_rank,
             call.choose.flag("gate_weight") && has_full_gate);
  call.reads("z_weight", args.z_weight, types.activation, low_rank,
             call.choose.flag("z_weight") && tensors.z.dtype != ONEPASS_ABSENT);
}

// Attention

// The axes [B, S], or [T] with cu_seqlens.
struct Batch {
  Batch(Draft& call, onepass_tensor& cu_seqlens, int64_t index_dtype)
      : requests(call.choose.size("batch", {1, 0, 2, 3})),
        tokens(call.choose.size("tokens", {1, 0, 2, 5, 17})),
        is_packed(call.may_read("cu_seqlens", cu_seqlens, index_dtype, {requests + 1})),
        axes(is_packed ? Shape{tokens} : Shape{requests, tokens}) {}

  int64_t requests;
  int64_t tokens;
  bool is_packed;
  Shape axes;
};

// Returns the capacity.
int64_t gqa_cache(Draft& call, onepass_gqa_args& args, const Types& types, const Batch& batch,
                  int64_t kv_heads, int64_t size) {
  const int64_t dtype =
      size % 16 == 0 ? call.choose.pick("cache_dtype", {types.activation, kE4m3, ONEPASS_INT8})
                     : types.activation;
  const int64_t slots = call.choose.size("slots", {8, 0, 1, 20});
  const int64_t columns = call.choose.size("columns", {2, 0, 3});
  const bool is_paged =
      call.may_read("page_table", args.page_table, types.index, {batch.requests, columns});
  const bool may_share =
      call.may_read("first_slots", args.first_slots, types.index, {batch.requests});
  const int64_t own_pages = may_share && call.choose.flag("shared") ? 1 : batch.requests;
  const int64_t pages = is_paged ? call.choose.size("pages", {3, 0, 1}) : own_pages;

  const Shape new_rows = batch.axes + kv_heads + size;
  const bool appends = call.may_read("k", args.k, types.activation, new_rows);
  call.reads("v", args.v, types.activation, new_rows, appends);
  const Shape past{pages, kv_heads, call.choose.size("past", {slots, slots / 2}), size};
  const bool has_past = call.choose.flag("past_k") && !is_paged;
  call.reads("past_k", args.past_k, dtype, past, has_past);
  call.reads("past_v", args.past_v, dtype, past, has_past);
  const Shape shape{pages, kv_heads, slots, size};
  call.updates("k_cache", args.k_cache, dtype, shape, appends || has_past);
  call.updates("v_cache", args.v_cache, dtype, shape, appends || has_past);

  const bool scaled = call.choose.flag("scales") && dtype != types.activation;
  call.reads("k_scale", args.k_scale, kFloat, {kv_heads, call.choose.pick("scaled", {1, size})},
             scaled);
  call.reads("v_scale", args.v_scale, kFloat, {}, scaled);
  return is_paged ? columns * slots : slots;
}

void gqa(Draft& call) {
  auto& args = call.start(onepass_gqa_query, onepass_gqa);
  const Types types(call);
  const Batch batch(call, args.cu_seqlens, types.index);
  const int64_t kv_heads = call.choose.size("kv_heads", {1, 2});
  const int64_t heads = call.choose.size("heads", {kv_heads, 0, 3 * kv_heads});
  const int64_t size = call.choose.size("head_size", {16, 24, 128, 512});
  call.reads("q", args.q, types.activation, batch.axes + heads + size);
  call.writes("out", args.out, types.activation, batch.axes + heads + size);
  call.may_write("log_sum_exp", args.log_sum_exp, kFloat, batch.axes + heads);
  const int64_t capacity = gqa_cache(call, args, types, batch, kv_heads, size);

  const bool appends = args.k.dtype != ONEPASS_ABSENT;
  const bool has_short_past =
      args.past_k.dtype != ONEPASS_ABSENT && args.past_k.shape[2] < capacity;
  const bool has_lengths = !call.choose.flag("full") || appends || has_short_past;
  call.reads("seq_lens", args.seq_lens, types.index, {batch.requests}, has_lengths);
  call.may_read("q_lens", args.q_lens, types.index, {batch.requests});
  call.may_read("q_norm_weight", args.q_norm_weight, types.weight, {size});
  call.reads("k_norm_weight", args.k_norm_weight, types.weight, {size},
             call.choose.flag("k_norm_weight") && appends);

  const int64_t longest =
      call.choose.size("longest", {capacity + 1, has_lengths ? 4 : capacity + 2});
  const Shape table{longest, call.choose.size("pairs", {8})};
  const bool rotates = call.may_read("cos", args.cos, types.weight, table);
  call.reads("sin", args.sin, types.weight, table, rotates);
  call.reads("positions", args.positions, types.index, batch.axes,
             call.choose.flag("positions") && rotates);
  const Shape bias{call.choose.pick("bias_heads", {1, heads}), batch.tokens, longest};
  call.may_read("bias", args.bias, types.weight,
                batch.is_packed ? bias : Shape{batch.requests, bias[0], bias[1], bias[2]});
  call.may_read("sinks", args.sinks, types.weight, {heads});

  call.option("scale", args.scale, 0.1F);
  call.option("softcap", args.softcap, call.choose.flag("softcap") ? 30 : 0);
  call.option("norm_eps", args.norm_eps, 1e-6F);
  call.option("max_tokens", args.max_tokens,
              batch.is_packed ? call.choose.size("max_tokens", {0, 1, 4}) : 0);
  call.option("window", args.window, call.choose.size("window", {0, 3}));
  call.option("lookahead", args.lookahead, call.choose.size("lookahead", {0, 1, INT32_MAX}));
  call.option("length_offset", args.length_offset,
              has_lengths ? call.choose.size("length_offset", {0, 1, -1}) : 0);
  call.may_set("interleaved", args.interleaved);
  call.may_set("smooth_softmax", args.smooth_softmax);
}

int64_t score_dtype(Draft& call) {
  return call.choose.pick("score_dtype", {ONEPASS_FLOAT16, ONEPASS_BFLOAT16, kFloat});
}

void masked_attention(Draft& call) {
  auto& args = call.start(onepass_masked_attention_query, onepass_masked_attention);
  const bool is_q8 = call.choose.flag("q8_0");
  const int64_t operands = is_q8 ? int64_t{ONEPASS_FLOAT16} : Types(call).activation;
  const int64_t dtype = call.choose.pick("query_dtype", {operands, kFloat});
  const int64_t batch = call.choose.size("batch", {1, 0, 2});
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3});
  const int64_t keys = call.choose.size("keys", {5, 0, 17});
  const int64_t kv_heads = call.choose.size("kv_heads", {1, 2});
  const int64_t heads = call.choose.size("heads", {kv_heads, 0, 4 * kv_heads, 32});
  const int64_t key_size = call.choose.size("head_size", {64, 96, 128, 256, 512, 576});
  const int64_t value_size = std::min<int64_t>(key_size, 512);
  const auto cache = [&](std::string_view name, onepass_tensor& field, int64_t size) {
    call.reads(name, field, is_q8 ? int64_t{ONEPASS_UINT8} : operands,
               {batch, keys, kv_heads, is_q8 ? size / 32 * 34 : size});
  };
  call.reads("q", args.q, dtype, {batch, tokens, heads, key_size});
  cache("k", args.k, key_size);
  cache("v", args.v, value_size);
  if (call.choose.flag("values_in_keys")) call.lay_over_previous();
  call.reads("mask", args.mask, score_dtype(call),
             {call.choose.pick("masks", {batch, 1}), tokens, keys});
  call.may_read("sinks", args.sinks, dtype, {heads});
  call.writes("out", args.out, dtype, {batch, tokens, heads, value_size});
  call.option("scale", args.scale, 0.1F);
  call.option("softcap", args.softcap, call.choose.flag("softcap") ? 30 : 0);
  call.option("row_format", args.row_format, is_q8 ? ONEPASS_ROWS_Q8_0 : ONEPASS_ROWS_PLAIN);
}

void mask_to_indices(Draft& call) {
  auto& args = call.start(onepass_mask_to_indices_query, onepass_mask_to_indices);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 5});
  const int64_t group = call.choose.size("group", {1, 2, 8});
  const int64_t lists = ceil_div(tokens, std::max<int64_t>(group, 1));
  call.reads("mask", args.mask, score_dtype(call), {tokens, call.choose.size("keys", {8, 0, 37})});
  call.writes("indices", args.indices, kInt, {lists, call.choose.size("capacity", {4, 0, 40})});
  call.writes("counts", args.counts, kInt, {lists});
  call.option("group", args.group, group);
}

// A cache of sparse attention, in any row format.
struct SparseCache {
  explicit SparseCache(Draft& call)
      : format(call.choose.pick("row_format", {0, 1, 2, 3})),
        is_plain(format == ONEPASS_ROWS_PLAIN),
        activation(is_plain ? Types(call).activation : int64_t{ONEPASS_BFLOAT16}),
        dtype(is_plain ? activation : int64_t{ONEPASS_UINT8}),
        kv_heads(is_plain ? call.choose.size("kv_heads", {1, 2}) : 1),
        size(is_plain ? call.choose.size("head_size", {512, 256, 576})
                      : std::array{0, 576, 512, 512}.at(format)) {}

  [[nodiscard]] Shape pages(Draft& call) const {
    const int64_t count = call.choose.size("pages", {2, 0, 5});
    const bool has_pages = !call.choose.flag("unpaged") || format == ONEPASS_ROWS_FP8_584 ||
                           (kv_heads > 1 && size >= 512);
    return (has_pages ? Shape{count, call.choose.size("page_size", {2, 0, 4})} : Shape{count}) +
           kv_heads;
  }

  [[nodiscard]] int64_t row_width() const {
    return is_plain ? size : std::array{0, 656, 584, 528}.at(format);
  }

  int64_t format;
  bool is_plain;
  int64_t activation;
  int64_t dtype;
  int64_t kv_heads;
  int64_t size;
};

void sparse_attention(Draft& call) {
  auto& args = call.start(onepass_sparse_attention_query, onepass_sparse_attention);
  const SparseCache cache(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3});
  const int64_t heads = call.choose.size("heads", {cache.kv_heads, 0, 4 * cache.kv_heads, 32});
  const int64_t value_size = std::min<int64_t>(cache.size, 512);
  const bool has_values = call.choose.flag("v") && cache.is_plain && cache.size == value_size;
  const auto list = [&](onepass_key_list& keys, std::array<std::string_view, 4> names, bool given) {
    const Shape rows = cache.pages(call);
    call.reads(names[0], keys.k, cache.dtype, rows + cache.row_width(), given);
    if (cache.format == ONEPASS_ROWS_FP8_584) keys.k.strides[1] = cache.row_width();
    call.reads(names[1], keys.v, cache.dtype, rows + value_size, given && has_values);
    call.reads(names[2], keys.indices, kInt, {tokens, call.choose.size(names[2], {3, 0, 9})},
               given);
    call.reads(names[3], keys.lengths, kInt, {tokens}, call.choose.flag(names[3]) && given);
  };
  call.reads("q", args.q, cache.activation, {tokens, heads, cache.size});
  list(args.keys, {"k", "v", "indices", "lengths"}, true);
  list(args.extra_keys, {"extra_k", "extra_v", "extra_indices", "extra_lengths"},
       call.choose.flag("extra_k"));
  call.may_read("sinks", args.sinks, kFloat, {heads});
  call.writes("out", args.out, cache.activation, {tokens, heads, value_size});
  call.may_write("log_sum_exp", args.log_sum_exp, kFloat, {tokens, heads});
  call.may_write("max_scores", args.max_scores, kFloat, {tokens, heads});
  call.option("scale", args.scale, 0.1F);
  call.option("row_format", args.row_format, cache.format);
}

void sparse_append(Draft& call) {
  auto& args = call.start(onepass_sparse_append_query, onepass_sparse_append);
  const SparseCache cache(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3});
  const bool has_heads = !call.choose.flag("headless") || cache.kv_heads != 1;
  call.reads("rows", args.rows, cache.activation,
             (has_heads ? Shape{tokens, cache.kv_heads} : Shape{tokens}) + cache.size);
  call.writes("cache", args.cache, cache.dtype, cache.pages(call) + cache.row_width());
  call.reads("slots", args.slots, Types(call).index, {tokens});
  call.option("row_format", args.row_format, cache.format);
  call.option("ue8m0", args.ue8m0, call.choose.flag("ue8m0") && !cache.is_plain);
  call.may_read("norm_weight", args.norm_weight,
                call.choose.pick("norm_dtype", {cache.activation, kFloat}),
                {call.choose.size("norm_channels", {cache.size, 8, 256})});
  call.option("norm_eps", args.norm_eps, 1e-6F);
}

// Selection

void top_k(Draft& call) {
  auto& args = call.start(onepass_top_k_query, onepass_top_k);
  const int64_t index_dtype = Types(call).index;
  const int64_t rows = call.choose.size("tokens", {1, 0, 3});
  call.reads("scores", args.scores, score_dtype(call),
             {rows, call.choose.size("keys", {9, 0, 70})});
  call.may_read("starts", args.starts, index_dtype, {rows});
  call.may_read("ends", args.ends, index_dtype, {rows});
  call.writes("indices", args.indices, kInt, {rows, call.choose.size("k", {4, 0, 20})});
}

// Returns the cache's type.
template <typename Args>
int64_t index_cache(Draft& call, Args& args, const Types& types, int64_t requests, bool appends) {
  const bool is_paged = call.may_read("page_table", args.page_table, types.index,
                                      {requests, call.choose.size("columns", {1, 3})});
  const Shape keys{is_paged ? call.choose.size("pages", {3, 0, 1}) : requests,
                   call.choose.size("keys", {4, 0, 9})};
  const bool is_fp8 = call.choose.flag("fp8");
  call.updates("cache", args.cache, is_fp8 ? kE4m3 : types.activation, keys + 128, appends);
  call.updates("cache_scales", args.cache_scales, is_fp8 ? kFloat : 0, keys, appends);
  call.reads("seq_lens", args.seq_lens, types.index, {requests});
  call.option("pool_size", args.pool_size, call.choose.size("pool_size", {1, 0, 2, 4}));
  fp8_options(call, args.fp8);
  return args.cache.dtype;
}

void select_keys(Draft& call) {
  auto& args = call.start(onepass_select_keys_query, onepass_select_keys);
  const Types types(call);
  const Batch batch(call, args.cu_seqlens, types.index);
  const int64_t cache_dtype = index_cache(call, args, types, batch.requests, false);
  const int64_t heads = call.choose.size("heads", {1, 3});
  call.reads("q", args.q, call.choose.pick("query_dtype", {cache_dtype, types.activation}),
             batch.axes + heads + 128);
  call.reads("weights", args.weights, score_dtype(call), batch.axes + heads);
  call.may_read("row_offsets", args.row_offsets, types.index, {batch.requests});
  const bool maps_rows = call.may_read("row_table", args.row_table, types.index,
                                       {batch.requests, call.choose.size("row_columns", {1, 4})});
  call.option("row_page_size", args.row_page_size,
              maps_rows ? call.choose.size("row_page_size", {1, 4}) : 0);
  call.option("k", args.k, call.choose.size("k", {1, 2, 12}));
  call.option("listing", args.listing, call.choose.pick("listing", {0, 1, 2}));
  const int64_t each = args.listing == ONEPASS_LIST_POOLS ? 1 : std::max(args.pool_size, 1);
  const int64_t tail = args.listing == ONEPASS_LIST_TOKENS_AND_TAIL ? each - 1 : 0;
  call.writes("indices", args.indices, kInt, batch.axes + (args.k * each + tail));
  call.may_write("counts", args.counts, kInt, batch.axes);
}

void select_append(Draft& call) {
  auto& args = call.start(onepass_select_append_query, onepass_select_append);
  const Types types(call);
  const Batch batch(call, args.cu_seqlens, types.index);
  index_cache(call, args, types, batch.requests, true);
  const int64_t pool_size = std::max(args.pool_size, 1);
  call.reads("keys", args.keys, types.activation, batch.axes + 128);
  call.may_read("gates", args.gates, types.activation, batch.axes + 128);
  call.reads_whole("position_bias", args.position_bias, types.weight, {pool_size, 128},
                   call.choose.flag("position_bias"));
  const bool norms = call.may_read("norm_weight", args.norm_weight, types.weight, {128});
  call.reads("norm_bias", args.norm_bias, types.weight, {128},
             call.choose.flag("norm_bias") && norms);
  const bool has_slots = call.may_read("slots", args.slots, types.index, {batch.requests});
  call.writes("recent", args.recent, types.activation,
              {has_slots ? call.choose.size("pool", {3, 0}) : batch.requests,
               call.choose.size("places", {pool_size - 1, pool_size + 2}), 2, 128},
              has_slots || pool_size > 1);
  call.option("norm_eps", args.norm_eps, 1e-6F);
}

// Hyper-connections

void hyper_connection(Draft& call) {
  auto& args = call.start(onepass_hyper_connection_query, onepass_hyper_connection);
  const Types types(call);
  const int64_t tokens = call.choose.size("tokens", {1, 0, 3});
  const int64_t width = call.choose.size("width", {8, 40, 128, 520});
  call.reads("streams", args.streams, types.activation, {tokens, 4, width});
  const bool writes = call.may_read("update", args.update, types.activation, {tokens, width});
  call.reads("post", args.post, kFloat, {tokens, 4}, writes);
  call.reads("comb", args.comb, kFloat, {tokens, 4, 4}, writes);
  call.writes("new_streams", args.new_streams, types.activation, {tokens, 4, width}, writes);

  const bool reads = call.choose.flag("out") || !writes;
  const int64_t logits = reads ? call.choose.pick("logits", {24, 4, 0}) : 0;
  call.writes("out", args.out, types.activation, {tokens, width}, reads);
  call.reads("norm_weight", args.norm_weight, types.weight, {width},
             call.choose.flag("norm_weight") && reads);
  call.reads("weight", args.weight, types.weight, {logits, 4 * width}, logits > 0);
  call.reads("bias", args.bias, types.weight, {logits}, logits > 0);
  call.reads("scale", args.scale, types.weight, {logits == 24 ? 3 : 1}, logits > 0);
  call.writes("next_post", args.next_post, kFloat, {tokens, 4}, logits == 24);
  call.writes("next_comb", args.next_comb, kFloat, {tokens, 4, 4}, logits == 24);
  fp8_options(call, args.fp8);
  const bool quantizes = call.choose.flag("fp8") && reads && width % 128 == 0;
  call.writes("out_codes", args.out_codes, kE4m3, {tokens, width}, quantizes);
  call.writes("out_scales", args.out_scales, kFloat, {tokens, width / 128}, quantizes);
  call.option("mix_eps", args.mix_eps, 1e-6F);
  call.option("streams_eps", args.streams_eps, 1e-6F);
  call.option("norm_eps", args.norm_eps, 1e-6F);
  call.option("sinkhorn_rounds", args.sinkhorn_rounds, call.choose.size("rounds", {1, 20}));
}

}  // namespace

std::span<const ValidCall> valid_calls() {
  static constexpr auto kCalls = std::to_array<ValidCall>({
      {"rms_norm", rms_norm},
      {"mtp_norm", mtp_norm},
      {"mtp_project", mtp_project},
      {"linear", linear},
      {"swiglu", swiglu},
      {"fp8_gate_up", fp8_gate_up},
      {"fp8_ffn", fp8_ffn},
      {"route", route},
      {"moe", moe},
      {"grouped_ffn", grouped_ffn},
      {"kda_prepare", kda_prepare},
      {"delta_mixer", delta_mixer},
      {"delta_step", delta_step},
      {"gqa", gqa},
      {"masked_attention", masked_attention},
      {"mask_to_indices", mask_to_indices},
      {"sparse_attention", sparse_attention},
      {"sparse_append", sparse_append},
      {"top_k", top_k},
      {"select_keys", select_keys},
      {"select_append", select_append},
      {"hyper_connection", hyper_connection},
  });
  return kCalls;
}

}  // namespace onepass
