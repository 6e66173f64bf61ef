#include "ops/moe/moe.h"

#include "onepass/moe.h"
#include "ops/common/entry.h"
#include "ops/moe/expert_checks.h"
#include "ops/moe/moe_plan.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

class Moe {
 public:
  Moe(const onepass_moe_args& args, Call& call) {
    const Tensor x = call.required("x", args.x);
    const Tensor x_scales = call.optional("x_scales", args.x_scales);
    const Tensor shared = call.optional("shared", args.shared);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    const bool adds_in_place = shared && shared.data() == out.data();
    call.allow_in_place(out, adds_in_place ? shared : x);

    params_ =
        check_experts(call, x.expect_shape({kAny, kAny}), x_scales, out, ExpertArgs::of(args));
    check_routing(args, call);
    check_matrix_layout(shared.expect_dtype({params_.dtype}).expect_shape(x.shape()));
    params_.shared = shared.rows();
    require_finite("scale", args.scale);
    params_.scale = args.scale == 0 ? 1 : args.scale;
  }

  [[nodiscard]] bool empty() const { return params_.shape.tokens == 0; }
  void run_cpu() const { moe_cpu(params_); }

  [[nodiscard]] MoePlan plan(const Gpu& gpu) const { return plan_moe(params_.shape, gpu); }

  void run_cuda(const MoePlan& plan, const onepass_context& context) const {
    moe_cuda(params_, plan, context);
  }

 private:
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
                       .token_count = TokenCount(call.optional("token_count", args.token_count)),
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
