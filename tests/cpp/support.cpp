#include "support.h"

#include <array>

#include "core/formats.h"
#include "core/tensor.h"
#include "math/rounding.h"

namespace onepass {
namespace {

// Calls body(elements) with a pointer of the tensor's storage type.
template <typename Body>
void with_elements(const onepass_tensor& tensor, Body body) {
  switch (tensor.dtype) {
    case ONEPASS_FLOAT32:
      return body(static_cast<float*>(tensor.data));
    case ONEPASS_BFLOAT16:
      return body(static_cast<BFloat16*>(tensor.data));
    case ONEPASS_INT32:
      return body(static_cast<int32_t*>(tensor.data));
    case ONEPASS_BOOL:
    case ONEPASS_UINT8:
    case ONEPASS_FLOAT8_E4M3:
      return body(static_cast<uint8_t*>(tensor.data));
    default:
      FAIL() << "no storage type for dtype " << tensor.dtype;
  }
}

float load(BFloat16 element) { return to_float(element); }
float load(auto element) { return static_cast<float>(element); }

void store(BFloat16& element, float value) { element = from_float<BFloat16>(value); }
template <typename T>
void store(T& element, float value) {
  element = static_cast<T>(value);
}

}  // namespace

onepass_tensor view(void* data, onepass_dtype dtype, const Sizes& shape, const Sizes& strides) {
  onepass_tensor tensor{.data = data, .dtype = dtype, .rank = static_cast<int32_t>(shape.size())};
  int64_t dense_stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = strides.empty() ? dense_stride : strides[axis];
    if (strides.empty()) dense_stride *= shape[axis];
  }
  return tensor;
}

Values values_of(const onepass_tensor& tensor) {
  Values values(Tensor("tensor", tensor).extent());
  with_elements(tensor, [&](const auto* elements) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = load(elements[i]);
  });
  return values;
}

Values runs(size_t length, const Values& values) {
  Values result;
  for (const float value : values) result.insert(result.end(), length, value);
  return result;
}

Values cycles(size_t count, const Values& values) {
  Values result;
  for (size_t i = 0; i < count; ++i) result.insert(result.end(), values.begin(), values.end());
  return result;
}

onepass_tensor TensorTest::tensor(onepass_dtype dtype, const Sizes& shape, const Values& values) {
  size_t count = 1;
  for (const int64_t size : shape) count *= size;
  auto& buffer =
      buffers_.emplace_back(ceil_div(count * element_bytes(dtype), sizeof(std::max_align_t)));
  const onepass_tensor result = view(buffer.data(), dtype, shape);
  with_elements(result, [&](auto* elements) {
    for (size_t i = 0; i < count; ++i) store(elements[i], values[i % values.size()]);
  });
  return result;
}

onepass_tensor TensorTest::bf16(const Sizes& shape, const Values& values) {
  return tensor(ONEPASS_BFLOAT16, shape, values);
}

std::string outcome_of(onepass_status status) {
  constexpr std::array kFailures{"invalid: ", "unsupported: ", "cuda: ", "internal: "};
  return status == ONEPASS_OK ? "ok" : kFailures.at(status - 1) + std::string(onepass_last_error());
}

std::string agreed_outcome(const std::function<onepass_status(onepass_needs*)>& query,
                           const std::function<onepass_status()>& run) {
  onepass_needs needs{.struct_size = sizeof(needs), .workspace_bytes = 1, .counter_bytes = 1};
  std::string outcome = outcome_of(query(&needs));
  if (outcome == "ok") {
    EXPECT_EQ(needs.workspace_bytes, 0);
    EXPECT_EQ(needs.counter_bytes, 0);
  }
  onepass_check_device({.backend = -1});  // Displaces the query's message.
  EXPECT_EQ(outcome_of(run()), outcome) << "the run and the query disagree";
  return outcome;
}

}  // namespace onepass
