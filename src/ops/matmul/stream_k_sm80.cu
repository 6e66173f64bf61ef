// The stream-K GEMM, for few tokens. Its time goes into reading the weights once.
//
// The K blocks of all weight blocks are numbered in a row, and each thread block of a token tile
// takes an equal *share* of them. So every multiprocessor reads as much, whatever the shape. A
// block leaves a *part* in the workspace for each weight block that its share touches. The last
// block to arrive at a tile of the output adds the parts in the order of K, and runs the epilogue.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/divisor.h"
#include "device/counters.cuh"
#include "device/launch.cuh"
#include "ops/matmul/epilogue_sm80.cuh"
#include "ops/matmul/main_loop_sm80.cuh"

namespace onepass {
namespace {

using namespace tiled;

struct Schedule {
  Divisor token_tiles;
  Divisor k_blocks;
  Divisor share;
  int length;  // Of all shares of a token tile.

  // The shares that hold the first and the last K block of some adjacent weight blocks.
  [[nodiscard]] __device__ int2 shares_of(int first_block, int blocks) const {
    return {share.divide(first_block * k_blocks.value()).quotient,
            share.divide((first_block + blocks) * k_blocks.value() - 1).quotient};
  }
};

// A token tile's parts. From one to the next, the share or the weight block grows, so their sum is
// a place of the part's own. Each thread reads what the same thread of another block has written.
template <int kTokens>
class Parts {
 public:
  __device__ Parts(void* memory, const Schedule& schedule, int token_tile, int tokens)
      : first_(static_cast<float4*>(memory) + token_tile * kPartQuads + thread_index()),
        stride_(schedule.token_tiles.value() * kPartQuads),
        tokens_(tokens) {}

  __device__ __forceinline__ void store(int share, int block, Sums<kTokens> sums) const {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (has(i)) store_words(address(share + block, i), std::bit_cast<float4>(sums.quad(i)));
    }
  }

  [[nodiscard]] __device__ __forceinline__ Sums<kTokens> add(int2 shares, int block) const {
    constexpr int kAtOnce = 16 / kLaneTokens;
    Sums<kTokens> sums{};
#pragma unroll 1
    for (int first = shares.x; first <= shares.y; first += kAtOnce) {
      std::array<Quad, kAtOnce * kLaneTokens> quads{};
#pragma unroll
      for (int j = 0; j < kAtOnce * kLaneTokens; ++j) {
        const int share = first + j / kLaneTokens;
        if (share <= shares.y && has(j % kLaneTokens))
          quads[j] = std::bit_cast<Quad>(__ldcg(address(share + block, j % kLaneTokens)));
      }
#pragma unroll
      for (int e = 0; e < kAtOnce * kLaneTokens * kLaneColumns; ++e)
        sums.at(e / 4 % kLaneTokens, e % 4) += quads[e / 4][e % 4];
    }
    return sums;
  }

 private:
  static constexpr int kLaneTokens = Sums<kTokens>::kLaneTokens;
  static constexpr int64_t kPartQuads = kLaneTokens * kThreads;
  static_assert(kPartQuads * sizeof(Quad) == part_bytes(kTokens));

  [[nodiscard]] __device__ bool has(int i) const { return Sums<kTokens>::token(i) < tokens_; }

  [[nodiscard]] __device__ float4* address(int place, int i) const {
    return first_ + place * stride_ + i * kThreads;
  }

