#include "ops/attention/masked/masked_attention.h"

#include "onepass/attention.h"
#include "ops/attention/masked/masked_plan.h"
#include "ops/attention/masked/q8_rows.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;
constexpr int kQ8Bytes = sizeof(Q8Block);

bool starts_each_row_of(const Tensor& v, const Tensor& k) {
  for (int axis = 0; axis < 3; ++axis) {
    if (k.size(axis) > 1 && v.stride(axis) != k.stride(axis)) return false;
  }
  return v.data() == k.data();
}

// Returns the channels of a row of k or v.
int check_rows(const Tensor& cache, onepass_dtype dtype, bool is_q8) {
  if (!is_q8) return cache.expect_dtype({dtype}).expect_rows_aligned_to(16).count(3);
  cache.expect_dtype({ONEPASS_UINT8}).expect_rows_aligned_to(alignof(Q8Block));
  if (cache.size(3) % kQ8Bytes != 0)
    reject(cache.name(), concat("rows of whole q8_0 blocks, ", kQ8Bytes, " bytes each"),
           cache.size(3));
  return cache.count(3) / kQ8Bytes * Q8Block::kChannels;
}

class MaskedAttention {
 public:
  MaskedAttention(const onepass_masked_attention_args& args, Call& call)
      : q_(call.required("q", args.q)), k_(call.required("k", args.k)) {
    check_keys(args, call);
    check_queries(args, call);
    check_mask(call.required("mask", args.mask));
  }

  [[nodiscard]] bool empty() const { return params_.attention.empty(); }
  void run_cpu() const { masked_attention_cpu(params_); }

  [[nodiscard]] MaskedPlan plan(const Gpu& gpu) const {
    return plan_masked_attention(params_, gpu);
  }

  void run_cuda(const MaskedPlan& plan, const onepass_context& context) const {
    masked_attention_cuda(params_, plan, context);
  }

 private:
  void check_keys(const onepass_masked_attention_args& args, Call& call) {
    const Tensor v = call.required("v", args.v);
    const bool is_q8 = args.row_format == ONEPASS_ROWS_Q8_0;
    if (!is_q8 && args.row_format != ONEPASS_ROWS_PLAIN)
      reject("row_format", "plain or q8_0 rows", args.row_format);
    q_.expect_shape({kAny, kAny, kAny, kAny});
    AttentionParams& attention = params_.attention;
    attention.is_fp32 = q_.dtype() == ONEPASS_FLOAT32;
    if (is_q8) {
      q_.expect_dtype({ONEPASS_FLOAT16, ONEPASS_FLOAT32});
      attention.dtype = ONEPASS_FLOAT16;
    } else {
      q_.expect_dtype({ONEPASS_FLOAT16, ONEPASS_BFLOAT16, ONEPASS_FLOAT32});
      attention.dtype = (attention.is_fp32 ? k_ : q_).expect_activation_dtype().dtype();
    }
    const int64_t width = is_q8 ? q_.size(3) / Q8Block::kChannels * kQ8Bytes : q_.size(3);
    k_.expect_shape({q_.size(0), kAny, kAny, width});
    v.expect_shape({k_.size(0), k_.size(1), k_.size(2), kAny});
    check_rows(k_, attention.dtype, is_q8);
    attention.sizes = {.key = q_.count(3), .value = check_rows(v, attention.dtype, is_q8)};
    check_head_sizes(
        attention.sizes,
        {{64, 64}, {96, 96}, {128, 96}, {128, 128}, {256, 256}, {512, 512}, {576, 512}});
    attention.kv_heads = k_.count(2);
    params_.k = k_.strided();
    params_.v = v.strided();
    params_.columns = k_.count(1);
    params_.values_in_keys = starts_each_row_of(v, k_);
    params_.is_q8 = is_q8;
  }

  void check_queries(const onepass_masked_attention_args& args, Call& call) {
    const Tensor sinks = call.optional("sinks", args.sinks);
    const Tensor out = call.required("out", args.out, Access::kWrite);
    AttentionParams& attention = params_.attention;
    out.expect_rows_like(q_, attention.sizes.value).expect_dtype({q_.dtype()});
    q_.expect_countable_rows();
    require_finite("scale", args.scale);
    require_not_negative("softcap", args.softcap);
    attention.q = q_.expect_rows_aligned_to(16).strided();
    attention.out = out.expect_rows_aligned_to(16).strided();
    attention.batch = q_.count(0);
    attention.queries = q_.count(1);
    attention.group = check_group(q_.count(2), attention.kv_heads);
    attention.sinks = check_sinks(sinks, q_.dtype(), q_.count(2));
    attention.scale = args.scale;
    attention.softcap = args.softcap;
  }

  void check_mask(const Tensor& mask) {
    const bool is_shared = mask.rank() == 3 && mask.size(0) == 1;
    mask.expect_shape({is_shared ? 1 : q_.size(0), q_.size(1), k_.size(1)});
    check_mask_format(mask);
    params_.mask = mask.float_array();
    params_.mask_batch_stride = is_shared ? 0 : mask.stride(0);
    params_.mask_query_stride = mask.stride(1);
  }

  Tensor q_;
  Tensor k_;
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
