// Sorts a chunk's routes into row tiles and, for FP8 weights, quantises its tokens.
//
// Each of the first blocks places one *span* of the routes. If there are several spans, a kernel
// before this one counts each span's routes by expert, so that all blocks agree on the tiles
// without meeting. The order within an expert varies from run to run, but no result depends on a
// route's place in a tile. The other blocks quantise.
#include <array>

#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "onepass/moe.h"
#include "ops/moe/moe_plan.h"

namespace onepass::by_expert {
namespace {

using Slice = Fp8GroupSlice<2, true>;

constexpr int kThreadExperts = ONEPASS_MAX_EXPERTS / kSortThreads;
static_assert(kQuantizedGroups * Slice::kLanes == kSortThreads);

using ByExpert = std::array<int, ONEPASS_MAX_EXPERTS>;

// A thread's routes of one span.
class OwnRoutes {
 public:
  // The whole block calls this. It leaves the span's number of routes for each expert in `counts`.
  __device__ OwnRoutes(const Routing& routing, const Chunk& chunk, int span, ByExpert& counts)
      : first_(span * kSpanRoutes + thread_index()) {
    const int routes = chunk.tokens * routing.top_k.value();
    std::array<int64_t, kCount> ids;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [token, slot] = routing.top_k.divide(min(route(i), routes - 1));
      ids[i] = routing.id_at(chunk.first_token + token, slot);
    }
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) counts[thread_index() * kThreadExperts + i] = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      experts_[i] = route(i) < routes ? routing.expert_of(ids[i]) : -1;
    __syncthreads();
#pragma unroll
    for (const int expert : experts_) {
      if (expert >= 0) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
  }

  // Each route takes its expert's next place.
  __device__ void scatter(ByExpert& places, int* sorted_routes) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (experts_[i] >= 0) sorted_routes[atomicAdd(&places[experts_[i]], 1)] = route(i);
    }
  }

 private:
  static constexpr int kCount = kSpanRoutes / kSortThreads;

  [[nodiscard]] __device__ int route(int i) const { return first_ + i * kSortThreads; }

  int first_;
  std::array<int, kCount> experts_;
};

__global__ void __launch_bounds__(kSortThreads)
    moe_count_routes(const __grid_constant__ Routing routing, Chunk chunk, int* span_counts) {
  __shared__ ByExpert counts;
  follow_previous_launch();
  const OwnRoutes routes(routing, chunk, block_index(), counts);
  for (int expert = thread_index(); expert < routing.experts; expert += kSortThreads)
    span_counts[block_index() * routing.experts + expert] = counts[expert];
}

struct ExpertCount {
  int before;  // In earlier spans.
  int all;
};

__device__ ExpertCount add_spans(const SortedRoutes& sorted, int experts, int expert) {
  ExpertCount count{};
#pragma unroll 8
  for (int span = 0; span < sorted.spans; ++span) {
    const int routes = __ldcg(&sorted.span_counts[span * experts + expert]);
    count.all += routes;
    if (span < block_index()) count.before += routes;
  }
  return count;
}

__device__ void sort(const Routing& routing, const Chunk& chunk, const SortedRoutes& sorted) {
  __shared__ ByExpert places;  // At first it holds the counts.
  __shared__ ByExpert ends;
  __shared__ std::array<int, kWarpSize> scratch;
  const int sorters = SortedRoutes::sorters(sorted.spans);
  const OwnRoutes routes(routing, chunk, min(block_index(), sorted.spans - 1), places);

  const int first_expert = thread_index() * kThreadExperts;
  std::array<ExpertCount, kThreadExperts> counts;
  int own_tiles = 0;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int expert = first_expert + i;
    const bool has_spans = sorted.spans > 1 && expert < routing.experts;
    counts[i] =
        has_spans ? add_spans(sorted, routing.experts, expert) : ExpertCount{0, places[expert]};
    own_tiles += ceil_div(counts[i].all, kTileRows);
  }
  auto [first_tile, all_tiles] = block_prefix_sum(own_tiles, scratch.data());
  if (block_index() == 0 && thread_index() == 0) *sorted.tile_count = all_tiles;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int expert = first_expert + i;
    const int tiles = ceil_div(counts[i].all, kTileRows);
    places[expert] = first_tile * kTileRows + counts[i].before;
    ends[expert] = first_tile * kTileRows + counts[i].all;
    for (int tile = block_index(); tile < tiles; tile += sorters)
      sorted.tiles[first_tile + tile] = {.expert = expert, .is_experts_only = tiles == 1 ? 1 : 0};
    first_tile += tiles;
  }
  __syncthreads();
  if (block_index() < sorted.spans) routes.scatter(places, sorted.routes);

  // A warp fills up each expert's last tile.
  constexpr int kWarps = kSortThreads / kWarpSize;
  for (int expert = block_index() * kWarps + warp_index(); expert < routing.experts;
       expert += sorters * kWarps) {
    const int end = round_up(ends[expert], kTileRows);
    for (int place = ends[expert] + lane_index(); place < end; place += kWarpSize)
      sorted.routes[place] = -1;
  }
}

template <typename T>
__device__ void quantize(const MoeParams& params, const Chunk& chunk, int block, Divisor groups,
                         const RowOutput& out) {
  const auto [token, group] =
      groups.divide(block * kQuantizedGroups + thread_index() / Slice::kLanes);
  // Past the last token, an empty width keeps these lanes in their warp's shuffles.
  const Slice slice(group, token < chunk.tokens ? params.shape.hidden : 0);
  const auto [first, second] = slice.load(params.x.row<const T, true>(chunk.first_token + token));
  slice.quantize<true>({unpack(first), unpack(second)}, out.values, out.scales, token);
}

template <typename T>
__global__ void __launch_bounds__(kSortThreads, 3)
    moe_sort_routes(const __grid_constant__ MoeParams params, Chunk chunk, SortedRoutes sorted,
                    Divisor groups, const __grid_constant__ RowOutput x) {
  const int sorters = SortedRoutes::sorters(sorted.spans);
  follow_previous_launch();
  if (block_index() < sorters) {
    sort(params.routing, chunk, sorted);
  } else {
    quantize<T>(params, chunk, block_index() - sorters, groups, x);
  }
}

}  // namespace

void sort_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
               const RowOutput& x, const ChunkLaunches& planned, void* stream) {
  if (sorted.spans > 1)
    launch<moe_count_routes>(planned.count, stream, params.routing, chunk, sorted.span_counts);
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<moe_sort_routes<T>>(planned.sort, stream, params, chunk, sorted,
                               Divisor(params.shape.hidden / kFp8GroupSize), x);
  });
}

}  // namespace onepass::by_expert
