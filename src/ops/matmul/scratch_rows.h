// Quantised rows in scratch memory, which one step writes and a GEMM reads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/matmul/matmul.h"

namespace onepass {

// A tile of consecutive rows reads one group's scales together, and a gather one row's.
enum class ScaleOrder : uint8_t { kByGroup, kByRow };

// The FP8 values, and then their scales.
class ScratchRows {
 public:
  ScratchRows() = default;
  ScratchRows(int rows, int width, const Fp8Options& options,
              ScaleOrder order = ScaleOrder::kByGroup)
      : rows_(rows), width_(width), options_(options), order_(order) {}

  // A multiple of 128, so that what follows is as well aligned.
  [[nodiscard]] size_t bytes() const {
    const size_t groups = static_cast<size_t>(rows_) * (width_ / kFp8GroupSize);
    return round_up<size_t>(groups * (kFp8GroupSize + sizeof(float)), 128);
  }

  [[nodiscard]] RowOutput as_output(void* memory) const {
    void* scales = static_cast<char*>(memory) + int64_t{rows_} * width_;
    const int groups = width_ / kFp8GroupSize;
    const bool by_row = order_ == ScaleOrder::kByRow;
    return {.values = Rows::with_stride(memory, width_),
            .scales = {.rows = Rows::with_stride(scales, by_row ? groups : 1),
                       .column_stride = by_row ? 1 : rows_,
                       .groups = groups,
                       .packed = false,
                       .options = options_}};
  }

  [[nodiscard]] MatmulOperand as_operand(void* memory) const {
    const Fp8Scales scales = as_output(memory).scales;
    return {.data = memory,
            .pitch = width_,
            .scales = scales.rows,
            .group_stride = scales.column_stride};
  }

 private:
  int rows_ = 0;
  int width_ = 0;
  Fp8Options options_{};
  ScaleOrder order_ = ScaleOrder::kByGroup;
};

}  // namespace onepass
