// delta_mixer's main kernel. A cluster takes one head of some sequences from their raw inputs to
// their outputs, in chunks of 32 tokens, and nothing in between need reach DRAM.
// docs/kernels/delta.md has the algorithm.
//
// *Intra-chunk* blocks take the chunks in turn and compute their WY factors. One or two
// *recurrence* blocks hold the state, and take every chunk in order. Each warpgroup has one role:
//
//   warpgroup                      0             1             2                  3
//   intra-chunk block              intra-chunk   intra-chunk   producer: q, gate  producer: k, gate
//   single recurrence block        state         state         epilogue           producer: v
//   one of two recurrence blocks   state         epilogue      epilogue           producer: v
//
// scheduler.cuh chooses a cluster's sequences. The producers are in producer_sm90a.cuh, and the
// intra-chunk warps in intra_chunk_sm90a.cuh.
//
// Each slot of a block's pipeline holds a chunk and has three mbarriers. A warp arrives once.
//
//   barrier        who arrives                                        count    who waits
//   in an intra-chunk block:
//     full         the producer warps of q and k                      8        the chunk's pair
//     sendable     all state warps, once the factors' destination     8        the pair's first
//                  is free                                                     warp
//     empty        all state warps, once the factors have reached     8        the producer warps
//                  them
//   in a recurrence block:
//     full         the pair's first warp, with its copy's bytes, and  1 + 4,   the state warps
//                  the chunk's producer warps of v (2 if there are    or 1 + 2
//                  two recurrence blocks)
//     output_full  all state warps, in the block whose epilogue       8        the chunk's epilogue
//                  takes the chunk                                             warps
//     empty        the chunk's epilogue warps, in each recurrence     4        the producer warps
//                  block
//
// "All state warps" are the cluster's eight. Each warp pair also has a named barrier, at which it
// meets after the sums of squares and, unless the chunk is sequential, after the products. At
// another, its first warp waits for the second's part of the factors. The whole cluster meets once
// the mbarriers are initialised, and again before any block exits.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "ops/delta/mixer/config_sm90a.cuh"
#include "ops/delta/mixer/intra_chunk_sm90a.cuh"
#include "ops/delta/mixer/plan.h"
#include "ops/delta/mixer/producer_sm90a.cuh"
#include "ops/delta/mixer/scheduler.cuh"
#include "ops/delta/state_rounding.h"

namespace onepass {
namespace {

// ---- The state in registers ---------------------------------------------------------------------

// A thread's part of the transposed state, in the wgmma accumulators of a warpgroup that has one
// panel of the values. Values are on the rows, and keys on the columns.
class StateRegisters {
 public:
  Accumulator<kDeltaHeadSize> tiles{};

  // The warp has 16 values, from `first_value` on.
  __device__ StateRegisters(const StatePool& pool, int head, int first_value)
      : pool_(pool), head_(head), first_value_(first_value) {}

  __device__ void load(int slot) {
    const auto load_element = [](float& own, const auto& stored, int, int) {
      own = to_float(stored);
    };
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(slot, load_element);
    } else {
      for_each_element<BFloat16>(slot, load_element);
    }
  }

  // The cluster's state warps share the cache lines among them.
  __device__ void prefetch(int slot) const {
    const int thread = first_value_ / 16 * kWarpSize + late_lane_index();
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const int along = thread % 2 * kPanelChannels + line * 32;
      const auto [key, value] =
          pool_.value_stride == 1 ? std::pair{thread / 2, along} : std::pair{along, thread / 2};
      if (pool_.dtype == ONEPASS_FLOAT32) {
        prefetch_to_l2(pool_.at<float>(slot, head_, key, value));
      } else {
        prefetch_to_l2(pool_.at<BFloat16>(slot, head_, key, value));
      }
    }
  }

