// The rows that an expert's product reads from scratch memory. They are FP8 if its weights are.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/matmul/scratch_rows.h"
#include "ops/moe/moe.h"

namespace onepass {

class ExpertInput {
 public:
  ExpertInput(const MoeShape& shape, int rows, int width, const Fp8Options& options = {})
      : quantized_(rows, width, options, ScaleOrder::kByRow),
        rows_(rows),
        width_(width),
        is_fp8_(shape.is_fp8()) {}

  [[nodiscard]] size_t bytes() const {
    return is_fp8_ ? quantized_.bytes() : sizeof(uint16_t) * rows_ * width_;
  }

  [[nodiscard]] RowOutput as_output(void* memory) const {
    return is_fp8_ ? quantized_.as_output(memory)
                   : RowOutput{.values = Rows::with_stride(memory, width_)};
  }

  [[nodiscard]] MatmulOperand as_operand(void* memory) const {
    return is_fp8_ ? quantized_.as_operand(memory)
                   : MatmulOperand{.data = memory, .pitch = int64_t{sizeof(uint16_t)} * width_};
  }

 private:
  ScratchRows quantized_;
  int rows_;
  int width_;
  bool is_fp8_;
};

}  // namespace onepass
