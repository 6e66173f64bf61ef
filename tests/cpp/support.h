// Small CPU tensors, and calls that go through both functions of an operation.
#pragma once

#include <gmock/gmock.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "onepass/onepass.h"

namespace onepass {

using Sizes = std::vector<int64_t>;
using Values = std::vector<float>;

// Without `strides`, the view is contiguous.
onepass_tensor view(void* data, onepass_dtype dtype, const Sizes& shape, const Sizes& strides = {});

// The elements of a contiguous tensor. FP8 elements are given by their codes.
Values values_of(const onepass_tensor& tensor);

// runs(2, {a, b}) is {a, a, b, b}, and cycles(2, {a, b}) is {a, b, a, b}.
Values runs(size_t length, const Values& values);
Values cycles(size_t count, const Values& values);

// A fixture that owns the memory of a test's tensors.
class TensorTest : public testing::Test {
 protected:
  // Filled by cycling through `values`. The default marks an output as not yet written.
  onepass_tensor tensor(onepass_dtype dtype, const Sizes& shape, const Values& values = {99});
  onepass_tensor bf16(const Sizes& shape, const Values& values = {99});

 private:
  std::vector<std::vector<std::max_align_t>> buffers_;
};

// "ok", or the kind of failure and its message, such as "invalid: gqa: q: expected ...".
std::string outcome_of(onepass_status status);

// Expects the two calls to have one outcome, and returns it.
std::string agreed_outcome(const std::function<onepass_status(onepass_needs*)>& query,
                           const std::function<onepass_status()>& run);

template <typename Args>
struct Operation {
  onepass_status (*query)(const Args*, onepass_needs*);
  onepass_status (*run)(const Args*, const onepass_context*);

  std::string operator()(const Args* args) const {
    return agreed_outcome([&](onepass_needs* needs) { return query(args, needs); },
                          [&] { return run(args, nullptr); });
  }
};

}  // namespace onepass
