// Reduces a mask to a bit for each column, for single queries or for groups of them.
#include <array>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/attention/many_rows_plan.h"
#include "ops/attention/mask_bits.cuh"
#include "ops/attention/masked_plan.h"

namespace onepass {
namespace {

constexpr int kQueryThreads = 256;
constexpr int kQueryBatch = 4;  // Mask vectors in flight in a thread, each a byte of the bitmap.
constexpr int kQueryBytes = kQueryThreads * kQueryBatch;

constexpr int kGroupThreads = 512;
constexpr int kMostQueries = kManyRows / kRowsPerFragment;
constexpr int kKeysToJudgeBy = 256;

__global__ void __launch_bounds__(kQueryThreads)
    query_bitmaps(const __grid_constant__ MaskedAttentionParams params, QueryGroups groups,
                  MaskBitmap bitmap, Divisor parts) {
  const auto [row, part] = parts.divide(block_index());
  const auto [batch, query] = groups.queries_per_batch.divide(row);
  const bool serves_others = params.mask_batch_stride == 0 && params.attention.batch > 1;
  if (!serves_others && groups.has_finished(batch, query)) return;

  const Reals mask = params.mask_row(batch, query);
  const int first = part * kQueryBytes + thread_index();
  std::array<MaskVector, kQueryBatch> vectors;
#pragma unroll
  for (int i = 0; i < kQueryBatch; ++i) {
    const int byte = min(first + i * kQueryThreads, bitmap.row_bytes() - 1);
    vectors[i] = load_mask_vector(mask, byte * kVectorSize, params.columns);
  }
#pragma unroll
  for (int i = 0; i < kQueryBatch; ++i) {
    const int byte = first + i * kQueryThreads;
    if (byte < bitmap.row_bytes())
      bitmap.row(row)[byte] = static_cast<uint8_t>(finite_bits(vectors[i], mask.dtype));
  }
}

// A block takes a group. Each round is an even sample of the columns, so a union that is too long
// shows after a small part of the mask.
__global__ void __launch_bounds__(kGroupThreads, 2)
    group_bitmaps(const __grid_constant__ MaskedAttentionParams params, QueryGroups groups,
                  MaskBitmap bitmap) {
  __shared__ std::array<std::array<int, kGroupThreads / kWarpSize>, 2> scratch;
  const auto [batch, place] = groups.groups_per_batch.divide(block_index());
  const int first_query = groups.first_in_union(place);
  const int queries = min(1 << groups.query_bits, params.attention.queries - first_query);
  const int rounds = ceil_div(bitmap.row_bytes(), kGroupThreads);

  int size = 0;
  int64_t keys = 0;
  for (int round = 0; round < rounds; ++round) {
    const int byte = (warp_index() * rounds + round) * kWarpSize + lane_index();
    const int column = byte < bitmap.row_bytes() ? byte * kVectorSize : params.columns;
    std::array<MaskVector, kMostQueries> vectors;
#pragma unroll
    for (int i = 0; i < kMostQueries; ++i)
      vectors[i] = load_mask_vector(params.mask_row(batch, first_query + i), column,
                                    i < queries ? params.columns : 0);
    uint32_t any = 0;
    int each = 0;
#pragma unroll
    for (const MaskVector& vector : vectors) {
      const uint32_t bits = finite_bits(vector, params.mask.dtype);
      any |= bits;
      each += __popc(bits);
    }
    if (byte < bitmap.row_bytes()) bitmap.row(block_index())[byte] = static_cast<uint8_t>(any);

    const int both = block_prefix_sum(__popc(any) << 16 | each, scratch[round % 2].data()).total;
    size += both >> 16;
    keys += both & 0xFFFF;
    if ((keys >= kKeysToJudgeBy || round + 1 == rounds) && size > groups.longest_union(keys)) {
      size = GroupState::kNotShared;
      break;
    }
  }
  if (thread_index() == 0) groups.states[block_index()] = {.union_size = size, .spoiled = 0};
}

}  // namespace

void query_bitmaps_cuda(const MaskedAttentionParams& params, const QueryGroups& groups,
                        const MaskBitmap& bitmap, void* stream) {
  const int parts = ceil_div(bitmap.row_bytes(), kQueryBytes);
  launch<query_bitmaps>(
      {.blocks = int64_t{query_bitmap_rows(params)} * parts, .threads = kQueryThreads}, stream,
      params, groups, bitmap, Divisor(parts));
}

void group_bitmaps_cuda(const MaskedAttentionParams& params, const QueryGroups& groups,
                        const MaskBitmap& bitmap, void* stream) {
  launch<group_bitmaps>({.blocks = groups.count, .threads = kGroupThreads}, stream, params, groups,
                        bitmap);
}

}  // namespace onepass
