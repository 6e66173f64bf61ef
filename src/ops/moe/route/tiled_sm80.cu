// The router for many tokens on GPUs without wgmma: a GEMM, and then the choice of routes.
//
// A block of the GEMM multiplies 128 tokens by 96 experts over a part of the hidden size, and
// leaves its sums in the workspace. In the second kernel, a warp adds up a token's sums in order
// and chooses its routes.
//
// The GEMM has one barrier for each K block. It publishes that block's stage, and frees the one
// before.
#include <algorithm>
#include <array>
#include <cstddef>

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/swizzle.cuh"
#include "ops/moe/route/selection.cuh"

namespace onepass::route_tiles {
namespace {

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowBytes = 2 * kKBlockColumns;
constexpr int kStageBytes = (kTokens + kExperts) * kRowBytes;
constexpr int kStages = 3;
static_assert(kStages * kStageBytes == kSharedBytes);

// A warp has a quarter of the tokens and half of the experts.
constexpr int kWarpTokens = kTokens / (kWarps / 2);
constexpr int kWarpExperts = kExperts / 2;
using Sums = std::array<std::array<FragmentC, kWarpExperts / 8>, kWarpTokens / 16>;

// The tokens of one launch of each kernel.
struct Chunk {
  Divisor splits;
  Divisor expert_tiles;
  int first_token;
  int end_token;
  float* sums;  // [token, split, expert of the tiles]

  [[nodiscard]] __device__ float* row(int token, int split) const {
    return sums +
           ((token - first_token) * splits.value() + split) * expert_tiles.value() * kExperts;
  }
};

// ---- The product --------------------------------------------------------------------------------

// Starts to copy a K block of kRows rows. Whatever lies beyond the matrix becomes zero.
template <typename T, int kRows>
__device__ void copy_rows(SharedAddress tile, const Rows& matrix, int first_row, int end_row,
                          int k_block, int hidden) {
  constexpr int kRowThreads = kKBlockColumns / kVectorSize;
  const int own_column = thread_index() % kRowThreads * kVectorSize;
  const int column = k_block * kKBlockColumns + own_column;
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kRowThreads) {
    const int row = first + thread_index() / kRowThreads;
    copy_async(tile + swizzled_offset<kRows>(row, own_column),
               matrix.row<const T, true>(first_row + row) + column,
               first_row + row < end_row && column < hidden);
  }
}

// `token` and `expert` are the warp's first in the stage.
template <typename T>
__device__ void multiply_stage(Sums& sums, SharedAddress stage, int token, int expert) {
#pragma unroll
  for (int column = 0; column < kKBlockColumns; column += 16) {
    std::array<FragmentA, kWarpTokens / 16> x;
#pragma unroll
    for (int i = 0; i < kWarpTokens / 16; ++i)
      x[i] = load_fragment_a(stage + blocks_down<kTokens>(token + 16 * i, column));
#pragma unroll
    for (int j = 0; j < kWarpExperts / 8; j += 2) {
      const FragmentA weights = load_fragment_a(stage + kTokens * kRowBytes +
                                                blocks_across<kExperts>(expert + 8 * j, column));
#pragma unroll
      for (int i = 0; i < kWarpTokens / 16; ++i) {
        mma<T>(sums[i][j], x[i], {weights[0], weights[1]});
        mma<T>(sums[i][j + 1], x[i], {weights[2], weights[3]});
      }
    }
  }
}

// `token` and `expert` are the warp's first in the call.
__device__ void store_sums(const Sums& sums, const Chunk& chunk, int token, int expert, int split) {
#pragma unroll
  for (int i = 0; i < kWarpTokens / 8; ++i) {
    const int own_token = token + 8 * i + lane_index() / 4;
    if (own_token >= chunk.end_token) break;
    float* const first = chunk.row(own_token, split) + expert + lane_index() % 4 * 2;
#pragma unroll
    for (int j = 0; j < kWarpExperts / 8; ++j) {
      const FragmentC& fragment = sums[i / 2][j];
      store_words(first + 8 * j, float2{fragment[i % 2 * 2], fragment[i % 2 * 2 + 1]});
    }
  }
}

// The blocks that have the same tokens and columns are adjacent, and so share them in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    route_multiply_tiles(const __grid_constant__ RouteParams params,
                         const __grid_constant__ Chunk chunk) {
  const RouteShape& shape = params.shape;
  const auto [rest, expert_tile] = chunk.expert_tiles.divide(block_index());
  const auto [token_tile, split] = chunk.splits.divide(rest);
  const int first_token = chunk.first_token + token_tile * kTokens;
  const int first_expert = expert_tile * kExperts;
  const int k_blocks = ceil_div(shape.hidden, kKBlockColumns);
  const int first_k_block = chunk.splits.divide(split * k_blocks).quotient;
  const int turns = chunk.splits.divide((split + 1) * k_blocks).quotient - first_k_block;
  follow_previous_launch();
  if (first_token >= chunk.end_token) return;

  const auto stage_of = [](int turn) {
    return shared_address(dynamic_shared<std::byte>(turn % kStages * kStageBytes));
  };
  const auto start_copies = [&](int turn) {
    if (turn < turns) {
      copy_rows<T, kTokens>(stage_of(turn), params.x, first_token, chunk.end_token,
                            first_k_block + turn, shape.hidden);
      copy_rows<T, kExperts>(stage_of(turn) + kTokens * kRowBytes, params.weight, first_expert,
                             shape.experts, first_k_block + turn, shape.hidden);
    }
    commit_copies();
  };
  // Each of a multiprocessor's four schedulers gets a warp from either half of the experts.
  const int token = warp_index() % (kWarps / 2) * kWarpTokens;
  const int expert = warp_index() / (kWarps / 2) * kWarpExperts;
  Sums sums{};
#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn) start_copies(turn);
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copies(turn + kStages - 1);
    if (first_expert + expert < shape.experts)
      multiply_stage<T>(sums, stage_of(turn), token, expert);
  }
  store_sums(sums, chunk, first_token + token, first_expert + expert, split);
}

