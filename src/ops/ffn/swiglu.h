// The checked form of swiglu, and its backends.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "ops/common/row_output.h"
#include "ops/common/swiglu_steps.h"
#include "runtime/bad_value_log.h"
#include "runtime/gpu.h"

namespace onepass {

enum class SwigluRule : uint8_t { kCount };

// Rows come in `experts` blocks of `rows_per_expert`. Without counts there is one block.
struct SwigluParams {
  int width;
  Rows gate;
  Rows up;
  SwigluSteps steps;
  RowOutput out;
  Integers counts;
  int experts;
  int rows_per_expert;
  onepass_dtype dtype;
  BadValueLog log;

  [[nodiscard]] ONEPASS_INLINE int64_t live_rows(int expert) const {
    return counts ? counts[expert] : rows_per_expert;
  }
};

inline constexpr int kSwigluThreads = 128;
inline constexpr int kSwigluGroupsPerBlock = kSwigluThreads / 16;

enum class SwigluKernel : uint8_t {
  // Aligned rows with one stride each, no counts, and a formula that is exact on 16-bit pairs.
  kPlain,
  kGeneral,
};

struct SwigluPlan {
  SwigluKernel kernel;
  int blocks_per_expert;
  bool aligned;  // Every row can be accessed in whole vectors.
  Launch launch;
};

void swiglu_cpu(const SwigluParams& params);
void swiglu_cuda(const SwigluParams& params, const SwigluPlan& plan, void* stream);

}  // namespace onepass
