// Groups of 128 values are numbered row by row, and 8 lanes quantise each.
#include "core/divisor.h"
#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "ops/ffn/quantize.h"
#include "ops/matmul/matmul_plan.h"

namespace onepass {
namespace {

using Share = Fp8GroupSlice<2, true>;

constexpr int kThreads = 128;
constexpr int kGroupsPerBlock = kThreads / Share::kLanes;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    quantize_groups(Divisor groups_per_row, const __grid_constant__ QuantizeParams params) {
  follow_previous_launch();
  const auto [row, group] =
      groups_per_row.divide(block_index() * kGroupsPerBlock + thread_index() / Share::kLanes);
  // Past the last row, an empty width keeps these lanes in their warp's shuffles.
  const Share share(group, row < params.rows ? groups_per_row.value() * kFp8GroupSize : 0);
  const auto [first, second] = share.load(params.x.row<const T, true>(row));
  share.quantize<true>({unpack(first), unpack(second)}, params.out.values, params.out.scales, row);
}

}  // namespace

void quantize_cuda(const QuantizeParams& params, void* stream) {
  const int groups = params.out.scales.groups;
  const LaunchShape shape{.blocks = ceil_div(params.rows * groups, kGroupsPerBlock),
                          .threads = kThreads,
                          .makes_room_for_next = params.rows <= kMaxStreamTokens};
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<quantize_groups<T>>(shape, stream, Divisor(groups), params);
  });
}

}  // namespace onepass
