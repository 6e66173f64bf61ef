#include "ops/attention/masked_attention.h"

#include "onepass/attention.h"
#include "ops/attention/masked_plan.h"
#include "ops/entry.h"

namespace onepass {
namespace {

bool starts_each_row_of(const Tensor& v, const Tensor& k) {
  for (int axis = 0; axis < 3; ++axis) {
    if (k.size(axis) > 1 && v.stride(axis) != k.stride(axis)) return false;
  }
  return v.data() == k.data();
}

class MaskedAttention {
 public:
  MaskedAttention(const onepass_masked_attention_args& args, Call& call) {
    const Tensor q = call.required("q", args.q);
    const Tensor k = call.required("k", args.k);
    const Tensor v = call.required("v", args.v);
    const Tensor mask = call.required("mask", args.mask);
    const Tensor sinks = call.optional("sinks", args.sinks);
    const Tensor out = call.required("out", args.out, Access::kWrite);

    const AttentionParams attention =
        check_attention({q, k, v, sinks, out, args.scale, args.softcap},
                        {{64, 64}, {96, 96}, {128, 128}, {256, 256}, {512, 512}, {576, 512}});
    const bool one_mask = mask.rank() == 3 && mask.size(0) == 1;
    mask.expect_shape({one_mask ? 1 : attention.batch, attention.queries, k.size(1)});
    check_mask_format(mask);

    params_ = {.attention = attention,
               .k = k.strided(),
               .v = v.strided(),
               .mask = mask.reals(),
               .mask_batch_stride = one_mask ? 0 : mask.stride(0),
               .mask_query_stride = mask.stride(1),
               .columns = k.count(1),
               .values_in_keys = starts_each_row_of(v, k)};
  }

  [[nodiscard]] bool empty() const { return params_.attention.empty(); }
  void run_cpu() const { masked_attention_cpu(params_); }

  [[nodiscard]] GatherPlan plan(const Gpu& gpu) const {
    return plan_masked_attention(params_, gpu);
  }

  void run_cuda(const GatherPlan& plan, const onepass_context& context) const {
    masked_attention_cuda(params_, plan, context);
  }

 private:
  MaskedAttentionParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_masked_attention_query(const onepass_masked_attention_args* args,
                                              onepass_needs* needs) {
  return onepass::query_op<onepass::MaskedAttention>("masked_attention", args, needs);
}

onepass_status onepass_masked_attention(const onepass_masked_attention_args* args,
                                        const onepass_context* context) {
  return onepass::run_op<onepass::MaskedAttention>("masked_attention", args, context);
}
