// What fp8_gate_up and fp8_ffn share: everything from the input to the quantised SwiGLU.
#pragma once

#include <cstddef>

#include "core/call.h"
#include "ops/ffn/quantize.h"
#include "ops/matmul/matmul.h"
#include "ops/matmul/scratch_rows.h"

namespace onepass {

// Checks e4m3 weights of the given shape and their block scales.
MatmulOperand check_fp8_weight(const Tensor& weight, const Tensor& scales, int64_t rows, int64_t k);

class GateUpStage {
 public:
  struct Plan {
    Launch quantize;  // For a 16-bit x only.
    MatmulPlan gemm;
  };

  template <typename Args>
  GateUpStage(const Args& args, Call& call)
      : x_(call.required("x", args.x)),
        options_(check_fp8_options(args.fp8, args.multiply_by_inverse != 0)) {
    check_input(call.optional("x_scales", args.x_scales));
    const Tensor gate_up = call.required("gate_up_weight", args.gate_up_weight);
    const Tensor gate_up_scales = call.required("gate_up_scales", args.gate_up_scales);
    const Tensor up = call.optional("up_weight", args.up_weight);
    check_weights(gate_up, gate_up_scales, up, call.optional("up_scales", args.up_scales));
    params_.swiglu = check_swiglu_steps(args);
  }

  // Sets the type that sums are rounded to, which the argument `name` asks for.
  void set_dtype(std::string_view name, int32_t dtype);

  [[nodiscard]] const Tensor& x() const { return x_; }
  [[nodiscard]] const Fp8Options& options() const { return options_; }
  [[nodiscard]] bool quantizes_input() const { return x_.dtype() != ONEPASS_FLOAT8_E4M3; }
  [[nodiscard]] const MatmulShape& shape() const { return params_.shape; }
  [[nodiscard]] size_t scratch_bytes() const { return quantized_x_.bytes(); }

  void run_cpu(const RowOutput& out) const;
  [[nodiscard]] Plan plan(const Gpu& gpu) const;
  void run_cuda(const RowOutput& out, const Plan& plan, void* scratch,
                const MatmulScratch& gemm_scratch, void* stream) const;

 private:
  void check_input(const Tensor& scales);
  void check_weights(const Tensor& gate_up, const Tensor& gate_up_scales, const Tensor& up,
                     const Tensor& up_scales);

  [[nodiscard]] QuantizeParams quantize_params(void* scratch) const;
  [[nodiscard]] MatmulParams matmul_params(const RowOutput& out, void* scratch) const;

  Tensor x_;
  Fp8Options options_;
  ScratchRows quantized_x_;
  MatmulParams params_{};
};

}  // namespace onepass
