// The definition of mask_to_indices.
#include <algorithm>

#include "ops/attention/masked/mask_to_indices.h"
#include "ops/common/cpu_rows.h"

namespace onepass {

void mask_to_indices_cpu(const MaskToIndicesParams& params) {
  parallel_for(params.lists, [&](int list) {
    const int first_row = list * params.group;
    const int end_row = std::min(first_row + params.group, params.rows);
    auto* indices = params.indices.at<int32_t>(list, 0);
    std::fill_n(indices, params.capacity, -1);

    int count = 0;
    for (int column = 0; column < params.columns; ++column) {
      bool visible = false;
      for (int row = first_row; row < end_row; ++row) {
        visible |= load_float(params.mask, row * params.mask_stride + column) != -kInfinity;
      }
      if (!visible) continue;
      if (count < params.capacity) indices[count] = column;
      ++count;
    }
    *params.counts.at<int32_t>(list, 0) = count;
  });
}

}  // namespace onepass
