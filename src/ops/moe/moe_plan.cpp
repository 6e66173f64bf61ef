#include "ops/moe/moe_plan.h"

#include <algorithm>

#include "core/error.h"
#include "ops/moe/expert_input.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr int kClusterColumns = by_expert::kCluster * 2 * kWeightBlock;  // Of the down product.

// ---- By route -----------------------------------------------------------------------------------

int gate_up_segments(const MoeShape& shape) { return shape.k_blocks(shape.hidden); }

int64_t down_segments(const MoeShape& shape) {
  return int64_t{shape.top_k} * shape.k_blocks(shape.width);
}

// With a quarter as many routes as experts, uniform routing repeats an expert in one route of nine.
// The narrower the weights, the less a repeat costs beside the sort.
int least_experts_per_route(WeightFormat format) {
  if (format == WeightFormat::kMxfp4) return 2;
  return format == WeightFormat::kFp8 ? 3 : 4;
}

bool suits_routes(const MoeShape& shape) {
  const int routes = shape.tokens * shape.top_k;
  const int most = shape.known_ids / least_experts_per_route(shape.format);
  return !shape.is_grouped && !shape.is_x_fp8 &&
         (shape.tokens == 1 || routes <= std::min(by_route::kMaxRoutes, most)) &&
         std::max<int64_t>(gate_up_segments(shape), down_segments(shape)) <= by_route::kMaxSegments;
}

MoePlan plan_by_route(const MoeShape& shape, const Gpu& gpu) {
  using namespace by_route;
  const auto warps_for = [](int64_t segments) {
    return std::min(ceil_div(static_cast<int>(segments), kWarpSegments), kMaxWarps);
  };
  constexpr int kSegmentSumBytes = kRows * sizeof(float);
  constexpr int kResidentWarps = 24;  // On a multiprocessor, which their registers then fill.
  constexpr int kOtherBytes = 3072;   // The list of routes, and what the hardware keeps of a block.
  const int stage_bytes = kRows * segment_bytes(shape.format == WeightFormat::kMxfp4);
  const auto shape_for = [&](int64_t segments, int buffers) {
    const int warps = warps_for(segments);
    return LaunchShape{.threads = warps * kWarpSize,
                       .shared_bytes = warps * kWarpSegments * stage_bytes +
                                       buffers * static_cast<int>(segments) * kSegmentSumBytes,
                       .makes_room_for_next = true};
  };
  LaunchShape gate_up = shape_for(gate_up_segments(shape), 2);
  const int routes = shape.tokens * shape.top_k;
  const int resident =
      std::min(kResidentWarps / warps_for(gate_up_segments(shape)),
               gpu.multiprocessor_shared_bytes / (gate_up.shared_bytes + kOtherBytes));
  gate_up.blocks = std::min(int64_t{routes} * (2 * shape.width / kRows),
                            int64_t{gpu.multiprocessors} * std::max(resident, 1));
  LaunchShape down = shape_for(down_segments(shape), 1);
  down.blocks = int64_t{shape.tokens} * (shape.hidden / kRows);
  down.overlaps_previous = true;
  return {.kernels = MoeKernels::kByRoute,
          .gate_up = gpu.accept(gate_up),
          .down = gpu.accept(down),
          .workspace_bytes = sizeof(uint16_t) * routes * shape.width};
}

// ---- By expert ----------------------------------------------------------------------------------

int most_tiles(const MoeShape& shape, int tokens) {
  const int routes = tokens * shape.top_k;
  return std::min(shape.experts, routes) + routes / by_expert::kTileRows;
}

int spans(const MoeShape& shape, int tokens) {
  return shape.is_grouped ? 1 : ceil_div(tokens * shape.top_k, by_expert::kSpanRoutes);
}

// Fills in the offsets, and returns the size of the workspace.
size_t lay_out(const MoeShape& shape, by_expert::Plan& plan) {
  const int routes = plan.chunk_tokens * shape.top_k;
  const size_t tiles = most_tiles(shape, plan.chunk_tokens);
  size_t end = sizeof(by_expert::Schedule);
  const auto place = [&](size_t bytes) {
    const auto offset = round_up<size_t>(end, 128);
    end = offset + bytes;
    return offset;
  };
  plan.tiles_offset = place(tiles * sizeof(by_expert::RowTile));
  plan.unfinished_offset = place(tiles * sizeof(int));
  plan.routes_offset = place(tiles * by_expert::kTileRows * sizeof(int));
  plan.counts_offset = place(sizeof(int) * spans(shape, plan.chunk_tokens) * shape.experts);
  plan.x_offset =
      place(shape.quantizes_x() ? ExpertInput(shape, plan.chunk_tokens, shape.hidden).bytes() : 0);
  plan.activated_offset = place(ExpertInput(shape, routes, shape.width).bytes());
  plan.results_offset = place(shape.is_grouped ? 0 : sizeof(uint16_t) * routes * plan.slab_columns);
  return end;
}

