#include "ops/delta/kda_prepare.h"

#include <vector>

#include "ops/common/entry.h"
#include "ops/delta/delta_checks.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

class KdaPrepare {
 public:
  KdaPrepare(const onepass_kda_prepare_args& args, Call& call) {
    const Tensor x = call.required("x", args.x);
    const Tensor weight = call.required("weight", args.weight);
    const Tensor bias = call.optional("bias", args.bias);
    const Tensor states = call.required("conv_states", args.conv_states, Access::kWrite);
    cu_seqlens_ = call.required("cu_seqlens", args.cu_seqlens);
    slots_ = call.required("slots", args.slots);
    has_history_ = call.required("has_history", args.has_history);
    dst_slots_ = call.optional("dst_slots", args.dst_slots);
    if (!dst_slots_) dst_slots_ = slots_;
    const Tensor q = call.required("q", args.q, Access::kWrite);
    const Tensor k = call.required("k", args.k, Access::kWrite);
    const Tensor v = call.required("v", args.v, Access::kWrite);

    x.expect_activation_dtype().expect_shape({kAny, kAny}).expect_contiguous_rows();
    const int channels = x.checked_width(kDeltaHeadSize);
    const int heads = channels / kDeltaHeadSize;
    const int tokens = x.count(0);
    check_convolution(weight, bias, states, x.dtype(), channels, kHistoryLength);

    const int sequences = slots_.expect_index_dtype().expect_shape({kAny}).count(0);
    check_sequence_count(sequences, heads);
    cu_seqlens_.expect_index_dtype().expect_shape({sequences + 1});
    dst_slots_.expect_index_dtype().expect_shape({sequences});
    has_history_.expect_dtype({ONEPASS_BOOL, ONEPASS_INT32, ONEPASS_INT64})
        .expect_shape({sequences});

    const int qk_heads = q.expect_shape({tokens, kAny, kDeltaHeadSize}).count(1);
    if (qk_heads > heads / 2) {
      reject("q", concat("at most ", heads / 2, " heads for ", channels, " channels"), qk_heads);
    }
    k.expect_shape(q.shape());
    v.expect_shape({tokens, heads - 2 * qk_heads, kDeltaHeadSize});
    for (const Tensor& out : {q, k, v}) out.expect_dtype({x.dtype()}).expect_contiguous_rows();

    params_ = {.x = x.strided(),
               .weight = weight.float_array(),
               .bias = bias.float_array(),
               .conv_states = {states.strided(), states.dtype()},
               .offsets = {cu_seqlens_.integers(), tokens, sequences},
               .slots = slots_.integers(),
               .dst_slots = dst_slots_.integers(),
               .has_history = has_history_.integers(),
               .q = q.strided(),
               .k = k.strided(),
               .v = v.strided(),
               .slot_count = states.count(0),
               .qk_heads = qk_heads,
               .heads = heads,
               .dtype = x.dtype(),
               .activation = !args.skip_activation,
               .normalize = !args.skip_qk_norm};
    aligned_ = all_rows_aligned({x, bias, q, k, v}) &&
               reinterpret_cast<uintptr_t>(weight.data()) % 16 == 0;
  }

  [[nodiscard]] bool empty() const {
    return params_.offsets.tokens == 0 && params_.offsets.sequences == 0;
  }
  void run_cpu() const { kda_prepare_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    const auto offsets = checker.read_offsets(cu_seqlens_, params_.offsets.tokens);
    checker.expect_between(slots_, -1, params_.slot_count - 1);
    checker.expect_between(dst_slots_, -1, params_.slot_count - 1);
    const std::vector<int64_t> sources = checker.read(slots_);
    const std::vector<int64_t> destinations = checker.read(dst_slots_);
    const std::vector<int64_t> has_history = checker.read(has_history_);
    const auto is_idle = [&](int i) {
      const bool stores = destinations[i] >= 0 && destinations[i] != sources[i];
      return sources[i] < 0 || (offsets[i] == offsets[i + 1] && !stores);
    };
    SlotWriters writers;
    for (int i = 0; i < params_.offsets.sequences; ++i) {
      if (!is_idle(i)) writers.write(dst_slots_, i, destinations[i]);
    }
    for (int i = 0; i < params_.offsets.sequences; ++i) {
      if (!is_idle(i) && has_history[i] > 0) writers.read(slots_, i, sources[i]);
    }
  }

  [[nodiscard]] KdaPreparePlan plan(const Gpu& gpu) const {
    const int tiles = ceil_div(params_.offsets.tokens, kKdaTileTokens);
    const int head_blocks = ceil_div(params_.heads, kKdaHeadsPerBlock);
    const int64_t jobs = int64_t{params_.offsets.sequences} + tiles;
    return {.kernel = aligned_ ? KdaPrepareKernel::kAligned : KdaPrepareKernel::kUnaligned,
            .head_blocks = head_blocks,
            .launch = gpu.accept({.blocks = jobs * head_blocks, .threads = kKdaThreads})};
  }

  void run_cuda(const KdaPreparePlan& plan, const onepass_context& context) const {
    kda_prepare_cuda(params_, plan, context.stream);
  }

 private:
  KdaPrepareParams params_{};
  Tensor cu_seqlens_;
  Tensor slots_;
  Tensor dst_slots_;
  Tensor has_history_;
  bool aligned_ = false;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_kda_prepare_query(const onepass_kda_prepare_args* args,
                                         onepass_needs* needs) {
  return onepass::query_op<onepass::KdaPrepare>("kda_prepare", args, needs);
}

onepass_status onepass_kda_prepare(const onepass_kda_prepare_args* args,
                                   const onepass_context* context) {
  return onepass::run_op<onepass::KdaPrepare>("kda_prepare", args, context);
}
