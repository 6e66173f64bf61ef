// swiglu. An expert's groups of 128 outputs are numbered row by row, and 16 lanes take each.
#include "core/divisor.h"
#include "device/group_share.cuh"
#include "device/launch.cuh"
#include "device/pairs.cuh"
#include "ops/ffn/swiglu.h"

namespace onepass {
namespace {

template <bool kAligned>
using Share = GroupShare<1, kAligned>;

static_assert(kSwigluGroupsPerBlock * Share<true>::kLanes == kSwigluThreads);

// Before the product's rounding.
template <typename T>
__device__ Floats swiglu_in_float(const Vector<T>& gate, const Vector<T>& up,
                                  const SwigluParams& params) {
  const Swiglu& formula = params.formula;
  Floats values = unpack(gate);
#pragma unroll
  for (float& value : values) value = formula.activate<T>(formula.clamp_gate(value));
  if (params.round_activation) values = round_vector<T>(values);
  const Floats ups = unpack(up);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] *= formula.clamp_up(ups[i]);
  return values;
}

// The same with both roundings, where every step but the activation is exact on 16-bit pairs.
template <typename T>
__device__ Vector<T> swiglu_in_pairs(Vector<T> gate, const Vector<T>& up, const Swiglu& formula) {
  const uint32_t limit = pack_pair<T>(formula.limit, formula.limit);
#pragma unroll
  for (uint32_t& pair : gate.words) pair = min_pair<T>(pair, limit);
  Floats values = unpack(gate);
#pragma unroll
  for (float& value : values) value = formula.activate<T>(value);
  Vector<T> result = pack<T>(values);
#pragma unroll
  for (size_t i = 0; i < result.words.size(); ++i) {
    result.words[i] =
        multiply_pair<T>(result.words[i], clamp_magnitude_pair<T>(up.words[i], limit));
  }
  return result;
}

template <typename T, bool kAligned, bool kInPairs, bool kOneStride>
__device__ void swiglu_group(const SwigluParams& params, int row, int group) {
  const Share<kAligned> share(group, params.width);
  const auto [gate] = share.load(params.gate.row<const T, kOneStride>(row));
  const auto [up] = share.load(params.up.row<const T, kOneStride>(row));
  issue_loads_now();

  Floats values;
  Vector<T> rounded;
  if constexpr (kInPairs) {
    rounded = swiglu_in_pairs(gate, up, params.formula);
    values = unpack(rounded);
  } else {
    values = swiglu_in_float(gate, up, params);
    rounded = pack<T>(values);
    if (params.round_product) values = unpack(rounded);
  }
  const auto& [out, scales] = params.out;
  if (scales) {
    share.template quantize<kOneStride>({values}, out, scales, row);
  } else {
    share.store(out.row<T, kOneStride>(row), {rounded});
  }
}

// A small call is as slow as one thread's instructions, so the usual case gets the fewest. What
// the first loads depend on comes first in the arguments, which arrive a cache line at a time.
template <typename T>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_plain(Divisor groups_per_row, int rows, const __grid_constant__ SwigluParams params) {
  const auto [row, group] = groups_per_row.divide(block_index() * kSwigluGroupsPerBlock +
                                                  thread_index() / Share<true>::kLanes);
  if (row < rows) swiglu_group<T, true, true, true>(params, row, group);
}

// With counts, most rows are usually dead, so a few blocks loop over each expert's live ones.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_general(const __grid_constant__ SwigluParams params, Divisor groups_per_row,
                   Divisor blocks_per_expert) {
  const auto [expert, block] = blocks_per_expert.divide(block_index());
  const int live_groups = params.live_rows(expert) * groups_per_row.value();
  for (int64_t index = block * kSwigluGroupsPerBlock + thread_index() / Share<kAligned>::kLanes;
       index < live_groups; index += blocks_per_expert.value() * kSwigluGroupsPerBlock) {
    const auto [row, group] = groups_per_row.divide(static_cast<int>(index));
    swiglu_group<T, kAligned, false, false>(params, expert * params.rows_per_expert + row, group);
  }
}

}  // namespace

void swiglu_cuda(const SwigluParams& params, const SwigluPlan& plan, void* stream) {
  const LaunchShape shape{.blocks = int64_t{params.experts} * plan.blocks_per_expert,
                          .threads = kSwigluThreads};
  const Divisor groups_per_row(ceil_div(params.width, kFp8GroupSize));
  with_activation_type(params.dtype, [&]<typename T>() {
    if (plan.plain) {
      launch<swiglu_plain<T>>(shape, stream, groups_per_row, params.rows_per_expert, params);
      return;
    }
    with_constant<false, true>(plan.aligned, [&]<bool kAligned>() {
      launch<swiglu_general<T, kAligned>>(shape, stream, params, groups_per_row,
                                          Divisor(plan.blocks_per_expert));
    });
  });
}

}  // namespace onepass
