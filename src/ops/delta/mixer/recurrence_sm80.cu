// The second kernel of a pass: the state recurrence. A block takes one head of one sequence through
// its chunks in the pass, or half of that head's values. Its warps have these roles, in this order:
//
//   role       warps of a single block   of one of two
//   state      8                         4
//   producer   4                         4, in pairs that take turns at the chunks
//   epilogue   4                         none: the output goes to the workspace
//
// The producers copy a chunk's factors from the workspace, and convolve its v. Chunks alternate
// between two slots of shared memory, each of which has these named barriers:
//
//   barrier       who arrives       who waits
//   Full          the producers     the state warps
//   FactorsRead   the state warps   the producers
//   OutputFull    the state warps   the epilogue
//   OutputRead    the epilogue      the producers
//
// The readers start by arriving for both slots, and the producers end by waiting for both. So no
// arrival is under a predicate, which racecheck cannot follow.
#include <array>
#include <cstddef>

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "ops/delta/audit.cuh"
#include "ops/delta/mixer/epilogue.cuh"
#include "ops/delta/mixer/pass_sm80.cuh"
#include "ops/delta/mixer/producer.cuh"
#include "ops/delta/mixer/state_pool.cuh"

namespace onepass {
namespace {

constexpr int kSlots = 2;
static_assert(kSlots * sizeof(RecurrenceSlot) == kRecurrenceSharedBytes);

// Here and below, `i` counts the segment's chunks.
__device__ RecurrenceSlot& slot_of(int i) { return dynamic_shared<RecurrenceSlot>()[i & 1]; }

template <int kId, int kWarps>
struct SlotBarrier {
  __device__ static void arrive(int i) { named_barrier_arrive<kWarps>(kId * kSlots + (i & 1)); }
  __device__ static void wait(int i) { named_barrier_sync<kWarps>(kId * kSlots + (i & 1)); }

  __device__ static void arrive_for_all() {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) arrive(i);
  }
};

template <int kBlocks>
struct Roles {
  static constexpr int kState = kStateWarps / kBlocks;
  static constexpr int kProducers = kChunkWarps / kBlocks;  // Of one chunk.

  using Full = SlotBarrier<0, kProducers + kState>;
  using FactorsRead = SlotBarrier<1, kState + kProducers>;
  using OutputFull = SlotBarrier<2, kState + kChunkWarps>;
  using OutputRead = SlotBarrier<3, kChunkWarps + kProducers>;
};

// ---- The producers ------------------------------------------------------------------------------

// Calls body(offset) for this thread's share of a chunk's factors, in pieces of kBytes.
template <int kThreads, int kBytes, typename Body>
__device__ void for_each_piece(Body body) {
#pragma unroll
  for (int first = 0; first < kWyFactorsBytes; first += kThreads * kBytes) {
    const int offset = first + thread_index() % kThreads * kBytes;
    if (offset < kWyFactorsBytes) body(offset);
  }
}

// The warp's chunks are every kBlocks-th from `i` on.
template <typename T, int kBlocks>
__device__ void produce(const DeltaParams& layer, const MixerPass& pass, const Segment& segment,
                        ProducerTile tile, int i) {
  using Barriers = Roles<kBlocks>;
  constexpr int kThreads = Barriers::kProducers * kWarpSize;
  const auto refill_factors = [&] {
    const SharedAddress destination = shared_address(&slot_of(i).factors);
    const std::byte* source = segment.factors(pass, i);
    Barriers::FactorsRead::wait(i);
    for_each_piece<kThreads, 16>(
        [&](int offset) { copy_async(destination + offset, source + offset); });
  };

  Chunk chunk{segment.first.sequence, segment.first.position + i * kChunkTokens,
              kBlocks * kChunkTokens};
  const ConvTile<T> conv(layer, kValue, segment.head, tile);
  auto inputs = conv.template load<Path::kGeneral>(chunk);
  conv.add_history(inputs, layer, chunk);
  for (; i < segment.chunks; i += kBlocks, chunk = chunk.next()) {
    // Pairs that take turns have the time to convolve before the slot is free. A single block's
    // producers do so while the factors are on their way.
    if constexpr (kBlocks == 1) refill_factors();
    auto rows = conv.template compute<Path::kGeneral, kRunTokens>(layer, inputs);
    if (!chunk.is_whole()) clear_past_end(rows, chunk, tile.first_row());
    if (i + kBlocks < segment.chunks) {
      const Chunk next = chunk.next();
      inputs = next.is_whole() && conv.allows_fast_path(layer)
                   ? conv.template load<Path::kFast>(next)
                   : conv.template load<Path::kGeneral>(next);
      const std::byte* factors = segment.factors(pass, i + kBlocks);
      for_each_piece<kThreads, 128>([&](int offset) { prefetch_to_l2(factors + offset); });
    }
    if constexpr (kBlocks == 1) {
      Barriers::OutputRead::wait(i);
    } else {
      refill_factors();
    }
    tile.store(shared_address(&slot_of(i).values[tile.panel]), rows, tile.first_row());
    wait_for_all_copies();
    Barriers::Full::arrive(i);
  }
}

template <typename T, int kBlocks>
__device__ void run_producer(const DeltaParams& layer, const MixerPass& pass,
                             const Segment& segment, int half, int warp) {
  using Barriers = Roles<kBlocks>;
  const ProducerTile tile{.subchunk = warp % kSubchunks,
                          .panel = kBlocks == 1 ? warp / kSubchunks : half};
  const int turn = warp / Barriers::kProducers;
  if (turn < segment.chunks) produce<T, kBlocks>(layer, pass, segment, tile, turn);
#pragma unroll
  for (int slot = 0; slot < kSlots; slot += kBlocks) {
    Barriers::FactorsRead::wait(turn + slot);
    if constexpr (kBlocks == 1) Barriers::OutputRead::wait(turn + slot);
  }
}

// ---- The state warps ----------------------------------------------------------------------------

// A chunk's factors as right operands. A *step* is 16 columns, and each load gives the two halves
// of a 16 x 16 block.
class RightOperands {
 public:
  using Halves = std::array<FragmentB, 2>;

