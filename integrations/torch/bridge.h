// Translates PyTorch tensors and streams for the C API, through PyTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "onepass/core.h"
#include "onepass/norm.h"

namespace onepass::torch_bridge {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// One call of an operation. Its errors read like the C API's, and reach Python as ValueError.
class OpCall {
 public:
  explicit OpCall(std::string_view op) : op_(op) {}

  [[nodiscard]] onepass_tensor tensor(std::string_view name, const Tensor& source) const;
  [[nodiscard]] onepass_tensor tensor(std::string_view name, const OptionalTensor& source) const;

  // The C API reads 0 as "not given", so an explicit 0 must not slip through as that.
  [[nodiscard]] float positive(std::string_view name, std::optional<double> value) const;
  [[nodiscard]] int32_t positive(std::string_view name, std::optional<int64_t> value) const;

  [[nodiscard]] int32_t narrow(std::string_view name, int64_t value) const;

  [[nodiscard]] onepass_gate_activation gate_activation(const std::string& name) const;

  [[noreturn]] void reject(std::string_view name, std::string_view expected,
                           const std::string& got) const;

  // Runs on PyTorch's current stream for `device`.
  template <typename Args>
  static void run(onepass_status (*op)(const Args*, const onepass_context*), const Args& args,
                  onepass_device device) {
    const onepass_context context = context_for(device);
    check(op(&args, &context));
  }

  // The same for an operation that may need scratch memory, which PyTorch's allocator provides.
  template <typename Args>
  static void run(onepass_status (*query)(const Args*, onepass_needs*),
                  onepass_status (*op)(const Args*, const onepass_context*), const Args& args,
                  onepass_device device) {
    onepass_context context = context_for(device);
    onepass_needs needs{.struct_size = sizeof(needs), .stream = context.stream};
    check(query(&args, &needs));
    const OptionalTensor workspace = provide_scratch(needs, device, context);
    check(op(&args, &context));
  }

  // Refuses arguments that break an operation's contract, whether or not it has a kernel for them.
  template <typename Args>
  static void require_valid(onepass_status (*query)(const Args*, onepass_needs*),
                            const Args& args) {
    onepass_needs needs{.struct_size = sizeof(needs)};
    const onepass_status status = query(&args, &needs);
    if (status != ONEPASS_UNSUPPORTED) check(status);
  }

  // Runs another operation as a step of this one, whose name its refusals then bear.
  template <typename Step>
  void delegate(Step step) const {
    try {
      step();
    } catch (const std::invalid_argument& refusal) {
      const std::string message = refusal.what();
      throw std::invalid_argument(std::string(op_) + message.substr(message.find(':')));
    }
  }

 private:
  static void check(onepass_status status);
  static onepass_context context_for(onepass_device device);
  static OptionalTensor provide_scratch(const onepass_needs& needs, onepass_device device,
                                        onepass_context& context);

  std::string_view op_;
};

// Registers one implementation under both backends, since the C API does the dispatch.
#define ONEPASS_TORCH_IMPLEMENT(register_kernels)                                   \
  STABLE_TORCH_LIBRARY_IMPL(onepass, CPU, library) { (register_kernels)(library); } \
  STABLE_TORCH_LIBRARY_IMPL(onepass, CUDA, library) { (register_kernels)(library); }

using Library = torch::stable::detail::StableLibrary;

}  // namespace onepass::torch_bridge
