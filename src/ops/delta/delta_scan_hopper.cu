// The second half of delta_mixer: a block takes one head of one sequence through a slab's chunks.
//
// Two warpgroups each keep 64 values' worth of the transposed state in wgmma accumulators, and pass
// it to the next product from registers. For each chunk, with everything transposed:
//
//   errors = values + state * keys        updates = errors * solve
//   output = state * queries + updates * mix        state = state * decay + updates * write keys
//
// Two more warpgroups normalise, gate and store the output, off that serial path.
#include <algorithm>
#include <array>

#include "device/async_copy.cuh"
#include "device/dependent_launch_hopper.cuh"
#include "device/launch.cuh"
#include "device/swizzle.cuh"
#include "device/tma_hopper.cuh"
#include "device/wgmma_hopper.cuh"
#include "ops/delta/conv_window.cuh"
#include "ops/delta/delta_mixer.h"
#include "ops/delta/padding.cuh"

namespace onepass {
namespace {

constexpr int kStateWarps = 2 * kWarpgroupSize / kWarpSize;
constexpr int kOutputWarps = 2 * kWarpgroupSize / kWarpSize;
constexpr int kOutputThreads = kOutputWarps * kWarpSize;
constexpr int kThreads = (kStateWarps + kOutputWarps) * kWarpSize;
constexpr int kSteps = kChunkTokens / 16;  // Of a product over 64 tokens or 64 keys.

// The output warps take a chunk in rounds, with 16 lanes to a token.
constexpr int kRowsAtOnce = kOutputThreads / kLanesPerHead;
constexpr int kRounds = kChunkTokens / kRowsAtOnce;

using Panel = ChunkFactors::Panel;

// Two buffers for one part of the factors. The last warp to finish with one refills it, so no warp
// has to wait for that.
template <typename Part>
struct Ring {
  struct alignas(1024) Buffer : Part {};

  std::array<Buffer, 2> buffers;
  std::array<uint64_t, 2> arrived;
  std::array<uint32_t, 2> readers_done;

  __device__ void initialize(int stage) {
    TransferBarrier{shared_address(&arrived[stage])}.initialize(1);
    readers_done[stage] = 0;
  }

  __device__ void fetch(int step, const Part& source) {
    const TransferBarrier barrier{shared_address(&arrived[step & 1])};
    barrier.arrive_expecting(sizeof(Part));
    load_bulk(shared_address(&buffers[step & 1]), &source, sizeof(Part), barrier);
  }

  __device__ const Part& wait(int step) const {
    TransferBarrier{shared_address(&arrived[step & 1])}.wait(step >> 1 & 1);
    return buffers[step & 1];
  }

  // The warp must have used all that it read from the buffer. `next` is the part for step + 2, or
  // null.
  __device__ void release(int step, const Part* next) {
    __syncwarp();
    if (next == nullptr || lane_index() != 0) return;
    if (atomicInc(&readers_done[step & 1], kStateWarps - 1) == kStateWarps - 1)
      fetch(step + 2, *next);
  }
};

struct Shared {
  Ring<ChunkFactors::Reads> reads;
  Ring<ChunkFactors::Writes> writes;
  alignas(1024) std::array<std::array<Panel, 2>, 2> outputs;     // [stage], as [token][value].
  std::array<std::array<uint4, kOutputThreads>, kRounds> gates;  // Each thread's own.
  std::array<uint64_t, 2> output_full;
  std::array<uint64_t, 2> output_empty;

  __device__ TransferBarrier full(int step) const {
    return {shared_address(&output_full[step & 1])};
  }
  __device__ TransferBarrier empty(int step) const {
    return {shared_address(&output_empty[step & 1])};
  }
};

// The part of a sequence that lies in the slab.
struct Stretch {
  MixerSequence sequence;
  int index;
  int head;
  int first_chunk;  // In the sequence.
  int chunks;
  const ChunkFactors* factors;
  int factor_stride;

  [[nodiscard]] __device__ bool ends_sequence() const {
    return first_chunk + chunks == sequence.chunks();
  }

