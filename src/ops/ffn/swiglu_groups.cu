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
using Slice = Fp8GroupSlice<1, kAligned>;

static_assert(kSwigluGroupsPerBlock * Slice<true>::kLanes == kSwigluThreads);

template <bool kOneStride, typename T, bool kAligned>
__device__ void store_group(const SwigluParams& params, const Slice<kAligned>& slice, int row,
                            const Floats& values, const Vector<T>& rounded) {
  const auto& [out, scales] = params.out;
  if (scales) {
    slice.template quantize<kOneStride>({values}, out, scales, row);
  } else {
    slice.store(out.row<T, kOneStride>(row), {rounded});
  }
}

template <typename T, bool kAligned, bool kInPairs, bool kOneStride>
__device__ void swiglu_group(const SwigluParams& params, int row, int group) {
  const Slice<kAligned> slice(group, params.width);
  const auto [gate] = slice.load(params.gate.row<const T, kOneStride>(row));
  const auto [up] = slice.load(params.up.row<const T, kOneStride>(row));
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
  store_group<kOneStride>(params, slice, row, values, rounded);
}

template <typename T, bool kAligned>
__device__ void store_nan_group(const SwigluParams& params, int row, int group) {
  Floats values;
  values.fill(NAN);
  store_group<false>(params, Slice<kAligned>(group, params.width), row, values, pack<T>(values));
}

// A small call lasts as long as one thread's instructions, so the usual case gets a kernel with as
// few as possible. Parameters arrive a cache line at a time, so those that the first loads need
// come first.
template <typename T>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_plain(Divisor groups_per_row, int rows, const __grid_constant__ SwigluParams params) {
  follow_previous_launch();
  const auto [row, group] = groups_per_row.divide(block_index() * kSwigluGroupsPerBlock +
                                                  thread_index() / Slice<true>::kLanes);
  if (row < rows) swiglu_group<T, true, true, true>(params, row, group);
}

// With counts, most rows are usually padding, so a few blocks loop over each expert's live rows.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_general(const __grid_constant__ SwigluParams params, Divisor groups_per_row,
                   Divisor blocks_per_expert) {
  follow_previous_launch();
  const auto [expert, block] = blocks_per_expert.divide(block_index());
  const auto for_each_group = [&, expert = expert, block = block](int rows, auto body) {
    const int groups = rows * groups_per_row.value();
    for (int64_t index = block * kSwigluGroupsPerBlock + thread_index() / Slice<kAligned>::kLanes;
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
  const Divisor groups_per_row(ceil_div(params.width, kFp8GroupSize));
  with_activation_type(params.dtype, [&]<typename T>() {
    if (plan.kernel == SwigluKernel::kPlain) {
      launch<swiglu_plain<T>>(plan.launch, stream, groups_per_row, params.rows_per_expert, params);
      return;
    }
    with_constant<false, true>(plan.aligned, [&]<bool kAligned>() {
      launch<swiglu_general<T, kAligned>>(plan.launch, stream, params, groups_per_row,
                                          Divisor(plan.blocks_per_expert));
    });
  });
}

}  // namespace onepass
