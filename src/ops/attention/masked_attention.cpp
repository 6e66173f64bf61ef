#include "ops/attention/masked_attention.h"

#include "onepass/attention.h"
#include "ops/attention/many_rows_plan.h"
#include "ops/entry.h"

namespace onepass {
namespace {

// A split with fewer columns would cost more to merge than it saves.
constexpr int kLeastColumnsPerSplit = 64;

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
               .queries = Divisor(std::max(attention.queries, 1)),
               .columns = k.count(1)};
    values_in_keys_ = starts_each_row_of(v, k);
  }

  [[nodiscard]] bool empty() const { return params_.attention.empty(); }
  void run_cpu() const { masked_attention_cpu(params_); }

  [[nodiscard]] MaskedAttentionPlan plan(const Gpu& gpu) const {
    const AttentionParams& attention = params_.attention;
    const FewRowsWork work{.key_sets = attention.batch * attention.queries * attention.kv_heads,
                           .rows_per_set = attention.group,
                           .max_splits = std::max(params_.columns / kLeastColumnsPerSplit, 1),
                           .source_bytes = sizeof(ColumnQueue),
                           .values_in_keys = values_in_keys_,
                           .crowding = kGatherCrowding};
    if (!suits_many_rows(attention, work) || params_.columns == 0) {
      const FewRowsPlan core = plan_few_rows(attention, work, gpu);
      return {.core = core,
              .workspace_bytes = core.workspace_bytes,
              .counter_bytes = core.counter_bytes};
    }
    const FewRowsPlan core = plan_many_rows(attention, work, gpu);
    const MaskBitmap bitmap{
        .vectors = ceil_div(params_.columns, MaskBitmap::kVectorColumns),
        .rows = (params_.mask_batch_stride == 0 ? 1 : attention.batch) * attention.queries};
    const size_t bitmap_bytes =
        size_t{MaskBitmap::kVectorColumns} / 8 * bitmap.vectors * bitmap.rows;
    return {.core = core,
            .bitmap = bitmap,
            .workspace_bytes = core.workspace_bytes + bitmap_bytes,
            .counter_bytes = core.counter_bytes};
  }

  void run_cuda(const MaskedAttentionPlan& plan, const onepass_context& context) const {
    if (plan.bitmap.rows == 0) {
      masked_attention_few_rows_cuda(params_, plan.core, context);
      return;
    }
    MaskBitmap bitmap = plan.bitmap;
    bitmap.data = static_cast<std::byte*>(context.workspace) + plan.core.workspace_bytes;
    masked_attention_many_rows_cuda(params_, plan.core, bitmap, context);
  }

 private:
  MaskedAttentionParams params_{};
  bool values_in_keys_ = false;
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
