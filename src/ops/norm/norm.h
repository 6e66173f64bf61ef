// The checked form of the norm operations, and their backends.
#pragma once

#include "core/tensor.h"
#include "core/views.h"
#include "math/rms.h"
#include "ops/common/row_output.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kMaxNormWidth = 16384;

struct RmsNormParams {
  Rows x;
  Rows residual;
  Rows gate;
  FloatArray weight;
  RowOutput out;
  RmsFormula formula;
  int rows;
  onepass_dtype dtype;
  bool sigmoid_gate;
};

struct MtpNormParams {
  Rows embeddings;
  Rows hidden;
  Rows out;
  FloatArray embedding_weight;
  FloatArray hidden_weight;
  FloatArray final_weight;
  Integers positions;
  RmsFormula formula;
  int rows;
  onepass_dtype dtype;
  bool write_back;
};

struct NormPlan {
  bool aligned;  // Every row and weight can be accessed in 16-byte vectors.
  Launch launch;
};

RmsFormula check_rms_formula(const Tensor& x, float eps, bool unit_offset);

NormPlan plan_rms_norm(const RmsNormParams& params, bool aligned, const Gpu& gpu);

// With `precedes_gemm`, the next kernel is a GEMM of the same call, which should start early.
NormPlan plan_mtp_norm(const MtpNormParams& params, bool aligned, bool precedes_gemm,
                       const Gpu& gpu);

void rms_norm_cpu(const RmsNormParams& params);
void rms_norm_cuda(const RmsNormParams& params, const NormPlan& plan, void* stream);
void mtp_norm_cpu(const MtpNormParams& params);
void mtp_norm_cuda(const MtpNormParams& params, const NormPlan& plan, void* stream);

}  // namespace onepass
