// The definition of the GEMM.
#include <algorithm>
#include <span>
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/matmul/matmul.h"

namespace onepass {
namespace {

using Matrix = std::vector<std::vector<float>>;

// Converts a row to float. FP8 values are not yet scaled.
template <typename T>
std::vector<float> read_row(const MatmulOperand& operand, int row, const MatmulShape& shape) {
  const void* start = static_cast<const char*>(operand.data) + row * operand.pitch;
  return shape.is_fp8 ? widen_e4m3(static_cast<const uint8_t*>(start), shape.k)
                      : widen(static_cast<const T*>(start), shape.k);
}

// R(x * transpose(weight)) for the tokens from `first` on, whose rows are `x`.
template <typename T>
Matrix multiply(const MatmulParams& params, int first, const Matrix& x,
                const MatmulOperand& weight) {
  const MatmulShape& shape = params.shape;
  Matrix sums(x.size(), std::vector<float>(shape.width));
  parallel_for(shape.width, [&](int column) {
    const std::vector<float> weights = read_row<T>(weight, column, shape);
    for (int t = 0; t < std::ssize(x); ++t) {
      float sum = shape.is_fp8 ? 0 : dot(x[t], weights);
      for (int group = 0; shape.is_fp8 && group < shape.k_blocks(); ++group) {
        const auto part = [group](std::span<const float> row) {
          return row.subspan(size_t{kFp8GroupSize} * group, kFp8GroupSize);
        };
        sum += params.x.token_scales(first + t)[group] *
               weight.block_scales(column / kWeightBlock)[group] * dot(part(x[t]), part(weights));
      }
      sums[t][column] = round_to<T>(sum);
    }
  });
  return sums;
}

template <typename T>
void matmul_tokens(const MatmulParams& params, int first, int count) {
  Matrix x(count);
  for (int t = 0; t < count; ++t) x[t] = read_row<T>(params.x, first + t, params.shape);
  Matrix rows = multiply<T>(params, first, x, params.weight);
  const Matrix ups = params.shape.is_gated ? multiply<T>(params, first, x, params.up) : Matrix{};
  parallel_for(count, [&](int t) {
    if (params.shape.is_gated) params.swiglu.apply<T>(rows[t], ups[t]);
    store_row_cpu(params.out, params.dtype, first + t, rows[t]);
  });
}

}  // namespace

void matmul_cpu(const MatmulParams& params) {
  constexpr int kTokensAtOnce = 64;  // Each row of weights is converted once for them all.
  with_activation_type(params.dtype, [&]<typename T>() {
    for (int first = 0; first < params.shape.tokens; first += kTokensAtOnce)
      matmul_tokens<T>(params, first, std::min(kTokensAtOnce, params.shape.tokens - first));
  });
}

}  // namespace onepass
