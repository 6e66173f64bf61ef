// The provider's own kernel for a node. A custom op cannot decline a node, so it calls this.
#pragma once

#include <string>
#include <string_view>

#include "node.h"

namespace onepass::ort {

class BuiltInKernel {
 public:
  // Creating it may allocate, so it cannot wait for a run that is under capture.
  BuiltInKernel(const Variant& variant, Ort::ConstKernelInfo info, int release);

  [[nodiscard]] bool exists() const { return op_ != nullptr; }

  // If the provider has no such kernel, the error gives `reason`, for which it was needed.
  void run(OrtKernelContext* context, const Step& step, std::string_view reason);

 private:
  Variant variant_;
  size_t input_count_;
  size_t output_count_;
  Ort::Op op_{nullptr};
  std::string why_absent_;
};

}  // namespace onepass::ort
