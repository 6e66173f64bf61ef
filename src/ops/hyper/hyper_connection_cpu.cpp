// The definition of hyper_connection.
#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/hyper/hyper_connection.h"

namespace onepass {
namespace {

// A token's streams, one after another.
class Streams {
 public:
  explicit Streams(int width) : values_(static_cast<size_t>(kStreams) * width) {}

  std::span<float> operator[](int stream) {
    const size_t width = values_.size() / kStreams;
    return flat().subspan(stream * width, width);
  }

  std::span<float> flat() { return values_; }

 private:
  std::vector<float> values_;
};

template <typename T>
Streams write_back(const HyperParams& params, int token) {
  Streams old(params.width);
  for (int i = 0; i < kStreams; ++i)
    std::ranges::copy(widen(params.streams.at<const T>(token, i), params.width), old[i].begin());
  if (!params.weights) return old;

  const std::vector<float> update = widen(params.update.at<const T>(token, 0), params.width);
  Streams x(params.width);
  for (int j = 0; j < kStreams; ++j) {
    add_scaled(x[j], params.weights.post.at<const float>(token, 0)[j], update);
    for (int i = 0; i < kStreams; ++i)
      add_scaled(x[j], params.weights.comb.at<const float>(token, i)[j], old[i]);
    round_all<T>(x[j]);
    narrow(x[j], params.new_streams.at<T>(token, j));
  }
  return x;
}

// Stores the next write-back's weights, and returns pre.
PerStream mix(const HyperParams& params, std::span<const float> projection,
              std::span<const float> x, int token) {
  if (params.logits == 0) return {0.25F, 0.25F, 0.25F, 0.25F};
  const float inverse_rms = params.streams_norm.inverse_rms(dot(x, x));
  const auto logit = [&](int row) {
    return params.mix.affine(row).logit(dot(projection.subspan(row * x.size(), x.size()), x),
                                        inverse_rms);
  };
  PerStream pre{};
  for (int i = 0; i < kStreams; ++i) pre.at(i) = params.mix.pre(logit(i));
  if (!params.next_weights) return pre;

  StreamMatrix comb{};
  for (int i = 0; i < kStreams; ++i) {
    params.next_weights.post.at<float>(token, 0)[i] = MixFormula::post(logit(kStreams + i));
    for (int j = 0; j < kStreams; ++j) comb.at(i).at(j) = logit((2 + i) * kStreams + j);
  }
  comb = params.mix.comb(comb);
  for (int i = 0; i < kStreams; ++i)
    std::ranges::copy(comb.at(i), params.next_weights.comb.at<float>(token, i));
  return pre;
}

template <typename T>
void read(const HyperParams& params, const PerStream& pre, Streams& x, int token) {
  std::vector<float> h(params.width);
  for (int i = 0; i < kStreams; ++i) add_scaled(h, pre.at(i), x[i]);
  round_all<T>(h);
  if (params.norm_weight) {
    const float inverse_rms = params.out_norm.inverse_rms(dot(h, h));
    for (int i = 0; i < params.width; ++i)
      h[i] = params.out_norm.normalize(h[i], inverse_rms, load_float(params.norm_weight, i));
  }
  round_all<T>(h);
  narrow(h, params.out.at<T>(token, 0));
  if (params.quantized.scales) store_row_cpu(params.quantized, params.dtype, token, h);
}

std::vector<float> widen_projection(const HyperParams& params) {
  std::vector<float> values;
  for (int row = 0; row < params.logits; ++row) {
    for (int i = 0; i < kStreams * params.width; ++i)
      values.push_back(load_float(params.projection, row * params.projection_stride + i));
  }
  return values;
}

}  // namespace

void hyper_connection_cpu(const HyperParams& params) {
  const std::vector<float> projection = widen_projection(params);
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.tokens, [&](int token) {
      Streams x = write_back<T>(params, token);
      if (params.reads()) read<T>(params, mix(params, projection, x.flat(), token), x, token);
    });
  });
}

}  // namespace onepass
