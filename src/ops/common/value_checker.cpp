#include "ops/common/value_checker.h"

#include <functional>
#include <numeric>

#include "core/error.h"
#include "core/formats.h"
#include "core/settings.h"
#include "runtime/runtime.h"

namespace onepass {

bool ValueChecker::enabled() const {
  static const bool kRequested = is_requested("ONEPASS_CHECK");
  return device_.backend == ONEPASS_CPU || (kRequested && !is_capturing(stream_));
}

Integers ValueChecker::host_view(const Tensor& tensor, std::vector<int64_t>& copy) const {
  Integers view = tensor.integers();
  if (device_.backend == ONEPASS_CUDA && !tensor.empty()) {
    copy.resize(tensor.extent());
    copy_to_host(copy.data(), tensor.data(), tensor.extent() * element_bytes(tensor.dtype()),
                 stream_);
    view.elements.data = copy.data();
  }
  return view;
}

std::vector<int64_t> ValueChecker::read(const Tensor& tensor) const {
  if (tensor.empty()) return {};
  std::vector<int64_t> copy;
  const Integers view = host_view(tensor, copy);
  const auto shape = tensor.shape();
  std::vector<int64_t> values(
      std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  for (int i = 0; i < std::ssize(values); ++i) values[i] = view[i];
  return values;
}

void ValueChecker::expect_between(const Tensor& tensor, int64_t least, int64_t most) const {
  const std::vector<int64_t> values = read(tensor);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (values[i] >= least && values[i] <= most) continue;
    std::vector<int64_t> index(tensor.rank());
    int64_t rest = i;
    for (int axis = tensor.rank() - 1; axis >= 0; rest /= tensor.size(axis--)) {
      index[axis] = rest % tensor.size(axis);
    }
    reject(concat(tensor.name(), list_text(index)), concat(least, " to ", most), values[i]);
  }
}

std::vector<int64_t> ValueChecker::read_offsets(const Tensor& offsets, int tokens,
                                                int longest) const {
  expect_between(offsets, 0, tokens);
  std::vector<int64_t> values = read(offsets);
  for (size_t i = 1; i < values.size(); ++i) {
    const int64_t start = values[i - 1];
    if (values[i] >= start && values[i] <= start + longest) continue;
    reject(concat(offsets.name(), "[", i, "]"),
           values[i] < start ? concat("at least ", start) : concat("at most ", start + longest),
           values[i]);
  }
  return values;
}

}  // namespace onepass
