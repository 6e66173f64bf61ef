#include "runtime/bad_value_log.h"

#include <atomic>

#include "core/error.h"
#include "runtime/memo.h"
#include "runtime/runtime.h"

namespace onepass {
namespace {

// Each context has its own, since a mapping ends with the context that made it. It is a whole page
// because mapping pins whole pages, and refuses one that is mapped already.
struct alignas(4096) ReportPage {
  BadValue report;
  int device;
  ReportPage* next;
};

// A list that only grows, so that every call can search it without a lock. Pages are never freed:
// a kernel may outlive static destructors, and its report may outlive its context.
std::atomic<ReportPage*>& first_page() {
  static std::atomic<ReportPage*> first;
  return first;
}

// Returns the address of its report on the GPU.
BadValue* add_page() {
  auto* const page = new ReportPage{.device = current_device(), .next = first_page()};
  while (!first_page().compare_exchange_weak(page->next, page)) {
  }
  return &static_cast<ReportPage*>(map_to_gpu(page, sizeof(ReportPage)))->report;
}

BadValue* find_report(int device) {
  for (ReportPage* page = first_page(); page != nullptr; page = page->next) {
    if (page->device == device && std::atomic_ref(page->report.rule).load() != nullptr)
      return &page->report;
  }
  return nullptr;
}

}  // namespace

BadValue* current_report() {
  static Memo<Context, BadValue*> reports;
  return reports.get(current_context(), add_page);
}

bool has_bad_value(int device) { return find_report(device) != nullptr; }

void raise_bad_value(int device) {
  BadValue* const found = find_report(device);
  if (found == nullptr) return;
  // Kernels may still be reporting, so the rest is read as close to the rule as can be.
  const BadValue report{.rule = std::atomic_ref(found->rule).exchange(nullptr),
                        .element = std::atomic_ref(found->element).load(),
                        .value = std::atomic_ref(found->value).load()};
  const ValueRule* rule = report.rule;
  if (rule == nullptr) return;  // Another thread has raised it.
  reject(
      concat("an earlier call of ", rule->op, " on cuda:", device), "valid values",
      concat(report.value, " as element ", report.element, " of ", rule->argument,
             ", which must be ", rule->expected,
             ". What depends on it is NaN or was not stored. ONEPASS_CHECK=1 stops at that call"),
      ONEPASS_EARLIER_BAD_VALUE);
}

}  // namespace onepass
