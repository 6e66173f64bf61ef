#include "ops/linear/linear.h"

#include <array>
#include <string_view>
#include <variant>
#include <vector>

#include "ops/common/entry.h"
#include "ops/common/row_output.h"
#include "ops/linear/linear_gemm.h"
#include "ops/matmul/matmul.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

struct Names {
  std::string_view weight;
  std::string_view scales;
  std::string_view bias;
  std::string_view out;
};

constexpr std::array<Names, ONEPASS_MAX_PROJECTIONS> kNames{{
    {"weight_0", "scales_0", "bias_0", "out_0"},
    {"weight_1", "scales_1", "bias_1", "out_1"},
    {"weight_2", "scales_2", "bias_2", "out_2"},
    {"weight_3", "scales_3", "bias_3", "out_3"},
}};

class Linear {
 public:
  struct Plan {
    std::variant<LinearPlan, LinearGemmPlan> chosen;
    size_t workspace_bytes;
    size_t counter_bytes;
  };

  Linear(const onepass_linear_args& args, Call& call)
      : x_(call.required("x", args.x)),
        has_groups_(call.required(kNames[0].weight, args.projections[0].weight).rank() == 3) {
    check_tokens();
    params_.norm = check_row_norm(call.optional("norm_weight", args.norm_weight), params_.k,
                                  params_.dtype, args.norm_eps, args.unit_offset);
    params_.fp8 = check_fp8_options(args.fp8, args.multiply_by_inverse);
    for (int index = 0; index < ONEPASS_MAX_PROJECTIONS; ++index)
      check_projection(args.projections[index], index, call);
  }

  [[nodiscard]] bool empty() const { return empty_; }
  void run_cpu() const { linear_cpu(params_); }

  [[nodiscard]] Plan plan(const Gpu& gpu) const {
    const auto with_needs = [](const auto& chosen) {
      return Plan{chosen, chosen.workspace_bytes, chosen.counter_bytes};
    };
    return has_many_tokens() ? with_needs(plan_linear_gemm(params_, gpu))
                             : with_needs(plan_linear(params_, gpu));
  }

  void run_cuda(const Plan& plan, const onepass_context& context) const {
    std::visit([&](const auto& chosen) { run(chosen, context); }, plan.chosen);
  }

 private:
  [[nodiscard]] bool has_many_tokens() const { return params_.tokens > ONEPASS_MAX_LINEAR_TOKENS; }

  void run(const LinearGemmPlan& plan, const onepass_context& context) const {
    linear_gemm_cuda(params_, plan, context);
  }

  void run(const LinearPlan& plan, const onepass_context& context) const {
    switch (plan.layout.kernel) {
      case LinearKernel::kFewTokens:
        linear_few_tokens_cuda(params_, plan, context.stream);
        break;
      case LinearKernel::kSplitK:
        if_built<Suffix::kSm90, linear_split_k_cuda>(params_, plan, context.stream);
        break;
      case LinearKernel::kPrepared:
        if_built<Suffix::kSm80, linear_prepared_cuda>(params_, plan, context);
        break;
    }
  }

  void check_tokens() {
    params_.k = x_.expect_activation_dtype().checked_width(8);
    params_.dtype = x_.dtype();
    if (has_groups_ && x_.rank() < 2)
      reject("x", "an axis of groups, since weight_0 has one", "shape " + list_text(x_.shape()));
    const int rows = x_.expect_contiguous_rows().expect_rows_aligned_to(16).row_count();
    params_.groups = has_groups_ ? x_.count(-2) : 1;
    params_.tokens = rows == 0 ? 0 : rows / params_.groups;
    params_.x = by_group(x_);
  }

  void check_projection(const onepass_projection& given, int index, Call& call) {
    const Names& names = kNames.at(index);
    const Tensor weight =
        index == 0 ? Tensor(names.weight, given.weight) : call.optional(names.weight, given.weight);
    const Tensor scales = call.optional(names.scales, given.scales);
    const Tensor bias = call.optional(names.bias, given.bias);
    const Tensor out = call.optional(names.out, given.out, Access::kWrite);
    for (const Tensor& tensor : {weight, scales, bias, out}) {
      if (tensor && (!weight || index > params_.count)) {
        reject(kNames.at(params_.count).weight,
               concat("a tensor, since ", tensor.name(), " is given"), "none");
      }
    }
    if (!weight) return;

    weight.expect_dtype({params_.dtype, ONEPASS_FLOAT32, ONEPASS_FLOAT8_E4M3});
    if (has_many_tokens() && weight.dtype() != ONEPASS_FLOAT8_E4M3) {
      reject("x",
             concat("at most ", int{ONEPASS_MAX_LINEAR_TOKENS}, " tokens with a weight of ",
                    dtype_name(weight.dtype()), ", beyond which a GEMM library is faster"),
             params_.tokens, ONEPASS_UNSUPPORTED);
    }
    expect_per_group(weight, {kAny, params_.k});
    const int rows = weight.expect_countable_rows().count(-2);
    weight.expect_contiguous_rows().expect_rows_aligned_to(16);
    check_scales(scales, weight, names);
    expect_per_group(bias.expect_dtype({params_.dtype, ONEPASS_FLOAT32}), {rows});
    if (!out) reject(names.out, "a tensor", "none");
    out.expect_dtype({params_.dtype, ONEPASS_FLOAT32}).expect_rows_like(x_, rows);
    params_.projections.at(params_.count++) = {
        .weight = with_groups(weight.strided()),
        .scales = with_groups(scales.byte_strided()),
        .bias = bias.expect_contiguous_rows().float_array(),
        .bias_stride = bias && has_groups_ ? bias.stride(0) : 0,
        .out = by_group(out.expect_contiguous_rows()),
        .rows = rows,
        .weight_dtype = weight.dtype(),
        .scale_dtype = scales.dtype(),
        .is_out_float32 = out.dtype() == ONEPASS_FLOAT32};
    empty_ = empty_ && out.empty();
  }

  void check_scales(const Tensor& scales, const Tensor& weight, const Names& names) const {
    if (weight.dtype() != ONEPASS_FLOAT8_E4M3) {
      if (scales)
        reject(names.scales, concat("none for a weight of ", dtype_name(weight.dtype())),
               "a tensor");
      return;
    }
    if (!scales) reject(names.scales, "a tensor, since the weight is float8_e4m3fn", "none");
    expect_per_group(expect_block_scale_dtype(scales),
                     {ceil_div(weight.count(-2), kWeightBlock),
                      weight.checked_width(kFp8GroupSize) / kFp8GroupSize});
  }

  void expect_per_group(const Tensor& tensor, std::vector<int64_t> shape) const {
    if (has_groups_) shape.insert(shape.begin(), params_.groups);
    tensor.expect_shape(shape);
  }

  [[nodiscard]] GroupedRows by_group(const Tensor& tensor) const {
    if (!has_groups_) return {.tokens = tensor.rows(), .group_stride = 0};
    return {.tokens = tensor.collapse_first(tensor.rank() - 2), .group_stride = tensor.stride(-2)};
  }

  [[nodiscard]] Strided with_groups(const Strided& matrix) const {
    return has_groups_ ? matrix : Strided{matrix.data, {0, matrix.strides[0], matrix.strides[1]}};
  }

  Tensor x_;
  bool has_groups_;
  bool empty_ = true;
  LinearParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_linear_query(const onepass_linear_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::Linear>("linear", args, needs);
}

onepass_status onepass_linear(const onepass_linear_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::Linear>("linear", args, context);
}
