// hyper_connection for many tokens, on a GPU where no cluster can keep the projection on chip.
//
// A *panel* is 8 strips, whose part of the projection fits the registers of a block. Three kernels
// take a chunk of the tokens:
//
//   hyper_write_panels     writes back, and leaves each panel's sums in the workspace
//   hyper_mix_tiles        adds those up, to the logits of pre and the next write-back's weights
//   hyper_collapse_tokens  reads the new streams again, and collapses and normalises them
//
// A panel is half of a group, so its sum is a term of the pairwise sum that all kernels keep to.
#include <algorithm>
#include <array>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "ops/hyper/read_token.cuh"

namespace onepass {
namespace {

constexpr int kPanelStrips = HyperPanels::kPanelStrips;
constexpr int kMaxPanels = HyperPlan::kMaxGroups * HyperPlan::kGroupStrips / kPanelStrips;
constexpr int kTileSums = HyperPanels::kTileSums;
constexpr int kStages = 3;
static_assert(kTileSums == (kSquaresRow + 1) * kTileTokens);

using TileSums = std::array<float, kTileSums>;  // By row of the projection, and then by token.

// The tiles of one launch of each kernel. The workspace's indices count from the first.
struct Chunk {
  int first_tile;
  int end_tile;
  Divisor panels;
  int panel_blocks;  // They take a panel's tiles in turn.
  TileSums* sums;    // [tile, panel]
  float* logits;     // [token, stream]

  [[nodiscard]] __device__ TileSums& sums_of(int tile, int panel) const {
    return sums[(tile - first_tile) * panels.value() + panel];
  }

  [[nodiscard]] __device__ float& logit_of(int token, int stream) const {
    return logits[(token - first_tile * kTileTokens) * kStreams + stream];
  }
};

// ---- The write-back and the projection ----------------------------------------------------------
//
// A warp copies one token of a tile, so that it reads whole cache lines, and then works on one
// strip of all tokens. A barrier for each tile separates the two. It also completes the strips'
// sums for the tile before.

struct StagedToken {
  std::array<std::array<uint4, kWarpSize>, kWriteRows> rows;
  TokenWeights weights;
  std::array<uint4, 7> padding;  // A quarter of a warp reads 64 bytes of each of two tokens.
};
static_assert(sizeof(StagedToken) % 128 == 64);
static_assert(kPanelStrips == kTileTokens && kPanelStrips * kStripLanes == kWarpSize);

using Stage = std::array<StagedToken, kTileTokens>;
using StripTerms = std::array<TileSums, kPanelStrips>;

struct WriteMemory {
  std::array<Stage, kStages> stages;
  std::array<StripTerms, 2> terms;
};
static_assert(sizeof(WriteMemory) == HyperPanels::kWriteMemoryBytes);

// A strip's part of the projection, in the registers of its warp.
template <typename T>
class ResidentProjection {
 public:
  __device__ ResidentProjection(const HyperParams& params, int strip) {
    std::array<StoredFloatVector<T>, Strip::kSubtiles> stored;
#pragma unroll
    for (int i = 0; i < Strip::kSubtiles; ++i) stored[i] = Strip::load_subtile(params, strip, i);
#pragma unroll
    for (int i = 0; i < Strip::kSubtiles; ++i)
      subtiles_[i] = Strip::split(stored[i].unpack(params.projection.dtype));
  }

  [[nodiscard]] __device__ StripSums multiply(const StreamVectors<T>& x) const {
    return Strip::multiply(
        x, [&](int tile, int step) { return subtiles_[tile * kStreams + step / 2][step % 2]; });
  }

 private:
  using Strip = StripProjection<T>;

  std::array<std::array<FragmentA, 2>, Strip::kSubtiles> subtiles_;
};

// Starts to copy a tile's panel. Whatever lies beyond the tokens or the width becomes zero.
template <typename T>
__device__ void copy_tile(const HyperParams& params, int tile, int panel, Stage& stage) {
  const int token = tile * kTileTokens + warp_index();
  const Coord coord(params, token, (panel * kWarpSize + lane_index()) * kVectorSize);
  StagedToken& staged = stage[warp_index()];
  const auto copy_row = [&](int row, const T* source) {
    copy_async(shared_address(&staged.rows[row][lane_index()]), source + coord.column,
               coord.exists);
  };
#pragma unroll
  for (int i = 0; i < kStreams; ++i) copy_row(i, params.streams.at<const T>(token, i));
  if (!params.weights) return;
  copy_row(kStreams, params.update.at<const T>(token, 0));
  if (const int row = lane_index(); row < kWriteRows) {
    copy_async(shared_address(&staged.weights[row]), weight_row(params, token, row),
               token < params.tokens);
  }
}

// Returns the lane's columns of the new streams, and stores them.
template <typename T>
__device__ StreamVectors<T> write_back(const HyperParams& params, int tile, int strip,
                                       const Stage& stage) {
  const StagedToken& staged = stage[lane_index() / kStripLanes];
  const auto row = [&](int index) {
    return to_vector<T>(
        staged.rows[index][warp_index() * kStripLanes + lane_index() % kStripLanes]);
  };
  const StreamVectors<T> old{row(0), row(1), row(2), row(3)};
  if (!params.weights) return old;

  TokenWeights weights;
#pragma unroll
  for (int i = 0; i < kWriteRows; ++i) weights[i] = load_quad(staged.weights[i].data());
  const StreamVectors<T> x = WriteBack<T>(old, row(kStreams)).new_streams(params, weights);
  const Coord coord = Coord::in_strip(params, tile, strip);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) coord.store(params.new_streams, x[j], j);
  return x;
}

__device__ void add_strips(const StripTerms& terms, int strips, TileSums& sums) {
  if (thread_index() >= kTileSums) return;
  sums[thread_index()] = sum_pairwise<kPanelStrips>(
      [&](int strip) { return strip < strips ? terms[strip][thread_index()] : 0; });
}

template <typename T>
__global__ void __launch_bounds__(kPanelStrips* kWarpSize, 1)
    hyper_write_panels(const __grid_constant__ HyperParams params,
                       const __grid_constant__ Chunk chunk, int strips) {
  WriteMemory& memory = *dynamic_shared<WriteMemory>();
  const auto [in_panel, panel] = chunk.panels.divide(block_index());
  const int first = chunk.first_tile + in_panel;
  const int strip = panel * kPanelStrips + warp_index();
  const ResidentProjection<T> projection(params, strip);
  follow_previous_launch();

  const auto tile_at = [&](int turn) { return first + turn * chunk.panel_blocks; };
  const auto start_copies = [&, panel = panel](int turn) {
    if (tile_at(turn) < chunk.end_tile)
      copy_tile<T>(params, tile_at(turn), panel, memory.stages[turn % kStages]);
    commit_copies();
  };
#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn) start_copies(turn);
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copies(turn + kStages - 1);
    if (turn > 0) {
      add_strips(memory.terms[(turn - 1) % 2], strips - panel * kPanelStrips,
                 chunk.sums_of(tile_at(turn - 1), panel));
    }
    if (tile_at(turn) >= chunk.end_tile) return;

    const auto x = write_back<T>(params, tile_at(turn), strip, memory.stages[turn % kStages]);
    TileSums& own = memory.terms[turn % 2][warp_index()];
    projection.multiply(x).for_each(
        [&](int row, int token, float sum) { own[row * kTileTokens + token] = sum; });
  }
}