  float4* first_;
  int64_t stride_;
  int tokens_;
};

template <typename T, typename Element, int kTokens>
__global__ void __launch_bounds__(kThreads, 1)
    matmul_stream_k(const __grid_constant__ Schedule schedule,
                    const __grid_constant__ MatmulParams params, MatmulScratch scratch) {
  constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  constexpr int kColumns = kKBlockBytes / sizeof(Element);  // Of a K block.
  const MatmulShape& shape = params.shape;
  const auto [share, token_tile] = schedule.token_tiles.divide(block_index());
  const int first_token = token_tile * kTokens;
  const auto row_of = [first_token](int token) { return first_token + token; };
  const int start = share * schedule.share.value();
  const Divisor::Result first = schedule.k_blocks.divide(start);
  const Run run{.tokens = min(kTokens, shape.tokens - first_token),
                .k_blocks = schedule.k_blocks.value(),
                .first_k_block = first.remainder,
                .length = min(schedule.share.value(), schedule.length - start),
                .last_bytes = ((shape.k - 1) % kColumns + 1) * int{sizeof(Element)}};
  const Parts<kTokens> parts(scratch.parts, schedule, token_tile, run.tokens);
  follow_previous_launch();

  // ---- The share's parts ----
  auto loop = start_run<T, Element, kTokens>(
      run, params.x, row_of, [&](int i) { return dense_block(params, first.quotient + i); });
  int end_block = first.quotient;
#pragma unroll 1
  for (int done = 0; done < run.length; ++end_block) {
    const int k_blocks = min(run.k_blocks - (done == 0 ? run.first_k_block : 0), run.length - done);
    parts.store(share, end_block, loop.multiply(k_blocks));
    done += k_blocks;
  }
  wait_for_all_copies();

  // ---- Arrival ----
  // Only the share's first and last tile may have parts in others, and a thread arrives at each.
  // Of the tiles that begin in a share, at most one goes on, so it takes that share's counter.
  const bool is_gated = kFp8 && shape.is_gated;
  const int blocks = is_gated ? 2 : 1;
  const int first_column = first.quotient / blocks;
  const int last_column = (end_block - 1) / blocks;
  bool is_early = false;
  __syncthreads();
  if (thread_index() < (first_column < last_column ? 2 : 1)) {
    const int column = thread_index() == 0 ? first_column : last_column;
    const int2 shares = schedule.shares_of(column * blocks, blocks);
    const int counter = shares.x * schedule.token_tiles.value() + token_tile;
    is_early =
        shares.x < shares.y && !arrives_last(scratch.counters + counter, shares.y - shares.x + 1);
  }
  const int begin = first_column + (any_thread(is_early && thread_index() == 0) ? 1 : 0);
  const int end = last_column + (any_thread(is_early && thread_index() == 1) ? 0 : 1);

  // ---- The tiles that are complete ----
#pragma unroll 1
  for (int column = begin; column < end; ++column) {
    const OutputTile tile{.tokens = run.tokens,
                          .weight_blocks = blocks,
                          .first_block = column,
                          .width = shape.width,
                          .is_gated = is_gated,
                          .biased = kFp8 && params.biased ? &params.biased : nullptr};
    store_sums<T, kTokens>(tile, params.out.values, row_of, [&](int i) {
      const int block = column * blocks + i;
      return parts.add(schedule.shares_of(block, 1), block);
    });
    if (is_gated) store_swiglu<T, true>(tile, params.swiglu, params.out, row_of);
  }
}

}  // namespace

void matmul_stream_k_cuda(const MatmulParams& params, const MatmulPlan& plan,
                          const MatmulScratch& scratch, void* stream) {
  const MatmulShape& shape = params.shape;
  const Schedule schedule{.token_tiles = Divisor(plan.token_tiles),
                          .k_blocks = Divisor(shape.k_blocks()),
                          .share = Divisor(plan.share),
                          .length = shape.weight_blocks() * shape.k_blocks()};
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<kFewTokens, kSomeTokens, kMaxTokens>(plan.tile_tokens, [&]<int kTokens>() {
      if (shape.is_fp8) {
        launch<matmul_stream_k<T, Float8, kTokens>>(plan.launch, stream, schedule, params, scratch);
      } else if constexpr (kTokens < kMaxTokens) {
        launch<matmul_stream_k<T, T, kTokens>>(plan.launch, stream, schedule, params, scratch);
      }
    });
  });
}

}  // namespace onepass
