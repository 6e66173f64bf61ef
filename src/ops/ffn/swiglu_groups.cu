// swiglu. An expert's groups of 128 outputs are numbered row by row, and 16 lanes take each.
#include <cmath>

#include "core/divisor.h"
#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "ops/common/swiglu_steps.cuh"
#include "ops/ffn/swiglu.h"

namespace onepass {
namespace {

template <bool kAligned>
using Share = Fp8GroupSlice<1, kAligned>;

static_assert(kSwigluGroupsPerBlock * Share<true>::kLanes == kSwigluThreads);

template <bool kOneStride, typename T, bool kAligned>
__device__ void store_group(const SwigluParams& params, const Share<kAligned>& share, int row,
                            const Floats& values, const Vector<T>& rounded) {
  const auto& [out, scales] = params.out;
  if (scales) {
    share.template quantize<kOneStride>({values}, out, scales, row);
  } else {
    share.store(out.row<T, kOneStride>(row), {rounded});
  }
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
    rounded = swiglu_in_pairs(gate, up, params.steps.formula);
    values = unpack(rounded);
  } else {
    values = swiglu_in_float(gate, up, params.steps);
    rounded = pack<T>(values);
  }
  store_group<kOneStride>(params, share, row, values, rounded);
}

template <typename T, bool kAligned>
__device__ void store_nan_group(const SwigluParams& params, int row, int group) {
  Floats values;
  values.fill(NAN);
  store_group<false>(params, Share<kAligned>(group, params.width), row, values, pack<T>(values));
}

// A small call is as slow as one thread's instructions, so the usual case gets the fewest. What
// the first loads depend on comes first in the arguments, which arrive a cache line at a time.
template <typename T>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_plain(Divisor groups_per_row, int rows, const __grid_constant__ SwigluParams params) {
  follow_previous_launch();
  const auto [row, group] = groups_per_row.divide(block_index() * kSwigluGroupsPerBlock +
                                                  thread_index() / Share<true>::kLanes);
  if (row < rows) swiglu_group<T, true, true, true>(params, row, group);
}

// With counts, most rows are usually dead, so a few blocks loop over each expert's live ones.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_general(const __grid_constant__ SwigluParams params, Divisor groups_per_row,
                   Divisor blocks_per_expert) {
  follow_previous_launch();
  const auto [expert, block] = blocks_per_expert.divide(block_index());
  const auto for_each_group = [&, expert = expert, block = block](int rows, auto body) {
    const int groups = rows * groups_per_row.value();
    for (int64_t index = block * kSwigluGroupsPerBlock + thread_index() / Share<kAligned>::kLanes;
         index < groups; index += blocks_per_expert.value() * kSwigluGroupsPerBlock) {
      const auto [row, group] = groups_per_row.divide(static_cast<int>(index));
      body(expert * params.rows_per_expert + row, group);
    }
  };
  const int64_t count = params.live_rows(expert);
  if (count < 0 || count > params.rows_per_expert) [[unlikely]] {
    if (block == 0 && thread_index() == 0) params.log.report(SwigluRule::kCount, expert, count);
    for_each_group(params.rows_per_expert,
                   [&](int row, int group) { store_nan_group<T, kAligned>(params, row, group); });
    return;
  }
  for_each_group(static_cast<int>(count), [&](int row, int group) {
    swiglu_group<T, kAligned, false, false>(params, row, group);
  });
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
