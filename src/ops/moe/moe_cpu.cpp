// The definitions of moe and grouped_ffn: each expert is a dense layer for its tokens.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "core/formats.h"
#include "math/mxfp4.h"
#include "ops/common/cpu_rows.h"
#include "ops/moe/expert_input.h"
#include "ops/moe/moe.h"

namespace onepass {
namespace {

constexpr int kTokensAtOnce = 1024;  // This bounds the memory for the routes' results.

// One expert's matrix as the GEMM takes it. MXFP4 is widened into a copy.
template <typename T>
class ExpertMatrix {
 public:
  ExpertMatrix(const ExpertWeights& weights, WeightFormat format, int expert, int rows,
               int columns) {
    operand_ = {.data = weights.rows.at<std::byte>(expert, 0), .pitch = weights.rows.strides[1]};
    if (format == WeightFormat::kFp8) {
      const Strided& scales = weights.scales;
      const int bytes = scale_bytes(weights.scale_dtype);
      operand_.scales =
          Rows::with_stride(scales.at<std::byte>(expert, 0), scales.strides[1] / bytes);
      operand_.group_stride = scales.strides[2] / bytes;
      operand_.scale_dtype = weights.scale_dtype;
    } else if (format == WeightFormat::kMxfp4) {
      widened_.resize(static_cast<size_t>(rows) * columns);
      parallel_for(rows, [&](int row) {
        widen_row(weights.row(expert, row), weights.row_scales(expert, row),
                  std::span(widened_).subspan(static_cast<size_t>(row) * columns, columns));
      });
      operand_ = {.data = widened_.data(), .pitch = columns * int64_t{sizeof(T)}};
    }
  }

  [[nodiscard]] MatmulOperand from_row(int row) const {
    return operand_.from_block(row / kWeightBlock);
  }

 private:
  static void widen_row(const std::byte* codes, const uint8_t* scales, std::span<T> row) {
    for (size_t i = 0; i < row.size(); ++i) {
      const int code = std::to_integer<int>(codes[i / 2] >> i % 2 * 4) % 16;
      row[i] = from_mxfp4<T>(code, scales[i / kMxfp4GroupSize]);
    }
  }

  MatmulOperand operand_{};
  std::vector<T> widened_;
};

// Copies a token to a row of the product's input, and quantises it if that is still to do.
template <typename T>
void gather(const MoeParams& params, int token, const RowOutput& out, int row) {
  const int hidden = params.shape.hidden;
  if (!params.shape.is_x_fp8) {
    store_row_cpu(out, params.dtype, row, widen(params.token<T>(token), hidden));
    return;
  }
  std::copy_n(params.token<Float8>(token), hidden, out.values.row<Float8>(row));
  const auto* scales = params.x.scales.row<const float>(token);
  for (int group = 0; group < hidden / kFp8GroupSize; ++group)
    out.scales.store(row, group, scales[group * params.x.group_stride]);
}

// Returns a row for each of the tokens.
template <typename T>
std::vector<T> run_expert(const MoeParams& params, int expert, std::span<const int> tokens) {
  const auto count = static_cast<int>(tokens.size());
  const MoeShape& shape = params.shape;
  const ExpertInput x(shape, count, shape.hidden, params.fp8);
  std::vector<std::byte> x_memory(x.bytes());
  for (int i = 0; i < count; ++i) gather<T>(params, tokens[i], x.as_output(x_memory.data()), i);

  const ExpertInput activated(shape, count, shape.width, params.fp8);
  std::vector<std::byte> activated_memory(activated.bytes());
  const ExpertMatrix<T> gate_up(params.gate_up, shape.format, expert, 2 * shape.width,
                                shape.hidden);
  matmul_cpu({.shape = {.tokens = count,
                        .width = shape.width,
                        .k = shape.hidden,
                        .is_fp8 = shape.is_fp8(),
                        .is_gated = true},
              .x = x.as_operand(x_memory.data()),
              .weight = gate_up.from_row(0),
              .up = gate_up.from_row(shape.width),
              .swiglu = params.swiglu,
              .out = activated.as_output(activated_memory.data()),
              .dtype = params.dtype});

  std::vector<T> results(tokens.size() * shape.hidden);
  const ExpertMatrix<T> down(params.down, shape.format, expert, shape.hidden, shape.width);
  matmul_cpu({.shape = {.tokens = count,
                        .width = shape.hidden,
                        .k = shape.width,
                        .is_fp8 = shape.is_fp8()},
              .x = activated.as_operand(activated_memory.data()),
              .weight = down.from_row(0),
              .out = {.values = Rows::with_stride(results.data(), shape.hidden)},
              .dtype = params.dtype});
  return results;
}

template <typename T>
void mix_tokens(const MoeParams& params, int first, int end) {
  const MoeShape& shape = params.shape;
  std::vector<std::vector<int>> tokens_of(shape.experts);
  for (int token = first; token < end; ++token) {
    for (int slot = 0; slot < shape.top_k; ++slot) {
      if (const int expert = params.routing.expert(token, slot); expert >= 0)
        tokens_of[expert].push_back(token);
    }
  }
  std::vector<std::vector<T>> results(shape.experts);
  for (int expert = 0; expert < shape.experts; ++expert) {
    if (!tokens_of[expert].empty())
      results[expert] = run_expert<T>(params, expert, tokens_of[expert]);
  }

  // This visits the routes in the same order, so each takes its expert's next row.
  std::vector<size_t> taken(shape.experts);
  for (int token = first; token < end; ++token) {
    std::vector<float> sums(shape.hidden);
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int expert = params.routing.expert(token, slot);
      if (expert < 0) continue;
      const T* row = &results[expert][taken[expert]++ * shape.hidden];
      const float weight = params.routing.weight(token, slot);
      for (int i = 0; i < shape.hidden; ++i) sums[i] = std::fma(weight, to_float(row[i]), sums[i]);
    }
    for (int i = 0; i < shape.hidden; ++i) {
      const float shared = params.shared ? to_float(params.shared.row<const T>(token)[i]) : 0;
      params.out.row<T>(token)[i] = from_float<T>(params.finish(sums[i], shared));
    }
  }
}

template <typename T>
void run_rows(const MoeParams& params, int expert, int first, int end) {
  std::vector<int> rows(end - first);
  std::iota(rows.begin(), rows.end(), first);
  const std::vector<T> results = run_expert<T>(params, expert, rows);
  const T* result = results.data();
  for (const int row : rows) {
    const float weight = params.routing.weights ? params.routing.weight(row, 0) : 1;
    std::transform(result, result + params.shape.hidden, params.out.row<T>(row),
                   [&](T value) { return from_float<T>(weight * to_float(value)); });
    result += params.shape.hidden;
  }
}

}  // namespace

void grouped_ffn_cpu(const MoeParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    for (int expert = 0; expert < params.shape.experts; ++expert) {
      const RowGroups::Range rows = params.groups.of(expert);
      for (int first = rows.first; first < rows.end; first += kTokensAtOnce)
        run_rows<T>(params, expert, first, std::min(first + kTokensAtOnce, rows.end));
    }
  });
}

void moe_cpu(const MoeParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    for (int first = 0; first < params.shape.tokens; first += kTokensAtOnce)
      mix_tokens<T>(params, first, std::min(first + kTokensAtOnce, params.shape.tokens));
  });
}

}  // namespace onepass
