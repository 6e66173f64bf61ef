// delta_step. A block takes one V head of one request, with the state in registers. While the GPU
// has room, a few blocks of a cluster split its values, as one multiprocessor moves a state too
// slowly.
//
// The time goes into moving the state, so its load is issued first, and everything else is computed
// while it is on its way, one channel to a thread. A block with only a part of the values has room
// for separate warps to hold them, which then wait for nothing else.
//
// There are no mbarriers. Every thread of a request that runs arrives and waits at three barriers:
//
//   barrier   orders                                        before
//   block     the tokens' inputs in shared memory           the recurrence
//   cluster   the outputs, and the reads of old histories   the output norm, and the new histories
//   cluster   the reads of other blocks' outputs            any block's exit
//
// Without clusters, a history that several V heads share is left to delta_step_histories_sm8x.cu.
#include <array>
#include <cstdint>
#include <type_traits>

#include "device/bulk_prefetch.cuh"
#include "device/cluster.cuh"
#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/delta/audit.cuh"
#include "ops/delta/delta_step.h"
#include "ops/delta/low_rank_gate.cuh"
#include "ops/delta/padding.cuh"
#include "ops/delta/state_rounding.h"

namespace onepass {
namespace {

static_assert(kStepInputWarps * kWarpSize == 2 * kDeltaHeadSize);

constexpr int kAuditWarp = 4;  // It stores no history, and no output of up to four tokens.
constexpr auto kRules = delta_rules("delta_step");

// ---- The inputs ---------------------------------------------------------------------------------
//
// These need no state: the convolutions, the gates and the new histories, a channel to a thread.

// A row of 128 as a warp reads it, four to a lane.
struct alignas(16) Row {
  std::array<float, kDeltaHeadSize> values;

  [[nodiscard]] __device__ Quad quad(int first) const { return load_quad(&values[first]); }
};

struct TokenInputs {
  std::array<Row, kConvInputs> streams;  // Not yet normalised. The output later replaces the value.
  Row decay;
  Row output_scale;                         // The norm's weight times the gate.
  alignas(16) std::array<Quad, 2> squares;  // Of q and k, by warp.
  float beta;

  [[nodiscard]] __device__ float inverse_norm(int stream) const {
    const Quad& parts = squares[stream];
    return rsqrt_approx((parts[0] + parts[1]) + (parts[2] + parts[3]) + kL2NormEps);
  }
};

struct ChannelIndex {
  StepRequest request;
  int head;
  int channel;
};

// The new convolution histories, which wait here until all who share the old ones have read them.
template <typename T, int kTokens>
struct Histories {
  static constexpr int kColumns = kHistoryLength - 1 + kTokens;

  using Column = std::array<T, kDeltaHeadSize>;

  std::array<std::array<Column, kColumns>, kConvInputs> inputs;

  // A warp takes a stream.
  __device__ void store(const DeltaParams& layer, int slot, int length, int head,
                        int stream) const {
    if (!layer.conv_weight || !layer.owns_history(stream, head)) return;
    if (stream != kValue && !can_form_cluster(layer.group.value())) return;
    const Strided& pool = layer.conv_states.columns;
    layer.conv_states.with_type<T>([&]<typename Stored>() {
      auto* column = pool.at<Stored>(slot, layer.first_conv_channel(stream, head) + lane_index());
#pragma unroll
      for (int i = 0; i < kColumns; ++i, column += pool.strides[2]) {
        if (kTokens > 1 && i >= kHistoryLength - 1 + length) break;
        store_column(column, pool.strides[1], inputs[stream][i]);
      }
    });
  }

