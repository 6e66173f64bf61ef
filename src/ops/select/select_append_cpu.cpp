// The definition of select_append.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "ops/select/index_rows_cpu.h"
#include "ops/select/pooling.h"
#include "ops/select/select_append.h"

namespace onepass {
namespace {

void layer_norm(std::span<float> row, const SelectAppendParams& params) {
  const float mean = std::accumulate(row.begin(), row.end(), 0.0F) / kIndexChannels;
  for (float& value : row) value -= mean;
  const float inverse_deviation = rsqrt_approx(dot(row, row) / kIndexChannels + params.eps);
  for (int i = 0; i < kIndexChannels; ++i) {
    row[i] = row[i] * inverse_deviation * load_float(params.norm_weight, i);
    if (params.norm_bias) row[i] += load_float(params.norm_bias, i);
  }
}

template <typename T>
std::vector<float> pooled_key(const SelectAppendParams& params, const AppendingRequest& request,
                              int pool) {
  const int pool_size = params.requests.pool_size.value();
  std::array<PooledChannel, kIndexChannels> channels;
  for (int member = 0; member < pool_size; ++member) {
    const auto [key, gate] = params.rows<T>(request, pool * pool_size + member);
    std::vector<float> x = widen(key, kIndexChannels);
    if (params.norm_weight) layer_norm(x, params);
    for (int i = 0; i < kIndexChannels; ++i) {
      float logit = gate != nullptr ? to_float(gate[i]) : 0;
      if (params.position_bias)
        logit += load_float(params.position_bias, member * kIndexChannels + i);
      channels.at(i).add(round_to<T>(x[i]), logit);
    }
  }
  std::vector<float> key(kIndexChannels);
  std::ranges::transform(channels, key.begin(),
                         [](const PooledChannel& each) { return round_to<T>(each.mean()); });
  return key;
}

template <typename T>
void append_request(const SelectAppendParams& params, const AppendingRequest& request) {
  const int end = params.requests.pools_at(request.length - 1);
  for (int pool = params.requests.pools_at(request.first_new_position() - 1); pool < end; ++pool) {
    const auto [channels, scale] = params.cache.key(request.index, pool);
    const std::vector<float> key = pooled_key<T>(params, request, pool);
    if (scale != nullptr) {
      *scale = quantize_index_row(key, params.fp8, reinterpret_cast<uint8_t*>(channels));
    } else {
      narrow(key, reinterpret_cast<T*>(channels));
    }
  }
  for (int position = params.first_kept_position(request); position < request.length; ++position) {
    const KeyAndGate<const T> source = params.rows<T>(request, position);
    const KeyAndGate<T> place = params.recent_rows<T>(request, position);
    std::copy_n(source.key, kIndexChannels, place.key);
    if (params.gates) std::copy_n(source.gate, kIndexChannels, place.gate);
  }
}

}  // namespace

void select_append_cpu(const SelectAppendParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.requests.count(), [&](int index) {
      append_request<T>(params, params.with_slot(params.requests[index]));
    });
  });
}

}  // namespace onepass
