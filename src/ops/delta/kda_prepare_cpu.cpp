// The definition of kda_prepare.
#include <algorithm>
#include <array>

#include "math/activations.h"
#include "ops/common/cpu_rows.h"
#include "ops/delta/kda_prepare.h"

namespace onepass {
namespace {

using HeadRow = std::array<float, kDeltaHeadSize>;

template <typename T, typename Stored>
void prepare_sequence(const KdaPrepareParams& params, const ConvSequence& sequence, int head) {
  const int first_channel = head * kDeltaHeadSize;
  const Strided& pool = params.conv_states.columns;

  // X[t], where the history continues the sequence to the left.
  const auto input = [&](int t, int channel) {
    if (t >= 0) return *params.x.at<const T>(sequence.start + t, channel);
    if (!sequence.has_history) return T{};
    return convert_history<T>(*pool.at<const Stored>(sequence.source, channel, kHistoryLength + t));
  };

  for (int t = 0; t < sequence.length; ++t) {
    HeadRow row;
    for (int i = 0; i < kDeltaHeadSize; ++i) {
      const int channel = first_channel + i;
      const float sum = convolve(params.weight, params.bias, channel, [&](int tap) {
        return to_float(input(t - kHistoryLength + tap, channel));
      });
      row[i] = round_to<T>(params.activation ? silu_approx(sum) : sum);
    }
    if (params.is_normalized(head)) {
      const float inverse_norm = rsqrt_approx(dot(row, row) + kL2NormEps);
      for (float& value : row) value *= inverse_norm;
    }
    narrow(row, params.output_of<T>(head).template at<T>(sequence.start + t, 0));
  }

  if (sequence.destination < 0) return;
  for (int channel = first_channel; channel < first_channel + kDeltaHeadSize; ++channel) {
    // In place, each column is read before it is overwritten.
    for (int column = 0; column < kHistoryLength; ++column) {
      *pool.at<Stored>(sequence.destination, channel, column) =
          convert_history<Stored>(input(sequence.length - kHistoryLength + column, channel));
    }
  }
}

template <typename T>
void prepare_head(const KdaPrepareParams& params, int head) {
  const Strided out = params.output_of<T>(head);
  for (int token = 0; token < params.offsets.tokens; ++token) {
    std::fill_n(out.at<T>(token, 0), kDeltaHeadSize, T{});
  }
  for (int index = 0; index < params.offsets.sequences; ++index) {
    const ConvSequence sequence = params.sequence(index);
    if (sequence.source < 0) continue;
    params.conv_states.with_type<T>(
        [&]<typename Stored>() { prepare_sequence<T, Stored>(params, sequence, head); });
  }
}

}  // namespace

void kda_prepare_cpu(const KdaPrepareParams& params) {
  with_activation_type(params.dtype, [&]<typename T>() {
    parallel_for(params.heads, [&](int head) { prepare_head<T>(params, head); });
  });
}

}  // namespace onepass
