// swiglu. An expert's groups of 128 outputs are numbered row by row, and a few lanes take each.
#include "core/divisor.h"
#include "device/group_share.cuh"
#include "device/launch.cuh"
#include "ops/ffn/swiglu.h"

namespace onepass {
namespace {

template <typename T>
__device__ Floats swiglu_vector(const Vector<T>& gate, const Vector<T>& up,
                                const SwigluParams& params) {
  Floats values = unpack(gate);
#pragma unroll
  for (float& value : values) value = params.formula.activate<T>(value);
  if (params.round_activation) values = round_vector<T>(values);
  const Floats ups = unpack(up);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] *= params.formula.clamp_up(ups[i]);
  return values;
}

template <typename T, typename Share>
__device__ void swiglu_group(const SwigluParams& params, int row, int group) {
  const Share share(group, params.width);
  const auto gate = share.load(params.gate.row<const T>(row));
  const auto up = share.load(params.up.row<const T>(row));

  typename Share::Values values;
  typename Share::template Stored<T> rounded;
#pragma unroll
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = swiglu_vector(gate[i], up[i], params);
    rounded[i] = pack<T>(values[i]);
    if (params.round_product) values[i] = unpack(rounded[i]);
  }
  const auto& [out, scales] = params.out;
  if (scales) {
    share.quantize(values, out, scales, row);
  } else {
    share.store(out.row<T>(row), rounded);
  }
}

template <typename T, typename Share>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_groups(const __grid_constant__ SwigluParams params, Divisor groups_per_row) {
  const int index = block_index() * (kSwigluThreads / Share::kLanes) + thread_index() / Share::kLanes;
  const auto [row, group] = groups_per_row.divide(index);
  if (row < params.rows_per_expert) swiglu_group<T, Share>(params, row, group);
}

// Most rows are usually dead, so a few blocks loop over each expert's live ones.
template <typename T, typename Share>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_live_groups(const __grid_constant__ SwigluParams params, Divisor groups_per_row,
                       Divisor blocks_per_expert) {
  constexpr int kGroupsPerBlock = kSwigluThreads / Share::kLanes;
  const auto [expert, block] = blocks_per_expert.divide(block_index());
  const int live_groups = params.live_rows(expert) * groups_per_row.value();
  for (int index = block * kGroupsPerBlock + thread_index() / Share::kLanes; index < live_groups;
       index += blocks_per_expert.value() * kGroupsPerBlock) {
    const auto [row, group] = groups_per_row.divide(index);
    swiglu_group<T, Share>(params, expert * params.rows_per_expert + row, group);
  }
}

}  // namespace

void swiglu_cuda(const SwigluParams& params, const SwigluPlan& plan, void* stream) {
  const LaunchShape shape{.blocks = int64_t{params.experts} * plan.blocks_per_expert,
                          .threads = kSwigluThreads};
  const Divisor groups_per_row(ceil_div(params.width, kFp8GroupSize));
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<1, 2>(plan.vectors_per_thread, [&]<int kVectors>() {
      with_constant<false, true>(plan.aligned, [&]<bool kAligned>() {
        using Share = GroupShare<kVectors, kAligned>;
        if (params.counts) {
          launch<swiglu_live_groups<T, Share>>(shape, stream, params, groups_per_row,
                                               Divisor(plan.blocks_per_expert));
        } else {
          launch<swiglu_groups<T, Share>>(shape, stream, params, groups_per_row);
        }
      });
    });
  });
}

}  // namespace onepass
