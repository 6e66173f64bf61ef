// RMS norm, RoPE and quantisation of a new token's head, in registers, 16 channels to a lane.
#pragma once

#include <cstddef>

#include "device/float_array.cuh"
#include "device/pairs.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/rope.h"
#include "ops/attention/common/dequantize.cuh"
#include "ops/attention/gqa/gqa.h"

namespace onepass {

inline constexpr int kChunkChannels = 2 * kVectorSize;

// The factor that a KV head's scores take from its key scales. Where the scales vary by channel it
// is the largest, and the queries take each channel's ratio to it. The whole warp calls this
// together.
__device__ inline float score_factor(const GqaParams& params, int kv_head) {
  const ChannelScales& scales = params.cache.k_scale;
  if (scales.channel_stride == 0) return scales.at(kv_head, 0);
  float largest = 0;
#pragma unroll 1
  for (int channel = lane_index(); channel < params.attention.sizes.key; channel += kWarpSize)
    largest = fmaxf(largest, fabsf(scales.at(kv_head, channel)));
  return max_lanes<kWarpSize>(largest);
}

// A lane's *chunk* of each of kCount heads: two vectors that together hold 8 whole rotary pairs.
// Past the rotary width, and in a value, the vectors are simply adjacent. Past the head's end, and
// without a load, they are zeros. Loading and computing are separate calls, so that the loads can
// overlap.
template <typename T, int kSize, int kCount = 1>
class HeadChunks {
 public:
  static constexpr int kLanes = kSize / kChunkChannels;  // That hold one head.

  __device__ void choose_channels(const GqaParams& params, bool is_value) {
    const RotaryTables& tables = params.rotary;
    rotates_ = first_pair() < tables.pairs && !is_value;
    const bool split = rotates_ && !tables.interleaved;
    channels_[0] = first_pair() * (split ? 1 : 2);
    channels_[1] = channels_[0] + (split ? tables.pairs : kVectorSize);
    vectors_ = {};
  }

  __device__ void load(const GqaParams& params, const std::array<const T*, kCount>& heads) {
    for_each_in_head(
        params, [&](int i, int channel, Vector<T>& x) { x = load_vector(heads[i] + channel); });
  }

  // There is a table row for each head, or one for all of them. rotate() takes the same kRows.
  template <int kRows = kCount>
  __device__ void load_angles(const RotaryTables& tables,
                              const std::array<int, size_t{kRows}>& rows) {
    if (!rotates_) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto row = static_cast<uint32_t>(rows[i]);  // Cheaper to multiply.
      cos_[i].load(
          {tables.cos.from(row * tables.cos_stride + first_pair()).data, tables.cos.dtype});
      sin_[i].load(
          {tables.sin.from(row * tables.sin_stride + first_pair()).data, tables.cos.dtype});
    }
  }

