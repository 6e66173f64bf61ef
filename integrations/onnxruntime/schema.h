// com.microsoft::GroupQueryAttention as ONNX Runtime 1.32 defines it. Earlier releases have a
// subset of these inputs and attributes. A release is named by its minor version.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace onepass::ort {

inline constexpr const char* kDomain = "com.microsoft";
inline constexpr const char* kOperator = "GroupQueryAttention";
inline constexpr int kNewestKnownRelease = 32;

enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kSeqlensK,
  kTotalLength,  // On the host, for every provider.
  kCos,
  kSin,
  kPositionIds,
  kBias,
  kHeadSink,
  kKeyScale,
  kValueScale,
  kQueryNormWeight,
  kKeyNormWeight,
  kQuerySeqlens,
  kInputCount
};

enum Output : uint8_t { kAttention, kPresentKey, kPresentValue, kScores, kOutputCount };

constexpr size_t input_count_of(int release) {
  if (release < 25) return kKeyScale;
  if (release < 28) return kQueryNormWeight;
  return release < 32 ? kQuerySeqlens : kInputCount;
}

struct Attribute {
  const char* name;
  OrtOpAttrType type;
  int first_release = 0;
};

inline constexpr auto kAttributes = std::to_array<Attribute>({
    {"causal", ORT_OP_ATTR_INT, 30},
    {"do_rotary", ORT_OP_ATTR_INT},
    {"k_norm_epsilon", ORT_OP_ATTR_FLOAT, 32},
    {"k_quant_type", ORT_OP_ATTR_STRING, 25},
    {"kv_cache_bit_width", ORT_OP_ATTR_INT, 25},
    {"kv_num_heads", ORT_OP_ATTR_INT},
    {"local_window_size", ORT_OP_ATTR_INT},
    {"num_heads", ORT_OP_ATTR_INT},
    {"q_norm_epsilon", ORT_OP_ATTR_FLOAT, 32},
    {"qk_norm_epsilon", ORT_OP_ATTR_FLOAT, 28},
    {"qk_output", ORT_OP_ATTR_INT},
    {"rotary_interleaved", ORT_OP_ATTR_INT},
    {"scale", ORT_OP_ATTR_FLOAT},
    {"sliding_window_cache", ORT_OP_ATTR_INT, 29},
    {"smooth_softmax", ORT_OP_ATTR_INT},
    {"softcap", ORT_OP_ATTR_FLOAT},
    {"v_quant_type", ORT_OP_ATTR_STRING, 25},
});

// A custom op has fixed types and one provider, so each combination is an op of its own.
struct Variant {
  bool on_cuda;
  ONNXTensorElementDataType activations;
  ONNXTensorElementDataType cache;

  [[nodiscard]] constexpr ONNXTensorElementDataType input_type(size_t index) const {
    switch (index) {
      case kPastKey:
      case kPastValue:
        return cache;
      case kSeqlensK:
      case kTotalLength:
      case kQuerySeqlens:
        return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
      case kPositionIds:
        return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
      case kKeyScale:
      case kValueScale:
        return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
      default:
        return activations;
    }
  }

  [[nodiscard]] constexpr ONNXTensorElementDataType output_type(size_t index) const {
    return index == kPresentKey || index == kPresentValue ? cache : activations;
  }
};

}  // namespace onepass::ort
