// The mixer's second stage: one warp turns a chunk's inputs into its factors, and sends them off.
//
// The products between tokens need 2^(G_i - G_j) as one factor for each side, and over a chunk those
// would overflow. So each block of 16 tokens is scaled about its own middle. That is rounded to an
// integer, so that exact powers of two lead from one block to the other and to the chunk's start.
#pragma once

#include <array>

#include "device/pairs.cuh"
#include "ops/delta/mixer/chunk_solve.cuh"
#include "ops/delta/mixer/pipeline_hopper.cuh"

namespace onepass {

// For each pair of channels. `middle` is the integer nearest to G halfway through a block.
struct ScaleTable {
  template <typename Entry>
  using ByPair = std::array<Entry, kDeltaHeadSize / 2>;

  struct alignas(16) Offset : FragmentC {};

  struct alignas(16) Ends {
    float2 to_end;      // 2^(G_end - middle)
    uint32_t to_start;  // 2^middle, in bfloat16.
    uint32_t bridge;    // The blocks' two make 2^(second middle - first), which alone could underflow.
  };

  std::array<ByPair<Offset>, kBlocks> offsets;  // G just before the block, minus its middle; twice.
  std::array<ByPair<Ends>, kBlocks> ends;
};

// The place of the triangles holds the input warps' sums, then the scales, then the solver's blocks.
template <typename Scratch>
__device__ Scratch& scratch_in(ChunkFactors& factors) {
  static_assert(sizeof(Scratch) <= sizeof(factors.triangles));
  return *reinterpret_cast<Scratch*>(&factors.triangles);
}

// Replaces the sums by the scales, and stores the decay. A lane takes a pair of each panel.
__device__ inline void make_scales(ChunkFactors& factors) {
  using Runs = std::array<float2, 2 * kBlocks>;
  const auto load = [&](int pair) {
    Runs runs;
#pragma unroll
    for (int run = 0; run < 2 * kBlocks; ++run)
      runs[run] = *reinterpret_cast<const float2*>(&factors.sums.run_decays[run][2 * pair]);
    return runs;
  };
  struct Scales {
    std::array<float, kBlocks> offset, to_end, to_start, bridge;
    float decay;
  };
  const auto of_channel = [](float a, float b, float c, float d) -> Scales {
    const float between = a + b;
    const float end = between + c + d;
    const float first = rintf(a);
    const float second = rintf(between + c);
    return {.offset = {-first, between - second},
            .to_end = {exp2_approx(end - first), exp2_approx(end - second)},
            .to_start = {exp2_approx(first), exp2_approx(second)},
            .bridge = {exp2_approx(rintf(between) - first), exp2_approx(second - rintf(between))},
            .decay = exp2_approx(end)};
  };

  Runs runs = load(lane_index());
  const Runs later = load(lane_index() + kWarpSize);
  ScaleTable& table = scratch_in<ScaleTable>(factors);
  __syncwarp();
#pragma unroll 1
  for (int panel = 0; panel < kPanels; ++panel, runs = later) {
    const int pair = panel * kWarpSize + lane_index();
    const Scales low = of_channel(runs[0].x, runs[1].x, runs[2].x, runs[3].x);
    const Scales high = of_channel(runs[0].y, runs[1].y, runs[2].y, runs[3].y);
    *reinterpret_cast<float2*>(&factors.decay[panel * kPanelChannels + ChunkFactors::decay_place(2 * lane_index())]) = {low.decay, high.decay};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      table.offsets[i][pair] = {{low.offset[i], high.offset[i], low.offset[i], high.offset[i]}};
      table.ends[i][pair] = {.to_end = {low.to_end[i], high.to_end[i]},
                             .to_start = pack_pair<BFloat16>(low.to_start[i], high.to_start[i]),
                             .bridge = pack_pair<BFloat16>(low.bridge[i], high.bridge[i])};
    }
  }
  __syncwarp();
}

// Decays a chunk's q and k in place, in tiles of a block by 16 channels, and sums their products on
// the way.
template <typename T>
class ChunkProducts {
 public:
  LowerTriangle keys{};
  LowerTriangle queries{};