  [[nodiscard]] __device__ const ChunkFactors* factors_of(int step) const {
    return step < chunks ? factors + static_cast<uint32_t>(step * factor_stride) : nullptr;
  }
};

// A thread's part of the transposed state: values on the rows, and keys on the columns of two
// halves.
class StateRegisters {
 public:
  std::array<Accumulator64, 2> halves{};

  __device__ void load(const StatePool& pool, int slot, int head) {
    for_each_element(pool, slot, head,
                     [](float& own, const auto& stored) { own = to_float(stored); });
  }

  __device__ void store(const StatePool& pool, int slot, int head) {
    for_each_element(pool, slot, head, []<typename State>(float own, State& stored) {
      stored = from_float<State>(own);
    });
  }

  __device__ void decay(int half, const std::array<float, kDeltaHeadSize>& factors) {
    std::array<std::array<float, 4>, kSteps> quads;
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      quads[i] = load_quad(&factors[(half * kSteps + i) * 16 + lane_index() % 4 * 4]);
#pragma unroll
    for (int e = 0; e < 8 * kSteps; ++e)
      halves[half][e / 4][e % 4] *= quads[e / 8][e % 8 / 4 * 2 + e % 2];
  }

 private:
  template <typename Body>
  __device__ void for_each_element(const StatePool& pool, int slot, int head, Body body) {
    const auto visit = [&]<typename State>() {
      // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
      auto* const corner =
          pool.at<State>(slot, head, lane_index() % 4 * 2, warp_index() * 16 + lane_index() / 4);
      const int64_t key_stride = pool.keys.strides[2];
#pragma unroll
      for (int tile = 0; tile < kDeltaHeadSize / 8; ++tile) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          body(halves[tile / 8][tile % 8][e],
               corner[(tile * 8 + e % 2) * key_stride + e / 2 * (8 * pool.value_stride)]);
        }
      }
    };
    if (pool.dtype == ONEPASS_FLOAT32) {
      visit.template operator()<float>();
    } else {
      visit.template operator()<BFloat16>();
    }
  }
};

using Operand = std::array<FragmentA, kSteps>;  // 64 x 64

template <typename T>
__device__ Operand to_operand(const Accumulator64& matrix) {
  Operand operand;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    operand[step] = to_fragment_a<T>(matrix[2 * step], matrix[2 * step + 1]);
  }
  return operand;
}

template <SumOver kSumOver>
__device__ void multiply(Accumulator64& result, const Operand& left, const Panel& right,
                         bool accumulate) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma<kSumOver>(result, left[step], shared_address(&right), step, accumulate || step > 0);
  }
}

// The lane's address, in a [token][value] matrix, for the warp's values and a step's tokens.
__device__ SharedAddress own_values(const std::array<Panel, 2>& matrix, int step) {
  return shared_address(&matrix) + blocks_across<kChunkTokens>(0, warp_index() * 16) +
         step * 16 * 128;
}

template <typename T>
__device__ void advance(StateRegisters& state, Shared& shared, const Stretch& stretch, int step) {
  const ChunkFactors* next = stretch.factors_of(step + 2);
  Accumulator64 scratch;
  Accumulator64 output;

  const ChunkFactors::Reads& reads = shared.reads.wait(step);
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const Floats values =
        unpack(Vector<T>{load_fragment_a_transposed(own_values(reads.values, i))});
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) scratch[2 * i + e / 4][e % 4] = values[e];
  }
  // One half at a time, for want of registers. The other warpgroup fills the gap.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Operand old_state = to_operand<BFloat16>(state.halves[half]);
    wgmma_fence();
    multiply<SumOver::kColumns>(scratch, old_state, reads.keys[half], true);
    multiply<SumOver::kColumns>(output, old_state, reads.queries[half], half > 0);
    wgmma_commit();
    state.decay(half, reads.decay);
    wgmma_wait<0>(scratch, output);
  }

  const ChunkFactors::Writes& writes = shared.writes.wait(step);
  const Operand errors = to_operand<BFloat16>(scratch);
  wgmma_fence();
  multiply<SumOver::kColumns>(scratch, errors, writes.solve, false);
  wgmma_commit();
  shared.reads.release(step, next != nullptr ? &next->reads : nullptr);
  wgmma_wait<0>(scratch);

  const Operand updates = to_operand<BFloat16>(scratch);
  wgmma_fence();
  multiply<SumOver::kColumns>(output, updates, writes.mix, true);
  wgmma_commit();
  multiply<SumOver::kRows>(state.halves[0], updates, writes.keys[0], true);
  multiply<SumOver::kRows>(state.halves[1], updates, writes.keys[1], true);
  wgmma_commit();
  shared.empty(step).wait((step >> 1 & 1) ^ 1);
  wgmma_wait<1>(output);
  const Operand rounded = to_operand<T>(output);
