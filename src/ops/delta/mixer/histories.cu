// What delta_mixer leaves for after its main kernels: the convolution histories, which any block
// there may still have to read, and the sequences that it skips. A block takes one head of one
// sequence, and a warp its q, k or v.
#include <array>

#include "device/launch.cuh"
#include "ops/delta/audit.cuh"
#include "ops/delta/delta_mixer.h"
#include "ops/delta/mixer/plan.h"
#include "ops/delta/padding.cuh"

namespace onepass {
namespace {

static_assert(kHistoryThreads == (kConvInputs + 1) * kWarpSize);
constexpr auto kRules = delta_rules("delta_mixer");

// A lane's channels of one head of q, k or v. They lie a warp apart.
template <typename T, typename Stored>
class HistoryChannels {
 public:
  static constexpr int kChannels = kDeltaHeadSize / kWarpSize;
  using History = std::array<std::array<T, kChannels>, kHistoryLength>;

  __device__ HistoryChannels(const DeltaParams& layer, const MixerSequence& sequence, int stream,
                             int head)
      : layer_(layer),
        sequence_(sequence),
        inputs_(layer.inputs[stream].at<const T>(sequence.start, layer.head_of(stream, head)) +
                lane_index()),
        token_stride_(layer.inputs[stream].strides[0]),
        first_channel_(layer.first_conv_channel(stream, head) + lane_index()) {}

  [[nodiscard]] __device__ History after(int tokens) const {
    History history{};
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i) {
      const int t = tokens - kHistoryLength + i;
      if (t < 0 && !sequence_.has_history) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        history[i][c] =
            t >= 0 ? inputs_[t * token_stride_ + c * kWarpSize]
                   : convert_history<T>(stored(sequence_.conv_slot, kHistoryLength + t, c));
      }
    }
    return history;
  }

  __device__ void store(int slot, const History& history) const {
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        stored(slot, i, c) = convert_history<Stored>(history[i][c]);
    }
  }

 private:
  [[nodiscard]] __device__ Stored& stored(int slot, int column, int c) const {
    const Strided& pool = layer_.conv_states.columns;
    return pool.at<Stored>(slot, first_channel_, column)[c * kWarpSize * pool.strides[1]];
  }

  const DeltaParams& layer_;
  MixerSequence sequence_;
  const T* inputs_;
  int64_t token_stride_;
  int first_channel_;
};

template <typename T, typename Stored>
__device__ void store_histories(const DeltaMixerParams& params, int index,
                                const MixerSequence& sequence, int head) {
  const DeltaParams& layer = params.layer;
  const int stream = warp_index();
  if (!layer.conv_weight || sequence.length == 0 || !layer.owns_history(stream, head)) return;
  const HistoryChannels<T, Stored> channels(layer, sequence, stream, head);
  const auto last = channels.after(sequence.length);
  wait_for_previous_launch();
  for (int entry = 0; entry < params.checkpoints; ++entry) {
    const Checkpoint checkpoint = params.checkpoint(index, sequence.length, entry);
    if (checkpoint.conv_slot >= 0)
      channels.store(checkpoint.conv_slot, channels.after(checkpoint.tokens));
  }
  channels.store(sequence.conv_slot, last);
}

// One pool, and the arguments that name its slots.
struct PoolSlots {
  const Slots& own;
  DeltaRule own_rule;
  const Slots& checkpoints;
  DeltaRule checkpoint_rule;
  int size;
};

