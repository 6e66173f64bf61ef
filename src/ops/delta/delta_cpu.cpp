// The definitions of delta_mixer and delta_step: the recurrence, one token at a time.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <type_traits>
#include <vector>

#include "ops/common/cpu_rows.h"
#include "ops/delta/delta_mixer.h"
#include "ops/delta/delta_step.h"
#include "ops/delta/state_rounding.h"

namespace onepass {
namespace {

constexpr int kSize = kDeltaHeadSize;

using HeadRow = std::array<float, kSize>;

// Calls body(element of the pool, key, value) for a whole state.
template <typename Body>
void for_each_element(const StatePool& pool, int slot, int head, Body body) {
  pool.with_type([&]<typename State>() {
    for (int key = 0; key < kSize; ++key) {
      for (int value = 0; value < kSize; ++value)
        body(*pool.at<State>(slot, head, key, value), key, value);
    }
  });
}

// One V head of one sequence.
template <typename T>
class Recurrence {
 public:
  Recurrence(const DeltaParams& layer, int head, int first_token,
             const LowRankWeights& low_rank = {})
      : layer_(layer), low_rank_(low_rank), head_(head), first_token_(first_token), state_(kSize) {}

  void load_state(int slot) {
    for_each_element(layer_.states, slot, head_, [&](auto stored, int key, int value) {
      state_[key][value] = to_float(stored);
    });
  }

  void store_state(const StatePool& pool, int slot) const {
    if (slot < 0) return;
    std::array<uint32_t, kSize / kStripValues> checksums;
    checksums.fill(query_checksum_);
    for (const HeadRow& row : state_) {
      for (int value = 0; value < kSize; ++value)
        checksums[value / kStripValues] += bits_of(row[value]);
    }
    for_each_element(pool, slot, head_, [&]<typename State>(State& stored, int key, int value) {
      if constexpr (std::is_same_v<State, float>) {
        stored = state_[key][value];
      } else {
        stored = StateRounding(checksums[value / kStripValues])
                     .to<State>(state_[key][value], key, value);
      }
    });
  }

  void load_history(int slot, int first_column) {
    const HistoryPool& pool = layer_.conv_states;
    for_each_conv_channel(pool, [&]<typename Stored>(int stream, int i, int channel) {
      for (int column = 0; column < kHistoryLength; ++column) {
        history_[stream][column][i] = convert_history<T>(
            *pool.columns.at<const Stored>(slot, channel, first_column + column));
      }
    });
  }

  // Stores the `count` inputs from `first` on.
  void store_history(const HistoryPool& pool, int slot, int first, int count) const {
    if (slot < 0) return;
    for_each_conv_channel(pool, [&]<typename Stored>(int stream, int i, int channel) {
      if (!layer_.owns_history(stream, head_)) return;
      for (int column = 0; column < count; ++column) {
        *pool.columns.at<Stored>(slot, channel, column) =
            convert_history<Stored>(input(stream, first + column, i));
      }
    });
  }

  void advance(int t) {
    const int token = first_token_ + t;
    const HeadRow q = normalized(convolved(kQuery, t));
    const HeadRow k = normalized(convolved(kKey, t));
    HeadRow update = convolved(kValue, t);
    query_checksum_ = std::transform_reduce(q.begin(), q.end(), 0U, std::plus(), bits_of);

    const float rate = layer_.decay_rate(head_);
    const HeadRow gate =
        projected(low_rank_.gate, [&](int key) { return layer_.raw_gate(token, head_, key); });
    for (int key = 0; key < kSize; ++key) {
      const float u = gate[key] + layer_.decay_bias(head_, key);
      const float decay = std::exp(log_decay(layer_.decay_form, u, rate, layer_.lower_bound));
      for (float& value : state_[key]) value *= decay;
      add_scaled(update, -k[key], state_[key]);
    }
    const float beta = layer_.write_strength(load_float(layer_.beta.at(token, head_), 0));
    HeadRow out{};
    for (int key = 0; key < kSize; ++key) {
      add_scaled(state_[key], beta * k[key], update);
      add_scaled(out, layer_.scale * q[key], state_[key]);
    }
    for (float& value : out) value = layer_.round_readout<T>(value);
    store_output(token, out);
  }

 private:
  // Calls body<the pool's type>(stream, channel of the head, channel of the pool).
  template <typename Body>
  void for_each_conv_channel(const HistoryPool& pool, Body body) const {
    if (!layer_.conv_weight) return;
    pool.with_type<T>([&]<typename Stored>() {
      for (int stream = 0; stream < kConvInputs; ++stream) {
        for (int i = 0; i < kSize; ++i)
          body.template operator()<Stored>(stream, i, layer_.first_conv_channel(stream, head_) + i);
      }
    });
  }

  // The history continues the sequence to the left.
  [[nodiscard]] T input(int stream, int t, int i) const {
    if (t < 0) return history_[stream][kHistoryLength + t][i];
    return layer_.inputs[stream].at<const T>(first_token_ + t, layer_.head_of(stream, head_))[i];
  }

  [[nodiscard]] HeadRow convolved(int stream, int t) const {
    HeadRow row;
    for (int i = 0; i < kSize; ++i) {
      const auto tap_input = [&](int tap) {
        return to_float(input(stream, t - kHistoryLength + tap, i));
      };
      const int channel = layer_.first_conv_channel(stream, head_) + i;
      row[i] = layer_.conv_weight ? round_to<T>(silu_approx(convolve(
                                        layer_.conv_weight, layer_.conv_bias, channel, tap_input)))
                                  : tap_input(kHistoryLength);
    }
    return row;
  }

