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

// A lane's 8 columns in each of its warp's runs.
template <typename T, int kRuns>
struct Runs {
  using Stored = std::array<Vector<T>, kRuns>;

  int columns_left;  // From the lane's first to the end of the slab.

  [[nodiscard]] __device__ bool has(int run) const { return run * kRunColumns < columns_left; }

  __device__ Stored load(const T* first, bool exists) const {
    Stored stored{};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (exists && has(run)) stored[run] = stream_vector(first + run * kRunColumns);
    }
    return stored;
  }

  __device__ static void add(std::array<Floats, kRuns>& sums, float weight, const Stored& stored) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats values = unpack(stored[run]);
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e) sums[run][e] = fmaf(weight, values[e], sums[run][e]);
    }
  }
};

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
  const Runs<T, kRuns> runs{slab.columns - column};
  const T* rows = slab.results.row<const T, true>(index * top_k) + column;
  std::array<Floats, kRuns> sums{};
  while (present != 0) {
    const int routes = __popc(present);
    std::array<typename Runs<T, kRuns>::Stored, kRoutes> results;
    std::array<float, kRoutes> weights;
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      const int slot = i < routes ? pop_lowest_bit(present) : 0;
      weights[i] = from_lane(own_weight, slot);
      results[i] = runs.load(rows + int64_t{slot} * slab.columns, i < routes);
    }
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      if (i < routes) Runs<T, kRuns>::add(sums, weights[i], results[i]);
    }
  }

  const int out_column = slab.first_column + column;
  const auto shared = runs.load(params.shared.row<const T, true>(token) + out_column,
                                static_cast<bool>(params.shared));
  T* const out = params.out.row<T, true>(token) + out_column;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const Floats addends = unpack(shared[run]);
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) sums[run][e] = params.finish(sums[run][e], addends[e]);
    if (runs.has(run)) store_vector(out + run * kRunColumns, pack<T>(sums[run]));
  }
}

}  // namespace

void combine_cuda(const MoeParams& params, const Chunk& chunk, const Slab& slab,
                  const SlabLaunches& planned, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<1, kCombineRuns>(planned.warp_runs, [&]<int kRuns>() {
      constexpr int kLoads = 10;  // Few models have more routes.
      launch<moe_combine<T, kRuns, kLoads / kRuns>>(planned.combine, stream, params, chunk, slab,
                                                    Divisor(planned.token_warps));
    });
  });
}

}  // namespace onepass::by_expert
