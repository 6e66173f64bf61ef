#include "ops/delta/delta_step.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/formats.h"
#include "ops/common/entry.h"
#include "ops/delta/delta_checks.h"
#include "runtime/packing.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

// Consecutive tokens' histories have two inputs in common, so an engine may keep them as a window
// that slides over M + 2 columns. Whatever is then stored twice has one value. This returns those
// columns, which must not overlap, or any other tensor as it is.
onepass_tensor distinct_columns(const Tensor& histories, onepass_tensor raw) {
  if (histories.rank() == 4 && histories.stride(1) > 0 &&
      histories.stride(1) == histories.stride(3)) {
    raw.shape[3] += raw.shape[1] - 1;
    raw.shape[1] = 1;
  }
  return raw;
}

// The three tensors of the drafts. It holds a view of the histories, which `Call` points to.
class CheckedDrafts {
 public:
  CheckedDrafts(const onepass_delta_step_args& args, const DeltaParams& layer, Call& call)
      : states_(call.optional("draft_states", args.draft_states, Access::kWrite)),
        rows_(call.optional("draft_rows", args.draft_rows)),
        conv_states_("draft_conv_states", args.draft_conv_states),
        columns_(distinct_columns(conv_states_, args.draft_conv_states)) {
    call.optional(conv_states_.name(), columns_, Access::kWrite);
    for (const Tensor& tensor : {rows_, conv_states_}) expect_with(states_, tensor);
    expect_with(rows_, states_);
    if (!states_) return;
    rows_.expect_index_dtype();
    check_states(layer);
    if (layer.conv_weight && !conv_states_)
      reject(conv_states_.name(), "a tensor, since conv_weight is given", "none");
    if (conv_states_ && !layer.conv_weight)
      reject("conv_weight", "a tensor, since draft_conv_states is given", "none");
    const int channels = (2 * layer.qk_heads + layer.heads) * kDeltaHeadSize;
    conv_states_.expect_dtype({layer.conv_states.dtype})
        .expect_shape({states_.size(0), states_.size(1), channels, kHistoryLength});
  }
  CheckedDrafts(const CheckedDrafts&) = delete;
  CheckedDrafts& operator=(const CheckedDrafts&) = delete;
  ~CheckedDrafts() = default;

  explicit operator bool() const { return static_cast<bool>(states_); }
  [[nodiscard]] const Tensor& states() const { return states_; }
  [[nodiscard]] const Tensor& rows() const { return rows_; }

  [[nodiscard]] StepDrafts params() const {
    if (!states_) return {};
    return {.rows = rows_.integers(),
            .states = {.keys = first_row(states_),
                       .value_stride = states_.stride(4),
                       .slots = states_.count(1),
                       .dtype = states_.dtype()},
            .conv_states = {first_row(conv_states_), conv_states_.dtype()},
            .state_row_bytes = row_bytes(states_),
            .conv_row_bytes = row_bytes(conv_states_),
            .row_count = states_.count(0)};
  }

 private:
  static Strided first_row(const Tensor& tensor) {
    return {tensor.data(), {tensor.stride(1), tensor.stride(2), tensor.stride(3)}};
  }

  static int64_t row_bytes(const Tensor& tensor) {
    return tensor ? tensor.stride(0) * element_bytes(tensor.dtype()) : 0;
  }

  void check_states(const DeltaParams& layer) const {
    const StatePool& pool = layer.states;
    states_.expect_dtype({pool.dtype})
        .expect_shape({Tensor::kAny, Tensor::kAny, layer.heads, kDeltaHeadSize, kDeltaHeadSize});
    check_state_layout(states_);
    // A state is square, so nothing else would show that only one of the two was transposed.
    if (!states_.empty() && pool.slots > 0 &&
        (states_.stride(4) == 1) != (pool.value_stride == 1)) {
      reject(states_.name(), "keys and values in the order that states has",
             "strides " + list_text(states_.strides()));
    }
  }

  Tensor states_;
  Tensor rows_;
  Tensor conv_states_;
  onepass_tensor columns_;
};

