// One node of a model: its attributes, and the tensors of one of its runs.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "schema.h"

namespace onepass::ort {

// T is int64_t, float or std::string. The defaults went with the schema that ours replaces.
template <typename T>
std::optional<T> find_attribute(Ort::ConstKernelInfo info, const char* name) {
  try {
    return info.GetAttribute<T>(name);
  } catch (const Ort::Exception&) {
    return std::nullopt;
  }
}

// ORT_OP_ATTR_UNDEFINED if the node lacks the attribute.
OrtOpAttrType find_attribute_type(Ort::ConstKernelInfo info, const char* name);

struct Attributes {
  explicit Attributes(Ort::ConstKernelInfo info);

  int64_t heads;
  int64_t kv_heads;
  int64_t window;
  int64_t cache_bits;
  int64_t causal;
  float scale;
  float softcap;
  float q_epsilon;
  float k_epsilon;
  bool rotary;
  bool interleaved;
  bool smooth_softmax;
  bool windowed_cache;
  bool outputs_scores;
  std::string k_quantisation;
  std::string v_quantisation;
};

using Shape = std::vector<int64_t>;

// Both kernels write into outputs that already exist, so this allocates them. It checks only what
// their shapes depend on, and leaves the rest to the kernel.
struct Step {
  Step(Ort::KernelContext context, const Attributes& attributes);

  std::array<Ort::ConstValue, kInputCount> inputs;  // Null where absent.
  std::array<Ort::UnownedValue, kOutputCount> outputs;
  std::array<Shape, kOutputCount> output_shapes;
  int64_t batch;
  int64_t tokens;
  int64_t head_size;
  int64_t total_length;
};

inline Shape shape_of(Ort::ConstValue value) {
  return value.GetTensorTypeAndShapeInfo().GetShape();
}

// The provider's arena ties scratch memory to the stream, so it can be returned before the work
// that uses it has run.
inline Ort::MemoryAllocation borrow_scratch(OrtKernelContext* context, const OrtMemoryInfo* memory,
                                            OrtAllocator* allocator, size_t bytes) {
  void* data = nullptr;
  Ort::ThrowOnError(Ort::GetApi().KernelContext_GetScratchBuffer(context, memory, bytes, &data));
  return {allocator, data, bytes};
}

}  // namespace onepass::ort
