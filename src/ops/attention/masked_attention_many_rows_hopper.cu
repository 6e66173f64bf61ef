// masked_attention on the many-rows core, which finds an item's nth key in its row of a bitmap.
#include <array>

#include "ops/attention/many_rows_hopper.cuh"
#include "ops/attention/masked_plan.h"

namespace onepass {
namespace {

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
template <typename T, bool kShares>
class VisibleColumns {
 public:
  static constexpr int kBiases = kShares ? kRowGroups / 2 : 1;

  struct Found {
    int column = kNoKey;
    std::array<StoredReal<Float16>, kBiases> biases;
  };

  __device__ VisibleColumns(const MaskedAttentionParams& params, const MaskBitmap& bitmap,
                            const FewRowsItem& item, const ItemRows& rows)
      : params_(params),
        rows_(rows),
        k_(params.k.at<const T>(rows.batch, 0, item.kv_head)),
        v_(params.v.at<const T>(rows.batch, 0, item.kv_head)),
        bits_(reinterpret_cast<const uint4*>(bitmap.row(
            kShares ? item.key_set : bitmap_row_of(params, rows.batch, rows.first_query)))),
        vectors_(bitmap.vectors) {}

  __device__ int count(SourceScratch& scratch) {
    const auto sync = [] { sync_team<kWarpgroupWarps>(kGatherWarpgroup); };
    const int segment = thread_index() % kSegments;
    const int end = min((segment + 1) * segment_vectors(), vectors_);
    int own = 0;
#pragma unroll 1
    for (int first = segment * segment_vectors(); first < end; first += 4) {
      std::array<uint4, 4> vectors;
#pragma unroll
      for (int i = 0; i < 4; ++i) vectors[i] = first + i < end ? bits_[first + i] : uint4{};
#pragma unroll
      for (const uint4& vector : vectors) own += count_bits(vector);
    }
    const PrefixSum keys =
        prefix_sum(own, segment / kWarpSize, kWarpgroupWarps, scratch.by_warp.data(), sync);
    scratch.values[segment] = keys.before;
    sync();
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
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      // Rows beyond the last query act as copies of it.
      const int query =
          min(rows_.query(own_row_group(i) * kRowsPerFragment), params_.attention.queries - 1);
      found.biases[i].load(params_.mask_row(rows_.batch, query), found.column);
    }
    return found;
  }

  [[nodiscard]] __device__ FoundKey finish(const Found& found) const {
    const onepass_dtype dtype = params_.mask.dtype;
    FoundKey key{.key = found.column};
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      const auto& stored = found.biases[i];
      key.biases[i] = dtype == ONEPASS_BFLOAT16 ? to_float(BFloat16{stored.stored().bits})
                                                : stored.value(dtype);
      if (!kShares) key.viewers = UINT32_MAX;
      if (kShares && fabsf(key.biases[i]) < kInfinity) key.viewers |= 1U << own_row_group(i);
    }
    if (found.column == kNoKey) key.viewers = 0;
    return key;
  }

  [[nodiscard]] __device__ FoundRow locate(int column) const {
    const auto row = static_cast<uint32_t>(column);  // Cheaper to multiply.
    const T* key = column != kNoKey ? k_ + row * params_.k.strides[1] : nullptr;
    return {reinterpret_cast<const std::byte*>(key),
            reinterpret_cast<const std::byte*>(v_ + row * params_.v.strides[1])};
  }

 private:
  static constexpr int kSegments = kWarpgroupSize;

  [[nodiscard]] __device__ int segment_vectors() const { return ceil_div(vectors_, kSegments); }

  const MaskedAttentionParams& params_;
  ItemRows rows_;
  const T* k_;
  const T* v_;
  const uint4* bits_;
  int vectors_;
  const int* before_ = nullptr;
  int count_ = 0;
};

template <typename T, int kKeySize, bool kShares>
using MaskedCore = ManyRowsAttention<T, kKeySize, ONEPASS_ROWS_PLAIN, kShares,
                                     kShares ? Bias::kByQuery : Bias::kByKey>;

template <typename T, int kKeySize, bool kShares>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    masked_attention_many_rows(const __grid_constant__ FewRowsPlan plan, MergeScratch scratch,
                               const __grid_constant__ MaskedAttentionParams params,
                               const __grid_constant__ QueryGroups groups, MaskBitmap bitmap) {
  MaskedCore<T, kKeySize, kShares>(params.attention, plan, groups, scratch)
      .run([&](const FewRowsItem& item, const ItemRows& rows) {
        return VisibleColumns<T, kShares>(params, bitmap, item, rows);
      });
}

template <bool kShares>
void attend(const MaskedAttentionParams& params, const FewRowsPlan& plan, const QueryGroups& groups,
            const MaskBitmap& bitmap, const onepass_context& context) {
  with_many_rows_variant<kShares>(params.attention, [&]<typename T, int kKeySize>() {
    launch_many_rows<masked_attention_many_rows<T, kKeySize, kShares>,
                     MaskedCore<T, kKeySize, kShares>>(plan, context, params, groups, bitmap);
  });
}

}  // namespace

void masked_attention_groups_cuda(const MaskedAttentionParams& params, const FewRowsPlan& plan,
                                  const QueryGroups& groups, const MaskBitmap& bitmap,
                                  const onepass_context& context) {
  attend<true>(params, plan, groups, bitmap, context);
}

void masked_attention_many_rows_cuda(const MaskedAttentionParams& params, const FewRowsPlan& plan,
                                     const QueryGroups& groups, const MaskBitmap& bitmap,
                                     const onepass_context& context) {
  attend<false>(params, plan, groups, bitmap, context);
}

}  // namespace onepass