class DeltaStep {
 public:
  DeltaStep(const onepass_delta_step_args& args, Call& call)
      : layer_(args.layer, args.tensors, call,
               args.draft_states.dtype == ONEPASS_ABSENT ? Access::kWrite : Access::kRead),
        slots_(call.required("slots", args.slots)),
        cu_seqlens_(call.optional("cu_seqlens", args.cu_seqlens)),
        accepted_(call.optional("accepted", args.accepted)),
        drafts_(args, layer_.params(), call),
        checkpoints_(args, call) {
    const DeltaParams& layer = layer_.params();
    slots_.expect_index_dtype();
    if (drafts_ || slots_.rank() == 1) {
      slots_.expect_shape({Tensor::kAny});
    } else {
      slots_.expect_shape({Tensor::kAny, Tensor::kAny});
    }
    const int requests = slots_.count(0);
    const Tensor& by_token = drafts_ ? drafts_.states() : slots_;
    const int max_tokens = by_token.rank() == 1 ? 1 : by_token.count(1);
    if (max_tokens < 1 || max_tokens > kMaxStepTokens) {
      reject(by_token.name(),
             concat("1 to ", kMaxStepTokens, drafts_ ? " tokens a row" : " columns"), max_tokens,
             ONEPASS_UNSUPPORTED);
    }
    layer_.expect_sequences(requests, drafts_ ? kHistoryLength : max_tokens + kHistoryLength - 1);
    cu_seqlens_.expect_index_dtype().expect_shape({requests + 1});
    if (drafts_ && accepted_) reject("accepted", "none, since draft_states is given", "a tensor");
    accepted_.expect_index_dtype().expect_shape({requests});
    drafts_.rows().expect_shape({requests});
    if (!cu_seqlens_ && layer.tokens != int64_t{requests} * max_tokens) {
      const std::string share = drafts_ ? concat("every ", max_tokens) : "each";
      reject("slots",
             concat("an entry for ", share, " of the ", layer.tokens, " tokens, or cu_seqlens"),
             "shape " + list_text(slots_.shape()));
    }
    if (layer.conv_weight && layer.group.value() > kMaxStepGroup) {
      reject("v", concat("at most ", kMaxStepGroup, " heads for each of q's"), layer.group.value(),
             ONEPASS_UNSUPPORTED);
    }
    if (checkpoints_.slots() && (drafts_ || max_tokens > 1)) {
      reject("checkpoint_slots", "none, since any of a request's tokens may be the last one kept",
             "a tensor");
    }
    params_ = {
        .offsets = {cu_seqlens_.integers(), layer.tokens, requests},
        .slots = layer_.slots(slots_),
        .accepted = accepted_.integers(),
        .max_tokens = max_tokens,
        .layer = layer,
        .drafts = drafts_.params(),
        .checkpoints = checkpoints_.check(layer_, requests, 1),
        .low_rank = {
            .gate = check_low_rank(call.optional("gate_weight", args.gate_weight), layer_.gate()),
            .z = check_low_rank(call.optional("z_weight", args.z_weight), layer_.z())}};
  }

  [[nodiscard]] bool empty() const { return params_.layer.tokens == 0; }
  void run_cpu() const { delta_step_cpu(params_); }

  void check_values(const ValueChecker& checker) const {
    const DeltaParams& layer = params_.layer;
    checker.read_offsets(cu_seqlens_, layer.tokens, params_.max_tokens);
    checker.expect_between(slots_, -1, layer.states.slots - 1);
    checker.expect_between(layer_.conv_slots(), -1, layer.conv_slot_count - 1);
    checkpoints_.check_ranges(checker, layer);
    DeltaStepParams host = params_;
    std::array<std::vector<int64_t>, 8> copies;
    host.offsets.cu_seqlens = checker.host_view(cu_seqlens_, copies[0]);
    host.slots.given = checker.host_view(slots_, copies[1]);
    host.accepted = checker.host_view(accepted_, copies[2]);
    host.layer.conv_slots.given = checker.host_view(layer_.conv_slots(), copies[3]);
    host.drafts.rows = checker.host_view(drafts_.rows(), copies[4]);
    host.checkpoints.states.given = checker.host_view(checkpoints_.slots(), copies[5]);
    host.checkpoints.conv_states.given = checker.host_view(checkpoints_.conv_slots(), copies[6]);
    host.checkpoints.mask = checker.host_view(checkpoints_.mask(), copies[7]);
    for (int i = 0; i < host.offsets.sequences; ++i) check_request(host, i);
    drafts_ ? check_rows(host) : check_writers(host);
  }

  [[nodiscard]] DeltaStepPlan plan(const Gpu& gpu) const { return plan_delta_step(params_, gpu); }

  void run_cuda(const DeltaStepPlan& plan, const onepass_context& context) const {
    delta_step_cuda(params_, plan, context.stream);
    if (plan.histories)
      if_built<Suffix::kSm8x, delta_step_histories_cuda>(params_, plan, context.stream);
  }

 private:
  [[nodiscard]] Rows check_low_rank(const Tensor& weight, const Tensor& input) const {
    if (!weight) return {};
    const DeltaParams& layer = layer_.params();
    expect_with(input, weight);
    input.expect_dtype({layer.dtype}).expect_shape({layer.tokens, layer.heads, kDeltaHeadSize});
    input.expect_rows_aligned_to(16);
    weight.expect_dtype({layer.dtype}).expect_shape({layer.heads * kDeltaHeadSize, kDeltaHeadSize});
    return weight.expect_contiguous_rows().expect_rows_aligned_to(16).rows();
  }

