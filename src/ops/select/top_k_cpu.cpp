// The definition of top_k.
#include <algorithm>
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/select/top_k.h"

namespace onepass {

void top_k_cpu(const TopKParams& params) {
  parallel_for(params.rows, [&](int row) {
    const auto start = static_cast<int>(params.start(row));
    const int count = std::max(static_cast<int>(params.end(row)) - start, 0);
    std::vector<float> scores;
    with_real_type(params.dtype, [&]<typename T>() {
      scores = widen(params.scores.row<const T>(row) + start, count);
    });
    const auto best = top_k_indices(scores, params.k);
    auto* indices = params.indices.row<int32_t>(row);
    std::fill_n(indices, params.k, best ? -1 : kBadIndex);
    if (best) std::ranges::transform(*best, indices, [&](int index) { return start + index; });
  });
}

}  // namespace onepass
