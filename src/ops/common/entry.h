// The path from a C call to a backend, which every operation shares.
//
// An operation is a class with:
//   Op(const Args&, Call&)             checks the arguments
//   bool empty() const                 whether there is nothing to write
//   void run_cpu() const
//   Plan plan(const Gpu&) const        a pure function of shapes
//   void run_cuda(const Plan&, const onepass_context&) const
// and optionally:
//   void check_values(const ValueChecker&) const
// A Plan with the members `workspace_bytes` and `counter_bytes` asks for scratch memory.
#pragma once

#include <cstddef>

#include "core/call.h"
#include "core/error.h"
#include "onepass/core.h"
#include "ops/common/value_checker.h"
#include "runtime/bad_value_log.h"
#include "runtime/runtime.h"

namespace onepass {

// Copies a caller's struct of any release over a zeroed one of this release.
void read_versioned(const char* name, const void* theirs, void* ours, size_t our_size);

template <typename Struct>
Struct read_versioned(const char* name, const Struct* theirs) {
  Struct ours{};
  read_versioned(name, theirs, &ours, sizeof(Struct));
  return ours;
}

// The stream that a query is about. A struct from before that field means the default stream.
void* read_stream(const onepass_needs* theirs);

void write_needs(const onepass_needs& ours, onepass_needs* theirs);
void check_scratch(const onepass_needs& needs, const onepass_context& context);

template <typename Plan>
onepass_needs needs_of(const Plan& plan) {
  onepass_needs needs{};
  if constexpr (requires { plan.workspace_bytes; }) {
    needs.workspace_bytes = plan.workspace_bytes;
    needs.counter_bytes = plan.counter_bytes;
  }
  return needs;
}

template <typename Op, typename Args>
onepass_status query_op(const char* name, const Args* their_args, onepass_needs* their_needs) {
  return guarded(name, [&] {
    const Args args = read_versioned("args", their_args);
    Call call;
    const Op op(args, call);
    call.check_aliasing();
    onepass_needs needs{};
    if (call.device().backend == ONEPASS_CUDA) {
      const DeviceScope scope(call.device().index);
      void* const stream = read_stream(their_needs);
      if (!op.empty()) needs = needs_of(op.plan(describe_gpu(stream).limited()));
    }
    write_needs(needs, their_needs);
  });
}

template <typename Op, typename Args>
onepass_status run_op(const char* name, const Args* their_args,
                      const onepass_context* their_context) {
  return guarded(name, [&] {
    const Args args = read_versioned("args", their_args);
    onepass_context context =
        their_context != nullptr ? read_versioned("context", their_context) : onepass_context{};
    Call call;
    const Op op(args, call);
    call.check_aliasing();
    const auto check_values = [&] {
      if constexpr (requires { &Op::check_values; }) {
        const ValueChecker checker(call.device(), context.stream);
        if (checker.enabled()) op.check_values(checker);
      }
    };

    if (call.device().backend == ONEPASS_CPU) {
      check_values();
      if (!op.empty()) op.run_cpu();
      return;
    }
    const DeviceScope scope(call.device().index);
    // An error would end a capture, so the report waits for a call outside one.
    if (has_bad_value(call.device().index) && !is_capturing(context.stream))
      raise_bad_value(call.device().index);
    check_values();
    if (op.empty()) return;
    const auto plan = op.plan(describe_gpu(context.stream).limited());
    const onepass_needs needs = needs_of(plan);
    if (needs.counter_bytes > 0 && context.counters == nullptr) {
      context.counters = lend_counters(context.stream);
      context.counter_bytes = ONEPASS_COUNTER_BYTES;
    }
    check_scratch(needs, context);
#ifdef ONEPASS_WITH_CUDA
    op.run_cuda(plan, context);
#endif
  });
}

}  // namespace onepass
