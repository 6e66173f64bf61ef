#include "ops/hyper/hyper_connection.h"

#include "onepass/hyper.h"
#include "ops/common/entry.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr int kMaxSinkhornRounds = 1000;

// `tensor` must be given exactly if `is_needed`, which `reason` puts in words.
void expect_given_if(const Tensor& tensor, std::string_view name, bool is_needed,
                     std::string_view reason) {
  if (is_needed && !tensor) reject(name, concat("a tensor with ", reason), "none");
  if (!is_needed && tensor) reject(name, concat("none without ", reason), "a tensor");
}

RmsFormula check_norm(std::string_view name, float eps, int width) {
  require_not_negative(name, eps);
  return RmsFormula::of(width, eps);
}

class HyperConnection {
 public:
  HyperConnection(const onepass_hyper_connection_args& args, Call& call)
      : streams_(call.required("streams", args.streams)) {
    streams_.expect_activation_dtype().expect_shape({Tensor::kAny, kStreams, Tensor::kAny});
    params_.width = streams_.checked_width(8, kMaxHyperWidth);
    params_.tokens = streams_.count(0);
    params_.dtype = streams_.dtype();
    params_.streams = streams_.expect_rows_aligned_to(16).strided();
    check_write_back(args, call);
    check_read(args, call);
    check_quantized(args, call);
    check_projection(args, call);
    check_next_weights(args, call);
  }

  [[nodiscard]] bool empty() const { return params_.tokens == 0; }
  void run_cpu() const { hyper_connection_cpu(params_); }

  [[nodiscard]] HyperLaunchPlan plan(const Gpu& gpu) const {
    return plan_hyper_connection({.tokens = params_.tokens,
                                  .width = params_.width,
                                  .logits = params_.logits,
                                  .writes_back = static_cast<bool>(update_),
                                  .reads = static_cast<bool>(out_)},
                                 gpu);
  }

  void run_cuda(const HyperLaunchPlan& plan, const onepass_context& context) const {
    switch (plan.kernel) {
      case HyperKernel::kFewTokens:
        hyper_few_tokens_cuda(params_, plan, context);
        break;
      case HyperKernel::kSplit:
        hyper_split_cuda(params_, plan, context.workspace, context.stream);
        break;
      case HyperKernel::kPersistent:
        if_built<Suffix::kSm90a, hyper_persistent_cuda>(params_, plan, context.stream);
        break;
      case HyperKernel::kPanels:
        if_built<Suffix::kSm80, hyper_panels_cuda>(params_, plan, context);
        break;
    }
  }

 private:
  void check_write_back(const onepass_hyper_connection_args& args, Call& call) {
    update_ = call.optional("update", args.update);
    post_ = call.optional("post", args.post);
    comb_ = call.optional("comb", args.comb);
    const Tensor new_streams = call.optional("new_streams", args.new_streams, Access::kWrite);
    call.allow_in_place(new_streams, streams_);
    const bool writes_back = static_cast<bool>(update_);
    expect_given_if(post_, "post", writes_back, "update");
    expect_given_if(comb_, "comb", writes_back, "update");
    expect_given_if(new_streams, "new_streams", writes_back, "update");
    params_.update = check_activations(update_, {params_.tokens, params_.width});
    params_.new_streams = check_activations(new_streams, {params_.tokens, kStreams, params_.width});
    params_.weights = check_write_weights(post_, comb_);
  }

  void check_read(const onepass_hyper_connection_args& args, Call& call) {
    out_ = call.optional("out", args.out, Access::kWrite);
    const Tensor norm_weight = call.optional("norm_weight", args.norm_weight);
    call.allow_in_place(out_, update_);
    if (!update_ && !out_) reject("out", "a tensor without update", "none");
    if (!out_) expect_given_if(norm_weight, "norm_weight", false, "out");
    params_.out = check_activations(out_, {params_.tokens, params_.width});
    params_.norm_weight =
        check_parameter(norm_weight, {params_.width}).expect_rows_aligned_to(16).float_array();
    params_.out_norm = check_norm("norm_eps", args.norm_eps, params_.width);
  }

