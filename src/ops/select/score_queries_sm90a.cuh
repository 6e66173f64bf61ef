// A warpgroup's queries, as the right operand of its products.
//
// Of a result, each of four adjacent lanes holds 32 columns: two in every eight. The operand's rows
// are ordered so that those are 32 heads of one query, whose weighted sum then needs no shuffle. A
// query with more heads takes two or four lanes: 2 to the power of `lane_bits`.
#pragma once

#include <array>
#include <bit>
#include <cstddef>

#include "device/async_copy.cuh"
#include "device/fp8_quantize.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/select/select_keys.h"

namespace onepass {

inline constexpr int kLaneHeads = 32;
inline constexpr int kOperandHeads = 4 * kLaneHeads;

struct QueryOperand {
  SharedAddress rows;  // Swizzled.
  float* weights;      // By lane, then by head.
};

// Loads up to `queries` from `first_token` on. Missing heads and queries get zeros.
template <typename Element>
class QueryLoader {
 public:
  __device__ QueryLoader(const SelectKeysParams& params, int lane_bits, int first_token,
                         int queries)
      : params_(&params),
        head_bits_(lane_bits + std::countr_zero(unsigned{kLaneHeads})),
        first_token_(first_token),
        queries_(queries) {}

  __device__ __forceinline__ void load(const QueryOperand& operand) const {
    if constexpr (std::is_same_v<Element, Float8>) {
      if (params_->q_dtype != ONEPASS_FLOAT8_E4M3) {
        quantize(operand);
        return;
      }
    }
    constexpr int kRowVectors = kIndexChannels * sizeof(Element) / 16;
    const int vector = thread() % kRowVectors;
#pragma unroll 4
    for (int index = thread() / kRowVectors; index < kOperandHeads;
         index += kWarpgroupSize / kRowVectors) {
      const std::byte* row = source(index);
      copy_async(place(operand, index, vector), row + vector * 16, row != nullptr);
    }
    operand.weights[thread()] = weight(thread());
    wait_for_all_copies();
  }

 private:
  __device__ static int thread() { return thread_index() % kWarpgroupSize; }

  [[nodiscard]] __device__ int head(int index) const { return index & ((1 << head_bits_) - 1); }
  [[nodiscard]] __device__ bool exists(int index) const {
    return index >> head_bits_ < queries_ && head(index) < params_->heads;
  }

  [[nodiscard]] __device__ const std::byte* source(int index) const {
    return exists(index) ? params_->head(first_token_ + (index >> head_bits_), head(index))
                         : nullptr;
  }

  [[nodiscard]] __device__ float weight(int index) const {
    return exists(index) ? params_->weight(first_token_ + (index >> head_bits_), head(index)) : 0;
  }

  __device__ static SharedAddress place(const QueryOperand& operand, int index, int vector) {
    const int row = index % kLaneHeads / 2 * 8 + index / kLaneHeads * 2 + index % 2;
    return operand.rows + swizzled_offset<kOperandHeads>(row, 8 * vector);
  }

  // Eight lanes take a head.
  __device__ void quantize(const QueryOperand& operand) const {
    constexpr int kLanes = 8;
    const int vector = thread() % kLanes;
#pragma unroll 4
    for (int index = thread() / kLanes; index < kOperandHeads; index += kWarpgroupSize / kLanes) {
      const auto* row = reinterpret_cast<const Float16*>(source(index));
      std::array<Floats, 2> values;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Vector<Float16> stored =
            row != nullptr ? load_vector(row + (2 * vector + i) * kVectorSize) : Vector<Float16>{};
        values[i] = params_->q_dtype == ONEPASS_FLOAT16 ? unpack(stored)
                                                        : unpack(Vector<BFloat16>{stored.words});
      }
      const float amax = reduce_lanes<kLanes>(largest_magnitude(values), max_or_nan);
      const float scale = fp8_scale(amax, params_->fp8.amax_floor, params_->fp8.ue8m0);
      const auto [low, high] = quantize_e4m3(values, scale, params_->fp8.ue8m0);
      store_shared(place(operand, index, vector), uint4{low.x, low.y, high.x, high.y});
      if (vector == 0) operand.weights[index] = weight(index) * scale;
    }
  }

  const SelectKeysParams* params_;
  int head_bits_;
  int first_token_;
  int queries_;
};

}  // namespace onepass
