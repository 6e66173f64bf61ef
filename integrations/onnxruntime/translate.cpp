#include "translate.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace onepass::ort {
namespace {

onepass_dtype dtype_of(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return ONEPASS_FLOAT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return ONEPASS_FLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16:
      return ONEPASS_BFLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN:
      return ONEPASS_FLOAT8_E4M3;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8:
      return ONEPASS_INT8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8:
      return ONEPASS_UINT8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return ONEPASS_INT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return ONEPASS_INT64;
    default:
      return ONEPASS_ABSENT;
  }
}

int64_t count_of(Ort::ConstValue value) {
  return static_cast<int64_t>(value.GetTensorTypeAndShapeInfo().GetElementCount());
}

// A layer that attends to another layer's cache passes keys of length 0.
bool borrows_cache(const Step& step) {
  return step.inputs[kKey] != nullptr && count_of(step.inputs[kKey]) == 0;
}

bool has_separate_keys_that_fit(const Attributes& attributes, const Step& step) {
  const Shape expected = {step.batch, borrows_cache(step) ? 0 : step.tokens,
                          attributes.kv_heads * step.head_size};
  return std::ranges::all_of(std::array{kKey, kValue}, [&](Input index) {
    return step.inputs[index] != nullptr && shape_of(step.inputs[index]) == expected;
  });
}

bool scale_fits(const std::string& kind, Ort::ConstValue scale, int64_t channels) {
  if (scale == nullptr) return false;
  return kind == "PER_TENSOR" ? count_of(scale) == 1
                              : kind == "PER_CHANNEL" && count_of(scale) == channels;
}

const char* find_attribute_obstacle(const Attributes& attributes) {
  if (attributes.outputs_scores) return "qk_output is set";
  if (attributes.windowed_cache) return "sliding_window_cache is set";
  if (attributes.cache_bits != 0 && attributes.cache_bits != 8) return "a code is not 8 bits";
  if (attributes.window == 0) return "local_window_size is 0";
  if (attributes.causal != 0 && attributes.causal != 1) return "causal is neither 0 nor 1";
  if (attributes.window > 0 && attributes.causal == 0) return "a window is not causal";
  if (attributes.q_epsilon != attributes.k_epsilon) return "the norms' epsilons differ";
  return nullptr;
}

const char* find_cache_obstacle(const Variant& variant, const Attributes& attributes,
                                const Step& step) {
  const auto& in = step.inputs;
  if ((in[kKey] != nullptr || in[kValue] != nullptr) &&
      !has_separate_keys_that_fit(attributes, step)) {
    return "key and value do not match query";
  }
  if (borrows_cache(step) && in[kPastKey] == nullptr) return "there are no keys";
  const int64_t past = in[kPastKey] == nullptr ? 0 : shape_of(in[kPastKey])[2];
  if (past + (borrows_cache(step) ? 0 : step.tokens) < step.total_length) {
    return "the past is too short for total_sequence_length";
  }
  const bool has_present = step.outputs[kPresentKey] != nullptr;
  if (has_present != (step.outputs[kPresentValue] != nullptr) ||
      (!has_present && !borrows_cache(step))) {
    return "present_key or present_value is not an output";
  }
  const int64_t channels = attributes.kv_heads * step.head_size;
  const bool scales_fit =
      variant.cache == variant.activations
          ? attributes.k_quantisation == "NONE" && attributes.v_quantisation == "NONE"
          : scale_fits(attributes.k_quantisation, in[kKeyScale], channels) &&
                scale_fits(attributes.v_quantisation, in[kValueScale], channels);
  return scales_fit ? nullptr : "the quantisation types do not match the cache and its scales";
}

// Of a tensor on the host. `end` is excluded.
template <typename T>
bool all_within(Ort::ConstValue value, int64_t first, int64_t end) {
  return std::ranges::all_of(std::span(value.GetTensorData<T>(), count_of(value)),
                             [&](T each) { return first <= each && each < end; });
}

