// The places of requests in a pool.
#pragma once

#include <cstdint>
#include <vector>

#include "core/error.h"
#include "core/tensor.h"
#include "core/views.h"
#include "onepass/core.h"
#include "ops/common/value_checker.h"

namespace onepass {

// The slot that stands for padding, which is -1 unless the engine sets another aside.
class PaddingSlot {
 public:
  PaddingSlot() = default;

  // It must lie within each pool, so that no check of a slot's range has to know of it.
  PaddingSlot(const onepass_padding_slot& given, int pool_size)
      : slot_(given.is_set ? given.slot : -1) {
    if (slot_ < -1 || slot_ >= pool_size)
      reject("padding_slot", concat("-1 to ", pool_size - 1), slot_);
  }

  [[nodiscard]] ONEPASS_INLINE int64_t translate(int64_t slot) const {
    return slot == slot_ ? -1 : slot;
  }

  [[nodiscard]] std::vector<int64_t> read(const ValueChecker& checker, const Tensor& tensor) const {
    std::vector<int64_t> slots = checker.read(tensor);
    for (int64_t& slot : slots) slot = translate(slot);
    return slots;
  }

 private:
  int slot_ = -1;
};

// A table of slots in which all padding reads as -1.
struct Slots {
  Integers given;
  PaddingSlot padding;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(given); }
  ONEPASS_INLINE int64_t operator[](int index) const { return padding.translate(given[index]); }
};

}  // namespace onepass