  __device__ ChunkProducts(const DeltaParams& layer, ChunkFactors& factors) : factors_(factors) {
#pragma unroll
    for (const int stream : {kQuery, kKey}) {
      const auto& squares = factors.sums.squares[stream];
      const float sum = squares[0][lane_index()] + squares[1][lane_index()];
      const float own = (layer.normalize ? rsqrt_approx(sum + kL2NormEps) : 1.0F) *
                        (stream == kQuery ? layer.scale : 1.0F);
#pragma unroll
      for (int run = 0; run < 2 * kBlocks; ++run)
        norms_[stream][run] = __shfl_sync(kAllLanes, own, run * kRunTokens + lane_index() / 4);
    }
  }

  // A tile's exponents are made a tile early, so that a lone warp has other work while it waits for
  // their powers. The last round's are not used.
  __device__ void add_all_channels() {
    constexpr int kSteps = kDeltaHeadSize / 16;
    Floats first = exponents(0, 0);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const Tile upper = load_tile(step, 0);
      const Tile lower = load_tile(step, 1);
      const Floats second = exponents(step, 1);
      const Floats next = exponents((step + 1) % kSteps, 0);
      FragmentA bridged = finish_tile(upper, first, step, 0, {});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bridged[i] = multiply_pair<BFloat16>(
            multiply_pair<BFloat16>(bridged[i], upper.ends[i / 2].bridge), lower.ends[i / 2].bridge);
      }
      finish_tile(lower, second, step, 1, bridged);
      first = next;
    }
  }

 private:
  using Channels = ChunkFactors::Channels;

  struct Tile {
    FragmentA keys;
    FragmentA queries;
    std::array<ScaleTable::Ends, 2> ends;  // For its left and right halves.
  };

  [[nodiscard]] __device__ SharedAddress place(size_t matrix, int step, int block) const {
    return shared_address(&factors_.panels[step / 4]) + (blocks_down<kChunkTokens>(0, 0) ^ step % 4 * 32) +
           static_cast<uint32_t>(matrix) + block * kBlockTokens * 128;
  }

  __device__ static int pair(int step, int half) { return step * 8 + half * 4 + lane_index() % 4; }

  [[nodiscard]] __device__ Tile load_tile(int step, int block) const {
    const auto& ends = scratch_in<ScaleTable>(factors_).ends[block];
    return {.keys = load_fragment_a(place(offsetof(Channels, keys), step, block)),
            .queries = load_fragment_a(place(offsetof(Channels, queries), step, block)),
            .ends = {ends[pair(step, 0)], ends[pair(step, 1)]}};
  }

  // G - middle: a triangle of ones makes the running sum of the decays.
  [[nodiscard]] __device__ Floats exponents(int step, int block) const {
    const FragmentA decays = load_fragment_a_transposed(place(offsetof(Channels, written_keys), step, block));
    Floats all;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      FragmentC sums = load_quad(scratch_in<ScaleTable>(factors_).offsets[block][pair(step, half)].data());
      mma<Float16>(sums, ones_, {decays[2 * half], decays[2 * half + 1]});
#pragma unroll
      for (int e = 0; e < 4; ++e) all[4 * half + e] = sums[e];
    }
    return all;
  }

  // Returns k * 2^(middle - G). `bridged` is that of the block before, about this one's middle.
  __device__ FragmentA finish_tile(const Tile& tile, const Floats& exponents, int step, int block,
                                   const FragmentA& bridged) {
    Floats key = unpack(Vector<T>{tile.keys});
    Floats query = unpack(Vector<T>{tile.queries});
    Floats inverse_key;
    Floats written_key;
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      const int run = 2 * block + e / 2 % 2;
      const float decay = exp2_approx(exponents[e]);
      const float2 to_end = tile.ends[e / 4].to_end;
      key[e] *= norms_[kKey][run];
      inverse_key[e] = key[e] * exp2_approx(-exponents[e]);
      written_key[e] = inverse_key[e] * (e % 2 == 0 ? to_end.x : to_end.y);
      key[e] *= decay;
      query[e] = query[e] * norms_[kQuery][run] * decay;
    }
    FragmentA own_keys = pack<BFloat16>(key).words;
    FragmentA own_queries = pack<BFloat16>(query).words;
    const FragmentA inverse_keys = pack<BFloat16>(inverse_key).words;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const FragmentB columns{inverse_keys[half], inverse_keys[half + 2]};
      mma<BFloat16>(keys.diagonal[block][half], own_keys, columns);
      mma<BFloat16>(queries.diagonal[block][half], own_queries, columns);
      if (block == 0) continue;
      mma<BFloat16>(keys.below[half], own_keys, {bridged[half], bridged[half + 2]});
      mma<BFloat16>(queries.below[half], own_queries, {bridged[half], bridged[half + 2]});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own_keys[i] = multiply_pair<BFloat16>(own_keys[i], tile.ends[i / 2].to_start);
      own_queries[i] = multiply_pair<BFloat16>(own_queries[i], tile.ends[i / 2].to_start);
    }
    store_fragment_a(place(offsetof(Channels, written_keys), step, block), pack<BFloat16>(written_key).words);
    store_fragment_a(place(offsetof(Channels, keys), step, block), own_keys);
    store_fragment_a(place(offsetof(Channels, queries), step, block), own_queries);
    return inverse_keys;
  }

  __device__ static FragmentA lower_ones() {
    const int row = lane_index() / 4;
    const int column = lane_index() % 4 * 2;
    const auto pair = [](bool low, bool high) {
      return pack_pair<Float16>(low ? 1 / kDecayScale : 0, high ? 1 / kDecayScale : 0);
    };
    return {pair(column <= row, column < row), pair(column <= row + 8, true), pair(column + 8 <= row, false) , pair(column <= row, column < row)};
  }

  ChunkFactors& factors_;
  FragmentA ones_ = lower_ones();
  std::array<std::array<float, 2 * kBlocks>, 2> norms_;  // Of the lane's token in each run.
};

