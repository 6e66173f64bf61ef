#include "ops/delta/delta_mixer.h"

#include <algorithm>
#include <vector>

#include "ops/delta/delta_checks.h"
#include "ops/entry.h"

namespace onepass {
namespace {

constexpr size_t kWorkspaceBudget = size_t{240} << 20;
constexpr int64_t kStateFloats = int64_t{kDeltaHeadSize} * kDeltaHeadSize;

class DeltaMixer {
 public:
  DeltaMixer(const onepass_delta_mixer_args& args, Call& call)
      : layer_(args.layer, args.tensors, call),
        cu_seqlens_(call.required("cu_seqlens", args.cu_seqlens)),
        slots_(call.required("slots", args.slots)),
        checkpoint_slots_(call.optional("checkpoint_slots", args.checkpoint_slots)),
        checkpoint_conv_slots_(call.optional("checkpoint_conv_slots", args.checkpoint_conv_slots)) {
    const Tensor has_history = call.required("has_history", args.has_history);
    const Tensor tokens = call.optional("checkpoint_tokens", args.checkpoint_tokens);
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
    const std::vector<int64_t> offsets = checked_offsets(checker, cu_seqlens_, layer.tokens);
    checker.expect_between(slots_, -1, layer.states.slots - 1);
    checker.expect_between(layer_.conv_slots(), -1, layer.conv_slot_count - 1);
    checker.expect_between(checkpoint_slots_, -1, layer.states.slots - 1);
    checker.expect_between(checkpoint_conv_slots_, -1, layer.conv_slot_count - 1);
    for (const Tensor& tensor : {slots_, layer_.conv_slots()}) {
      const std::vector<int64_t> slots = checker.read(tensor);
      SlotWriters writers;
      for (int i = 0; i < std::ssize(slots); ++i) {
        if (offsets[i] < offsets[i + 1]) writers.write(tensor, i, slots[i]);
      }
    }
  }

  [[nodiscard]] DeltaMixerPlan plan(const Gpu& /*gpu*/) const {
    const int chunks = params_.layer.tokens / kChunkTokens + std::max(params_.offsets.sequences, 1);
    const size_t chunk_bytes = params_.layer.heads * sizeof(ChunkFactors);
    // Each slab ends in a tail of half-idle multiprocessors, so they are as large as will fit.
    const int heads = params_.layer.heads;
    const auto fitting = static_cast<int>(std::max<size_t>(kWorkspaceBudget / 2 / chunk_bytes, 1));
    const int slabs = chunks <= 2 * fitting ? 1 : ceil_div(chunks, fitting);
    const int chunks_per_slab = ceil_div(chunks, slabs);
    const size_t slab_bytes = chunks_per_slab * chunk_bytes;
    const size_t carried_bytes = heads * kStateFloats * sizeof(float);
    return {.chunks = chunks,
            .chunks_per_slab = chunks_per_slab,
            .aligned = layer_.aligned(),
            .workspace_bytes = slabs > 1 ? 2 * (slab_bytes + carried_bytes) : slab_bytes,
            .counter_bytes = 0};
  }

  void run_cuda(const DeltaMixerPlan& plan, const onepass_context& context) const {
    const int64_t heads = params_.layer.heads;
    auto* factors = static_cast<ChunkFactors*>(context.workspace);
    const StatePool carried{.keys = {factors + 2 * plan.chunks_per_slab * heads,
                                     {heads * kStateFloats, kStateFloats, kDeltaHeadSize}},
                            .value_stride = 1,
                            .slots = 2,
                            .dtype = ONEPASS_FLOAT32};
    for (int index = 0; index * plan.chunks_per_slab < plan.chunks; ++index) {
      const int first = index * plan.chunks_per_slab;
      const Slab slab{.first_chunk = first,
                      .end_chunk = std::min(first + plan.chunks_per_slab, plan.chunks),
                      .factors = factors + index % 2 * plan.chunks_per_slab * heads,
                      .carried = carried,
                      .parity = index % 2};
      delta_factors_cuda(params_, slab, plan.aligned, context.stream);
      delta_scan_cuda(params_, slab, plan.aligned, context.stream);
    }
  }

 private:
  CheckedLayer layer_;
  Tensor cu_seqlens_;
  Tensor slots_;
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
