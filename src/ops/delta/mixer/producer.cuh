// How the mixer's inputs come from global to shared memory: through the convolution, or from gates
// to log decays.
#pragma once

#include <array>
#include <cstdint>

#include "device/float_array.cuh"
#include "device/pairs.cuh"
#include "ops/delta/mixer/operands.cuh"

namespace onepass {

inline constexpr int kLaneChannels = 4;  // A Quad.
inline constexpr int kLanesPerRow = kPanelChannels / kLaneChannels;

// How four warps divide a chunk. Each takes one subchunk of one panel, with a row to each half
// of the warp and 4 channels to a lane.
struct ProducerTile {
  int subchunk;
  int panel;

  [[nodiscard]] __device__ static int half() { return lane_index() / kLanesPerRow; }

  // Of the lane's run.
  [[nodiscard]] __device__ int first_row() const {
    return subchunk * kSubchunkTokens + half() * kRunTokens;
  }

  [[nodiscard]] __device__ int channel() const {
    return panel * kPanelChannels + lane_index() % kLanesPerRow * kLaneChannels;
  }

  // `first_row` is a multiple of kRows.
  template <size_t kRows>
  __device__ void store(SharedAddress panel, const std::array<uint2, kRows>& rows,
                        int first_row) const {
    const int column = channel() % kPanelChannels;
    const SharedAddress start =
        panel + swizzled_offset<kChunkTokens>(first_row, column) + column % kVectorSize * 2;
#pragma unroll
    for (int i = 0; i < kRows; ++i) store_shared((start ^ i * 16) + i * 128, rows[i]);
  }
};

// A token past the sequence's end must change nothing.
template <size_t kRows>
__device__ void clear_past_end(std::array<uint2, kRows>& rows, const Chunk& chunk, int first_row) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i >= chunk.tokens_from(first_row)) rows[i] = {};
  }
}

// Registers cannot be indexed, so a loop that is not unrolled moves its rows down instead.
template <int kCount, typename Row, size_t kRows>
__device__ void drop_first(std::array<Row, kRows>& rows) {
#pragma unroll
  for (int i = 0; i + kCount < kRows; ++i) rows[i] = rows[i + kCount];
}

// ---- Convolution and SiLU -----------------------------------------------------------------------

// A lane takes one run, and loads the three rows before it too.
template <typename T>
class ConvTile {
 public:
  using Inputs = std::array<uint2, kHistoryLength + kRunTokens>;

