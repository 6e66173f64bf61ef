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

// ---- 16-bit and MXFP4 weights -------------------------------------------------------------------

using Matrix = std::vector<std::vector<float>>;

template <typename T>
std::vector<float> read_row(const ExpertWeights& weights, WeightFormat format, int expert,
                            int index, size_t columns) {
  const std::byte* stored = weights.row(expert, index);
  if (format == WeightFormat::k16Bit)
    return widen(reinterpret_cast<const T*>(stored), static_cast<int>(columns));
  const uint8_t* scales = weights.row_scales(expert, index);
  std::vector<float> row(columns);
  for (size_t i = 0; i < columns; ++i) {
    const int code = std::to_integer<int>(stored[i / 2] >> i % 2 * 4) % 16;
    row[i] = to_float(from_mxfp4<T>(code, scales[i / kMxfp4GroupSize]));
  }
  return row;
}

// R(x * transpose(weights) + bias), for an expert's matrix of so many rows.
template <typename T>
Matrix multiply(const Matrix& x, const ExpertWeights& weights, WeightFormat format, int expert,
                int rows) {
  Matrix sums(x.size(), std::vector<float>(rows));
  parallel_for(rows, [&](int index) {
    const std::vector<float> row = read_row<T>(weights, format, expert, index, x[0].size());
    const float bias = weights.has_bias() ? load_float(weights.bias(expert, index), 0) : 0;
    for (size_t t = 0; t < x.size(); ++t) sums[t][index] = round_to<T>(dot(x[t], row) + bias);
  });
  return sums;
}

template <typename T>
void run_plain_expert(const MoeParams& params, int expert, std::span<const int> tokens,
                      T* results) {
  const MoeShape& shape = params.shape;
  Matrix x;
  for (const int token : tokens) x.push_back(widen(params.token<T>(token), shape.hidden));
  Matrix activated = multiply<T>(x, params.gate, shape.format, expert, shape.width);
  const Matrix ups = multiply<T>(x, params.up, shape.format, expert, shape.width);
  for (size_t t = 0; t < x.size(); ++t) params.swiglu.apply<T>(activated[t], ups[t]);
  const Matrix y = multiply<T>(activated, params.down, shape.format, expert, shape.hidden);
  for (size_t t = 0; t < x.size(); ++t) narrow(y[t], results + t * shape.hidden);
}

// ---- FP8 weights --------------------------------------------------------------------------------

// One expert's matrix as the GEMM takes it.
MatmulOperand operand_of(const ExpertWeights& weights, int expert) {
  return MatmulOperand::of_stack(weights.rows, weights.scales, weights.scale_dtype, expert);
}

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

template <typename T>
void run_fp8_expert(const MoeParams& params, int expert, std::span<const int> tokens, T* results) {
  const auto count = static_cast<int>(tokens.size());
  const MoeShape& shape = params.shape;
  const ExpertInput x(shape, count, shape.hidden, params.fp8);
  std::vector<std::byte> x_memory(x.bytes());
  for (int i = 0; i < count; ++i) gather<T>(params, tokens[i], x.as_output(x_memory.data()), i);

  const ExpertInput activated(shape, count, shape.width, params.fp8);
  std::vector<std::byte> activated_memory(activated.bytes());
  matmul_cpu({.shape = {.tokens = count,
                        .width = shape.width,
                        .k = shape.hidden,
                        .is_fp8 = true,
                        .is_gated = true},
              .x = x.as_operand(x_memory.data()),
              .weight = operand_of(params.gate, expert),
              .up = operand_of(params.up, expert),
              .swiglu = params.swiglu,
              .out = activated.as_output(activated_memory.data()),
              .dtype = params.dtype});
  matmul_cpu({.shape = {.tokens = count, .width = shape.hidden, .k = shape.width, .is_fp8 = true},
              .x = activated.as_operand(activated_memory.data()),
              .weight = operand_of(params.down, expert),
              .out = {.values = Rows::with_stride(results, shape.hidden)},
              .dtype = params.dtype});
}

// ---- Routes and rows ----------------------------------------------------------------------------

// Returns a row for each of the tokens, of which there is at least one.
template <typename T>
std::vector<T> run_expert(const MoeParams& params, int expert, std::span<const int> tokens) {
  std::vector<T> results(tokens.size() * params.shape.hidden);
  const auto run = params.shape.is_fp8() ? run_fp8_expert<T> : run_plain_expert<T>;
  run(params, expert, tokens, results.data());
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
