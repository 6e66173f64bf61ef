// Sorts a chunk's routes into row tiles and, for FP8 weights, quantises its tokens.
//
// Each of the first blocks places one *span* of the routes. If there are several spans, a kernel
// before this one counts each span's routes by expert, so that all blocks agree on the tiles
// without meeting. The order within an expert varies from run to run, but no result depends on a
// route's place in a tile. Rows that come grouped only need their tiles listed. The other blocks
// quantise.
#include <algorithm>
#include <array>
#include <limits>

#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "onepass/moe.h"
#include "ops/moe/moe_plan.h"

namespace onepass::by_expert {
namespace {

constexpr int kSortThreads = kSortWarps * kWarpSize;
constexpr int kThreadExperts = ONEPASS_MAX_EXPERTS / kSortThreads;

using ByExpert = std::array<int, ONEPASS_MAX_EXPERTS>;

__device__ int own_expert(int i) { return i * kSortThreads + thread_index(); }

// ---- Counting -----------------------------------------------------------------------------------

// A thread's routes of one span.
class OwnRoutes {
 public:
  __device__ OwnRoutes(const Routing& routing, const Chunk& chunk, int span)
      : first_(span * kSpanRoutes + thread_index()) {
    const int64_t real_tokens = routing.token_count.value();
    const int routes = chunk.tokens * routing.top_k.value();
    std::array<int64_t, kCount> ids;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [token, slot] = routing.top_k.divide(min(route(i), routes - 1));
      ids[i] = routing.id_at(chunk.first_token + token, slot);
    }
    const auto real_routes = static_cast<int>(
        (std::clamp<int64_t>(real_tokens, chunk.first_token, chunk.first_token + chunk.tokens) -
         chunk.first_token) *
        routing.top_k.value());
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      experts_[i] = route(i) < real_routes ? routing.expert_of(ids[i]) : -1;
  }

  // The whole block calls this, for the span's number of routes for each expert.
  __device__ void count(ByExpert& counts) const {
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) counts[own_expert(i)] = 0;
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
  OwnRoutes(routing, chunk, block_index()).count(counts);
  for (int expert = thread_index(); expert < routing.experts; expert += kSortThreads)
    span_counts[block_index() * routing.experts + expert] = counts[expert];
}

struct ExpertCount {
  int before;  // In earlier spans.
  int all;
};

__device__ ExpertCount add_spans(const SortedRoutes& sorted, int experts, int expert) {
  ExpertCount count{};
  constexpr int kAtOnce = 16;
#pragma unroll 1
  for (int first = 0; first < sorted.spans; first += kAtOnce) {
    std::array<int, kAtOnce> routes{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < sorted.spans)
        routes[i] = __ldcg(&sorted.span_counts[(first + i) * experts + expert]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      count.all += routes[i];
      if (first + i < block_index()) count.before += routes[i];
    }
  }
  return count;
}

// ---- Row tiles ----------------------------------------------------------------------------------

// Where each expert's routes go, in shared memory.
struct Places {
  ByExpert next;  // For this block's span.
  ByExpert ends;
  std::array<int, kWarpSize> scratch;
};

__device__ Pairing pairing_of(int tile, int tiles) {
  if (tile % 2 == 1) return Pairing::kSecond;
  return tile + 1 < tiles ? Pairing::kFirst : Pairing::kAlone;
}

// All sorting blocks call this, each thread with count_of(expert) for experts of its own.
template <typename CountOf>
__device__ void list_tiles(const MoeShape& shape, const SortedRoutes& sorted, Places& places,
                           CountOf count_of) {
  std::array<ExpertCount, kThreadExperts> counts{};
  int own_tiles = 0;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    if (own_expert(i) < shape.experts) counts[i] = count_of(own_expert(i));
    own_tiles += ceil_div(counts[i].all, kTileRows);
  }
  auto [first_tile, all_tiles] = block_prefix_sum(own_tiles, places.scratch.data());
  if (block_index() == 0 && thread_index() == 0) *sorted.schedule = {.row_tiles = all_tiles};
  const int gate_up_warps = weight_blocks(shape.width) * persistent::kConsumerWarps;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int expert = own_expert(i);
    const int tiles = ceil_div(counts[i].all, kTileRows);
    places.next[expert] = first_tile * kTileRows + counts[i].before;
    places.ends[expert] = first_tile * kTileRows + counts[i].all;
    for (int tile = block_index(); tile < tiles; tile += SortedRoutes::sorters(sorted.spans)) {
      const Pairing pairing = pairing_of(tile, tiles);
      sorted.tiles[first_tile + tile] = {static_cast<int16_t>(expert), pairing, tiles <= kCluster};
      sorted.unfinished[first_tile + tile] = (pairing == Pairing::kAlone ? 1 : 2) * gate_up_warps;
    }
    first_tile += tiles;
  }
  __syncthreads();
}