  __device__ ConvTile(const DeltaParams& layer, int stream, int head, ProducerTile tile)
      : tile_(tile),
        source_(layer.inputs[stream].at<const T>(0, layer.head_of(stream, head)),
                layer.inputs[stream].strides[0], tile.channel()),
        conv_channel_(layer.first_conv_channel(stream, head) + tile.channel()) {
    if (!layer.conv_weight) return;
    std::array<std::array<StoredFloat<T>, kConvWidth>, kLaneChannels> taps;
    std::array<StoredFloat<T>, kLaneChannels> bias;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap)
        taps[c][tap].load(layer.conv_weight, (conv_channel_ + c) * kConvWidth + tap);
      if (layer.conv_bias) bias[c].load(layer.conv_bias, conv_channel_ + c);
    }
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap)
        taps_[tap][c] = taps[c][tap].value(layer.conv_weight.dtype);
      bias_[c] = bias[c].value(layer.conv_bias.dtype);
    }
  }

  [[nodiscard]] __device__ int first_row() const { return tile_.first_row(); }

  [[nodiscard]] __device__ bool allows_fast_path(const DeltaParams& layer) const {
    return layer.conv_weight && source_.aligned();
  }

  template <Path kPath>
  [[nodiscard]] __device__ Inputs load(const Chunk& chunk) const {
    return source_.template load<kPath, kHistoryLength + kRunTokens>(chunk,
                                                                     first_row() - kHistoryLength);
  }

  __device__ void prefetch(int token) const { source_.prefetch(token); }

  // The first kRows of the run that `inputs` holds.
  template <Path kPath, size_t kRows>
  [[nodiscard]] __device__ std::array<uint2, kRows> compute(const DeltaParams& layer,
                                                            const Inputs& inputs) const {
    std::array<uint2, kRows> outputs;
#pragma unroll
    for (int i = 0; i < kRows; ++i) outputs[i] = inputs[kHistoryLength + i];
    if (kPath == Path::kFast || layer.conv_weight) outputs = convolve<kRows>(inputs);
    return outputs;
  }

  // Puts the history before a sequence's first run.
  __device__ void add_history(Inputs& inputs, const DeltaParams& layer, const Chunk& chunk) const {
    if (!layer.conv_weight || chunk.position + first_row() > 0) return;
    const TakenSequence& sequence = chunk.sequence;
    std::array<uint2, kHistoryLength> history{};
    if (sequence.has_history()) {
      const Strided& pool = layer.conv_states.columns;
      if (layer.conv_states.dtype == ONEPASS_FLOAT32) [[unlikely]] {
        // These addresses must not leave the loop over sequences, which has no registers for them.
        const auto* first = pool.at<const float>(sequence.history_slot, opaque(conv_channel_));
#pragma unroll
        for (int i = 0; i < kHistoryLength; ++i) {
          const auto stored =
              TokenRows<const float, uint4>::gather(first + i * pool.strides[2], pool.strides[1]);
          history[i] = pack_quad<T>(unpack_quad<float>(stored));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kHistoryLength; ++i) {
          history[i] = source_.gather(pool.at<const T>(sequence.history_slot, conv_channel_, i),
                                      pool.strides[1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i) inputs[i] = history[i];
  }

 private:
  template <size_t kRows>
  [[nodiscard]] __device__ std::array<uint2, kRows> convolve(const Inputs& inputs) const {
    std::array<uint2, kRows> outputs;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Quad sums = bias_;
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        const Quad input = unpack_quad<T>(inputs[i + tap]);
#pragma unroll
        for (int c = 0; c < kLaneChannels; ++c) sums[c] = fmaf(taps_[tap][c], input[c], sums[c]);
      }
#pragma unroll
      for (float& sum : sums) sum = silu_approx(sum);
      outputs[i] = pack_quad<T>(sums);
    }
    return outputs;
  }

  ProducerTile tile_;
  TokenRows<const T, uint2> source_;
  int conv_channel_;
  std::array<Quad, kConvWidth> taps_{};
  Quad bias_{};
};

// ---- From gates to log decays -------------------------------------------------------------------

// A warp takes one run of one panel, and a lane half of that run.
inline constexpr int kGateRows = kRunTokens / 2;

template <size_t kRows>
using PackedDecays = std::array<uint2, kRows>;

// Turns a lane's gates into log decays as they are stored. It is log_decay(), with every constant
// folded into an instruction that the form has anyway.
template <typename T>
class DecayFormula {
 public:
  __device__ DecayFormula(const DeltaParams& layer, int head, int channel) {
    StoredFloat<T> a_log;
    std::array<StoredFloat<T>, kLaneChannels> bias;
    if (layer.a_log) a_log.load(layer.a_log, head);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      if (layer.dt_bias) bias[c].load(layer.dt_bias, layer.decay_bias_index(head, channel + c));
    }
    const float rate = exp_approx(a_log.value(layer.a_log.dtype));
    const bool bounded = layer.decay_form == DecayForm::kBounded;
    rate_ = rate * (bounded ? -kLog2E : -kDecayScale);
    bound_ = ScaledSigmoid(layer.lower_bound * kUnit);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c)
      bias_[c] = bias[c].value(layer.dt_bias.dtype) * (bounded ? rate_ : kLog2E);
  }

  template <size_t kRows>
  [[nodiscard]] __device__ PackedDecays<kRows> apply(DecayForm form,
                                                     const std::array<Quad, kRows>& gates) const {
    if (form == DecayForm::kBounded) return map(DecayForm::kBounded, gates);
    return form == DecayForm::kSoftplus ? map(DecayForm::kSoftplus, gates)
                                        : map(DecayForm::kActivated, gates);
  }

  // For a gate that all channels share: a pair of its decay.
  [[nodiscard]] __device__ uint32_t apply(DecayForm form, float gate) const {
    const float decay = activate(form, gate, bias_[0]);
    return floored_pair(decay, decay);
  }

 private:
  static constexpr float kUnit = kLog2E * kDecayScale;

  __device__ static uint32_t floored_pair(float low, float high) {
    constexpr float kFloor = kStrongestDecay * kDecayScale;
    return max_pair<Float16>(pack_pair<Float16>(low, high), pack_pair<Float16>(kFloor, kFloor));
  }

  // log2(1 + 2^x), to better than the float16 that stores it. Where 2^x is small, adding 1 would
  // lose its digits, so a series takes over.
  __device__ static float softplus2(float x) {
    const float e = exp2_approx(-fabsf(x));
    const float series = e * fmaf(e, -kLog2E / 2, kLog2E);
    float logarithm;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(1 + e));
    return max_or_nan(x, 0) + (e < 0x1p-8F ? series : logarithm);
  }

  [[nodiscard]] __device__ float activate(DecayForm form, float gate, float bias) const {
    if (form == DecayForm::kBounded) return bound_.of_exponent(fmaf(gate, rate_, bias));
    return form == DecayForm::kSoftplus ? rate_ * softplus2(fmaf(gate, kLog2E, bias))
                                        : gate * kUnit;
  }

  template <size_t kRows>
  [[nodiscard]] __device__ PackedDecays<kRows> map(DecayForm form,
                                                   std::array<Quad, kRows> gates) const {
    PackedDecays<kRows> decays;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Quad& row = gates[i];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) row[c] = activate(form, row[c], bias_[c]);
      decays[i] = {floored_pair(row[0], row[1]), floored_pair(row[2], row[3])};
    }
    return decays;
  }

  Quad bias_;
  float rate_;
  ScaledSigmoid bound_;
};

