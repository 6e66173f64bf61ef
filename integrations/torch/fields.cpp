#include "fields.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "onepass/norm.h"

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

}  // namespace

onepass_tensor to_tensor(const Argument& argument) {
  onepass_tensor view{};
  if (argument.is_none()) return view;
  const auto& source = argument.as<Tensor>();
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(source.get(), &code));
  view.data = source.data_ptr();
  view.dtype = translate_dtype(code);
  if (view.dtype == ONEPASS_ABSENT) {
    argument.reject(
        "one of float16, bfloat16, float32, float8_e4m3fn, int8, int32, int64, uint8 and bool",
        foreign_dtype_name(code));
  }
  const auto shape = source.sizes();
  if (shape.size() > ONEPASS_MAX_RANK) {
    argument.reject("at most " + std::to_string(ONEPASS_MAX_RANK) + " axes",
                    std::to_string(shape.size()));
  }
  if (source.is_cuda()) {
    view.device = {ONEPASS_CUDA, source.get_device_index()};
  } else if (!source.is_cpu()) {
    argument.reject("a CPU or CUDA tensor", "one on another device");
  }
  view.rank = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, view.shape);
  std::ranges::copy(source.strides(), view.strides);
  return view;
}

float to_float(const Argument& argument) {
  return argument.is_none() ? 0 : static_cast<float>(argument.as<double>());
}

float to_positive_float(const Argument& argument) {
  const float narrowed = to_float(argument);
  if (!argument.is_none() && !(narrowed > 0))
    argument.reject("a positive number", (std::ostringstream() << argument.as<double>()).str());
  return narrowed;
}

int32_t to_int32(const Argument& argument) {
  const int64_t value = argument.is_none() ? 0 : argument.as<int64_t>();
  if (!std::in_range<int32_t>(value)) argument.reject("a 32-bit integer", std::to_string(value));
  return static_cast<int32_t>(value);
}

int32_t to_saturated_size(const Argument& argument) {
  if (argument.is_none()) return 0;
  const int64_t size = argument.as<int64_t>();
  if (size <= 0) argument.reject("a positive number", std::to_string(size));
  return static_cast<int32_t>(std::min<int64_t>(size, INT32_MAX));
}

int32_t to_positive_int32(const Argument& argument) {
  return to_saturated_size(argument) == 0 ? 0 : to_int32(argument);
}

bool to_flag(const Argument& argument) { return argument.as<bool>(); }

bool to_negated_flag(const Argument& argument) { return !argument.as<bool>(); }

onepass_padding_slot to_padding_slot(const Argument& argument) {
  return {.slot = to_int32(argument), .is_set = !argument.is_none()};
}

int32_t to_gate_activation(const Argument& argument) {
  const auto& name = argument.as<std::string>();
  if (name == "silu") return ONEPASS_GATE_SILU;
  if (name == "sigmoid") return ONEPASS_GATE_SIGMOID;
  argument.reject("'silu' or 'sigmoid'", "'" + name + "'");
}

}  // namespace onepass::torch_bridge
