// The definition of swiglu.
#include <vector>

#include "ops/cpu_rows.h"
#include "ops/ffn/swiglu.h"

namespace onepass {
namespace {

template <typename T>
void swiglu_row(const SwigluParams& params, int index) {
  const T* gates = params.gate.row<const T>(index);
  const T* ups = params.up.row<const T>(index);
  std::vector<float> row(params.width);
  for (int i = 0; i < params.width; ++i) {
    float activated = params.formula.activate<T>(params.formula.clamp_gate(to_float(gates[i])));
    if (params.round_activation) activated = round_to<T>(activated);
    row[i] = activated * params.formula.clamp_up(to_float(ups[i]));
  }
  if (params.round_product) round_all<T>(row);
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
