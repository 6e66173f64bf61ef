// Rotary position embedding, one chunk of a head to a thread.
#pragma once

#include "device/vector.cuh"
#include "math/rope.h"
#include "ops/attention/gqa.h"

namespace onepass {

inline constexpr int kChunkChannels = 2 * kVectorSize;

// Two vectors of a head that together hold 8 whole pairs. Past the rotary width, and in a value,
// they are simply adjacent and pass through. Loading and rotating are separate steps, so that the
// loads can fly.
template <typename T>
class RotaryChunk {
 public:
  __device__ void load(const T* head, int chunk, const RotaryTables& tables, bool is_value) {
    first_pair_ = chunk * kVectorSize;
    rotates_ = first_pair_ < tables.pairs && !is_value;
    const bool split = rotates_ && !tables.interleaved;
    low_channel_ = chunk * (split ? kVectorSize : kChunkChannels);
    high_channel_ = low_channel_ + (split ? tables.pairs : kVectorSize);
    low_ = load_vector(head + low_channel_);
    high_ = load_vector(head + high_channel_);
  }

  __device__ void load_angles(const RotaryTables& tables, uint32_t table_row) {
    if (!rotates_) return;
    cos_.load(tables.cos.from(table_row * tables.cos_stride + first_pair_));
    sin_.load(tables.sin.from(table_row * tables.sin_stride + first_pair_));
  }

  __device__ void rotate(const RotaryTables& tables) {
    if (!rotates_) return;
    const Floats cos = cos_.unpack(tables.cos.dtype);
    const Floats sin = sin_.unpack(tables.cos.dtype);
    Floats low = unpack(low_);
    Floats high = unpack(high_);
    if (tables.interleaved) {
      constexpr int kPairs = kVectorSize / 2;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        rotate_pair(low[2 * i], low[2 * i + 1], cos[i], sin[i]);
        rotate_pair(high[2 * i], high[2 * i + 1], cos[kPairs + i], sin[kPairs + i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) rotate_pair(low[i], high[i], cos[i], sin[i]);
    }
    low_ = pack<T>(low);
    high_ = pack<T>(high);
  }

  // Calls store(channel, vector) for both vectors.
  template <typename Store>
  __device__ void store_with(Store store) const {
    store(low_channel_, low_);
    store(high_channel_, high_);
  }

  __device__ void store(T* head) const {
    store_with([&](int channel, const Vector<T>& vector) { store_vector(head + channel, vector); });
  }

 private:
  bool rotates_ = false;
  int first_pair_ = 0;
  int low_channel_ = 0;
  int high_channel_ = 0;
  Vector<T> low_{};
  Vector<T> high_{};
  RealVector<T> cos_;
  RealVector<T> sin_;
};

}  // namespace onepass
