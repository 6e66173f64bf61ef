// What the norm operations check and plan alike.
#include "ops/norm/norm.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace onepass {

RmsFormula check_rms_formula(const Tensor& x, float eps, bool unit_offset) {
  const int width = x.checked_width(8, kMaxNormWidth);
  x.expect_activation_dtype().expect_contiguous_rows();
  require_not_negative("eps", eps);
  return {.width = width,
          .inverse_width = 1.0F / static_cast<float>(width),
          .eps = eps,
          .weight_offset = unit_offset ? 1.0F : -0.0F};
}

NormPlan plan_norm(int width, bool aligned) {
  constexpr int kThreadsPerGroup = 8;  // Each holds 16 of a group's 128 values.
  constexpr int kWarp = 32;
  constexpr int kThreadsForShortRows = 128;
  const int threads = ceil_div(width, kFp8GroupSize) * kThreadsPerGroup;
  if (threads > kWarp) {
    return {.threads_per_row = round_up(threads, kWarp), .rows_per_block = 1, .aligned = aligned};
  }
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads)));
  return {
      .threads_per_row = lanes, .rows_per_block = kThreadsForShortRows / lanes, .aligned = aligned};
}

}  // namespace onepass