  __device__ explicit RightOperands(const WyFactors& factors)
      : across_(shared_address(&factors) + blocks_across<kChunkTokens>(0, 0)),
        down_(shared_address(&factors) + blocks_down<kChunkTokens>(0, 0)) {}

  // These are for sums over the columns.
  [[nodiscard]] __device__ Halves keys(int step, int subchunk) const {
    return halves(load_fragment_a(at(across_, offsetof(Channels, keys), step, subchunk)));
  }
  [[nodiscard]] __device__ Halves queries(int step, int subchunk) const {
    return halves(load_fragment_a(at(across_, offsetof(Channels, queries), step, subchunk)));
  }
  [[nodiscard]] __device__ Halves triangles(int step, int subchunk) const {
    return halves(load_fragment_a(at(across_, offsetof(WyFactors, triangles), step, subchunk)));
  }

  // This is for a sum over the tokens.
  [[nodiscard]] __device__ Halves written_keys(int step, int subchunk) const {
    return halves(
        load_fragment_a_transposed(at(down_, offsetof(Channels, written_keys), step, subchunk)));
  }

 private:
  using Channels = WyFactors::Channels;

  __device__ static SharedAddress at(SharedAddress first, size_t matrix, int step, int subchunk) {
    const auto panel = static_cast<uint32_t>(matrix + step / kPanelSteps * sizeof(Channels));
    return (first ^ step % kPanelSteps * 32) + panel + subchunk * kSubchunkTokens * 128;
  }

  __device__ static Halves halves(const FragmentA& block) {
    return {{{block[0], block[1]}, {block[2], block[3]}}};
  }

  SharedAddress across_;
  SharedAddress down_;
};

// Adds to the 16 columns of `result` that make its `block`.
template <typename T, size_t kTiles>
__device__ void multiply_add(std::array<FragmentC, kTiles>& result, int block,
                             const FragmentA& left, const RightOperands::Halves& right) {
  mma<T>(result[2 * block], left, right[0]);
  mma<T>(result[2 * block + 1], left, right[1]);
}

// Adds the product of `left` and the transposed lower triangle that starts at `first_step`.
template <typename T>
__device__ void multiply_by_triangle(ChunkResult& result, const ChunkOperands& left,
                                     const RightOperands& right, int first_step) {
#pragma unroll
  for (int column = 0; column < kSubchunks; ++column) {
#pragma unroll
    for (int row = column; row < kSubchunks; ++row)
      multiply_add<T>(result, row, left[column], right.triangles(first_step + column, row));
  }
}

// Returns the output of the warp's values. With everything transposed:
//
//   errors = values - state * keys                  updates = errors * solve
//   output = state * queries + updates * mix        state = state * decay + updates * written keys
template <typename T>
__device__ ChunkOperands advance_by_chunk(StateRegisters& state, const RowScales<T>& rows,
                                          const RecurrenceSlot& slot, int first_value) {
  constexpr int kSteps = kPanels * kPanelSteps;
  const RightOperands right(slot.factors);
  ChunkResult recalled{};
  ChunkResult output{};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const FragmentA old_state = to_fragment_a<T>(state.tiles[2 * step], state.tiles[2 * step + 1]);
#pragma unroll
    for (int subchunk = 0; subchunk < kSubchunks; ++subchunk) {
      multiply_add<T>(recalled, subchunk, old_state, right.keys(step, subchunk));
      multiply_add<T>(output, subchunk, old_state, right.queries(step, subchunk));
    }
    state.decay(step, slot.factors.decays_of(step));
  }