// ---- The weights that mix the streams -----------------------------------------------------------

// A block has a tile, and a thread one of its sums. Sinkhorn's rounds then take a lane for each
// token. In the kernel that collapses, they would hold up a whole block for each.
__global__ void __launch_bounds__(HyperPanels::kMixThreads)
    hyper_mix_tiles(const __grid_constant__ HyperParams params,
                    const __grid_constant__ Chunk chunk) {
  __shared__ std::array<float, kTileTokens> inverse_rms;
  __shared__ std::array<std::array<float, kTileTokens>, kMixLogits> logits;
  follow_previous_launch();
  const int tile = chunk.first_tile + block_index();
  if (tile >= chunk.end_tile) return;
  const int row = thread_index() / kTileTokens;
  const int index = thread_index() % kTileTokens;
  const int token = tile * kTileTokens + index;

  const float sum = sum_pairwise<kMaxPanels>([&](int panel) {
    const bool exists = panel < chunk.panels.value() && row <= kSquaresRow;
    return exists ? chunk.sums_of(tile, panel)[thread_index()] : 0;
  });
  const MixFormula::Affine affine = params.mix.affine(min(row, params.logits - 1));
  if (row == kSquaresRow) inverse_rms[index] = params.streams_norm.inverse_rms(sum);
  __syncthreads();
  const float logit = affine.logit(sum, inverse_rms[index]);
  if (row < kStreams) chunk.logit_of(token, row) = logit;
  if (row < kMixLogits) logits[row][index] = logit;
  __syncthreads();
  if (!params.next_weights || row > 0 || token >= params.tokens) return;

  PerStream post;
  StreamMatrix comb;
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    post[j] = MixFormula::post(logits[kStreams + j][index]);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) comb[i][j] = logits[(2 + i) * kStreams + j][index];
  }
  store_quad(params.next_weights.post.at<float>(token, 0), post);
  comb = params.mix.comb(comb);
#pragma unroll
  for (int i = 0; i < kStreams; ++i)
    store_quad(params.next_weights.comb.at<float>(token, i), comb[i]);
}

// ---- The collapse -------------------------------------------------------------------------------

// A block has a token. They go backwards, since the last to be written are still in L2.
template <typename T>
__global__ void __launch_bounds__(HyperLaunchPlan::kMaxReadThreads)
    hyper_collapse_tokens(const __grid_constant__ HyperParams params,
                          const __grid_constant__ HyperPlan plan,
                          const __grid_constant__ Chunk chunk) {
  const TokenRead<T> read(params, plan);
  TokenRead<T>::clear();
  __syncthreads();
  follow_previous_launch();
  const int token = min(chunk.end_tile * kTileTokens, params.tokens) - 1 - block_index();
  if (token < chunk.first_tile * kTileTokens) return;
  read.run_with_logits(token, chunk.logit_of(token, lane_index() % kStreams));
}

}  // namespace

void hyper_panels_cuda(const HyperParams& params, const HyperLaunchPlan& plan,
                       const onepass_context& context) {
  const HyperPlan& kernel_plan = plan;
  const HyperPanels& panels = plan.panels;
  auto* const sums = static_cast<TileSums*>(context.workspace);
  const int tiles = ceil_div(params.tokens, kTileTokens);
  for (int first = 0; first < tiles; first += panels.chunk_tiles) {
    const Chunk chunk{
        .first_tile = first,
        .end_tile = std::min(first + panels.chunk_tiles, tiles),
        .panels = Divisor(panels.count),
        .panel_blocks = panels.panel_blocks,
        .sums = sums,
        .logits = reinterpret_cast<float*>(sums + int64_t{panels.chunk_tiles} * panels.count)};
    with_activation_type(params.dtype, [&]<typename T>() {
      launch<hyper_write_panels<T>>(plan.write, context.stream, params, chunk, plan.strips);
      launch<hyper_mix_tiles>(panels.mix, context.stream, params, chunk);
      launch<hyper_collapse_tokens<T>>(plan.read, context.stream, params, kernel_plan, chunk);
    });
  }
}

}  // namespace onepass
