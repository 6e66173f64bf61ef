#include "node.h"

#include <algorithm>

namespace onepass::ort {
namespace {

[[noreturn]] void reject(const std::string& name, const std::string& expected, int64_t got) {
  throw Ort::Exception(std::string(kOperator) + ": " + name + ": expected " + expected + ", got " +
                           std::to_string(got),
                       ORT_INVALID_ARGUMENT);
}

int64_t positive(const char* name, int64_t value) {
  if (value <= 0 || value > INT32_MAX) reject(name, "a positive 32-bit number", value);
  return value;
}

Shape shape_of_rank(const char* name, Ort::ConstValue value, size_t rank) {
  Shape shape = shape_of(value);
  if (shape.size() != rank) reject(name, std::to_string(rank) + " axes", std::ssize(shape));
  return shape;
}

int64_t read_total_length(Ort::ConstValue value) {
  const auto count = static_cast<int64_t>(value.GetTensorTypeAndShapeInfo().GetElementCount());
  if (count != 1) reject("total_sequence_length", "1 element", count);
  return positive("total_sequence_length", *value.GetTensorData<int32_t>());
}

// ONNX Runtime checks no attribute of a custom op, and one of another type would pass for absent.
void check_attribute_types(Ort::ConstKernelInfo info) {
  for (const Attribute& attribute : kAttributes) {
    const OrtOpAttrType type = find_attribute_type(info, attribute.name);
    if (type == ORT_OP_ATTR_UNDEFINED || type == attribute.type) continue;
    throw Ort::Exception(
        std::string(kOperator) + ": " + attribute.name + ": the attribute has the wrong type",
        ORT_INVALID_GRAPH);
  }
}

}  // namespace

OrtOpAttrType find_attribute_type(Ort::ConstKernelInfo info, const char* name) {
  if (find_attribute<int64_t>(info, name)) return ORT_OP_ATTR_INT;
  if (find_attribute<float>(info, name)) return ORT_OP_ATTR_FLOAT;
  if (find_attribute<std::string>(info, name)) return ORT_OP_ATTR_STRING;
  const OrtApi& api = Ort::GetApi();
  size_t count = 0;
  if (Ort::Status(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &count)).IsOK()) {
    return ORT_OP_ATTR_INTS;
  }
  if (Ort::Status(api.KernelInfoGetAttributeArray_float(info, name, nullptr, &count)).IsOK()) {
    return ORT_OP_ATTR_FLOATS;
  }
  return ORT_OP_ATTR_UNDEFINED;
}

Attributes::Attributes(Ort::ConstKernelInfo info) {
  check_attribute_types(info);
  const auto get = [info]<typename T>(const char* name, const T& fallback) {
    return find_attribute<T>(info, name).value_or(fallback);
  };
  heads = positive("num_heads", get("num_heads", int64_t{0}));
  kv_heads = positive("kv_num_heads", get("kv_num_heads", int64_t{0}));
  window = get("local_window_size", int64_t{-1});
  cache_bits = get("kv_cache_bit_width", int64_t{0});
  scale = get("scale", 0.0F);
  softcap = get("softcap", 0.0F);
  const float epsilon = get("qk_norm_epsilon", 1e-6F);
  q_epsilon = get("q_norm_epsilon", epsilon);
  k_epsilon = get("k_norm_epsilon", epsilon);
  causal = get("causal", int64_t{1});
  rotary = get("do_rotary", int64_t{0}) == 1;
  interleaved = get("rotary_interleaved", int64_t{0}) == 1;
  smooth_softmax = get("smooth_softmax", int64_t{0}) == 1;
  windowed_cache = get("sliding_window_cache", int64_t{0}) == 1;
  outputs_scores = get("qk_output", int64_t{0}) != 0;
  k_quantisation = get("k_quant_type", std::string("NONE"));
  v_quantisation = get("v_quant_type", std::string("NONE"));
}

Step::Step(Ort::KernelContext context, const Attributes& attributes) {
  const size_t input_count = context.GetInputCount();
  for (size_t i = 0; i < input_count; ++i) inputs.at(i) = context.GetInput(i);

  const Shape query = shape_of_rank("query", inputs[kQuery], 3);
  const int64_t heads = attributes.heads + (inputs[kKey] == nullptr ? 2 * attributes.kv_heads : 0);
  if (query[2] % heads != 0) {
    reject("query", "a width that is a multiple of " + std::to_string(heads), query[2]);
  }
  batch = query[0];
  tokens = query[1];
  head_size = query[2] / heads;
  total_length = read_total_length(inputs[kTotalLength]);

  int64_t capacity = total_length;
  if (inputs[kPastKey] != nullptr) {
    const int64_t past = shape_of_rank("past_key", inputs[kPastKey], 4)[2];
    capacity = attributes.windowed_cache ? past : std::max(past, total_length);
  }
  const int64_t row = attributes.cache_bits == 4 ? (head_size + 1) / 2 : head_size;
  const Shape present = {batch, attributes.kv_heads, capacity, row};
  output_shapes = {Shape{batch, tokens, attributes.heads * head_size}, present, present,
                   Shape{batch, attributes.heads, tokens, total_length}};

  const size_t output_count = context.GetOutputCount();
  for (size_t i = 0; i < output_count; ++i) {
    outputs.at(i) = context.GetOutput(i, output_shapes.at(i));
  }
}

}  // namespace onepass::ort
