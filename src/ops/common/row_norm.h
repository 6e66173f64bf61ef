// An RMSNorm that an operation applies to its input on the way in.
#pragma once

#include <span>

#include "core/tensor.h"
#include "core/views.h"
#include "math/rms.h"

namespace onepass {

struct RowNorm {
  FloatArray weight;  // Absent if there is no norm. It can be read 16 bytes at a time.
  RmsFormula formula;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
};

// For an optional `weight` of `width` elements, and rows of `dtype`.
RowNorm check_row_norm(const Tensor& weight, int width, onepass_dtype dtype, float eps,
                       bool unit_offset);

// The CPU's definition of any RMSNorm, over the start of `row`. It does not round.
void normalize_cpu(std::span<float> row, FloatArray weight, const RmsFormula& formula);

}  // namespace onepass
