// The first kernel of a pass: the intra-chunk stage. Each multiprocessor has one block, which turns
// an even share of the pass's chunks into WY factors, and leaves those in the workspace.
//
// Two pairs of warps take turns at making the factors. Eight producer warps bring the inputs into a
// ring of three slots, so that one can fill while both pairs work. They meet at named barriers:
//
//   barrier   one for each              who arrives        who waits
//   pair      pair                      -                  the pair
//   empty     slot                      the chunk's pair   the producers
//   full      of four chunks in a row   the producers      the chunk's pair
//
// A `full` barrier for each slot would pass from pair to pair, and let the faster take the other's
// chunk.
#include <array>
#include <cstddef>

#include "device/launch.cuh"
#include "ops/delta/mixer/intra_chunk.cuh"
#include "ops/delta/mixer/pass_sm80.cuh"
#include "ops/delta/mixer/producer.cuh"

namespace onepass {
namespace {

constexpr int kSlots = 3;
constexpr int kPairs = 2;
constexpr int kPairWarps = kPairs * kPanels;
constexpr int kProducerWarps = 2 * kChunkWarps;
static_assert(kFactorsThreads == (kPairWarps + kProducerWarps) * kWarpSize);

struct FactorsMemory {
  std::array<WyFactors, kSlots> slots;
  std::array<std::array<WarpScratch, kPanels>, kPairs> scratch;
};

static_assert(sizeof(FactorsMemory) == kFactorsSharedBytes);

// A warp's place among the block's chunks.
class Ring {
 public:
  [[nodiscard]] __device__ WyFactors& factors() const {
    return dynamic_shared<FactorsMemory>()->slots[slot_];
  }

  [[nodiscard]] __device__ int pair() const { return count_ & (kPairs - 1); }

  __device__ void advance() {
    ++count_;
    slot_ = slot_ == kSlots - 1 ? 0 : slot_ + 1;
  }

  __device__ void wait_until_full() const { named_barrier_sync<kWarps>(full()); }
  __device__ void mark_full() const { named_barrier_arrive<kWarps>(full()); }
  __device__ void mark_empty() const { named_barrier_arrive<kWarps>(empty()); }

  __device__ void wait_until_empty() const {
    if (count_ >= kSlots) named_barrier_sync<kWarps>(empty());
  }

  // The producers end with this, so that no barrier is left with some of its arrivals.
  __device__ void drain() {
#pragma unroll 1
    for (int i = 0; i < kSlots; ++i, advance()) wait_until_empty();
  }

 private:
  static constexpr int kWarps = kProducerWarps + kPanels;

  [[nodiscard]] __device__ int empty() const { return kPairs + slot_; }
  [[nodiscard]] __device__ int full() const { return kPairs + kSlots + (count_ & 3); }

  int count_ = 0;
  int slot_ = 0;
};

// ---- The block's share --------------------------------------------------------------------------

// The chunks of one head whose numbers are in [begin, end).
struct HeadRange {
  int head_in_pass;
  int begin;
  int end;
};

// A block takes as few heads as it can, since the producers keep a head's weights in registers.
template <typename Body>
__device__ void for_each_head(const DeltaParams& layer, const MixerPass& pass, Body body) {
  const int chunks = pass.end_chunk - pass.first_chunk;
  const uint32_t all = min(pass.heads.value(), layer.heads - pass.first_head) * chunks;
  const auto end = static_cast<int>(all * (blockIdx.x + 1) / gridDim.x);
  for (auto next = static_cast<int>(all * blockIdx.x / gridDim.x); next < end;) {
    const int begin = pass.first_chunk + next % chunks;
    const int count = min(end - next, pass.end_chunk - begin);
    body(HeadRange{next / chunks, begin, begin + count});
    next += count;
  }
}

template <typename Body>
__device__ void for_each_segment(const DeltaMixerParams& params, const MixerPass& pass,
                                 const HeadRange& range, Body body) {
  const PackedOffsets& offsets = params.offsets;
  for (int index = sequence_at(offsets, range.begin);
       index < offsets.sequences && first_chunk_of(offsets, index) < range.end; ++index) {
    const Segment segment =
        Segment::of(params, pass, index, range.head_in_pass, range.begin, range.end);
    if (segment.chunks > 0) body(segment);
  }
}

// ---- The producers ------------------------------------------------------------------------------

struct InputJob {
  int stream;
  ProducerTile tile;
  Ring* ring;

