#include "ops/select/top_k.h"

#include <array>

#include "onepass/select.h"
#include "ops/common/entry.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr auto kRules = std::to_array<ValueRule>({
    {"top_k", "starts", "from 0 to the width of scores"},
    {"top_k", "ends", "from 0 to the width of scores"},
});

class TopK {
 public:
  TopK(const onepass_top_k_args& args, Call& call) {
    const Tensor scores = call.required("scores", args.scores);
    starts_ = call.optional("starts", args.starts);
    ends_ = call.optional("ends", args.ends);
    const Tensor indices = call.required("indices", args.indices, Access::kWrite);

    scores.expect_dtype({ONEPASS_FLOAT32, ONEPASS_FLOAT16, ONEPASS_BFLOAT16})
        .expect_shape({Tensor::kAny, Tensor::kAny})
        .expect_contiguous_rows()
        .expect_bounded_elements();
    if (scores.size(1) > ONEPASS_MAX_CANDIDATES) {
      reject("scores", concat("at most ", int{ONEPASS_MAX_CANDIDATES}, " columns"), scores.size(1),
             ONEPASS_UNSUPPORTED);
    }
    for (const Tensor& bound : {starts_, ends_})
      bound.expect_index_dtype().expect_shape({scores.size(0)});
    indices.expect_dtype({ONEPASS_INT32})
        .expect_shape({scores.size(0), Tensor::kAny})
        .expect_contiguous_rows();

    params_ = {.scores = scores.rows(),
               .indices = indices.rows(),
               .starts = starts_.integers(),
               .ends = ends_.integers(),
               .rows = scores.count(0),
               .columns = scores.count(1),
               .k = indices.count(1),
               .dtype = scores.dtype()};
  }

  void check_values(const ValueChecker& checker) const {
    if (empty()) return;
    for (const Tensor& bound : {starts_, ends_}) checker.expect_between(bound, 0, params_.columns);
  }

  [[nodiscard]] bool empty() const { return params_.rows == 0 || params_.k == 0; }
  void run_cpu() const { top_k_cpu(params_); }

  [[nodiscard]] TopKPlan plan(const Gpu& gpu) const { return plan_top_k(params_, gpu); }

  void run_cuda(const TopKPlan& plan, const onepass_context& context) const {
    TopKParams params = params_;
    params.log = BadValueLog(kRules);
    if (plan.method == SelectMethod::kParts) {
      if_built<Suffix::kSm80, top_k_in_parts_cuda>(params, plan, context);
    } else {
      top_k_cuda(params, plan, context.stream);
    }
  }

 private:
  Tensor starts_;
  Tensor ends_;
  TopKParams params_{};
};

}  // namespace

TopKPlan plan_top_k(const TopKParams& params, const Gpu& gpu) {
  // One warp takes long over a row, so it takes many rows at once to keep the memory busy.
  constexpr int kLeastWarps = 4;   // On each multiprocessor.
  constexpr int kLargestK = 1024;  // With more, too few warps fit in shared memory.
  constexpr size_t kMaxWorkspaceBytes = size_t{64} << 20;
  if (params.rows < kLeastWarps * gpu.multiprocessors || params.k > kLargestK) {
    if (const auto parts =
            plan_part_select(params.rows, params.columns, params.k, kMaxWorkspaceBytes, gpu)) {
      return {.method = SelectMethod::kParts,
              .launch = gpu.accept(parts->shape(params.rows)),
              .part_selection = *parts,
              .workspace_bytes = parts->workspace_bytes(params.rows),
              .counter_bytes = parts->counter_bytes(params.rows)};
    }
    const RadixSelectPlan selection = plan_radix_select(params.rows, params.columns, gpu);
    return {.method = SelectMethod::kRadix, .launch = gpu.accept(selection.shape(params.rows))};
  }
  const auto selection = WarpSelectPlan::for_best(params.k);
  return {
      .method = SelectMethod::kWarp,
      .launch = gpu.accept(
          {.blocks = params.rows, .threads = kWarpSize, .shared_bytes = selection.memory_bytes()}),
      .warp_selection = selection};
}

}  // namespace onepass

onepass_status onepass_top_k_query(const onepass_top_k_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::TopK>("top_k", args, needs);
}

onepass_status onepass_top_k(const onepass_top_k_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::TopK>("top_k", args, context);
}
