// linear. The time goes into reading the weights, and in a decode step they are the only operand
// that is known early. So under dependent launch a block fills its shared memory with them while
// the previous kernel still runs.
//
// A block has one or two tiles of rows, and all of K. Its warps take the K blocks in turn, each
// through a ring of stages of its own. A warp also normalises and quantises the tokens' columns
// that it needs, so the main loop has no barrier. Every block repeats that work, which for few
// tokens costs less than a launch.
//
//   Barrier         Arrive and wait   Completes when
//   __syncthreads   all warps         each token's inverse RMS is in shared memory, with a norm
//   __syncthreads   all warps         each warp's sums have replaced its first stage
#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>

#include "device/float_array.cuh"
#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "ops/linear/linear.h"
#include "ops/matmul/warp_tile.cuh"

namespace onepass {
namespace {

// What one block works on.
struct Share {
  const Projection* projection;
  int group;
  int first_row;
  int first_token;
  int tokens;

  __device__ Share(const LinearParams& params, const LinearSchedule& schedule, int block_rows) {
    const auto [block, token_block] = schedule.token_blocks.divide(block_index());
    int index = 0;
#pragma unroll
    for (int i = 1; i < ONEPASS_MAX_PROJECTIONS; ++i) {
      if (i < params.count && block >= schedule.parts[i].first_block) index = i;
    }
    projection = &params.projections[index];
    const LinearSchedule::Part& part = schedule.parts[index];
    const auto [own_group, row_block] = part.row_blocks.divide(block - part.first_block);
    group = own_group;
    first_row = row_block * block_rows;
    first_token = token_block * schedule.block_tokens;
    tokens = min(schedule.block_tokens, params.tokens - first_token);
  }
};

__device__ SharedAddress shared_at(int offset) {
  return shared_address(dynamic_shared<char>(offset));
}

// ---- The norm -----------------------------------------------------------------------------------

// A warp takes a token, so the order of its sum does not depend on the block's size.
template <typename T>
__device__ void find_inverse_rms(const LinearParams& params, const Share& share) {
  constexpr int kInFlight = 6;
  constexpr int kWarpColumns = kWarpSize * kVectorSize;
#pragma unroll 1
  for (int token = uniform_warp_index(); token < share.tokens; token += block_size() / kWarpSize) {
    const T* row = params.x.row<const T>(share.first_token + token, share.group);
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
    dynamic_shared<float>()[token] = params.norm.formula.inverse_rms(sum_lanes<kWarpSize>(squares));
  }
  __syncthreads();
}

template <typename Prefetch>
__device__ void prefetch_norm_weight(const LinearParams& params, Prefetch prefetch) {
  constexpr int kSectorFloats = 8;
#pragma unroll 1
  for (int i = thread_index() * kSectorFloats; i < params.k; i += block_size() * kSectorFloats)
    prefetch(params.norm.weight.from(i).data);
}

// ---- A warp's tokens ----------------------------------------------------------------------------

// Turn t of warp w is the K block t * kMaxWarps + w.
template <typename Element>
struct KBlocks {
  static constexpr int kColumns = kWarpTileRowBytes / sizeof(Element);
  static constexpr int kTurnColumns = LinearLayout::kMaxWarps * kColumns;

  __device__ static int first_column() { return uniform_warp_index() * kColumns; }
};

// An *item* is one token's columns of one K block, in the weights' type. The warp's buffer holds a
// *batch* of them: all tokens, for as many turns as fit. With one token that is usually all turns,
// so that no lane idles and no load follows another. A lane has 16 columns of an item in each pass.
template <typename T, typename Element, LinearLayout kLayout>
class WarpTokens {
 public:
  __device__ WarpTokens(const LinearParams& params, const Share& share)
      : params_(params),
        buffer_(shared_at(kLayout.items_offset(uniform_warp_index()))),
        token_bits_(kLayout.token_tiles > 1 ? std::countr_zero<unsigned>(kItems)
                                            : std::bit_width<unsigned>(share.tokens - 1)) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // Items beyond the tokens repeat the last, and their results are never stored.
      tokens_[pass] = min(item_of(pass) & token_mask(), share.tokens - 1);
      rows_[pass] = params.x.row<const T>(share.first_token + tokens_[pass], share.group);
    }
  }