// ---- The routes ---------------------------------------------------------------------------------

template <typename T, int kOwn>
__global__ void __launch_bounds__(kThreads)
    route_select_tokens(const __grid_constant__ RouteParams params,
                        const __grid_constant__ Chunk chunk) {
  constexpr int kQuads = ceil_div(kOwn, 4);  // A lane has one in each 128 experts.
  const auto first_expert = [](int quad) { return 4 * (quad * kWarpSize + lane_index()); };
  __shared__ Biases<kOwn> biases;
  __shared__ std::array<SelectionMemory<kOwn>, kWarps> selections;
  follow_previous_launch();
  const int warp = uniform_warp_index();
  const int token = chunk.first_token + block_index() * kWarps + warp;
  biases.template load<T, kThreads>(params, thread_index());
  __syncthreads();
  if (token >= chunk.end_token) return;

  std::array<Quad, kQuads> sums{};
#pragma unroll 2
  for (int split = 0; split < chunk.splits.value(); ++split) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const bool exists = first_expert(i) < params.shape.experts;
      add_to(sums[i], exists ? load_quad(chunk.row(token, split) + first_expert(i)) : Quad{});
    }
  }
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    if (const int expert = first_expert(i); expert < kOwn * kWarpSize)
      store_quad(&selections[warp].row[expert],
                 to_scores<T>(params, biases, token, expert, sums[i]));
  }
  Selection<kOwn>(params, biases, selections[warp]).route(token);
}

}  // namespace
}  // namespace onepass::route_tiles

void onepass::route_tiled_cuda(const RouteParams& params, const RoutePlan& plan,
                               const onepass_context& context) {
  using namespace route_tiles;
  const RouteShape& shape = params.shape;
  for (int first = 0; first < shape.tokens; first += plan.chunk_tokens) {
    const Chunk chunk{.splits = Divisor(plan.splits),
                      .expert_tiles = Divisor(plan.expert_tiles),
                      .first_token = first,
                      .end_token = std::min(first + plan.chunk_tokens, shape.tokens),
                      .sums = static_cast<float*>(context.workspace)};
    with_activation_type(params.dtype, [&]<typename T>() {
      launch<route_multiply_tiles<T>>(plan.launch, context.stream, params, chunk);
      with_constant<9, 17, 32>(lane_experts(shape.experts), [&]<int kOwn>() {
        launch<route_select_tokens<T, kOwn>>(plan.select, context.stream, params, chunk);
      });
    });
  }
}
