// masked_attention on the many-rows core, whose keys are the set bits of a row of the bitmap.
// The barriers are in many_rows/mainloop_sm90a.cuh.
#include <array>

#include "device/float_array.cuh"
#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/many_rows/mainloop_sm90a.cuh"
#include "ops/attention/masked/masked_plan.h"

namespace onepass {
namespace {

// ---- Finding the nth set bit of a row -----------------------------------------------------------

// The row is cut into a *segment* for each of the producer's threads, and the number of set bits
// before each segment is kept in shared memory. Up to 65,536 columns, a lookup then takes one read
// of those counts and one of the bitmap.
class BitmapIndex {
 public:
  using Vectors = std::array<uint4, 4>;

  struct Sought {
    int first_vector = 0;
    int before = -1;  // The set bits from there up to the one that is sought.
    Vectors vectors{};

    [[nodiscard]] __device__ bool exists() const { return before >= 0; }
  };

  __device__ BitmapIndex(const MaskBitmap& bitmap, int row)
      : row_(reinterpret_cast<const uint4*>(bitmap.row(row))),
        vectors_(bitmap.vectors),
        segment_vectors_(ceil_div(bitmap.vectors, kSegments)) {}

  // Returns the number of set bits. The warpgroup calls this together.
  __device__ int build(SourceScratch& scratch) {
    const auto sync = [] { named_barrier_sync<kWarpgroupWarps>(kProducerWarpgroup); };
    const int segment = thread_index() % kSegments;
    const int end = min((segment + 1) * segment_vectors_, vectors_);
    int own = 0;
#pragma unroll 1
    for (int first = segment * segment_vectors_; first < end; first += 4) {
#pragma unroll
      for (const uint4& vector : load(first, end)) own += count_bits(vector);
    }
    const PrefixSum bits =
        prefix_sum(own, segment / kWarpSize, kWarpgroupWarps, scratch.by_warp.data(), sync);
    scratch.values[segment] = bits.before;
    sync();
    starts_ = scratch.values.data();
#pragma unroll
    for (int i = 0; i < kSegments / kRun; ++i) run_starts_[i] = starts_[i * kRun];
    return count_ = bits.total;
  }

  [[nodiscard]] __device__ Sought seek(int position, bool wanted) const {
    if (!wanted || position >= count_) return {};
    const int run = last_reached(run_starts_, position).index;
    const auto* quads = reinterpret_cast<const int4*>(starts_ + run * kRun);
    const int4 low = quads[0];
    const int4 high = quads[1];
    const auto [index, start] = last_reached(
        std::array{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, position);
    const int first = (run * kRun + index) * segment_vectors_;
    return {first, position - start, load(first, min(first + segment_vectors_, vectors_))};
  }

  // Returns the column.
  [[nodiscard]] __device__ int find(Sought sought) const {
    auto& [first, before, vectors] = sought;
    for (;; first += 4, vectors = load(first, vectors_)) {
      std::array<int, 5> starts{};
#pragma unroll
      for (int i = 0; i < 4; ++i) starts[i + 1] = starts[i] + count_bits(vectors[i]);
      const auto [index, start] = last_reached(starts, before);
      before -= start;
      if (index == 4) continue;
      uint4 vector = vectors[0];
#pragma unroll
      for (int i = 1; i < 4; ++i) vector = index == i ? vectors[i] : vector;
      return (first + index) * MaskBitmap::kVectorColumns + select_bit(vector, before);
    }
  }

 private:
  static constexpr int kSegments = kWarpgroupSize;
  static constexpr int kRun = 8;  // Segments, the first of which has its start in a register.

  struct Reached {
    int index;
    int start;
  };

  // The starts ascend, and `position` is at least the first.
  template <size_t kCount>
  __device__ static Reached last_reached(const std::array<int, kCount>& starts, int position) {
    Reached last{0, starts[0]};
#pragma unroll
    for (int i = 1; i < static_cast<int>(kCount); ++i) {
      if (starts[i] <= position) last = {i, starts[i]};
    }
    return last;
  }

  __device__ static int count_bits(const uint4& bits) {
    return __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
  }

  // The position of the set bit that has `before` others below it.
  __device__ static int select_bit(const uint4& bits, int before) {
    int position = 0;
    const auto skips = [&](int count, int width) {
      const bool upper = before >= count;
      before -= upper ? count : 0;
      position += upper ? width : 0;
      return upper;
    };
    const uint2 pair =
        skips(__popc(bits.x) + __popc(bits.y), 64) ? uint2{bits.z, bits.w} : uint2{bits.x, bits.y};
    uint32_t word = skips(__popc(pair.x), 32) ? pair.y : pair.x;
#pragma unroll
    for (int width = 16; width > 0; width /= 2) {
      if (skips(__popc(word & ((1U << width) - 1)), width)) word >>= width;
    }
    return position;
  }

  [[nodiscard]] __device__ Vectors load(int first, int end) const {
    Vectors vectors{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < end) vectors[i] = __ldca(row_ + first + i);
    }
    return vectors;
  }

