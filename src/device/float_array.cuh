// Loads of weights and other values whose type, float or the activations', is known only at run
// time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "device/vector.cuh"
#include "math/rms.h"

namespace onepass {

// Loads a vector from each of `sources`, which are all float or all T. One branch for all of them
// keeps the loads in flight together.
template <typename T, bool kAligned = true, size_t kCount>
__device__ std::array<Floats, kCount> load_float_vectors(
    const std::array<FloatArray, kCount>& sources) {
  std::array<Floats, kCount> values;
  const auto load_all = [&]<typename Stored>() {
#pragma unroll
    for (size_t i = 0; i < kCount; ++i) {
      values[i] = unpack(load_vector<kAligned>(static_cast<const Stored*>(sources[i].data)));
    }
  };
  if (sources[0].dtype == ONEPASS_FLOAT32) {
    load_all.template operator()<float>();
  } else {
    load_all.template operator()<T>();
  }
  return values;
}

template <typename T>
__device__ Vector<T> normalize_vector(const Vector<T>& x, const RmsFormula& formula,
                                      float inverse_rms, const Floats& weights) {
  Floats values = unpack(x);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    values[i] = formula.normalize(values[i], inverse_rms, weights[i]);
  return pack<T>(values);
}

// A vector of a FloatArray whose type is float or T, as stored, for a load that should stay in
// flight.
template <typename T, bool kAligned = true>
class StoredFloatVector {
 public:
  __device__ void load(FloatArray source) {
    const auto* halves = static_cast<const T*>(source.data);
    first_ = load_vector<kAligned>(halves);
    if (source.dtype == ONEPASS_FLOAT32) second_ = load_vector<kAligned>(halves + kVectorSize);
  }

  [[nodiscard]] __device__ Floats unpack(onepass_dtype dtype) const {
    if (dtype != ONEPASS_FLOAT32) return onepass::unpack(first_);
    const auto& a = first_.words;
    const auto& b = second_.words;
    return onepass::unpack(Vector<float>{{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]}});
  }

 private:
  Vector<T> first_{};
  Vector<T> second_{};
};

// The same for one element. Until it is loaded, it is zero.
template <typename T>
class StoredFloat {
 public:
  __device__ void load(FloatArray source, int index = 0) {
    // A branch on the type would end in a conversion, which waits for the load.
    asm volatile(
        "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;"
        " @wide ld.global.u32 %0, [%1]; @!wide ld.global.u16 %0, [%1]; }"
        : "=r"(bits_)
        : "l"(source.from(index).data),
          "r"(static_cast<uint32_t>(source.dtype == ONEPASS_FLOAT32)));
  }

  __device__ void load(const T* source) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits_) : "l"(source));
  }

  __device__ void set(T value) { bits_ = value.bits; }

  [[nodiscard]] __device__ T stored() const { return {static_cast<uint16_t>(bits_)}; }
  [[nodiscard]] __device__ float value() const { return to_float(stored()); }

  [[nodiscard]] __device__ float value(onepass_dtype dtype) const {
    return dtype == ONEPASS_FLOAT32 ? float_of(bits_) : value();
  }

 private:
  uint32_t bits_ = 0;
};

}  // namespace onepass
