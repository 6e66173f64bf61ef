// What happens to a warp's scores before the softmax: the cap, the bias and the mask.
#pragma once

#include <array>

#include "ops/attention/gqa/prefill_rows_sm90a.cuh"

namespace onepass {

template <typename Variant>
class ScoreRules {
  using T = Variant::T;
  using Rows = PrefillRows<Variant>;
  static constexpr int kKeys = PrefillMemory<Variant>::kKeys;

 public:
  using Scores = Accumulator<kKeys>;

  __device__ ScoreRules(const GqaParams& params, const PrefillItem& item, const Rows& rows,
                        RowPair factors)
      : params_(params), item_(item), rows_(rows), factors_(factors) {
    whole_ = {uniform(seen_by(rows.token_in_warpgroup(PrefillShape::kWarpgroupRows - 1)).begin),
              uniform(seen_by(rows.token_in_warpgroup(0)).end)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SlotRange seen = seen_by(rows.own(half).token);
      seen_[half] = {seen.begin - first_column(), seen.end - first_column()};
    }
  }

  [[nodiscard]] __device__ bool is_capped() const { return params_.attention.softcap > 0; }

  // A step is *plain* if it has no bias and no mask. Those from `step` down to this one are.
  [[nodiscard]] __device__ int lowest_plain_step(int step) const {
    if (params_.has.bias || (step + 1) * kKeys > whole_.end) return INT32_MAX;
    return static_cast<int>(ceil_div<unsigned>(max(whole_.begin, 0), kKeys));
  }

  // These two return the factors that make exponents of the scores.
  template <bool kCapped>
  __device__ RowPair apply_plain(Scores& scores) const {
    return times(kCapped ? cap(scores) : factors_, kLog2E);
  }

  // `key` counts from the item's first.
  __device__ RowPair apply(Scores& scores, int key) const {
    const RowPair factors = is_capped() ? cap(scores) : factors_;
    if (key + kKeys > whole_.end) {
      const std::array ends{seen_[0].end - key, seen_[1].end - key};
      hide_unless(scores, [&](int half, int column) { return column < ends[half]; });
    }
    if (key < whole_.begin) {
      const std::array begins{seen_[0].begin - key, seen_[1].begin - key};
      hide_unless(scores, [&](int half, int column) { return column >= begins[half]; });
    }
    if (!params_.has.bias) return times(factors, kLog2E);
    params_.bias_dtype == ONEPASS_FLOAT32 ? add_bias<float>(scores, key, factors)
                                          : add_bias<T>(scores, key, factors);
    return {1, 1};
  }

 private:
  __device__ static int first_column() { return lane_index() % 4 * 2; }

  // Returns the factors that the capped scores lack.
  __device__ RowPair cap(Scores& scores) const {
    const float cap = params_.attention.softcap;
    const RowPair inner = times(factors_, reciprocal_approx(cap));
    for_each_element(
        scores, [&](float& score, int half, int) { score = tanh_approx(score * inner[half]); });
    return {cap, cap};
  }

  [[nodiscard]] __device__ SlotRange seen_by(int token) const {
    const SlotRange slots = params_.visible(item_.request, token, token);
    return {slots.begin - item_.first_key, max(slots.end, 0) - item_.first_key};
  }

  template <typename IsSeen>
  __device__ static void hide_unless(Scores& scores, IsSeen is_seen) {
    for_each_element(scores, [&](float& score, int half, int column) {
      score = is_seen(half, column) ? score : -kInfinity;
    });
  }

  // Leaves exponents. A hidden key may lie beyond the bias.
  template <typename Bias>
  __device__ void add_bias(Scores& scores, int key, const RowPair& factors) const {
    const auto row_of = [&](int half) {
      const auto [token, head] = rows_.own(half);
      return static_cast<const Bias*>(params_.bias_row(item_.request, token, head).data) +
             (item_.first_key + key + first_column());
    };
    const std::array rows{row_of(0), row_of(1)};
    for_each_element(scores, [&](float& score, int half, int column) {
      const float bias = score != -kInfinity ? to_float(rows[half][column]) : 0.0F;
      score = convert_biased(fmaf(score, factors[half], bias), kLog2E);
    });
  }

  const GqaParams& params_;
  const PrefillItem& item_;
  const Rows& rows_;
  RowPair factors_;
  SlotRange whole_;                // The keys that all of the warpgroup's rows see.
  std::array<SlotRange, 2> seen_;  // By the lane's rows, less its first column.
};

}  // namespace onepass
