#include "ops/moe/moe_plan.h"

#include <algorithm>

#include "core/error.h"
#include "ops/moe/expert_input.h"

namespace onepass {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kTileColumns = 2 * kWeightBlock;

// ---- By route -----------------------------------------------------------------------------------

int gate_up_segments(const MoeShape& shape) {
  return shape.hidden / by_route::kSegmentBytes * shape.weight_bytes();
}

int64_t down_segments(const MoeShape& shape) {
  return int64_t{shape.top_k} * (shape.width / by_route::kSegmentBytes * shape.weight_bytes());
}

// With a quarter as many routes as experts, uniform routing repeats an expert in one route of nine.
bool suits_routes(const MoeShape& shape) {
  const int routes = shape.tokens * shape.top_k;
  return (shape.tokens == 1 || routes <= std::min(by_route::kMaxRoutes, shape.known_ids / 4)) &&
         std::max<int64_t>(gate_up_segments(shape), down_segments(shape)) <= by_route::kMaxSegments;
}

MoePlan plan_by_route(const MoeShape& shape, const Gpu& gpu) {
  using namespace by_route;
  const auto warps_for = [](int64_t segments) {
    return std::min(ceil_div(static_cast<int>(segments), kWarpSegments), kMaxWarps);
  };
  constexpr int kSegmentSumBytes = kRows * sizeof(float);
  constexpr int kResidentWarps = 16;  // On a multiprocessor, which their registers then fill.
  const int routes = shape.tokens * shape.top_k;
  const int warps = warps_for(gate_up_segments(shape));
  const int64_t units = int64_t{routes} * (2 * shape.width / kRows);
  return {
      .kernels = MoeKernels::kByRoute,
      .gate_up = gpu.accept({.blocks = std::min<int64_t>(
                                 units, int64_t{gpu.multiprocessors} * (kResidentWarps / warps)),
                             .threads = warps * kWarpThreads,
                             .shared_bytes = 2 * gate_up_segments(shape) * kSegmentSumBytes}),
      .down = gpu.accept({.blocks = int64_t{shape.tokens} * (shape.hidden / kRows),
                          .threads = warps_for(down_segments(shape)) * kWarpThreads,
                          .shared_bytes = static_cast<int>(down_segments(shape)) * kSegmentSumBytes,
                          .overlaps_previous = true}),
      .workspace_bytes = sizeof(uint16_t) * routes * shape.width};
}

// ---- By expert ----------------------------------------------------------------------------------

int most_tiles(const MoeShape& shape, int tokens) {
  const int routes = tokens * shape.top_k;
  return std::min(shape.experts, routes) + routes / by_expert::kTileRows;
}

int spans(const MoeShape& shape, int tokens) {
  return ceil_div(tokens * shape.top_k, by_expert::kSpanRoutes);
}

// Fills in the offsets, and returns the size of the workspace.
size_t lay_out(const MoeShape& shape, by_expert::Plan& plan) {
  const int routes = plan.chunk_tokens * shape.top_k;
  const size_t tiles = most_tiles(shape, plan.chunk_tokens);
  size_t end = sizeof(int);
  const auto place = [&](size_t bytes) {
    const auto offset = round_up<size_t>(end, 128);
    end = offset + bytes;
    return offset;
  };
  plan.tiles_offset = place(tiles * sizeof(by_expert::RowTile));
  plan.routes_offset = place(tiles * by_expert::kTileRows * sizeof(int));
  plan.counts_offset = place(sizeof(int) * spans(shape, plan.chunk_tokens) * shape.experts);
  plan.x_offset =
      place(shape.is_fp8 ? ExpertInput(shape, plan.chunk_tokens, shape.hidden).bytes() : 0);
  plan.activated_offset = place(ExpertInput(shape, routes, shape.width).bytes());
  plan.results_offset = place(sizeof(uint16_t) * routes * plan.slab_columns);
  return end;
}

by_expert::ChunkLaunches plan_chunk(const MoeShape& shape, const by_expert::Plan& plan, int tokens,
                                    const Gpu& gpu) {
  using namespace by_expert;
  constexpr int kManyTokens = 512;
  const auto product = [&](int64_t column_tiles) {
    const int64_t tiles = most_tiles(shape, tokens) * column_tiles;
    return gpu.accept({.arch = Arch::kSm90a,
                       .blocks = std::min<int64_t>(gpu.multiprocessors, tiles),
                       .threads = persistent::kThreads,
                       .shared_bytes = kSharedBytes,
                       .overlaps_previous = true});
  };
  const int span_count = spans(shape, tokens);
  const int64_t groups = shape.is_fp8 ? int64_t{tokens} * (shape.hidden / kFp8GroupSize) : 0;
  const int runs = tokens >= kManyTokens ? kCombineRuns : 1;
  const int token_warps = ceil_div(plan.slab_columns, runs * kRunColumns);
  return {.count = gpu.accept({.blocks = span_count, .threads = kSortThreads}),
          .sort = gpu.accept({.blocks = SortedRoutes::sorters(span_count) +
                                        ceil_div<int64_t>(groups, kQuantizedGroups),
                              .threads = kSortThreads,
                              .overlaps_previous = span_count > 1,
                              .makes_room_for_next = true}),
          .gate_up = product(shape.width / kWeightBlock),
          .down = product(ceil_div(plan.slab_columns, kTileColumns)),
          .combine = gpu.accept({.blocks = ceil_div(tokens * token_warps, kCombineWarps),
                                 .threads = kCombineWarps * kWarpThreads,
                                 .overlaps_previous = true}),
          .warp_runs = runs,
          .token_warps = token_warps};
}

// Every chunk reads all weights again, while a further slab only reads the activations again. So
// the slabs narrow first.
MoePlan plan_by_expert(const MoeShape& shape, const Gpu& gpu) {
  constexpr int kMostSlabs = 4;
  constexpr int kMostChunkRoutes = 1 << 18;  // Each block of the sort reads all spans' counts.
  MoePlan plan{.kernels = MoeKernels::kByExpert};
  by_expert::Plan& sorted = plan.sorted;
  const auto fits = [&](int chunks, int slabs) {
    sorted.chunk_tokens = ceil_div(shape.tokens, chunks);
    sorted.slab_columns =
        std::min(round_up(ceil_div(shape.hidden, slabs), kTileColumns), shape.hidden);
    plan.workspace_bytes = lay_out(shape, sorted);
    return plan.workspace_bytes <= MoePlan::kMaxWorkspaceBytes;
  };
  int chunks = ceil_div(shape.tokens * shape.top_k, kMostChunkRoutes);
  while (!fits(chunks, kMostSlabs)) {
    if (sorted.chunk_tokens == 1) {
      reject("gate_up_weight", "experts for which one token's activations fit the workspace",
             concat("a hidden size of ", shape.hidden, " and a width of ", shape.width),
             ONEPASS_UNSUPPORTED);
    }
    chunks += ceil_div(chunks, 8);
  }
  int slabs = 1;
  while (!fits(chunks, slabs)) ++slabs;

  sorted.whole = plan_chunk(shape, sorted, sorted.chunk_tokens, gpu);
  sorted.last = plan_chunk(shape, sorted, (shape.tokens - 1) % sorted.chunk_tokens + 1, gpu);
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void run_chunk(const MoeParams& params, const by_expert::Plan& plan, const by_expert::Chunk& chunk,
               const onepass_context& context) {
  using namespace by_expert;
  const MoeShape& shape = params.shape;
  const ChunkLaunches& launches = chunk.tokens == plan.chunk_tokens ? plan.whole : plan.last;
  auto* workspace = static_cast<std::byte*>(context.workspace);
  const SortedRoutes sorted{.tile_count = reinterpret_cast<int*>(workspace),
                            .tiles = reinterpret_cast<RowTile*>(workspace + plan.tiles_offset),
                            .routes = reinterpret_cast<int*>(workspace + plan.routes_offset),
                            .span_counts = reinterpret_cast<int*>(workspace + plan.counts_offset),
                            .spans = spans(shape, chunk.tokens)};
  const ExpertInput quantized(shape, chunk.tokens, shape.hidden, params.fp8);
  const ExpertInput activated(shape, chunk.tokens * shape.top_k, shape.width, params.fp8);
  std::byte* const x_memory = workspace + plan.x_offset;
  std::byte* const activated_memory = workspace + plan.activated_offset;
  const MatmulOperand x = shape.is_fp8
                              ? quantized.as_operand(x_memory)
                              : MatmulOperand{.data = params.x.row<uint16_t>(chunk.first_token),
                                              .pitch = params.x.stride * int64_t{sizeof(uint16_t)}};

  sort_cuda(params, chunk, sorted, quantized.as_output(x_memory), launches, context.stream);
  gate_up_cuda(params, sorted, x, activated.as_output(activated_memory), launches.gate_up,
               context.stream);
  for (int first = 0; first < shape.hidden; first += plan.slab_columns) {
    const Slab slab{.first_column = first,
                    .columns = std::min(plan.slab_columns, shape.hidden - first),
                    .results = workspace + plan.results_offset};
    down_cuda(params, sorted, activated.as_operand(activated_memory), slab, launches.down,
              context.stream);
    combine_cuda(params, chunk, slab, launches, context.stream);
  }
}
#endif

}  // namespace

MoePlan plan_moe(const MoeShape& shape, const Gpu& gpu) {
  return suits_routes(shape) ? plan_by_route(shape, gpu) : plan_by_expert(shape, gpu);
}

#ifdef ONEPASS_WITH_CUDA
void moe_cuda(const MoeParams& params, const MoePlan& plan, const onepass_context& context) {
  if (plan.kernels == MoeKernels::kByRoute) {
    moe_by_route_cuda(params, plan, context.workspace, context.stream);
    return;
  }
  const int tokens = params.shape.tokens;
  for (int first = 0; first < tokens; first += plan.sorted.chunk_tokens)
    run_chunk(params, plan.sorted, {first, std::min(plan.sorted.chunk_tokens, tokens - first)},
              context);
}
#endif

}  // namespace onepass
