// PyTorch turns every exception of a kernel into a RuntimeError, and keeps only its message. So the
// status travels beside it, in a thread-local that Python reads when it catches one.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "onepass/core.h"

namespace onepass::torch_bridge {

struct Cause {
  onepass_status status = ONEPASS_OK;
  int32_t device_index = 0;     // The GPU that had no room for the workspace.
  int64_t workspace_bytes = 0;  // The size of that workspace, or 0 for any other failure.
};

class Failure : public std::runtime_error {
 public:
  Failure(const Cause& cause, const std::string& message)
      : std::runtime_error(message), cause_(cause) {}

  [[nodiscard]] const Cause& cause() const { return cause_; }

 private:
  Cause cause_;
};

// Refuses an argument, in the words that the C API uses.
[[noreturn]] void reject(std::string_view op, std::string_view name, std::string_view expected,
                         std::string_view got);

// Throws the C API's last error, unless the status is ONEPASS_OK.
void check(onepass_status status);

// Leaves a cause for the operator `take_failure`, which returns its fields and forgets it.
void publish(const Cause& cause);

}  // namespace onepass::torch_bridge