  // A warp takes a token, and stores the history after it to that slot of `drafts`.
  __device__ void store_draft(const DeltaParams& layer, const HistoryPool& drafts, int head,
                              int token) const {
    if (!layer.conv_weight) return;
    const Strided& pool = drafts.columns;
    drafts.with_type<T>([&]<typename Stored>() {
#pragma unroll
      for (int stream = 0; stream < kConvInputs; ++stream) {
        if (!layer.owns_history(stream, head)) continue;
        auto* column =
            pool.at<Stored>(token, layer.first_conv_channel(stream, head) + lane_index());
#pragma unroll
        for (int i = 0; i < kHistoryLength; ++i, column += pool.strides[2])
          store_column(column, pool.strides[1], inputs[stream][token + i]);
      }
    });
  }

  // `column` is at the lane's first channel.
  template <typename Stored>
  __device__ static void store_column(Stored* column, int64_t stride, const Column& channels) {
#pragma unroll
    for (int first = 0; first < kDeltaHeadSize; first += kWarpSize)
      column[first * stride] = convert_history<Stored>(channels[first + lane_index()]);
  }
};

// One channel of q, k or v: its history, its new inputs and its convolution.
template <typename T, int kTokens, int kStream>
class ConvChannel {
 public:
  __device__ ConvChannel(const DeltaParams& layer, const ChannelIndex& where) {
    const StepRequest& request = where.request;
    const T* source =
        layer.inputs[kStream].at<const T>(request.start, layer.head_of(kStream, where.head)) +
        where.channel;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t < request.length)
        inputs_[kHistoryLength + t].load(source + t * layer.inputs[kStream].strides[0]);
    }
    if (!layer.conv_weight) return;
    const int channel = layer.first_conv_channel(kStream, where.head) + where.channel;
    load_history(layer.conv_states, request.conv_slot, channel, request.first_column);
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap)
      taps_[tap].load(layer.conv_weight, channel * kConvWidth + tap);
    if (layer.conv_bias) bias_.load(layer.conv_bias, channel);
  }

  __device__ void publish(const DeltaParams& layer, const ChannelIndex& where,
                          std::array<TokenInputs, kTokens>& tokens,
                          Histories<T, kTokens>& histories) {
    // Rounding waits for the loads, so it was left until the state had been sent for.
    if (layer.conv_states.dtype == ONEPASS_FLOAT32) {
#pragma unroll
      for (int i = 0; i < kHistoryLength; ++i)
        inputs_[i].set(from_float<T>(inputs_[i].value(ONEPASS_FLOAT32)));
    }
#pragma unroll
    for (int i = 1; i < kHistoryLength + kTokens; ++i)
      histories.inputs[kStream][i - 1][where.channel] = inputs_[i].stored();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= where.request.length) break;
      const float own = output(layer, t);
      tokens[t].streams[kStream].values[where.channel] = own;
      if constexpr (kStream != kValue) {
        const float squares = sum_lanes<kWarpSize>(own * own);
        if (lane_index() == 0) tokens[t].squares[kStream][where.channel / kWarpSize] = squares;
      }
    }
  }

 private:
  // All else waits for these loads, so no branch on the type precedes them.
  __device__ void load_history(const HistoryPool& pool, uint32_t slot, uint32_t channel,
                               uint32_t first_column) {
    const auto& strides = pool.columns.strides;
    FloatArray column = FloatArray{pool.columns.data, pool.dtype}.from(
        slot * strides[0] + channel * strides[1] + first_column * strides[2]);
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i, column = column.from(strides[2]))
      inputs_[i].load(column);
  }

  [[nodiscard]] __device__ float output(const DeltaParams& layer, int t) const {
    if (!layer.conv_weight) return inputs_[kHistoryLength + t].value();
    float sum = bias_.value(layer.conv_bias.dtype);
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap)
      sum = fmaf(taps_[tap].value(layer.conv_weight.dtype), inputs_[t + tap].value(), sum);
    return round_to<T>(silu_approx(sum));
  }

  std::array<StoredFloat<T>, kHistoryLength + kTokens> inputs_;
  std::array<StoredFloat<T>, kConvWidth> taps_;
  StoredFloat<T> bias_;
};

