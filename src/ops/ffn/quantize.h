// Quantises the 16-bit input of an FP8 GEMM.
#pragma once

#include "core/views.h"
#include "ops/common/row_output.h"
#include "runtime/gpu.h"

namespace onepass {

// All rows are aligned to 16 bytes and have one stride.
struct QuantizeParams {
  Rows x;
  RowOutput out;
  int rows;
  onepass_dtype dtype;
};

inline constexpr int kQuantizeThreads = 128;
inline constexpr int kQuantizeGroupsPerBlock = kQuantizeThreads / 8;

void quantize_cpu(const QuantizeParams& params);
void quantize_cuda(const QuantizeParams& params, const Launch& planned, void* stream);

}  // namespace onepass
