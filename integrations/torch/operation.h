// Calls an operation of the C API on PyTorch's current stream, with scratch memory from PyTorch's
// allocator.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include "failure.h"
#include "onepass/core.h"

namespace onepass::torch_bridge {

enum class Action : uint8_t { kRun, kQuery };

void* current_stream(onepass_device device);

// Adds the workspace that a query asked for to `context`, and returns it. It must outlive the call.
// The library lends its own counters.
std::optional<torch::stable::Tensor> provide_scratch(const onepass_needs& needs,
                                                     onepass_device device,
                                                     onepass_context& context);

// An operation's C arguments and its two C functions.
template <typename Args, onepass_status (*kQuery)(const Args*, onepass_needs*),
          onepass_status (*kRun)(const Args*, const onepass_context*)>
struct Operation {
  Args args{.struct_size = sizeof(Args)};

  void perform(Action action, onepass_device device) const {
    if (action == Action::kRun) {
      run(device);
    } else {
      query(current_stream(device));
    }
  }

 private:
  onepass_needs query(void* stream) const {
    onepass_needs needs{.struct_size = sizeof(needs), .stream = stream};
    check(kQuery(&args, &needs));
    return needs;
  }

  // A query repeats the run's checks and plan, and a refused run costs more still. So an operation
  // runs without a query until it first lacks scratch memory, and is queried before each run from
  // then on. A run that lacks scratch memory has launched nothing.
  void run(onepass_device device) const {
    static std::atomic<bool> has_needed_scratch = false;
    onepass_context context{.struct_size = sizeof(context), .stream = current_stream(device)};
    if (device.backend == ONEPASS_CPU) {  // The CPU never needs scratch memory.
      check(kRun(&args, &context));
      return;
    }
    if (!has_needed_scratch) {
      const onepass_status status = kRun(&args, &context);
      if (status != ONEPASS_INVALID_ARGUMENT || !needs_scratch(context.stream)) {
        check(status);
        return;
      }
      has_needed_scratch = true;
    }
    const auto workspace = provide_scratch(query(context.stream), device, context);
    check(kRun(&args, &context));
  }

  bool needs_scratch(void* stream) const { return query(stream).workspace_bytes > 0; }
};

}  // namespace onepass::torch_bridge