// The blocks of a sequence's heads share the search for slots that are written twice.
__device__ void audit_pool(DeltaAudit& audit, const DeltaMixerParams& params, const PoolSlots& pool,
                           int index, int head) {
  const int entries = params.checkpoints + 1;  // The sequence's own slot is the last.
  const auto named = [&](int ref) -> NamedSlot {
    const int owner = ref / entries;
    if (ref % entries == params.checkpoints) return {pool.own[owner], pool.own_rule, owner};
    return {pool.checkpoints[ref - owner], pool.checkpoint_rule, ref - owner};
  };
  const auto is_written = [&](int ref) {
    const int owner = ref / entries;
    const MixerSequence sequence = params.sequence(owner);
    return !sequence.is_skipped() && sequence.length > 0 &&
           (ref % entries == params.checkpoints ||
            is_checkpoint(params.checkpoint_tokens(owner, ref - owner), sequence.length));
  };
  audit.expect_unshared(
      {params.offsets.sequences * entries, index * entries, entries, head, params.layer.heads},
      named, [&](int own, int other) { return is_written(own) && is_written(other); });

  audit.expect_slot(pool.own_rule, pool.own, index, pool.size);
  const MixerSequence sequence = params.sequence(index);
#pragma unroll 1
  for (int entry = head; entry < params.checkpoints; entry += params.layer.heads) {
    const int element = index * params.checkpoints + entry;
    if (params.checkpoint_slots.is_masked(element)) continue;
    const int64_t tokens = params.checkpoint_tokens(index, element);
    const bool is_due = !sequence.is_skipped() && sequence.length > 0 &&
                        pool.checkpoints[element] >= 0 && !is_no_checkpoint(tokens);
    audit.expect_slot(pool.checkpoint_rule, pool.checkpoints, element, pool.size);
    audit.expect(!is_due || is_checkpoint(tokens, sequence.length),
                 params.places_are_rows ? DeltaRule::kCheckpointRows : DeltaRule::kCheckpointTokens,
                 element, params.checkpoint_places[element]);
  }
}

__device__ void audit_sequence(const DeltaMixerParams& params, BadValueLog log, int index,
                               int head) {
  const DeltaParams& layer = params.layer;
  const CheckpointSlots& checkpoints = params.checkpoint_slots;
  DeltaAudit audit(log);
  audit.expect_offsets(params.offsets, index);
  if (!audit.passed()) return;
  audit_pool(audit, params,
             {params.slots, DeltaRule::kSlots, checkpoints.states, DeltaRule::kCheckpointSlots,
              layer.states.slots},
             index, head);
  if (!layer.conv_weight) return;
  audit_pool(audit, params,
             {layer.conv_slots ? layer.conv_slots : params.slots,
              layer.conv_slots ? DeltaRule::kConvSlots : DeltaRule::kSlots, checkpoints.conv_states,
              conv_rule(checkpoints), layer.conv_slot_count},
             index, head);
}

// Whether a sequence that is skipped asked for that.
__device__ bool is_padding(const DeltaMixerParams& params, int index) {
  const DeltaParams& layer = params.layer;
  return !params.offsets.is_bad(index) &&
         (params.slots[index] == -1 || (layer.conv_slots && layer.conv_slots[index] == -1));
}

template <typename T>
__global__ void __launch_bounds__(kHistoryThreads, 8)
    delta_mixer_histories(const __grid_constant__ DeltaMixerParams params, Divisor heads,
                          BadValueLog log) {
  if (params.offsets.sequences == 0) wait_for_previous_launch();  // There was no main kernel.
  const auto [index, head] = heads.divide(block_index());
  if (index == params.offsets.sequences) {
    zero_unused_outputs<T>(params.layer, head, params.offsets);
    const bool is_lost = offsets_decrease(params.offsets);
    // The stream's next kernel follows this one alone, which must therefore outlast the main one.
    wait_for_previous_launch();
    if (is_lost) fill_outputs<T>(params.layer, head, 0, params.offsets.tokens, NAN);
    return;
  }
  const MixerSequence sequence = params.sequence(index);
  if (sequence.is_skipped() || params.offsets.is_bad(index)) {
    fill_outputs<T>(params.layer, head, sequence.start, sequence.start + sequence.length,
                    is_padding(params, index) ? 0 : NAN);
  } else if (warp_index() < kConvInputs) {
    params.layer.conv_states.with_type<T>(
        [&]<typename Stored>() { store_histories<T, Stored>(params, index, sequence, head); });
  }
  if (warp_index() == kConvInputs) audit_sequence(params, log, index, head);
}

}  // namespace

void delta_mixer_histories_cuda(const DeltaMixerParams& params, const DeltaMixerPlan& plan,
                                void* stream) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    launch<delta_mixer_histories<T>>(plan.histories, stream, params, Divisor(params.layer.heads),
                                     BadValueLog(kRules));
  });
}

}  // namespace onepass