  // `query` is the last token's, as it is stored.
  __device__ void store(int slot, const uint16_t* query) {
    if (pool_.dtype == ONEPASS_FLOAT32) {
      for_each_element<float>(slot, [](float own, float& stored, int, int) { stored = own; });
      return;
    }
    uint32_t checksum = query[lane_index()];
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) checksum += bits_of(tiles[e / 4][e % 4]);
    const StateRounding round(sum_warp(static_cast<int>(checksum)));
    for_each_element<BFloat16>(slot, [&](float own, BFloat16& stored, int key, int value) {
      stored = round(own, key, value);
    });
  }

  // The largest magnitude in the thread's part of each of its two rows.
  [[nodiscard]] __device__ std::array<float, 2> largest_by_row() const {
    FragmentC largest{};
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e)
      largest[e % 4] = fmaxf(largest[e % 4], fabsf(tiles[e / 4][e % 4]));
    return {fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])};
  }

  __device__ void scale_rows(const std::array<float, 2>& factors) {
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) tiles[e / 4][e % 4] *= factors[e % 4 / 2];
  }

  // The keys of one panel.
  __device__ std::span<FragmentC, 2 * kPanelSteps> panel(int index) {
    return std::span<FragmentC, 2 * kPanelSteps>(&tiles[2 * kPanelSteps * index], 2 * kPanelSteps);
  }

  // A step is 16 keys.
  __device__ void decay(int step, const Quad& factors) {
#pragma unroll
    for (int e = 0; e < 8; ++e) tiles[2 * step + e / 4][e % 4] *= factors[e / 4 * 2 + e % 2];
  }

 private:
  // Calls body(the thread's element, the pool's, key, value).
  template <typename State, typename Body>
  __device__ void for_each_element(int slot, Body body) {
    const int lane = late_lane_index();
    const int key = lane % 4 * 2;
    const int value = first_value_ + lane / 4;
    // NOLINTNEXTLINE(misc-const-correctness): a store writes through it.
    auto* corner = pool_.at<State>(slot, head_, key, value);
    const int64_t key_stride = pool_.keys.strides[2];
#pragma unroll
    for (int tile = 0; tile < kDeltaHeadSize / 8; ++tile, corner += 8 * key_stride) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        body(tiles[tile][e], corner[e % 2 * key_stride + e / 2 * (8 * pool_.value_stride)],
             key + tile * 8 + e % 2, value + e / 2 * 8);
      }
    }
  }

  const StatePool& pool_;
  int head_;
  int first_value_;
};

// ---- The state's part of float16's range control ------------------------------------------------
//
// config_sm90a.cuh has the scheme. For bfloat16, all of this does nothing.

enum class Recurrence : uint8_t { kChunked, kSequential };

// The scales of a thread's two rows of the state.
template <typename T>
class RowScales {
 public:
  // Scales each row so that its largest element, or its largest value in the chunk, is in
  // float16's top octave but one. The scale depends on no earlier chunk's.
  template <Recurrence kRecurrence>
  __device__ void fit(StateRegisters& state, RecurrenceMemory::Slot& slot, int first_value) {
    if constexpr (kIsScaled<T>) {
      const ChunkRange range = slot.factors.range;
      const std::array<float, 2> states = state.largest_by_row();
      const std::array<float, 2> values = largest_by_row(slot.load_values(first_value));
      // In a sequential chunk, a short key may write a whole value although a long one set the
      // scale.
      const float written = kRecurrence == Recurrence::kChunked ? range.value_scale : 1;
      std::array<float, 2> changes;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float largest = max_lanes<4>(fmaxf(states[row] * units_[row], values[row] * written));
        const float unit = power_of_two_below(std::clamp(largest, 0x1p-40F, 0x1p80F)) * 0x1p-14F;
        changes[row] = units_[row] * inverse_power_of_two(unit);
        units_[row] = unit;
        value_scales_[row] = kGain * range.value_scale * inverse_power_of_two(unit);
        if (lane_index() % 4 == 0) {
          slot.output_units[first_value + row * 8 + lane_index() / 4] = from_float<BFloat16>(
              unit * range.query_unit * (1 / (kGain * output_scale(kRecurrence))));
        }
      }
      state.scale_rows(changes);
    }
  }

  // Leaves the state at its true size.
  __device__ void remove(StateRegisters& state) {
    if constexpr (kIsScaled<T>) {
      state.scale_rows(units_);
      units_ = {1, 1};
    }
  }

  // A value, in the same scale as the product of the state and a key.
  [[nodiscard]] __device__ float value(float stored, int row) const {
    return kIsScaled<T> ? stored * value_scales_[row] : stored;
  }

  // The factors that turn a product's result into the next operand, or into the stored output.
  static constexpr float kErrorScale = kIsScaled<T> ? 1 / (kGain * kGain) : 1;
  static constexpr float kUpdateScale = kIsScaled<T> ? 1 / kGain : 1;

  // A row that is full, or that 32 writes fill, is up to 13 times its largest element in length.
  // Writes that overshoot can add up to 64 times a value.
  __host__ __device__ static constexpr float output_scale(Recurrence recurrence) {
    if (!kIsScaled<T>) return 1;
    return recurrence == Recurrence::kChunked ? 0x1p-11F : 0x1p-14F;
  }

 private:
  __device__ static std::array<float, 2> largest_by_row(const ChunkOperands& values) {
    std::array<float, 2> largest{};
#pragma unroll
    for (const FragmentA& subchunk : values) {
      const Floats all = unpack(Vector<T>{subchunk});
#pragma unroll
      for (int e = 0; e < kVectorSize; ++e)
        largest[e / 2 % 2] = fmaxf(largest[e / 2 % 2], fabsf(all[e]));
    }
    return largest;
  }

  std::array<float, 2> units_{1, 1};  // 1 / s
  std::array<float, 2> value_scales_{};
};

