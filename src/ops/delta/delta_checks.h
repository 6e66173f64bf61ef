// The argument checks that the operations of the delta family share.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/call.h"
#include "onepass/delta.h"
#include "ops/common/value_checker.h"
#include "ops/delta/delta.h"

namespace onepass {

void check_convolution(const Tensor& weight, const Tensor& bias, const Tensor& states,
                       onepass_dtype dtype, int channels, int columns);

// The layout of a tensor whose last two axes are a state's keys and values.
void check_state_layout(const Tensor& states);

void expect_with(const Tensor& needed, const Tensor& given);

// A grid has up to a block for each head of each sequence.
void check_sequence_count(int sequences, int heads);

// A layer and its tensors. It holds this release's copy of both structs, which `Call` points into.
class CheckedLayer {
 public:
  CheckedLayer(const onepass_delta_layer* layer, const onepass_delta_tensors* tensors, Call& call,
               Access pools = Access::kWrite);
  CheckedLayer(const CheckedLayer&) = delete;
  CheckedLayer& operator=(const CheckedLayer&) = delete;
  ~CheckedLayer() = default;

  // Checks what depends on the operation's own arguments.
  void expect_sequences(int sequences, int conv_columns) const;

  [[nodiscard]] const DeltaParams& params() const { return params_; }
  [[nodiscard]] const PaddingSlot& padding() const { return params_.conv_slots.padding; }
  [[nodiscard]] Slots slots(const Tensor& tensor) const { return {tensor.integers(), padding()}; }
  [[nodiscard]] const Tensor& conv_slots() const { return conv_slots_; }
  [[nodiscard]] const Tensor& gate() const { return gate_; }
  [[nodiscard]] const Tensor& z() const { return z_; }

 private:
  onepass_delta_layer layer_;
  onepass_delta_tensors tensors_;
  Tensor gate_;
  Tensor z_;
  Tensor conv_weight_;
  Tensor conv_bias_;
  Tensor conv_states_;
  Tensor conv_slots_;
  DeltaParams params_{};
};

// The tensors of checkpoints that both operations take.
class CheckedCheckpoints {
 public:
  template <typename Args>
  CheckedCheckpoints(const Args& args, Call& call)
      : slots_(call.optional("checkpoint_slots", args.checkpoint_slots)),
        conv_slots_(call.optional("checkpoint_conv_slots", args.checkpoint_conv_slots)),
        mask_(call.optional("checkpoint_mask", args.checkpoint_mask)) {}

  // `entries` of each sequence may be Tensor::kAny.
  [[nodiscard]] CheckpointSlots check(const CheckedLayer& layer, int sequences,
                                      int64_t entries) const;

  // Checks that the slots of all entries but the masked ones lie within their pools.
  void check_ranges(const ValueChecker& checker, const DeltaParams& layer) const;

  [[nodiscard]] const Tensor& slots() const { return slots_; }
  [[nodiscard]] const Tensor& conv_slots() const { return conv_slots_ ? conv_slots_ : slots_; }
  [[nodiscard]] const Tensor& mask() const { return mask_; }

 private:
  Tensor slots_;
  Tensor conv_slots_;
  Tensor mask_;
};

// A slot that one sequence writes may not be read or written by another. Declare all
// writes before any read. Negative slots are ignored.
class SlotWriters {
 public:
  void write(const Tensor& tensor, int sequence, int64_t slot);
  void write_once(const Tensor& tensor, int sequence, int64_t slot);
  void read(const Tensor& tensor, int sequence, int64_t slot) const;

 private:
  std::unordered_map<int64_t, int> writers_;
};

}  // namespace onepass
