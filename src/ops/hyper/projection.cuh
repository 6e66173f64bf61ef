// A strip's part of the projection: all logits, over its 32 columns of each stream.
//
// The weights lie in shared memory as A operands of mma, each split into the sum of two 16-bit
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
    const int row = lane_index() / 4;
    const int first_token = lane_index() % 4 * 2;
#pragma unroll
    for (int e = 0; e < 2 * kLogitTiles; ++e)
      visit(e / 2 * 8 + row, first_token + e % 2,
            products[e / 2][e % 2] + products[e / 2][2 + e % 2]);
    const int token = row;  // On the diagonal.
    if (token / 2 == first_token / 2) visit(kSquaresRow, token, token % 2 == 0 ? gram[0] : gram[1]);
  }
};

template <typename T>
class StripProjection {
 public:
  static constexpr int kSubtiles = kLogitTiles * kStreams;  // Each is 8 rows by one stream.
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

  __device__ void store_subtile(int subtile, Floats weights) const {
    const Vector<T> high = pack<T>(weights);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) weights[i] -= unpack(high)[i];
    const Vector<T> low = pack<T>(weights);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      store_shared(address(subtile, step),
                   uint4{high.words[2 * step], low.words[2 * step], high.words[2 * step + 1],
                         low.words[2 * step + 1]});
    }
  }

  [[nodiscard]] __device__ StripSums multiply(const StreamVectors<T>& x) const {
    StripSums sums;
#pragma unroll
    for (int step = 0; step < 2 * kStreams; ++step) {
      const auto& words = x[step / 2].words;
      const FragmentB tokens{words[step % 2 * 2], words[step % 2 * 2 + 1]};
#pragma unroll
      for (int tile = 0; tile < kLogitTiles; ++tile) {
        mma<T>(sums.products[tile],
               load_shared<T>(address(tile * kStreams + step / 2, step % 2)).words, tokens);
      }
      mma<T>(sums.gram, {tokens[0], 0, tokens[1], 0}, tokens);
    }
    return sums;
  }

 private:
  [[nodiscard]] __device__ SharedAddress address(int subtile, int step) const {
    return memory_ + (2 * subtile + step) * kStepBytes;
  }

  SharedAddress memory_;
};

}  // namespace onepass