// ---- The recurrence, a chunk at a time ----------------------------------------------------------
//
// A warpgroup keeps 64 values' worth of the transposed state in wgmma accumulators, and passes it
// to the next product from registers. For each chunk, with everything transposed:
//
//   errors = values - state * keys                  updates = errors * solve
//   output = state * queries + updates * mix        state = state * decay + updates * written keys

// A state warp's arrivals at the intra-chunk blocks' `empty` and `sendable` barriers. The cycle
// through all those blocks' slots is at most 32 chunks long, so each lane keeps the barriers of one
// chunk.
class ConsumerRelease {
 public:
  __device__ explicit ConsumerRelease(const WorkTile& work)
      : empty_(barrier_of(work, PipelineBarriers(intra_chunk_memory().empty), lane_index())),
        sendable_(barrier_of(work, PipelineBarriers(intra_chunk_memory().sendable),
                             lane_index() + kRecurrenceSlots - 1)),
        next_(work.intra_chunk_blocks * kIntraChunkSlots, 0, 1) {
    static_assert(kMaxIntraChunkBlocks * kIntraChunkSlots <= kWarpSize);
    barrier_of(work, PipelineBarriers(intra_chunk_memory().sendable), lane_index())
        .arrive_if(lane_index() < kRecurrenceSlots - 1);
  }

  // The warp has received the next chunk, so the sender's slot is empty. It is also done with the
  // previous chunk, whose slot here can take other factors.
  __device__ void arrive_for_next() {
    empty_.arrive_if(lane_index() == next_.slot());
    sendable_.arrive_if(lane_index() == next_.slot());
    next_.advance();
  }

 private:
  __device__ static RemoteMbarrier barrier_of(const WorkTile& work, PipelineBarriers barriers,
                                              int chunk) {
    return {barriers[chunk / work.intra_chunk_blocks % kIntraChunkSlots],
            work.recurrence_blocks + chunk % work.intra_chunk_blocks};
  }

  RemoteMbarrier empty_;
  RemoteMbarrier sendable_;
  PipelineState next_;
};

// Tells the epilogue of a chunk's output. That takes a fence, which a lone state warpgroup
// hides behind the next chunk's first products.
class PendingOutput {
 public:
  __device__ explicit PendingOutput(const WorkTile& work)
      : last_block_(work.recurrence_blocks - 1) {}

  __device__ void set(int slot) { slot_ = slot; }

  __device__ void publish() {
    release_shared_memory();
    __syncwarp();
    // Two recurrence blocks take turns at the epilogue.
    RemoteMbarrier(PipelineBarriers(recurrence_memory().output_full)[slot_], slot_ & last_block_)
        .arrive_if(lane_index() == 0 && slot_ != kNone);
    slot_ = kNone;
  }

 private:
  static constexpr int kNone = kRecurrenceSlots;

  int last_block_;
  int slot_ = kNone;
};

__device__ inline SharedOperand<SumOver::kColumns> keys_and_queries(const WyFactors& factors,
                                                                    int panel) {
  using Channels = WyFactors::Channels;
  return SharedTiles(shared_address(&factors))
      .at<SumOver::kColumns>(panel * sizeof(Channels) + offsetof(Channels, keys));
}

// Starts to multiply the state by the keys and by the queries, whose panels follow each other, and
// decays it. It takes one panel at a time, for want of registers.
template <typename T>
__device__ void read_state_by_panel(Accumulator<2 * kChunkTokens>& reads, StateRegisters& state,
                                    const WyFactors& factors, ConsumerRelease& release) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    std::array<Quad, kPanelSteps> decays;
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      decays[step] = factors.decays_of(panel * kPanelSteps + step);
    if (panel > 0) wgmma_wait<0>(std::span(reads));
    const auto old_state = to_operands<T>(state.panel(panel));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      wgmma<T>(std::span(reads), old_state[step], keys_and_queries(factors, panel), step,
               panel + step > 0);
    wgmma_commit();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      state.decay(panel * kPanelSteps + step, decays[step]);
    if (panel == 0) release.arrive_for_next();
  }
}

// The same for a block's lone state warpgroup, which has the registers.
template <typename T>
__device__ void read_whole_state(Accumulator<2 * kChunkTokens>& reads, StateRegisters& state,
                                 const WyFactors& factors) {
  constexpr int kSteps = kPanels * kPanelSteps;
  std::array<Quad, kSteps> decays;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) decays[step] = factors.decays_of(step);
  const auto old_state = to_operands<T>(std::span(state.tiles));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    wgmma<T>(std::span(reads), old_state[step], keys_and_queries(factors, step / kPanelSteps),
             step % kPanelSteps, step > 0);
  wgmma_commit();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) state.decay(step, decays[step]);
}

