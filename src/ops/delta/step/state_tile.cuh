// A head's state in the registers of delta_step's warps, 16 values to each.
#pragma once

#include <array>
#include <type_traits>

#include "ops/delta/state_rounding.h"
#include "ops/delta/step/token_inputs.cuh"

namespace onepass {

// 4 values by 16 keys. The same elements are in the same thread whichever axis is contiguous, and a
// value's 128 keys are in 8 lanes of one warp.
template <typename State>
class StateTile {
 public:
  // `warp` counts through the head's.
  __device__ explicit StateTile(int warp) : first_value_(warp * 16 + lane_index() % 4 * 4) {}

  [[nodiscard]] __device__ int first_value() const { return first_value_; }

  __device__ void load(const StatePool& pool, int slot, int head) {
    for_each_quad(pool, slot, head, [&](const State* stored, auto place) {
      const Quad quad = load_quad(stored);
#pragma unroll
      for (int i = 0; i < 4; ++i) at(place(i)) = quad[i];
    });
  }

  __device__ void store(const StatePool& pool, int slot, int head, const TokenInputs& token) {
    if constexpr (std::is_same_v<State, float>) {
      for_each_quad(pool, slot, head, [&](float* stored, auto place) {
        store_streaming(stored, Quad{at(place(0)), at(place(1)), at(place(2)), at(place(3))});
      });
    } else {
      const StateRounding round(checksum(token));
      for_each_quad(pool, slot, head, [&](BFloat16* stored, auto place) {
        const auto bits = [&](int i) -> uint32_t {
          const Place own = place(i);
          return round(at(own), first_key(own.block) + own.key, first_value_ + own.value).bits;
        };
        __stcs(reinterpret_cast<uint2*>(stored),
               uint2{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16});
      });
    }
  }

  __device__ void decay(const Row& factors) {
    for_each_element(factors, [](float& state, float factor, int) { state *= factor; });
  }

  // The thread's four values of transpose(state) * vector.
  __device__ Quad read(const Row& vector) {
    Quad sums{};
    for_each_element(vector, [&](float state, float weight, int value) {
      sums[value] = fmaf(state, weight, sums[value]);
    });
#pragma unroll
    for (float& sum : sums) sum = sum_lanes<kWarpSize, 4>(sum);
    return sums;
  }

  __device__ void write(const Row& key, const Quad& update) {
    for_each_element(key, [&](float& state, float weight, int value) {
      state = fmaf(weight, update[value], state);
    });
  }

 private:
  struct Place {
    int block;
    int key;
    int value;
  };

  __device__ float& at(Place place) { return blocks_[place.block][place.key][place.value]; }

  __device__ uint32_t checksum(const TokenInputs& token) {
    uint32_t sum = bits_of(token.streams[kQuery].values[lane_index()]);
#pragma unroll
    for (int i = 0; i < 64; ++i) sum += bits_of(at({i / 16, i / 4 % 4, i % 4}));
    return sum_warp(static_cast<int>(sum));
  }

  __device__ static int first_key(int block) { return block * 32 + lane_index() / 4 * 4; }

  // Calls body(element, the row's entry for its key, its value).
  template <typename Body>
  __device__ void for_each_element(const Row& by_key, Body body) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Quad entries = by_key.quad(first_key(block));
#pragma unroll
      for (int i = 0; i < 16; ++i) body(blocks_[block][i / 4][i % 4], entries[i / 4], i % 4);
    }
  }

  // Calls body(address, the Place of its ith element) for each run of four that is contiguous in
  // the pool.
  template <typename Body>
  __device__ void for_each_quad(const StatePool& pool, int slot, int head, Body body) {
    // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
    auto* const corner = pool.at<State>(slot, head, first_key(0), first_value());
    if (pool.value_stride == 1) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        body(corner + (i / 4 * 32 + i % 4) * pool.keys.strides[2],
             [i](int value) { return Place{i / 4, i % 4, value}; });
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        body(corner + i / 4 * pool.value_stride + i % 4 * 32,
             [i](int key) { return Place{i % 4, key, i / 4}; });
      }
    }
  }

  std::array<std::array<Quad, 4>, 4> blocks_;  // [block of keys][key][value]
  int first_value_;
};

}  // namespace onepass
