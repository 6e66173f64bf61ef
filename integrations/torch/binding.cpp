#include "binding.h"

#include <memory>
#include <optional>
#include <stdexcept>

namespace onepass::torch_bridge {
namespace {

using torch::stable::detail::to;

// The conversion in the headers of torch 2.11 leaks a copy of each string.
std::string take_string(StableIValue boxed) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(
      to<StringHandle>(boxed), torch_delete_string);
  size_t length = 0;
  const char* characters = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &characters));
  return {characters, length};
}

Value take_value(const SchemaType& schema, StableIValue boxed) {
  if (schema.is_optional) {
    const auto content = to<std::optional<StableIValue>>(boxed);
    if (!content) return {};
    boxed = *content;
  }
  switch (schema.type) {
    case Type::kTensor:
      return to<Tensor>(boxed);
    case Type::kFloat:
      return to<double>(boxed);
    case Type::kInt:
    case Type::kSymInt:
      return to<int64_t>(boxed);
    case Type::kBool:
      return to<bool>(boxed);
    case Type::kString:
      return take_string(boxed);
    case Type::kScalarType:
      return to<ScalarType>(boxed);
  }
  return {};
}

const char* spelling_of(Type type) {
  switch (type) {
    case Type::kTensor:
      return "Tensor";
    case Type::kFloat:
      return "float";
    case Type::kInt:
      return "int";
    case Type::kSymInt:
      return "SymInt";
    case Type::kBool:
      return "bool";
    case Type::kString:
      return "str";
    case Type::kScalarType:
      return "ScalarType";
  }
  return "";
}

std::string schema_of(const std::string& name, std::span<const Parameter> parameters,
                      Action action) {
  std::string list;
  char alias_set = 'a';
  for (const Parameter& parameter : parameters) {
    const auto& [type, is_written, is_optional, default_value] = parameter.schema;
    if (!list.empty()) list += ", ";
    list += spelling_of(type);
    if (is_written && action == Action::kRun) list += {'(', alias_set++, '!', ')'};
    list.append(is_optional ? "? " : " ").append(parameter.name);
    if (default_value != nullptr) list.append("=").append(default_value);
  }
  return name + "(" + list + ") -> ()";
}

Library kernels_for(const char* dispatch_key) {
  return {Library::Kind::IMPL, "onepass", dispatch_key, __FILE__, __LINE__};
}

// Removes the text up to the next ": " from `rest`, and returns it.
std::string_view take_part(std::string_view& rest) {
  const size_t end = rest.find(": ");
  const std::string_view part = rest.substr(0, end);
  rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 2);
  return part;
}

}  // namespace

std::vector<Value> unbox(std::span<const Parameter> parameters, const StableIValue* stack) {
  std::vector<Value> values;
  values.reserve(parameters.size());
  for (const Parameter& parameter : parameters)
    values.push_back(take_value(parameter.schema, *stack++));
  return values;
}

void throw_to_python(const Failure& failure, std::span<const Parameter> parameters) {
  std::string message = failure.what();
  std::string_view rest = failure.what();  // A refusal reads "<op>: <field>: expected ...".
  take_part(rest);
  const std::string_view field = take_part(rest);
  for (const auto& [name, python_name, schema] : parameters) {
    if (name == field && !python_name.empty())
      message.append(" (in Python, ").append(name).append(" is ").append(python_name).append(")");
  }
  publish(failure.cause());
  throw std::runtime_error(message);
}

void define(Library& library, const std::string& name, std::span<const Parameter> parameters,
            BoxedKernel run, BoxedKernel query) {
  // Both backends share one kernel, since the C API does the dispatch. A query also answers for the
  // devices that have no kernel.
  static Library cpu = kernels_for("CPU");
  static Library cuda = kernels_for("CUDA");
  static Library any_device = kernels_for("CompositeExplicitAutograd");

  library.def(schema_of(name, parameters, Action::kRun).c_str());
  cpu.impl(name.c_str(), run);
  cuda.impl(name.c_str(), run);

  const std::string query_name = "query_" + name;
  library.def(schema_of(query_name, parameters, Action::kQuery).c_str());
  any_device.impl(query_name.c_str(), query);
}

}  // namespace onepass::torch_bridge
