// Adds up each token's routes in a slab of the down product's results.
//
// A warp takes kRuns runs of 256 columns of one token, and loads them for kRoutes present routes at
// a time. Few tokens want all routes in one round trip. With many, several runs keep memory busy
// even where most routes are absent.
#include <array>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/moe/moe_plan.h"

namespace onepass::by_expert {
namespace {

template <typename T, int kRuns, int kRoutes>
__global__ void __launch_bounds__(kCombineWarps* kWarpSize, 5)
    moe_combine(const __grid_constant__ MoeParams params, Chunk chunk, Slab slab,
                Divisor token_warps) {
  const auto [index, part] = token_warps.divide(block_index() * kCombineWarps + warp_index());
  const int token = chunk.first_token + index;
  const int top_k = params.shape.top_k;
  // The sort has already waited for whatever wrote the routing. Lane j looks at slot j.
  const bool has_slot = index < chunk.tokens && lane_index() < top_k;
  const float own_weight = has_slot ? params.routing.weight(token, lane_index()) : 0;
  uint32_t present = ballot(has_slot && params.routing.expert(token, lane_index()) >= 0);
  follow_previous_launch();
  if (index >= chunk.tokens) return;

  const int column = part * kRuns * kRunColumns + lane_index() * kVectorSize;
  const auto is_inside = [&](int run) { return column + run * kRunColumns < slab.columns; };
  const T* rows =
      static_cast<const T*>(slab.results) + int64_t{index} * top_k * slab.columns + column;
  std::array<Floats, kRuns> sums{};
  while (present != 0) {
    const int routes = __popc(present);
    std::array<std::array<Vector<T>, kRuns>, kRoutes> results;
    std::array<float, kRoutes> weights;
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      const int slot = i < routes ? pop_lowest_bit(present) : 0;
      weights[i] = from_lane(own_weight, slot);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const T* source = rows + int64_t{slot} * slab.columns + run * kRunColumns;
        results[i][run] = i < routes && is_inside(run) ? stream_vector(source) : Vector<T>{};
      }
    }
#pragma unroll
    for (int i = 0; i < kRoutes * kRuns; ++i) {
      if (i / kRuns >= routes) break;
      const Floats values = unpack(results[i / kRuns][i % kRuns]);
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e)
        sums[i % kRuns][e] = fmaf(weights[i / kRuns], values[e], sums[i % kRuns][e]);
    }
  }

  const auto out_column = [&](int run) { return slab.first_column + column + run * kRunColumns; };
  std::array<Vector<T>, kRuns> shared{};
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (params.shared && is_inside(run))
      shared[run] = load_vector(params.shared.row<const T, true>(token) + out_column(run));
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const Floats addends = unpack(shared[run]);
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) sums[run][e] = params.finish(sums[run][e], addends[e]);
    if (is_inside(run))
      store_vector(params.out.row<T, true>(token) + out_column(run), pack<T>(sums[run]));
  }
}

}  // namespace

void combine_cuda(const MoeParams& params, const Chunk& chunk, const Slab& slab,
                  const ChunkLaunches& planned, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<1, kCombineRuns>(planned.warp_runs, [&]<int kRuns>() {
      constexpr int kLoads = 10;  // Few models have more routes.
      launch<moe_combine<T, kRuns, kLoads / kRuns>>(planned.combine, stream, params, chunk, slab,
                                                    Divisor(planned.token_warps));
    });
  });
}

}  // namespace onepass::by_expert