by_expert::SlabLaunches plan_paired_products(const MoeShape& shape, int tokens, int columns,
                                             const Gpu& gpu) {
  using namespace by_expert;
  const int64_t tickets =
      int64_t{most_tiles(shape, tokens)} *
      (ceil_div(shape.width, kCluster * kWeightBlock) + ceil_div(columns, kClusterColumns));
  const int clusters = std::max(gpu.multiprocessors / gpu.require_cluster(kCluster), 1);
  return {.kernel = ProductsKernel::kPaired,
          .products = gpu.accept({.arch = Arch::kSm90a,
                                  .blocks = std::min<int64_t>(clusters, tickets) * kCluster,
                                  .threads = persistent::kThreads,
                                  .cluster_size = kCluster,
                                  .shared_bytes = kSharedBytes,
                                  .overlaps_previous = true})};
}

by_expert::SlabLaunches plan_tiled_products(const MoeShape& shape, int tokens, int columns,
                                            const Gpu& gpu) {
  using namespace by_expert;
  const int64_t tiles = most_tiles(shape, tokens);
  const int64_t down_products = tiles * weight_blocks(columns);
  const int64_t tickets = tiles * weight_blocks(shape.width) + down_products;
  return {.kernel = ProductsKernel::kTiled,
          .products = gpu.accept({.blocks = std::min<int64_t>(gpu.multiprocessors, tickets),
                                  .threads = tiled::kThreads,
                                  .shared_bytes = kTiledSharedBytes,
                                  .overlaps_previous = true}),
          .run_blocks = tiled::run_blocks(down_products, shape.k_blocks(shape.width), gpu)};
}

by_expert::SlabLaunches plan_slab(const MoeShape& shape, int tokens, int columns, const Gpu& gpu) {
  using namespace by_expert;
  constexpr int kManyTokens = 512;
  SlabLaunches launches = gpu.arch == Arch::kSm90a
                              ? plan_paired_products(shape, tokens, columns, gpu)
                              : plan_tiled_products(shape, tokens, columns, gpu);
  launches.warp_runs = tokens >= kManyTokens ? kCombineRuns : 1;
  launches.token_warps = ceil_div(columns, launches.warp_runs * kRunColumns);
  if (shape.is_grouped) return launches;
  launches.combine = gpu.accept({.blocks = ceil_div(tokens * launches.token_warps, kCombineWarps),
                                 .threads = kCombineWarps * kWarpSize,
                                 .overlaps_previous = true});
  return launches;
}

by_expert::ChunkLaunches plan_chunk(const MoeShape& shape, int tokens, int slab_columns,
                                    const Gpu& gpu) {
  using namespace by_expert;
  const int span_count = spans(shape, tokens);
  const int64_t parts = int64_t{tokens} * ceil_div(shape.hidden, kWarpGroups * kFp8GroupSize);
  const int64_t quantizers =
      std::min<int64_t>(ceil_div<int64_t>(parts, kSortWarps),
                        std::max(kResidentSortBlocks * gpu.multiprocessors -
                                     SortedRoutes::sorters(span_count) - span_count,
                                 1));
  return {.count = gpu.accept({.blocks = span_count, .threads = kSortWarps * kWarpSize}),
          .sort = gpu.accept(
              {.blocks = SortedRoutes::sorters(span_count) + (shape.quantizes_x() ? quantizers : 0),
               .threads = kSortWarps * kWarpSize,
               .overlaps_previous = span_count > 1,
               .makes_room_for_next = true}),
          .whole = plan_slab(shape, tokens, slab_columns, gpu),
          .last = plan_slab(shape, tokens, (shape.hidden - 1) % slab_columns + 1, gpu)};
}

