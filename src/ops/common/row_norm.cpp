#include "ops/common/row_norm.h"

#include "core/error.h"
#include "ops/common/cpu_rows.h"

namespace onepass {

RowNorm check_row_norm(const Tensor& weight, int width, onepass_dtype dtype, float eps,
                       bool unit_offset) {
  require_not_negative("norm_eps", eps);
  if (!weight && unit_offset) reject("norm_weight", "a tensor, since unit_offset is set", "none");
  weight.expect_dtype({dtype, ONEPASS_FLOAT32}).expect_shape({width}).expect_contiguous();
  return {.weight = weight.expect_rows_aligned_to(16).float_array(),
          .formula = RmsFormula::of(width, eps, unit_offset)};
}

void normalize_cpu(std::span<float> row, FloatArray weight, const RmsFormula& formula) {
  row = row.first(formula.width);
  const float inverse_rms = formula.inverse_rms(dot(row, row));
  for (int i = 0; i < formula.width; ++i)
    row[i] = formula.normalize(row[i], inverse_rms, load_float(weight, i));
}

}  // namespace onepass
