// SwigluSteps on the GPU, eight values at a time.
#pragma once

#include "device/pairs.cuh"
#include "device/vector.cuh"
#include "ops/common/swiglu_steps.h"

namespace onepass {

template <typename T>
__device__ Floats swiglu_in_float(const Vector<T>& gate, const Vector<T>& up,
                                  const SwigluSteps& steps) {
  const Swiglu& formula = steps.formula;
  Floats values = unpack(gate);
#pragma unroll
  for (float& value : values) value = formula.activate<T>(formula.clamp_gate(value));
  if (steps.round_activation) values = round_vector<T>(values);
  const Floats ups = unpack(up);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] *= formula.clamp_up(ups[i]);
  return steps.round_product ? round_vector<T>(values) : values;
}

// The same result in fewer instructions, on packed 16-bit pairs. Needs is_exact_on_pairs().
template <typename T>
__device__ Vector<T> swiglu_in_pairs(Vector<T> gate, const Vector<T>& up, const Swiglu& formula) {
  const uint32_t limit = pack_pair<T>(formula.limit, formula.limit);
#pragma unroll
  for (uint32_t& pair : gate.words) pair = min_pair<T>(pair, limit);
  Floats values = unpack(gate);
#pragma unroll
  for (float& value : values) value = formula.activate<T>(value);
  Vector<T> result = pack<T>(values);
#pragma unroll
  for (size_t i = 0; i < result.words.size(); ++i) {
    result.words[i] =
        multiply_pair<T>(result.words[i], clamp_magnitude_pair<T>(up.words[i], limit));
  }
  return result;
}

}  // namespace onepass