// Every chunk reads all weights again, while a further slab only reads the activations again. So
// the slabs narrow first.
MoePlan plan_by_expert(const MoeShape& shape, const Gpu& gpu) {
  constexpr int kMostChunkRoutes = 1 << 18;  // Each block of the sort reads all spans' counts.
  MoePlan plan{.kernels = MoeKernels::kByExpert};
  by_expert::Plan& sorted = plan.sorted;
  const auto fits = [&](int chunks, int slab_columns) {
    sorted.chunk_tokens = ceil_div(shape.tokens, chunks);
    sorted.slab_columns = std::min(slab_columns, shape.hidden);
    plan.workspace_bytes = lay_out(shape, sorted);
    return plan.workspace_bytes <= MoePlan::kMaxWorkspaceBytes;
  };
  const int narrowest = round_up(ceil_div(shape.hidden, by_expert::kMaxSlabs), kClusterColumns);
  int chunks = ceil_div(shape.tokens * shape.top_k, kMostChunkRoutes);
  while (!fits(chunks, narrowest)) {
    if (sorted.chunk_tokens == 1) {
      reject("gate_up_weight", "experts for which one token's activations fit the workspace",
             concat("a hidden size of ", shape.hidden, " and a width of ", shape.width),
             ONEPASS_UNSUPPORTED);
    }
    chunks += ceil_div(chunks, 8);
  }
  int columns = round_up(shape.hidden, kClusterColumns);
  while (!fits(chunks, columns)) columns -= kClusterColumns;

  const int last_tokens = (shape.tokens - 1) % sorted.chunk_tokens + 1;
  sorted.whole = plan_chunk(shape, sorted.chunk_tokens, sorted.slab_columns, gpu);
  sorted.last = plan_chunk(shape, last_tokens, sorted.slab_columns, gpu);
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void run_chunk(const MoeParams& params, const by_expert::Plan& plan, const by_expert::Chunk& chunk,
               const onepass_context& context) {
  using namespace by_expert;
  const MoeShape& shape = params.shape;
  const ChunkLaunches& launches = chunk.tokens == plan.chunk_tokens ? plan.whole : plan.last;
  auto* workspace = static_cast<std::byte*>(context.workspace);
  const SortedRoutes sorted{
      .schedule = reinterpret_cast<Schedule*>(workspace),
      .tiles = reinterpret_cast<RowTile*>(workspace + plan.tiles_offset),
      .unfinished = reinterpret_cast<int*>(workspace + plan.unfinished_offset),
      .routes = reinterpret_cast<int*>(workspace + plan.routes_offset),
      .span_counts = reinterpret_cast<int*>(workspace + plan.counts_offset),
      .spans = spans(shape, chunk.tokens)};
  const ExpertInput quantized(shape, chunk.tokens, shape.hidden, params.fp8);
  const ExpertInput activated(shape, chunk.tokens * shape.top_k, shape.width, params.fp8);
  std::byte* const x_memory = workspace + plan.x_offset;
  const ChunkRows rows{.x = shape.quantizes_x() ? quantized.as_operand(x_memory) : params.x,
                       .first_token = shape.quantizes_x() ? 0 : chunk.first_token,
                       .activated_out = activated.as_output(workspace + plan.activated_offset),
                       .activated = activated.as_operand(workspace + plan.activated_offset)};

  sort_cuda(params, chunk, sorted, quantized.as_output(x_memory), launches, context.stream);
  for (int first = 0; first < shape.hidden; first += plan.slab_columns) {
    const int columns = std::min(plan.slab_columns, shape.hidden - first);
    const SlabLaunches& planned = columns == plan.slab_columns ? launches.whole : launches.last;
    const Slab slab{.index = first / plan.slab_columns,
                    .first_column = first,
                    .columns = columns,
                    .results = shape.is_grouped
                                   ? Rows::with_stride(params.out.row<uint16_t>(chunk.first_token),
                                                       params.out.stride)
                                   : Rows::with_stride(workspace + plan.results_offset, columns)};
    if (planned.kernel == ProductsKernel::kPaired) {
      if_built<Suffix::kSm90a, products_cuda>(params, chunk, sorted, rows, slab, planned.products,
                                              context.stream);
    } else {
      if_built<Suffix::kSm80, tiled_products_cuda>(params, chunk, sorted, rows, slab, planned,
                                                   context.stream);
    }
    if (planned.combine) combine_cuda(params, chunk, slab, planned, context.stream);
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
