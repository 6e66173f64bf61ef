// The checked form of top_k, and its backends.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "ops/common/bad_index.h"
#include "ops/select/part_select.h"
#include "ops/select/radix_select.h"
#include "ops/select/warp_select.h"
#include "runtime/bad_value_log.h"
#include "runtime/gpu.h"

namespace onepass {

enum class TopKRule : uint8_t { kStart, kEnd };

struct TopKParams {
  Rows scores;
  Rows indices;
  Integers starts;
  Integers ends;
  int rows;
  int columns;
  int k;
  onepass_dtype dtype;
  BadValueLog log;

  [[nodiscard]] ONEPASS_INLINE int64_t start(int row) const { return starts ? starts.at(row) : 0; }
  [[nodiscard]] ONEPASS_INLINE int64_t end(int row) const { return ends ? ends.at(row) : columns; }
};

struct TopKPlan {
  SelectMethod method;
  Launch launch;
  WarpSelectPlan warp_selection;  // For kWarp.
  PartSelectPlan part_selection;  // For kParts.
  size_t workspace_bytes;
  size_t counter_bytes;
};

TopKPlan plan_top_k(const TopKParams& params, const Gpu& gpu);

void top_k_cpu(const TopKParams& params);
void top_k_cuda(const TopKParams& params, const TopKPlan& plan, void* stream);
void top_k_in_parts_cuda(const TopKParams& params, const TopKPlan& plan,
                         const onepass_context& context);

}  // namespace onepass