// One channel of the decay and of the output's gate, and the head's write strength. kLowRank says
// whether either has weights, so that other calls pay nothing for them.
template <typename T, int kTokens, bool kLowRank>
class GateChannel {
 public:
  // These are weights, so they may load before the previous kernel has ended.
  __device__ static void copy_low_rank_weights(const LowRankWeights& low_rank, int head) {
    if (low_rank.gate) low_rank_gate(0).copy_weights(low_rank.gate, head);
    if (low_rank.z) low_rank_gate(1).copy_weights(low_rank.z, head);
  }

  __device__ GateChannel(const DeltaParams& layer, const LowRankWeights& low_rank,
                         const ChannelIndex& where) {
    const int channel = layer.scalar_gate ? 0 : where.channel;
    const int start = where.request.start;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= where.request.length) break;
      if (!(kLowRank && low_rank.gate))
        gates_[t].load(layer.gate.at(start + t, where.head), channel);
      if (!(kLowRank && low_rank.z) && layer.z.data != nullptr)
        z_[t].load(layer.z.at<const T>(start + t, where.head) + where.channel);
    }
    if (kLowRank && low_rank.gate) {
      low_rank_gate_.load(static_cast<const T*>(layer.gate.at(start, where.head).data),
                          layer.gate.token_stride, where.request.length);
    }
    if (kLowRank && low_rank.z) {
      low_rank_z_.load(layer.z.at<const T>(start, where.head), layer.z.strides[0],
                       where.request.length);
    }
    if (where.channel < where.request.length)
      beta_.load(layer.beta.at(where.request.start + where.channel, where.head));
    if (layer.a_log) a_log_.load(layer.a_log, where.head);
    if (layer.dt_bias) bias_.load(layer.dt_bias, layer.decay_bias_index(where.head, channel));
    if (layer.norm_weight) weight_.load(layer.norm_weight, where.channel);
  }

  __device__ void publish(const DeltaParams& layer, const LowRankWeights& low_rank,
                          const ChannelIndex& where, std::array<TokenInputs, kTokens>& tokens) {
    if (kLowRank && low_rank.gate) low_rank_gate_.multiply(gates_);
    if (kLowRank && low_rank.z) low_rank_z_.multiply(z_);
    const float rate = exp_approx(a_log_.value(layer.a_log.dtype));
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= where.request.length) break;
      const float u = gates_[t].value(layer.gate.first.dtype) + bias_.value(layer.dt_bias.dtype);
      tokens[t].decay.values[where.channel] =
          exp_approx(log_decay(layer.decay_form, u, rate, layer.lower_bound));
      const float gate = layer.z.data != nullptr ? layer.output_gate(z_[t].value()) : 1.0F;
      tokens[t].output_scale.values[where.channel] = weight_.value(layer.norm_weight.dtype) * gate;
    }
    if (where.channel < where.request.length) {
      tokens[where.channel].beta = layer.write_strength(beta_.value(layer.beta.first.dtype));
    }
  }

 private:
  __device__ static LowRankGate<T> low_rank_gate(int which) {
    return {which, warp_index() * kWarpSize % kDeltaHeadSize};
  }

  LowRankGate<T> low_rank_gate_ = low_rank_gate(0);
  LowRankGate<T> low_rank_z_ = low_rank_gate(1);
  std::array<StoredFloat<T>, kTokens> gates_;
  std::array<StoredFloat<T>, kTokens> z_;
  StoredFloat<T> beta_;
  StoredFloat<T> a_log_;
  StoredFloat<T> bias_;
  StoredFloat<T> weight_;
};

// ---- Bad values ---------------------------------------------------------------------------------
//
// A whole warp calls each of these functions.