// Starts a product that sums over the chunk's tokens, which are the steps of `right` from `first`
// on.
template <typename T, size_t kTiles, SumOver kSumOver>
__device__ void start_product(std::array<FragmentC, kTiles>& result, const ChunkOperands& left,
                              SharedOperand<kSumOver> right, int first, bool accumulate) {
#pragma unroll
  for (int subchunk = 0; subchunk < kSubchunks; ++subchunk)
    wgmma<T>(std::span(result), left[subchunk], right, first + subchunk,
             accumulate || subchunk > 0);
  wgmma_commit();
}

template <typename T>
__device__ ChunkOperands to_scaled_operands(Accumulator<kChunkTokens> result, float factor) {
#pragma unroll
  for (int e = 0; e < kChunkTokens / 2; ++e) result[e / 4][e % 4] *= factor;
  return to_operands<T>(std::span(result));
}

// Replaces the warp's values by their output. The state's update is in flight on return.
template <typename T, bool kIsLone>
__device__ void advance_by_chunk(StateRegisters& state, const RowScales<T>& rows,
                                 RecurrenceMemory::Slot& slot, int first_value,
                                 ConsumerRelease& release, PendingOutput& previous) {
  using Channels = WyFactors::Channels;
  const SharedTiles tiles(shared_address(&slot.factors));
  const auto triangles = tiles.at<SumOver::kColumns>(offsetof(WyFactors, triangles));
  const auto written_keys =
      tiles.at<SumOver::kRows>(offsetof(Channels, written_keys), sizeof(Channels));

  Accumulator<2 * kChunkTokens> reads;
  ChunkOperands values;
  if constexpr (kIsLone) {
    values = slot.load_values(first_value);
    read_whole_state<T>(reads, state, slot.factors);
    previous.publish();
    release.arrive_for_next();
  } else {
    read_state_by_panel<T>(reads, state, slot.factors, release);
    values = slot.load_values(first_value);
  }
  wgmma_wait<0>(std::span(reads));

  ChunkOperands errors;
#pragma unroll
  for (int subchunk = 0; subchunk < kSubchunks; ++subchunk) {
    Floats all = unpack(Vector<T>{values[subchunk]});
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      all[e] = (rows.value(all[e], e / 2 % 2) - reads[2 * subchunk + e / 4][e % 4]) *
               RowScales<T>::kErrorScale;
    }
    errors[subchunk] = pack<T>(all).words;
  }
  Accumulator<kChunkTokens> solved;
  wgmma_fence();
  start_product<T>(solved, errors, triangles, 0, false);
  wgmma_wait<0>(std::span(solved));

  const ChunkOperands updates = to_scaled_operands<T>(solved, RowScales<T>::kUpdateScale);
  auto output = detach(std::span(reads).template last<kChunkTokens / 8>());
  wgmma_fence();
  start_product<T>(output, updates, triangles, kSubchunks, true);
  start_product<T>(state.tiles, updates, written_keys, 0, true);
  wgmma_wait<1>(std::span(output));
  const ChunkOperands rounded =
      to_scaled_operands<T>(output, RowScales<T>::output_scale(Recurrence::kChunked));
#pragma unroll
  for (int subchunk = 0; subchunk < kSubchunks; ++subchunk)
    store_fragment_a_transposed(slot.value_tile(first_value, subchunk), rounded[subchunk]);
}

// ---- The recurrence, a token at a time ----------------------------------------------------------
//
// The plain recurrence in float32, for the *sequential* chunks, which the WY factors cannot serve.
//
// A write with beta * |k|^2 near 2 reflects the state, and so damps no error. The factors' rounding
// would then make repeated keys grow it without bound.