#pragma unroll
  for (int i = 0; i < kSteps; ++i)
    store_fragment_a_transposed(own_values(shared.outputs[step & 1], i), rounded[i]);
  __syncwarp();
  if (lane_index() == 0) shared.full(step).arrive();
  wgmma_wait<0>(state.halves[0], state.halves[1]);
  shared.writes.release(step, next != nullptr ? &next->writes : nullptr);
}

// Lanes look at 32 entries at a time.
__device__ void store_checkpoints(StateRegisters& state, const DeltaMixerParams& params,
                                  const Stretch& stretch, int tokens_done) {
#pragma unroll 1
  for (int first = 0; first < params.checkpoints; first += kWarpSize) {
    const int entry = min(first + lane_index(), params.checkpoints - 1);
    const Checkpoint own = params.checkpoint(stretch.index, stretch.sequence.length, entry);
    uint32_t due =
        ballot(own.tokens == tokens_done && own.slot >= 0 && entry == first + lane_index());
    while (due != 0) {
      state.store(params.layer.states, __shfl_sync(kAllLanes, own.slot, pop_lowest_bit(due)),
                  stretch.head);
    }
  }
}

template <typename T>
__device__ void run_state_warps(const DeltaMixerParams& params, const Slab& slab, Shared& shared,
                                const Stretch& stretch) {
  const StatePool& pool = params.layer.states;
  StateRegisters state;
  const bool resumes = stretch.first_chunk > 0;
  if (resumes || stretch.sequence.has_history) {
    state.load(resumes ? slab.carried : pool, resumes ? slab.parity ^ 1 : stretch.sequence.slot,
               stretch.head);
  }
  for (int step = 0; step < stretch.chunks; ++step) {
    advance<T>(state, shared, stretch, step);
    store_checkpoints(state, params, stretch, (stretch.first_chunk + step + 1) * kChunkTokens);
  }
  const bool ends = stretch.ends_sequence();
  state.store(ends ? pool : slab.carried, ends ? stretch.sequence.slot : slab.parity, stretch.head);
}

// Stores the history that the sequence has after `tokens` tokens. A thread takes a channel.
template <typename T>
__device__ void store_history(const DeltaParams& layer, const Stretch& stretch, int tokens,
                              int slot) {
  const MixerSequence& sequence = stretch.sequence;
  const int own = thread_index() % kDeltaHeadSize;
#pragma unroll 1
  for (int stream = 0; stream < kStreams; ++stream) {
    if (!layer.owns_history(stream, stretch.head)) continue;
    const int channel = layer.first_conv_channel(stream, stretch.head) + own;
    std::array<T, kHistoryLength> history{};
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i) {
      const int t = tokens - kHistoryLength + i;
      if (t >= 0) {
        history[i] = layer.inputs[stream].at<const T>(sequence.start + t,
                                                      layer.head_of(stream, stretch.head))[own];
      } else if (sequence.has_history) {
        history[i] =
            *layer.conv_states.at<const T>(sequence.conv_slot, channel, kHistoryLength + t);
      }
    }
#pragma unroll
    for (int i = 0; i < kHistoryLength; ++i)
      *layer.conv_states.at<T>(slot, channel, i) = history[i];
  }
}

