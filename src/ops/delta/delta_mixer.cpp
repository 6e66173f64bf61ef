#include "ops/delta/delta_mixer.h"

#include <vector>

#include "ops/common/entry.h"
#include "ops/delta/delta_checks.h"
#include "ops/delta/mixer/plan.h"

namespace onepass {
namespace {

class DeltaMixer {
 public:
  DeltaMixer(const onepass_delta_mixer_args& args, Call& call)
      : layer_(args.layer, args.tensors, call),
        cu_seqlens_(call.required("cu_seqlens", args.cu_seqlens)),
        slots_(call.required("slots", args.slots)),
        checkpoint_tokens_(call.optional("checkpoint_tokens", args.checkpoint_tokens)),
        checkpoint_slots_(call.optional("checkpoint_slots", args.checkpoint_slots)),
        checkpoint_conv_slots_(call.optional("checkpoint_conv_slots", args.checkpoint_conv_slots)) {
    const Tensor has_history = call.required("has_history", args.has_history);
    const Tensor& tokens = checkpoint_tokens_;
    const Tensor& conv_slots = checkpoint_conv_slots_;

    const int sequences = slots_.expect_index_dtype().expect_shape({Tensor::kAny}).count(0);
    layer_.expect_sequences(sequences, kHistoryLength);
    cu_seqlens_.expect_index_dtype().expect_shape({sequences + 1});
    has_history.expect_dtype({ONEPASS_BOOL, ONEPASS_INT32, ONEPASS_INT64})
        .expect_shape({sequences});
    if ((tokens || checkpoint_slots_ || conv_slots) && !(tokens && checkpoint_slots_)) {
      reject(tokens ? "checkpoint_slots" : "checkpoint_tokens", "a tensor, for checkpoints",
             "none");
    }
    if (tokens && layer_.conv_slots() && !conv_slots) {
      reject("checkpoint_conv_slots", "a tensor, since conv_slots is given", "none");
    }
    tokens.expect_index_dtype().expect_shape({sequences, Tensor::kAny});
    for (const Tensor& tensor : {checkpoint_slots_, conv_slots}) {
      tensor.expect_index_dtype().expect_shape(tokens.shape());
    }

    params_ = {.layer = layer_.params(),
               .offsets = {cu_seqlens_.integers(), layer_.params().tokens, sequences},
               .slots = slots_.integers(),
               .has_history = has_history.integers(),
               .checkpoint_tokens = tokens.integers(),
               .checkpoint_slots = checkpoint_slots_.integers(),
               .checkpoint_conv_slots = (conv_slots ? conv_slots : checkpoint_slots_).integers(),
               .checkpoints = tokens ? tokens.count(1) : 0};
  }

  [[nodiscard]] bool empty() const { return params_.layer.tokens == 0; }
  void run_cpu() const { delta_mixer_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    const DeltaParams& layer = params_.layer;
    const std::vector<int64_t> offsets = checker.read_offsets(cu_seqlens_, layer.tokens);
    checker.expect_between(slots_, -1, layer.states.slots - 1);
    checker.expect_between(checkpoint_slots_, -1, layer.states.slots - 1);
    const Tensor& conv_slots = layer_.conv_slots() ? layer_.conv_slots() : slots_;
    const Tensor& conv_checkpoints =
        checkpoint_conv_slots_ ? checkpoint_conv_slots_ : checkpoint_slots_;
    if (layer.conv_weight) {
      for (const Tensor& tensor : {conv_slots, conv_checkpoints})
        checker.expect_between(tensor, -1, layer.conv_slot_count - 1);
    }
    check_writers(checker, offsets, slots_, checkpoint_slots_);
    if (layer.conv_weight) check_writers(checker, offsets, conv_slots, conv_checkpoints);
  }

  [[nodiscard]] DeltaMixerPlan plan(const Gpu& gpu) const { return plan_delta_mixer(params_, gpu); }

  void run_cuda(const DeltaMixerPlan& plan, const onepass_context& context) const {
    if (plan.chunks) delta_mixer_chunks_cuda(params_, plan, context.stream);
    delta_mixer_histories_cuda(params_, plan, context.stream);
  }

 private:
  // No slot of a pool may be written twice, and no checkpoint's may be left unwritten.
  void check_writers(const ValueChecker& checker, const std::vector<int64_t>& offsets,
                     const Tensor& own, const Tensor& checkpoints) const {
    const std::vector<int64_t> slots = checker.read(slots_);
    const std::vector<int64_t> conv_slots = checker.read(layer_.conv_slots());
    const std::vector<int64_t> tokens = checker.read(checkpoint_tokens_);
    const std::vector<int64_t> own_slots = checker.read(own);
    const std::vector<int64_t> checkpoint_slots = checker.read(checkpoints);
    SlotWriters writers;
    for (int i = 0; i < params_.offsets.sequences; ++i) {
      const int64_t length = offsets[i + 1] - offsets[i];
      if (length == 0 || slots[i] < 0 || (!conv_slots.empty() && conv_slots[i] < 0)) continue;
      writers.write_once(own, i, own_slots[i]);
      for (int element = i * params_.checkpoints; element < (i + 1) * params_.checkpoints;
           ++element) {
        if (checkpoint_slots[element] < 0 || is_no_checkpoint(tokens[element])) continue;
        if (!is_checkpoint(tokens[element], length)) {
          reject(concat("checkpoint_tokens[", i, ", ", element % params_.checkpoints, "]"),
                 concat("-1, or a multiple of ", kCheckpointTokens, " up to ", length),
                 tokens[element]);
        }
        writers.write_once(checkpoints, i, checkpoint_slots[element]);
      }
    }
  }

  CheckedLayer layer_;
  Tensor cu_seqlens_;
  Tensor slots_;
  Tensor checkpoint_tokens_;
  Tensor checkpoint_slots_;
  Tensor checkpoint_conv_slots_;
  DeltaMixerParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_delta_mixer_query(const onepass_delta_mixer_args* args,
                                         onepass_needs* needs) {
  return onepass::query_op<onepass::DeltaMixer>("delta_mixer", args, needs);
}

onepass_status onepass_delta_mixer(const onepass_delta_mixer_args* args,
                                   const onepass_context* context) {
  return onepass::run_op<onepass::DeltaMixer>("delta_mixer", args, context);
}