  ChunkResult solved{};
  multiply_by_triangle<T>(solved, rows.errors(slot.values.load(first_value), recalled), right, 0);
  const ChunkOperands updates = to_scaled_operands<T>(solved, RowScales<T>::kUpdateScale);
  multiply_by_triangle<T>(output, updates, right, kSubchunks);
#pragma unroll
  for (int subchunk = 0; subchunk < kSubchunks; ++subchunk) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      multiply_add<T>(state.tiles, step, updates[subchunk], right.written_keys(step, subchunk));
  }
  return to_scaled_operands<T>(output, RowScales<T>::output_scale(Recurrence::kChunked));
}

template <typename T, int kBlocks>
class StateWarp {
 public:
  __device__ StateWarp(const DeltaMixerParams& params, const MixerPass& pass,
                       const Segment& segment, int strip)
      : params_(params),
        pass_(pass),
        segment_(segment),
        strip_(strip),
        pool_(params.layer.states, segment.head, first_value()) {}

  __device__ __forceinline__ void run() {
    Barriers::FactorsRead::arrive_for_all();
    const TakenSequence& sequence = segment_.first.sequence;
    if (tokens() > 0) {
      for_each_carried_tile(pass_.entering_states,
                            [](FragmentC& own, const float* carried) { own = load_quad(carried); });
    } else if (sequence.has_history()) {
      pool_.load(state_, sequence.slot);
    }
    do {
      const int stop = next_stop(params_, segment_.index, sequence.length, tokens());
      advance_towards(min(ceil_div(stop - segment_.first.position, kChunkTokens), segment_.chunks));
      if (tokens() >= stop) store_state();
    } while (i_ < segment_.chunks);
    if (tokens() < sequence.length) {
      for_each_carried_tile(pass_.leaving_states,
                            [](const FragmentC& own, float* carried) { store_quad(carried, own); });
    }
  }

 private:
  using Barriers = Roles<kBlocks>;

  [[nodiscard]] __device__ int first_value() const { return strip_ * kStripValues; }

  // Of the sequence, in whole chunks, that the state has taken.
  [[nodiscard]] __device__ int tokens() const {
    return segment_.first.position + i_ * kChunkTokens;
  }

  // Takes chunks up to `end`, or through the first sequential one, whose code would make this loop
  // spill. The state returns to its true size after each, so it cannot matter where a pass ends.
  __device__ __forceinline__ void advance_towards(int end) {
    do {
      Barriers::Full::wait(i_);
      RecurrenceSlot& slot = slot_of(i_);
      if (pass_.range == MixerRange::kAny && any_lane(slot.factors.is_sequential)) break;
      RowScales<T> rows;
      rows.template fit<Recurrence::kChunked>(state_, slot, first_value());
      hand_on(advance_by_chunk<T>(state_, rows, slot, first_value()));
      rows.remove(state_);
    } while (i_ < end);
    if (i_ == end) return;

    RecurrenceSlot& slot = slot_of(i_);
    RowScales<T> rows;
    rows.template fit<Recurrence::kSequential>(state_, slot, first_value());
    advance_by_tokens<T>(state_, rows, slot, first_value());
    __syncwarp();
    hand_on(slot.values.load(first_value()));
    rows.remove(state_);
  }