// Calls body(expert) in one warp of the sorting blocks for each expert.
template <typename Body>
__device__ void for_each_expert(const MoeShape& shape, const SortedRoutes& sorted, Body body) {
  for (int expert = block_index() * kSortWarps + warp_index(); expert < shape.experts;
       expert += SortedRoutes::sorters(sorted.spans) * kSortWarps)
    body(expert);
}

__device__ void pad_last_tile(const SortedRoutes& sorted, int end) {
  for (int place = end + lane_index(); place < round_up(end, kTileRows); place += kWarpSize)
    sorted.routes[place] = -1;
}

__device__ void sort(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
                     Places& places) {
  ByExpert& counts = places.next;
  const OwnRoutes routes(params.routing, chunk, min(block_index(), sorted.spans - 1));
  sorted.spans > 1 ? wait_for_previous_launch() : routes.count(counts);
  list_tiles(params.shape, sorted, places, [&](int expert) {
    return sorted.spans > 1 ? add_spans(sorted, params.shape.experts, expert)
                            : ExpertCount{0, counts[expert]};
  });
  if (block_index() < sorted.spans) routes.scatter(places.next, sorted.routes);
  for_each_expert(params.shape, sorted,
                  [&](int expert) { pad_last_tile(sorted, places.ends[expert]); });
}

// ---- Rows that come grouped ---------------------------------------------------------------------

// The whole block calls this.
__device__ bool reports_bad_group(const MoeParams& params) {
  const RowGroups& groups = params.groups;
  bool has_bad = false;
  for (int expert = thread_index(); expert < params.shape.experts; expert += kSortThreads) {
    if (!groups.of(expert).is_bad) continue;
    if (block_index() == 0) groups.log.report(groups.rule, expert, groups.table.at(expert));
    has_bad = true;
  }
  return any_thread(has_bad);
}

template <typename T>
__device__ void fill_with_nan(const MoeParams& params, const Chunk& chunk, int blocks) {
  Floats values;
  values.fill(std::numeric_limits<float>::quiet_NaN());
  for (int row = block_index(); row < chunk.tokens; row += blocks) {
    for (int column = thread_index() * kVectorSize; column < params.shape.hidden;
         column += kSortThreads * kVectorSize)
      store_vector(params.out.row<T, true>(chunk.first_token + row) + column, pack<T>(values));
  }
}

// Bad groups could overlap, and so need more tiles than there is room for. They get none.
template <typename T>
__device__ void list_groups(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
                            Places& places) {
  __shared__ ByExpert first_rows;
  const bool is_bad = reports_bad_group(params);
  if (is_bad) fill_with_nan<T>(params, chunk, SortedRoutes::sorters(sorted.spans));
  const auto in_chunk = [&](int row) {
    return std::clamp(row - chunk.first_token, 0, chunk.tokens);
  };
  list_tiles(params.shape, sorted, places, [&](int expert) {
    const RowGroups::Range rows = params.groups.of(expert);
    first_rows[expert] = in_chunk(rows.first);
    return ExpertCount{0, is_bad ? 0 : in_chunk(rows.end) - in_chunk(rows.first)};
  });
  for_each_expert(params.shape, sorted, [&](int expert) {
    const int first = places.next[expert];
    for (int place = first + lane_index(); place < places.ends[expert]; place += kWarpSize)
      sorted.routes[place] = first_rows[expert] + place - first;
    pad_last_tile(sorted, places.ends[expert]);
  });
}

// ---- Quantising ---------------------------------------------------------------------------------