  const uint4* row_;
  int vectors_;
  int segment_vectors_;
  const int* starts_ = nullptr;
  std::array<int, kSegments / kRun> run_starts_;
  int count_ = 0;
};

// ---- The key source -----------------------------------------------------------------------------

// A key is a column.
template <typename T, bool kGrouped>
class VisibleColumns {
 public:
  static constexpr int kBiases = kGrouped ? kRowGroups / 2 : 1;

  struct Found {
    int key = kNoKey;
    std::array<StoredFloat<Float16>, kBiases> biases;
  };

  __device__ VisibleColumns(const MaskedAttentionParams& params, const MaskBitmap& bitmap,
                            const WorkTile& work, const WorkRows& rows)
      : params_(params),
        rows_(rows),
        k_(params.k.at<const T>(rows.batch, 0, work.kv_head)),
        v_(params.v.at<const T>(rows.batch, 0, work.kv_head)),
        index_(bitmap,
               kGrouped ? work.key_set : bitmap_row_of(params, rows.batch, rows.first_query)) {}

  __device__ int count(SourceScratch& scratch) { return index_.build(scratch); }

  [[nodiscard]] __device__ BitmapIndex::Sought seek(int position, bool wanted) const {
    return index_.seek(position, wanted);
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
      if (!kGrouped) key.query_mask = UINT32_MAX;
      if (kGrouped && key.biases[i] != -kInfinity) key.query_mask |= 1U << own_row_group(i);
    }
    if (found.key == kNoKey) key.query_mask = 0;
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
  WorkRows rows_;
  const T* k_;
  const T* v_;
  BitmapIndex index_;
};

// ---- The kernel ---------------------------------------------------------------------------------

template <typename T, typename Query, int kKeySize, bool kGrouped>
using MaskedCore = ManyRowsAttention<T, kKeySize, ONEPASS_ROWS_PLAIN, kGrouped,
                                     kGrouped ? ScoreBias::kByQuery : ScoreBias::kByKey, Query>;

template <typename T, typename Query, int kKeySize, bool kGrouped>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    masked_attention_many_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                               const __grid_constant__ MaskedAttentionParams params,
                               const __grid_constant__ QueryGroups groups, MaskBitmap bitmap) {
  follow_previous_launch();
  MaskedCore<T, Query, kKeySize, kGrouped>(params.attention, plan, groups, scratch)
      .run([&](const WorkTile& work, const WorkRows& rows) {
        return VisibleColumns<T, kGrouped>(params, bitmap, work, rows);
      });
}

template <bool kGrouped>
void attend(const MaskedAttentionParams& params, const CoreLaunch& plan, const QueryGroups& groups,
            const MaskBitmap& bitmap, const onepass_context& context) {
  with_many_rows_variant<kGrouped>(params.attention, [&]<typename T, int kKeySize>() {
    const auto run = [&]<typename Query>() {
      launch_core<masked_attention_many_rows<T, Query, kKeySize, kGrouped>>(plan, context, params,
                                                                            groups, bitmap);
    };
    params.attention.is_fp32 ? run.template operator()<float>() : run.template operator()<T>();
  });
}

}  // namespace

void masked_attention_groups_cuda(const MaskedAttentionParams& params, const CoreLaunch& plan,
                                  const QueryGroups& groups, const MaskBitmap& bitmap,
                                  const onepass_context& context) {
  attend<true>(params, plan, groups, bitmap, context);
}

void masked_attention_many_rows_cuda(const MaskedAttentionParams& params, const CoreLaunch& plan,
                                     const QueryGroups& groups, const MaskBitmap& bitmap,
                                     const onepass_context& context) {
  attend<false>(params, plan, groups, bitmap, context);
}

}  // namespace onepass