template <typename T>
__device__ void store_histories(const DeltaMixerParams& params, const Stretch& stretch) {
  const MixerSequence& sequence = stretch.sequence;
#pragma unroll 1
  for (int entry = 0; entry <= params.checkpoints; ++entry) {
    const Checkpoint target = entry < params.checkpoints
                                  ? params.checkpoint(stretch.index, sequence.length, entry)
                                  : Checkpoint{sequence.length, sequence.slot, sequence.conv_slot};
    if (target.conv_slot >= 0)
      store_history<T>(params.layer, stretch, target.tokens, target.conv_slot);
  }
}

template <typename T, size_t kCount>
__device__ void normalize_and_gate(const DeltaParams& layer, std::array<Vector<T>, kCount>& rows,
                                   const Floats& weight, const std::array<Vector<T>, kCount>& z) {
  std::array<Floats, kCount> values;
#pragma unroll
  for (size_t i = 0; i < kCount; ++i) {
    values[i] = unpack(rows[i]);
    const float inverse_rms =
        layer.norm.inverse_rms(sum_lanes<kLanesPerHead>(sum_of_squares(values[i])));
#pragma unroll
    for (int c = 0; c < kVectorSize; ++c) values[i][c] *= inverse_rms * weight[c];
  }
  const auto apply_gate = [&](auto activation) {
#pragma unroll
    for (size_t i = 0; i < kCount; ++i) {
      const Floats gates = unpack(z[i]);
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) values[i][c] *= activation(gates[c]);
    }
  };
  if (layer.z.data != nullptr && layer.sigmoid_gate) apply_gate(sigmoid_approx);
  if (layer.z.data != nullptr && !layer.sigmoid_gate) apply_gate(silu_approx);
#pragma unroll
  for (size_t i = 0; i < kCount; ++i) rows[i] = pack<T>(values[i]);
}

template <typename T, bool kAligned>
__device__ void run_output_warps(const DeltaMixerParams& params, Shared& shared,
                                 const Stretch& stretch) {
  constexpr int kBatch = kRounds / 2;  // Rounds that are computed together.
  const DeltaParams& layer = params.layer;
  const int thread = thread_index() % kOutputThreads;
  const int own_row = thread / kLanesPerHead;
  const int channel = thread % kLanesPerHead * kVectorSize;
  const int first_token = stretch.sequence.start + stretch.first_chunk * kChunkTokens + own_row;
  const int tokens = stretch.sequence.start + stretch.sequence.length - first_token;
  const T* z = layer.z.at<const T>(first_token, stretch.head) + channel;
  T* out = layer.out.at<T>(first_token, stretch.head) + channel;

  // Gates are fetched a chunk ahead. Rounds are counted through the stretch.
  const auto gate_of = [&](unsigned round) {
    return reinterpret_cast<T*>(&shared.gates[round % kRounds][thread]);
  };
  const auto fetch_gates = [&](unsigned first) {
#pragma unroll
    for (unsigned round = first; round < first + kBatch; ++round) {
      const bool exists = layer.z.data != nullptr && static_cast<int>(round * kRowsAtOnce) < tokens;
      const T* source = z + round * (kRowsAtOnce * layer.z.strides[0]);
      if constexpr (kAligned) {
        copy_async(shared_address(gate_of(round)), source, exists);
      } else if (exists) {
        store_shared(shared_address(gate_of(round)), load_vector<false>(source));
      }
    }
    commit_copies();
  };
  fetch_gates(0);
  fetch_gates(kBatch);
  Floats weight{};
  if (layer.norm_weight)
    weight = load_reals<T, kAligned>(std::array{layer.norm_weight.from(channel)})[0];

#pragma unroll 1
  for (int first = 0; first < stretch.chunks * kRounds; first += kBatch) {
    const int step = not_negative(first) / kRounds;
    const int first_row = own_row + not_negative(first) % kRounds * kRowsAtOnce;
    const std::byte* own =
        shared.outputs[step & 1][0].data() + swizzled_offset<kChunkTokens>(first_row, channel);
    shared.full(step).wait(step >> 1 & 1);
    wait_for_copies<1>();
    std::array<Vector<T>, kBatch> rows;
    std::array<Vector<T>, kBatch> gates;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = load_vector(reinterpret_cast<const T*>(own + i * kRowsAtOnce * 128));
      gates[i] = load_vector(gate_of(first + i));
    }
    if (layer.norm_weight) normalize_and_gate(layer, rows, weight, gates);
    fetch_gates(first + kRounds);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned round = first + i;
      if ((first + i) * kRowsAtOnce < tokens)
        store_vector<kAligned>(out + round * (kRowsAtOnce * layer.out.strides[0]), rows[i]);
    }
    __syncwarp();
    if (lane_index() == 0) shared.empty(step).arrive();
  }
  wait_for_copies<0>();
  if (layer.conv_weight && stretch.ends_sequence() && thread < kDeltaHeadSize)
    store_histories<T>(params, stretch);
}