// The two kinds of gate. load() issues the loads of the lane's rows from `first_row` on.
// take_decays() then goes through them in order, kRows at a time, and is told how many it has
// taken.

template <typename T, typename Stored>
class ChannelGates {
 public:
  __device__ ChannelGates(const DeltaParams& layer, int head, int channel)
      : source_(static_cast<const Stored*>(layer.gate.at(0, head).data), layer.gate.token_stride,
                channel) {}

  [[nodiscard]] __device__ bool aligned() const { return source_.aligned(); }

  template <Path kPath>
  __device__ void load(const DeltaParams& /*layer*/, const Chunk& chunk, int first_row) {
    rows_ = source_.template load<kPath, kGateRows>(chunk, first_row);
  }

  __device__ void prefetch(int token) const { source_.prefetch(token); }

  template <size_t kRows>
  [[nodiscard]] __device__ PackedDecays<kRows> take_decays(const DeltaParams& /*layer*/,
                                                           DecayForm form,
                                                           const DecayFormula<T>& formula,
                                                           int /*taken*/) {
    std::array<Quad, kRows> gates;
#pragma unroll
    for (int i = 0; i < kRows; ++i) gates[i] = unpack_quad<Stored>(rows_[i]);
    drop_first<kRows>(rows_);
    return formula.apply(form, gates);
  }

 private:
  TokenRows<const Stored, StoredQuad<Stored>> source_;
  std::array<StoredQuad<Stored>, kGateRows> rows_;
};

// Each lane activates one token's gate.
template <typename T>
class HeadGates {
 public:
  __device__ HeadGates(const DeltaParams& /*layer*/, int head, int /*channel*/) : head_(head) {}

  [[nodiscard]] __device__ static bool aligned() { return true; }
  __device__ static void prefetch(int /*token*/) {}

  template <Path>
  __device__ void load(const DeltaParams& layer, const Chunk& chunk, int first_row) {
    gate_.load(layer.gate.at(
        min(chunk.token(first_row + lane_index() % kGateRows), chunk.last_token()), head_));
  }

  template <size_t kRows>
  [[nodiscard]] __device__ PackedDecays<kRows> take_decays(const DeltaParams& layer, DecayForm form,
                                                           const DecayFormula<T>& formula,
                                                           int taken) const {
    const uint32_t own = formula.apply(form, gate_.value(layer.gate.first.dtype));
    PackedDecays<kRows> all;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      all[i].x = all[i].y = __shfl_sync(kAllLanes, own, taken + i, kGateRows);
    return all;
  }

 private:
  int head_;
  StoredFloat<T> gate_;
};

// Calls body<the layer's kind of gates>().
template <typename T, typename Body>
__device__ void with_gates(const DeltaParams& layer, Body body) {
  if (layer.scalar_gate) {
    body.template operator()<HeadGates<T>>();
  } else if (layer.gate.first.dtype == ONEPASS_FLOAT32) {
    body.template operator()<ChannelGates<T, float>>();
  } else {
    body.template operator()<ChannelGates<T, T>>();
  }
}

