// The product of linear, which all of its kernels share.
//
// The time goes into reading the weights, and in a decode step they are the only operand that is
// known early. So under dependent launch a block fills its shared memory with them while the
// previous kernel still runs.
//
// K is cut into *K blocks* of 128 bytes of weights, which are dealt out to 8 *parts* in *turns*. A
// warp multiplies one or two tiles of rows over one part, through a ring of stages of its own. The
// kernels differ in where a row's 8 warps are, but all add the parts in order, to the same bits.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "device/dependent_launch.cuh"
#include "ops/linear/token_items.cuh"
#include "ops/matmul/block_scales.cuh"

namespace onepass {

template <typename Element, LinearLayout kLayout>
class WeightRing {
 public:
  __device__ WeightRing(const LinearParams& params, const LinearShare& share)
      : source_(share.projection->weight.at<const Element>(share.group, share.warp_row) +
                    share.part * KBlocks<Element>::kColumns,
                share.projection->weight.strides[1] * int64_t{sizeof(Element)}),
        source_scales_(share.projection->scales_of(share.group, share.warp_row)),
        tiles_(shared_at(kLayout.stage_offset(0, uniform_warp_index()))),
        scales_(shared_at(LinearLayout::scales_offset(uniform_warp_index()))),
        rows_(share.end_row - share.warp_row),
        columns_left_(rows_ > 0 ? params.k - share.part * KBlocks<Element>::kColumns : 0) {
    source_scales_.first = source_scales_.address(share.part);
    source_scales_.step *= LinearLayout::kParts;
    if (has_narrow_scales() && lane_index() * KBlocks<Element>::kTurnColumns < columns_left_)
      prefetch_to_l2(source_scales_.address(lane_index()));
  }

  // Starts to copy the next turn's K block. It is a group of copies, even past the last one.
  __device__ void copy_next(int slot) {
    if (columns_left_ > 0) {
      const int own_column = TileSource::first_byte() / static_cast<int>(sizeof(Element));
      source_.copy_to<kLayout.row_tiles>(tile(slot, 0), own_column < columns_left_ ? rows_ : 0);
      if (std::is_same_v<Element, Float8> && !has_narrow_scales()) {
        const void* scale = next_scale();
        if (lane_index() == 0) copy_word_async(scales_ + slot * sizeof(float), scale);
      }
      source_.own += LinearLayout::kTurnBytes;
      columns_left_ -= KBlocks<Element>::kTurnColumns;
    }
    commit_copies();
  }

  [[nodiscard]] __device__ SharedAddress tile(int slot, int tile) const {
    return tiles_ + slot * kLayout.slot_bytes() + tile * kWarpTileBytes;
  }

  // Once for each turn. A narrow scale is loaded only now, since copy_next() would have to wait
  // for it before it could start the ring's other copies.
  [[nodiscard]] __device__ float take_scale(int slot) {
    if (!has_narrow_scales()) return float_of(load_shared_word(scales_ + slot * sizeof(float)));
    return rows_ > 0 ? load_narrow_scale(next_scale(), source_scales_.dtype) : 0;
  }

 private:
  [[nodiscard]] __device__ bool has_narrow_scales() const {
    return std::is_same_v<Element, Float8> && is_narrow(source_scales_.dtype);
  }

  __device__ const void* next_scale() {
    return std::exchange(source_scales_.first, source_scales_.address(1));
  }

