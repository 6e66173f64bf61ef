#include "ops/ffn/swiglu.h"

#include "core/formats.h"
#include "core/tune.h"
#include "onepass/ffn.h"
#include "ops/entry.h"

namespace onepass {
namespace {

Swiglu check_formula(const onepass_swiglu_args& args) {
  if (!(args.limit >= 0)) reject("limit", "a positive number", args.limit);
  require_not_negative("alpha", args.alpha);
  return {.limit = args.limit == 0 ? kInfinity : args.limit,
          .alpha = args.alpha == 0 ? 1.0F : args.alpha,
          .up_offset = args.up_plus_one ? 1.0F : -0.0F};
}

Rows second_half(const Tensor& gate_up) {
  Rows rows = gate_up.rows();
  if (gate_up.empty()) return rows;
  rows.data = static_cast<char*>(rows.data) + gate_up.shape().back() / 2 * element_bytes(gate_up.dtype());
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

    const int width = up ? gate_up.checked_width(8) : gate_up.checked_width(16) / 2;
    gate_up.expect_activation_dtype().expect_contiguous_rows();
    up.expect_dtype({gate_up.dtype()}).expect_shape(gate_up.shape()).expect_contiguous_rows();
    const int rows = gate_up.row_count();
    if (counts_) {
      gate_up.expect_shape({Tensor::kAny, Tensor::kAny, Tensor::kAny});
      counts_.expect_index_dtype().expect_shape({gate_up.size(0)});
    }
    if (const int64_t groups = int64_t{rows} * ceil_div(width, kFp8GroupSize); groups > kMaxCount) {
      reject("gate_up", concat("at most ", kMaxCount, " groups of 128 outputs"), groups);
    }

    params_ = {.gate = gate_up.rows(),
               .up = up ? up.rows() : second_half(gate_up),
               .counts = counts_.integers(),
               .out = check_row_output(out, scales, args.fp8, gate_up, width),
               .formula = check_formula(args),
               .experts = counts_ ? gate_up.count(0) : 1,
               .rows_per_expert = counts_ ? gate_up.count(1) : rows,
               .width = width,
               .dtype = gate_up.dtype(),
               .round_activation = !args.skip_activation_rounding,
               .round_product = !args.skip_product_rounding};
    aligned_ = all_rows_aligned({gate_up, up}) && takes_vector_stores(out);
  }

  [[nodiscard]] bool empty() const { return params_.experts == 0 || params_.rows_per_expert == 0; }
  void run_cpu() const { swiglu_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    checker.expect_between(counts_, 0, params_.rows_per_expert);
  }

  [[nodiscard]] SwigluPlan plan(const Gpu& gpu) const {
    constexpr int64_t kResidentBlocks = 2048 / kSwigluThreads;
    const int64_t one_wave = gpu.multiprocessors * kResidentBlocks;
    const int64_t values =
        int64_t{params_.rows_per_expert} * round_up(params_.width, kFp8GroupSize);
    const auto blocks_with = [&](int64_t vectors) {
      return ceil_div(values, 8 * vectors * kSwigluThreads);
    };

    // One vector a thread is quickest while all threads fit on the GPU at once. Beyond that, two
    // keep more loads in flight.
    const int vectors = tune("SW_VEC", blocks_with(1) * params_.experts <= one_wave ? 1 : 2);
    int64_t blocks = blocks_with(vectors);
    if (params_.counts) blocks = std::min(blocks, ceil_div<int64_t>(4 * one_wave, params_.experts));
    return {.vectors_per_thread = vectors,
            .blocks_per_expert = static_cast<int>(blocks),
            .aligned = aligned_};
  }

  void run_cuda(const SwigluPlan& plan, const onepass_context& context) const {
    swiglu_cuda(params_, plan, context.stream);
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