  void check_quantized(const onepass_hyper_connection_args& args, Call& call) {
    const Tensor codes = call.optional("out_codes", args.out_codes, Access::kWrite);
    const Tensor scales = call.optional("out_scales", args.out_scales, Access::kWrite);
    const Fp8Options options = check_fp8_options(args.fp8, args.multiply_by_inverse != 0);
    if (!out_) expect_given_if(codes, "out_codes", false, "out");
    expect_given_if(scales, "out_scales", static_cast<bool>(codes), "out_codes");
    if (!codes) return;
    params_.quantized = check_row_output(codes, scales, options, out_, params_.width);
    codes.expect_rows_aligned_to(16);
  }

  void check_projection(const onepass_hyper_connection_args& args, Call& call) {
    const Tensor weight = call.optional("weight", args.weight);
    const Tensor bias = call.optional("bias", args.bias);
    const Tensor scale = call.optional("scale", args.scale);
    if (!out_) expect_given_if(weight, "weight", false, "out");
    expect_given_if(bias, "bias", static_cast<bool>(weight), "weight");
    expect_given_if(scale, "scale", static_cast<bool>(weight), "weight");
    check_parameter(weight, {Tensor::kAny, kStreams * params_.width}).expect_rows_aligned_to(16);
    params_.logits = weight ? weight.count(0) : 0;
    if (weight && params_.logits != kMixLogits && params_.logits != kStreams)
      reject("weight", concat(kMixLogits, " or ", kStreams, " rows"), params_.logits);
    require_not_negative("mix_eps", args.mix_eps);

    params_.projection = weight.float_array();
    params_.projection_stride = weight ? weight.stride(0) : 0;
    params_.streams_norm = check_norm("streams_eps", args.streams_eps, kStreams * params_.width);
    params_.mix = {
        .bias = check_parameter(bias, {params_.logits}).float_array(),
        .scale = check_parameter(scale, {params_.logits == kMixLogits ? 3 : 1}).float_array(),
        .eps = args.mix_eps,
        .sinkhorn_rounds = args.sinkhorn_rounds};
  }

  void check_next_weights(const onepass_hyper_connection_args& args, Call& call) {
    const Tensor post = call.optional("next_post", args.next_post, Access::kWrite);
    const Tensor comb = call.optional("next_comb", args.next_comb, Access::kWrite);
    call.allow_in_place(post, post_);
    call.allow_in_place(comb, comb_);
    const bool is_needed = params_.logits == kMixLogits;
    expect_given_if(post, "next_post", is_needed, "24 rows of weight");
    expect_given_if(comb, "next_comb", is_needed, "24 rows of weight");
    if (is_needed && (args.sinkhorn_rounds < 1 || args.sinkhorn_rounds > kMaxSinkhornRounds))
      reject("sinkhorn_rounds", concat("1 to ", kMaxSinkhornRounds), args.sinkhorn_rounds);
    params_.next_weights = check_write_weights(post, comb);
  }

  [[nodiscard]] Strided check_activations(const Tensor& tensor,
                                          std::initializer_list<int64_t> shape) const {
    return tensor.expect_dtype({params_.dtype})
        .expect_shape(shape)
        .expect_rows_aligned_to(16)
        .strided();
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): the check is of use by itself.
  Tensor check_parameter(const Tensor& tensor, std::initializer_list<int64_t> shape) const {
    return tensor.expect_dtype({params_.dtype, ONEPASS_FLOAT32})
        .expect_shape(shape)
        .expect_contiguous_rows();
  }

  [[nodiscard]] WriteWeights check_write_weights(const Tensor& post, const Tensor& comb) const {
    post.expect_dtype({ONEPASS_FLOAT32}).expect_shape({params_.tokens, kStreams});
    comb.expect_dtype({ONEPASS_FLOAT32}).expect_shape({params_.tokens, kStreams, kStreams});
    return {post.expect_rows_aligned_to(16).strided(), comb.expect_rows_aligned_to(16).strided()};
  }

  Tensor streams_;
  Tensor update_;
  Tensor post_;
  Tensor comb_;
  Tensor out_;
  HyperParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_hyper_connection_query(const onepass_hyper_connection_args* args,
                                              onepass_needs* needs) {
  return onepass::query_op<onepass::HyperConnection>("hyper_connection", args, needs);
}

onepass_status onepass_hyper_connection(const onepass_hyper_connection_args* args,
                                        const onepass_context* context) {
  return onepass::run_op<onepass::HyperConnection>("hyper_connection", args, context);
}