// The slot holds the chunk's q, k and log decays as the producers left them. Replaces the warp's
// values by their output.
template <typename T>
__device__ void advance_by_tokens(StateRegisters& state, const RowScales<T>& rows,
                                  RecurrenceMemory::Slot& slot, int first_value) {
  using Channels = WyFactors::Channels;
  constexpr int kTiles = kDeltaHeadSize / 8;
  const int lane = late_lane_index();
  const WyFactors& factors = slot.factors;
#pragma unroll 1
  for (int token = 0; token < kChunkTokens; ++token) {
    // The token's two channels that the lane has in a tile of the state.
    const auto load_pair = [&]<typename Stored>(size_t matrix, int tile) {
      const SharedAddress panel = shared_address(&factors.panels[tile * 8 / kPanelChannels]);
      const uint32_t word =
          load_shared_word(panel + static_cast<uint32_t>(matrix) + lane % 4 * 4 +
                           swizzled_offset<kChunkTokens>(token, tile * 8 % kPanelChannels));
      return unpack_quad<Stored>({word, 0});
    };
    const auto value_of = [&](int row) -> T& {
      const int value = first_value + row * 8 + lane / 4;
      return reinterpret_cast<T*>(
          &slot.values)[swizzled_offset<kChunkTokens>(token, value) / 2 + value % kVectorSize];
    };

    std::array<float, 2> recalled{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad logs =
          load_pair.template operator()<Float16>(offsetof(Channels, written_keys), tile);
      const Quad key = load_pair.template operator()<T>(offsetof(Channels, keys), tile);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state.tiles[tile][e] *= exp2_approx(logs[e % 2] * (1 / kDecayScale));
        recalled[e / 2] = fmaf(state.tiles[tile][e], key[e % 2], recalled[e / 2]);
      }
    }
    const float key_scale = factors.tokens.scales[kKey][token];
    std::array<float, 2> updates;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float value = rows.value(to_float(value_of(row)), row);
      updates[row] = factors.tokens.strengths[token] * key_scale *
                     fmaf(-key_scale, sum_lanes<4>(recalled[row]), value);
    }

    std::array<float, 2> outputs{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Quad key = load_pair.template operator()<T>(offsetof(Channels, keys), tile);
      const Quad query = load_pair.template operator()<T>(offsetof(Channels, queries), tile);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state.tiles[tile][e] = fmaf(key[e % 2], updates[e / 2], state.tiles[tile][e]);
        outputs[e / 2] = fmaf(state.tiles[tile][e], query[e % 2], outputs[e / 2]);
      }
    }
    const float query_scale =
        factors.tokens.scales[kQuery][token] * RowScales<T>::output_scale(Recurrence::kSequential);
    __syncwarp();  // The outputs replace the values that all lanes read.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float output = sum_lanes<4>(outputs[row]) * query_scale;
      if (lane % 4 == 0) value_of(row) = from_float<T>(output);
    }
  }
}

// ---- The state warps' main loop -----------------------------------------------------------------

// Stores the state in the slots that want it after `tokens` tokens: any checkpoints', of which the
// lanes look at 32 at a time, and last the sequence's own.
__device__ void store_state(StateRegisters& state, const DeltaMixerParams& params, int index,
                            const MixerSequence& sequence, int head, int tokens) {
  const auto* query = params.layer.inputs[kQuery].at<const uint16_t>(
      sequence.start + min(tokens, sequence.length) - 1, params.layer.head_of(kQuery, head));
#pragma unroll 1
  for (int first = 0; first <= params.checkpoints; first += kWarpSize) {
    const int entry = first + lane_index();
    int slot = entry == params.checkpoints && tokens >= sequence.length ? sequence.slot : -1;
    if (entry < params.checkpoints) {
      const Checkpoint checkpoint = params.checkpoint(index, sequence.length, entry);
      if (checkpoint.tokens == tokens) slot = checkpoint.slot;
    }
    for (uint32_t due = ballot(slot >= 0); due != 0;)
      state.store(from_lane(slot, pop_lowest_bit(due)), query);
  }
}

// The next count of tokens after which the state has to be stored.
__device__ int next_stop(const DeltaMixerParams& params, int index, int length, int tokens) {
  int stop = length;
#pragma unroll 1
  for (int first = 0; first < params.checkpoints; first += kWarpSize) {
    const int entry = min(first + lane_index(), params.checkpoints - 1);
    const int due = params.checkpoint(index, length, entry).tokens;
    if (due > tokens) stop = min(stop, due);
  }
  return min_warp(stop);
}

__device__ void prefetch_state(const StateRegisters& state, const DeltaMixerParams& params,
                               const WorkTile& work, int index) {
  if (index >= work.end_sequence) return;
  const MixerSequence sequence = params.sequence(index);
  if (work.takes(sequence) && sequence.has_history) state.prefetch(sequence.slot);
}

// What a state warp carries from one sequence to the next.
struct StatePipeline {
  ConsumerRelease release;
  PendingOutput output;
  PipelineState position{kRecurrenceSlots, 0, 1};
};

