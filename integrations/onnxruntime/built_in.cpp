#include "built_in.h"

#include <algorithm>
#include <array>
#include <vector>

namespace onepass::ort {
namespace {

std::vector<Ort::OpAttr> copy_attributes(Ort::ConstKernelInfo info) {
  std::vector<Ort::OpAttr> copies;
  for (const Attribute& attribute : kAttributes) {
    const char* name = attribute.name;
    if (const auto integer = find_attribute<int64_t>(info, name)) {
      copies.emplace_back(name, &*integer, 1, ORT_OP_ATTR_INT);
    } else if (const auto real = find_attribute<float>(info, name)) {
      copies.emplace_back(name, &*real, 1, ORT_OP_ATTR_FLOAT);
    } else if (const auto text = find_attribute<std::string>(info, name)) {
      copies.emplace_back(name, text->c_str(), static_cast<int>(text->size()), ORT_OP_ATTR_STRING);
    }
  }
  return copies;
}

// What the node has and the release's schema lacks, or nothing. Its kernel would just ignore it.
std::string find_newer_feature(Ort::ConstKernelInfo info, int release) {
  for (const Attribute& attribute : kAttributes) {
    if (attribute.first_release > release &&
        find_attribute_type(info, attribute.name) != ORT_OP_ATTR_UNDEFINED) {
      return std::string("attribute ") + attribute.name;
    }
  }
  for (size_t i = input_count_of(release); i < info.GetInputCount(); ++i) {
    if (!info.GetInputName(i).empty()) return "input " + std::to_string(i);
  }
  return {};
}

// Leaves out trailing outputs that have no name.
size_t count_outputs(Ort::ConstKernelInfo info) {
  size_t count = info.GetOutputCount();
  while (count > 1 && info.GetOutputName(count - 1).empty()) --count;
  return count;
}

size_t bytes_of(const Shape& shape, ONNXTensorElementDataType type) {
  size_t bytes = 1;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) bytes = 4;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 ||
      type == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16)
    bytes = 2;
  for (const int64_t size : shape) bytes *= size;
  return bytes;
}

}  // namespace

BuiltInKernel::BuiltInKernel(const Variant& variant, Ort::ConstKernelInfo info, int release)
    : variant_(variant), input_count_(info.GetInputCount()), output_count_(count_outputs(info)) {
  if (const std::string feature = find_newer_feature(info, release); !feature.empty()) {
    why_absent_ = "ONNX Runtime 1." + std::to_string(release) + " has no " + feature;
    return;
  }
  std::array names = {"T", "T_CACHE"};
  const std::array types = {variant.activations, variant.cache};
  const std::vector<Ort::OpAttr> attributes = copy_attributes(info);
  const auto create = [&](size_t type_count) {
    try {
      op_ = Ort::Op::Create(info, kOperator, kDomain, 1, names.data(), types.data(), type_count,
                            attributes.data(), attributes.size(), input_count_, output_count_);
    } catch (const Ort::Exception& error) {
      // onepass may still run the node, as with bfloat16 on the CPU.
      if (why_absent_.empty()) why_absent_ = error.what();
    }
  };
  create(2);
  if (op_ != nullptr || variant.cache != variant.activations) return;

  // A kernel from before quantised caches has no T_CACHE, and always writes both presents.
  output_count_ = std::max<size_t>(output_count_, kPresentValue + 1);
  create(1);
}

void BuiltInKernel::run(OrtKernelContext* context, const Step& step, std::string_view reason) {
  if (op_ == nullptr) {
    throw Ort::Exception("onepass cannot run this node (" + std::string(reason) +
                             "), and nor can the provider: " + why_absent_,
                         ORT_NOT_IMPLEMENTED);
  }
  std::array<const OrtValue*, kInputCount> inputs{};
  std::ranges::copy(step.inputs, inputs.begin());
  std::array<OrtValue*, kOutputCount> outputs{};
  std::ranges::copy(step.outputs, outputs.begin());

  // InvokeOp takes null for an absent input, but not for an absent output.
  Ort::Allocator allocator{nullptr};
  std::vector<Ort::MemoryAllocation> scratch;
  std::vector<Ort::Value> discarded;
  for (size_t i = 0; i < output_count_; ++i) {
    if (outputs[i] != nullptr) continue;
    const OrtMemoryInfo* memory = step.inputs[kQuery].GetTensorMemoryInfo();
    if (allocator == nullptr) allocator = Ort::KernelContext(context).GetAllocator(*memory);
    const Shape& shape = step.output_shapes[i];
    const ONNXTensorElementDataType type = variant_.output_type(i);
    const size_t bytes = bytes_of(shape, type);
    void* data = scratch.emplace_back(borrow_scratch(context, memory, allocator, bytes)).get();
    outputs[i] = discarded.emplace_back(
        Ort::Value::CreateTensor(memory, data, bytes, shape.data(), shape.size(), type));
  }
  op_.Invoke(context, inputs.data(), input_count_, outputs.data(), output_count_);
}

}  // namespace onepass::ort
