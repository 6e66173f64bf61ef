// The checked form of masked_attention, and its backends.
#pragma once

#include <array>
#include <cstdint>

#include "core/divisor.h"
#include "core/views.h"
#include "ops/attention/attention.h"
#include "ops/attention/few_rows_plan.h"

namespace onepass {

struct MaskedAttentionParams {
  AttentionParams attention;
  Strided k;  // [batch, column, kv_head]
  Strided v;  // [batch, column, kv_head]
  Reals mask;
  int64_t mask_batch_stride;
  int64_t mask_query_stride;
  Divisor queries;
  int columns;

  [[nodiscard]] ONEPASS_INLINE Reals mask_row(int batch, int query) const {
    return mask.from(batch * mask_batch_stride + query * mask_query_stride);
  }
};

// The mask is dealt to the splits in runs of this many columns. Real selections cluster, so the
// runs are as short as a memory sector allows.
inline constexpr int kMaskRun = 16;

// The visible columns that a block has found and not yet attended to.
struct ColumnQueue {
  static constexpr int kCapacity = kFewRowsThreads * kMaskRun;

  std::array<int, kCapacity> columns;
  std::array<int, kFewRowsWarps> scan_scratch;
};

// Which columns of each mask row are visible, a bit for each, in the workspace.
struct MaskBitmap {
  static constexpr int kVectorColumns = 128;

  void* data;
  int vectors;  // Of a row, 16 bytes each.
  int rows;
};

struct MaskedAttentionPlan {
  FewRowsPlan core;
  MaskBitmap bitmap;  // With rows, the plan is for the many-rows core.
  size_t workspace_bytes;
  size_t counter_bytes;
};

void masked_attention_cpu(const MaskedAttentionParams& params);
void masked_attention_few_rows_cuda(const MaskedAttentionParams& params, const FewRowsPlan& plan,
                                    const onepass_context& context);

void masked_attention_many_rows_cuda(const MaskedAttentionParams& params, const FewRowsPlan& plan,
                                     const MaskBitmap& bitmap, const onepass_context& context);

}  // namespace onepass