  TileSource source_;
  ScaleRow source_scales_;  // By turn, from the next one to be read.
  SharedAddress tiles_;
  SharedAddress scales_;
  int rows_;
  int columns_left_;
};

template <LinearLayout kLayout>
using LinearSums = std::array<std::array<FragmentC, kLayout.token_tiles>, kLayout.row_tiles>;

template <typename Element, LinearLayout kLayout, typename Items>
__device__ void multiply_turn(LinearSums<kLayout>& sums, WeightRing<Element, kLayout>& ring,
                              int slot, const Items& items, int turn) {
  constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  wait_for_copies<kLayout.stages - 1>();
  __syncwarp();
  std::array<TileWeights, kLayout.row_tiles> weights;
#pragma unroll
  for (int row_tile = 0; row_tile < kLayout.row_tiles; ++row_tile)
    weights[row_tile] = load_tile(ring.tile(slot, row_tile));
  const float scale = kFp8 ? ring.take_scale(slot) : 1;
  TileTokens tokens = items.tile(turn, 0);
  __syncwarp();
  ring.copy_next(slot);

#pragma unroll
  for (int tile = 0; tile < kLayout.token_tiles; ++tile) {
    if (tile > 0) tokens = items.tile(turn, tile);
    const auto [first, second] = kFp8 ? items.scales(turn, tile) : std::array<float, 2>{};
#pragma unroll
    for (int row_tile = 0; row_tile < kLayout.row_tiles; ++row_tile) {
      const FragmentC product = multiply_tile<Element>(weights[row_tile], tokens);
      FragmentC& own = sums[row_tile][tile];
#pragma unroll
      for (int e = 0; e < 4; ++e)
        own[e] = kFp8 ? fmaf(product[e], (e % 2 == 0 ? first : second) * scale, own[e])
                      : own[e] + product[e];
    }
  }
}

// The main loop. With a norm, all threads call find_norms(), which leaves each token's inverse RMS
// in shared memory.
template <typename T, typename Element, LinearLayout kLayout, typename FindNorms>
__device__ void multiply_part(LinearSums<kLayout>& sums, const LinearParams& params,
                              const LinearShare& share, FindNorms find_norms) {
  WeightRing<Element, kLayout> ring(params, share);
#pragma unroll 1
  for (int slot = 0; slot < kLayout.stages; ++slot) ring.copy_next(slot);
  if (params.norm) prefetch_norm_weight(params, prefetch_to_l2);
  TokenItems<T, Element, kLayout> items(params, share);
  int column = share.part * KBlocks<Element>::kColumns;
  follow_previous_launch();

  items.load(column);
  if (params.norm) {
    prefetch_norm_weight(params, prefetch_to_l1);
    find_norms();
  }
  int slot = 0;
#pragma unroll 1
  while (column < params.k) {
    items.prepare(column);
    const int next = column + items.batch_turns() * KBlocks<Element>::kTurnColumns;
    // Many tokens' sums leave no registers for the next batch.
    if (!kLayout.is_cluster() && next < params.k) items.load(next);
#pragma unroll 1
    for (int turn = 0; column < min(next, params.k); ++turn) {
      multiply_turn(sums, ring, slot, items, turn);
      slot = slot + 1 < kLayout.stages ? slot + 1 : 0;
      column += KBlocks<Element>::kTurnColumns;
    }
    if (kLayout.is_cluster() && next < params.k) items.load(next);
    items.synchronize();
  }
}

// Calls body<Element>(), with the type of a projection's weights.
template <typename T, typename Body>
__device__ void with_weight_type(const Projection& projection, Body body) {
  if (projection.weight_dtype == kDtypeOf<T>) {
    body.template operator()<T>();
  } else if (projection.is_fp8()) {
    body.template operator()<Float8>();
  } else {
    body.template operator()<float>();
  }
}

// Returns this warp's sums. Beyond the rows and the tokens, they may be anything.
template <typename T, LinearLayout kLayout, typename FindNorms>
__device__ LinearSums<kLayout> multiply_part(const LinearParams& params, const LinearShare& share,
                                             FindNorms find_norms) {
  LinearSums<kLayout> sums{};
  with_weight_type<T>(*share.projection, [&]<typename Element>() {
    multiply_part<T, Element, kLayout>(sums, params, share, find_norms);
  });
  return sums;
}

// Stores a warp's sums in shared memory, by token and then by row.
template <LinearLayout kLayout>
__device__ void store_part(float* first, int token_pitch, const LinearSums<kLayout>& sums) {
  float* own = first + lane_index() % 4 * 2 * token_pitch + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kLayout.row_tiles * kLayout.token_tiles * 4; ++i) {
    const int row_tile = i / 4 / kLayout.token_tiles;
    const int tile = i / 4 % kLayout.token_tiles;
    own[(tile * 8 + i % 2) * token_pitch + row_tile * kWarpTileRows + i % 4 / 2 * 8] =
        sums[row_tile][tile][i % 4];
  }
}

// The epilogue of a block whose warps have the parts. Each warp's sums replace its first stage.
template <typename T, LinearLayout kLayout>
__device__ void add_warps(const LinearShare& share, const LinearSums<kLayout>& sums) {
  constexpr int kRows = kLayout.rows();
  static_assert(sizeof(float) * kLayout.tokens() * kRows <= kLayout.row_tiles * kWarpTileBytes);
  const int warps = block_size() / kWarpSize;
  const auto sums_of = [](int part) {
    return dynamic_shared<float>(kLayout.stage_offset(0, part));
  };
  store_part<kLayout>(sums_of(share.part), kRows, sums);
  __syncthreads();
  const int row = share.block_row + thread_index() % kRows;
  if (row >= share.end_row) return;
#pragma unroll 1
  for (int i = thread_index(); i < share.tokens * kRows; i += block_size()) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < LinearLayout::kParts; ++part)
      sum += part < warps ? sums_of(part)[i] : 0;
    share.projection->output(share.group)
        .store<T>(share.first_token + not_negative(i) / kRows, row, std::array{sum});
  }
}

}  // namespace onepass
