// A warpgroup's copy of 128 query heads into shared memory, as the B operand of a wgmma.
//
// In the accumulator, each of four adjacent lanes holds 32 columns: two in every eight. The
// operand's rows are ordered so that those columns are 32 heads of one query, whose weighted sum
// then needs no shuffle. A query with more heads takes two or four lanes.
#pragma once

#include <bit>
#include <cstddef>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/swizzle.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/select/index_operands.cuh"

namespace onepass {

struct QueryOperand {
  static constexpr int kLaneHeads = 32;
  static constexpr int kHeads = 4 * kLaneHeads;

  SharedAddress rows;  // Swizzled.
  float* weights;      // By lane, then by head.

  [[nodiscard]] __device__ SharedAddress address(int index, int vector) const {
    const int row = index % kLaneHeads / 2 * 8 + index / kLaneHeads * 2 + index % 2;
    return rows + swizzled_offset<kHeads>(row, 8 * vector);
  }
};

// Loads up to `queries` from `first_token` on. Missing heads and queries get zeros.
template <typename Element>
class QueryLoader {
 public:
  // A query's heads take 2^lane_bits adjacent lanes.
  __device__ QueryLoader(const SelectKeysParams& params, int lane_bits, int first_token,
                         int queries)
      : params_(&params),
        head_bits_(lane_bits + std::countr_zero(unsigned{QueryOperand::kLaneHeads})),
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
    for (int index = thread() / kRowVectors; index < QueryOperand::kHeads;
         index += kWarpgroupSize / kRowVectors) {
      const std::byte* row = source(index);
      copy_async(operand.address(index, vector), row + vector * 16, row != nullptr);
    }
    operand.weights[thread()] = weight(thread());
    wait_for_all_copies();
  }

 private:
  __device__ static int thread() { return not_negative(opaque(thread_index() % kWarpgroupSize)); }

  [[nodiscard]] __device__ int token(int index) const {
    return first_token_ + (index >> head_bits_);
  }
  [[nodiscard]] __device__ int head(int index) const { return index & ((1 << head_bits_) - 1); }
  [[nodiscard]] __device__ bool exists(int index) const {
    return index >> head_bits_ < queries_ && head(index) < params_->heads;
  }

  [[nodiscard]] __device__ const std::byte* source(int index) const {
    return exists(index) ? params_->head(token(index), head(index)) : nullptr;
  }

  [[nodiscard]] __device__ float weight(int index) const {
    return exists(index) ? params_->weight(token(index), head(index)) : 0;
  }

  // Four lanes take four adjacent heads in turn, and each keeps the scale of one for its weight.
  __device__ __forceinline__ void quantize(const QueryOperand& operand) const {
    constexpr int kLanes = 4;
    const int own = thread();
    const int first = own / kLanes * kLanes;
    HeadPart<kLanes> next(source(first));
    const float own_weight = weight(own);
    float own_scale = 0;
#pragma unroll 1
    for (int index = first; index < first + kLanes; ++index) {
      const HeadPart<kLanes> part = next;
      if (index + 1 < first + kLanes) next = HeadPart<kLanes>(source(index + 1));
      const float scale =
          part.quantize(*params_, [&](int vector) { return operand.address(index, vector); });
      if (index == own) own_scale = scale;
    }
    operand.weights[own] = own_weight * own_scale;
  }

  const SelectKeysParams* params_;
  int head_bits_;
  int first_token_;
  int queries_;
};

}  // namespace onepass
