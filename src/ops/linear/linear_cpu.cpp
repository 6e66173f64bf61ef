// The definition of linear.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/linear/linear.h"

namespace onepass {
namespace {

// A token as a product takes it. In FP8 its values are codes, with a scale for each group.
struct Token {
  std::vector<float> values;
  std::vector<float> scales;
};

std::span<const float> group_of(std::span<const float> row, size_t group) {
  return row.subspan(group * kFp8GroupSize, kFp8GroupSize);
}

template <typename T>
Token read_token(const LinearParams& params, int token, int group, bool quantizes) {
  Token result{.values = widen(params.x.row<const T>(token, group), params.k), .scales = {}};
  if (params.norm) {
    normalize_cpu(result.values, params.norm.weight, params.norm.formula);
    round_all<T>(result.values);
  }
  for (int first = 0; quantizes && first < params.k; first += kFp8GroupSize) {
    const auto values = std::span(result.values).subspan(first, kFp8GroupSize);
    float amax = 0;
    for (const float value : values) amax = max_or_nan(amax, std::fabs(value));
    const GroupScale scaling = params.fp8.scale_for(amax);
    for (float& value : values) value = from_e4m3(scaling.encode(value));
    result.scales.push_back(scaling.scale);
  }
  return result;
}

template <typename T>
std::vector<float> read_weights(const Projection& projection, int group, int row, int k) {
  const Strided& weight = projection.weight;
  if (projection.is_fp8()) return widen_e4m3(weight.at<const uint8_t>(group, row), k);
  return projection.weight_dtype == ONEPASS_FLOAT32 ? widen(weight.at<const float>(group, row), k)
                                                    : widen(weight.at<const T>(group, row), k);
}

template <typename T>
void project(const LinearParams& params, const Projection& projection, int group) {
  std::vector<Token> tokens(params.tokens);
  for (int t = 0; t < params.tokens; ++t)
    tokens[t] = read_token<T>(params, t, group, projection.is_fp8());
  parallel_for(projection.rows, [&](int row) {
    const std::vector<float> weights = read_weights<T>(projection, group, row, params.k);
    for (int t = 0; t < params.tokens; ++t) {
      const auto& [values, scales] = tokens[t];
      float sum = projection.is_fp8() ? 0 : dot(values, weights);
      for (int i = 0; i < std::ssize(scales); ++i) {
        sum += scales[i] * projection.scales_of(group, row)[i] *
               dot(group_of(values, i), group_of(weights, i));
      }
      projection.output(group).store<T>(t, row, std::array{sum});
    }
  });
}

}  // namespace

void linear_cpu(const LinearParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    for (const Projection& projection : std::span(params.projections).first(params.count)) {
      for (int group = 0; projection.rows > 0 && group < params.groups; ++group)
        project<T>(params, projection, group);
    }
  });
}

}  // namespace onepass