  [[nodiscard]] __device__ int batch_turns() const { return kItems >> token_bits_; }

  // Starts the loads of the batch whose first K block starts at `first_column`.
  __device__ void load(int first_column) {
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int column = column_of(first_column, i / 2) + i % 2 * kVectorSize;
      loaded_[i / 2][i % 2] = column < params_.k ? load_vector(rows_[i / 2] + column) : Vector<T>{};
    }
  }

  // Normalises and converts that batch, into the buffer.
  __device__ void prepare(int first_column) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass > 0 && !any_lane(column_of(first_column, pass) < params_.k)) break;
      std::array vectors = loaded_[pass];
      if (params_.norm) normalize(vectors, tokens_[pass], column_of(first_column, pass));
      store_item(buffer_ + item_of(pass) * LinearLayout::kItemBytes, vectors);
    }
    __syncwarp();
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
  static constexpr int kItems = kLayout.items();
  static constexpr int kLanes = KBlocks<Element>::kColumns / (2 * kVectorSize);  // Of an item.
  static constexpr int kPasses = ceil_div(kItems * kLanes, kWarpSize);

  __device__ static int part() { return lane_index() % kLanes; }

  // Where a pass has lanes to spare, they repeat the others' work.
  __device__ static int item_of(int pass) {
    return (pass * kWarpSize + lane_index()) / kLanes % kItems;
  }

  [[nodiscard]] __device__ int token_mask() const { return (1 << token_bits_) - 1; }

  [[nodiscard]] __device__ int column_of(int first_column, int pass) const {
    return first_column + (item_of(pass) >> token_bits_) * KBlocks<Element>::kTurnColumns +
           part() * 2 * kVectorSize;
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
        load_float_vectors<T>(std::array{weights_from(column), weights_from(column + kVectorSize)});
    const float factor = dynamic_shared<float>()[token];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Vector<T> normalized =
          normalize_vector(vectors[i], params_.norm.formula, factor, weights[i]);
      if (column + i * kVectorSize < params_.k) vectors[i] = normalized;
    }
  }

  __device__ void store_item(SharedAddress item, const std::array<Vector<T>, 2>& vectors) const {
    const SharedAddress own = item + part() * 2 * kVectorSize * sizeof(Element);
    const std::array values{unpack(vectors[0]), unpack(vectors[1])};
    if constexpr (std::is_same_v<Element, Float8>) {
      const GroupScale scaling =
          params_.fp8.scale_for(reduce_lanes<kLanes>(largest_magnitude(values), max_or_nan));
      store_shared(own, std::bit_cast<uint4>(quantize_e4m3(values, scaling)));
      if (part() == 0) store_shared(item + kWarpTileRowBytes, uint2{bits_of(scaling.scale), 0});
    } else if constexpr (std::is_same_v<Element, float>) {
      if (kItems * kLanes < kWarpSize && lane_index() >= kItems * kLanes) return;
      const auto quads = std::bit_cast<std::array<uint4, 4>>(values);
#pragma unroll
      for (int i = 0; i < 4; ++i) store_shared(own + 16 * i, quads[i]);
    } else {
      store_shared(own, vectors[0]);
      store_shared(own + 16, vectors[1]);
    }
  }

  const LinearParams& params_;
  SharedAddress buffer_;
  int token_bits_;  // A turn has 2^token_bits items.
  std::array<int, kPasses> tokens_;
  std::array<const T*, kPasses> rows_;
  std::array<std::array<Vector<T>, 2>, kPasses> loaded_;
};

// ---- A warp's weights ---------------------------------------------------------------------------

template <typename Element, LinearLayout kLayout>
class WeightRing {
 public:
  __device__ WeightRing(const LinearParams& params, const Share& share)
      : source_(share.projection->weight.at<const Element>(share.group, share.first_row) +
                    KBlocks<Element>::first_column(),
                share.projection->weight.strides[1] * int64_t{sizeof(Element)}),
        scale_(share.projection->scales.at<const float>(share.group, share.first_row / kWeightBlock,
                                                        uniform_warp_index())),
        scale_stride_(share.projection->scales.strides[2] * LinearLayout::kMaxWarps),
        tiles_(shared_at(kLayout.stage_offset(0, uniform_warp_index()))),
        scales_(shared_at(kLayout.scales_offset(uniform_warp_index()))),
        rows_(share.projection->rows - share.first_row),
        columns_left_(params.k - KBlocks<Element>::first_column()) {}