// Reports each of a request's own values that is out of range, and returns whether none is.
template <bool kDrafts>
__device__ bool audit_values(const DeltaStepParams& params, BadValueLog log, int index) {
  const DeltaParams& layer = params.layer;
  const int first = index * params.slots_each(kDrafts);
  DeltaAudit audit(log);
  if (params.offsets.cu_seqlens) audit.expect_offsets(params.offsets, index, params.max_tokens);
#pragma unroll 1
  for (int element = first; element < first + params.slots_each(kDrafts); ++element)
    audit.expect_slot(DeltaRule::kSlots, params.slots, element, layer.states.slots);
  if (layer.conv_slots) {
    audit.expect_slot(DeltaRule::kConvSlots, layer.conv_slots, index, layer.conv_slot_count);
  } else if (layer.conv_weight) {
    audit.expect_slot(DeltaRule::kSlots, params.slots, first, layer.conv_slot_count);
  }
  if (params.uses_accepted(index)) {
    const int64_t kept = params.accepted[index];
    audit.expect(kept >= 1 && kept <= params.max_tokens, DeltaRule::kAccepted, index, kept);
  }
  return audit.passed();
}

// Reports why a request is skipped, if it is not padding. The whole block calls this.
template <typename T, bool kDrafts>
__device__ void skip_request(const DeltaStepParams& params, BadValueLog log,
                             const StepRequest& request, int index, int head) {
  const bool is_padding = audit_values<kDrafts>(params, log, index);
  fill_outputs<T>(params.layer, head, request.start, request.start + request.length,
                  is_padding ? 0 : NAN);
}

// For a request that runs. Its heads share the search for slots that other requests use too.
__device__ void audit_live_request(const DeltaStepParams& params, BadValueLog log,
                                   const StepRequest& request, int index, int head) {
  const int width = params.max_tokens;
  const int requests = params.offsets.sequences;
  if (head == 0 && width > 1) audit_values<false>(params, log, index);  // One slot is the source.
  if (requests == 1 || head * kWarpSize >= requests * width) return;

  const DeltaParams& layer = params.layer;
  const DeltaAudit audit(log);
  audit.expect_unshared(
      {requests * width, index * width, request.length, head, layer.heads},
      [&](int ref) { return NamedSlot{params.slots[ref], DeltaRule::kSlots, ref}; },
      [&](int /*own*/, int ref) {
        const StepRequest other = params.request(ref / width, /*has_drafts=*/false);
        const int token = ref % width;
        return ref / width != index && !other.is_skipped &&
               (token < other.length || token == other.first_column);
      });
  if (!layer.conv_slots) return;
  audit.expect_unshared(
      {requests, index, 1, head, layer.heads},
      [&](int ref) { return NamedSlot{layer.conv_slots[ref], DeltaRule::kConvSlots, ref}; },
      [&](int /*own*/, int ref) { return !params.request(ref, /*has_drafts=*/false).is_skipped; });
}

// For a request that runs. Only the few whose checkpoint is due search for its slots, so each
// search covers the other requests' own slots too.
__device__ void audit_checkpoint(const DeltaStepParams& params, BadValueLog log, int index,
                                 int head) {
  const CheckpointSlots& checkpoints = params.checkpoints;
  if (checkpoints.is_masked(index)) return;
  const DeltaParams& layer = params.layer;
  DeltaAudit audit(log);
  const auto audit_pool = [&](const Slots& own, const Slots& due, DeltaRule rule, int size) {
    audit.expect_slot(rule, due, index, size);
    // A request's references are its checkpoint's slot, and then its own.
    audit.expect_unshared(
        {2 * params.offsets.sequences, 2 * index, 1, head, layer.heads},
        [&](int ref) { return NamedSlot{(ref % 2 == 0 ? due : own)[ref / 2], rule, ref / 2}; },
        [&](int /*own*/, int ref) {
          return !params.request(ref / 2, /*has_drafts=*/false).is_skipped &&
                 (ref % 2 == 1 || !checkpoints.is_masked(ref / 2));
        });
  };
  audit_pool(params.slots, checkpoints.states, DeltaRule::kCheckpointSlots, layer.states.slots);
  if (!layer.conv_weight) return;
  audit_pool(layer.conv_slots ? layer.conv_slots : params.slots, checkpoints.conv_states,
             conv_rule(checkpoints), layer.conv_slot_count);
}

