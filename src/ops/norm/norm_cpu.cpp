// The definitions of rms_norm and mtp_norm.
#include <algorithm>
#include <span>
#include <vector>

#include "math/activations.h"
#include "math/rounding.h"
#include "ops/common/cpu_rows.h"
#include "ops/common/row_norm.h"
#include "ops/norm/norm.h"

namespace onepass {
namespace {

template <typename T>
void rms_norm_row(const RmsNormParams& params, int index) {
  const int width = params.formula.width;
  std::vector<float> row = widen(params.x.row<const T>(index), width);
  if (params.residual) {
    T* residual = params.residual.row<T>(index);
    for (int i = 0; i < width; ++i) row[i] = round_to<T>(row[i] + to_float(residual[i]));
    narrow(row, residual);
  }
  normalize_cpu(row, params.weight, params.formula);
  if (params.gate) {
    const T* gate = params.gate.row<const T>(index);
    const auto activation = params.sigmoid_gate ? sigmoid_approx : silu_approx;
    for (int i = 0; i < width; ++i) row[i] *= activation(to_float(gate[i]));
  }
  round_all<T>(row);
  store_row_cpu(params.out, params.dtype, index, row);
}

template <typename T>
void mtp_norm_row(const MtpNormParams& params, int index) {
  const int width = params.formula.width;
  std::vector<float> embedding = widen(params.embeddings.row<const T>(index), width);
  if (params.positions && params.positions[index] == 0) std::ranges::fill(embedding, 0.0F);
  normalize_cpu(embedding, params.embedding_weight, params.formula);

  std::vector<float> hidden = widen(params.hidden.row<const T>(index), width);
  if (params.final_weight) {
    normalize_cpu(hidden, params.final_weight, params.formula);
    round_all<T>(hidden);
  }
  normalize_cpu(hidden, params.hidden_weight, params.formula);

  narrow(embedding, params.out.row<T>(index));
  narrow(hidden, params.out.row<T>(index) + width);
  if (params.write_back) {
    narrow(embedding, params.embeddings.row<T>(index));
    narrow(hidden, params.hidden.row<T>(index));
  }
}

}  // namespace

void rms_norm_cpu(const RmsNormParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.rows, [&](int row) { rms_norm_row<T>(params, row); });
  });
}

void mtp_norm_cpu(const MtpNormParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.rows, [&](int row) { mtp_norm_row<T>(params, row); });
  });
}

}  // namespace onepass
