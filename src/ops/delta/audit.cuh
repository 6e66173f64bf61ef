// Finds and reports a sequence's bad offsets and slots, by the rules of the CPU's check_values. One
// warp does this beside the real work, which only has to skip such a sequence.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "device/warp.cuh"
#include "ops/delta/delta.h"
#include "runtime/bad_value_log.h"

namespace onepass {

enum class DeltaRule : uint8_t {
  kOffsets,
  kSlots,
  kConvSlots,
  kDstSlots,
  kAccepted,
  kCheckpointTokens,
  kCheckpointSlots,
  kCheckpointConvSlots,
  kCheckpointRows,
  kDraftRows,
};

constexpr auto delta_rules(std::string_view op) {
  constexpr std::string_view kSlot = "-1, or a slot of the pool that no other sequence uses";
  return std::to_array<ValueRule>({
      {op, "cu_seqlens", "ascending within the tokens, by no more than a sequence may have"},
      {op, "slots", kSlot},
      {op, "conv_slots", kSlot},
      {op, "dst_slots", kSlot},
      {op, "accepted", "from 1 to the number of columns of slots"},
      {op, "checkpoint_tokens", "-1, or a multiple of 64 within its sequence"},
      {op, "checkpoint_slots", kSlot},
      {op, "checkpoint_conv_slots", kSlot},
      {op, "checkpoint_history_rows", "3 rows before a multiple of 64 within its sequence"},
      {op, "draft_rows", "-1, or a row of draft_states that no other request uses"},
  });
}

// The argument that names the checkpoints' slots in `conv_states`.
__device__ inline DeltaRule conv_rule(const CheckpointSlots& checkpoints) {
  const bool is_one_table =
      checkpoints.conv_states.given.elements.data == checkpoints.states.given.elements.data;
  return is_one_table ? DeltaRule::kCheckpointSlots : DeltaRule::kCheckpointConvSlots;
}

// If the offsets decrease, sequences may overlap, so no result of the mixer can be trusted. The
// whole block calls this.
__device__ inline bool offsets_decrease(const PackedOffsets& offsets) {
  bool decrease = false;
  for (int i = thread_index(); i < offsets.sequences; i += block_size())
    decrease |= offsets[i + 1] < offsets[i];
  return any_thread(decrease);
}

// An element of an argument that names slots.
struct NamedSlot {
  int64_t slot;
  DeltaRule rule;
  int element;
};

// A call's *references* are all the elements that name a slot of one pool, sequence by sequence.
struct SlotSearch {
  int refs;
  int first;  // Of the references through which this sequence may write.
  int count;
  int part;  // Of the sequence's warps, which share the search.
  int parts;
};

// The whole warp calls each of these.
class DeltaAudit {
 public:
  __device__ explicit DeltaAudit(BadValueLog log) : log_(log) {}

  [[nodiscard]] __device__ bool passed() const { return passed_; }

  __device__ void expect(bool holds, DeltaRule rule, int element, int64_t value) {
    if (holds) return;
    passed_ = false;
    if (lane_index() == 0) log_.report(rule, element, value);
  }

  __device__ void expect_offsets(const PackedOffsets& offsets, int sequence,
                                 int longest = INT32_MAX) {
    if (!offsets.is_bad(sequence) && offsets[sequence + 1] - offsets[sequence] <= longest) return;
    const int element = offsets.culprit(sequence);
    expect(false, DeltaRule::kOffsets, element, offsets.cu_seqlens.at(element));
  }

  template <typename Table>
  __device__ void expect_slot(DeltaRule rule, const Table& slots, int element, int pool_size) {
    const int64_t slot = slots[element];
    expect(slot >= -1 && slot < pool_size, rule, element, slot);
  }

  // Reports a slot that two references name, if clash(the sequence's reference, the other) holds.
  template <typename Named, typename Clash>
  __device__ void expect_unshared(const SlotSearch& search, Named named, Clash clash) const {
    const int reach = min(search.refs, kMaxComparedRefs);
#pragma unroll 1
    for (int i = search.part * kWarpSize + lane_index(); i < reach; i += search.parts * kWarpSize) {
      const int other = search.first + i - (search.first + i < search.refs ? 0 : search.refs);
      const int64_t slot = named(other).slot;
#pragma unroll 1
      for (int own = search.first; slot >= 0 && own < search.first + search.count; ++own) {
        const NamedSlot ours = named(own);
        if (ours.slot == slot && own != other && clash(own, other))
          log_.report(ours.rule, ours.element, slot);
      }
    }
  }

 private:
  // Comparing all pairs of a larger call would take quadratic time.
  static constexpr int kMaxComparedRefs = 4096;

  BadValueLog log_;
  bool passed_ = true;
};

}  // namespace onepass