// With drafts, the slots of a request that runs are in range, and only its row is written.
__device__ void audit_draft_row(const DeltaStepParams& params, BadValueLog log, int index,
                                int head) {
  const StepDrafts& drafts = params.drafts;
  DeltaAudit audit(log);
  if (head == 0) audit.expect_slot(DeltaRule::kDraftRows, drafts.rows, index, drafts.row_count);
  audit.expect_unshared(
      {params.offsets.sequences, index, 1, head, params.layer.heads},
      [&](int ref) { return NamedSlot{drafts.rows[ref], DeltaRule::kDraftRows, ref}; },
      [&](int /*own*/, int ref) { return !params.request(ref, /*has_drafts=*/true).is_skipped; });
}

// ---- The state in registers ---------------------------------------------------------------------

// A thread's part of a head's state: 4 values by 16 keys, so a warp has 16 values. The same
// elements are in the same thread whichever axis is contiguous, and a value's 128 keys are in 8
// lanes of one warp.
//
// State is float, or uint16_t for both 16-bit types, which only the loads and stores tell apart.
template <typename State>
class StateTile {
 public:
  // `warp` counts through all of the head's state warps.
  __device__ explicit StateTile(int warp) : first_value_(warp * 16 + lane_index() % 4 * 4) {}

  [[nodiscard]] __device__ int first_value() const { return first_value_; }

  __device__ void load(const StatePool& pool, int slot, int head) {
    if constexpr (std::is_same_v<State, float>) {
      load_as<float>(pool, slot, head);
    } else {
      pool.with_16_bit_type([&]<typename Stored>() { load_as<Stored>(pool, slot, head); });
    }
  }

  __device__ void store(const StatePool& pool, int slot, int head, const TokenInputs& token) {
    if constexpr (std::is_same_v<State, float>) {
      for_each_quad<float>(pool, slot, head, [&](float* stored, auto element) {
        store_streaming(stored,
                        Quad{at(element(0)), at(element(1)), at(element(2)), at(element(3))});
      });
    } else {
      const StateRounding round(checksum(token));
      pool.with_16_bit_type(
          [&]<typename Stored>() { store_rounded<Stored>(pool, slot, head, round); });
    }
  }

  __device__ void decay(const Row& factors) {
    for_each_element(factors, [](float& state, float factor, int) { state *= factor; });
  }

  // The thread's four values of transpose(state) * vector.
  __device__ Quad read(const Row& vector) {
    Quad sums{};
    for_each_element(vector, [&](float state, float weight, int value) {
      sums[value] = fmaf(state, weight, sums[value]);
    });
#pragma unroll
    for (float& sum : sums) sum = sum_lanes<kWarpSize, 4>(sum);
    return sums;
  }

  __device__ void write(const Row& key, const Quad& update) {
    for_each_element(key, [&](float& state, float weight, int value) {
      state = fmaf(weight, update[value], state);
    });
  }

 private:
  struct Element {
    int block;
    int key;
    int value;
  };

  __device__ float& at(Element element) {
    return blocks_[element.block][element.key][element.value];
  }

  template <typename Stored>
  __device__ void load_as(const StatePool& pool, int slot, int head) {
    for_each_quad<Stored>(pool, slot, head, [&](const Stored* stored, auto element) {
      const Quad quad = load_quad(stored);
#pragma unroll
      for (int i = 0; i < 4; ++i) at(element(i)) = quad[i];
    });
  }

  template <typename Stored>
  __device__ void store_rounded(const StatePool& pool, int slot, int head, StateRounding round) {
    for_each_quad<Stored>(pool, slot, head, [&](Stored* stored, auto element) {
      const auto bits = [&](int i) -> uint32_t {
        const Element own = element(i);
        return round.to<Stored>(at(own), first_key(own.block) + own.key, first_value_ + own.value)
            .bits;
      };
      __stcs(reinterpret_cast<uint2*>(stored),
             uint2{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16});
    });
  }

