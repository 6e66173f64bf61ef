// The router's last stage, which all of its kernels share: from a token's products to its routes.
//
// One warp takes a token, and lane l has the kOwn experts from l * kOwn on. A lone warp needs
// several cycles for each instruction, so this is unrolled for a few values of kOwn.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "device/float_array.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/moe/route/route.h"

namespace onepass {

inline constexpr float kNoScore = std::numeric_limits<float>::quiet_NaN();

// A value for each expert in shared memory, and for the padding after them.
template <int kOwn>
struct alignas(16) ExpertRow : std::array<float, kOwn * kWarpSize> {};

// An absent bias is zeros. The padding's logits become NaN, and so rank last.
template <int kOwn>
struct Biases {
  ExpertRow<kOwn> of_scores;
  ExpertRow<kOwn> of_logits;

  // kThreads threads share the loads, which all take one trip to memory.
  template <typename T, int kThreads>
  __device__ void load(const RouteParams& params, int thread) {
    constexpr int kEach = ceil_div(kOwn * kWarpSize, kThreads);
    std::array<std::array<StoredFloat<T>, 2>, kEach> stored;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int expert = thread + i * kThreads;
      if (params.bias && expert < params.shape.experts) stored[i][0].load(params.bias, expert);
      if (params.logit_bias && expert < params.shape.experts)
        stored[i][1].load(params.logit_bias, expert);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int expert = thread + i * kThreads;
      if (expert >= kOwn * kWarpSize) break;
      of_scores[expert] = stored[i][0].value(params.bias.dtype);
      of_logits[expert] =
          expert < params.shape.experts ? stored[i][1].value(params.logit_bias.dtype) : kNoScore;
    }
  }
};

// Turns a token's products with four experts into scores, or into logits for a softmax.
template <typename T, int kOwn>
__device__ Quad to_scores(const RouteParams& params, const Biases<kOwn>& biases, int token,
                          int first_expert, Quad values) {
  const Quad addends = load_quad(&biases.of_logits[first_expert]);
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = params.rounded<T>(values[i] + addends[i]);
  if (params.logits) [[unlikely]] {
    float* const logits = params.logits.row<float, true>(token) + first_expert;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_expert + i < params.shape.experts) logits[i] = values[i];
    }
  }
  params.apply_score<T>(values);
  return values;
}

struct alignas(8) Candidate {
  float merit;
  int expert;

  [[nodiscard]] __device__ bool beats(Candidate other) const {
    return expert < other.expert ? merit >= other.merit : merit > other.merit;
  }

  [[nodiscard]] __device__ Candidate of_lane(int lane) const {
    return {from_lane(merit, lane), from_lane(expert, lane)};
  }
};

// One warp's shared memory.
template <int kOwn>
struct SelectionMemory {
  ExpertRow<kOwn> row;  // The token's scores.
  ExpertRow<1> merits;
  std::array<Candidate, kWarpSize> sorted;
};

template <int kOwn>
class Selection {
 public:
  __device__ Selection(const RouteParams& params, const Biases<kOwn>& biases,
                       SelectionMemory<kOwn>& memory)
      : params_(params), biases_(biases), memory_(memory) {}

  // The warp has just stored what to_scores() gave in the row.
  __device__ void route(int token) const {
    const bool has_slot = lane_index() < params_.top_k;
    const bool is_padding = token >= params_.token_count.value();
    __syncwarp();
    Values scores;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) scores[i] = memory_.row[own_expert(i)];
    if (params_.score == ONEPASS_SCORE_SOFTMAX) softmax(scores);
    if (params_.top_groups < params_.groups) [[unlikely]]
      drop_groups(scores);
    int id = -1;
    if (!params_.token_ids) [[likely]] {
      id = best_experts(scores);
    } else if (has_slot) {
      id = params_.listed_expert(token, lane_index());
    }
    if (is_padding || !has_slot) id = -1;

    const float score = id >= 0 ? memory_.row[id] : 0;
    float sum = sum_lanes<8>(score);
    if (params_.top_k > 8) sum = sum_lanes<kWarpSize, 8>(sum);
    if (has_slot) params_.store(token, lane_index(), id, params_.weight_of(score, sum));
    if (params_.shared_weight != 0 && lane_index() == 0) {
      params_.store(token, params_.top_k, is_padding ? -1 : params_.shape.experts,
                    params_.shared_weight);
    }
    __syncwarp();
  }

 private:
  using Values = std::array<float, kOwn>;

  struct TwoBest {
    float first = -kInfinity;
    float second = -kInfinity;

    __device__ void add(float merit) {
      second = fmaxf(second, fminf(first, merit));
      first = fmaxf(first, merit);
    }
  };

  __device__ static int own_expert(int i) { return lane_index() * kOwn + i; }

  [[nodiscard]] __device__ float merit(int expert, float score) const {
    return RouteParams::merit(score + biases_.of_scores[expert]);
  }

  __device__ void softmax(Values& values) const {
    float largest = -kInfinity;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, value);
    largest = max_lanes<kWarpSize>(largest);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      values[i] = exp_approx(values[i] - largest);
      if (own_expert(i) < params_.shape.experts) sum += values[i];
    }
    const float inverse = reciprocal_approx(sum_lanes<kWarpSize>(sum));
