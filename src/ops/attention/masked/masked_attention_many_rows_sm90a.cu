// masked_attention on the many-rows core, whose keys are the set bits of a row of the bitmap.
#include <array>

#include "device/float_array.cuh"
#include "ops/attention/many_rows/many_rows_sm90a.cuh"
#include "ops/attention/masked/bitmap_index_sm90a.cuh"
#include "ops/attention/masked/masked_plan.h"

namespace onepass {
namespace {

// A key is a column.
template <typename T, bool kShares>
class VisibleColumns {
 public:
  static constexpr int kBiases = kShares ? kRowGroups / 2 : 1;

  struct Found {
    int key = kNoKey;
    std::array<StoredFloat<Float16>, kBiases> biases;
  };

  __device__ VisibleColumns(const MaskedAttentionParams& params, const MaskBitmap& bitmap,
                            const WorkTile& item, const ItemRows& rows)
      : params_(params),
        rows_(rows),
        k_(params.k.at<const T>(rows.batch, 0, item.kv_head)),
        v_(params.v.at<const T>(rows.batch, 0, item.kv_head)),
        index_(bitmap,
               kShares ? item.key_set : bitmap_row_of(params, rows.batch, rows.first_query)) {}

  __device__ int count(SourceScratch& scratch) { return index_.build(scratch); }

  [[nodiscard]] __device__ BitmapIndex::Sought seek(int place, bool wanted) const {
    return index_.seek(place, wanted);
  }

  [[nodiscard]] __device__ Found find(const BitmapIndex::Sought& sought) const {
    if (!sought.exists()) return {};
    Found found{.key = index_.find(sought)};
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      // Rows beyond the last query act as copies of it.
      const int query =
          min(rows_.query(own_row_group(i) * kRowsPerFragment), params_.attention.queries - 1);
      found.biases[i].load(params_.mask_row(rows_.batch, query), found.key);
    }
    return found;
  }

  [[nodiscard]] __device__ FoundKey finish(const Found& found) const {
    const onepass_dtype dtype = params_.mask.dtype;
    FoundKey key{.key = found.key};
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      const auto& stored = found.biases[i];
      key.biases[i] = dtype == ONEPASS_BFLOAT16 ? to_float(BFloat16{stored.stored().bits})
                                                : stored.value(dtype);
      if (!kShares) key.viewers = UINT32_MAX;
      if (kShares && key.biases[i] != -kInfinity) key.viewers |= 1U << own_row_group(i);
    }
    if (found.key == kNoKey) key.viewers = 0;
    return key;
  }

  [[nodiscard]] __device__ FoundRow locate(int column) const {
    const auto row = static_cast<uint32_t>(column);  // Cheaper to multiply.
    const T* key = column != kNoKey ? k_ + row * params_.k.strides[1] : nullptr;
    return {reinterpret_cast<const std::byte*>(key),
            reinterpret_cast<const std::byte*>(v_ + row * params_.v.strides[1])};
  }

 private:
  const MaskedAttentionParams& params_;
  ItemRows rows_;
  const T* k_;
  const T* v_;
  BitmapIndex index_;
};

template <typename T, typename Query, int kKeySize, bool kShares>
using MaskedCore = ManyRowsAttention<T, kKeySize, ONEPASS_ROWS_PLAIN, kShares,
                                     kShares ? Bias::kByQuery : Bias::kByKey, Query>;

template <typename T, typename Query, int kKeySize, bool kShares>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    masked_attention_many_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                               const __grid_constant__ MaskedAttentionParams params,
                               const __grid_constant__ QueryGroups groups, MaskBitmap bitmap) {
  follow_previous_launch();
  MaskedCore<T, Query, kKeySize, kShares>(params.attention, plan, groups, scratch)
      .run([&](const WorkTile& item, const ItemRows& rows) {
        return VisibleColumns<T, kShares>(params, bitmap, item, rows);
      });
}

template <bool kShares>
void attend(const MaskedAttentionParams& params, const SplitPlan& plan, const QueryGroups& groups,
            const MaskBitmap& bitmap, const onepass_context& context) {
  with_many_rows_variant<kShares>(params.attention, [&]<typename T, int kKeySize>() {
    const auto run = [&]<typename Query>() {
      launch_many_rows<masked_attention_many_rows<T, Query, kKeySize, kShares>,
                       MaskedCore<T, Query, kKeySize, kShares>>(plan, context, params, groups,
                                                                bitmap);
    };
    params.attention.is_fp32 ? run.template operator()<float>() : run.template operator()<T>();
  });
}

}  // namespace

void masked_attention_groups_cuda(const MaskedAttentionParams& params, const SplitPlan& plan,
                                  const QueryGroups& groups, const MaskBitmap& bitmap,
                                  const onepass_context& context) {
  attend<true>(params, plan, groups, bitmap, context);
}

void masked_attention_many_rows_cuda(const MaskedAttentionParams& params, const SplitPlan& plan,
                                     const QueryGroups& groups, const MaskBitmap& bitmap,
                                     const onepass_context& context) {
  attend<false>(params, plan, groups, bitmap, context);
}

}  // namespace onepass