template <typename T, MixerRange kRange, bool kIsLone>
__device__ __forceinline__ void advance_by_sequence(const DeltaMixerParams& params,
                                                    const WorkTile& work, int index,
                                                    const MixerSequence& sequence, int first_value,
                                                    StatePipeline& carried) {
  RecurrenceMemory& memory = recurrence_memory();
  ConsumerRelease& release = carried.release;
  PendingOutput& output = carried.output;
  PipelineState& pipeline = carried.position;
  StateRegisters state(params.layer.states, work.head, first_value);
  if (sequence.has_history) state.load(sequence.slot);
  prefetch_state(state, params, work, index + 1);
  pin(std::span(state.tiles));
  RowScales<T> rows;
  int tokens = 0;
  const auto finish_chunk = [&](bool publishes) {
    output.set(pipeline.slot());
    pipeline.advance();
    tokens += kChunkTokens;
    if (publishes) output.publish();
  };
  while (tokens < sequence.length) {
    const int stop = next_stop(params, index, sequence.length, tokens);
    // Whatever else changes the state stays out of this loop, or the compiler would serialise its
    // products.
    do {
      PipelineBarriers(memory.full).wait(pipeline);
      RecurrenceMemory::Slot& slot = memory.slots[pipeline.slot()];
      if (kRange == MixerRange::kAny && any_lane(slot.factors.is_sequential)) break;
      wgmma_wait<0>(std::span(state.tiles));
      rows.template fit<Recurrence::kChunked>(state, slot, first_value);
      advance_by_chunk<T, kIsLone>(state, rows, slot, first_value, release, output);
      finish_chunk(/*publishes=*/!kIsLone);
    } while (tokens < stop);
    if (kIsLone) output.publish();
    wgmma_wait<0>(std::span(state.tiles));
    if (kRange == MixerRange::kAny && tokens < stop) {
      RecurrenceMemory::Slot& slot = memory.slots[pipeline.slot()];
      release.arrive_for_next();
      rows.template fit<Recurrence::kSequential>(state, slot, first_value);
      advance_by_tokens<T>(state, rows, slot, first_value);
      finish_chunk(/*publishes=*/true);
    }
    rows.remove(state);
    pin(std::span(state.tiles));
    if (tokens >= stop) store_state(state, params, index, sequence, work.head, tokens);
  }
}

template <typename T, MixerRange kRange, bool kIsLone>
__device__ void run_state_warp(const DeltaMixerParams& params, const WorkTile& work,
                               int first_value) {
  StatePipeline pipeline{ConsumerRelease(work), PendingOutput(work)};
  for (int index = work.first_sequence; index < work.end_sequence; ++index) {
    const MixerSequence sequence = params.sequence(index);
    if (work.takes(sequence))
      advance_by_sequence<T, kRange, kIsLone>(params, work, index, sequence, first_value, pipeline);
  }
}

// ---- Epilogue: the output's norm and gate -------------------------------------------------------
//
// A lane takes two tokens, a run apart, and of each one vector from either panel.
// Where two recurrence blocks divide the values, one panel is in the other block's shared memory.

template <typename T>
class EpilogueTile {
 public:
  static constexpr int kLanesPerRow = kPanelChannels / kVectorSize;
  static constexpr int kRows = 2;

  using Vectors = std::array<std::array<uint4, kRows>, kPanels>;

  struct Outputs {
    Vectors vectors;
    std::array<uint4, kPanels> units;  // Only for float16; see config_sm90a.cuh.

