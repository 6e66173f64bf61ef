// select_append, with a warp for each pool and four channels to a lane.
//
// A request's warp completes the pool that began in an earlier call, and then updates the request's
// recent tokens, which no other warp reads. A token's warp takes the pool that starts at that
// token, if any. The grid's first blocks only look for a slot that two requests have.
#include <array>

#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/select/hadamard.cuh"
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

// The LayerNorm of a new token's key, if the call has one.
class KeyNorm {
 public:
  __device__ explicit KeyNorm(const SelectAppendParams& params)
      : weight_(load_parameter(params.norm_weight, 1)),
        bias_(load_parameter(params.norm_bias, -0.0F)),
        eps_(params.eps),
        is_given_(params.norm_weight) {}

  __device__ void apply(Channels& x) const {
    if (!is_given_) return;
    const float mean = sum_lanes<kWarpSize>((x[0] + x[1]) + (x[2] + x[3])) / kIndexChannels;
    float squares = 0;
#pragma unroll
    for (float& value : x) value -= mean, squares = fmaf(value, value, squares);
    const float inverse_deviation =
        rsqrt_approx(sum_lanes<kWarpSize>(squares) / kIndexChannels + eps_);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) x[i] = x[i] * inverse_deviation * weight_[i] + bias_[i];
  }

 private:
  Channels weight_;
  Channels bias_;
  float eps_;
  bool is_given_;
};

template <typename T>
__device__ Vector<T> rounded(const Channels& x) {
  return pack<T>(Floats{x[0], x[1], x[2], x[3]});
}

template <typename T>
__device__ void store_channels(T* row, const Channels& x) {
  const Vector<T> vector = rounded<T>(x);
  store_words(row + first_channel(), uint2{vector.words[0], vector.words[1]});
}

template <typename T>
__device__ void store_key(const SelectAppendParams& params, const StoredKey& stored, Channels key) {
  if (stored.scale == nullptr) {
    store_channels(reinterpret_cast<T*>(stored.channels), key);
    return;
  }
  if (params.hadamard) {
#pragma unroll
    for (float& value : key) value = round_to<T>(value);
    hadamard_across_lanes(key);
  }
  const std::array<Floats, 1> values{unpack(rounded<T>(key))};
  const GroupScale scaling =
      params.fp8.scale_for(reduce_lanes<kWarpSize>(largest_magnitude(values), max_or_nan));
  store_words(stored.channels + first_channel(), quantize_e4m3(values, scaling)[0].x);
  if (lane_index() == 0) *stored.scale = scaling.scale;
}

// For a pool whose key has no place.
__device__ void report_destination(const SelectAppendParams& params, const Request& request,
                                   int pool) {
  if (!params.token_rows) {
    params.cache.report_page(request.index, pool, params.log);
    return;
  }
  const int token = params.last_token(request, pool);
  if (const int64_t row = params.token_rows[token]; row != -1)
    params.log.report(SelectRule::kRow, token, row);
}

template <typename T>
__device__ void complete_pool(const SelectAppendParams& params, const AppendingRequest& request,
                              int pool, const KeyNorm& norm) {
  const int pool_size = params.requests.pool_size.value();
  const StoredKey stored = params.destination(request, pool);
  std::array<PooledChannel, kLaneChannels> channels;
#pragma unroll 1
  for (int member = 0; member < pool_size; ++member) {
    const int position = pool * pool_size + member;
    const auto [key, gate] = params.rows<T>(request, position);
    Channels x = load_quad(key + first_channel());
    const Channels logits = gate != nullptr ? load_quad(gate + first_channel()) : Channels{};
    const Channels position_bias = load_parameter(
        params.position_bias ? params.position_bias.from(member * kIndexChannels) : FloatArray{},
        0);
    if (request.is_new(position)) norm.apply(x);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      channels[i].add(round_to<T>(x[i]), logits[i] + position_bias[i]);
  }
  if (stored.channels == nullptr) [[unlikely]] {
    if (lane_index() == 0) report_destination(params, request, pool);
    return;
  }
  store_key<T>(params, stored,
               {channels[0].mean(), channels[1].mean(), channels[2].mean(), channels[3].mean()});
}

template <typename T>
__device__ void keep_recent(const SelectAppendParams& params, const AppendingRequest& request,
                            const KeyNorm& norm) {
  for (int position = params.first_kept_position(request); position < request.length; ++position) {
    const KeyAndGate<const T> source = params.rows<T>(request, position);
    const KeyAndGate<T> destination = params.recent_rows<T>(request, position);
    Channels x = load_quad(source.key + first_channel());
    if (params.gates) {
      store_words(destination.gate + first_channel(),
                  *reinterpret_cast<const uint2*>(source.gate + first_channel()));
    }
    norm.apply(x);
    store_channels(destination.key, x);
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
  const bool has_pool = has_request == (member > 0) && pool < requests.pools_at(request.length - 1);
  if (!has_pool && !has_request) return;
  const KeyNorm norm(params);
  if (has_pool) complete_pool<T>(params, request, pool, norm);
  if (has_request) keep_recent<T>(params, request, norm);
}

}  // namespace

void select_append_cuda(const SelectAppendParams& params, const SelectAppendPlan& plan,
                        void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<select_append_pools<T>>(plan.launch, stream, params, plan.checking_blocks);
  });
}

}  // namespace onepass
