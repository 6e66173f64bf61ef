#include "ops/ffn/swiglu.h"

#include <algorithm>
#include <array>

#include "core/formats.h"
#include "onepass/ffn.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

constexpr std::array kRules{ValueRule{"swiglu", "counts", "from 0 to the rows of an expert"}};

Rows second_half(const Tensor& gate_up) {
  Rows rows = gate_up.rows();
  if (gate_up.empty()) return rows;
  rows.data =
      static_cast<char*>(rows.data) + gate_up.shape().back() / 2 * element_bytes(gate_up.dtype());
  return rows;
}

class SwigluOp {
 public:
  SwigluOp(const onepass_swiglu_args& args, Call& call) {
    const Tensor gate_up = call.required("gate_up", args.gate_up);
    const Tensor up = call.optional("up", args.up);
    counts_ = call.optional("counts", args.counts);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const Tensor scales = call.optional("scales", args.scales, Access::kWrite);
    call.allow_in_place(out, gate_up);

    const int width = up ? gate_up.checked_width(8) : gate_up.checked_width(16) / 2;
    gate_up.expect_activation_dtype().expect_contiguous_rows();
    up.expect_dtype({gate_up.dtype()}).expect_shape(gate_up.shape()).expect_contiguous_rows();
    const int rows = gate_up.row_count();
    if (counts_) {
      gate_up.expect_shape({Tensor::kAny, Tensor::kAny, Tensor::kAny});
      counts_.expect_index_dtype().expect_shape({gate_up.size(0)});
    }
    check_group_count("gate_up", rows, width);

    params_ = {.width = width,
               .gate = gate_up.rows(),
               .up = up ? up.rows() : second_half(gate_up),
               .steps = check_swiglu_steps(args),
               .out = check_row_output(out, scales,
                                       check_fp8_options(args.fp8, args.multiply_by_inverse != 0),
                                       gate_up, width),
               .counts = counts_.integers(),
               .experts = counts_ ? gate_up.count(0) : 1,
               .rows_per_expert = counts_ ? gate_up.count(1) : rows,
               .dtype = gate_up.dtype()};
    aligned_ = all_rows_aligned({gate_up, up}) && takes_vector_stores(out);
  }

  [[nodiscard]] bool empty() const { return params_.experts == 0 || params_.rows_per_expert == 0; }
  void run_cpu() const { swiglu_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    if (!empty()) checker.expect_between(counts_, 0, params_.rows_per_expert);
  }

  [[nodiscard]] SwigluPlan plan(const Gpu& gpu) const {
    const int groups = params_.rows_per_expert * ceil_div(params_.width, kFp8GroupSize);
    int blocks = ceil_div(groups, kSwigluGroupsPerBlock);
    if (params_.counts) {
      constexpr int kBlocksPerMultiprocessor = 64;  // Four waves, to even out the experts.
      blocks = std::min(blocks,
                        ceil_div(kBlocksPerMultiprocessor * gpu.multiprocessors, params_.experts));
    }
    const bool one_stride = std::ranges::all_of(
        std::array{params_.gate, params_.up, params_.out.values, params_.out.scales.rows},
        &Rows::has_one_stride);
    const bool is_plain =
        aligned_ && one_stride && !params_.counts && params_.steps.is_exact_on_pairs(params_.dtype);
    return {.kernel = is_plain ? SwigluKernel::kPlain : SwigluKernel::kGeneral,
            .blocks_per_expert = blocks,
            .aligned = aligned_,
            .launch = gpu.accept(
                {.blocks = int64_t{params_.experts} * blocks, .threads = kSwigluThreads})};
  }

  void run_cuda(const SwigluPlan& plan, const onepass_context& context) const {
    SwigluParams params = params_;
    if (params.counts) params.log = BadValueLog(kRules);
    swiglu_cuda(params, plan, context.stream);
  }

 private:
  SwigluParams params_{};
  Tensor counts_;
  bool aligned_ = false;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_swiglu_query(const onepass_swiglu_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::SwigluOp>("swiglu", args, needs);
}

onepass_status onepass_swiglu(const onepass_swiglu_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::SwigluOp>("swiglu", args, context);
}