// ---- A warp's loop ------------------------------------------------------------------------------

// A warp convolves one tile of q, k or v. Those for q and k also activate the gates of one of the
// tile's runs. `Job` has the warp's stream and tile, and its end of a pipeline in shared memory.
template <typename T, typename Gates, typename Job>
class ProducerWarp {
 public:
  __device__ ProducerWarp(const DeltaParams& layer, int head, const Job& job)
      : layer_(layer),
        job_(job),
        conv_(layer, job.stream, head, job.tile),
        formula_(layer, head, job.tile.channel()),
        gates_(layer, head, job.tile.channel()) {}

  // Takes the warp's chunks of a sequence, from `chunk` on.
  __device__ void take_sequence(Chunk chunk) {
    do {
      inputs_ = conv_.template load<Path::kGeneral>(chunk);
      if (has_gates()) gates_.template load<Path::kGeneral>(layer_, chunk, gate_row());
      conv_.add_history(inputs_, layer_, chunk);
      if (chunk.sequence.length >= kShortestFastSequence && conv_.allows_fast_path(layer_) &&
          gates_.aligned()) {
#pragma unroll
        for (const DecayForm form : {DecayForm::kBounded, DecayForm::kSoftplus}) {
          if (form != layer_.decay_form) continue;
          for (; chunk.next().is_whole(); chunk = chunk.next()) take_whole_chunk(chunk, form);
        }
      }
      take_any_chunk(chunk);
      chunk = chunk.next();
    } while (chunk.exists());
  }

 private:
  [[nodiscard]] __device__ bool has_gates() const { return job_.stream != kValue; }
  [[nodiscard]] __device__ int gate_run() const { return 2 * job_.tile.subchunk + job_.stream % 2; }
  [[nodiscard]] __device__ int gate_row() const {
    return gate_run() * kRunTokens + ProducerTile::half() * kGateRows;
  }

  // The lanes of a run spread over its rows, and over both halves of each.
  __device__ void prefetch_after(const Chunk& next) const {
    const int later = next.later_token(layer_, conv_.first_row() + lane_index() % kRunTokens);
    conv_.prefetch(later);
    if (job_.stream == kQuery) gates_.prefetch(later);
  }

  // The fast path. The load of each of the next chunk's inputs is issued as soon as this chunk's
  // has left the registers. The compiler moves no load past a prefetch or a wait, and other orders
  // than this one spill.
  __device__ void take_whole_chunk(const Chunk& chunk, DecayForm form) {
    const Chunk next = chunk.next();
    prefetch_after(next);
    const auto rows = conv_.template compute<Path::kFast, kRunTokens>(layer_, inputs_);
    inputs_ = conv_.template load<Path::kFast>(next);
    const SharedAddress panel = job_.input_panel();
    job_.wait_for_slot();
    job_.tile.store(panel, rows, conv_.first_row());
    if (has_gates()) {
      const auto decays = gates_.template take_decays<kGateRows>(layer_, form, formula_, 0);
      gates_.template load<Path::kFast>(layer_, next, gate_row());
      job_.tile.store(job_.decay_panel(), decays, gate_row());
    }
    job_.hand_on();
  }

  // The general path.
  __device__ void take_any_chunk(const Chunk& chunk) {
    constexpr int kRows = kRunTokens / kGateRows;  // For each row of gates.
    prefetch_after(chunk.next());
    job_.wait_for_slot();
#pragma unroll 1
    for (int step = 0; step < kGateRows; ++step) {
      const int row = conv_.first_row() + step * kRows;
      auto rows = conv_.template compute<Path::kGeneral, kRows>(layer_, inputs_);
      drop_first<kRows>(inputs_);
      clear_past_end(rows, chunk, row);
      job_.tile.store(job_.input_panel(), rows, row);
      if (!has_gates()) continue;
      auto decays = gates_.template take_decays<1>(layer_, layer_.decay_form, formula_, step);
      clear_past_end(decays, chunk, gate_row() + step);
      job_.tile.store(job_.decay_panel(), decays, gate_row() + step);
    }
    job_.hand_on();
  }

  const DeltaParams& layer_;
  Job job_;
  ConvTile<T> conv_;
  DecayFormula<T> formula_;
  Gates gates_;
  ConvTile<T>::Inputs inputs_;
};

}  // namespace onepass