// The CPU provider reports lengths that mean something else to onepass, such as right padding.
const char* find_cpu_obstacle(const Attributes& attributes, const Step& step) {
  const auto& in = step.inputs;
  const bool is_first_prompt = step.tokens == step.total_length;
  const bool may_be_padded = is_first_prompt || in[kQuerySeqlens] != nullptr;
  if (!all_within<int32_t>(in[kSeqlensK], may_be_padded ? 0 : step.tokens - 1, step.total_length)) {
    return "seqlens_k is out of range";
  }
  if (!attributes.rotary || in[kPositionIds] == nullptr) return nullptr;
  if (is_first_prompt) return "the CPU provider counts on from a first prompt's first position_ids";
  if (!all_within<int64_t>(in[kPositionIds], 0, shape_of(in[kCos])[0])) {
    return "position_ids is out of range";
  }
  return nullptr;
}

// With query_seqlens, only the device knows whether a chunk is its request's first.
const char* find_cuda_obstacle(const Variant& variant, const Step& step) {
  const bool may_be_first_prompt = step.tokens == step.total_length ||
                                   (step.inputs[kQuerySeqlens] != nullptr && step.tokens > 1);
  if (variant.cache != variant.activations && may_be_first_prompt && !borrows_cache(step)) {
    return "the CUDA provider attends to a first prompt before it is quantised";
  }
  return nullptr;
}

// A step's tensors, which are all contiguous. An absent one gives an absent view.
class Views {
 public:
  Views(const Variant& variant, const Step& step) : variant_(variant), step_(step) {
    if (variant.on_cuda) {
      device_ = {ONEPASS_CUDA, step.inputs[kQuery].GetTensorMemoryInfo().GetDeviceId()};
    }
  }

  onepass_tensor input(Input index) const {
    const Ort::ConstValue value = step_.inputs[index];
    return value == nullptr ? onepass_tensor{} : input(index, shape_of(value));
  }

  onepass_tensor flat_input(Input index) const {
    const Ort::ConstValue value = step_.inputs[index];
    return value == nullptr ? onepass_tensor{} : input(index, {count_of(value)});
  }

  onepass_tensor input(Input index, const Shape& shape) const {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the C API has one tensor type.
    void* data = const_cast<void*>(step_.inputs[index].GetTensorRawData());
    return view(data, variant_.input_type(index), shape);
  }

  onepass_tensor output(Output index, const Shape& shape) const {
    Ort::UnownedValue value = step_.outputs[index];
    return view(value.GetTensorMutableRawData(), variant_.output_type(index), shape);
  }

 private:
  onepass_tensor view(void* data, ONNXTensorElementDataType type, const Shape& shape) const {
    const auto rank = static_cast<int32_t>(shape.size());
    onepass_tensor tensor = {
        .data = data, .dtype = dtype_of(type), .rank = rank, .device = device_};
    if (rank > ONEPASS_MAX_RANK) return tensor;  // The query refuses it by its rank.
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = stride;
      stride *= shape[axis];
    }
    return tensor;
  }

  const Variant& variant_;
  const Step& step_;
  onepass_device device_{};
};

// Of 16-bit [B, S, heads, D].
onepass_tensor slice_heads(onepass_tensor tensor, int64_t first, int64_t count) {
  tensor.data = static_cast<uint16_t*>(tensor.data) + first * tensor.strides[2];
  tensor.shape[2] = count;
  return tensor;
}

void set_tokens(onepass_gqa_args& args, const Attributes& attributes, const Step& step,
                const Views& views) {
  const auto with_heads = [&](int64_t heads) {
    return Shape{step.batch, step.tokens, heads, step.head_size};
  };
  const int64_t heads = attributes.heads;
  const int64_t kv_heads = attributes.kv_heads;
  args.out = views.output(kAttention, with_heads(heads));
  if (step.inputs[kKey] == nullptr) {
    const onepass_tensor packed = views.input(kQuery, with_heads(heads + 2 * kv_heads));
    args.q = slice_heads(packed, 0, heads);
    args.k = slice_heads(packed, heads, kv_heads);
    args.v = slice_heads(packed, heads + kv_heads, kv_heads);
    return;
  }
  args.q = views.input(kQuery, with_heads(heads));
  if (borrows_cache(step)) return;
  args.k = views.input(kKey, with_heads(kv_heads));
  args.v = views.input(kValue, with_heads(kv_heads));
}

