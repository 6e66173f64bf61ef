#include "ops/moe/route/route.h"

#include "ops/common/entry.h"
#include "ops/matmul/matmul.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

class Route {
 public:
  Route(const onepass_route_args& args, Call& call) {
    check_product(args, call);
    check_formula(args);
    check_groups(args);
    check_table(args, call);
    check_results(args, call);
    params_.token_count = TokenCount(call.optional("token_count", args.token_count));
  }

  [[nodiscard]] bool empty() const { return params_.shape.tokens == 0; }
  void run_cpu() const { route_cpu(params_); }
  [[nodiscard]] RoutePlan plan(const Gpu& gpu) const { return plan_route(params_.shape, gpu); }

  void run_cuda(const RoutePlan& plan, const onepass_context& context) const {
    switch (plan.kernel) {
      case RouteKernel::kFewTokens:
        route_few_tokens_cuda(params_, plan, context);
        break;
      case RouteKernel::kManyTokens:
        if_built<Suffix::kSm90a, route_many_tokens_cuda>(params_, plan, context.stream);
        break;
      case RouteKernel::kTiled:
        if_built<Suffix::kSm80, route_tiled_cuda>(params_, plan, context);
        break;
    }
  }

 private:
  void check_product(const onepass_route_args& args, Call& call) {
    const Tensor x = call.required("x", args.x);
    const Tensor weight = call.required("weight", args.weight);
    const int hidden = x.expect_activation_dtype().expect_shape({kAny, kAny}).checked_width(8);
    const int experts =
        weight.expect_dtype({x.dtype(), ONEPASS_FLOAT32}).expect_shape({kAny, hidden}).count(0);
    if (experts == 0) reject("weight", "at least 1 expert", 0);
    if (experts > ONEPASS_MAX_EXPERTS) {
      reject("weight", concat("at most ", int{ONEPASS_MAX_EXPERTS}, " experts"), experts,
             ONEPASS_UNSUPPORTED);
    }
    check_matrix_layout(x);
    check_matrix_layout(weight);
    const auto by_expert = [&](const Tensor& bias) {
      bias.expect_dtype({ONEPASS_FLOAT32, x.dtype()}).expect_shape({experts});
      return bias.expect_contiguous().float_array();
    };
    params_ = {.shape = {.tokens = x.count(0),
                         .hidden = hidden,
                         .experts = experts,
                         .is_weight_float32 = weight.dtype() == ONEPASS_FLOAT32},
               .x = x.rows(),
               .weight = weight.rows(),
               .bias = by_expert(call.optional("bias", args.bias)),
               .logit_bias = by_expert(call.optional("logit_bias", args.logit_bias)),
               .dtype = x.dtype()};
  }

  void check_formula(const onepass_route_args& args) {
    if (args.k < 1 || args.k > params_.shape.experts)
      reject("k", concat("1 to the ", params_.shape.experts, " experts"), args.k);
    if (args.k > ONEPASS_MAX_ROUTES)
      reject("k", concat("at most ", int{ONEPASS_MAX_ROUTES}), args.k, ONEPASS_UNSUPPORTED);
    if (args.score < ONEPASS_SCORE_SIGMOID || args.score > ONEPASS_SCORE_SQRT_SOFTPLUS)
      reject("score", "a onepass_score", args.score);
    require_finite("scale", args.scale);
    require_finite("shared_weight", args.shared_weight);
    params_.top_k = args.k;
    params_.score = static_cast<onepass_score>(args.score);
    params_.scale = args.scale == 0 ? 1 : args.scale;
    params_.shared_weight = args.shared_weight;
    params_.normalize = !args.skip_normalization;
    params_.round_logits = args.round_logits;
  }

  void check_groups(const onepass_route_args& args) {
    const int experts = params_.shape.experts;
    const int groups = args.groups == 0 ? 1 : args.groups;
    if (groups < 0 || experts % groups != 0 || (groups > 1 && groups == experts))
      reject("groups", concat("equal groups of at least 2 of the ", experts, " experts"), groups);
    if (groups > ONEPASS_MAX_EXPERT_GROUPS) {
      reject("groups", concat("at most ", int{ONEPASS_MAX_EXPERT_GROUPS}), groups,
             ONEPASS_UNSUPPORTED);
    }
    const int kept = args.top_groups == 0 ? groups : args.top_groups;
    if (const int least = ceil_div(args.k, experts / groups); kept < least || kept > groups)
      reject("top_groups", concat(least, " to ", groups, ", to hold k experts"), kept);
    params_.groups = groups;
    params_.top_groups = kept;
    params_.group_size = Divisor(experts / groups);
  }

  void check_table(const onepass_route_args& args, Call& call) {
    const Tensor table = call.optional("table", args.table);
    const Tensor token_ids = call.optional("token_ids", args.token_ids);
    if (!table && token_ids) reject("table", "a tensor, since token_ids is given", "none");
    if (!table) return;
    if (!token_ids) reject("token_ids", "a tensor, since table is given", "none");
    if (params_.bias) reject("bias", "none, since table chooses the experts", "a tensor");
    if (params_.top_groups < params_.groups)
      reject("top_groups", "all groups, since table chooses the experts", params_.top_groups);
    params_.vocabulary = table.expect_index_dtype().expect_shape({kAny, args.k}).count(0);
    params_.table = table.byte_strided();
    params_.table_dtype = table.dtype();
    params_.token_ids =
        token_ids.expect_index_dtype().expect_shape({params_.shape.tokens}).integers();
  }

  void check_results(const onepass_route_args& args, Call& call) {
    const auto rows = [&](const Tensor& out, onepass_dtype dtype, int width) {
      out.expect_dtype({dtype}).expect_shape({params_.shape.tokens, width});
      return out.expect_contiguous_rows().rows();
    };
    const int routes = args.k + (args.shared_weight != 0 ? 1 : 0);
    params_.weights =
        rows(call.required("weights", args.weights, Access::kWrite), ONEPASS_FLOAT32, routes);
    params_.ids = rows(call.required("ids", args.ids, Access::kWrite), ONEPASS_INT32, routes);
    params_.logits = rows(call.optional("logits", args.logits, Access::kWrite), ONEPASS_FLOAT32,
                          params_.shape.experts);
  }

  RouteParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_route_query(const onepass_route_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::Route>("route", args, needs);
}

onepass_status onepass_route(const onepass_route_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::Route>("route", args, context);
}
