// The write-back, the collapse and the norm, on one lane's 8 columns of a token. All kernels use
// these functions, and so give the same bits.
#pragma once

#include <array>

#include "device/float_array.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/hyper/hyper_connection.h"

namespace onepass {

inline constexpr int kTileTokens = HyperPlan::kTileTokens;
inline constexpr int kStripLanes = HyperPlan::kStripColumns / kVectorSize;
static_assert(kStripLanes == HyperLaunchPlan::kStripLanes);

template <typename T>
using StreamVectors = std::array<Vector<T>, kStreams>;

// A lane's token and first column. Out of bounds, it loads zeros and stores nothing.
struct Coord {
  int token;
  int column;
  bool exists;

  __device__ Coord(const HyperParams& params, int token, int column)
      : token(token),
        column(column),
        exists(token >= 0 && token < params.tokens && column < params.width) {}

  // A warp has one strip of all tokens of a tile.
  __device__ static Coord in_strip(const HyperParams& params, int tile, int strip) {
    return {params, tile * kTileTokens + lane_index() / kStripLanes, column_in(strip)};
  }

  __device__ static int column_in(int strip) {
    return strip * HyperPlan::kStripColumns + lane_index() % kStripLanes * kVectorSize;
  }

  template <typename T>
  [[nodiscard]] __device__ Vector<T> load(const Strided& tensor, int stream = 0) const {
    return exists ? load_vector(tensor.at<const T>(token, stream) + column) : Vector<T>{};
  }

  template <typename T>
  [[nodiscard]] __device__ StreamVectors<T> load_streams(const Strided& streams) const {
    return {load<T>(streams, 0), load<T>(streams, 1), load<T>(streams, 2), load<T>(streams, 3)};
  }

  template <typename T>
  __device__ void store(const Strided& tensor, const Vector<T>& values, int stream = 0) const {
    if (exists) store_vector(tensor.at<T>(token, stream) + column, values);
  }
};

// A token's write-back has a row of values and a row of weights for each stream and the update.
inline constexpr int kWriteRows = kStreams + 1;

using TokenWeights = std::array<PerStream, kWriteRows>;

__device__ inline const float* weight_row(const HyperParams& params, int token, int row) {
  return row < kStreams ? params.weights.comb.at<const float>(token, row)
                        : params.weights.post.at<const float>(token, 0);
}

__device__ inline PerStream load_weight_row(const HyperParams& params, int token, int row) {
  if (!params.weights || token >= params.tokens) return {};
  return load_quad(weight_row(params, token, row));
}

// What each row is multiplied by for one new stream.
using StreamWeights = std::array<float, kWriteRows>;

__device__ inline StreamWeights load_stream_weights(const HyperParams& params, int token,
                                                    int stream) {
  if (!params.weights || token >= params.tokens) return {};
  const auto comb = [&](int row) {
    return params.weights.comb.at<const float>(token, row)[stream];
  };
  return {comb(0), comb(1), comb(2), comb(3),
          params.weights.post.at<const float>(token, 0)[stream]};
}

template <typename T>
class WriteBack {
 public:
  __device__ WriteBack(const HyperParams& params, const Coord& coord)
      : streams_(coord.load_streams<T>(params.streams)),
        update_(params.weights ? coord.load<T>(params.update) : Vector<T>{}) {}

  __device__ WriteBack(const StreamVectors<T>& streams, const Vector<T>& update)
      : streams_(streams), update_(update) {}

  [[nodiscard]] __device__ Vector<T> new_stream(const StreamWeights& weights) const {
    Vector<T> x;
#pragma unroll
    for (int word = 0; word < kVectorSize / 2; ++word) x.words[word] = pair(weights, word);
    return x;
  }

  // Returns the new streams, which are the old ones in a call without the write-back.
  [[nodiscard]] __device__ StreamVectors<T> new_streams(const HyperParams& params,
                                                        const TokenWeights& weights) const {
    if (!params.weights) return streams_;
    StreamVectors<T> x;
#pragma unroll
    for (int word = 0; word < kVectorSize / 2; ++word) {
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        x[j].words[word] =
            pair({weights[0][j], weights[1][j], weights[2][j], weights[3][j], weights[4][j]}, word);
      }
    }
    return x;
  }

 private:
  [[nodiscard]] __device__ uint32_t pair(const StreamWeights& weights, int word) const {
    return pack_pair<T>(sum(weights, 2 * word), sum(weights, 2 * word + 1));
  }

  [[nodiscard]] __device__ float sum(const StreamWeights& weights, int column) const {
    float sum = weights[kStreams] * unpack(update_)[column];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) sum = fmaf(weights[i], unpack(streams_[i])[column], sum);
    return sum;
  }

  StreamVectors<T> streams_;
  Vector<T> update_;
};

template <typename T>
__device__ Vector<T> collapse(const StreamVectors<T>& x, const PerStream& pre) {
  Floats sums{};
#pragma unroll
  for (int e = 0; e < kStreams * kVectorSize; ++e) {
    const int stream = e / kVectorSize;
    sums[e % kVectorSize] =
        fmaf(pre[stream], unpack(x[stream])[e % kVectorSize], sums[e % kVectorSize]);
  }
  return pack<T>(sums);
}

template <typename T>
__device__ float squares_of_strip(const Vector<T>& h) {
  return sum_lanes<kStripLanes>(sum_of_squares(unpack(h)));
}

template <typename T>
__device__ Vector<T> normalize(const HyperParams& params, const Vector<T>& h, float inverse_rms,
                               const Floats& weights) {
  return params.norm_weight ? normalize_vector(h, params.out_norm, inverse_rms, weights) : h;
}

__device__ inline float add(float a, float b) { return a + b; }

__device__ inline Quad add(const Quad& a, const Quad& b) {
  return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
}

// Adds terms in the order that all kernels keep: neighbours, then neighbouring pairs, and so on.
// Strips and groups beyond the width count as zeros.
template <int kCount, typename Term>
__device__ auto sum_pairwise(Term term) {
  std::array<decltype(term(0)), kCount> terms;
#pragma unroll
  for (int i = 0; i < kCount; ++i) terms[i] = term(i);
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * distance) terms[i] = add(terms[i], terms[i + distance]);
  }
  return terms[0];
}

}  // namespace onepass
