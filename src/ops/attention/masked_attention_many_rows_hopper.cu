// masked_attention on the many-rows core.
//
// That core has no shared memory to spare for a list, and a list in the workspace could overflow.
// So a first kernel reduces the mask to a bit for each column, and the core finds a row's nth key
// in that.
#include <array>

#include "ops/attention/many_rows_hopper.cuh"
#include "ops/attention/mask_bits.cuh"
#include "ops/attention/masked_attention.h"

namespace onepass {
namespace {

constexpr int kScanThreads = 256;
constexpr int kScanBatch =
    4;  // Mask vectors that a thread has in flight, each a byte of the bitmap.
constexpr int kScanBytes = kScanThreads * kScanBatch;

__global__ void __launch_bounds__(kScanThreads)
    mask_to_bits(const __grid_constant__ MaskedAttentionParams params, MaskBitmap bitmap,
                 Divisor parts) {
  const auto [row, part] = parts.divide(block_index());
  const auto [batch, query] = params.queries.divide(row);
  const Reals mask = params.mask_row(batch, query);
  const int first = part * kScanBytes + thread_index();
  const int row_bytes = bitmap.vectors * static_cast<int>(sizeof(uint4));
  std::array<MaskVector, kScanBatch> vectors;
#pragma unroll
  for (int i = 0; i < kScanBatch; ++i)
    vectors[i] = load_mask_vector(mask, min(first + i * kScanThreads, row_bytes - 1) * kVectorSize,
                                  params.columns);
  auto* bytes = static_cast<uint8_t*>(bitmap.data) + int64_t{row} * row_bytes;
#pragma unroll
  for (int i = 0; i < kScanBatch; ++i) {
    if (first + i * kScanThreads < row_bytes)
      bytes[first + i * kScanThreads] = static_cast<uint8_t>(finite_bits(vectors[i], mask.dtype));
  }
}

__device__ const uint4* bits_of_row(const MaskedAttentionParams& params, const MaskBitmap& bitmap,
                                    int batch, int query) {
  const int row = (params.mask_batch_stride == 0 ? 0 : batch) * params.queries.value() + query;
  return static_cast<const uint4*>(bitmap.data) + int64_t{row} * bitmap.vectors;
}

__device__ int count_bits(const uint4& bits) {
  return __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
}

// The place of the set bit that has `before` others below it.
__device__ int select_bit(const uint4& bits, int before) {
  int place = 0;
  const auto choose = [&](bool upper, int count, int width) {
    before -= upper ? count : 0;
    place += upper ? width : 0;
    return upper;
  };
  const int low_pair = __popc(bits.x) + __popc(bits.y);
  const uint2 pair =
      choose(before >= low_pair, low_pair, 64) ? uint2{bits.z, bits.w} : uint2{bits.x, bits.y};
  uint32_t word = choose(before >= __popc(pair.x), __popc(pair.x), 32) ? pair.y : pair.x;
#pragma unroll
  for (int width = 16; width > 0; width /= 2) {
    const int count = __popc(word & ((1U << width) - 1));
    if (choose(before >= count, count, width)) word >>= width;
  }
  return place;
}

// A key is a column. The bitmap's row is cut into segments, with the keys before each in shared
// memory.
template <typename T>
class VisibleColumns {
 public:
  static constexpr bool kHasBias = true;

  struct Found {
    int column = kNoKey;
    StoredReal<Float16> bias;
  };

  __device__ VisibleColumns(const MaskedAttentionParams& params, const MaskBitmap& bitmap,
                            int batch, int query, int kv_head)
      : k_(params.k.at<const T>(batch, 0, kv_head)),
        k_stride_(params.k.strides[1]),
        mask_(params.mask_row(batch, query)),
        bits_(bits_of_row(params, bitmap, batch, query)),
        vectors_(bitmap.vectors) {}