  // Starts to copy the next turn's K block. It is a group of copies, even past the last one.
  __device__ void copy_next(int slot) {
    if (columns_left_ > 0) {
      const bool has_columns =
          TileSource::first_byte() / static_cast<int>(sizeof(Element)) < columns_left_;
      source_.copy_to<kLayout.row_tiles>(tile(slot, 0), has_columns ? rows_ : 0);
      if (std::is_same_v<Element, Float8> && lane_index() == 0)
        copy_word_async(scales_ + slot * sizeof(float), scale_);
    }
    commit_copies();
    source_.own += kTurnBytes;
    scale_ += scale_stride_;
    columns_left_ -= KBlocks<Element>::kTurnColumns;
  }

  // Brings the K blocks of the turns after those into L2, a line to a lane.
  __device__ void prefetch(int turns) const {
    const int row = lane_index() % 8 * 4;
    if (row >= kLayout.rows() || row + TileSource::first_row() >= rows_) return;
    const std::byte* line = source_.own - TileSource::first_byte() + row / 4 * source_.four_rows;
#pragma unroll 1
    for (int turn = 0; turn < turns && turn * KBlocks<Element>::kTurnColumns < columns_left_;
         ++turn)
      prefetch_to_l2(line + turn * kTurnBytes);
  }

  [[nodiscard]] __device__ SharedAddress tile(int slot, int tile) const {
    return tiles_ + slot * kLayout.slot_bytes() + tile * kWarpTileBytes;
  }

  [[nodiscard]] __device__ float scale(int slot) const {
    return float_of(load_shared_word(scales_ + slot * sizeof(float)));
  }

 private:
  static constexpr int kTurnBytes = LinearLayout::kMaxWarps * kWarpTileRowBytes;

  TileSource source_;
  const float* scale_;
  int64_t scale_stride_;
  SharedAddress tiles_;
  SharedAddress scales_;
  int rows_;
  int columns_left_;
};

// ---- The main loop ------------------------------------------------------------------------------

template <LinearLayout kLayout>
using Sums = std::array<std::array<FragmentC, kLayout.token_tiles>, kLayout.row_tiles>;

template <typename T, typename Element, LinearLayout kLayout>
__device__ void multiply_turn(Sums<kLayout>& sums, const WeightRing<Element, kLayout>& ring,
                              int slot, const WarpTokens<T, Element, kLayout>& tokens, int turn) {
  constexpr bool kFp8 = std::is_same_v<Element, Float8>;
#pragma unroll
  for (int row_tile = 0; row_tile < kLayout.row_tiles; ++row_tile) {
    const TileWeights weights = load_tile(ring.tile(slot, row_tile));
#pragma unroll
    for (int tile = 0; tile < kLayout.token_tiles; ++tile) {
      // The tensor cores truncate their sums, so each K block starts from zero.
      FragmentC product{};
      multiply_tile<Element>(product, weights, tokens.tile(turn, tile));
      FragmentC& own = sums[row_tile][tile];
      if constexpr (kFp8) {
        const auto [first, second] = tokens.scales(turn, tile);
        const float scale = ring.scale(slot);
#pragma unroll
        for (int e = 0; e < 4; ++e)
          own[e] = fmaf(product[e], (e % 2 == 0 ? first : second) * scale, own[e]);
      } else {
        add_to(own, product);
      }
    }
  }
}

