#include "ops/delta/delta_mixer.h"

#include <array>
#include <vector>

#include "ops/common/entry.h"
#include "ops/delta/delta_checks.h"
#include "ops/delta/mixer/plan.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

class DeltaMixer {
 public:
  DeltaMixer(const onepass_delta_mixer_args& args, Call& call)
      : layer_(args.layer, args.tensors, call),
        cu_seqlens_(call.required("cu_seqlens", args.cu_seqlens)),
        slots_(call.required("slots", args.slots)),
        checkpoints_(args, call) {
    const Tensor has_history = call.required("has_history", args.has_history);
    const int sequences = slots_.expect_index_dtype().expect_shape({Tensor::kAny}).count(0);
    layer_.expect_sequences(sequences, kHistoryLength);
    cu_seqlens_.expect_index_dtype().expect_shape({sequences + 1});
    has_history.expect_dtype({ONEPASS_BOOL, ONEPASS_INT32, ONEPASS_INT64})
        .expect_shape({sequences});

    const Tensor tokens = call.optional("checkpoint_tokens", args.checkpoint_tokens);
    const Tensor rows = call.optional("checkpoint_history_rows", args.checkpoint_history_rows);
    if (tokens && rows) reject(rows.name(), "none, since checkpoint_tokens is given", "a tensor");
    places_ = rows ? rows : tokens;
    expect_with(checkpoints_.slots(), places_);
    expect_with(places_, checkpoints_.slots());
    expect_with(checkpoints_.mask(), rows);
    places_.expect_index_dtype().expect_shape({sequences, Tensor::kAny});
    const int entries = places_ ? places_.count(1) : 0;

    params_ = {.layer = layer_.params(),
               .offsets = {cu_seqlens_.integers(), layer_.params().tokens, sequences},
               .slots = layer_.slots(slots_),
               .has_history = has_history.integers(),
               .checkpoint_places = places_.integers(),
               .checkpoint_slots = checkpoints_.check(layer_, sequences, entries),
               .checkpoints = entries,
               .places_are_rows = static_cast<bool>(rows)};
  }

  [[nodiscard]] bool empty() const { return params_.layer.tokens == 0; }
  void run_cpu() const { delta_mixer_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    const DeltaParams& layer = params_.layer;
    checker.read_offsets(cu_seqlens_, layer.tokens);
    checker.expect_between(slots_, -1, layer.states.slots - 1);
    const Tensor& conv_slots = layer_.conv_slots() ? layer_.conv_slots() : slots_;
    if (layer.conv_weight) checker.expect_between(conv_slots, -1, layer.conv_slot_count - 1);
    checkpoints_.check_ranges(checker, layer);

    DeltaMixerParams host = params_;
    std::array<std::vector<int64_t>, 5> copies;
    host.offsets.cu_seqlens = checker.host_view(cu_seqlens_, copies[0]);
    host.slots.given = checker.host_view(slots_, copies[1]);
    host.layer.conv_slots.given = checker.host_view(layer_.conv_slots(), copies[2]);
    host.checkpoint_places = checker.host_view(places_, copies[3]);
    host.checkpoint_slots.mask = checker.host_view(checkpoints_.mask(), copies[4]);
    check_writers(checker, host, slots_, checkpoints_.slots());
    if (layer.conv_weight) check_writers(checker, host, conv_slots, checkpoints_.conv_slots());
  }

  [[nodiscard]] DeltaMixerPlan plan(const Gpu& gpu) const { return plan_delta_mixer(params_, gpu); }

  void run_cuda(const DeltaMixerPlan& plan, const onepass_context& context) const {
    for (const MixerLaunch& chunks : {plan.first, plan.short_ones}) {
      if (chunks.launch)
        if_built<Suffix::kSm90a, delta_mixer_chunks_cuda>(params_, plan.range, chunks, context);
    }
    if (plan.passes.factors) run_passes(params_, plan.range, plan.passes, context);
    delta_mixer_histories_cuda(params_, plan, context.stream);
  }

 private:
  // No slot of a pool may be written twice, and no checkpoint's may be left unwritten.
  void check_writers(const ValueChecker& checker, const DeltaMixerParams& host, const Tensor& own,
                     const Tensor& checkpoints) const {
    const std::vector<int64_t> own_slots = layer_.padding().read(checker, own);
    const std::vector<int64_t> checkpoint_slots = layer_.padding().read(checker, checkpoints);
    SlotWriters writers;
    for (int i = 0; i < host.offsets.sequences; ++i) {
      const int length = host.offsets[i + 1] - host.offsets[i];
      const int64_t slot = host.slots[i];
      if (length == 0 || slot < 0 || host.layer.conv_slot(i, slot) < 0) continue;
      writers.write_once(own, i, own_slots[i]);
      for (int element = i * host.checkpoints; element < (i + 1) * host.checkpoints; ++element) {
        const int64_t tokens = host.checkpoint_tokens(i, element);
        if (checkpoint_slots[element] < 0 || is_no_checkpoint(tokens)) continue;
        if (!is_checkpoint(tokens, length)) {
          reject(concat(places_.name(), "[", i, ", ", element % host.checkpoints, "]"),
                 concat(host.places_are_rows ? "3 rows before" : "-1, or", " a multiple of ",
                        kCheckpointTokens, " up to ", length),
                 host.checkpoint_places[element]);
        }
        writers.write_once(checkpoints, i, checkpoint_slots[element]);
      }
    }
  }

  CheckedLayer layer_;
  Tensor cu_seqlens_;
  Tensor slots_;
  CheckedCheckpoints checkpoints_;
  Tensor places_;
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
