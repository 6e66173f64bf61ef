// linear with up to 32 tokens to a block, on a GPU where linear_split_k cannot run. See
// product.cuh.
//
// A block's warps have the parts of K, as in linear_few_tokens. Preparing so many tokens in every
// block would take longer than its weights do. So a first kernel prepares them once, and leaves
// them in the workspace in the layout of mma's operands. The second loads those from L2 straight
// into registers.
//
//   Barrier                  Completes when
//   prepare: __syncthreads   with a norm: each token's inverse RMS is in shared memory
//   product: __syncthreads   each warp's sums have replaced its first stage
#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>

#include "device/launch.cuh"
#include "ops/linear/product.cuh"

namespace onepass {
namespace {

constexpr int kThreads = LinearLayout::kWarps * kWarpSize;

// The items of 8 tokens for one K block.
struct PreparedTile {
  std::array<std::array<uint4, kWarpSize>, 2> fragments;  // Each has two steps, by lane.
  std::array<float2, 4> scales;                           // In FP8, by pair of tokens.
};
static_assert(sizeof(PreparedTile) == LinearPreparation::kTileBytes);

struct Workspace {
  std::array<PreparedTile*, LinearPreparation::kTypes> of_type;  // [group, tile, K block]

  template <typename Element>
  [[nodiscard]] __device__ PreparedTile* tile(const LinearParams& params, int group, int token,
                                              int column) const {
    constexpr int kColumns = KBlocks<Element>::kColumns;
    const int64_t row = int64_t{group} * ceil_div(params.tokens, 8) + token / 8;
    return of_type[LinearPreparation::type_of(sizeof(Element))] +
           (row * ceil_div(params.k, kColumns) + column / kColumns);
  }
};

// ---- The tokens ---------------------------------------------------------------------------------

// A block prepares one turn of 8 tokens, and a warp one K block of it.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    linear_prepare_tokens(const __grid_constant__ LinearSchedule schedule,
                          const __grid_constant__ LinearParams params,
                          const __grid_constant__ Workspace workspace) {
  constexpr LinearLayout kLayout = LinearPreparation::kLayout;
  const LinearShare share(params, schedule, kLayout, block_index(), uniform_warp_index());
  const int turn = share.block_row;
  follow_previous_launch();
  with_weight_type<T>(*share.projection, [&]<typename Element>() {
    const int column =
        turn * KBlocks<Element>::kTurnColumns + share.part * KBlocks<Element>::kColumns;
    TokenItems<T, Element, kLayout> items(params, share);
    items.load(column);
    if (params.norm) {
      prefetch_norm_weight(params, prefetch_to_l1);
      if (share.part < share.tokens) find_inverse_rms<T>(params, share, share.part);
      __syncthreads();
    }
    if (column >= params.k) return;
    items.prepare(column);

    PreparedTile& tile = *workspace.tile<Element>(params, share.group, share.first_token, column);
    const auto halves = std::bit_cast<std::array<uint4, 2>>(items.tile(0, 0));
#pragma unroll
    for (int i = 0; i < 2; ++i) store_words(&tile.fragments[i][lane_index()], halves[i]);
    if (std::is_same_v<Element, Float8> && lane_index() < 4)
      tile.scales[lane_index()] = std::bit_cast<float2>(items.scales(0, 0));
  });
}

// ---- The product --------------------------------------------------------------------------------

// A warp's items for one turn, in registers. Tiles beyond the tokens repeat the last.
template <typename Element, int kTiles>
class PreparedItems {
 public:
  __device__ PreparedItems(const LinearParams& params, const LinearShare& share,
                           const Workspace& workspace, int column) {
    const PreparedTile* first =
        workspace.tile<Element>(params, share.group, share.first_token, column);
    const int k_blocks = ceil_div(params.k, KBlocks<Element>::kColumns);
    const auto tile_at = [&](int tile) {
      return first + min(tile, (share.tokens - 1) / 8) * k_blocks;
    };
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      fragments_[i] = {tile_at(i)->fragments[0][lane_index()],
                       tile_at(i)->fragments[1][lane_index()]};
    if constexpr (std::is_same_v<Element, Float8>)
      scales_ = tile_at(lane_index() / 4)->scales[lane_index() % 4];
  }

  [[nodiscard]] __device__ TileTokens tile(int /*turn*/, int tile) const {
    return std::bit_cast<TileTokens>(fragments_[tile]);
  }

  [[nodiscard]] __device__ std::array<float, 2> scales(int /*turn*/, int tile) const {
    const int holder = 4 * tile + lane_index() % 4;
    return {from_lane(scales_.x, holder), from_lane(scales_.y, holder)};
  }

 private:
  std::array<std::array<uint4, 2>, kTiles> fragments_;
  float2 scales_{};  // Lane i has those of tokens 2 i and 2 i + 1.
};

template <typename T, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, kTokenTiles > 2 ? 1 : 2)
    linear_prepared(const __grid_constant__ LinearSchedule schedule,
                    const __grid_constant__ LinearParams params,
                    const __grid_constant__ Workspace workspace) {
  constexpr LinearLayout kLayout = LinearLayout::prepared(kTokenTiles);
  const LinearShare share(params, schedule, kLayout, block_index(), uniform_warp_index());
  LinearSums<kLayout> sums{};
  with_weight_type<T>(*share.projection, [&]<typename Element>() {
    WeightRing<Element, kLayout> ring(params, share);
#pragma unroll 1
    for (int slot = 0; slot < kLayout.stages; ++slot) ring.copy_next(slot);
    follow_previous_launch();
    int column = share.part * KBlocks<Element>::kColumns;
#pragma unroll 1
    for (int turn = 0; column < params.k; ++turn, column += KBlocks<Element>::kTurnColumns) {
      const PreparedItems<Element, kTokenTiles> items(params, share, workspace, column);
      multiply_turn(sums, ring, turn % kLayout.stages, items, turn);
    }
  });
  add_warps<T, kLayout>(share, sums);
}

}  // namespace

void linear_prepared_cuda(const LinearParams& params, const LinearPlan& plan,
                          const onepass_context& context) {
  const LinearPreparation& preparation = plan.preparation;
  Workspace workspace{};
  for (size_t type = 0; type < workspace.of_type.size(); ++type) {
    workspace.of_type[type] =
        static_cast<PreparedTile*>(context.workspace) + preparation.first_tiles[type];
  }
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<linear_prepare_tokens<T>>(preparation.launch, context.stream, preparation.schedule,
                                     params, workspace);
    with_constant<1, 2, LinearLayout::kMostPreparedTiles>(
        plan.layout.token_tiles, [&]<int kTokenTiles>() {
          launch<linear_prepared<T, kTokenTiles>>(plan.launch, context.stream, plan.schedule,
                                                  params, workspace);
        });
  });
}

}  // namespace onepass
