// Rows of the indexer's 128 channels, for the CPU definitions.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "math/fp8.h"
#include "ops/common/cpu_rows.h"
#include "ops/select/hadamard.h"
#include "ops/select/index_cache.h"

namespace onepass {

// An e4m3 row gives its codes' values.
inline std::vector<float> read_index_row(const void* row, onepass_dtype dtype) {
  std::vector<float> values(kIndexChannels);
  for (int i = 0; i < kIndexChannels; ++i) {
    values[i] = dtype == ONEPASS_FLOAT8_E4M3 ? from_e4m3(static_cast<const uint8_t*>(row)[i])
                                             : load_float({row, dtype}, i);
  }
  return values;
}

template <typename T>
void rotate_index_row(std::span<float> values) {
  std::array<float, kIndexChannels> row{};
  std::ranges::copy(values, row.begin());
  hadamard_butterflies(row);
  std::ranges::transform(row, values.begin(),
                         [](float sum) { return round_to<T>(sum * kHadamardScale); });
}

// Returns the scale.
inline float quantize_index_row(std::span<const float> values, const Fp8Options& options,
                                uint8_t* codes) {
  float amax = 0;
  for (const float value : values) amax = max_or_nan(amax, std::fabs(value));
  const GroupScale scaling = options.scale_for(amax);
  std::ranges::transform(values, codes, [&](float value) { return scaling.encode(value); });
  return scaling.scale;
}

}  // namespace onepass