  __device__ uint32_t checksum(const TokenInputs& token) {
    uint32_t sum = bits_of(token.streams[kQuery].values[lane_index()]);
#pragma unroll
    for (int i = 0; i < 64; ++i) sum += bits_of(at({i / 16, i / 4 % 4, i % 4}));
    return sum_warp(static_cast<int>(sum));
  }

  __device__ static int first_key(int block) { return block * 32 + lane_index() / 4 * 4; }

  // Calls body(element, the row's entry for its key, its value).
  template <typename Body>
  __device__ void for_each_element(const Row& by_key, Body body) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Quad entries = by_key.quad(first_key(block));
#pragma unroll
      for (int i = 0; i < 16; ++i) body(blocks_[block][i / 4][i % 4], entries[i / 4], i % 4);
    }
  }

  // Calls body(address, the Element of its ith element) for each run of four that is contiguous in
  // the pool.
  template <typename Stored, typename Body>
  __device__ void for_each_quad(const StatePool& pool, int slot, int head, Body body) {
    // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
    auto* const corner = pool.at<Stored>(slot, head, first_key(0), first_value());
    if (pool.value_stride == 1) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        body(corner + (i / 4 * 32 + i % 4) * pool.keys.strides[2],
             [i](int value) { return Element{i / 4, i % 4, value}; });
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        body(corner + i / 4 * pool.value_stride + i % 4 * 32,
             [i](int key) { return Element{i % 4, key, i / 4}; });
      }
    }
  }

  std::array<std::array<Quad, 4>, 4> blocks_;  // [block of keys][key][value]
  int first_value_;
};

__device__ void wait_for_stagger(const Stagger& stagger) {
  if (block_index() >= stagger.group_size.value() && block_index() < stagger.blocks)
    pause(stagger.group_size.divide(block_index()).quotient * stagger.cycles);
}

// Prefetches a state into L2, whole or a cache line to a thread.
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

// ---- The recurrence and the epilogue ------------------------------------------------------------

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

// ---- Where the states and histories go ----------------------------------------------------------
//
// A whole warp calls each of these functions.

// The stream whose history a warp stores, if that is from 0 to kConvInputs - 1.
__device__ int history_stream(int split, int warp) {
  return split == 0 ? kStepInputWarps - 1 - warp : -1;
}

// Without drafts, they replace those in the pools.
template <int kMaxTokens>
class PoolWriter {
 public:
  static constexpr int kTokens = kMaxTokens;
  static constexpr bool kDrafts = false;

  __device__ PoolWriter(const DeltaStepParams& params, const StepRequest& request, int index)
      : own_slot_(kTokens == 1 ? request.source
                               : params.slot(index, min(lane_index(), request.length - 1))) {}

  __device__ static void audit(const DeltaStepParams& params, BadValueLog log,
                               const StepRequest& request, int index, int head) {
    audit_live_request(params, log, request, index, head);
  }

  template <typename State>
  __device__ void store_state(const DeltaStepParams& params, StateTile<State>& state, int head,
                              int t, const TokenInputs& token) const {
    const int slot = kTokens == 1 ? own_slot_ : from_lane(own_slot_, t);
    if (slot >= 0) state.store(params.layer.states, slot, head, token);
  }

  template <typename T>
  __device__ void store_history(const DeltaStepParams& params,
                                const Histories<T, kTokens>& histories, const StepRequest& request,
                                int head, int split, int warp) const {
    if (const int stream = history_stream(split, warp); stream >= 0 && stream < kConvInputs)
      histories.store(params.layer, request.conv_slot, request.length, head, stream);
  }

 private:
  int own_slot_;  // Each lane has one token's.
};

// With checkpoints, they may also go to a second slot of each pool.
class CheckpointWriter {
 public:
  static constexpr int kTokens = 1;
  static constexpr bool kDrafts = false;

