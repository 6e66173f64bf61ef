// What the norm operations check and plan alike.
#include "ops/norm/norm.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace onepass {
namespace {

// The threads along x hold one row, and short rows share a block along y. The number of threads in
// a row depends on its width alone. That fixes the order of its sum, so its bits are the same in
// every batch and in both operations.
LaunchShape shape_for_rows(int rows, int width) {
  constexpr int kThreadsPerGroup = 8;  // Each holds 16 of a group's 128 values.
  constexpr int kWarp = 32;
  constexpr int kThreadsForShortRows = 128;
  const int threads = ceil_div(width, kFp8GroupSize) * kThreadsPerGroup;
  if (threads > kWarp) return {.blocks = rows, .threads = round_up(threads, kWarp)};
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads)));
  const int rows_per_block = kThreadsForShortRows / lanes;
  return {
      .blocks = ceil_div(rows, rows_per_block), .threads = lanes, .thread_rows = rows_per_block};
}

}  // namespace

RmsFormula check_rms_formula(const Tensor& x, float eps, bool unit_offset) {
  const int width = x.checked_width(8, kMaxNormWidth);
  x.expect_activation_dtype().expect_contiguous_rows();
  require_not_negative("eps", eps);
  return RmsFormula::of(width, eps, unit_offset);
}

NormPlan plan_rms_norm(const RmsNormParams& params, bool aligned, const Gpu& gpu) {
  return {.aligned = aligned,
          .launch = gpu.accept(shape_for_rows(params.rows, params.formula.width))};
}

NormPlan plan_mtp_norm(const MtpNormParams& params, bool aligned, bool precedes_gemm,
                       const Gpu& gpu) {
  LaunchShape shape = shape_for_rows(params.rows, params.formula.width);
  shape.blocks *= 2;  // One for the embeddings, and one for the hidden states.
  shape.makes_room_for_next = precedes_gemm;
  return {.aligned = aligned, .launch = gpu.accept(shape)};
}

}  // namespace onepass
