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

// A token's key as it enters its pool.
template <typename T>
std::vector<float> token_key(const SelectAppendParams& params, const AppendingRequest& request,
                             int position) {
  std::vector<float> x = widen(params.rows<T>(request, position).key, kIndexChannels);
  if (params.norm_weight && request.is_new(position)) layer_norm(x, params);
  for (float& value : x) value = round_to<T>(value);
  return x;
}

template <typename T>
std::vector<float> pooled_key(const SelectAppendParams& params, const AppendingRequest& request,
                              int pool) {
  const int pool_size = params.requests.pool_size.value();
  std::array<PooledChannel, kIndexChannels> channels;
  for (int member = 0; member < pool_size; ++member) {
    const T* gate = params.rows<T>(request, pool * pool_size + member).gate;
    const std::vector<float> x = token_key<T>(params, request, pool * pool_size + member);
    for (int i = 0; i < kIndexChannels; ++i) {
      float logit = gate != nullptr ? to_float(gate[i]) : 0;
      if (params.position_bias)
        logit += load_float(params.position_bias, member * kIndexChannels + i);
      channels.at(i).add(x[i], logit);
    }
  }
  std::vector<float> key(kIndexChannels);
  std::ranges::transform(channels, key.begin(),
                         [](const PooledChannel& each) { return round_to<T>(each.mean()); });
  if (params.hadamard) rotate_index_row<T>(key);
  return key;
}

template <typename T>
void append_request(const SelectAppendParams& params, const AppendingRequest& request) {
  const int end = params.requests.pools_at(request.length - 1);
  for (int pool = params.requests.pools_at(request.first_new_position() - 1); pool < end; ++pool) {
    const auto [channels, scale] = params.destination(request, pool);
    if (channels == nullptr) continue;
    const std::vector<float> key = pooled_key<T>(params, request, pool);
    if (scale != nullptr) {
      *scale = quantize_index_row(key, params.fp8, reinterpret_cast<uint8_t*>(channels));
    } else {
      narrow(key, reinterpret_cast<T*>(channels));
    }
  }
  for (int position = params.first_kept_position(request); position < request.length; ++position) {
    const KeyAndGate<T> place = params.recent_rows<T>(request, position);
    narrow(token_key<T>(params, request, position), place.key);
    if (params.gates)
      std::copy_n(params.rows<T>(request, position).gate, kIndexChannels, place.gate);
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