void set_caches(onepass_gqa_args& args, const Step& step, const Views& views) {
  if (step.outputs[kPresentKey] == nullptr) {
    args.k_cache = views.input(kPastKey);
    args.v_cache = views.input(kPastValue);
    return;
  }
  args.k_cache = views.output(kPresentKey, step.output_shapes[kPresentKey]);
  args.v_cache = views.output(kPresentValue, step.output_shapes[kPresentValue]);

  // onepass_gqa sees for itself whether past and present share a buffer.
  args.past_k = views.input(kPastKey);
  args.past_v = views.input(kPastValue);
  if (step.inputs[kPastKey] == nullptr && step.inputs[kPastValue] == nullptr) {
    // An empty past, so that the slots of padding are zeroed.
    args.past_k = args.k_cache;
    args.past_v = args.v_cache;
    args.past_k.shape[2] = args.past_v.shape[2] = 0;
  }
}

}  // namespace

const char* find_obstacle(const Variant& variant, const Attributes& attributes, const Step& step) {
  if (const char* obstacle = find_attribute_obstacle(attributes)) return obstacle;
  if (const char* obstacle = find_cache_obstacle(variant, attributes, step)) return obstacle;
  if (step.tokens == 0) return "there are no queries";
  if (step.outputs[kScores] != nullptr) return "output_qk is an output";
  if (attributes.rotary) {
    // The provider refuses this at once, where a kernel of ours could only report it later.
    const Shape table = step.inputs[kCos] == nullptr ? Shape{} : shape_of(step.inputs[kCos]);
    if (table.empty() || table[0] < step.total_length) return "cos_cache has too few rows";
  }
  if (step.inputs[kBias] != nullptr) {
    const Shape bias = shape_of(step.inputs[kBias]);
    if (bias.empty() || bias.back() != step.total_length) {
      return "attention_bias is not total_sequence_length wide";
    }
  }
  return variant.on_cuda ? find_cuda_obstacle(variant, step) : find_cpu_obstacle(attributes, step);
}

onepass_gqa_args translate(const Variant& variant, const Attributes& attributes, const Step& step) {
  const Views views(variant, step);
  const float default_scale = 1.0F / std::sqrt(static_cast<float>(step.head_size));

  // A CUDA graph freezes total_sequence_length, so lengths come from seqlens_k alone.
  onepass_gqa_args args = {
      .struct_size = sizeof(args),
      .seq_lens = views.flat_input(kSeqlensK),
      .q_lens = views.flat_input(kQuerySeqlens),
      .q_norm_weight = views.input(kQueryNormWeight),
      .k_norm_weight = borrows_cache(step) ? onepass_tensor{} : views.input(kKeyNormWeight),
      .bias = views.input(kBias),
      .sinks = views.input(kHeadSink),
      .scale = attributes.scale == 0 ? default_scale : attributes.scale,
      .softcap = attributes.softcap,
      .norm_eps = attributes.q_epsilon,
      .window = static_cast<int32_t>(std::clamp<int64_t>(attributes.window, 0, INT32_MAX)),
      .lookahead = attributes.causal == 1 ? 0 : INT32_MAX,
      .length_offset = 1,
      .interleaved = attributes.interleaved,
      .smooth_softmax = attributes.smooth_softmax};
  set_tokens(args, attributes, step, views);
  set_caches(args, step, views);
  if (attributes.rotary) {
    args.cos = views.input(kCos);
    args.sin = views.input(kSin);
    args.positions = views.input(kPositionIds);
  }
  if (variant.cache != variant.activations) {
    const auto scale_shape = [&](const std::string& kind) {
      return kind == "PER_TENSOR" ? Shape{1} : Shape{attributes.kv_heads, step.head_size};
    };
    args.k_scale = views.input(kKeyScale, scale_shape(attributes.k_quantisation));
    args.v_scale = views.input(kValueScale, scale_shape(attributes.v_quantisation));
  }
  return args;
}

}  // namespace onepass::ort
