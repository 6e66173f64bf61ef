// Decays one panel of a chunk's q and k in place, and sums their products over its channels.
//
// The products between tokens need 2^(G_i - G_j) as one factor for each side, and over a chunk
// those would overflow. So each block of 16 tokens is scaled about its own middle. That is rounded
// to an integer, so that exact powers of two lead from one block to the other and to the chunk's
// start. That needs bfloat16's range, and even so it serves only moderate decays.
#pragma once

#include <array>

#include "device/pairs.cuh"
#include "ops/delta/mixer/chunk_solve_sm90.cuh"
#include "ops/delta/mixer/chunk_sums_sm90a.cuh"
#include "ops/delta/mixer/pipeline_sm90a.cuh"
#include "ops/delta/mixer/token_scales_sm90a.cuh"

namespace onepass {

// For each pair of channels. `middle` is the integer nearest to G halfway through a block.
struct ScaleTable {
  template <typename Entry>
  using ByPair = std::array<Entry, kPanelChannels / 2>;

  struct alignas(16) Offset : FragmentC {};

  struct alignas(16) Ends {
    float2 to_end;      // 2^(G_end - middle)
    uint32_t to_start;  // 2^middle, in bfloat16.
    uint32_t bridge;    // Times the other block's, the step between their middles.
  };

  std::array<ByPair<Offset>, kBlocks> offsets;  // G just before the block, minus its middle; twice.
  std::array<ByPair<Ends>, kBlocks> ends;
};

// Whether a panel's decays are moderate. NaN counts as such, and passes through.
__device__ inline bool is_moderate(const RunDecays& runs) {
  float strongest = 0;
#pragma unroll
  for (int e = 0; e < 4 * kBlocks; ++e) strongest = fminf(strongest, runs[e / 4][e % 4]);
  return !any_lane(strongest < kStrongestModerateRun);
}

// A lane takes a pair of channels.
__device__ inline void make_scales(ScaleTable& table, const RunDecays& runs) {
  struct Scales {
    std::array<float, kBlocks> offset, to_end, to_start, bridge;
  };
  const auto of_channel = [](float a, float b, float c, float d) -> Scales {
    const float between = a + b;
    const float end = between + c + d;
    const float first = rintf(a);
    const float second = rintf(between + c);
    return {.offset = {-first, between - second},
            .to_end = {exp2_approx(end - first), exp2_approx(end - second)},
            .to_start = {exp2_approx(first), exp2_approx(second)},
            .bridge = {exp2_approx(rintf(between) - first), exp2_approx(second - rintf(between))}};
  };

  const auto& [upper, lower] = runs;
  const Scales low = of_channel(upper[0], upper[2], lower[0], lower[2]);
  const Scales high = of_channel(upper[1], upper[3], lower[1], lower[3]);
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    table.offsets[i][lane_index()] = {
        {low.offset[i], high.offset[i], low.offset[i], high.offset[i]}};
    table.ends[i][lane_index()] = {
        .to_end = {low.to_end[i], high.to_end[i]},
        .to_start = pack_pair<BFloat16>(low.to_start[i], high.to_start[i]),
        .bridge = pack_pair<BFloat16>(low.bridge[i], high.bridge[i])};
  }
  __syncwarp();
}

// The left operand whose product with a block of stored decays is their running sum, without
// kDecayScale.
__device__ inline FragmentA summing_triangle() {
  const int row = lane_index() / 4;
  const int column = lane_index() % 4 * 2;
  const auto pair = [](bool low, bool high) {
    return pack_pair<Float16>(low ? 1 / kDecayScale : 0, high ? 1 / kDecayScale : 0);
  };
  FragmentA triangle{pair(column <= row, column < row), pair(true, true), 0,
                     pair(column <= row, column < row)};
  // A shuffle hides the constants, which the compiler would otherwise rebuild for each product.
#pragma unroll
  for (uint32_t& word : triangle) word = from_lane(word, lane_index());
  return triangle;
}

// A tile's 2^exponent and 2^-exponent.
struct Powers {
  Floats direct;
  Floats inverse;

  // Exponentials are the scarcest instruction, so two tokens a run apart share one for their
  // inverses. No log decay is positive, so their exponents have opposite signs, which keeps it in
  // range.
  __device__ explicit Powers(const Floats& exponents) {
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) direct[e] = exp2_approx(exponents[e]);
#pragma unroll
    for (const int e : {0, 1, 4, 5}) {
      const float both = exp2_approx(-exponents[e] - exponents[e + 2]);
      inverse[e] = both * direct[e + 2];
      inverse[e + 2] = both * direct[e];
    }
  }
};

// The decayed dot products of a chunk's keys, and of its queries, with its keys.
struct TokenProducts {
  LowerTriangle keys{};
  LowerTriangle queries{};
};

// A panel's tiles of one block by 16 channels.
class PanelTiles {
 public:
  __device__ PanelTiles(const ChunkFactors& factors, int panel)
      : first_(shared_address(&factors.panels[panel]) + blocks_down<kChunkTokens>(0, 0)) {}

  [[nodiscard]] __device__ SharedAddress keys(int step, int block) const {
    return place(offsetof(Channels, keys), step, block);
  }