  // The row given(0) to given(127), or its product with this head's part of a low-rank `weight`.
  template <typename Given>
  [[nodiscard]] HeadRow projected(const Rows& weight, Given given) const {
    HeadRow input;
    for (int i = 0; i < kSize; ++i) input[i] = given(i);
    if (!weight) return input;
    HeadRow row;
    for (int i = 0; i < kSize; ++i)
      row[i] = round_to<T>(dot(input, widen(weight.row<const T>(head_ * kSize + i), kSize)));
    return row;
  }

  [[nodiscard]] HeadRow normalized(HeadRow row) const {
    if (!layer_.normalize) return row;
    const float inverse_norm = rsqrt_approx(dot(row, row) + kL2NormEps);
    for (float& value : row) value *= inverse_norm;
    return row;
  }

  void store_output(int token, HeadRow& row) const {
    if (layer_.norm_weight) {
      const float inverse_rms = layer_.norm.inverse_rms(dot(row, row));
      for (int i = 0; i < kSize; ++i)
        row[i] = layer_.norm.normalize(row[i], inverse_rms, load_float(layer_.norm_weight, i));
    }
    if (layer_.z.data != nullptr) {
      const T* given = layer_.z.at<const T>(token, head_);
      const HeadRow z = projected(low_rank_.z, [&](int i) { return to_float(given[i]); });
      for (int i = 0; i < kSize; ++i) row[i] *= layer_.output_gate(z[i]);
    }
    narrow(row, layer_.out.at<T>(token, head_));
  }

  const DeltaParams& layer_;
  LowRankWeights low_rank_;
  int head_;
  int first_token_;
  uint32_t query_checksum_ = 0;
  std::vector<HeadRow> state_;  // [key][value]
  std::array<std::array<std::array<T, kSize>, kHistoryLength>, kConvInputs> history_{};
};

template <typename T>
void mix_sequence(const DeltaMixerParams& params, int index, int head) {
  const MixerSequence sequence = params.sequence(index);
  if (sequence.is_skipped() || sequence.length == 0) return;
  Recurrence<T> recurrence(params.layer, head, sequence.start);
  if (sequence.has_history) {
    recurrence.load_state(sequence.slot);
    recurrence.load_history(sequence.conv_slot, 0);
  }
  const auto store = [&](int tokens, int slot, int conv_slot) {
    recurrence.store_state(params.layer.states, slot);
    recurrence.store_history(params.layer.conv_states, conv_slot, tokens - kHistoryLength,
                             kHistoryLength);
  };
  for (int done = 1; done <= sequence.length; ++done) {
    recurrence.advance(done - 1);
    for (int entry = 0; done % kCheckpointTokens == 0 && entry < params.checkpoints; ++entry) {
      const Checkpoint checkpoint = params.checkpoint(index, sequence.length, entry);
      if (checkpoint.tokens == done) store(done, checkpoint.slot, checkpoint.conv_slot);
    }
  }
  store(sequence.length, sequence.slot, sequence.conv_slot);
}

template <typename T>
void step_request(const DeltaStepParams& params, int index, int head) {
  const StepDrafts& drafts = params.drafts;
  const StepRequest request = params.request(index, static_cast<bool>(drafts));
  if (request.is_skipped) return;
  Recurrence<T> recurrence(params.layer, head, request.start, params.low_rank);
  recurrence.load_state(request.source);
  recurrence.load_history(request.conv_slot, request.first_column);
  for (int t = 0; t < request.length; ++t) {
    recurrence.advance(t);
    if (!drafts) {
      recurrence.store_state(params.layer.states, params.slot(index, t));
    } else if (const int row = drafts.row(index); row >= 0) {
      recurrence.store_state(drafts.states_in(row), t);
      recurrence.store_history(drafts.conv_states_in(row), t, t + 1 - kHistoryLength,
                               kHistoryLength);
    }
  }
  if (drafts) return;
  constexpr int kKept = kHistoryLength - 1;
  recurrence.store_history(params.layer.conv_states, request.conv_slot, -kKept,
                           kKept + request.length);
  if (!params.checkpoints) return;
  const StepCheckpoint checkpoint = params.checkpoint(index);
  recurrence.store_state(params.layer.states, checkpoint.slot);
  recurrence.store_history(params.layer.conv_states, checkpoint.conv_slot, -kKept, kHistoryLength);
}

// Zeroes the output, and calls body(sequence, head) for each pair. A group's first head replaces
// the history that all of them read, so it goes last.
template <typename T, typename Body>
void for_each_head(const DeltaParams& layer, int sequences, Body body) {
  parallel_for(layer.tokens, [&](int token) {
    for (int head = 0; head < layer.heads; ++head)
      std::fill_n(layer.out.at<T>(token, head), kSize, T{});
  });
  parallel_for(int64_t{sequences} * layer.qk_heads, [&](int64_t index) {
    const auto first_head = static_cast<int>(index % layer.qk_heads) * layer.group.value();
    for (int head = first_head + layer.group.value() - 1; head >= first_head; --head) {
      body(static_cast<int>(index / layer.qk_heads), head);
    }
  });
}

}  // namespace

void delta_mixer_cpu(const DeltaMixerParams& params) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    for_each_head<T>(params.layer, params.offsets.sequences,
                     [&](int index, int head) { mix_sequence<T>(params, index, head); });
  });
}

void delta_step_cpu(const DeltaStepParams& params) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    for_each_head<T>(params.layer, params.offsets.sequences,
                     [&](int index, int head) { step_request<T>(params, index, head); });
  });
}

}  // namespace onepass
