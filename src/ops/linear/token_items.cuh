// The tokens of linear on their way into shared memory, where they are normalised and converted.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>

#include "device/float_array.cuh"
#include "device/fp8_quantize.cuh"
#include "ops/linear/linear.h"
#include "ops/matmul/warp_tile.cuh"

namespace onepass {

// What a block works on, and the part of K and the first row that are this warp's.
struct LinearShare {
  const Projection* projection;
  int group;
  int block_row;
  int end_row;
  int warp_row;
  int first_token;
  int tokens;
  int part;

  // `index` counts the blocks, or the clusters.
  __device__ LinearShare(const LinearParams& params, const LinearSchedule& schedule,
                         LinearLayout layout, int index, int part)
      : part(part) {
    const auto [block, token_block] = schedule.token_blocks.divide(index);
    int own = 0;
#pragma unroll
    for (int i = 1; i < ONEPASS_MAX_PROJECTIONS; ++i) {
      if (i < params.count && block >= schedule.blocks[i].first) own = i;
    }
    projection = &params.projections[own];
    const auto [own_group, row_block] =
        schedule.blocks[own].in_group.divide(block - schedule.blocks[own].first);
    group = own_group;
    block_row = row_block * schedule.blocks[own].rows;
    end_row = min(block_row + schedule.blocks[own].rows, projection->rows);
    warp_row = block_row + (layout.is_cluster() ? uniform_warp_index() * layout.warp_rows() : 0);
    first_token = token_block * layout.tokens();
    tokens = min(layout.tokens(), params.tokens - first_token);
  }
};

__device__ inline SharedAddress shared_at(int offset) {
  return shared_address(dynamic_shared<char>(offset));
}

template <typename Element>
struct KBlocks {
  static constexpr int kColumns = kWarpTileRowBytes / sizeof(Element);
  static constexpr int kTurnColumns = LinearLayout::kParts * kColumns;
};

// ---- The norm -----------------------------------------------------------------------------------

// Where a block keeps each token's.
__device__ inline float& inverse_rms_of(int token) { return dynamic_shared<float>()[token]; }

// A whole warp takes a token, so that the order of the sum is always the same.
template <typename T>
__device__ float find_inverse_rms(const LinearParams& params, const T* row) {
  constexpr int kInFlight = 6;
  constexpr int kWarpColumns = kWarpSize * kVectorSize;
  float squares = 0;
#pragma unroll 1
  for (int first = 0; first < params.k; first += kInFlight * kWarpColumns) {
    std::array<Vector<T>, kInFlight> vectors{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = first + i * kWarpColumns + lane_index() * kVectorSize;
      if (column < params.k) vectors[i] = load_vector(row + column);
    }
#pragma unroll
    for (const Vector<T>& vector : vectors) squares += sum_of_squares(unpack(vector));
  }
  return params.norm.formula.inverse_rms(sum_lanes<kWarpSize>(squares));
}

template <typename T>
__device__ void find_inverse_rms(const LinearParams& params, const LinearShare& share, int token) {
  const float inverse_rms =
      find_inverse_rms(params, params.x.row<const T>(share.first_token + token, share.group));
  if (lane_index() == 0) inverse_rms_of(token) = inverse_rms;
}

template <typename Prefetch>
__device__ void prefetch_norm_weight(const LinearParams& params, Prefetch prefetch) {
  constexpr int kSectorFloats = 8;
#pragma unroll 1
  for (int i = thread_index() * kSectorFloats; i < params.k; i += block_size() * kSectorFloats)
    prefetch(params.norm.weight.from(i).data);
}

// ---- The items ----------------------------------------------------------------------------------

// An *item* is one token's columns of one K block, in the weights' type. The warps that have the
// same part of K are a *team*, whose buffer holds a *batch* of items: all tokens, for as many turns
// as fit. That is usually all turns, so that no load follows another. In each pass over a batch, a
// thread has two vectors of an item, half of it apart.
template <typename T, typename Element, LinearLayout kLayout>
class TokenItems {
 public:
  __device__ TokenItems(const LinearParams& params, const LinearShare& share)
      : params_(params),
        buffer_(shared_at(kLayout.items_offset(uniform_warp_index()))),
        token_bits_(kLayout.is_cluster() ? std::countr_zero<unsigned>(kLayout.tokens())
                                         : std::bit_width<unsigned>(share.tokens - 1)) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      // Items beyond the tokens repeat the last, and their results are never stored.
      tokens_[i] = min(item_of(i) & token_mask(), share.tokens - 1);
      rows_[i] = params.x.row<const T>(share.first_token + tokens_[i], share.group);
    }
  }

  __device__ static void synchronize() { kLayout.is_cluster() ? __syncthreads() : __syncwarp(); }

  [[nodiscard]] __device__ int batch_turns() const { return kItems >> token_bits_; }

  // Starts the loads of the batch whose first K block starts at `first_column`.
  __device__ void load(int first_column) {
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int column = column_of(first_column, i / 2) + i % 2 * kHalf;
      loaded_[i / 2][i % 2] =
          column < params_.k ? load_vector(rows_[i / 2 % kOwnTokens] + column) : Vector<T>{};
    }
  }

  // Normalises and converts that batch, into the buffer.
  __device__ void prepare(int first_column) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = column_of(first_column, pass);
      if (pass > 0 && !any_lane(column < params_.k)) break;
      std::array vectors = loaded_[pass];
      if (params_.norm) normalize(vectors, tokens_[pass % kOwnTokens], column);
      store_item(buffer_ + item_of(pass) * LinearLayout::kItemBytes, vectors);
    }
    synchronize();
  }

  [[nodiscard]] __device__ TileTokens tile(int turn, int tile) const {
    return load_tile_tokens(item_at(turn, tile * 8 + lane_index() % 8));
  }

  // In FP8, the scales of the two tokens that are in this lane's sums.
  [[nodiscard]] __device__ std::array<float, 2> scales(int turn, int tile) const {
    const auto of = [&](int token) {
      return float_of(load_shared_word(item_at(turn, token) + kWarpTileRowBytes));
    };
    return {of(tile * 8 + lane_index() % 4 * 2), of(tile * 8 + lane_index() % 4 * 2 + 1)};
  }

 private:
  static constexpr int kHalf = KBlocks<Element>::kColumns / 2;
  static constexpr int kLanes = kHalf / kVectorSize;  // Of an item.
  static constexpr int kTeam = (kLayout.is_cluster() ? LinearLayout::kWarps : 1) * kWarpSize;
  static constexpr int kPassItems = kTeam / kLanes;
  static constexpr int kItems = std::min(kLayout.items(), 4 * kPassItems);
  static constexpr int kPasses = ceil_div(kItems, kPassItems);
  static constexpr int kOwnTokens = ceil_div(kLayout.tokens(), kPassItems);

  __device__ static int own_column() { return lane_index() % kLanes * kVectorSize; }

  // Where a pass has threads to spare, they repeat the others' loads.
  __device__ static int item_of(int pass) {
    return (pass * kPassItems + thread_index() % kTeam / kLanes) % kItems;
  }

  [[nodiscard]] __device__ int token_mask() const { return (1 << token_bits_) - 1; }

  [[nodiscard]] __device__ int column_of(int first_column, int pass) const {
    return first_column + (item_of(pass) >> token_bits_) * KBlocks<Element>::kTurnColumns +
           own_column();
  }

  [[nodiscard]] __device__ SharedAddress item_at(int turn, int token) const {
    return buffer_ + ((turn << token_bits_) + (token & token_mask())) * LinearLayout::kItemBytes;
  }

  // Columns beyond K stay zero, whatever the factor and the weights.
  __device__ void normalize(std::array<Vector<T>, 2>& vectors, int token, int column) const {
    const auto weights_from = [&](int first) {
      return params_.norm.weight.from(min(first, params_.k - kVectorSize));
    };
    const std::array weights =
        load_float_vectors<T>(std::array{weights_from(column), weights_from(column + kHalf)});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Vector<T> normalized =
          normalize_vector(vectors[i], params_.norm.formula, inverse_rms_of(token), weights[i]);
      if (column + i * kHalf < params_.k) vectors[i] = normalized;
    }
  }

  __device__ void store_item(SharedAddress item, const std::array<Vector<T>, 2>& vectors) const {
    constexpr int kHalfBytes = kWarpTileRowBytes / 2;
    const SharedAddress own = item + own_column() * sizeof(Element);
    const std::array values{unpack(vectors[0]), unpack(vectors[1])};
    if constexpr (std::is_same_v<Element, Float8>) {
      const GroupScale scaling =
          params_.fp8.scale_for(reduce_lanes<kLanes>(largest_magnitude(values), max_or_nan));
      const auto [low, high] = quantize_e4m3(values, scaling);
      store_shared(own, low);
      store_shared(own + kHalfBytes, high);
      if (own_column() == 0)
        store_shared(item + kWarpTileRowBytes, uint2{bits_of(scaling.scale), 0});
    } else if constexpr (std::is_same_v<Element, float>) {
      if (kItems < kPassItems && lane_index() >= kItems * kLanes) return;
      const auto quads = std::bit_cast<std::array<uint4, 4>>(values);
#pragma unroll
      for (int i = 0; i < 4; ++i) store_shared(own + i / 2 * kHalfBytes + i % 2 * 16, quads[i]);
    } else {
      store_shared(own, vectors[0]);
      store_shared(own + kHalfBytes, vectors[1]);
    }
  }

  const LinearParams& params_;
  SharedAddress buffer_;
  int token_bits_;  // A turn has 2^token_bits items.
  std::array<int, kOwnTokens> tokens_;
  std::array<const T*, kOwnTokens> rows_;
  std::array<std::array<Vector<T>, 2>, kPasses> loaded_;
};

}  // namespace onepass
