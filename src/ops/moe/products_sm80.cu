// The experts' kernel without wgmma: the gate-up and the down product of routes that are sorted by
// expert.
//
// A persistent thread block multiplies a row tile by a run of its expert's weight blocks, with the
// dense GEMMs' main loop at the least size that holds the tile's routes. Rows are gathered from,
// and stored to, the places of their tokens or routes.
//
// Blocks claim *tickets* in order from a counter, all of the gate-up first. A down tile waits for
// its own gate-up, whose tickets are lower. So whatever a block waits for is in the hands of a
// running block, however few of those there are.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>

#include "core/divisor.h"
#include "device/counters.cuh"
#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "ops/matmul/epilogue_sm80.cuh"
#include "ops/matmul/main_loop_sm80.cuh"
#include "ops/moe/moe_plan.h"

namespace onepass::by_expert {
namespace {

using namespace tiled;

static_assert(kTileRows == kMaxTokens);

// The gate-up or the down product. Ticket c of a row tile makes `tile_blocks` blocks of the
// output's columns. Its i-th weight block is first_block + c * tile_blocks + i * block_stride, of
// weights[i % 2].
struct Product {
  MatmulOperand x;
  int first_row;                         // Of x, for the chunk's first route.
  Divisor routes_per_row;                // Of x: k for tokens, and 1 for activations.
  std::array<ExpertWeights, 2> weights;  // The gate and the up, or the down weights twice.
  int rows;                              // Of each.
  RowOutput out;
  int width;  // Of the output.
  int k_blocks;
  int last_bytes;   // As in a Run.
  Divisor tickets;  // Of a row tile.
  int tile_blocks;
  int first_block;
  int block_stride;

  [[nodiscard]] __device__ int block_number(const OutputTile& tile, int i) const {
    return first_block + tile.first_block + i * block_stride;
  }

  template <typename Element>
  [[nodiscard]] __device__ WeightBlock weight_block(int expert, const OutputTile& tile,
                                                    int i) const {
    const ExpertWeights& matrix = weights[i % 2];
    const int block = block_number(tile, i);
    WeightBlock result{.first_row = matrix.row(expert, block * kWeightBlock),
                       .pitch = matrix.rows.strides[1],
                       .rows = rows - block * kWeightBlock};
    if constexpr (std::is_same_v<Element, Float8>) {
      const ScaleRow scales = matrix.block_scales(expert, block);
      result.scales = scales.first;
      result.scale_step = scales.step;
      result.scale_dtype = scales.dtype;
    } else if constexpr (std::is_same_v<Element, Float4Pair>) {
      result.scales = matrix.row_scales(expert, block * kWeightBlock);
      result.scale_pitch = matrix.scales.strides[1];
      result.scale_step = sizeof(uint32_t);
    }
    return result;
  }
};

struct Products {
  Product gate_up;
  Product down;
  SortedRoutes sorted;
  int slab;  // Only the first has a gate-up.
  SwigluSteps swiglu;

  // For grouped_ffn, whose results are weighted here.
  Routing routing;
  int first_token;
  bool weights_results;
};

struct SharedStorage {
  std::array<std::byte, kPipelineBytes> stages;
  std::array<int, kTileRows> routes;  // The tile's routes come first, and then its padding.
  int ticket;

  __device__ static SharedStorage& get() { return *dynamic_shared<SharedStorage>(); }
};

static_assert(sizeof(SharedStorage) <= kTiledSharedBytes);

__device__ int route_at(int place) { return SharedStorage::get().routes[place]; }

// ---- A tile -------------------------------------------------------------------------------------

// For the tile's i-th weight block.
template <typename T, int kTokens>
__device__ __forceinline__ void add_biases(const Product& product, int expert,
                                           const OutputTile& tile, int i, Sums<kTokens>& sums) {
  const ExpertWeights& matrix = product.weights[i % 2];
  const int first_row = product.block_number(tile, i) * kWeightBlock + sums.column();
  std::array<StoredFloat<T>, kLaneColumns> biases;
#pragma unroll
  for (int column = 0; column < kLaneColumns; ++column)
    biases[column].load(matrix.bias(expert, min(first_row + column, product.rows - 1)));
#pragma unroll
  for (int token = 0; token < sums.kLaneTokens; ++token) {
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column)
      sums.at(token, column) += biases[column].value(matrix.bias_dtype);
  }
}

template <typename T, int kTokens>
__device__ __forceinline__ void apply_weights(const Products& products, Sums<kTokens>& sums) {
  // A lane looks up the places that are equal to it modulo 32.
  std::array<float, ceil_div(kTokens / 2, kWarpSize)> weights;
#pragma unroll
  for (size_t i = 0; i < weights.size(); ++i) {
    const int route = route_at(sums.warp_token() + static_cast<int>(i) * kWarpSize + lane_index());
    weights[i] = route >= 0 ? products.routing.weight(products.first_token + route, 0) : 0;
  }
#pragma unroll
  for (int i = 0; i < sums.kLaneTokens; ++i) {
    const float weight = from_lane(weights[i / 8], sums.token(i) - sums.warp_token());
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column)
      sums.at(i, column) = weight * round_to<T>(sums.at(i, column));
  }
}

