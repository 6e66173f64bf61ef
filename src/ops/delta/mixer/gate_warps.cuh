// The mixer's first stage for the gates: log decays, their sums over each run, and beta.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "device/pairs.cuh"
#include "ops/delta/mixer/input_tile.cuh"

namespace onepass {

// Half of a run is computed at a time, which keeps the code small.
inline constexpr int kGateRows = kRunTokens / 2;

using PackedDecays = std::array<uint2, kGateRows>;

// Turns a lane's gates into log decays as they are stored.
template <typename T>
class DecayFormula {
 public:
  __device__ DecayFormula(const DeltaParams& layer, int head, int channel) {
    StoredReal<T> a_log;
    std::array<StoredReal<T>, kLaneChannels> bias;
    if (layer.a_log) a_log.load(layer.a_log, head);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      if (layer.dt_bias) bias[c].load(layer.dt_bias, layer.decay_bias_index(head, channel + c));
    }
    rate_ = exp_approx(a_log.value(layer.a_log.dtype));
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) bias_[c] = bias[c].value(layer.dt_bias.dtype);
  }

  [[nodiscard]] __device__ PackedDecays apply(const DeltaParams& layer,
                                              const std::array<Quad, kGateRows>& gates) const {
    // Where a form ends in a product, the unit joins its constant.
    if (layer.decay_form == DecayForm::kBounded) [[likely]] {
      return map(gates, [&](float u) { return log_decay<DecayForm::kBounded>(u, rate_, layer.lower_bound * kUnit); });
    }
    if (layer.decay_form == DecayForm::kSoftplus) {
      return map(gates, [&](float u) { return log_decay<DecayForm::kSoftplus>(u, rate_ * kUnit, 0); });
    }
    return map(gates, [](float u) { return u * kUnit; });
  }

  // For a gate that all channels share: a pair of its decay.
  [[nodiscard]] __device__ uint32_t apply(const DeltaParams& layer, float gate) const {
    const float decay = kUnit * log_decay(layer.decay_form, gate + bias_[0], rate_, layer.lower_bound);
    return floored_pair(decay, decay);
  }

 private:
  static constexpr float kUnit = kLog2E * kDecayScale;

  __device__ static uint32_t floored_pair(float low, float high) {
    constexpr float kFloor = kStrongestDecay * kDecayScale;
    return max_pair<Float16>(pack_pair<Float16>(low, high), pack_pair<Float16>(kFloor, kFloor));
  }

  template <typename Activation>
  [[nodiscard]] __device__ PackedDecays map(std::array<Quad, kGateRows> gates, Activation activation) const {
    PackedDecays decays;
#pragma unroll
    for (int i = 0; i < kGateRows; ++i) {
      Quad& row = gates[i];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) row[c] = activation(row[c] + bias_[c]);
      decays[i] = {floored_pair(row[0], row[1]), floored_pair(row[2], row[3])};
    }
    return decays;
  }

  Quad bias_;
  float rate_;
};

// The two kinds of gate. After load(), each call of next() gives the decays of half of the lane's run.

template <typename T, typename Stored>
class ChannelGates {
 public:
  __device__ ChannelGates(const DeltaParams& layer, int head, InputTile tile)
      : source_(static_cast<const Stored*>(layer.gate.at(0, head).data) + tile.channel(),
                layer.gate.token_stride, sizeof(StoredQuad<Stored>)) {}

  __device__ void load(const DeltaParams& layer, InputTile tile, const Chunk& chunk) {
    rows_ = tile.load<kRunTokens>(source_, layer, chunk);
  }

  __device__ PackedDecays next(const DeltaParams& layer, const DecayFormula<T>& formula, int /*first*/) {
    std::array<Quad, kGateRows> gates;
#pragma unroll
    for (int i = 0; i < kGateRows; ++i) {
      gates[i] = unpack_quad<T>(rows_[i]);
      rows_[i] = rows_[kGateRows + i];
    }
    return formula.apply(layer, gates);
  }

 private:
  TokenRows<const Stored> source_;
  std::array<StoredQuad<Stored>, kRunTokens> rows_;
};

