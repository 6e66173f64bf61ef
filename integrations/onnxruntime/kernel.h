// The kernel of one node. Each run goes to onepass if it can, and otherwise to the built-in kernel.
#pragma once

#include <atomic>
#include <string>
#include <string_view>

#include "built_in.h"
#include "node.h"

namespace onepass::ort {

// Runs of one session may call it at the same time.
class Kernel {
 public:
  Kernel(const Variant& variant, Ort::ConstKernelInfo info, int release);

  void run(OrtKernelContext* context);

 private:
  void delegate(OrtKernelContext* context, const Step& step, std::string_view reason);
  void log(OrtKernelContext* context, OrtLoggingLevel level, std::string_view route,
           std::string_view reason = {}) const;

  Variant variant_;
  std::string name_;
  Attributes attributes_;
  BuiltInKernel built_in_;
  bool takes_all_;
  std::atomic_flag has_warned_;
};

}  // namespace onepass::ort
