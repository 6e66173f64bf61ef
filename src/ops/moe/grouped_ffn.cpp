#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "onepass/moe.h"
#include "ops/common/entry.h"
#include "ops/moe/expert_checks.h"
#include "ops/moe/moe_plan.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

constexpr std::array kRules{
    ValueRule{"grouped_ffn", "counts", "from 0 to the rows of an expert"},
    ValueRule{"grouped_ffn", "ends", "from the aligned end before it to the number of rows"}};

class GroupedFfn {
 public:
  GroupedFfn(const onepass_grouped_ffn_args& args, Call& call) {
    const Tensor x = call.required("x", args.x);
    const Tensor x_scales = call.optional("x_scales", args.x_scales);
    const Tensor counts = call.optional("counts", args.counts);
    const Tensor ends = call.optional("ends", args.ends);
    const Tensor weights = call.optional("weights", args.weights);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    call.allow_in_place(out, x);

    if (!counts && !ends) reject("counts", "a tensor, or else ends", "neither");
    if (counts && ends) reject("counts", "none, since ends is given", "a tensor");
    if (args.alignment < 0) reject("alignment", "a positive number", args.alignment);
    if (counts && args.alignment > 1) reject("alignment", "1 with counts", args.alignment);
    counts ? x.expect_shape({kAny, kAny, kAny}) : x.expect_shape({kAny, kAny});
    params_ = check_experts(call, x, x_scales, out, ExpertArgs::of(args));

    MoeShape& shape = params_.shape;
    if (counts) x.expect_shape({shape.experts, kAny, kAny});
    table_ = counts ? counts : ends;
    table_.expect_index_dtype().expect_shape({shape.experts});
    weights.expect_dtype({ONEPASS_FLOAT32, params_.dtype})
        .expect_shape(x.shape().first(x.rank() - 1));
    shape.top_k = 1;
    shape.known_ids = shape.experts;
    shape.is_grouped = true;
    params_.routing = {.weights = weights.collapse_first(weights.rank()),
                       .top_k = Divisor(1),
                       .experts = shape.experts,
                       .weight_dtype = weights.dtype()};
    params_.groups = {.table = table_.integers(),
                      .rule = counts ? GroupRule::kCount : GroupRule::kEnd,
                      .rows = shape.tokens,
                      .spacing = counts ? x.count(1) : std::max(args.alignment, 1)};
  }

  [[nodiscard]] bool empty() const { return params_.shape.tokens == 0; }
  void run_cpu() const { grouped_ffn_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    if (empty()) return;
    std::vector<int64_t> copy;
    RowGroups groups = params_.groups;
    groups.table = checker.host_view(table_, copy);
    for (int expert = 0; expert < params_.shape.experts; ++expert) {
      if (!groups.of(expert).is_bad) continue;
      reject(concat(table_.name(), "[", expert, "]"),
             concat("a value ", kRules.at(static_cast<size_t>(groups.rule)).expected),
             groups.table.at(expert));
    }
  }

  [[nodiscard]] MoePlan plan(const Gpu& gpu) const { return plan_moe(params_.shape, gpu); }

  void run_cuda(const MoePlan& plan, const onepass_context& context) const {
    MoeParams params = params_;
    params.groups.log = BadValueLog(kRules);
    moe_cuda(params, plan, context);
  }

 private:
  MoeParams params_{};
  Tensor table_;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_grouped_ffn_query(const onepass_grouped_ffn_args* args,
                                         onepass_needs* needs) {
  return onepass::query_op<onepass::GroupedFfn>("grouped_ffn", args, needs);
}

onepass_status onepass_grouped_ffn(const onepass_grouped_ffn_args* args,
                                   const onepass_context* context) {
  return onepass::run_op<onepass::GroupedFfn>("grouped_ffn", args, context);
}
