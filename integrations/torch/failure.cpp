#include "failure.h"

#include <torch/csrc/stable/library.h>

#include <sstream>
#include <tuple>
#include <utility>

namespace onepass::torch_bridge {
namespace {

Cause& last_failure() {
  thread_local Cause cause;
  return cause;
}

std::tuple<int64_t, int64_t, int64_t> take_failure() {
  const Cause cause = std::exchange(last_failure(), {});
  return {cause.status, cause.device_index, cause.workspace_bytes};
}

}  // namespace

void reject(std::string_view op, std::string_view name, std::string_view expected,
            std::string_view got) {
  std::ostringstream message;
  message << op << ": " << name << ": expected " << expected << ", got " << got;
  throw Failure({.status = ONEPASS_INVALID_ARGUMENT}, message.str());
}

void check(onepass_status status) {
  if (status != ONEPASS_OK) throw Failure({.status = status}, onepass_last_error());
}

void publish(const Cause& cause) { last_failure() = cause; }

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) {
  library.def("take_failure() -> (int status, int device_index, int workspace_bytes)");
}

STABLE_TORCH_LIBRARY_IMPL(onepass, CompositeExplicitAutograd, library) {
  library.impl("take_failure", TORCH_BOX(take_failure));
}

}  // namespace onepass::torch_bridge
