// The parameters and the shared memory of the experts' kernel, products_sm90a.cu.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/float_array.cuh"
#include "ops/matmul/wide_tile_sm90a.cuh"
#include "ops/moe/products_scheduler_sm90a.cuh"

namespace onepass::by_expert {

using persistent::kConsumerWarps;

template <typename Element>
inline constexpr bool kIsMxfp4 = std::is_same_v<Element, Float4Pair>;

// The gate-up or the down product.
struct Product {
  MatmulOperand x;
  int first_row;           // Of x, for the chunk's first route.
  Divisor routes_per_row;  // Of x: k for tokens, and 1 for activations.
  // A tile's halves are the gate and the up, or the down weights twice. The sizes are of each.
  std::array<ExpertWeights, 2> halves;
  int rows;
  int columns;
  int column_tiles;
  int k_blocks;
  bool has_whole_scale_words;  // In MXFP4: each row of scales starts and ends with a word.

  // The halves of column tile c are the weight blocks first_block + c * tile_stride, and
  // half_stride after that. The last tile may reach past the rows.
  int first_block;
  int tile_stride;
  int half_stride;

  [[nodiscard]] __device__ int weight_block(int column_tile, int half) const {
    return first_block + column_tile * tile_stride + half * half_stride;
  }

  // A row of a half. Past the end, the last row stands in for results that are never stored.
  [[nodiscard]] __device__ int weight_row(int column_tile, int half, int row) const {
    return min(weight_block(column_tile, half) * kWeightBlock + row, rows - 1);
  }

  [[nodiscard]] __device__ const uint8_t* row_scales(const WorkTile& tile, int half,
                                                     int row) const {
    return halves[half].row_scales(tile.rows.expert, weight_row(tile.column_tile, half, row));
  }

  [[nodiscard]] __device__ bool has_bias() const { return halves[0].has_bias(); }

  template <typename T>
  [[nodiscard]] __device__ StoredFloat<T> load_bias(const WorkTile& tile, int half, int row) const {
    StoredFloat<T> bias;
    bias.load(halves[half].bias(tile.rows.expert, weight_row(tile.column_tile, half, row)));
    return bias;
  }
};

struct Products {
  std::array<std::array<CUtensorMap, 2>, 2> maps;  // By Work, as is the next, and then by half.
  std::array<Product, 2> each;
  SortedRoutes sorted;
  TicketOrder order;
  SwigluSteps swiglu;
  RowOutput activated;
  Slab slab;

  // For grouped_ffn, whose results are weighted here.
  Routing routing;
  int first_token;
  bool weights_results;

  [[nodiscard]] __device__ const Product& of(Work work) const {
    return each[static_cast<int>(work)];
  }

  [[nodiscard]] __device__ float result_weight(int route) const {
    return route >= 0 ? routing.weight(first_token + route, 0) : 0;
  }
};

// A K block of MXFP4 has 128 columns. The rows of codes have the 64-byte swizzle, which moves the
// vectors of 16 bytes to place (vector ^ row / 2 % 4).
struct Mxfp4Stage {
  static constexpr int kRowBytes = 64;

  std::array<std::byte, 2 * kTileRows * kKBlockBytes> x;  // Two panels.
  std::array<std::array<std::byte, kWeightBlock * kRowBytes>, 2> weights;
};

using Mxfp4Scales = std::array<uint2, 2 * kWeightBlock>;  // See mxfp4_scales.cuh.

template <typename Element>
struct SharedStorage {
  static constexpr int kStages = by_expert::kStages;
  static constexpr bool kGathersRows = true;

  using Stage = std::conditional_t<kIsMxfp4<Element>, Mxfp4Stage, persistent::Stage>;
  using Scales = std::conditional_t<kIsMxfp4<Element>, Mxfp4Scales, persistent::StageScales>;

  std::array<Stage, kStages> stages;
  std::array<persistent::Panel, kIsMxfp4<Element> ? 0 : kConsumerWarps> staging;
  std::array<Scales, kStages> scales;
  std::array<WorkTile, kStages> tiles;  // These two are in a tile's first stage.
  std::array<std::array<int, kTileRows>, kStages> routes;
  std::array<uint64_t, kStages> full;
  std::array<uint64_t, kStages> empty;
  TicketRing tickets;

  __device__ static SharedStorage& get() {
    static_assert(sizeof(SharedStorage) <= kSharedBytes);
    return *dynamic_shared<SharedStorage>();
  }
};

}  // namespace onepass::by_expert
