// A strip's part of the projection: all logits, over its 32 columns of each stream.
//
// The weights are kept as A operands of mma, each split into the sum of two 16-bit
// values: the top half of a fragment has the high parts of 8 rows, and the bottom half their low
// parts. Tokens are the columns of the B operand, so a lane's 8 values of a token are two K steps.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/mma.cuh"
#include "ops/hyper/columns.cuh"

namespace onepass {

inline constexpr int kLogitTiles = kMixLogits / 8;

// The streams' sum of squares goes with the projection's sums, as one more row.
inline constexpr int kSquaresRow = kMixLogits;

struct StripSums {
  std::array<FragmentC, kLogitTiles> products{};
  FragmentC gram{};  // The tokens' Gram matrix, whose diagonal is their sums of squares.

  // Calls visit(row, token of the tile, sum) for what this lane holds.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int tile = 0; tile < kLogitTiles; ++tile) for_each_product(tile, products[tile], visit);
    for_each_square(gram, visit);
  }

  template <typename Visit>
  __device__ static void for_each_product(int tile, const FragmentC& product, Visit visit) {
#pragma unroll
    for (int e = 0; e < 2; ++e)
      visit(tile * 8 + lane_index() / 4, lane_index() % 4 * 2 + e, product[e] + product[2 + e]);
  }

  template <typename Visit>
  __device__ static void for_each_square(const FragmentC& gram, Visit visit) {
    const int token = lane_index() / 4;  // On the diagonal.
    if (token / 2 == lane_index() % 4)
      visit(kSquaresRow, token, token % 2 == 0 ? gram[0] : gram[1]);
  }
};

template <typename T>
class StripProjection {
 public:
  static constexpr int kSubtiles = kLogitTiles * kStreams;  // Each is 8 rows by one stream.
  static constexpr int kSteps = 2 * kStreams;
  static constexpr int kStepBytes = kWarpSize * sizeof(FragmentA);
  static constexpr int kBytes = kSubtiles * 2 * kStepBytes;
  static_assert(kBytes == HyperLaunchPlan::kStripProjectionBytes);

  __device__ explicit StripProjection(SharedAddress memory)
      : memory_(memory + lane_index() * sizeof(FragmentA)) {}

  __device__ static StoredFloatVector<T> load_subtile(const HyperParams& params, int strip,
                                                      int subtile) {
    const int row = subtile / kStreams * 8 + lane_index() / 4;
    const int column = Coord::column_in(strip);
    StoredFloatVector<T> weights;
    if (row < params.logits && column < params.width) {
      weights.load(params.projection.from(row * params.projection_stride +
                                          (subtile % kStreams * params.width + column)));
    }
    return weights;
  }

  // Turns a lane's 8 weights of a subtile into its operands for that stream's two steps.
  __device__ static std::array<FragmentA, 2> split(Floats weights) {
    const Vector<T> high = pack<T>(weights);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) weights[i] -= unpack(high)[i];
    const Vector<T> low = pack<T>(weights);
    return {{{high.words[0], low.words[0], high.words[1], low.words[1]},
             {high.words[2], low.words[2], high.words[3], low.words[3]}}};
  }

  __device__ void store_subtile(int subtile, const Floats& weights) const {
    const std::array<FragmentA, 2> steps = split(weights);
#pragma unroll
    for (int step = 0; step < 2; ++step)
      store_shared(address(2 * subtile + step), Vector<T>{steps[step]});
  }

  [[nodiscard]] __device__ FragmentA operand(int tile, int step) const {
    return load_shared<T>(address(tile * kSteps + step)).words;
  }

  [[nodiscard]] __device__ StripSums multiply(const StreamVectors<T>& x) const {
    return multiply(x, [&](int tile, int step) { return operand(tile, step); });
  }

  // The same for weights that are kept anywhere.
  template <typename Operand>
  [[nodiscard]] __device__ static StripSums multiply(const StreamVectors<T>& x, Operand operand) {
    StripSums sums;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < kLogitTiles; ++tile)
        mma<T>(sums.products[tile], operand(tile, step), tokens_of(x, step));
      add_gram(sums.gram, x, step);
    }
    return sums;
  }

  // The same in parts, for warps that divide it.
  [[nodiscard]] __device__ FragmentC multiply_rows(int tile, const StreamVectors<T>& x) const {
    FragmentC product{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      mma<T>(product, operand(tile, step), tokens_of(x, step));
    return product;
  }

  [[nodiscard]] __device__ static FragmentC multiply_gram(const StreamVectors<T>& x) {
    FragmentC gram{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) add_gram(gram, x, step);
    return gram;
  }

 private:
  __device__ static FragmentB tokens_of(const StreamVectors<T>& x, int step) {
    return {x[step / 2].words[step % 2 * 2], x[step / 2].words[step % 2 * 2 + 1]};
  }

  __device__ static void add_gram(FragmentC& gram, const StreamVectors<T>& x, int step) {
    const FragmentB tokens = tokens_of(x, step);
    mma<T>(gram, {tokens[0], 0, tokens[1], 0}, tokens);
  }

  [[nodiscard]] __device__ SharedAddress address(int operand) const {
    return memory_ + operand * kStepBytes;
  }

  SharedAddress memory_;
};

}  // namespace onepass
