// Reduces a mask to a bit for each column, for single queries or for groups of them.
#include <array>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/attention/many_rows/many_rows_plan.h"
#include "ops/attention/masked/mask_bits.cuh"
#include "ops/attention/masked/masked_plan.h"

namespace onepass {
namespace {

// The mask vectors that a thread has in flight. Each makes one byte of the bitmap.
constexpr int kQueryBatch = kQueryBitmapBlockBytes / kQueryBitmapThreads;

constexpr int kGroupWarps = kGroupBitmapThreads / kWarpSize;
constexpr int kMostQueries = kRowGroups;
constexpr int kKeysToJudgeBy = 256;

__global__ void __launch_bounds__(kQueryBitmapThreads)
    query_bitmaps(const __grid_constant__ MaskedAttentionParams params, QueryGroups groups,
                  MaskBitmap bitmap, Divisor parts) {
  follow_previous_launch();
  const auto [row, part] = parts.divide(block_index());
  const auto [batch, query] = groups.queries_per_batch.divide(row);
  const bool serves_others = params.mask_batch_stride == 0 && params.attention.batch > 1;
  if (!serves_others && groups.has_finished(batch, query)) return;

  const FloatArray mask = params.mask_row(batch, query);
  const int first = part * kQueryBitmapBlockBytes + thread_index();
  std::array<MaskVector, kQueryBatch> vectors;
#pragma unroll
  for (int i = 0; i < kQueryBatch; ++i) {
    const int byte = min(first + i * kQueryBitmapThreads, bitmap.row_bytes() - 1);
    vectors[i] = load_mask_vector(mask, byte * kVectorSize, params.columns);
  }
#pragma unroll
  for (int i = 0; i < kQueryBatch; ++i) {
    const int byte = first + i * kQueryBitmapThreads;
    if (byte < bitmap.row_bytes())
      bitmap.row(row)[byte] = static_cast<uint8_t>(visible_bits(vectors[i], mask.dtype));
  }
}

// Goes through a group's columns in rounds, each of which is an even sample of them, so a union
// that is too long shows after a small part of the mask. Each warp may take a group of its own.
class UnionScan {
 public:
  using Scratch = std::array<std::array<int, kGroupWarps>, 2>;

  __device__ UnionScan(const MaskedAttentionParams& params, const QueryGroups& groups,
                       const MaskBitmap& bitmap, int batch, int group)
      : params_(params),
        groups_(groups),
        batch_(batch),
        first_query_(groups.first_in_union(group)),
        row_bytes_(bitmap.row_bytes()),
        rounds_(ceil_div(row_bytes_, kGroupBitmapThreads)) {}

  [[nodiscard]] __device__ bool done() const { return round_ == rounds_; }
  [[nodiscard]] __device__ int size() const { return size_; }
  [[nodiscard]] __device__ bool can_judge() const { return keys_ >= kKeysToJudgeBy || done(); }
  [[nodiscard]] __device__ bool is_too_long() const { return size_ > groups_.longest_union(keys_); }

  // Writes the round's bits to `bitmap_row`, unless that is null.
  __device__ void take_round(Scratch& scratch, uint8_t* bitmap_row) {
    const int queries = min(1 << groups_.query_bits, params_.attention.queries - first_query_);
    const int byte = (warp_index() * rounds_ + round_) * kWarpSize + lane_index();
    const int column = byte < row_bytes_ ? byte * kVectorSize : params_.columns;
    std::array<MaskVector, kMostQueries> vectors;
#pragma unroll
    for (int i = 0; i < kMostQueries; ++i)
      vectors[i] = load_mask_vector(params_.mask_row(batch_, first_query_ + i), column,
                                    i < queries ? params_.columns : 0);
    uint32_t any = 0;
    int each = 0;
#pragma unroll
    for (const MaskVector& vector : vectors) {
      const uint32_t bits = visible_bits(vector, params_.mask.dtype);
      any |= bits;
      each += __popc(bits);
    }
    if (bitmap_row != nullptr && byte < row_bytes_) bitmap_row[byte] = static_cast<uint8_t>(any);

    const int both = block_prefix_sum(__popc(any) << 16 | each, scratch[round_ % 2].data()).total;
    size_ += both >> 16;
    keys_ += both & 0xFFFF;
    ++round_;
  }

 private:
  const MaskedAttentionParams& params_;
  const QueryGroups& groups_;
  int batch_;
  int first_query_;
  int row_bytes_;
  int rounds_;
  int round_ = 0;
  int size_ = 0;
  int64_t keys_ = 0;
};

// A block takes a group. In a single wave, groups that chose differently would pay for both steps,
// so all groups of a request decide by the same sample, which is spread over all of them.
__global__ void __launch_bounds__(kGroupBitmapThreads, 2)
    group_bitmaps(const __grid_constant__ MaskedAttentionParams params,
                  const __grid_constant__ QueryGroups groups, MaskBitmap bitmap) {
  __shared__ std::array<UnionScan::Scratch, 2> scratch;
  follow_previous_launch();
  const auto [batch, group] = groups.groups_per_batch.divide(block_index());
  bool is_shared = true;
  if (groups.single_wave) {
    // Early columns go with late groups, or a causal mask would hide nearly all of the sample.
    const int sampled =
        (kGroupWarps - 1 - warp_index()) * groups.groups_per_batch.value() / kGroupWarps;
    UnionScan sample(params, groups, bitmap, batch, sampled);
    while (!sample.can_judge()) sample.take_round(scratch[0], nullptr);
    is_shared = !sample.is_too_long();
  }
  UnionScan own(params, groups, bitmap, batch, group);
  while (is_shared && !own.done()) {
    own.take_round(scratch[1], bitmap.row(block_index()));
    is_shared = groups.single_wave || !own.can_judge() || !own.is_too_long();
  }
  if (thread_index() == 0) {
    groups.states[block_index()] = {.union_size = is_shared ? own.size() : GroupState::kNotShared,
                                    .non_finite = 0};
  }
}

}  // namespace

void query_bitmaps_cuda(const MaskedAttentionParams& params, const MaskedPlan& plan,
                        const QueryGroups& groups, const MaskBitmap& bitmap, void* stream) {
  launch<query_bitmaps>(plan.query_bitmaps, stream, params, groups, bitmap,
                        plan.blocks_per_query_bitmap);
}

void group_bitmaps_cuda(const MaskedAttentionParams& params, const MaskedPlan& plan,
                        const QueryGroups& groups, const MaskBitmap& bitmap, void* stream) {
  launch<group_bitmaps>(plan.group_bitmaps, stream, params, groups, bitmap);
}

}  // namespace onepass
