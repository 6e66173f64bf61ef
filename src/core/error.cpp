#include "core/error.h"

#include <array>
#include <cmath>
#include <cstdio>

namespace onepass {
namespace {

// A fixed buffer, so that reporting an error cannot itself fail.
std::array<char, 512>& last_error() {
  thread_local std::array<char, 512> message{};
  return message;
}

onepass_status record(const char* function, const char* what, onepass_status status) {
  (void)std::snprintf(last_error().data(), last_error().size(), "%s: %s", function, what);
  return status;
}

}  // namespace

void require_finite(std::string_view argument, float value) {
  if (!std::isfinite(value)) reject(argument, "a finite number", value);
}

void require_not_negative(std::string_view argument, float value) {
  require_finite(argument, value);
  if (value < 0) reject(argument, "at least 0", value);
}

onepass_status record_current_error(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(function, error.what(), error.status());
  } catch (const std::exception& error) {
    return record(function, error.what(), ONEPASS_INTERNAL_ERROR);
  } catch (...) {
    return record(function, "unknown exception", ONEPASS_INTERNAL_ERROR);
  }
}

}  // namespace onepass

const char* onepass_last_error() { return onepass::last_error().data(); }