#pragma unroll
    for (int i = 0; i < kOwn; ++i) memory_.row[own_expert(i)] = values[i] *= inverse;
    __syncwarp();
  }

  // How many lanes rank before this one: those with a larger merit, and lower ones with the same.
  [[nodiscard]] __device__ int place_of(float own) const {
    memory_.merits[lane_index()] = own;
    __syncwarp();
    Quad larger{};
#pragma unroll
    for (int first = 0; first < kWarpSize; first += 4) {
      const Quad others = load_quad(&memory_.merits[first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) larger[i] += others[i] > own ? 1.0F : 0.0F;
    }
    const auto count = static_cast<int>((larger[0] + larger[1]) + (larger[2] + larger[3]));

    // Equal merits have equal counts. A match instruction would take a turn for each distinct one.
    uint32_t equal = (1U << lane_index()) - 1;
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      const uint32_t set = ballot((count & bit) != 0);
      equal &= (count & bit) != 0 ? set : ~set;
    }
    return count + __popc(equal);
  }

  // The experts of the groups that lose get the score NaN. Lane g keeps the merit of group g.
  __device__ void drop_groups(Values& scores) const {
    const int size = params_.group_size.value();
    float group_merit = -kInfinity;
#pragma unroll 2
    for (int group = 0; group < params_.groups; ++group) {
      TwoBest best;
#pragma unroll 1
      for (int expert = group * size + lane_index(); expert < (group + 1) * size;
           expert += kWarpSize)
        best.add(merit(expert, memory_.row[expert]));
      const float first = max_lanes<kWarpSize>(best.first);
      uint32_t holders = ballot(best.first == first);
      const bool has_first = lane_index() == pop_lowest_bit(holders);
      const float second = max_lanes<kWarpSize>(has_first ? best.second : best.first);
      if (lane_index() == group) group_merit = RouteParams::merit(first + second);
    }
    const uint32_t kept = ballot(place_of(group_merit) < params_.top_groups);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int group = params_.group_size.divide(own_expert(i)).quotient;
      if (group < params_.groups && (kept >> group & 1) == 0)
        memory_.row[own_expert(i)] = scores[i] = kNoScore;
    }
    __syncwarp();
  }

  // Lane r gets the expert of rank r, up to k. The lanes' best experts are sorted first. Few lanes
  // have a second that could beat the k-th of those, and only their experts are looked at again.
  [[nodiscard]] __device__ int best_experts(const Values& scores) const {
    TwoBest best;
    int best_expert = own_expert(0);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float own = merit(own_expert(i), scores[i]);
      if (own > best.first) best_expert = own_expert(i);
      best.add(own);
    }
    const int place = place_of(best.first);
    memory_.sorted[place] = {best.first, best_expert};
    __syncwarp();
    Candidate entry = memory_.sorted[lane_index()];
    const Candidate last = memory_.sorted[params_.top_k - 1];

    uint32_t owners = ballot(place + 1 < params_.top_k && best.second >= last.merit);
    while (owners != 0) {
      const int owner = pop_lowest_bit(owners);
      const int expert = owner * kOwn + min(lane_index(), kOwn - 1);
      const Candidate other{merit(expert, memory_.row[expert]), expert};
      const bool is_new = from_lane(best_expert, owner) != expert && lane_index() < kOwn;
      for (uint32_t lanes = ballot(other.beats(last) && is_new); lanes != 0;)
        entry = inserted(entry, other.of_lane(pop_lowest_bit(lanes)));
    }
    return entry.expert;
  }

  // Each lane has one entry of a falling list.
  __device__ static Candidate inserted(Candidate entry, Candidate added) {
    const Candidate before = entry.of_lane(max(lane_index() - 1, 0));
    const Candidate moved = before.beats(added) || lane_index() == 0 ? added : before;
    return entry.beats(added) ? entry : moved;
  }

  const RouteParams& params_;
  const Biases<kOwn>& biases_;
  SelectionMemory<kOwn>& memory_;
};

}  // namespace onepass
