// Whether strided tensors share memory. Both tests may answer yes for exotic layouts that in fact
// do not; neither misses a real overlap.
#pragma once

#include "core/tensor.h"

namespace onepass {

// Slices of one packed buffer, such as the K and V halves of each page, do not count.
bool may_overlap(const Tensor& first, const Tensor& second);

bool may_overlap_itself(const Tensor& tensor);

// The same elements in the same order.
bool same_view(const Tensor& a, const Tensor& b);

}  // namespace onepass