template <typename T, typename Element, int kTokens>
__device__ __forceinline__ void multiply(const Products& products, const Product& product,
                                         int expert, const OutputTile& tile) {
  const Run run{.tokens = tile.tokens,
                .k_blocks = product.k_blocks,
                .length = tile.weight_blocks * product.k_blocks,
                .last_bytes = product.last_bytes};
  const auto row_of = [&](int place) {
    return product.first_row + product.routes_per_row.divide(route_at(place)).quotient;
  };
  const auto block_at = [&](int i) { return product.weight_block<Element>(expert, tile, i); };
  auto loop = start_run<T, Element, kTokens>(run, product.x, row_of, block_at);
  store_sums<T, kTokens>(
      tile, product.out.values, [](int place) { return route_at(place); },
      [&](int i) {
        Sums<kTokens> sums = loop.multiply(run.k_blocks, block_at(i).scale_skews());
        if (!std::is_same_v<Element, Float8> && product.weights[0].has_bias())
          add_biases<T>(product, expert, tile, i, sums);
        if (products.weights_results && !tile.is_gated) apply_weights<T>(products, sums);
        return sums;
      });
  wait_for_all_copies();
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename T, typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    moe_tiled_products(const __grid_constant__ Products products) {
  SharedStorage& shared = SharedStorage::get();
  const SortedRoutes& sorted = products.sorted;
  follow_previous_launch();
  const int row_tiles = uniform(__ldcg(&sorted.schedule->row_tiles));
  const int gate_up_tickets = products.slab == 0 ? row_tiles * products.gate_up.tickets.value() : 0;

#pragma unroll 1
  for (;;) {
    // Claim a ticket. The barrier also ends the last tile's use of the shared memory.
    if (thread_index() == 0)
      shared.ticket = static_cast<int>(atomicAdd(&sorted.schedule->claimed[products.slab], 1));
    __syncthreads();
    const int ticket = uniform(shared.ticket);
    const bool is_gated = ticket < gate_up_tickets;
    const Product& product = is_gated ? products.gate_up : products.down;
    const auto [row_tile, column_tile] =
        product.tickets.divide(is_gated ? ticket : ticket - gate_up_tickets);
    if (row_tile >= row_tiles) return;

    // Look up its routes, and wait for their rows.
    const auto rows =
        std::bit_cast<RowTile>(__ldcg(reinterpret_cast<const int*>(sorted.tiles + row_tile)));
    int route = -1;
    if (thread_index() < kTileRows) {
      route = __ldcg(sorted.routes + row_tile * kTileRows + thread_index());
      shared.routes[thread_index()] = route;
    } else if (thread_index() == kTileRows && !is_gated) {
      while (load_counter(sorted.unfinished + row_tile) > 0) continue;
    }
    const int first_block = column_tile * product.tile_blocks;
    const OutputTile tile{
        .tokens = uniform(__syncthreads_count(static_cast<int>(route >= 0))),
        .weight_blocks =
            is_gated ? 2 : min(product.tile_blocks, weight_blocks(product.width) - first_block),
        .first_block = first_block,
        .width = product.width,
        .is_gated = is_gated};

    // Multiply, and publish a gate-up.
    with_tile_size(tile.tokens, [&, expert = uniform(rows.expert)]<int kTokens>() {
      multiply<T, Element, kTokens>(products, product, expert, tile);
    });
    if (!is_gated) continue;
    store_swiglu<T, std::is_same_v<Element, Float8>>(tile, products.swiglu, products.gate_up.out,
                                                     [](int place) { return route_at(place); });
    __syncthreads();
    if (thread_index() < rows.arrivals_per_block()) count_down(sorted.unfinished + row_tile);
  }
}

}  // namespace

void tiled_products_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
                         const ChunkRows& rows, const Slab& slab, const SlabLaunches& planned,
                         void* stream) {
  const MoeShape& shape = params.shape;
  const auto last_bytes = [&](int columns) {
    return static_cast<int>(shape.weight_bytes((columns - 1) % shape.k_block_columns() + 1));
  };
  const Product gate_up{.x = rows.x,
                        .first_row = rows.first_token,
                        .routes_per_row = params.routing.top_k,
                        .weights = {params.gate, params.up},
                        .rows = shape.width,
                        .out = rows.activated_out,
                        .width = shape.width,
                        .k_blocks = shape.k_blocks(shape.hidden),
                        .last_bytes = last_bytes(shape.hidden),
                        .tickets = Divisor(weight_blocks(shape.width)),
                        .tile_blocks = 1,
                        .first_block = 0,
                        .block_stride = 0};
  const Product down{.x = rows.activated,
                     .first_row = 0,
                     .routes_per_row = Divisor(1),
                     .weights = {params.down, params.down},
                     .rows = shape.hidden,
                     .out = {.values = slab.results},
                     .width = slab.columns,
                     .k_blocks = shape.k_blocks(shape.width),
                     .last_bytes = last_bytes(shape.width),
                     .tickets = Divisor(ceil_div(weight_blocks(slab.columns), planned.run_blocks)),
                     .tile_blocks = planned.run_blocks,
                     .first_block = slab.first_column / kWeightBlock,
                     .block_stride = 1};
  const Products products{.gate_up = gate_up,
                          .down = down,
                          .sorted = sorted,
                          .slab = slab.index,
                          .swiglu = params.swiglu,
                          .routing = params.routing,
                          .first_token = chunk.first_token,
                          .weights_results = shape.is_grouped && params.routing.weights};
  with_expert_types(params, [&]<typename T, typename Element>() {
    launch<moe_tiled_products<T, Element>>(planned.products, stream, products);
  });
}

}  // namespace onepass::by_expert