  __device__ int count(SourceScratch& scratch) {
    int own = 0;
    const int end = min((thread_index() + 1) * segment_vectors(), vectors_);
#pragma unroll 4
    for (int i = thread_index() * segment_vectors(); i < end; ++i) own += count_bits(bits_[i]);
    const PrefixSum keys = block_prefix_sum(own, scratch.by_warp.data());
    if (thread_index() < kSegments) scratch.values[thread_index()] = keys.before;
    before_ = scratch.values.data();
    return count_ = keys.total;
  }

  [[nodiscard]] __device__ Found find(int place, bool wanted) const {
    if (!wanted || place >= count_) return {};
    int segment = 0;
#pragma unroll
    for (int step = kSegments / 2; step > 0; step /= 2)
      segment += before_[segment + step] <= place ? step : 0;
    int vector = segment * segment_vectors();
    int before = place - before_[segment];
    uint4 bits = bits_[vector];
    for (; before >= count_bits(bits); bits = bits_[++vector]) before -= count_bits(bits);
    Found found{.column = vector * MaskBitmap::kVectorColumns + select_bit(bits, before)};
    found.bias.load(mask_, found.column);
    return found;
  }

  [[nodiscard]] __device__ FoundKey finish(const Found& found) const {
    const float bias = mask_.dtype == ONEPASS_BFLOAT16
                           ? to_float(BFloat16{found.bias.stored().bits})
                           : found.bias.value(mask_.dtype);
    return {.key = found.column, .viewers = found.column != kNoKey ? UINT32_MAX : 0, .bias = bias};
  }

  [[nodiscard]] __device__ FoundRow locate(int column) const {
    const T* key = column != kNoKey ? k_ + static_cast<uint32_t>(column) * k_stride_ : nullptr;
    return {.body = reinterpret_cast<const std::byte*>(key)};
  }

 private:
  static constexpr int kSegments = kWarpgroupSize;

  [[nodiscard]] __device__ int segment_vectors() const { return ceil_div(vectors_, kSegments); }

  const T* k_;
  int64_t k_stride_;
  Reals mask_;
  const uint4* bits_;
  int vectors_;
  const int* before_ = nullptr;
  int count_ = 0;
};

template <typename T, int kKeySize>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    masked_attention_many_rows(const __grid_constant__ FewRowsPlan plan, MergeScratch scratch,
                               const __grid_constant__ MaskedAttentionParams params,
                               MaskBitmap bitmap) {
  const auto item = FewRowsItem::of_block(plan, kManyRows);
  const auto [batch, query] = params.queries.divide(item.key_set);
  const auto prefetch = [&](const FewRowsItem& next) {
    const auto [next_batch, next_query] = params.queries.divide(next.key_set);
    prefetch_queries<T, kKeySize>(params.attention,
                                  {params.attention, next, next_batch, next_query});
    prefetch_bytes(bits_of_row(params, bitmap, next_batch, next_query),
                   bitmap.vectors * static_cast<int>(sizeof(uint4)));
  };
  attend_many_rows<T, kKeySize, ONEPASS_ROWS_PLAIN>(
      params.attention, plan, scratch, item, QueryRows(params.attention, item, batch, query),
      VisibleColumns<T>(params, bitmap, batch, query, item.kv_head),
      [&] { with_next_item(plan, prefetch); });
}

}  // namespace

void masked_attention_many_rows_cuda(const MaskedAttentionParams& params, const FewRowsPlan& plan,
                                     const MaskBitmap& bitmap, const onepass_context& context) {
  const int parts = ceil_div(bitmap.vectors * static_cast<int>(sizeof(uint4)), kScanBytes);
  launch<mask_to_bits>({.blocks = int64_t{bitmap.rows} * parts, .threads = kScanThreads},
                       context.stream, params, bitmap, Divisor(parts));
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    with_constant<512, 576>(params.attention.sizes.key, [&]<int kKeySize>() {
      launch_many_rows<masked_attention_many_rows<T, kKeySize>, kKeySize>(plan, context, params,
                                                                          bitmap);
    });
  });
}

}  // namespace onepass