template <typename T, typename Element, LinearLayout kLayout>
__device__ void multiply(Sums<kLayout>& sums, const LinearParams& params, const Share& share,
                         int prefetched_turns) {
  constexpr int kTurnColumns = KBlocks<Element>::kTurnColumns;
  WeightRing<Element, kLayout> ring(params, share);
#pragma unroll 1
  for (int slot = 0; prefetched_turns >= 0 && slot < kLayout.stages(); ++slot) ring.copy_next(slot);
  ring.prefetch(abs(prefetched_turns));
  if (params.norm) prefetch_norm_weight(params, prefetch_to_l2);
  WarpTokens<T, Element, kLayout> tokens(params, share);
  int column = KBlocks<Element>::first_column();
  follow_previous_launch();

  tokens.load(column);
#pragma unroll 1
  for (int slot = 0; prefetched_turns < 0 && slot < kLayout.stages(); ++slot) ring.copy_next(slot);
  if (params.norm) {
    prefetch_norm_weight(params, prefetch_to_l1);
    find_inverse_rms<T>(params, share);
  }
  int slot = 0;
#pragma unroll 1
  while (column < params.k) {
    tokens.prepare(column);
    if (const int next = column + tokens.batch_turns() * kTurnColumns; next < params.k)
      tokens.load(next);
#pragma unroll 1
    for (int turn = 0; turn < tokens.batch_turns() && column < params.k; ++turn) {
      wait_for_copies<kLayout.stages() - 1>();
      __syncwarp();
      multiply_turn(sums, ring, slot, tokens, turn);
      __syncwarp();
      ring.copy_next(slot);
      slot = slot + 1 < kLayout.stages() ? slot + 1 : 0;
      column += kTurnColumns;
    }
  }
}

// ---- The epilogue -------------------------------------------------------------------------------

// Adds the warps' sums in order. In shared memory they are indexed by token, and then by row.
template <typename T, LinearLayout kLayout>
__device__ void store_sums(const Projection& projection, const Share& share,
                           const Sums<kLayout>& sums) {
  constexpr int kRows = kLayout.rows();
  static_assert(kLayout.items() * sizeof(float) <= kWarpTileRowBytes);
  const auto sums_of = [](int warp) {
    return dynamic_shared<float>(kLayout.stage_offset(0, warp));
  };
  float* own = sums_of(warp_index()) + lane_index() % 4 * 2 * kRows + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kLayout.row_tiles * kLayout.token_tiles * 4; ++i) {
    const int row_tile = i / 4 / kLayout.token_tiles;
    const int tile = i / 4 % kLayout.token_tiles;
    own[(tile * 8 + i % 2) * kRows + row_tile * kWarpTileRows + i % 4 / 2 * 8] =
        sums[row_tile][tile][i % 4];
  }
  __syncthreads();
  const int row = share.first_row + thread_index() % kRows;
  if (row >= projection.rows) return;
#pragma unroll 1
  for (int i = thread_index(); i < share.tokens * kRows; i += block_size()) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < LinearLayout::kMaxWarps; ++warp)
      sum += warp * kWarpSize < block_size() ? sums_of(warp)[i] : 0;
    projection.store<T>(share.first_token + not_negative(i) / kRows, share.group, row, sum);
  }
}

// ---- The kernel ---------------------------------------------------------------------------------

template <typename T, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(LinearLayout::kMaxWarps* kWarpSize, kTokenTiles == 1 ? 3 : 2)
    linear_few_tokens(const __grid_constant__ LinearSchedule schedule,
                      const __grid_constant__ LinearParams params) {
  constexpr LinearLayout kLayout{kRowTiles, kTokenTiles};
  const Share share(params, schedule, kLayout.rows());
  const Projection& projection = *share.projection;
  Sums<kLayout> sums{};
  if (projection.weight_dtype == kDtypeOf<T>) {
    multiply<T, T, kLayout>(sums, params, share, schedule.prefetched_turns);
  } else if (projection.weight_dtype == ONEPASS_FLOAT32) {
    multiply<T, float, kLayout>(sums, params, share, schedule.prefetched_turns);
  } else if constexpr (kLayout.items() <= LinearSchedule::kMaxFp8BlockTokens) {
    multiply<T, Float8, kLayout>(sums, params, share, schedule.prefetched_turns);
  }
  store_sums<T, kLayout>(projection, share, sums);
}

}  // namespace

void linear_cuda(const LinearParams& params, const LinearPlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<1, 2>(plan.layout.row_tiles, [&]<int kRowTiles>() {
      with_constant<1, 2, 4>(plan.layout.token_tiles, [&]<int kTokenTiles>() {
        launch<linear_few_tokens<T, kRowTiles, kTokenTiles>>(plan.launch, stream, plan.schedule,
                                                             params);
      });
    });
  });
}

}  // namespace onepass
