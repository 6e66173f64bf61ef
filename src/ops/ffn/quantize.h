// Quantises the 16-bit input of an FP8 product.
#pragma once

#include "core/views.h"
#include "ops/common/row_output.h"

namespace onepass {

// All rows are aligned to 16 bytes and have one stride.
struct QuantizeParams {
  Rows x;
  RowOutput out;
  int rows;
  onepass_dtype dtype;
};

void quantize_cpu(const QuantizeParams& params);
void quantize_cuda(const QuantizeParams& params, void* stream);

}  // namespace onepass