  [[nodiscard]] __device__ SharedAddress queries(int step, int block) const {
    return place(offsetof(Channels, queries), step, block);
  }

  [[nodiscard]] __device__ SharedAddress written_keys(int step, int block) const {
    return place(offsetof(Channels, written_keys), step, block);
  }

 private:
  using Channels = ChunkFactors::Channels;

  [[nodiscard]] __device__ SharedAddress place(size_t matrix, int step, int block) const {
    return (first_ ^ step * 32) + static_cast<uint32_t>(matrix) + block * kBlockTokens * 128;
  }

  SharedAddress first_;
};

class PanelDecay {
 public:
  __device__ PanelDecay(const ChunkFactors& factors, int panel, const RunScales& scales,
                        const ScaleTable& table, const FragmentA& triangle)
      : table_(table), tiles_(factors, panel), triangle_(triangle), scales_(scales) {}

  __device__ TokenProducts apply() const {
    TokenProducts products;
    // If it could see the start, the compiler would peel the first step, and the preparer's loops
    // would outgrow the instruction cache.
#pragma unroll 1
    for (int step = opaque(0); step < kPanelSteps; ++step) {
      const Floats first = exponents(step, 0);
      const Floats second = exponents(step, 1);
      const Tile upper = load_tile(step, 0);
      const Tile lower = load_tile(step, 1);
      FragmentA bridged = finish_tile(products, upper, first, step, 0, {});
      // In two steps, since as one factor it could underflow where the product does not.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bridged[i] = multiply_pair<BFloat16>(bridged[i], upper.ends[i / 2].bridge);
        bridged[i] = multiply_pair<BFloat16>(bridged[i], lower.ends[i / 2].bridge);
      }
      finish_tile(products, lower, second, step, 1, bridged);
    }
    return products;
  }

 private:
  struct Tile {
    FragmentA keys;
    FragmentA queries;
    std::array<ScaleTable::Ends, 2> ends;  // For its left and right halves.
  };

  __device__ static int pair(int step, int half) { return step * 8 + half * 4 + lane_index() % 4; }

  [[nodiscard]] __device__ Tile load_tile(int step, int block) const {
    const auto& ends = table_.ends[block];
    return {.keys = load_fragment_a(tiles_.keys(step, block)),
            .queries = load_fragment_a(tiles_.queries(step, block)),
            .ends = {ends[pair(step, 0)], ends[pair(step, 1)]}};
  }

  // G - middle.
  [[nodiscard]] __device__ Floats exponents(int step, int block) const {
    const FragmentA decays = load_fragment_a_transposed(tiles_.written_keys(step, block));
    Floats all;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      FragmentC sums = load_quad(table_.offsets[block][pair(step, half)].data());
      mma<Float16>(sums, triangle_, {decays[2 * half], decays[2 * half + 1]});
#pragma unroll
      for (int e = 0; e < 4; ++e) all[4 * half + e] = sums[e];
    }
    return all;
  }

  // Returns k * 2^(middle - G). `bridged` is that of the block before, about this one's middle.
  __device__ FragmentA finish_tile(TokenProducts& products, const Tile& tile,
                                   const Floats& exponents, int step, int block,
                                   const FragmentA& bridged) const {
    Floats key = unpack(Vector<BFloat16>{tile.keys});
    Floats query = unpack(Vector<BFloat16>{tile.queries});
    Floats inverse_key;
    Floats written_key;
    const Powers powers(exponents);
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      const int run = 2 * block + e / 2 % 2;
      const float decay = powers.direct[e];
      const float2 to_end = tile.ends[e / 4].to_end;
      key[e] *= scales_[kKey][run];
      inverse_key[e] = key[e] * powers.inverse[e];
      written_key[e] = inverse_key[e] * (e % 2 == 0 ? to_end.x : to_end.y);
      key[e] *= decay;
      query[e] = query[e] * scales_[kQuery][run] * decay;
    }
    FragmentA own_keys = pack<BFloat16>(key).words;
    FragmentA own_queries = pack<BFloat16>(query).words;
    const FragmentA inverse_keys = pack<BFloat16>(inverse_key).words;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const FragmentB columns{inverse_keys[half], inverse_keys[half + 2]};
      mma<BFloat16>(products.keys.diagonal[block][half], own_keys, columns);
      mma<BFloat16>(products.queries.diagonal[block][half], own_queries, columns);
      if (block == 0) continue;
      mma<BFloat16>(products.keys.below[half], own_keys, {bridged[half], bridged[half + 2]});
      mma<BFloat16>(products.queries.below[half], own_queries, {bridged[half], bridged[half + 2]});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own_keys[i] = multiply_pair<BFloat16>(own_keys[i], tile.ends[i / 2].to_start);
      own_queries[i] = multiply_pair<BFloat16>(own_queries[i], tile.ends[i / 2].to_start);
    }
    store_fragment_a(tiles_.written_keys(step, block), pack<BFloat16>(written_key).words);
    store_fragment_a(tiles_.keys(step, block), own_keys);
    store_fragment_a(tiles_.queries(step, block), own_queries);
    return inverse_keys;
  }

  const ScaleTable& table_;
  PanelTiles tiles_;
  FragmentA triangle_;
  RunScales scales_;
};

}  // namespace onepass