__device__ inline void store_triangle(Panel& panel, int first_column, const LowerTriangle& matrix) {
  const auto store = [&](int row, int column, const Block& block) {
    store_fragment_a(
        shared_address(&panel) +
            blocks_down<kChunkTokens>(row * kBlockTokens, first_column + column * kBlockTokens),
        to_fragment_a<BFloat16>(block[0], block[1]));
  };
  store(0, 0, matrix.diagonal[0]);
  store(0, 1, {});
  store(1, 0, matrix.below);
  store(1, 1, matrix.diagonal[1]);
}

template <typename T>
__device__ void make_factors(const DeltaParams& layer, ChunkFactors& factors) {
  const float beta = factors.sums.beta[lane_index()];
  ChunkProducts<T> products(layer, factors);
  make_scales(factors);
  products.add_all_channels();

  // Above the diagonal the products may have overflowed, so they are replaced, not multiplied by 0.
#pragma unroll
  for (Block& block : products.queries.diagonal) {
    for_each_pair(block, [](float& left, float& right, int row, int column) {
      left = column <= row ? left : 0;
      right = column < row ? right : 0;
    });
  }
  __syncwarp();
  const LowerTriangle solve = solve_chunk(products.keys, beta, scratch_in<SolveScratch>(factors));
  __syncwarp();
  store_triangle(factors.triangles, 0, solve);
  store_triangle(factors.triangles, kChunkTokens, products.queries);
}

__device__ inline void send_factors(const ChunkFactors& factors, const Share& share, int slot) {
  const ScannerMemory& theirs = scanner_memory();
#pragma unroll 1
  for (int scanner = 0; scanner < share.scanners; ++scanner) {
    const RemoteBarrier filled(RingBarriers(theirs.filled)[slot], scanner);
    filled.arrive_expecting(sizeof(factors));
    send_bulk({shared_address(&theirs.slots[slot].factors), scanner}, shared_address(&factors),
              sizeof(factors), filled);
  }
}

template <typename T>
__device__ void run_factor_warp(const DeltaMixerParams& params, const Share& share, int preparer,
                                int warp) {
  PreparerMemory& memory = preparer_memory();
  const Turns turns{preparer + warp * share.preparers, kWarpgroupWarps * share.preparers};
  RingCursor ring(kPreparerSlots, warp, kWarpgroupWarps);
  RingCursor theirs(kScannerSlots, turns.first % kScannerSlots, turns.stride % kScannerSlots);
  for_each_sequence(params, share, turns, [&](Chunk chunk) {
    for (; chunk.exists(); chunk = chunk.next(), ring.advance(), theirs.advance()) {
      ChunkFactors& factors = memory.slots[ring.slot()];
      RingBarriers(memory.filled).wait(ring);
      make_factors<T>(params.layer, factors);

      fence_before_tma();
      __syncwarp();
      RingBarriers(memory.wanted).wait(ring);
      if (elect_one()) send_factors(factors, share, theirs.slot());
    }
  });
}

}  // namespace onepass