// Each lane activates one token's gate.
template <typename T>
class HeadGates {
 public:
  __device__ HeadGates(const DeltaParams& /*layer*/, int head, InputTile /*tile*/) : head_(head) {}

  __device__ void load(const DeltaParams& layer, InputTile tile, const Chunk& chunk) {
    const int row = tile.first_row() + lane_index() % kRunTokens;
    gate_.load(layer.gate.at(chunk.nearest_token(row), head_));
    prefetch_to_l2(layer.gate.at(chunk.later_token(layer, row), head_).data);
  }

  __device__ PackedDecays next(const DeltaParams& layer, const DecayFormula<T>& formula, int first) {
    const uint32_t own = formula.apply(layer, gate_.value(layer.gate.first.dtype));
    PackedDecays decays;
#pragma unroll
    for (int i = 0; i < kGateRows; ++i)
      decays[i].x = decays[i].y = __shfl_sync(kAllLanes, own, first + i, kRunTokens);
    return decays;
  }

 private:
  int head_;
  StoredReal<T> gate_;
};

// Sums the decays as they were rounded. A product with the identity adds two float16 pairs to four
// floats of the same lane.
__device__ inline void add_decays(Quad& sums, const PackedDecays& decays) {
  const int column = lane_index() / 4;
  const int row = lane_index() % 4 * 2;
  const uint32_t identity = pack_pair<Float16>(row == column ? 1 / kDecayScale : 0,
                                               row + 1 == column ? 1 / kDecayScale : 0);
#pragma unroll
  for (const uint2& token : decays) mma_half<Float16>(sums, {token.x, token.y}, identity);
}

template <typename T, typename Gates>
__device__ void run_gate_warp_on(const DeltaMixerParams& params, const Share& share, int preparer,
                                 InputTile tile) {
  const DeltaParams& layer = params.layer;
  PreparerMemory& memory = preparer_memory();
  const DecayFormula<T> formula(layer, share.head, tile.channel());
  Gates gates(layer, share.head, tile);
  const bool takes_beta = tile.block == 0 && tile.panel == 0;
  RingCursor ring(kPreparerSlots, 0, 1);
  for_each_sequence(params, share, {preparer, share.preparers}, [&](Chunk chunk) {
    for (; chunk.exists(); chunk = chunk.next(), ring.advance()) {
      gates.load(layer, tile, chunk);
      StoredReal<T> beta;
      if (takes_beta) beta.load(layer.beta.at(chunk.nearest_token(lane_index()), share.head));
      ChunkFactors& factors = memory.slots[ring.slot()];
      RingBarriers(memory.delivered).wait_for_previous(ring);
      Quad sums{};
#pragma unroll 1
      for (int first = 0; first < kRunTokens; first += kGateRows) {
        PackedDecays decays = gates.next(layer, formula, first);
        tile.clear_past_end(decays, chunk, first);
        tile.store(shared_address(&factors.panels[tile.panel].written_keys), decays, first);
        add_decays(sums, decays);
      }
      store_quad(&factors.sums.run_decays[tile.run()][tile.channel()], sums);
      if (takes_beta) {
        const float strength = layer.write_strength(beta.value(layer.beta.first.dtype));
        factors.sums.beta[lane_index()] = chunk.tokens_from(lane_index()) > 0 ? strength : 0;
      }
      RingBarriers(memory.filled).arrive_as_warp(ring);
    }
  });
}

template <typename T>
__device__ void run_gate_warp(const DeltaMixerParams& params, const Share& share, int preparer, int warp) {
  const InputTile tile{.block = warp % kBlocks, .panel = warp / kBlocks};
  if (params.layer.scalar_gate) {
    run_gate_warp_on<T, HeadGates<T>>(params, share, preparer, tile);
  } else if (params.layer.gate.first.dtype == ONEPASS_FLOAT32) {
    run_gate_warp_on<T, ChannelGates<T, float>>(params, share, preparer, tile);
  } else {
    run_gate_warp_on<T, ChannelGates<T, T>>(params, share, preparer, tile);
  }
}

}  // namespace onepass
