// The checked form of the norm operations, and their backends.
#pragma once

#include "core/tensor.h"
#include "core/views.h"
#include "math/rms.h"
#include "ops/common/row_output.h"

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

// The threads of a row depend on its width alone. That fixes the order of its sum, so its bits are
// the same in every batch and in both operations.
struct NormPlan {
  int threads_per_row;
  int rows_per_block;
  bool aligned;  // Every row and weight can be accessed in 16-byte vectors.
};

RmsFormula check_rms_formula(const Tensor& x, float eps, bool unit_offset);
NormPlan plan_norm(int width, bool aligned);

void rms_norm_cpu(const RmsNormParams& params);
void rms_norm_cuda(const RmsNormParams& params, const NormPlan& plan, void* stream);
void mtp_norm_cpu(const MtpNormParams& params);
void mtp_norm_cuda(const MtpNormParams& params, const NormPlan& plan, bool precedes_product,
                   void* stream);

}  // namespace onepass
