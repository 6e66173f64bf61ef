#include "bridge.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "python_names.h"

namespace onepass::torch_bridge {
namespace {

// The C shim's codes cover every dtype, whereas scalar_type() throws on the newer ones.
onepass_dtype translate_dtype(int32_t code) {
  static const std::array<std::pair<int32_t, onepass_dtype>, 9> kKnown{{
      {aoti_torch_dtype_bfloat16(), ONEPASS_BFLOAT16},
      {aoti_torch_dtype_float16(), ONEPASS_FLOAT16},
      {aoti_torch_dtype_float32(), ONEPASS_FLOAT32},
      {aoti_torch_dtype_float8_e4m3fn(), ONEPASS_FLOAT8_E4M3},
      {aoti_torch_dtype_int32(), ONEPASS_INT32},
      {aoti_torch_dtype_int64(), ONEPASS_INT64},
      {aoti_torch_dtype_bool(), ONEPASS_BOOL},
      {aoti_torch_dtype_uint8(), ONEPASS_UINT8},
      {aoti_torch_dtype_int8(), ONEPASS_INT8},
  }};
  for (const auto& [theirs, ours] : kKnown) {
    if (theirs == code) return ours;
  }
  return ONEPASS_ABSENT;
}

std::string foreign_dtype_name(int32_t code) {
  if (code == aoti_torch_dtype_float64()) return "float64";
  if (code == aoti_torch_dtype_int16()) return "int16";
  return torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(code));
}

// CPU builds of PyTorch lack this function, so it is looked up rather than linked.
void* current_cuda_stream(int32_t device_index) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto kGetStream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* symbol =
        library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr)
      throw std::runtime_error("onepass: PyTorch's CUDA library is not loaded");
    return reinterpret_cast<GetStream>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(kGetStream(device_index, &stream));
  return stream;
}

}  // namespace

onepass_tensor OpCall::tensor(std::string_view name, const Tensor& source) const {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(source.get(), &code));
  onepass_tensor view{.data = source.data_ptr(), .dtype = translate_dtype(code)};
  if (view.dtype == ONEPASS_ABSENT) {
    reject(name,
           "one of float16, bfloat16, float32, float8_e4m3fn, int8, int32, int64, uint8 and bool",
           foreign_dtype_name(code));
  }
  const auto shape = source.sizes();
  if (shape.size() > ONEPASS_MAX_RANK) {
    reject(name, "at most " + std::to_string(ONEPASS_MAX_RANK) + " axes",
           std::to_string(shape.size()));
  }
  if (source.is_cuda()) {
    view.device = {ONEPASS_CUDA, source.get_device_index()};
  } else if (!source.is_cpu()) {
    reject(name, "a CPU or CUDA tensor", "one on another device");
  }
  view.rank = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, view.shape);
  std::ranges::copy(source.strides(), view.strides);
  return view;
}

onepass_tensor OpCall::tensor(std::string_view name, const OptionalTensor& source) const {
  return source ? tensor(name, *source) : onepass_tensor{};
}

float OpCall::positive(std::string_view name, std::optional<double> value) const {
  const auto narrowed = static_cast<float>(value.value_or(0));
  if (value && !(narrowed > 0)) {
    reject(name, "a positive number", (std::ostringstream() << *value).str());
  }
  return narrowed;
}

int32_t OpCall::positive(std::string_view name, std::optional<int64_t> value) const {
  if (value && *value <= 0) reject(name, "a positive number", std::to_string(*value));
  // These are sizes of windows and groups, where anything larger means "all".
  return static_cast<int32_t>(std::min<int64_t>(value.value_or(0), INT32_MAX));
}

int32_t OpCall::narrow(std::string_view name, int64_t value) const {
  if (!std::in_range<int32_t>(value)) reject(name, "a 32-bit integer", std::to_string(value));
  return static_cast<int32_t>(value);
}

onepass_gate_activation OpCall::gate_activation(const std::string& name) const {
  if (name == "silu") return ONEPASS_GATE_SILU;
  if (name == "sigmoid") return ONEPASS_GATE_SIGMOID;
  reject("gate_activation", "'silu' or 'sigmoid'", "'" + name + "'");
}

void OpCall::reject(std::string_view name, std::string_view expected,
                    const std::string& got) const {
  std::ostringstream message;
  message << op_ << ": " << name << ": expected " << expected << ", got " << got;
  throw std::invalid_argument(with_python_name(message.str()));
}

void OpCall::check(onepass_status status) {
  if (status == ONEPASS_OK) return;
  if (status == ONEPASS_INVALID_ARGUMENT || status == ONEPASS_UNSUPPORTED ||
      status == ONEPASS_EARLIER_BAD_VALUE) {
    throw std::invalid_argument(with_python_name(onepass_last_error()));
  }
  throw std::runtime_error(onepass_last_error());
}

onepass_context OpCall::context_for(onepass_device device) {
  onepass_context context{.struct_size = sizeof(context)};
  if (device.backend == ONEPASS_CUDA) context.stream = current_cuda_stream(device.index);
  return context;
}

OptionalTensor OpCall::provide_scratch(const onepass_needs& needs, onepass_device device,
                                       onepass_context& context) {
  if (needs.counter_bytes > 0) {
    check(onepass_stream_counters(device, context.stream, &context.counters));
    context.counter_bytes = ONEPASS_COUNTER_BYTES;
  }
  if (needs.workspace_bytes == 0) return std::nullopt;
  const auto size = static_cast<int64_t>(needs.workspace_bytes);
  const int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                               aoti_torch_device_type_cuda(), device.index, &handle) != 0) {
    // The stable ABI drops the allocator's exception. Python reads this message to recover it.
    throw std::runtime_error("onepass: could not allocate a workspace of " + std::to_string(size) +
                             " bytes on cuda:" + std::to_string(device.index));
  }
  Tensor workspace(handle);
  context.workspace = workspace.data_ptr();
  context.workspace_bytes = needs.workspace_bytes;
  return workspace;
}

}  // namespace onepass::torch_bridge