    [[nodiscard]] __device__ Floats unpacked(int panel, int row) const {
      Floats values = unpack(to_vector<T>(vectors[panel][row]));
      if constexpr (kIsScaled<T>) {
        const Floats factors = unpack(to_vector<BFloat16>(units[panel]));
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) values[c] *= factors[c];
      }
      return values;
    }
  };

  // An absent norm has weights of 1, and absent gates a sigmoid of exactly 1.
  __device__ EpilogueTile(const DeltaParams& layer, int head, int warp)
      : z_(layer.z.at<const T>(0, head), layer.z.strides[0], channel()),
        out_(layer.out.at<T>(0, head), layer.out.strides[0], channel()),
        first_row_(warp / 2 * kSubchunkTokens + warp % 2 * kRunTokens / 2 +
                   lane_index() / kLanesPerRow) {
    std::array<Floats, kPanels> weights{};
    if (layer.norm_weight) {
      const FloatArray first = layer.norm_weight.from(channel());
      weights = load_float_vectors<T, false>(std::array{first, first.from(kPanelChannels)});
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c)
        weighted_[panel][c] = ScaledSigmoid(layer.norm_weight ? weights[panel][c] : 1.0F);
    }
  }

  [[nodiscard]] __device__ bool allows_fast_path(const DeltaParams& layer) const {
    return layer.z.data != nullptr && z_.aligned() && out_.aligned();
  }

  template <Path kPath>
  __device__ void load_gates(const DeltaParams& layer, const Chunk& chunk) {
    if (kPath == Path::kGeneral && layer.z.data == nullptr) {
      const uint32_t open = pack_pair<T>(INFINITY, INFINITY);
      const uint4 row{open, open, open, open};
      gates_ = {{{row, row}, {row, row}}};
      return;
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      gates_[panel] =
          z_.template load<kPath, kRows, kRunTokens>(chunk, first_row_, panel * kPanelBytes);
    z_.prefetch(chunk.later_token(layer, first_row_ + lane_index() % kRows * kRunTokens),
                late_lane_index() / kRows % kPanels * kPanelBytes);
  }

  [[nodiscard]] __device__ Outputs load_outputs(const RecurrenceMemory::Slot& slot,
                                                int recurrence_blocks) const {
    const SharedAddress start =
        shared_address(&slot.values) + swizzled_offset<kChunkTokens>(first_row_, channel());
    Outputs outputs{};
#pragma unroll
    for (int i = 0; i < kPanels * kRows; ++i) {
      const int panel = i / kRows;
      const int row = i % kRows;
      outputs.vectors[panel][row] = ClusterAddress(start, panel * (recurrence_blocks - 1))
                                        .load_words(panel * sizeof(Panel) + row * kRunTokens * 128);
    }
#pragma unroll
    for (int panel = 0; kIsScaled<T> && panel < kPanels; ++panel) {
      outputs.units[panel] = ClusterAddress(shared_address(&slot.output_units[channel()]),
                                            panel * (recurrence_blocks - 1))
                                 .load_words(panel * kPanelBytes);
    }
    return outputs;
  }

  // On the fast path, this also issues the loads of the next chunk's gates.
  template <Path kPath>
  __device__ void finish(const DeltaParams& layer, const Chunk& chunk, const Outputs& outputs,
                         bool silu) {
    std::array<Vector<T>, size_t{kRows} * kPanels> results;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      std::array<Floats, kPanels> values;
      float squares = 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        values[panel] = outputs.unpacked(panel, row);
        squares = sum_of_squares(values[panel], squares);
      }
      const float inverse_rms = layer.norm.inverse_rms(sum_lanes<kLanesPerRow>(squares));
      const float factor = kPath == Path::kFast || layer.norm_weight ? inverse_rms : 1.0F;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Floats z = unpack(to_vector<T>(gates_[panel][row]));
#pragma unroll
        for (int c = 0; c < kVectorSize; ++c) {
          const float gate = weighted_[panel][c].of_exponent(z[c] * -kLog2E);
          values[panel][c] *= factor * (silu ? z[c] * gate : gate);
        }
        results[row * kPanels + panel] = pack<T>(values[panel]);
      }
    }
    if (kPath == Path::kFast) load_gates<kPath>(layer, chunk.next());  // No load passes a store.
#pragma unroll
    for (int i = 0; i < kRows * kPanels; ++i) {
      out_.template store<kPath>(results[i], chunk, first_row_ + i / kPanels * kRunTokens,
                                 i % kPanels * kPanelBytes);
    }
  }

 private:
  static constexpr int kPanelBytes = kPanelChannels * sizeof(T);  // Of one row.

  __device__ static int channel() { return lane_index() % kLanesPerRow * kVectorSize; }

  TokenRows<const T, uint4> z_;
  TokenRows<T, uint4> out_;
  int first_row_;
  std::array<std::array<ScaledSigmoid, kVectorSize>, kPanels> weighted_;
  Vectors gates_;
};

// The stride of `slice` is a multiple of the number of recurrence blocks.
template <typename T>
__device__ void run_epilogue_warp(const DeltaMixerParams& params, const WorkTile& work,
                                  ChunkSlice slice, int warp) {
  const DeltaParams& layer = params.layer;
  RecurrenceMemory& memory = recurrence_memory();
  EpilogueTile<T> tile(layer, work.head, warp);
  PipelineState pipeline(kRecurrenceSlots, slice.first, slice.stride);
  const bool silu = layer.z.data != nullptr && !layer.sigmoid_gate;
  for_each_sequence(params, work, slice, [&](Chunk chunk) {
    const auto take_chunk = [&]<Path kPath>(bool with_silu) {
      PipelineBarriers(memory.output_full).wait(pipeline);
      acquire_shared_memory();
      tile.template finish<kPath>(
          layer, chunk, tile.load_outputs(memory.slots[pipeline.slot()], work.recurrence_blocks),
          with_silu);
      __syncwarp();
      RemoteMbarrier(PipelineBarriers(memory.empty)[pipeline.slot()],
                     lane_index() & (work.recurrence_blocks - 1))
          .arrive_if(lane_index() < work.recurrence_blocks);
      pipeline.advance();
      chunk = chunk.next();
    };
    do {
      tile.template load_gates<Path::kGeneral>(layer, chunk);
#pragma unroll
      for (const bool with_silu : {false, true}) {
        if (with_silu != silu || !tile.allows_fast_path(layer)) continue;
        while (chunk.next().is_whole()) take_chunk.template operator()<Path::kFast>(with_silu);
      }
      take_chunk.template operator()<Path::kGeneral>(silu);
    } while (chunk.exists());
  });
}

// ---- The kernel ---------------------------------------------------------------------------------

static_assert(kMixerThreads == 4 * kWarpgroupSize);