  [[nodiscard]] __device__ SharedAddress input_panel() const {
    const WyFactors::Channels& panels = ring->factors().panels[tile.panel];
    return shared_address(&panels.keys) + (stream == kKey ? 0 : sizeof(Panel));
  }

  [[nodiscard]] __device__ SharedAddress decay_panel() const {
    return shared_address(&ring->factors().panels[tile.panel].written_keys);
  }

  __device__ void wait_for_slot() const { ring->wait_until_empty(); }

  __device__ void hand_on() const {
    ring->mark_full();
    ring->advance();
  }
};

template <typename T, typename Gates>
__device__ void run_producer(const DeltaMixerParams& params, const MixerPass& pass, int warp) {
  Ring ring;
  const InputJob job{.stream = warp < kChunkWarps ? kQuery : kKey,
                     .tile = {.subchunk = warp % kSubchunks, .panel = warp / kSubchunks % kPanels},
                     .ring = &ring};
  for_each_head(params.layer, pass, [&](const HeadRange& range) {
    ProducerWarp<T, Gates, InputJob> producer(params.layer, pass.first_head + range.head_in_pass,
                                              job);
    for_each_segment(params, pass, range, [&](const Segment& segment) {
      // No input depends on a later token, so the sequence may as well end with the segment.
      Chunk first = segment.first;
      first.sequence.length =
          first.position + min(first.tokens_from(0), segment.chunks * kChunkTokens);
      producer.take_sequence(first);
    });
  });
  ring.drain();
}

// ---- The pairs ----------------------------------------------------------------------------------

// The warp copies the bytes of the factors from kBegin up to kEnd.
template <int kBegin, int kEnd>
__device__ void store_part(std::byte* place, const WyFactors& factors) {
  constexpr int kStep = kWarpSize * sizeof(uint4);
  const auto* source = reinterpret_cast<const std::byte*>(&factors);
#pragma unroll 12
  for (int first = kBegin; first < kEnd; first += kStep) {
    const int offset = first + lane_index() * static_cast<int>(sizeof(uint4));
    if ((kEnd - kBegin) % kStep == 0 || offset < kEnd)
      store_words(place + offset, *reinterpret_cast<const uint4*>(source + offset));
  }
}

template <typename T, MixerRange kRange>
__device__ void run_pair_warp(const DeltaMixerParams& params, const MixerPass& pass, int pair,
                              int panel) {
  constexpr int kPanelBytes = sizeof(WyFactors::panels);
  IntraChunkWarp<T, kRange, FactorsMemory> warp(params.layer, pair, panel);
  Ring ring;
  for_each_head(params.layer, pass, [&](const HeadRange& range) {
    for_each_segment(params, pass, range, [&](const Segment& segment) {
      Chunk chunk = segment.first;
      for (int i = 0; i < segment.chunks; ++i, chunk = chunk.next(), ring.advance()) {
        if (ring.pair() != pair) continue;
        warp.load_beta(chunk, segment.head);
        ring.wait_until_full();
        warp.make_factors(ring.factors(), chunk);
        // The panels are final before the solve, which the second warp has no part in.
        std::byte* place = segment.factors(pass, i);
        if (!warp.solves()) store_part<0, kPanelBytes>(place, ring.factors());
        named_barrier_sync<kPanels>(pair);
        if (!warp.solves()) store_part<kPanelBytes, kWyFactorsBytes>(place, ring.factors());
        ring.mark_empty();
      }
    });
  });
}

template <typename T, MixerRange kRange>
__global__ void __launch_bounds__(kFactorsThreads, 1)
    delta_mixer_factors(const __grid_constant__ DeltaMixerParams params,
                        const __grid_constant__ MixerPass pass) {
  follow_previous_launch();
  const int warp = uniform_warp_index();
  if (warp < kPairWarps) {
    run_pair_warp<T, kRange>(params, pass, warp / kPanels, warp % kPanels);
  } else {
    with_gates<T>(params.layer, [&]<typename Gates>() {
      run_producer<T, Gates>(params, pass, warp - kPairWarps);
    });
  }
}

}  // namespace

void delta_mixer_factors_cuda(const DeltaMixerParams& params, const MixerPasses& passes,
                              const MixerPass& pass, void* stream) {
  with_instance(params.layer.dtype, pass.range, [&]<typename T, MixerRange kRange>() {
    launch<delta_mixer_factors<T, kRange>>(passes.factors, stream, params, pass);
  });
}

}  // namespace onepass