  static void check_request(const DeltaStepParams& host, int index) {
    const DeltaParams& layer = host.layer;
    const int64_t first_slot = host.slots[index * host.slots_each(static_cast<bool>(host.drafts))];
    if (layer.conv_weight && !layer.conv_slots && first_slot >= layer.conv_slot_count) {
      reject(concat("slots[", index, "]"),
             concat("a first slot within conv_states' ", layer.conv_slot_count), first_slot);
    }
    if (!host.uses_accepted(index)) return;
    if (const int64_t kept = host.accepted[index]; kept < 1 || kept > host.max_tokens)
      reject(concat("accepted[", index, "]"), concat("1 to ", host.max_tokens), kept);
  }

  void check_rows(const DeltaStepParams& host) const {
    SlotWriters writers;
    for (int i = 0; i < host.offsets.sequences; ++i) {
      if (host.request(i, /*has_drafts=*/true).is_skipped) continue;
      const int64_t row = host.drafts.rows[i];
      if (row < -1 || row >= host.drafts.row_count)
        reject(concat("draft_rows[", i, "]"), concat("-1 to ", host.drafts.row_count - 1), row);
      writers.write(drafts_.rows(), i, row);
    }
  }

  void check_writers(const DeltaStepParams& host) const {
    SlotWriters writers;
    SlotWriters conv_writers;
    const Tensor& conv_slots = layer_.conv_slots() ? layer_.conv_slots() : slots_;
    for (int i = 0; i < host.offsets.sequences; ++i) {
      const StepRequest request = host.request(i, /*has_drafts=*/false);
      if (request.is_skipped) continue;
      for (int token = 0; token < request.length; ++token)
        writers.write(slots_, i, host.slot(i, token));
      if (host.layer.conv_weight) conv_writers.write(conv_slots, i, request.conv_slot);
      if (!host.checkpoints) continue;
      writers.write_once(checkpoints_.slots(), i, host.checkpoint(i).slot);
      conv_writers.write_once(checkpoints_.conv_slots(), i, host.checkpoint(i).conv_slot);
    }
    for (int i = 0; i < host.offsets.sequences; ++i) {
      const StepRequest request = host.request(i, /*has_drafts=*/false);
      if (!request.is_skipped) writers.read(slots_, i, request.source);
    }
  }

  CheckedLayer layer_;
  Tensor slots_;
  Tensor cu_seqlens_;
  Tensor accepted_;
  CheckedDrafts drafts_;
  CheckedCheckpoints checkpoints_;
  DeltaStepParams params_{};
};

// The V heads that share a history. They must all read it before one of them writes it.
int count_sharers(const DeltaParams& layer) { return layer.conv_weight ? layer.group.value() : 1; }

StepSchedule schedule_step(const DeltaStepParams& params, const Gpu& gpu) {
  constexpr int kMaxSplitBits = 2;  // A quarter of a row is still a cache line.
  const bool has_sm90 = gpu.arch >= Arch::kSm90;
  const int group = has_sm90 ? gpu.require_cluster(count_sharers(params.layer)) : 1;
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
          .prefetches_whole = has_sm90 && is_long && is_dense};
}

}  // namespace

DeltaStepPlan plan_delta_step(const DeltaStepParams& params, const Gpu& gpu) {
  const StepSchedule schedule = schedule_step(params, gpu);
  const int bits = schedule.split_bits;
  // With cu_seqlens there is one more row of blocks, for the tokens in no request.
  const int rows = params.offsets.sequences + (params.offsets.cu_seqlens ? 1 : 0);
  const int warps = kStepInputWarps + (bits > 0 ? kStepStateWarps >> bits : 0);
  DeltaStepPlan plan{
      .schedule = schedule,
      .launch = gpu.accept({.blocks = int64_t{rows} * params.layer.heads << bits,
                            .threads = warps * 32,
                            .cluster_size = schedule.cluster_size,
                            .shared_bytes = params.low_rank ? 2 * kLowRankGateBytes : 0,
                            .makes_room_for_next = bits > 0 && onepass_dependent_launch()})};
  // With drafts, the old histories stay as they are.
  if (schedule.cluster_size < count_sharers(params.layer) && !params.drafts) {
    plan.histories =
        gpu.accept({.blocks = int64_t{params.offsets.sequences} * params.layer.qk_heads,
                    .threads = kStepHistoryThreads});
  }
  return plan;
}

}  // namespace onepass

onepass_status onepass_delta_step_query(const onepass_delta_step_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::DeltaStep>("delta_step", args, needs);
}

onepass_status onepass_delta_step(const onepass_delta_step_args* args,
                                  const onepass_context* context) {
  return onepass::run_op<onepass::DeltaStep>("delta_step", args, context);
}