__device__ void initialize_barriers(bool is_recurrence, int recurrence_blocks) {
  set_up_barriers([&] {
    if (is_recurrence) {
      const RecurrenceMemory& memory = recurrence_memory();
      initialize_pipeline(memory.full, 1 + kWarpgroupWarps / recurrence_blocks);
      initialize_pipeline(memory.output_full, kStateWarps);
      initialize_pipeline(memory.empty, kWarpgroupWarps);
    } else {
      const IntraChunkMemory& memory = intra_chunk_memory();
      initialize_pipeline(memory.full, 2 * kWarpgroupWarps);
      initialize_pipeline(memory.sendable, kStateWarps);
      initialize_pipeline(memory.empty, kStateWarps);
    }
  });
  publish_to_cluster();
}

template <typename T, MixerRange kRange, int kRecurrenceBlocks>
__device__ __forceinline__ void run_role(const DeltaMixerParams& params, const WorkTile& work,
                                         std::byte* relay, int rank) {
  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  const int warp = uniform_warp_index() % kWarpgroupWarps;
  const int intra_chunk_rank = rank - work.recurrence_blocks;
  const bool is_recurrence = intra_chunk_rank < 0;
  constexpr bool kIsSingle = kRecurrenceBlocks == 1;
  if (warpgroup == 3 || (warpgroup == 2 && !is_recurrence)) {
    shrink_registers_to<kProducerRegisters>();
    run_producer_warp<T>(params, work,
                         is_recurrence ? v_producer_job(work, rank, warp)
                                       : qk_producer_job(work, intra_chunk_rank,
                                                         warpgroup == 2 ? kQuery : kKey, warp));
  } else if (!is_recurrence) {
    grow_registers_to<kIntraChunkRegisters>();
    run_intra_chunk_warp<T, kRange>(params, work, relay, intra_chunk_rank, warp, warpgroup);
  } else if (warpgroup < kPanels / kRecurrenceBlocks) {
    grow_registers_to<kIsSingle ? kStateRegisters : kLoneStateRegisters>();
    run_state_warp<T, kRange, !kIsSingle>(
        params, work, (kIsSingle ? warpgroup : rank) * kPanelChannels + warp * 16);
  } else {
    shrink_registers_to<kIsSingle ? kEpilogueRegisters : kPairedEpilogueRegisters>();
    run_epilogue_warp<T>(params, work,
                         kIsSingle ? ChunkSlice{0, 1} : ChunkSlice{2 * (warpgroup - 1) + rank, 4},
                         warp);
  }
}

template <typename T, MixerRange kRange, int kRecurrenceBlocks>
__global__ void __launch_bounds__(kMixerThreads, 1)
    delta_mixer_chunks(const __grid_constant__ DeltaMixerParams params,
                       const __grid_constant__ MixerGrid grid, std::byte* relay) {
  // The short sequences' launch runs beside the long ones', which has waited for the inputs.
  const bool is_second = grid.takes == SequenceClass::kShort;
  if (!is_second) wait_for_previous_launch();
  allow_next_launch();
  const WorkTile work = MixerScheduler(params, grid).work_tile(cluster_index(), kRecurrenceBlocks);
  if (any_lane(work.first_sequence < work.end_sequence)) {
    const int rank = cluster_rank();
    initialize_barriers(rank < kRecurrenceBlocks, kRecurrenceBlocks);
    run_role<T, kRange, kRecurrenceBlocks>(params, work, relay, rank);
    sync_cluster();
  }
  // The next kernel waits for this launch alone. Any earlier block would keep a later one out.
  if (is_second && blockIdx.x + 1 == gridDim.x) wait_for_previous_launch();
}

}  // namespace

void delta_mixer_chunks_cuda(const DeltaMixerParams& params, MixerRange range,
                             const MixerLaunch& chunks, const onepass_context& context) {
  auto* relay = static_cast<std::byte*>(context.workspace);
  const auto run = [&]<typename T, MixerRange kRange>() {
    with_constant<1, 2>(chunks.grid.recurrence_blocks, [&]<int kRecurrenceBlocks>() {
      launch<delta_mixer_chunks<T, kRange, kRecurrenceBlocks>>(chunks.launch, context.stream,
                                                               params, chunks.grid, relay);
    });
  };
  if (range == MixerRange::kBounded) {
    run.operator()<BFloat16, MixerRange::kBounded>();
  } else if (range == MixerRange::kScalarGate) {
    run.operator()<BFloat16, MixerRange::kScalarGate>();
  } else if (params.layer.dtype == ONEPASS_BFLOAT16) {
    run.operator()<BFloat16, MixerRange::kAny>();
  } else {
    run.operator()<Float16, MixerRange::kAny>();
  }
}

}  // namespace onepass
