#include "core/overlap.h"

#include <algorithm>
#include <cstdint>

#include "core/formats.h"

namespace onepass {
namespace {

uintptr_t address_of(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()); }

uintptr_t byte_stride(const Tensor& tensor, int axis) {
  return tensor.stride(axis) * element_bytes(tensor.dtype());
}

// The bytes that the tensor covers once addresses are taken modulo `period`.
uintptr_t folded_span(const Tensor& tensor, uintptr_t period) {
  uintptr_t span = element_bytes(tensor.dtype());
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    span += (tensor.size(axis) - 1) * (byte_stride(tensor, axis) % period);
  }
  return span;
}

// Whether a and b keep to separate lanes of one of a's strides.
bool interleaved(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < a.rank(); ++axis) {
    const uintptr_t period = byte_stride(a, axis);
    if (period == 0) continue;
    const uintptr_t gap = (address_of(b) % period + period - address_of(a) % period) % period;
    if (folded_span(a, period) <= gap && gap + folded_span(b, period) <= period) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.empty() || b.empty()) return false;
  const auto end_of = [](const Tensor& tensor) {
    return address_of(tensor) + tensor.extent() * element_bytes(tensor.dtype());
  };
  if (end_of(a) <= address_of(b) || end_of(b) <= address_of(a)) return false;
  return !interleaved(a, b) && !interleaved(b, a);
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.empty()) return false;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      if (other != axis && tensor.stride(other) <= tensor.stride(axis)) {
        reach += (tensor.size(other) - 1) * tensor.stride(other);
      }
    }
    if (tensor.stride(axis) <= reach) return true;
  }
  return false;
}

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype()) return false;
  if (!std::ranges::equal(a.shape(), b.shape())) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

}  // namespace onepass