  __device__ CheckpointWriter(const DeltaStepParams& params, const StepRequest& request, int index)
      : own_slot_(request.source), checkpoint_(params.checkpoint(index)) {}

  __device__ static void audit(const DeltaStepParams& params, BadValueLog log,
                               const StepRequest& request, int index, int head) {
    audit_live_request(params, log, request, index, head);
    audit_checkpoint(params, log, index, head);
  }

  template <typename State>
  __device__ void store_state(const DeltaStepParams& params, StateTile<State>& state, int head,
                              int /*t*/, const TokenInputs& token) const {
    for_both(own_slot_, checkpoint_.slot,
             [&](int slot) { state.store(params.layer.states, slot, head, token); });
  }

  template <typename T>
  __device__ void store_history(const DeltaStepParams& params, const Histories<T, 1>& histories,
                                const StepRequest& request, int head, int split, int warp) const {
    const int stream = history_stream(split, warp);
    if (stream < 0 || stream >= kConvInputs) return;
    for_both(request.conv_slot, checkpoint_.conv_slot,
             [&](int slot) { histories.store(params.layer, slot, 1, head, stream); });
  }

 private:
  // A loop keeps one copy of the store in the code.
  template <typename Store>
  __device__ static void for_both(int own, int checkpoint, Store store) {
#pragma unroll 1
    for (int i = 0; i < (checkpoint >= 0 ? 2 : 1); ++i) store(i == 0 ? own : checkpoint);
  }

  int own_slot_;
  StepCheckpoint checkpoint_;
};

// With drafts, they go to the request's row.
class DraftWriter {
 public:
  static constexpr int kTokens = kMaxStepTokens;  // A single draft is too rare for an instance.
  static constexpr bool kDrafts = true;

  __device__ DraftWriter(const DeltaStepParams& params, const StepRequest& /*request*/, int index)
      : row_(params.drafts.row(index)) {}

  __device__ static void audit(const DeltaStepParams& params, BadValueLog log,
                               const StepRequest& /*request*/, int index, int head) {
    audit_draft_row(params, log, index, head);
  }

  template <typename State>
  __device__ void store_state(const DeltaStepParams& params, StateTile<State>& state, int head,
                              int t, const TokenInputs& token) const {
    if (row_ >= 0) state.store(params.drafts.states_in(row_), t, head, token);
  }

  template <typename T>
  __device__ void store_history(const DeltaStepParams& params,
                                const Histories<T, kTokens>& histories, const StepRequest& request,
                                int head, int split, int warp) const {
    if (split == 0 && row_ >= 0 && warp < request.length)
      histories.store_draft(params.layer, params.drafts.conv_states_in(row_), head, warp);
  }

 private:
  int row_;
};

// ---- The kernel ---------------------------------------------------------------------------------