// The whole warp calls this. Under expert parallelism, many tokens have no route on this rank.
__device__ bool has_route(const MoeParams& params, int token) {
  if (!params.shape.is_grouped) {
    return any_lane(lane_index() < params.shape.top_k &&
                    params.routing.expert(token, lane_index()) >= 0);
  }
  bool is_in_group = false;
  for (int expert = lane_index(); expert < params.shape.experts; expert += kWarpSize) {
    const RowGroups::Range rows = params.groups.of(expert);
    is_in_group |= rows.first <= token && token < rows.end;
  }
  return any_lane(is_in_group);
}

// A warp's kWarpGroups groups of one token.
template <typename T>
class TokenPart {
 public:
  // A part that is not needed has no columns.
  __device__ TokenPart(const MoeParams& params, const Chunk& chunk, Divisor::Result place,
                       bool is_needed)
      : row_(place.quotient),
        first_group_(place.remainder * kWarpGroups),
        width_(is_needed ? params.shape.hidden : 0) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      stored_[i] = slice(i).load(params.token<T>(chunk.first_token + row_));
  }

  __device__ void quantize(const RowOutput& out) const {
    if (width_ == 0) return;
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      slice(i).template quantize<true>({unpack(stored_[i][0]), unpack(stored_[i][1])}, out.values,
                                       out.scales, row_);
    }
  }

 private:
  using Slice = Fp8GroupSlice<2, true>;

  static constexpr int kAtOnce = kWarpSize / Slice::kLanes;
  static constexpr int kSlices = kWarpGroups / kAtOnce;

  [[nodiscard]] __device__ Slice slice(int i) const {
    return {first_group_ + i * kAtOnce + lane_index() / Slice::kLanes, width_};
  }

  int row_;
  int first_group_;
  int width_;
  std::array<Slice::Stored<T>, kSlices> stored_;
};

// Warps take the parts in turn. While one is quantised the next loads, and the routes of the one
// after that are looked up. The first two cannot wait for their routes.
template <typename T>
__device__ void quantize(const MoeParams& params, const Chunk& chunk, Divisor token_parts,
                         int first_part, int warps, const RowOutput& out) {
  const int parts = chunk.tokens * token_parts.value();
  TokenPart<T> current(params, chunk, token_parts.divide(first_part), first_part < parts);
  bool is_needed = first_part + warps < parts;
#pragma unroll 1
  for (int part = first_part + warps; part - warps < parts; part += warps) {
    const TokenPart<T> next(params, chunk, token_parts.divide(part), is_needed);
    current.quantize(out);
    is_needed = part + warps < parts &&
                has_route(params, chunk.first_token + token_parts.divide(part + warps).quotient);
    current = next;
  }
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename T>
__global__ void __launch_bounds__(kSortThreads, kResidentSortBlocks)
    moe_sort_routes(const __grid_constant__ MoeParams params, Chunk chunk, SortedRoutes sorted,
                    Divisor token_parts, const __grid_constant__ RowOutput x) {
  __shared__ Places places;
  const int sorters = SortedRoutes::sorters(sorted.spans);
  // A count has already waited for whatever wrote the inputs, and its result is needed only later.
  if (sorted.spans == 1) wait_for_previous_launch();
  allow_next_launch();
  if (block_index() >= sorters) {
    quantize<T>(params, chunk, token_parts,
                (block_index() - sorters) * kSortWarps + uniform_warp_index(),
                (static_cast<int>(gridDim.x) - sorters) * kSortWarps, x);
  } else if (params.shape.is_grouped) {
    list_groups<T>(params, chunk, sorted, places);
  } else {
    sort(params, chunk, sorted, places);
  }
}

}  // namespace

void sort_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
               const RowOutput& x, const ChunkLaunches& planned, void* stream) {
  if (sorted.spans > 1)
    launch<moe_count_routes>(planned.count, stream, params.routing, chunk, sorted.span_counts);
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<moe_sort_routes<T>>(planned.sort, stream, params, chunk, sorted,
                               Divisor(ceil_div(params.shape.hidden, kWarpGroups * kFp8GroupSize)),
                               x);
  });
}

}  // namespace onepass::by_expert
