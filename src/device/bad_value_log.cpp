#include "device/bad_value_log.h"

#include <array>
#include <atomic>

#include "core/error.h"
#include "device/runtime.h"

namespace onepass {
namespace {

constexpr size_t kPageBytes = 4096;

// A page of its own, because mapping pins whole pages and refuses one that is mapped already.
struct alignas(kPageBytes) Reports {
  std::array<BadValue, kPageBytes / sizeof(BadValue)> by_device;
};

// Never freed: a kernel may outlive static destructors.
Reports& reports() {
  static auto* const kReports = new Reports{};
  return *kReports;
}

}  // namespace

BadValueLog::BadValueLog(std::span<const ValueRule> rules) : rules_(rules.data()) {
  static auto* const kMapped = static_cast<BadValue*>(map_to_gpus(&reports(), sizeof(Reports)));
  report_ = kMapped + current_device();
}

BadValue& report_of(int device) { return reports().by_device.at(device); }

bool has_bad_value(int device) {
  return std::atomic_ref(report_of(device).rule).load(std::memory_order_relaxed) != nullptr;
}

void raise_bad_value(int device) {
  BadValue& report = report_of(device);
  const ValueRule* rule = std::atomic_ref(report.rule).exchange(nullptr);
  if (rule == nullptr) return;
  reject(
      concat("an earlier call of ", rule->op, " on cuda:", device), "valid values",
      concat(report.value, " as element ", report.element, " of ", rule->argument,
             ", which must be ", rule->expected,
             ". What depends on it is NaN or was not stored. ONEPASS_CHECK=1 stops at that call"),
      ONEPASS_EARLIER_BAD_VALUE);
}

}  // namespace onepass
