#include "ops/moe/moe.h"

#include "core/formats.h"
#include "onepass/moe.h"
#include "ops/common/entry.h"
#include "ops/common/row_output.h"
#include "ops/moe/moe_plan.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

ExpertWeights check_experts(const Tensor& weight, const Tensor& scales) {
  weight.expect_contiguous_rows().expect_rows_aligned_to(16);
  const bool is_fp8 = weight.dtype() == ONEPASS_FLOAT8_E4M3;
  if (is_fp8 && !scales)
    reject(scales.name(), concat("a tensor, since ", weight.name(), " is float8_e4m3fn"), "none");
  if (!is_fp8 && scales) reject(scales.name(), "none for 16-bit weights", "a tensor");
  scales.expect_dtype({ONEPASS_FLOAT32})
      .expect_shape(
          {weight.size(0), weight.size(1) / kWeightBlock, weight.size(2) / kFp8GroupSize});
  return {.rows = weight.byte_strided(), .scales = scales.strided()};
}

class Moe {
 public:
  Moe(const onepass_moe_args& args, Call& call) {
    const Tensor x = call.required("x", args.x);
    x.expect_activation_dtype().expect_shape({kAny, kAny});
    params_.shape.tokens = x.count(0);
    params_.shape.hidden = x.checked_width(kFp8GroupSize);
    params_.dtype = x.dtype();
    check_weights(args, call);
    check_routing(args, call);

    const Tensor shared = call.optional("shared", args.shared);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const bool adds_in_place = shared && shared.data() == out.data();
    call.allow_in_place(out, adds_in_place ? shared : x);
    for (const Tensor& tensor : {x, shared, out})
      check_matrix_layout(tensor.expect_dtype({x.dtype()}).expect_shape(x.shape()));
    params_.x = x.rows();
    params_.shared = shared.rows();
    params_.out = out.rows();

    require_finite("scale", args.scale);
    params_.scale = args.scale == 0 ? 1 : args.scale;
    params_.swiglu = check_swiglu_steps(args);
    params_.fp8 = check_fp8_options(args.fp8, args.multiply_by_inverse);
  }

  [[nodiscard]] bool empty() const { return params_.shape.tokens == 0; }
  void run_cpu() const { moe_cpu(params_); }

  [[nodiscard]] MoePlan plan(const Gpu& gpu) const { return plan_moe(params_.shape, gpu); }

  void run_cuda(const MoePlan& plan, const onepass_context& context) const {
    moe_cuda(params_, plan, context);
  }

 private:
  void check_weights(const onepass_moe_args& args, Call& call) {
    MoeShape& shape = params_.shape;
    const Tensor gate_up = call.required("gate_up_weight", args.gate_up_weight);
    const Tensor down = call.required("down_weight", args.down_weight);
    gate_up.expect_dtype({params_.dtype, ONEPASS_FLOAT8_E4M3})
        .expect_shape({kAny, kAny, shape.hidden});
    shape.experts = gate_up.count(0);
    if (shape.experts == 0) reject(gate_up.name(), "at least 1 expert", 0);
    if (shape.experts > ONEPASS_MAX_EXPERTS) {
      reject(gate_up.name(), concat("at most ", int{ONEPASS_MAX_EXPERTS}, " experts"),
             shape.experts, ONEPASS_UNSUPPORTED);
    }
    if (const int rows = gate_up.count(1); rows == 0 || rows % (2 * kWeightBlock) != 0) {
      reject(gate_up.name(),
             concat("a gate and an up whose width is a positive multiple of ", kWeightBlock),
             concat(rows, " rows for the two"), ONEPASS_UNSUPPORTED);
    }
    shape.width = gate_up.count(1) / 2;
    shape.is_fp8 = gate_up.dtype() == ONEPASS_FLOAT8_E4M3;
    down.expect_dtype({gate_up.dtype()}).expect_shape({shape.experts, shape.hidden, shape.width});
    params_.gate_up = check_experts(gate_up, call.optional("gate_up_scales", args.gate_up_scales));
    params_.down = check_experts(down, call.optional("down_scales", args.down_scales));
  }

  void check_routing(const onepass_moe_args& args, Call& call) {
    MoeShape& shape = params_.shape;
    const Tensor ids = call.required("ids", args.ids);
    const Tensor weights = call.required("weights", args.weights);
    const Tensor map = call.optional("expert_map", args.expert_map);
    shape.top_k = ids.expect_index_dtype().expect_shape({shape.tokens, kAny}).count(1);
    if (shape.top_k == 0) reject("ids", "at least 1 route a token", 0);
    if (shape.top_k > ONEPASS_MAX_ROUTES) {
      reject("ids", concat("at most ", int{ONEPASS_MAX_ROUTES}, " routes a token"), shape.top_k,
             ONEPASS_UNSUPPORTED);
    }
    if (const int64_t routes = int64_t{shape.tokens} * shape.top_k; routes > kMaxCount)
      reject("ids", concat("at most ", kMaxCount, " routes"), routes);
    weights.expect_dtype({ONEPASS_FLOAT32, params_.dtype})
        .expect_shape(ids.shape())
        .expect_contiguous_rows();
    map.expect_index_dtype().expect_shape({kAny});
    shape.known_ids = map ? map.count(0) : shape.experts;
    params_.routing = {.ids = ids.integers(),
                       .expert_map = map.integers(),
                       .weights = weights.rows(),
                       .top_k = Divisor(shape.top_k),
                       .experts = shape.experts,
                       .known_ids = shape.known_ids,
                       .weight_dtype = weights.dtype()};
  }

  MoeParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_moe_query(const onepass_moe_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::Moe>("moe", args, needs);
}

onepass_status onepass_moe(const onepass_moe_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::Moe>("moe", args, context);
}
