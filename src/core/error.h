// Failures travel as exceptions inside the library and become a status at the C boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "onepass/core.h"

namespace onepass {

class Error : public std::runtime_error {
 public:
  Error(onepass_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] onepass_status status() const { return status_; }

 private:
  onepass_status status_;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws "<argument>: expected <expected>, got <got>".
template <typename Got>
[[noreturn]] void reject(std::string_view argument, std::string_view expected, const Got& got,
                         onepass_status status = ONEPASS_INVALID_ARGUMENT) {
  throw Error(status, concat(argument, ": expected ", expected, ", got ", got));
}

void require_finite(std::string_view argument, float value);
void require_not_negative(std::string_view argument, float value);

// Stores the exception in flight as this thread's last error, and returns its status.
onepass_status record_current_error(const char* function) noexcept;

// Runs the body of a C function.
template <typename Body>
onepass_status guarded(const char* function, Body body) noexcept {
  try {
    body();
    return ONEPASS_OK;
  } catch (...) {
    return record_current_error(function);
  }
}

}  // namespace onepass