__device__ void start_pipeline(Shared& shared, const Stretch& stretch) {
  for (int stage = 0; stage < 2; ++stage) {
    shared.reads.initialize(stage);
    shared.writes.initialize(stage);
    shared.full(stage).initialize(kStateWarps);
    shared.empty(stage).initialize(2 * kOutputWarps);
  }
  fence_barrier_initialization();
  for (int step = 0; step < min(stretch.chunks, 2); ++step) {
    shared.reads.fetch(step, stretch.factors_of(step)->reads);
    shared.writes.fetch(step, stretch.factors_of(step)->writes);
  }
}

// The most sequences that can have chunks in the slab. Each gets a row of blocks.
ONEPASS_INLINE int sequence_rows(const DeltaMixerParams& params, const Slab& slab) {
  return std::min(params.offsets.sequences, slab.end_chunk - slab.first_chunk);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 1)
    delta_scan(const __grid_constant__ DeltaMixerParams params, const __grid_constant__ Slab slab,
               Divisor heads) {
  allow_next_launch();
  const auto [row, head] = heads.divide(block_index());
  const int rows = sequence_rows(params, slab);
  if (row == rows) {
    zero_unused_outputs<T>(params.layer, head, params.offsets);
    return;
  }
  const auto starts_by_slab = [&](int i) { return params.first_chunk(i) <= slab.first_chunk; };
  const int index =
      row +
      (rows < params.offsets.sequences ? max(params.offsets.find_last(starts_by_slab), 0) : 0);
  if (index >= params.offsets.sequences) return;
  const MixerSequence sequence = params.sequence(index);
  const int number = sequence.start / kChunkTokens + index;
  const int first = max(number, slab.first_chunk);
  const int end = min(number + sequence.chunks(), slab.end_chunk);
  if (first >= end) return;
  if (sequence.is_padding()) {
    zero_outputs<T>(params.layer, head, sequence.start + (first - number) * kChunkTokens,
                    sequence.start + min((end - number) * kChunkTokens, sequence.length));
    return;
  }

  const Stretch stretch{
      .sequence = sequence,
      .index = index,
      .head = head,
      .first_chunk = first - number,
      .chunks = end - first,
      .factors = slab.factors + ((first - slab.first_chunk) * heads.value() + head),
      .factor_stride = heads.value()};
  Shared& shared = *dynamic_shared<Shared>();
  if (thread_index() == 0) start_pipeline(shared, stretch);
  __syncthreads();
  if (uniform_warp_index() < kStateWarps) {
    grow_registers_to<184>();
    run_state_warps<T>(params, slab, shared, stretch);
  } else {
    shrink_registers_to<72>();
    run_output_warps<T, kAligned>(params, shared, stretch);
  }
}

}  // namespace

void delta_scan_cuda(const DeltaMixerParams& params, const Slab& slab, bool aligned, void* stream) {
  // The first slab has one more row of blocks, for the tokens in no sequence.
  const int heads = params.layer.heads;
  const int rows = sequence_rows(params, slab) + (slab.first_chunk == 0 ? 1 : 0);
  if (rows == 0) return;
  const LaunchShape shape{
      .blocks = int64_t{rows} * heads, .threads = kThreads, .shared_bytes = sizeof(Shared)};
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    with_constant<false, true>(aligned, [&]<bool kAligned>() {
      launch<delta_scan<T, kAligned>>(shape, stream, params, slab, Divisor(heads));
    });
  });
}

}  // namespace onepass
