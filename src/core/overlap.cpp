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

// A tensor's addresses along those of its axes whose byte stride is below `limit`.
struct Footprint {
  const Tensor& tensor;
  uintptr_t limit;

  [[nodiscard]] uintptr_t stride(int axis) const {
    const uintptr_t bytes = byte_stride(tensor, axis);
    return tensor.size(axis) > 1 && bytes < limit ? bytes : 0;
  }

  [[nodiscard]] uintptr_t largest_stride() const {
    uintptr_t largest = 0;
    for (int axis = 0; axis < tensor.rank(); ++axis) largest = std::max(largest, stride(axis));
    return largest;
  }

  // The bytes that it covers once addresses are taken modulo `period`.
  [[nodiscard]] uintptr_t span(uintptr_t period = UINTPTR_MAX) const {
    uintptr_t bytes = element_bytes(tensor.dtype());
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      bytes += (tensor.size(axis) - 1) * (stride(axis) % period);
    }
    return bytes;
  }

  [[nodiscard]] uintptr_t begin() const { return address_of(tensor); }
  [[nodiscard]] uintptr_t end() const { return begin() + span(); }
};

// Whether a and b keep to separate lanes of one of a's strides.
bool interleaved(const Footprint& a, const Footprint& b) {
  for (int axis = 0; axis < a.tensor.rank(); ++axis) {
    const uintptr_t period = a.stride(axis);
    if (period == 0) continue;
    const uintptr_t gap = (b.begin() % period + period - a.begin() % period) % period;
    if (a.span(period) <= gap && gap + b.span(period) <= period) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const Tensor& first, const Tensor& second) {
  if (first.empty() || second.empty()) return false;
  for (uintptr_t limit = UINTPTR_MAX;;) {
    const Footprint a{first, limit};
    const Footprint b{second, limit};
    if (a.end() <= b.begin() || b.end() <= a.begin()) return false;
    if (interleaved(a, b) || interleaved(b, a)) return false;

    // If both repeat with one stride and fit inside it together, as in the padded pages of a pool,
    // only what lies within a page matters.
    limit = a.largest_stride();
    if (limit == 0 || limit != b.largest_stride()) return true;
    const uintptr_t end = std::max(Footprint{first, limit}.end(), Footprint{second, limit}.end());
    if (end - std::min(a.begin(), b.begin()) > limit) return true;
  }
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
