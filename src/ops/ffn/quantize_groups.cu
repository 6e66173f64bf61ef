// Groups of 128 values are numbered row by row, and 8 lanes quantise each.
#include "core/divisor.h"
#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "ops/ffn/quantize.h"

namespace onepass {
namespace {

using Slice = Fp8GroupSlice<2, true>;

static_assert(kQuantizeGroupsPerBlock * Slice::kLanes == kQuantizeThreads);

template <typename T>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_groups(Divisor groups_per_row, const __grid_constant__ QuantizeParams params) {
  follow_previous_launch();
  const auto [row, group] = groups_per_row.divide(block_index() * kQuantizeGroupsPerBlock +
                                                  thread_index() / Slice::kLanes);
  // Past the last row, an empty width keeps these lanes in their warp's shuffles.
  const Slice slice(group, row < params.rows ? groups_per_row.value() * kFp8GroupSize : 0);
  const auto [first, second] = slice.load(params.x.row<const T, true>(row));
  slice.quantize<true>({unpack(first), unpack(second)}, params.out.values, params.out.scales, row);
}

}  // namespace

void quantize_cuda(const QuantizeParams& params, const Launch& planned, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<quantize_groups<T>>(planned, stream, Divisor(params.out.scales.groups), params);
  });
}

}  // namespace onepass