  __device__ __forceinline__ void hand_on(const ChunkOperands& output) {
    if constexpr (kBlocks > 1 && kIsScaled<T>) {
      __syncwarp();
      const int value = first_value() + lane_index();
      if (lane_index() < kStripValues)
        segment_.output(pass_, i_).units[value] = slot_of(i_).output_units[value];
    }
    Barriers::FactorsRead::arrive(i_);
    if constexpr (kBlocks == 1) {
      slot_of(i_).values.store(first_value(), output);
      Barriers::OutputFull::arrive(i_);
    } else {
      segment_.output(pass_, i_).store(strip_, output);
    }
    ++i_;
  }

  __device__ __forceinline__ void store_state() {
    const MixerSequence sequence = params_.sequence(segment_.index);
    const uint16_t* query = last_query(params_.layer, sequence, segment_.head, tokens());
    for_each_due_slot<true>(params_, segment_.index, sequence, tokens(),
                            [&](int slot) { pool_.store(state_, slot, query); });
  }

  // Calls body(a tile of the state, its place among the states that wait between two passes).
  template <typename Body>
  __device__ void for_each_carried_tile(float* states, Body body) {
    const int row = (segment_.head - pass_.first_head) * kDeltaHeadSize + first_value();
    states += row * kDeltaHeadSize + late_lane_index() * 4;
#pragma unroll
    for (int tile = 0; tile < kDeltaHeadSize / 8; ++tile)
      body(state_.tiles[tile], states + tile * kWarpSize * 4);
  }

  const DeltaMixerParams& params_;
  const MixerPass& pass_;
  const Segment& segment_;
  int strip_;
  DirectStrip pool_;
  StateRegisters state_;
  int i_ = 0;
};

// ---- The epilogue -------------------------------------------------------------------------------

template <typename T>
__device__ void run_epilogue(const DeltaParams& layer, const Segment& segment, int warp) {
  using Barriers = Roles<1>;
  Barriers::OutputRead::arrive_for_all();
  EpilogueTile<T> tile(layer, segment.head, warp);
  const bool silu = gates_by_silu(layer);
  Chunk chunk = segment.first;
  tile.template load_gates<Path::kGeneral>(layer, chunk);
  for (int i = 0; i < segment.chunks; ++i, chunk = chunk.next()) {
    Barriers::OutputFull::wait(i);
    const bool is_fast = chunk.next().is_whole() && tile.allows_fast_path(layer);
    if (!is_fast) {
      tile.finish_any(layer, chunk, slot_of(i), 1, silu);
    } else if (silu) {
      tile.finish_whole(layer, chunk, slot_of(i), 1, true);
    } else {
      tile.finish_whole(layer, chunk, slot_of(i), 1, false);
    }
    Barriers::OutputRead::arrive(i);
    if (!is_fast && i + 1 < segment.chunks)
      tile.template load_gates<Path::kGeneral>(layer, chunk.next());
  }
}

// The grid is [sequence, head, half], from the first sequence that reaches into the pass.
template <typename T, int kBlocks>
__global__ void __launch_bounds__(recurrence_threads(kBlocks), 1)
    delta_mixer_recurrence(const __grid_constant__ DeltaMixerParams params,
                           const __grid_constant__ MixerPass pass) {
  follow_previous_launch();
  const auto [offset, head_in_pass] = pass.heads.divide(block_index() / kBlocks);
  const Segment segment =
      Segment::of(params, pass, sequence_at(params.offsets, pass.first_chunk) + offset,
                  head_in_pass, pass.first_chunk, pass.end_chunk);
  if (segment.chunks == 0) return;
  // Chunk numbers would clash, and a state could come from what an earlier call left in the
  // workspace. The last kernel makes all outputs NaN.
  if (offsets_decrease(params.offsets)) return;

  constexpr int kState = Roles<kBlocks>::kState;
  const int half = block_index() % kBlocks;
  const int warp = uniform_warp_index();
  if (warp < kState) {
    StateWarp<T, kBlocks>(params, pass, segment, half * kState + warp).run();
  } else if (kBlocks > 1 || warp < kState + kChunkWarps) {
    run_producer<T, kBlocks>(params.layer, pass, segment, half, warp % kChunkWarps);
  } else {
    run_epilogue<T>(params.layer, segment, warp % kChunkWarps);
  }
}

}  // namespace

void delta_mixer_recurrence_cuda(const DeltaMixerParams& params, const MixerPasses& passes,
                                 const MixerPass& pass, void* stream) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    with_constant<1, 2>(passes.recurrence_blocks, [&]<int kBlocks>() {
      launch<delta_mixer_recurrence<T, kBlocks>>(passes.recurrence, stream, params, pass);
    });
  });
}

}  // namespace onepass
