// How a kernel reports a bad length, slot or index without anyone waiting for it: it writes to
// mapped host memory, where the next call on that device finds the report and raises it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/portable.h"

namespace onepass {

// What one argument's values must be. An operation lists these in a static array, in the order of
// an enum that its kernels report by.
struct ValueRule {
  std::string_view op;
  std::string_view argument;
  std::string_view expected;
};

// One store writes all of it, so two threads' reports cannot mix.
struct alignas(16) BadValue {
  const ValueRule* rule;  // A host address, which the GPU only passes on. Null if there is none.
  int32_t element;        // In row-major order.
  int32_t value;          // Saturated.
};

// Where kernels that are launched in the current context report, as an address on the GPU.
BadValue* current_report();

// A kernel's handle on its context's report. Of several reports, the last one stays.
class BadValueLog {
 public:
  BadValueLog() = default;

  // For the current context. The rules must outlive every launch.
  explicit BadValueLog(std::span<const ValueRule> rules)
      : report_(current_report()), rules_(rules.data()) {}

#ifdef __CUDACC__
  template <typename Rule>
  __device__ void report(Rule rule, int element, int64_t value) const {
    const auto address = reinterpret_cast<uint64_t>(rules_ + static_cast<int>(rule));
    const auto saturated = static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
    asm volatile("st.volatile.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(report_),
                 "r"(static_cast<uint32_t>(address)), "r"(static_cast<uint32_t>(address >> 32)),
                 "r"(element), "r"(saturated));
  }
#endif

 private:
  BadValue* report_ = nullptr;
  const ValueRule* rules_ = nullptr;
};

bool has_bad_value(int device);

// Clears a report from any context of the device and throws it as ONEPASS_EARLIER_BAD_VALUE, if
// there is one.
void raise_bad_value(int device);

}  // namespace onepass
