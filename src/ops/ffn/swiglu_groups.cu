// swiglu. An expert's groups of 128 outputs are numbered row by row, and a few lanes take each.
#include "core/divisor.h"
#include "core/tune.h"
#include "device/group_share.cuh"
#include "device/launch.cuh"
#include "ops/ffn/swiglu.h"

namespace onepass {
namespace {

template <int kMode>
__device__ Floats activate(const Floats& gates, const Swiglu& formula) {
  Floats activated;
  if constexpr (kMode == 0) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) activated[i] = gates[i] / formula.denominator(gates[i]);
  } else if constexpr (kMode == 1) {
    // A division checks its operands and branches. One check for the vector is much cheaper.
    constexpr float kSafeExponent = 80;
    float largest = 0;
#pragma unroll
    for (const float gate : gates) largest = fmaxf(largest, fabsf(gate));
    if (largest * formula.alpha < kSafeExponent) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const float denominator = formula.denominator(gates[i]);
        activated[i] = divide_with_reciprocal(gates[i], denominator, reciprocal_approx(denominator));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) activated[i] = gates[i] / formula.denominator(gates[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) activated[i] = gates[i] * sigmoid_approx(formula.alpha * gates[i]);
  }
  return activated;
}

template <typename T, int kMode>
__device__ Floats swiglu_vector(const Vector<T>& gate, const Vector<T>& up,
                                const SwigluParams& params) {
  Floats values = unpack(gate);
#pragma unroll
  for (float& value : values) value = params.formula.clamp_gate(value);
  values = activate<kMode>(values, params.formula);
  if (params.round_activation) values = round_vector<T>(values);
  const Floats ups = unpack(up);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] *= params.formula.clamp_up(ups[i]);
  return values;
}

template <typename T, int kVectors, bool kAligned, int kMode>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_groups(const __grid_constant__ SwigluParams params, Divisor blocks_per_expert,
                  Divisor groups_per_row) {
  using Share = GroupShare<kVectors, kAligned>;
  constexpr int kGroupsPerBlock = kSwigluThreads / Share::kLanes;
  const auto [expert, block] = blocks_per_expert.divide(block_index());
  const int live_groups = params.live_rows(expert) * groups_per_row.value();
  const auto& [out, scales] = params.out;

  for (int index = block * kGroupsPerBlock + thread_index() / Share::kLanes; index < live_groups;
       index += blocks_per_expert.value() * kGroupsPerBlock) {
    const auto [expert_row, group] = groups_per_row.divide(index);
    const int row = expert * params.rows_per_expert + expert_row;
    const Share share(group, params.width);
    const auto gate = share.load(params.gate.row<const T>(row));
    const auto up = share.load(params.up.row<const T>(row));

    typename Share::Values values;
    typename Share::template Stored<T> rounded;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      values[i] = swiglu_vector<T, kMode>(gate[i], up[i], params);
      rounded[i] = pack<T>(values[i]);
      if (params.round_product) values[i] = unpack(rounded[i]);
    }
    if (scales) {
      share.quantize(values, out, scales, row);
    } else {
      share.store(out.row<T>(row), rounded);
    }
  }
}

}  // namespace

void swiglu_cuda(const SwigluParams& params, const SwigluPlan& plan, void* stream) {
  const LaunchShape shape{.blocks = int64_t{params.experts} * plan.blocks_per_expert,
                          .threads = kSwigluThreads};
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<1, 2>(plan.vectors_per_thread, [&]<int kVectors>() {
      with_constant<false, true>(plan.aligned, [&]<bool kAligned>() {
       with_constant<0, 1, 2>(tune("SW_MODE", 1), [&]<int kMode>() {
        launch<swiglu_groups<T, kVectors, kAligned, kMode>>(
            shape, stream, params, Divisor(plan.blocks_per_expert),
            Divisor(ceil_div(params.width, kFp8GroupSize)));
       });
      });
    });
  });
}

}  // namespace onepass
