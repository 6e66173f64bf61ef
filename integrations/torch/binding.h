// Makes PyTorch operators from tables of fields, through PyTorch's stable ABI.
//
// An operation is a struct that derives from Operation, or has a `perform` of its own, with:
//   kName                      the name that its errors bear
//   void fields(auto& field)   its table, which starts with a tensor
//
// The table has a row for each argument, in the schema's order:
//   field(name, C field, kind)
//   field(name, C field, kind, what the Python function calls it, if that differs)
//
// It is walked once to make the schema, and on each call to fill the C fields.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "failure.h"
#include "fields.h"
#include "operation.h"

namespace onepass::torch_bridge {

using Library = torch::stable::detail::StableLibrary;
using BoxedKernel = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

struct Parameter {
  std::string_view name;
  std::string_view python_name;
  SchemaType schema;
};

// Takes ownership of every argument on the stack, so that none leaks if another is refused.
std::vector<Value> unbox(std::span<const Parameter> parameters, const StableIValue* stack);

// Publishes a failure's status, and throws its message with the Python name of the field at fault.
[[noreturn]] void throw_to_python(const Failure& failure, std::span<const Parameter> parameters);

// Defines the operator `name`, and `query_<name>`, which makes the same checks and runs nothing.
void define(Library& library, const std::string& name, std::span<const Parameter> parameters,
            BoxedKernel run, BoxedKernel query);

template <typename Op>
std::span<const Parameter> parameters_of() {
  static const auto kParameters = [] {
    std::vector<Parameter> parameters;
    const auto declare = [&](std::string_view name, const auto& /*field*/, const auto& kind,
                             std::string_view python_name = {}) {
      parameters.push_back({.name = name, .python_name = python_name, .schema = kind.schema});
    };
    Op().fields(declare);
    return parameters;
  }();
  return kParameters;
}

template <typename Op, Action kAction>
void boxed_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  publish({});  // A caller that went round Python's wrappers may have left a failure unread.
  const std::vector<Value> values = unbox(parameters_of<Op>(), stack);
  try {
    const auto& first_tensor = std::get<Tensor>(values.front());
    onepass_device device{};
    size_t row = 0;
    const auto fill = [&]<typename Field>(std::string_view name, Field& field,
                                          const Kind<Field>& kind,
                                          std::string_view /*python_name*/ = {}) {
      field = kind.convert({Op::kName, name, values[row], first_tensor});
      if constexpr (std::is_same_v<Field, onepass_tensor>) {
        if (row == 0) device = field.device;
      }
      ++row;
    };
    Op op;
    op.fields(fill);
    op.perform(kAction, device);
  } catch (const Failure& failure) {
    throw_to_python(failure, parameters_of<Op>());
  }
}

// A schema is fixed, so an operation that only sometimes writes a tensor is bound under two names.
template <typename Op>
void bind(Library& library, const std::string& name = Op::kName) {
  define(library, name, parameters_of<Op>(), boxed_kernel<Op, Action::kRun>,
         boxed_kernel<Op, Action::kQuery>);
}

}  // namespace onepass::torch_bridge
