// The definition of moe: each expert is a dense layer for the tokens that chose it.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include "core/formats.h"
#include "ops/common/cpu_rows.h"
#include "ops/moe/expert_input.h"
#include "ops/moe/moe.h"

namespace onepass {
namespace {

// An expert's rows from a weight block on.
MatmulOperand matrix(const ExpertWeights& weights, int expert, int first_block) {
  const auto& [rows, scales] = weights;
  MatmulOperand operand{.data = rows.at<std::byte>(expert, first_block * kWeightBlock),
                        .pitch = rows.strides[1]};
  if (scales.data == nullptr) return operand;
  operand.scales = Rows::with_stride(scales.at<float>(expert, first_block), scales.strides[1]);
  operand.group_stride = scales.strides[2];
  return operand;
}

// Returns a row for each of the tokens.
template <typename T>
std::vector<T> run_expert(const MoeParams& params, int expert, std::span<const int> tokens) {
  const auto count = static_cast<int>(tokens.size());
  const MoeShape& shape = params.shape;
  const ExpertInput x(shape, count, shape.hidden, params.fp8);
  std::vector<std::byte> x_memory(x.bytes());
  for (int i = 0; i < count; ++i)
    store_row_cpu(x.as_output(x_memory.data()), params.dtype, i,
                  widen(params.x.row<const T>(tokens[i]), shape.hidden));

  const ExpertInput activated(shape, count, shape.width, params.fp8);
  std::vector<std::byte> activated_memory(activated.bytes());
  matmul_cpu({.shape = {.tokens = count,
                        .width = shape.width,
                        .k = shape.hidden,
                        .is_fp8 = shape.is_fp8,
                        .is_gated = true},
              .x = x.as_operand(x_memory.data()),
              .weight = matrix(params.gate_up, expert, 0),
              .up = matrix(params.gate_up, expert, shape.width / kWeightBlock),
              .swiglu = params.swiglu,
              .out = activated.as_output(activated_memory.data()),
              .dtype = params.dtype});

  std::vector<T> results(tokens.size() * shape.hidden);
  matmul_cpu(
      {.shape = {.tokens = count, .width = shape.hidden, .k = shape.width, .is_fp8 = shape.is_fp8},
       .x = activated.as_operand(activated_memory.data()),
       .weight = matrix(params.down, expert, 0),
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

}  // namespace

void moe_cpu(const MoeParams& params) {
  constexpr int kTokensAtOnce = 1024;  // This bounds the memory for the routes' results.
  with_activation_type(params.dtype, [&]<typename T>() {
    for (int first = 0; first < params.shape.tokens; first += kTokensAtOnce)
      mix_tokens<T>(params, first, std::min(first + kTokensAtOnce, params.shape.tokens));
  });
}

}  // namespace onepass
