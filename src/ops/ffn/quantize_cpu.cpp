#include "ops/common/cpu_rows.h"
#include "ops/ffn/quantize.h"

namespace onepass {

void quantize_cpu(const QuantizeParams& params) {
  const int width = params.out.scales.groups * kFp8GroupSize;
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.rows, [&](int row) {
      store_row_cpu(params.out, params.dtype, row, widen(params.x.row<const T>(row), width));
    });
  });
}

}  // namespace onepass
