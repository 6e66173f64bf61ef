// The kinds of field in an operation's table: how the schema declares an argument, and how its
// value becomes a field of the C API's struct.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "failure.h"
#include "onepass/core.h"

namespace onepass::torch_bridge {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// The compiler specialises a graph on an int, but not on a SymInt, so sizes are SymInts.
enum class Type : uint8_t { kTensor, kFloat, kInt, kSymInt, kBool, kString, kScalarType };

struct SchemaType {
  Type type;
  bool is_written = false;
  bool is_optional = false;
  const char* default_value = nullptr;
};

// An argument that has been taken off PyTorch's stack. The first alternative is None.
using Value = std::variant<std::monostate, Tensor, double, int64_t, bool, std::string, ScalarType>;

// One argument of one call.
struct Argument {
  std::string_view op;
  std::string_view name;
  const Value& value;
  const Tensor& first_tensor;  // The call's first argument, on whose shape others may depend.

  [[nodiscard]] bool is_none() const { return std::holds_alternative<std::monostate>(value); }

  template <typename T>
  [[nodiscard]] const T& as() const {
    return std::get<T>(value);
  }

  [[noreturn]] void reject(std::string_view expected, std::string_view got) const {
    torch_bridge::reject(op, name, expected, got);
  }
};

template <typename Field>
struct Kind {
  SchemaType schema;
  Field (*convert)(const Argument&);
};

// The same kind, but the argument may be None.
template <typename Field>
constexpr Kind<Field> or_none(Kind<Field> kind) {
  kind.schema.is_optional = true;
  return kind;
}

// The same kind, but a call may end before this argument, which saves Python's time to pass it.
template <typename Field>
constexpr Kind<Field> with_default(Kind<Field> kind, const char* python_literal) {
  kind.schema.default_value = python_literal;
  return kind;
}

// These turn None into 0, which the C API reads as "not given". The positive ones refuse an
// explicit 0, which would otherwise slip through as that.
onepass_tensor to_tensor(const Argument& argument);
float to_float(const Argument& argument);
float to_positive_float(const Argument& argument);
int32_t to_int32(const Argument& argument);
int32_t to_positive_int32(const Argument& argument);
int32_t to_saturated_size(const Argument& argument);

bool to_flag(const Argument& argument);
bool to_negated_flag(const Argument& argument);
inline int64_t to_wide_flag(const Argument& argument) { return to_flag(argument) ? 1 : 0; }
int32_t to_gate_activation(const Argument& argument);
onepass_padding_slot to_padding_slot(const Argument& argument);

inline constexpr Kind<onepass_tensor> kRead{{Type::kTensor}, to_tensor};
inline constexpr Kind<onepass_tensor> kWrite{{Type::kTensor, /*is_written=*/true}, to_tensor};
inline constexpr Kind<float> kFloat{{Type::kFloat}, to_float};
inline constexpr Kind<float> kPositiveFloat{{Type::kFloat}, to_positive_float};
inline constexpr Kind<int32_t> kInt32{{Type::kSymInt}, to_int32};
inline constexpr Kind<int32_t> kPositiveInt32{{Type::kSymInt}, to_positive_int32};
inline constexpr Kind<int32_t> kGateActivation{{Type::kString}, to_gate_activation};
inline constexpr Kind<bool> kFlag{{Type::kBool}, to_flag};
inline constexpr Kind<int64_t> kWideFlag{{Type::kBool}, to_wide_flag};

// For a field that skips what Python's argument asks for.
inline constexpr Kind<bool> kNegatedFlag{{Type::kBool}, to_negated_flag};

// The positive size of a window or a group, where anything beyond 32 bits means "all".
inline constexpr Kind<int32_t> kSaturatedSize{{Type::kSymInt}, to_saturated_size};

inline constexpr auto kPaddingSlot =
    with_default(or_none(Kind<onepass_padding_slot>{{Type::kInt}, to_padding_slot}), "None");

// For an argument that most calls end before.
inline constexpr auto kRarelyRead = with_default(or_none(kRead), "None");

// The last rows of every operation that quantises to FP8.
void fp8_fields(auto& field, onepass_fp8_options& fp8) {
  field("ue8m0", fp8.ue8m0, with_default(kFlag, "False"));
  field("amax_floor", fp8.amax_floor, with_default(or_none(kPositiveFloat), "None"));
}

}  // namespace onepass::torch_bridge
