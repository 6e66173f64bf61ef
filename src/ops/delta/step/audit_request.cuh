// delta_step's search for bad values. A whole warp calls each function.
#pragma once

#include "ops/delta/audit.cuh"
#include "ops/delta/delta_step.h"
#include "ops/delta/padding.cuh"

namespace onepass {

// Reports each of a request's own values that is out of range, and returns whether none is.
__device__ inline bool audit_values(const DeltaStepParams& params, BadValueLog log, int index) {
  const DeltaParams& layer = params.layer;
  const int first = index * params.max_tokens;
  DeltaAudit audit(log);
  if (params.offsets.cu_seqlens) audit.expect_offsets(params.offsets, index, params.max_tokens);
#pragma unroll 1
  for (int element = first; element < first + params.max_tokens; ++element)
    audit.expect_slot(DeltaRule::kSlots, params.slots, element, layer.states.slots);
  if (layer.conv_slots) {
    audit.expect_slot(DeltaRule::kConvSlots, layer.conv_slots, index, layer.conv_slot_count);
  } else if (layer.conv_weight) {
    audit.expect_slot(DeltaRule::kSlots, params.slots, first, layer.conv_slot_count);
  }
  if (params.uses_accepted(index)) {
    const int64_t kept = params.accepted[index];
    audit.expect(kept >= 1 && kept <= params.max_tokens, DeltaRule::kAccepted, index, kept);
  }
  return audit.passed();
}

// Reports why a request is skipped, if it is not padding. The whole block calls this.
template <typename T>
__device__ void skip_request(const DeltaStepParams& params, BadValueLog log,
                             const StepRequest& request, int index, int head) {
  const bool is_padding = audit_values(params, log, index);
  fill_outputs<T>(params.layer, head, request.start, request.start + request.length,
                  is_padding ? 0 : NAN);
}

// For a request that runs. Its heads share the search for slots that other requests use too.
__device__ inline void audit_live_request(const DeltaStepParams& params, BadValueLog log,
                                          const StepRequest& request, int index, int head) {
  const int width = params.max_tokens;
  const int requests = params.offsets.sequences;
  if (head == 0 && width > 1) audit_values(params, log, index);  // A lone slot is its source.
  if (requests == 1 || head * kWarpSize >= requests * width) return;

  const DeltaParams& layer = params.layer;
  const DeltaAudit audit(log);
  audit.expect_unshared(
      {requests * width, index * width, request.length, head, layer.heads},
      [&](int place) { return NamedSlot{params.slots[place], DeltaRule::kSlots, place}; },
      [&](int /*own*/, int place) {
        const StepRequest other = params.request(place / width);
        const int token = place % width;
        return place / width != index && !other.is_skipped &&
               (token < other.length || token == other.first_column);
      });
  if (!layer.conv_slots) return;
  audit.expect_unshared(
      {requests, index, 1, head, layer.heads},
      [&](int place) { return NamedSlot{layer.conv_slots[place], DeltaRule::kConvSlots, place}; },
      [&](int /*own*/, int place) { return !params.request(place).is_skipped; });
}

}  // namespace onepass
