#include "ops/delta/delta_step.h"

#include <algorithm>
#include <array>
#include <vector>

#include "ops/common/entry.h"
#include "ops/delta/delta_checks.h"
#include "runtime/packing.h"

namespace onepass {
namespace {

class DeltaStep {
 public:
  DeltaStep(const onepass_delta_step_args& args, Call& call)
      : layer_(args.layer, args.tensors, call),
        slots_(call.required("slots", args.slots)),
        cu_seqlens_(call.optional("cu_seqlens", args.cu_seqlens)),
        accepted_(call.optional("accepted", args.accepted)) {
    const DeltaParams& layer = layer_.params();
    slots_.expect_index_dtype();
    if (slots_.rank() == 1) {
      slots_.expect_shape({Tensor::kAny});
    } else {
      slots_.expect_shape({Tensor::kAny, Tensor::kAny});
    }
    const int requests = slots_.count(0);
    const int max_tokens = slots_.rank() == 1 ? 1 : slots_.count(1);
    if (max_tokens < 1 || max_tokens > kMaxStepTokens) {
      reject("slots", concat("1 to ", kMaxStepTokens, " columns"), max_tokens, ONEPASS_UNSUPPORTED);
    }
    layer_.expect_sequences(requests, max_tokens + kHistoryLength - 1);
    cu_seqlens_.expect_index_dtype().expect_shape({requests + 1});
    accepted_.expect_index_dtype().expect_shape({requests});
    if (!cu_seqlens_ && layer.tokens != int64_t{requests} * max_tokens) {
      reject("slots", concat("an entry for each of the ", layer.tokens, " tokens, or cu_seqlens"),
             "shape " + list_text(slots_.shape()));
    }
    if (layer.conv_weight && layer.group.value() > kMaxStepGroup) {
      reject("v", concat("at most ", kMaxStepGroup, " heads for each of q's"), layer.group.value(),
             ONEPASS_UNSUPPORTED);
    }
    params_ = {.offsets = {cu_seqlens_.integers(), layer.tokens, requests},
               .slots = slots_.integers(),
               .accepted = accepted_.integers(),
               .max_tokens = max_tokens,
               .layer = layer};
  }

  [[nodiscard]] bool empty() const { return params_.layer.tokens == 0; }
  void run_cpu() const { delta_step_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    const DeltaParams& layer = params_.layer;
    checker.read_offsets(cu_seqlens_, layer.tokens, params_.max_tokens);
    checker.expect_between(slots_, -1, layer.states.slots - 1);
    checker.expect_between(layer_.conv_slots(), -1, layer.conv_slot_count - 1);
    DeltaStepParams host = params_;
    std::array<std::vector<int64_t>, 4> copies;
    host.offsets.cu_seqlens = checker.host_view(cu_seqlens_, copies[0]);
    host.slots = checker.host_view(slots_, copies[1]);
    host.accepted = checker.host_view(accepted_, copies[2]);
    host.layer.conv_slots = checker.host_view(layer_.conv_slots(), copies[3]);
    for (int i = 0; i < host.offsets.sequences; ++i) check_request(host, i);
    check_writers(host);
  }

  [[nodiscard]] DeltaStepPlan plan(const Gpu& gpu) const { return plan_delta_step(params_, gpu); }

  void run_cuda(const DeltaStepPlan& plan, const onepass_context& context) const {
    delta_step_cuda(params_, plan, context.stream);
  }

 private:
  static void check_request(const DeltaStepParams& host, int index) {
    const DeltaParams& layer = host.layer;
    const int64_t first_slot = host.slots[index * host.max_tokens];
    if (layer.conv_weight && !layer.conv_slots && first_slot >= layer.conv_slot_count) {
      reject(concat("slots[", index, "]"),
             concat("a first slot within conv_states' ", layer.conv_slot_count), first_slot);
    }
    if (!host.uses_accepted(index)) return;
    if (const int64_t kept = host.accepted[index]; kept < 1 || kept > host.max_tokens)
      reject(concat("accepted[", index, "]"), concat("1 to ", host.max_tokens), kept);
  }

  void check_writers(const DeltaStepParams& host) const {
    SlotWriters writers;
    SlotWriters conv_writers;
    for (int i = 0; i < host.offsets.sequences; ++i) {
      const StepRequest request = host.request(i);
      if (request.is_skipped) continue;
      for (int token = 0; token < request.length; ++token)
        writers.write(slots_, i, host.slot(i, token));
      if (layer_.conv_slots()) conv_writers.write(layer_.conv_slots(), i, request.conv_slot);
    }
    for (int i = 0; i < host.offsets.sequences; ++i) {
      const StepRequest request = host.request(i);
      if (!request.is_skipped) writers.read(slots_, i, request.source);
    }
  }

  CheckedLayer layer_;
  Tensor slots_;
  Tensor cu_seqlens_;
  Tensor accepted_;
  DeltaStepParams params_{};
};

StepSchedule schedule_step(const DeltaStepParams& params, const Gpu& gpu) {
  constexpr int kMaxSplitBits = 2;  // A quarter of a row is still a cache line.
  // The V heads that share a history must all read it before one of them writes it.
  const int group = gpu.require_cluster(params.layer.conv_weight ? params.layer.group.value() : 1);
  const int64_t heads = int64_t{params.offsets.sequences} * params.layer.heads;
  const auto fits = [&](int bits) {
    const int cluster_size = group << bits;
    return cluster_size <= std::min(kMaxStepCluster, gpu.largest_cluster) &&
           heads << bits <= usable_multiprocessors(gpu, cluster_size);
  };
  int bits = 0;
  while (bits < kMaxSplitBits && fits(bits + 1)) ++bits;

  // The later the last group starts, the more waves must follow for the delay to pay. The cycles
  // were tuned on an H100.
  const StatePool& pool = params.layer.states;
  const int resident = 2 * gpu.multiprocessors;
  const bool is_long = heads >= 4 * int64_t{resident};
  const bool is_dense = pool.keys.strides[2] * pool.value_stride == kDeltaHeadSize;
  return {.split_bits = bits,
          .cluster_size = group << bits,
          .stagger = {.blocks = resident,
                      .group_size = Divisor(ceil_div(resident, is_long ? 8 : 2)),
                      .cycles = (is_long ? 360 : 1200) * element_bytes(pool.dtype)},
          .prefetches_whole = is_long && is_dense};
}

}  // namespace

DeltaStepPlan plan_delta_step(const DeltaStepParams& params, const Gpu& gpu) {
  const StepSchedule schedule = schedule_step(params, gpu);
  const int bits = schedule.split_bits;
  // With cu_seqlens there is one more row of blocks, for the tokens in no request.
  const int rows = params.offsets.sequences + (params.offsets.cu_seqlens ? 1 : 0);
  const int warps = kStepInputWarps + (bits > 0 ? kStepStateWarps >> bits : 0);
  return {.schedule = schedule,
          .launch = gpu.accept({.arch = Arch::kSm90,
                                .blocks = int64_t{rows} * params.layer.heads << bits,
                                .threads = warps * 32,
                                .cluster_size = schedule.cluster_size})};
}

}  // namespace onepass

onepass_status onepass_delta_step_query(const onepass_delta_step_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::DeltaStep>("delta_step", args, needs);
}

onepass_status onepass_delta_step(const onepass_delta_step_args* args,
                                  const onepass_context* context) {
  return onepass::run_op<onepass::DeltaStep>("delta_step", args, context);
}