  // The whole warp calls this together, but its lanes' heads may differ in `weight`, or have none.
  __device__ void normalize(const GqaParams& params, FloatArray weight) {
    std::array<float, kCount> inverse_rms;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto& [low, high] = vectors_[i];
      inverse_rms[i] = params.norm.inverse_rms(
          sum_lanes<kLanes>(sum_of_squares(unpack(low), sum_of_squares(unpack(high)))));
    }
    if (!weight) return;
    if constexpr (kCount > 1) {
      // Several heads do not fit in registers as floats. The compiler unpacks them anew only if
      // they seem to have changed, here by a sign bit that is 0.
      for_each([&](int i, int /*channel*/, Vector<T>& x) {
#pragma unroll
        for (uint32_t& word : x.words) word ^= bits_of(inverse_rms[i]) >> 31;
      });
    }
    Floats weights;
    for_each_in_head(params, [&](int i, int channel, Vector<T>& x) {
      if (i == 0) weights = load_float_vectors<T>(std::array{weight.from(channel)})[0];
      transform(x, [&](float value, int e) {
        return params.norm.normalize(value, inverse_rms[i], weights[e]);
      });
    });
  }

  template <int kRows = kCount>
  __device__ void rotate(const RotaryTables& tables) {
    if (!rotates_) return;
    if (tables.interleaved) permute_pairs</*kSeparate=*/true>();
    if constexpr (kRows < kCount) {
      rotate_by<kRows>(tables.cos.dtype);
    } else if (tables.cos.dtype == ONEPASS_FLOAT32) {
      rotate_by<kRows>(ONEPASS_FLOAT32);
    } else {
      rotate_by<kRows>(kDtypeOf<T>);
    }
    if (tables.interleaved) permute_pairs</*kSeparate=*/false>();
  }

  // For a query: multiplies each channel by the ratio of its key scale to score_factor().
  __device__ void fold_key_scales(const GqaParams& params, int kv_head, float factor) {
    const ChannelScales& scales = params.cache.k_scale;
    if (scales.channel_stride == 0 || factor == 0) return;
    const float inverse = reciprocal_approx(factor);
    Floats ratios;
    for_each_in_head(params, [&](int i, int channel, Vector<T>& x) {
      transform(x, [&](float value, int e) {
        if (i == 0) ratios[e] = scales.at(kv_head, channel + e) * inverse;
        return value * ratios[e];
      });
    });
  }

  // Replaces bfloat16 by the bits of float16, and returns each head's Float16Scale. The whole warp
  // calls this together.
  __device__ std::array<float, kCount> convert_to_float16() {
    std::array<float, kCount> scales;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      std::array values{unpack(vectors_[i][0]), unpack(vectors_[i][1])};
      float largest = 0;
#pragma unroll
      for (int e = 0; e < kChunkChannels; ++e)
        largest = fmaxf(largest, fabsf(values[e % 2][e / 2]));
      const Float16Scale scale(max_lanes<kLanes>(largest));
      scales[i] = scale.value();
#pragma unroll
      for (int e = 0; e < kChunkChannels; ++e) values[e % 2][e / 2] *= scale.inverse();
      vectors_[i] = {{{pack<Float16>(values[0]).words}, {pack<Float16>(values[1]).words}}};
    }
    return scales;
  }

  // Calls store(byte, words) for each vector in the form that a cache row has, and for the zeros
  // that follow the head. `which` is the head's place among the kCount.
  template <bool kQuantized, typename Store>
  __device__ void encode(const GqaParams& params, Operand operand, int kv_head, Store store,
                         int which = 0) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kQuantized) {
        store(channels_[i], quantize(params, operand, kv_head, channels_[i], vectors_[which][i]));
      } else {
        const auto& words = vectors_[which][i].words;
        store(2 * channels_[i], uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }

  // Calls body(which head, channel, vector) for all vectors.
  template <typename Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int e = 0; e < 2 * kCount; ++e)
      body(e % kCount, channels_[e / kCount], vectors_[e % kCount][e / kCount]);
  }

 private:
  using Chunk = std::array<Vector<T>, 2>;

  __device__ static int first_pair() { return thread_index() % kLanes * kVectorSize; }

  template <typename Body>
  __device__ void for_each_in_head(const GqaParams& params, Body body) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (channels_[half] >= params.attention.sizes.key) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) body(i, channels_[half], vectors_[i][half]);
    }
  }

  // The first of each pair is in the first vector.
  template <int kRows>
  __device__ void rotate_by(onepass_dtype table_dtype) {
    Floats cos;
    Floats sin;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < kRows) cos = cos_[i].unpack(table_dtype), sin = sin_[i].unpack(table_dtype);
      Floats first = unpack(vectors_[i][0]);
      Floats second = unpack(vectors_[i][1]);
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e) rotate_pair(first[e], second[e], cos[e], sin[e]);
      vectors_[i] = {pack<T>(first), pack<T>(second)};
    }
  }

  // Moves the halves of adjacent pairs to the two vectors, or back.
  template <bool kSeparate>
  __device__ void permute_pairs() {
#pragma unroll
    for (Chunk& chunk : vectors_) {
      Chunk moved;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto adjacent = [&](Chunk& of, int i) -> auto& {
          return of[word / 2].words[word % 2 * 2 + i];
        };
        const auto apart = [&](Chunk& of, int i) -> auto& { return of[i].words[word]; };
        const uint32_t a = kSeparate ? adjacent(chunk, 0) : apart(chunk, 0);
        const uint32_t b = kSeparate ? adjacent(chunk, 1) : apart(chunk, 1);
        (kSeparate ? apart(moved, 0) : adjacent(moved, 0)) = __byte_perm(a, b, 0x5410);
        (kSeparate ? apart(moved, 1) : adjacent(moved, 1)) = __byte_perm(a, b, 0x7632);
      }
      chunk = moved;
    }
  }

  template <typename Function>
  __device__ static void transform(Vector<T>& x, Function function) {
    Floats values = unpack(x);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] = function(values[i], i);
    x = pack<T>(values);
  }

  __device__ static uint2 quantize(const GqaParams& params, Operand operand, int kv_head,
                                   int channel, const Vector<T>& x) {
    if (channel >= params.attention.sizes.key) return {0, 0};
    const ChannelScales& scales = params.cache.scales_of(operand);
    Floats values = unpack(x);
    Floats divisors;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) divisors[i] = scales.at(kv_head, channel + i);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      values[i] = unscaled(values[i], divisors[i], params.cache.dtype);
    const auto pair = [&](int i) -> uint32_t {
      if (params.cache.dtype == ONEPASS_INT8)
        return to_int8(values[i]) | to_int8(values[i + 1]) << 8;
      return to_e4m3_pair(values[i], values[i + 1]);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  bool rotates_ = false;
  std::array<int, 2> channels_{};
  std::array<Chunk, kCount> vectors_{};
  std::array<StoredFloatVector<T>, kCount> cos_;
  std::array<StoredFloatVector<T>, kCount> sin_;
};

// Stores what HeadChunks::encode gives in a cache row, which may be null.
template <typename Words>
__device__ void store_in_row(const KvCache& cache, std::byte* row, int byte, Words words) {
  if (row != nullptr && byte < cache.row_bytes) store_words(row + byte, words);
}

}  // namespace onepass
