// The tensors of one call, and the checks that concern them together: one device, no aliasing.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/tensor.h"

namespace onepass {

enum class Access : uint8_t { kRead, kWrite };

class Call {
 public:
  Tensor required(std::string_view name, const onepass_tensor& raw, Access access = Access::kRead);
  Tensor optional(std::string_view name, const onepass_tensor& raw, Access access = Access::kRead);

  // Lets `output` be the very same view as `input`.
  void allow_in_place(const Tensor& output, const Tensor& input);

  // Rejects a written tensor that shares memory with itself or with another tensor.
  void check_aliasing() const;

  // The device of the first tensor, which all later ones must share.
  [[nodiscard]] onepass_device device() const { return entries_[0].tensor.device(); }

 private:
  struct Entry {
    Tensor tensor;
    Access access = Access::kRead;
    std::string_view in_place_of;
  };
  static constexpr size_t kMaxTensors = 28;

  std::array<Entry, kMaxTensors> entries_;
  size_t size_ = 0;
};

}  // namespace onepass
