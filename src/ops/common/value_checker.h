// Reads a call's lengths, slots and indices on the host, and names the first bad one before
// anything is written.
#pragma once

#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace onepass {

class ValueChecker {
 public:
  ValueChecker(onepass_device device, void* stream) : device_(device), stream_(stream) {}

  // Always on the CPU. On a GPU it waits for the stream, so it needs ONEPASS_CHECK=1, and is off
  // during graph capture, where the values do not exist yet.
  [[nodiscard]] bool enabled() const;

  // The elements in row-major order; none if the tensor is absent.
  [[nodiscard]] std::vector<int64_t> read(const Tensor& tensor) const;

  // The tensor as the host can read it, by way of `copy` if it is on a GPU.
  [[nodiscard]] Integers host_view(const Tensor& tensor, std::vector<int64_t>& copy) const;

  void expect_between(const Tensor& tensor, int64_t least, int64_t most) const;

  // Reads where packed sequences start, and checks that this is in range, never decreases, and
  // leaves none more than `longest` tokens.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the check is of use by itself.
  std::vector<int64_t> read_offsets(const Tensor& offsets, int tokens,
                                    int longest = INT32_MAX) const;

 private:
  onepass_device device_;
  void* stream_;
};

}  // namespace onepass
