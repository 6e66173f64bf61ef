#include "ops/common/row_output.h"

#include <cmath>

#include "core/error.h"
#include "core/formats.h"
#include "math/rounding.h"

namespace onepass {
namespace {

// Keeps every scale, its reciprocal and a division's remainder clear of the denormals.
constexpr float kLeastAmaxFloor = 1e-20F;

void quantize_row(const RowOutput& output, int row, std::span<const float> values) {
  auto* quantized = output.values.row<uint8_t>(row);
  for (int group = 0; group < output.scales.groups; ++group) {
    const int first = group * kFp8GroupSize;
    float amax = 0;
    for (const float value : values.subspan(first, kFp8GroupSize)) {
      amax = max_or_nan(amax, std::fabs(value));
    }
    const GroupScale scaling = output.scales.options.scale_for(amax);
    output.scales.store(row, group, scaling.scale);
    for (int i = first; i < first + kFp8GroupSize; ++i) quantized[i] = scaling.encode(values[i]);
  }
}

}  // namespace

Fp8Options check_fp8_options(const onepass_fp8_options& options, bool by_inverse) {
  const float floor = options.amax_floor == 0 ? kDefaultAmaxFloor : options.amax_floor;
  require_finite("amax_floor", floor);
  if (floor < kLeastAmaxFloor) reject("amax_floor", concat("at least ", kLeastAmaxFloor), floor);
  return {.amax_floor = floor, .ue8m0 = options.ue8m0, .by_inverse = by_inverse && !options.ue8m0};
}

void check_group_count(std::string_view name, int rows, int width) {
  if (const int64_t groups = int64_t{rows} * ceil_div(width, kFp8GroupSize); groups > kMaxCount)
    reject(name, concat("at most ", kMaxCount, " groups of 128 outputs"), groups);
}

RowOutput check_row_output(const Tensor& out, const Tensor& scales, const Fp8Options& options,
                           const Tensor& input, int width) {
  if (scales && width % kFp8GroupSize != 0) {
    reject(input.name(),
           concat("an output width that is a multiple of ", kFp8GroupSize, " for FP8"), width);
  }
  out.expect_dtype({scales ? ONEPASS_FLOAT8_E4M3 : input.dtype()})
      .expect_rows_like(input, width)
      .expect_contiguous_rows();
  if (!scales) return {.values = out.rows(), .scales = {}};

  const int groups = width / kFp8GroupSize;
  const bool packed = scales.dtype() == ONEPASS_INT32;
  scales.expect_dtype({ONEPASS_FLOAT32, ONEPASS_INT32})
      .expect_rows_like(input, packed ? ceil_div(groups, kExponentsPerWord) : groups);
  if (packed && !options.ue8m0) reject("scales", "float32 unless ue8m0 is set", "packed int32");
  return {.values = out.rows(),
          .scales = {.rows = scales.rows(),
                     .column_stride = scales.stride(-1),
                     .groups = groups,
                     .packed = packed,
                     .options = options}};
}

bool takes_vector_stores(const Tensor& out) {
  return out.rows_aligned_to(8 * element_bytes(out.dtype()));
}

void store_row_cpu(const RowOutput& output, onepass_dtype activation_dtype, int row,
                   std::span<const float> values) {
  if (output.scales) {
    quantize_row(output, row, values);
    return;
  }
  with_activation_type(activation_dtype, [&]<typename T>() {
    std::ranges::transform(values, output.values.row<T>(row), from_float<T>);
  });
}

}  // namespace onepass
