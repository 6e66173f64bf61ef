// The definition of swiglu.
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/ffn/swiglu.h"

namespace onepass {
namespace {

template <typename T>
void swiglu_row(const SwigluParams& params, int index) {
  std::vector<float> row = widen(params.gate.row<const T>(index), params.width);
  params.steps.apply<T>(row, widen(params.up.row<const T>(index), params.width));
  store_row_cpu(params.out, params.dtype, index, row);
}

}  // namespace

void swiglu_cpu(const SwigluParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.experts * params.rows_per_expert, [&](int row) {
      const int expert = row / params.rows_per_expert;
      if (row % params.rows_per_expert < params.live_rows(expert)) swiglu_row<T>(params, row);
    });
  });
}

}  // namespace onepass
