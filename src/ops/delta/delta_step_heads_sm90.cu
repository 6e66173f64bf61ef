// delta_step. A block takes one V head of one request, with the state in registers. While the GPU
// has room, a few blocks of a cluster share its values, as one multiprocessor moves a state too
// slowly.
//
// The time goes into moving the state, so it is sent for first, and everything else is computed
// while it is on its way, one channel to a thread. A block with a share of the values has room for
// separate warps to hold them, which then wait for nothing else.
#include <array>

#include "device/cluster_sm90.cuh"
#include "device/launch.cuh"
#include "device/tma_sm90.cuh"
#include "ops/delta/delta_step.h"
#include "ops/delta/padding.cuh"
#include "ops/delta/step/audit_request.cuh"
#include "ops/delta/step/state_tile.cuh"
#include "ops/delta/step/token_inputs.cuh"

namespace onepass {
namespace {

constexpr int kInputWarps = 2 * kDeltaHeadSize / kWarpSize;
constexpr int kStateWarps = kDeltaHeadSize / 16;  // Of a head.
constexpr int kAuditWarp = 4;  // It stores no history, and no output of up to four tokens.
constexpr auto kRules = delta_rules("delta_step");

__device__ void wait_for_turn(const Stagger& stagger) {
  if (block_index() >= stagger.group_size.value() && block_index() < stagger.blocks)
    pause(stagger.group_size.divide(block_index()).quotient * stagger.cycles);
}

// Asks for a state, whole or a cache line to a thread.
template <typename State>
__device__ void prefetch_state(const StatePool& pool, int slot, int head, bool whole) {
  if (whole) {
    if (thread_index() == 0) {
      prefetch_bulk(pool.at<State>(slot, head, 0, 0),
                    sizeof(State) * kDeltaHeadSize * kDeltaHeadSize, L2Policy::kEvictFirst);
    }
    return;
  }
  constexpr int kLine = 128 / sizeof(State);
  const int row = thread_index() % kDeltaHeadSize;
  const bool by_key = pool.value_stride == 1;
  const auto* start = pool.at<const State>(slot, head, by_key ? row : 0, by_key ? 0 : row);
#pragma unroll
  for (int line = 0; line < kDeltaHeadSize; line += 2 * kLine)
    prefetch_to_l2(start + line + thread_index() / kDeltaHeadSize * kLine);
}

// The norms of q and k are applied to the results, which are fewer.
template <typename T, typename State>
__device__ void advance(StateTile<State>& state, const DeltaParams& layer, TokenInputs& token) {
  const float key_norm = layer.normalize ? token.inverse_norm(kKey) : 1.0F;
  const float query_scale = (layer.normalize ? token.inverse_norm(kQuery) : 1.0F) * layer.scale;
  Quad update = token.streams[kValue].quad(state.first_value());
  state.decay(token.decay);
  const Quad recalled = state.read(token.streams[kKey]);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    update[i] = token.beta * key_norm * fmaf(-key_norm, recalled[i], update[i]);
  state.write(token.streams[kKey], update);

  const Quad output = state.read(token.streams[kQuery]);
  __syncwarp();  // The outputs replace the values that all lanes read.
  if (lane_index() >= 4) return;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    token.streams[kValue].values[state.first_value() + i] =
        layer.round_readout<T>(output[i] * query_scale);
}

// A warp takes a token. Each lane's four outputs are in the cluster's block `owner`.
template <typename T>
__device__ void store_output(const DeltaParams& layer, const TokenInputs& token, int owner,
                             T* destination) {
  const int first = lane_index() * 4;
  const float4 output = ClusterAddress(shared_address(&token.streams[kValue]), owner)
                            .load_float4(first * sizeof(float));
  Quad values{output.x, output.y, output.z, output.w};
  if (layer.norm_weight) {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    const float inverse_rms = layer.norm.inverse_rms(sum_lanes<kWarpSize>(squares));
    const Quad scales = token.output_scale.quad(first);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= inverse_rms * scales[i];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) destination[first + i] = from_float<T>(values[i]);
}

// Two blocks that do not share their values must fit a multiprocessor.
template <typename T, typename State, int kTokens>
// NOLINTNEXTLINE(clang-diagnostic-unknown-attributes): __launch_bounds__ gives longer code.
__global__ void __maxnreg__(128)
    delta_step_heads(Divisor heads, DeltaStepPlan plan,
                     const __grid_constant__ DeltaStepParams params, BadValueLog log) {
  __shared__ std::array<TokenInputs, kTokens> tokens;
  __shared__ Histories<T, kTokens> histories;
  const DeltaParams& layer = params.layer;
  const int split_bits = plan.split_bits;
  const auto [index, head] = heads.divide(block_index() >> split_bits);
  const int split = block_index() & ((1 << split_bits) - 1);
  wait_for_previous_launch();
  if (index == params.offsets.sequences) {
    zero_unused_outputs<T>(layer, head, params.offsets);
    return;
  }
  const StepRequest request = params.request(index);
  if (request.is_skipped) {
    skip_request<T>(params, log, request, index, head);
    return;
  }

  const int warp = uniform_warp_index();
  const int state_warp = split_bits == 0 ? warp : warp - kInputWarps;
  const bool holds_state = state_warp >= 0;
  StateTile<State> state(split * (kStateWarps >> split_bits) + state_warp);
  // The small loads go first, or they would queue behind the state's.
  const auto send_for_state = [&] {
    wait_for_turn(plan.stagger);
    if (split_bits == 0)
      prefetch_state<State>(layer.states, request.source, head, plan.prefetches_whole);
    issue_loads_now();
  };

  const ChannelPlace place{
      .request = request, .head = head, .channel = thread_index() % kDeltaHeadSize};
  if (warp < kInputWarps / 2) {
    const ConvChannel<T, kTokens, kQuery> query(layer, place);
    const ConvChannel<T, kTokens, kValue> value(layer, place);
    send_for_state();
    query.publish(layer, place, tokens, histories);
    value.publish(layer, place, tokens, histories);
  } else if (warp < kInputWarps) {
    const ConvChannel<T, kTokens, kKey> key(layer, place);
    const GateChannel<T, kTokens> gates(layer, place);
    send_for_state();
    key.publish(layer, place, tokens, histories);
    gates.publish(layer, place, tokens);
  }
  if (holds_state) state.load(layer.states, request.source, head);
  allow_next_launch();
  const int own_slot =
      kTokens == 1 ? request.source : params.slot(index, min(lane_index(), request.length - 1));
  const auto store_state = [&](int t) {
    const int slot = kTokens == 1 ? own_slot : from_lane(own_slot, t);
    if (slot >= 0) state.store(layer.states, slot, head, tokens[t]);
  };
  __syncthreads();

  const int last = kTokens == 1 ? 0 : request.length - 1;
#pragma unroll 1
  for (int t = 0; holds_state && t <= last; ++t) {
    if (t > 0) store_state(t - 1);
    advance<T>(state, layer, tokens[t]);
  }
  start_publishing();
  if (holds_state) store_state(last);  // Any earlier, and the barrier would wait for it.
  if (warp == kAuditWarp && split == 0) audit_live_request(params, log, request, index, head);
  finish_publishing();
  const int stream = kInputWarps - 1 - warp;
  if (split == 0 && stream >= 0 && stream < kConvInputs)
    histories.store(layer, request, head, stream);
  if (split == 0 && warp < request.length) {
    const int owner = cluster_rank() + (lane_index() << split_bits) / kWarpSize;
    store_output(layer, tokens[warp], owner, layer.out.at<T>(request.start + warp, head));
  }
  finish_cluster_reads();
  wait_for_cluster_reads();
}

}  // namespace

void delta_step_cuda(const DeltaStepParams& params, const DeltaStepPlan& plan, void* stream) {
  // With cu_seqlens there is one more row of blocks, for the tokens in no request.
  const int heads = params.layer.heads;
  const int rows = params.offsets.sequences + (params.offsets.cu_seqlens ? 1 : 0);
  const int warps = kInputWarps + (plan.split_bits > 0 ? kStateWarps >> plan.split_bits : 0);
  const LaunchShape shape{.blocks = int64_t{rows} * heads << plan.split_bits,
                          .threads = static_cast<unsigned>(warps * kWarpSize),
                          .cluster_size = plan.cluster_size};
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    with_constant<1, kMaxStepTokens>(
        params.max_tokens == 1 ? 1 : kMaxStepTokens, [&]<int kTokens>() {
          const auto run = [&]<typename State>() {
            launch<delta_step_heads<T, State, kTokens>>(shape, stream, Divisor(heads), plan, params,
                                                        BadValueLog(kRules));
          };
          params.layer.states.dtype == ONEPASS_FLOAT32 ? run.template operator()<float>()
                                                       : run.template operator()<BFloat16>();
        });
  });
}

}  // namespace onepass
