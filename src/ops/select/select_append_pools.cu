// select_append, with a warp for each pool and four channels to a lane.
//
// A request's warp completes the pool that began in an earlier call, and then updates the request's
// recent tokens, which no other warp reads. A token's warp takes the pool that starts at that
// token, if any. The grid's first blocks only look for a slot that two requests have.
#include <array>

#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/select/pooling.h"
#include "ops/select/select_append.h"

namespace onepass {
namespace {

constexpr int kWarps = SelectAppendPlan::kWarps;
constexpr int kThreads = SelectAppendPlan::kThreads;
constexpr int kSlotsPerBlock = SelectAppendPlan::kSlotsPerBlock;
constexpr int kLaneChannels = kIndexChannels / kWarpSize;

using Channels = std::array<float, kLaneChannels>;

__device__ int first_channel() { return lane_index() * kLaneChannels; }

__device__ Channels load_parameter(FloatArray row, float fallback) {
  Channels values;
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i)
    values[i] = row ? load_float(row, first_channel() + i) : fallback;
  return values;
}

__device__ void layer_norm(Channels& x, const Channels& weight, const Channels& bias, float eps) {
  const float mean = sum_lanes<kWarpSize>((x[0] + x[1]) + (x[2] + x[3])) / kIndexChannels;
  float squares = 0;
#pragma unroll
  for (float& value : x) value -= mean, squares = fmaf(value, value, squares);
  const float inverse_deviation =
      rsqrt_approx(sum_lanes<kWarpSize>(squares) / kIndexChannels + eps);
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) x[i] = x[i] * inverse_deviation * weight[i] + bias[i];
}

template <typename T>
__device__ void store_key(const StoredKey& stored, const Floats& key,
                          const onepass_fp8_options& fp8) {
  const Vector<T> rounded = pack<T>(key);
  if (stored.scale == nullptr) {
    store_words(reinterpret_cast<T*>(stored.channels) + first_channel(),
                uint2{rounded.words[0], rounded.words[1]});
    return;
  }
  const std::array<Floats, 1> values{unpack(rounded)};
  const float scale = fp8_scale(reduce_lanes<kWarpSize>(largest_magnitude(values), max_or_nan),
                                fp8.amax_floor, fp8.ue8m0);
  store_words(stored.channels + first_channel(), quantize_e4m3(values, scale, fp8.ue8m0)[0].x);
  if (lane_index() == 0) *stored.scale = scale;
}

template <typename T>
__device__ void complete_pool(const SelectAppendParams& params, const AppendingRequest& request,
                              int pool) {
  const int pool_size = params.requests.pool_size.value();
  const StoredKey stored = params.cache.key(request.index, pool);
  const Channels weight = load_parameter(params.norm_weight, 1);
  const Channels bias = load_parameter(params.norm_bias, -0.0F);
  std::array<PooledChannel, kLaneChannels> channels;
#pragma unroll 1
  for (int member = 0; member < pool_size; ++member) {
    const auto [key, gate] = params.rows<T>(request, pool * pool_size + member);
    Channels x = load_quad(key + first_channel());
    const Channels logits = gate != nullptr ? load_quad(gate + first_channel()) : Channels{};
    const Channels position_bias = load_parameter(
        params.position_bias ? params.position_bias.from(member * kIndexChannels) : FloatArray{},
        0);
    if (params.norm_weight) layer_norm(x, weight, bias, params.eps);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      channels[i].add(round_to<T>(x[i]), logits[i] + position_bias[i]);
  }
  if (stored.channels == nullptr) [[unlikely]] {
    if (lane_index() == 0) params.cache.report_page(request.index, pool, params.log);
    return;
  }
  store_key<T>(stored,
               {channels[0].mean(), channels[1].mean(), channels[2].mean(), channels[3].mean()},
               params.fp8);
}

template <typename T>
__device__ void keep_recent(const SelectAppendParams& params, const AppendingRequest& request) {
  const auto copy = [](const T* source, T* destination) {
    store_words(destination + first_channel(),
                *reinterpret_cast<const uint2*>(source + first_channel()));
  };
  for (int position = params.first_kept_position(request); position < request.length; ++position) {
    const KeyAndGate<const T> source = params.rows<T>(request, position);
    const KeyAndGate<T> destination = params.recent_rows<T>(request, position);
    copy(source.key, destination.key);
    if (params.gates) copy(source.gate, destination.gate);
  }
}

// For a request that appends nothing, and so is either padding or bad.
__device__ void report_if_bad(const SelectAppendParams& params, const Request& request) {
  const int64_t slot = params.slot_of(request.index);
  if (request.is_bad()) {
    params.requests.report(request, /*is_padding=*/slot == -1, params.log);
  } else if (request.length > 0 && request.has_tokens() && slot != -1) {
    params.log.report(SelectRule::kSlot, request.index, slot);
  }
}

// Checks kSlotsPerBlock slots from `first_slot` on, with a bitmap in shared memory.
__device__ void report_shared_slots(const SelectAppendParams& params, int first_slot) {
  __shared__ std::array<uint32_t, kSlotsPerBlock / 32> taken;
  for (int i = thread_index(); i < kSlotsPerBlock / 32; i += kThreads) taken[i] = 0;
  __syncthreads();
#pragma unroll 1
  for (int index = thread_index(); index < params.requests.count(); index += kThreads) {
    const AppendingRequest request = params.with_slot(params.requests[index]);
    const int offset = request.slot - first_slot;
    if (request.length == 0 || offset < 0 || offset >= kSlotsPerBlock) continue;
    const uint32_t bit = 1U << offset % 32;
    if ((atomicOr(&taken[offset / 32], bit) & bit) != 0)
      params.log.report(SelectRule::kSharedSlot, index, request.slot);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    select_append_pools(const __grid_constant__ SelectAppendParams params, int checking_blocks) {
  follow_previous_launch();
  if (block_index() < checking_blocks) {
    report_shared_slots(params, block_index() * kSlotsPerBlock);
    return;
  }
  const Requests& requests = params.requests;
  const int64_t warp = int64_t{block_index() - checking_blocks} * kWarps + warp_index();
  if (warp >= int64_t{requests.count()} + requests.tokens()) return;
  const auto token = static_cast<int>(warp - requests.count());
  const bool has_request = token < 0;
  const Request given = has_request ? requests[static_cast<int>(warp)] : requests.of_token(token);
  const AppendingRequest request = params.with_slot(given);
  if (request.length == 0) {
    if (has_request && lane_index() == 0) report_if_bad(params, given);
    return;
  }
  const int position = has_request ? request.first_new_position() : request.position(token);
  if (position < 0) return;

  const auto [pool, member] = requests.pool_size.divide(position);
  if (has_request == (member > 0) && pool < requests.pools_at(request.length - 1))
    complete_pool<T>(params, request, pool);
  if (has_request) keep_recent<T>(params, request);
}

}  // namespace

void select_append_cuda(const SelectAppendParams& params, const SelectAppendPlan& plan,
                        void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<select_append_pools<T>>(plan.launch, stream, params, plan.checking_blocks);
  });
}

}  // namespace onepass
