// The tiled FP8 GEMM, for many tokens. Its time goes into the tensor cores, and into widening the
// codes where those do not take them.
//
// A thread block multiplies 128 tokens by a run of weight blocks, over all of K. The order of the
// blocks covers all columns for one *band* of tokens before the next band. So those that run
// together share a few tiles of each operand, which even a small L2 holds.
#include <cstdint>

#include "device/launch.cuh"
#include "ops/matmul/epilogue_sm80.cuh"
#include "ops/matmul/main_loop_sm80.cuh"

namespace onepass {
namespace {

using namespace tiled;

constexpr int kBand = 8;  // In token tiles.

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    matmul_tiled(const __grid_constant__ MatmulParams params, int token_tiles, int column_tiles,
                 int run_blocks) {
  const MatmulShape& shape = params.shape;
  const int band = block_index() / (kBand * column_tiles);
  const int in_band = block_index() - band * kBand * column_tiles;
  const int band_tiles = min(kBand, token_tiles - band * kBand);
  const int column_tile = in_band / band_tiles;
  const int first_token = (band * kBand + in_band % band_tiles) * kMaxTokens;
  const int first_block = column_tile * run_blocks;
  const auto row_of = [first_token](int token) { return first_token + token; };
  const OutputTile tile{.tokens = min(int{kMaxTokens}, shape.tokens - first_token),
                        .weight_blocks = min(run_blocks, shape.weight_blocks() - first_block),
                        .first_block = shape.is_gated ? column_tile : first_block,
                        .width = shape.width,
                        .is_gated = shape.is_gated,
                        .biased = params.biased ? &params.biased : nullptr};
  const Run run{.tokens = tile.tokens,
                .k_blocks = shape.k_blocks(),
                .length = tile.weight_blocks * shape.k_blocks()};
  follow_previous_launch();

  auto loop = start_run<T, Float8, kMaxTokens>(
      run, params.x, row_of, [&](int i) { return dense_block(params, first_block + i); });
  store_sums<T, kMaxTokens>(tile, params.out.values, row_of,
                            [&](int) { return loop.multiply(run.k_blocks); });
  wait_for_all_copies();
  if (tile.is_gated) store_swiglu<T, true>(tile, params.swiglu, params.out, row_of);
}

}  // namespace

void matmul_tiled_cuda(const MatmulParams& params, const MatmulPlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<matmul_tiled<T>>(plan.launch, stream, params, plan.token_tiles, plan.column_tiles,
                            plan.run_blocks);
  });
}

}  // namespace onepass
