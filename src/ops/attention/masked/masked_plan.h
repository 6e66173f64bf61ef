// The plan of masked_attention, and its launches. See gather_plan.h.
#pragma once

#include <array>
#include <cstdint>

#include "ops/attention/gather/gather_plan.h"
#include "ops/attention/masked/masked_attention.h"

namespace onepass {

// The KV splits take the mask in turn, in runs of this many columns. Real selections cluster, so
// the runs are as short as a memory sector allows.
inline constexpr int kMaskRun = 16;

// The visible columns that a block has found and not yet attended to.
struct ColumnQueue {
  static constexpr int kCapacity = kFewRowsThreads * kMaskRun;

  std::array<int, kCapacity> columns;
  std::array<int, kFewRowsWarps> scan_scratch;
};

// The columns that each query or group sees, a bit for each, in the workspace. The many-rows core
// has no shared memory to spare for a list, and a list in the workspace could overflow.
struct MaskBitmap {
  static constexpr int kVectorBytes = 16;
  static constexpr int kVectorColumns = 8 * kVectorBytes;

  uint8_t* data;
  int vectors;  // Of a row.

  [[nodiscard]] ONEPASS_INLINE int row_bytes() const { return vectors * kVectorBytes; }
  [[nodiscard]] ONEPASS_INLINE uint8_t* row(int index) const {
    return data + int64_t{index} * row_bytes();
  }
};

// A mask that the batch shares has one row of bits for each query.
ONEPASS_INLINE int bitmap_row_of(const MaskedAttentionParams& params, int batch, int query) {
  return (params.mask_batch_stride == 0 ? 0 : batch) * params.attention.queries + query;
}

inline int query_bitmap_rows(const MaskedAttentionParams& params) {
  return bitmap_row_of(params, params.attention.batch - 1, params.attention.queries);
}

// The blocks of the kernels in bitmaps_sm90a.cu.
inline constexpr int kGroupBitmapThreads = 512;
inline constexpr int kQueryBitmapThreads = 256;
inline constexpr int kQueryBitmapBlockBytes = 4 * kQueryBitmapThreads;  // Of a bitmap's row.

struct MaskedPlan : GatherPlan {
  Launch group_bitmaps;  // If there are groups.
  Launch query_bitmaps;  // If single queries take the many-rows core.
  Divisor blocks_per_query_bitmap;
};

MaskedPlan plan_masked_attention(const MaskedAttentionParams& params, const Gpu& gpu);
void masked_attention_cuda(const MaskedAttentionParams& params, const MaskedPlan& plan,
                           const onepass_context& context);

// Its launches, in order. The few-rows core takes the place of the last two.
void group_bitmaps_cuda(const MaskedAttentionParams& params, const MaskedPlan& plan,
                        const QueryGroups& groups, const MaskBitmap& bitmap, void* stream);
void masked_attention_groups_cuda(const MaskedAttentionParams& params, const CoreLaunch& plan,
                                  const QueryGroups& groups, const MaskBitmap& bitmap,
                                  const onepass_context& context);
void query_bitmaps_cuda(const MaskedAttentionParams& params, const MaskedPlan& plan,
                        const QueryGroups& groups, const MaskBitmap& bitmap, void* stream);
void masked_attention_many_rows_cuda(const MaskedAttentionParams& params, const CoreLaunch& plan,
                                     const QueryGroups& groups, const MaskBitmap& bitmap,
                                     const onepass_context& context);

void masked_attention_few_rows_cuda(const MaskedAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context);

}  // namespace onepass