// Two blocks that each hold a whole state must fit a multiprocessor.
template <typename T, typename State, typename Writer, bool kLowRank>
// NOLINTNEXTLINE(clang-diagnostic-unknown-attributes): __launch_bounds__ gives longer code.
__global__ void __maxnreg__(128)
    delta_step_heads(Divisor heads, StepSchedule schedule,
                     const __grid_constant__ DeltaStepParams params, BadValueLog log) {
  constexpr int kTokens = Writer::kTokens;
  constexpr bool kDrafts = Writer::kDrafts;
  __shared__ std::array<TokenInputs, kTokens> tokens;
  __shared__ Histories<T, kTokens> histories;
  const DeltaParams& layer = params.layer;
  const int split_bits = schedule.split_bits;
  const auto [index, head] = heads.divide(block_index() >> split_bits);
  const int split = block_index() & ((1 << split_bits) - 1);
  const int warp = uniform_warp_index();
  if (kLowRank && warp / (kStepInputWarps / 2) == 1 && index < params.offsets.sequences)
    GateChannel<T, kTokens, kLowRank>::copy_low_rank_weights(params.low_rank, head);
  wait_for_previous_launch();
  if (index == params.offsets.sequences) {
    zero_unused_outputs<T>(layer, head, params.offsets);
    return;
  }
  const StepRequest request = params.request(index, kDrafts);
  if (request.is_skipped) {
    skip_request<T, kDrafts>(params, log, request, index, head);
    if (kLowRank) wait_for_all_copies();
    return;
  }

  const int state_warp = split_bits == 0 ? warp : warp - kStepInputWarps;
  const bool holds_state = state_warp >= 0;
  StateTile<State> state(split * (kStepStateWarps >> split_bits) + state_warp);
  // The small loads go first, or they would queue behind the state's.
  const auto request_state = [&] {
    wait_for_stagger(schedule.stagger);
    if (split_bits == 0)
      prefetch_state<State>(layer.states, request.source, head, schedule.prefetches_whole);
    issue_loads_now();
  };

  const ChannelIndex where{
      .request = request, .head = head, .channel = thread_index() % kDeltaHeadSize};
  if (warp < kStepInputWarps / 2) {
    ConvChannel<T, kTokens, kQuery> query(layer, where);
    ConvChannel<T, kTokens, kValue> value(layer, where);
    request_state();
    query.publish(layer, where, tokens, histories);
    value.publish(layer, where, tokens, histories);
  } else if (warp < kStepInputWarps) {
    ConvChannel<T, kTokens, kKey> key(layer, where);
    GateChannel<T, kTokens, kLowRank> gates(layer, params.low_rank, where);
    request_state();
    key.publish(layer, where, tokens, histories);
    gates.publish(layer, params.low_rank, where, tokens);
  }
  if (holds_state) state.load(layer.states, request.source, head);
  allow_next_launch();
  const Writer writer(params, request, index);
  const auto store_state = [&](int t) { writer.store_state(params, state, head, t, tokens[t]); };
  __syncthreads();

  const int last = kTokens == 1 ? 0 : request.length - 1;
#pragma unroll 1
  for (int t = 0; holds_state && t <= last; ++t) {
    if (t > 0) store_state(t - 1);
    advance<T>(state, layer, tokens[t]);
  }
  start_publishing();
  if (holds_state) store_state(last);  // Any earlier, and the barrier would wait for it.
  if (warp == kAuditWarp && split == 0) Writer::audit(params, log, request, index, head);
  finish_publishing();
  writer.store_history(params, histories, request, head, split, warp);
  if (split == 0 && warp < request.length) {
    const int owner = cluster_rank() + (lane_index() << split_bits) / kWarpSize;
    store_output(layer, tokens[warp], owner, layer.out.at<T>(request.start + warp, head));
  }
  finish_cluster_reads();
  wait_for_cluster_reads();
}

}  // namespace

void delta_step_cuda(const DeltaStepParams& params, const DeltaStepPlan& plan, void* stream) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    const auto run = [&]<typename State>() {
      const auto launch_instance = [&]<typename Writer>() {
        with_constant<false, true>(static_cast<bool>(params.low_rank), [&]<bool kLowRank>() {
          launch<delta_step_heads<T, State, Writer, kLowRank>>(
              plan.launch, stream, Divisor(params.layer.heads), plan.schedule, params,
              BadValueLog(kRules));
        });
      };
      if (params.drafts) {
        launch_instance.template operator()<DraftWriter>();
      } else if (params.checkpoints) {
        launch_instance.template operator()<CheckpointWriter>();
      } else if (params.max_tokens == 1) {
        launch_instance.template operator()<PoolWriter<1>>();
      } else {
        launch_instance.template operator()<PoolWriter<kMaxStepTokens>>();
      }
    };
    params.layer.states.dtype == ONEPASS_FLOAT32 ? run.template operator()<float>()
                                                 : run.template operator()<uint16_t>();
  });
}

}  // namespace onepass
