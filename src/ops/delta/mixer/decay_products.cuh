// The first half of the mixer's intra-chunk stage. One warp applies the decays to a panel of a
// chunk's q and k in place, and sums K K^T and Q K^T over the panel's channels. ScalarDecay does so
// for a scalar gate, PanelDecay for moderate decays, and PanelLevels for any.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/mma.cuh"
#include "device/pairs.cuh"
#include "ops/delta/mixer/operands.cuh"

namespace onepass {

using Block = std::array<FragmentC, 2>;  // 16 x 16: its left and right halves.

struct LowerTriangle {
  std::array<Block, 2> diagonal;
  Block below;
};

// The decayed dot products of a chunk's keys, and of its queries, with its keys.
struct TokenProducts {
  LowerTriangle keys{};
  LowerTriangle queries{};
};

// A panel's tiles of one subchunk by 16 channels.
class PanelTiles {
 public:
  __device__ PanelTiles(const WyFactors& factors, int panel)
      : first_(shared_address(&factors.panels[panel]) + blocks_down<kChunkTokens>(0, 0)) {}

  [[nodiscard]] __device__ SharedAddress keys(int step, int subchunk) const {
    return address(offsetof(Channels, keys), step, subchunk);
  }

  [[nodiscard]] __device__ SharedAddress queries(int step, int subchunk) const {
    return address(offsetof(Channels, queries), step, subchunk);
  }

  [[nodiscard]] __device__ SharedAddress written_keys(int step, int subchunk) const {
    return address(offsetof(Channels, written_keys), step, subchunk);
  }

 private:
  using Channels = WyFactors::Channels;

  [[nodiscard]] __device__ SharedAddress address(size_t matrix, int step, int subchunk) const {
    return (first_ ^ step * 32) + static_cast<uint32_t>(matrix) + subchunk * kSubchunkTokens * 128;
  }

  SharedAddress first_;
};

// ---- Sums of squares and of log decays, on the tensor cores -------------------------------------

// Each token's sum of squares of q or k: the diagonal of its subchunk's product with itself.
template <typename T>
__device__ void store_squares(WyFactors& factors, int stream) {
  const WyFactors::Channels& panel = factors.panels[0];
  SharedAddress first = shared_address(stream == kKey ? &panel.keys : &panel.queries) +
                        blocks_down<kChunkTokens>(0, 0);
  std::array<FragmentC, 2 * kSubchunks> runs{};
#pragma unroll 1
  for (int i = 0; i < kPanels; ++i, first += sizeof(panel)) {
#pragma unroll
    for (int tile = 0; tile < kPanelSteps * kSubchunks; ++tile) {
      const int subchunk = tile % kSubchunks;
      const FragmentA rows =
          load_fragment_a((first ^ tile / kSubchunks * 32) + subchunk * kSubchunkTokens * 128);
#pragma unroll
      for (int part = 0; part < 4; ++part)
        mma_half<T>(runs[2 * subchunk + part % 2], {rows[part & 2], rows[part | 1]}, rows[part]);
    }
  }
  const int row = lane_index() / 4;
  if (row / 2 != lane_index() % 4) return;
#pragma unroll
  for (int run = 0; run < 2 * kSubchunks; ++run) {
    factors.tokens.squares[stream][run * kRunTokens + row] =
        row % 2 == 0 ? runs[run][run % 2 * 2] : runs[run][run % 2 * 2 + 1];
  }
}

// For each subchunk, a lane's two channels summed over its first run, and then over its second.
using RunDecays = std::array<FragmentC, kSubchunks>;

// The left operand picks a run's tokens, and sends each 8 channels to their own row of the result.
__device__ inline RunDecays sum_runs(const Panel& decays) {
  const SharedAddress first = shared_address(&decays) + blocks_down<kChunkTokens>(0, 0);
  const uint32_t ones = pack_pair<Float16>(1 / kDecayScale, 1 / kDecayScale);
  const int row = late_lane_index() / 4;
  RunDecays sums{};
#pragma unroll
  for (int tile = 0; tile < kPanelSteps * kSubchunks; ++tile) {
    const int step = tile / kSubchunks;
    const int subchunk = tile % kSubchunks;
    const FragmentA columns =
        load_fragment_a_transposed((first ^ step * 32) + subchunk * kSubchunkTokens * 128);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t own = row == 2 * step + half ? ones : 0;
      mma<Float16>(sums[subchunk], {own, 0, 0, own}, {columns[2 * half], columns[2 * half + 1]});
    }
  }
  return sums;
}

// Stores the panel's part of the whole chunk's decay.
__device__ inline void store_decay(WyFactors& factors, int panel, const RunDecays& runs) {
  const auto& [upper, lower] = runs;
  const auto of = [&](int e) {
    return exp2_approx(upper[e] + upper[e + 2] + lower[e] + lower[e + 2]);
  };
  const int index = panel * kPanelChannels + WyFactors::decay_index(2 * lane_index());
  *reinterpret_cast<float2*>(&factors.decay[index]) = {of(0), of(1)};
}

// ---- The tokens' scales -------------------------------------------------------------------------
//
// What a chunk's q, k and beta are multiplied by before they enter a product: the Q/K norm and the
// layer's scale, and for float16 the chunk's part of the range control in operands.cuh.

// For q and for k, the factor of the lane's token in each run of a fragment.
using RunScales = std::array<std::array<float, 2 * kSubchunks>, 2>;

// Lane t has the scales of token t.
template <typename T>
class TokenScales {
 public:
  __device__ TokenScales(const DeltaParams& layer, const WyFactors& factors) {
#pragma unroll
    for (const int stream : {kQuery, kKey}) {
      squares_[stream] = factors.tokens.squares[stream][lane_index()];
      factors_[stream] = (layer.normalize ? rsqrt_approx(squares_[stream] + kL2NormEps) : 1.0F) *
                         (stream == kQuery ? layer.scale : 1.0F);
    }
    if constexpr (kIsScaled<T>) {
      const auto longest = [&](int stream) {
        return max_lanes<kWarpSize>(sqrtf(squares_[stream]) * fabsf(factors_[stream]));
      };
      range_ = {.value_scale = reciprocal_approx(fmaxf(longest(kKey), 1)),
                .query_unit = power_of_two_below(fmaxf(longest(kQuery), kShortestQuery))};
      factors_[kKey] *= kGain * range_.value_scale;
      factors_[kQuery] *= kGain * inverse_power_of_two(range_.query_unit);
    }
  }

  [[nodiscard]] __device__ float of(int stream) const { return factors_[stream]; }
  [[nodiscard]] __device__ ChunkRange range() const { return range_; }

  // The write strength that goes with the scaled keys.
  [[nodiscard]] __device__ float strength(float beta) const {
    if constexpr (!kIsScaled<T>) return beta;
    const float inverse_gain = reciprocal_approx(kGain * range_.value_scale);
    return beta * inverse_gain * inverse_gain;
  }

  // How much of the state's error along the key the token's write removes: beta * |k|^2.
  [[nodiscard]] __device__ float correction(float beta) const {
    return strength(beta) * factors_[kKey] * factors_[kKey] * squares_[kKey];
  }

  // The scales of the lane's two tokens in a fragment of one subchunk.
  [[nodiscard]] __device__ std::array<float, 2> in_subchunk(int stream, int subchunk) const {
    const int token = subchunk * kSubchunkTokens + late_lane_index() / 4;
    return {from_lane(factors_[stream], token), from_lane(factors_[stream], token + kRunTokens)};
  }

  [[nodiscard]] __device__ RunScales by_run() const {
    RunScales scales;
#pragma unroll
    for (int i = 0; i < 4 * kSubchunks; ++i) {
      const int run = i % (2 * kSubchunks);
      scales[i / (2 * kSubchunks)][run] =
          from_lane(factors_[i / (2 * kSubchunks)], run * kRunTokens + lane_index() / 4);
    }
    return scales;
  }

 private:
  static constexpr float kShortestQuery = 0x1p-60F;

  std::array<float, 2> squares_;
  std::array<float, 2> factors_;
  ChunkRange range_{};
};

// ---- A scalar gate ------------------------------------------------------------------------------
//
// A decay that all channels share factors out of their sum, as do the tokens' scales. So the decay
// may have any strength, and q and k enter the products as they are. Rounding them again would show
// where q . k cancels and the output's norm magnifies what is left.

class ScalarDecay {
 public:
  __device__ ScalarDecay(const WyFactors& factors, int panel, const TokenScales<BFloat16>& scales)
      : tiles_(factors, panel), scales_(scales) {
    const uint32_t pair = load_shared_word(shared_address(&factors.panels[panel].written_keys) +
                                           swizzled_offset<kChunkTokens>(lane_index(), 0));
    sum_ = to_float(Float16{static_cast<uint16_t>(pair)}) / kDecayScale;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum_, distance);
      if (lane_index() >= distance) sum_ += earlier;
    }
  }

  __device__ TokenProducts apply() const {
    TokenProducts products = multiply();
    decay_block(products.keys.diagonal[0], products.queries.diagonal[0], 0, 0);
    decay_block(products.keys.below, products.queries.below, 1, 0);
    decay_block(products.keys.diagonal[1], products.queries.diagonal[1], 1, 1);
    return products;
  }

 private:
  using ByRun = std::array<float, 2 * kSubchunks>;

  // From a value in each token's lane, those of the lane's rows in a fragment.
  __device__ static ByRun by_run(float own) {
    ByRun values;
#pragma unroll
    for (int run = 0; run < 2 * kSubchunks; ++run)
      values[run] = from_lane(own, run * kRunTokens + lane_index() / 4);
    return values;
  }

  __device__ static FragmentA scaled(const FragmentA& rows, const ByRun& factors, int subchunk) {
    Floats values = unpack(Vector<BFloat16>{rows});
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) values[e] *= factors[2 * subchunk + e / 2 % 2];
    return pack<BFloat16>(values).words;
  }

  // Returns the plain products, and leaves the decayed q and k for the recurrence.
  [[nodiscard]] __device__ TokenProducts multiply() const {
    const float from_start = exp2_approx(sum_);
    const ByRun for_keys = by_run(scales_.of(kKey) * from_start);
    const ByRun for_queries = by_run(scales_.of(kQuery) * from_start);
    const ByRun to_end =
        by_run(scales_.of(kKey) * exp2_approx(from_lane(sum_, kChunkTokens - 1) - sum_));
    TokenProducts products;
#pragma unroll 1
    for (int step = opaque(0); step < kPanelSteps; ++step) {
      std::array<FragmentA, kSubchunks> keys;
      std::array<FragmentA, kSubchunks> queries;
#pragma unroll
      for (int i = 0; i < kSubchunks; ++i) {
        keys[i] = load_fragment_a(tiles_.keys(step, i));
        queries[i] = load_fragment_a(tiles_.queries(step, i));
        store_fragment_a(tiles_.keys(step, i), scaled(keys[i], for_keys, i));
        store_fragment_a(tiles_.queries(step, i), scaled(queries[i], for_queries, i));
        store_fragment_a(tiles_.written_keys(step, i), scaled(keys[i], to_end, i));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto columns = [&](int i) { return FragmentB{keys[i][half], keys[i][half + 2]}; };
        mma<BFloat16>(products.keys.below[half], keys[1], columns(0));
        mma<BFloat16>(products.queries.below[half], queries[1], columns(0));
#pragma unroll
        for (int i = 0; i < kSubchunks; ++i) {
          mma<BFloat16>(products.keys.diagonal[i][half], keys[i], columns(i));
          mma<BFloat16>(products.queries.diagonal[i][half], queries[i], columns(i));
        }
      }
    }
    return products;
  }

  // For the products of one subchunk's rows with another's columns. Those above the diagonal may
  // overflow, and are never used.
  __device__ void decay_block(Block& keys, Block& queries, int rows, int columns) const {
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      const int row = rows * kSubchunkTokens + e / 2 % 2 * kRunTokens + lane_index() / 4;
      const int column =
          columns * kSubchunkTokens + e / 4 * kRunTokens + lane_index() % 4 * 2 + e % 2;
      const float factor = exp2_approx(from_lane(sum_, row) - from_lane(sum_, column)) *
                           from_lane(scales_.of(kKey), column);
      keys[e / 4][e % 4] *= factor * from_lane(scales_.of(kKey), row);
      queries[e / 4][e % 4] *= factor * from_lane(scales_.of(kQuery), row);
    }
  }

  PanelTiles tiles_;
  const TokenScales<BFloat16>& scales_;
  float sum_;  // G of the lane's token, in base 2.
};

// ---- Moderate decays ----------------------------------------------------------------------------
//
// The products between tokens need 2^(G_i - G_j) as one factor for each side, and over a chunk
// those would overflow. So each subchunk of 16 tokens is scaled about its own middle. The middle is
// rounded to an integer, so that exact powers of two lead from one subchunk to the other and to the
// chunk's start. This method needs bfloat16's range, and even so it serves only moderate decays.

// For each pair of channels. `middle` is the integer nearest to G halfway through a subchunk.
struct ScaleTable {
  template <typename Entry>
  using ByPair = std::array<Entry, kPanelChannels / 2>;

  struct alignas(16) Offset : FragmentC {};

  struct alignas(16) Ends {
    float2 to_end;      // 2^(G_end - middle)
    uint32_t to_start;  // 2^middle, in bfloat16.
    uint32_t bridge;    // Times the other subchunk's, the step between their middles.
  };

  // G just before the subchunk, minus its middle. Each is stored twice, as an accumulator has it.
  std::array<ByPair<Offset>, kSubchunks> offsets;
  std::array<ByPair<Ends>, kSubchunks> ends;
};

// Whether a panel's decays are moderate. NaN counts as such, and passes through.
__device__ inline bool is_moderate(const RunDecays& runs) {
  float strongest = 0;
#pragma unroll
  for (int e = 0; e < 4 * kSubchunks; ++e) strongest = fminf(strongest, runs[e / 4][e % 4]);
  return !any_lane(strongest < kStrongestModerateRun);
}

// A lane takes a pair of channels.
__device__ inline void make_scales(ScaleTable& table, const RunDecays& runs) {
  struct Scales {
    std::array<float, kSubchunks> offset, to_end, to_start, bridge;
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
  for (int i = 0; i < kSubchunks; ++i) {
    table.offsets[i][lane_index()] = {
        {low.offset[i], high.offset[i], low.offset[i], high.offset[i]}};
    table.ends[i][lane_index()] = {
        .to_end = {low.to_end[i], high.to_end[i]},
        .to_start = pack_pair<BFloat16>(low.to_start[i], high.to_start[i]),
        .bridge = pack_pair<BFloat16>(low.bridge[i], high.bridge[i])};
  }
  __syncwarp();
}

// The left operand whose product with a subchunk of stored decays is their running sum, without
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
  // inverses. No log decay is positive, so their exponents have opposite signs, which keeps the
  // shared exponential in range.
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

class PanelDecay {
 public:
  __device__ PanelDecay(const WyFactors& factors, int panel, const RunScales& scales,
                        const ScaleTable& table, const FragmentA& triangle)
      : table_(table), tiles_(factors, panel), triangle_(triangle), scales_(scales) {}

  __device__ TokenProducts apply() const {
    TokenProducts products;
    // If it could see the loop's start, the compiler would peel the first step, and this block's
    // loops would outgrow the instruction cache.
#pragma unroll 1
    for (int step = opaque(0); step < kPanelSteps; ++step) {
      const Floats first = exponents(step, 0);
      const Floats second = exponents(step, 1);
      const Tile upper = load_tile(step, 0);
      const Tile lower = load_tile(step, 1);
      FragmentA bridged = finish_tile(products, upper, first, step, 0, {});
      // The bridge is applied in two steps, since as one factor it could underflow where the
      // product does not.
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

  [[nodiscard]] __device__ Tile load_tile(int step, int subchunk) const {
    const auto& ends = table_.ends[subchunk];
    return {.keys = load_fragment_a(tiles_.keys(step, subchunk)),
            .queries = load_fragment_a(tiles_.queries(step, subchunk)),
            .ends = {ends[pair(step, 0)], ends[pair(step, 1)]}};
  }

  // G - middle.
  [[nodiscard]] __device__ Floats exponents(int step, int subchunk) const {
    const FragmentA decays = load_fragment_a_transposed(tiles_.written_keys(step, subchunk));
    Floats all;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      FragmentC sums = load_quad(table_.offsets[subchunk][pair(step, half)].data());
      mma<Float16>(sums, triangle_, {decays[2 * half], decays[2 * half + 1]});
#pragma unroll
      for (int e = 0; e < 4; ++e) all[4 * half + e] = sums[e];
    }
    return all;
  }

  // Returns k * 2^(middle - G). `bridged` has the previous subchunk's keys, scaled about this
  // subchunk's middle.
  __device__ FragmentA finish_tile(TokenProducts& products, const Tile& tile,
                                   const Floats& exponents, int step, int subchunk,
                                   const FragmentA& bridged) const {
    Floats key = unpack(Vector<BFloat16>{tile.keys});
    Floats query = unpack(Vector<BFloat16>{tile.queries});
    Floats inverse_key;
    Floats written_key;
    const Powers powers(exponents);
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      const int run = 2 * subchunk + e / 2 % 2;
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
      mma<BFloat16>(products.keys.diagonal[subchunk][half], own_keys, columns);
      mma<BFloat16>(products.queries.diagonal[subchunk][half], own_queries, columns);
      if (subchunk == 0) continue;
      mma<BFloat16>(products.keys.below[half], own_keys, {bridged[half], bridged[half + 2]});
      mma<BFloat16>(products.queries.below[half], own_queries, {bridged[half], bridged[half + 2]});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own_keys[i] = multiply_pair<BFloat16>(own_keys[i], tile.ends[i / 2].to_start);
      own_queries[i] = multiply_pair<BFloat16>(own_queries[i], tile.ends[i / 2].to_start);
    }
    store_fragment_a(tiles_.written_keys(step, subchunk), pack<BFloat16>(written_key).words);
    store_fragment_a(tiles_.keys(step, subchunk), own_keys);
    store_fragment_a(tiles_.queries(step, subchunk), own_queries);
    return inverse_keys;
  }

  const ScaleTable& table_;
  PanelTiles tiles_;
  FragmentA triangle_;
  RunScales scales_;
};

// ---- Decays of any strength ---------------------------------------------------------------------
//
// Halve a chunk, and its halves, down to single tokens. Any two tokens are first separated by a cut
// at one of those *levels*. The decay between them is the decay from the earlier token to the cut,
// times the decay from the cut to the later token. So each level scales every token by its decay to
// or from its cut, and keeps the products of the pairs that it separates. No factor exceeds 1, but
// this takes four times the exponentials.

// The left operands whose products with a subchunk of stored decays are each token's exponent.
class LevelSums {
 public:
  static constexpr int kLevels = 4;  // Within a subchunk.

  __device__ LevelSums()
      : all_(mask([](int, int) { return true; })),
        prefix_(mask([](int token, int other) { return other <= token; })),
        suffix_(mask([](int token, int other) { return other > token; })) {
#pragma unroll
    for (int level = 0; level < kLevels - 1; ++level) {
      within_run_[level] = mask([level](int token, int other) {
        const int cut = (token >> level | 1) << level;
        return token >= cut ? cut <= other && other <= token : token < other && other < cut;
      });
    }
  }

  // The level's halves have 2^level tokens.
  [[nodiscard]] __device__ FragmentA to_cut(int level) const {
    if (level == kLevels - 1) return {suffix_, 0, 0, prefix_};
    return {within_run_[level], 0, 0, within_run_[level]};
  }

  [[nodiscard]] __device__ FragmentA from_start() const { return {prefix_, all_, 0, prefix_}; }
  [[nodiscard]] __device__ FragmentA to_end() const { return {suffix_, 0, all_, suffix_}; }

 private:
  // The lane's word of an 8 x 8 block.
  template <typename Includes>
  __device__ static uint32_t mask(Includes includes) {
    const int lane = late_lane_index();
    const auto entry = [&](int e) {
      return includes(lane / 4, lane % 4 * 2 + e) ? 1 / kDecayScale : 0;
    };
    return pack_pair<Float16>(entry(0), entry(1));
  }

  uint32_t all_;
  uint32_t prefix_;
  uint32_t suffix_;
  std::array<uint32_t, kLevels - 1> within_run_;
};

template <typename T>
class PanelLevels {
 public:
  __device__ PanelLevels(const WyFactors& factors, int panel, const TokenScales<T>& scales)
      : tiles_(factors, panel), scales_(scales) {}

  __device__ TokenProducts apply() {
    TokenProducts products;
#pragma unroll 1
    for (int step = 0; step < kPanelSteps; ++step) {
      take_lower_subchunk(products, step, take_upper_subchunk(step));
    }
#pragma unroll
    for (int subchunk = 0; subchunk < kSubchunks; ++subchunk) {
      const auto assemble = [&](int e) -> Block {
        const auto& [top, bottom] = runs_[subchunk];
        const FragmentC& between = between_runs_[subchunk];
        return {
            {{top[e], top[e + 1], between[e], between[e + 1]}, {0, 0, bottom[e], bottom[e + 1]}}};
      };
      products.keys.diagonal[subchunk] = assemble(0);
      products.queries.diagonal[subchunk] = assemble(2);
    }
    return products;
  }

 private:
  struct Tile {
    Floats keys;
    Floats queries;
    FragmentA decays;
  };

  // What the upper subchunk leaves for the lower.
  struct Earlier {
    Floats keys;   // Decayed to the cut between the subchunks.
    Floats decay;  // Over the whole subchunk.
  };

  [[nodiscard]] __device__ Tile load_tile(int step, int subchunk) const {
    // Holding all runs' scales throughout would spill.
    const auto key_scales = scales_.in_subchunk(kKey, subchunk);
    const auto query_scales = scales_.in_subchunk(kQuery, subchunk);
    Tile tile{.keys = unpack(Vector<T>{load_fragment_a(tiles_.keys(step, subchunk))}),
              .queries = unpack(Vector<T>{load_fragment_a(tiles_.queries(step, subchunk))}),
              .decays = load_fragment_a_transposed(tiles_.written_keys(step, subchunk))};
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) {
      tile.keys[e] *= key_scales[e / 2 % 2];
      tile.queries[e] *= query_scales[e / 2 % 2];
    }
    return tile;
  }

  __device__ static Floats decay(const Tile& tile, const FragmentA& sums) {
    Floats factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      FragmentC exponents{};
      mma<Float16>(exponents, sums, {tile.decays[2 * half], tile.decays[2 * half + 1]});
#pragma unroll
      for (int e = 0; e < 4; ++e) factors[4 * half + e] = exp2_approx(exponents[e]);
    }
    return factors;
  }

  __device__ static Floats times(Floats values, const Floats& factors) {
#pragma unroll
    for (int e = 0; e < kVectorSize; ++e) values[e] *= factors[e];
    return values;
  }

  __device__ static FragmentA operand(const Floats& values) { return pack<T>(values).words; }

  // One product takes a run's keys above its queries, by the keys of the run `columns`.
  __device__ static void multiply_runs(FragmentC& sums, const FragmentA& keys,
                                       const FragmentA& queries, int rows, int columns) {
    mma<T>(sums, {keys[rows], queries[rows], keys[rows + 2], queries[rows + 2]},
           {keys[columns], keys[columns + 2]});
  }

  // Adds to the pairs of each run whose indices' XOR is `bits` bits wide: 0 for a token with
  // itself.
  __device__ void multiply_within_runs(const FragmentA& keys, const FragmentA& queries,
                                       int subchunk, int bits) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      FragmentC& kept = runs_[subchunk][run];
      FragmentC all = kept;
      multiply_runs(all, keys, queries, run, run);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int difference = lane_index() / 4 ^ (lane_index() % 4 * 2 + e % 2);
        if (bits == 0 ? difference == 0 : difference >> (bits - 1) == 1) kept[e] = all[e];
      }
    }
  }

  __device__ void multiply_within_subchunk(const Tile& tile, int subchunk) {
    multiply_within_runs(operand(tile.keys), operand(tile.queries), subchunk, 0);
#pragma unroll
    for (int level = 0; level < LevelSums::kLevels; ++level) {
      const Floats factors = decay(tile, sums_.to_cut(level));
      const FragmentA keys = operand(times(tile.keys, factors));
      const FragmentA queries = operand(times(tile.queries, factors));
      if (level < LevelSums::kLevels - 1) {
        multiply_within_runs(keys, queries, subchunk, level + 1);
      } else {
        multiply_runs(between_runs_[subchunk], keys, queries, 1, 0);
      }
    }
  }

  // Each channel's decay over a whole subchunk is that from the start to its last token.
  __device__ static Floats whole_subchunk(const Floats& from_start) {
    Floats whole;
#pragma unroll
    for (const int e : {0, 1, 4, 5})
      whole[e] = whole[e + 2] = from_lane(from_start[e + 2], kWarpSize - 4 + lane_index() % 4);
    return whole;
  }

  __device__ Earlier take_upper_subchunk(int step) {
    const Tile tile = load_tile(step, 0);
    multiply_within_subchunk(tile, 0);
    const Floats from_start = decay(tile, sums_.from_start());
    store_fragment_a(tiles_.keys(step, 0), operand(times(tile.keys, from_start)));
    store_fragment_a(tiles_.queries(step, 0), operand(times(tile.queries, from_start)));
    return {times(tile.keys, decay(tile, sums_.to_end())), whole_subchunk(from_start)};
  }

  // Also takes the level between the subchunks.
  __device__ void take_lower_subchunk(TokenProducts& products, int step, const Earlier& earlier) {
    const Tile tile = load_tile(step, 1);
    const Floats from_cut = decay(tile, sums_.from_start());
    const Floats keys = times(tile.keys, from_cut);
    const Floats queries = times(tile.queries, from_cut);
    const FragmentA columns = operand(earlier.keys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const FragmentB run{columns[half], columns[half + 2]};
      mma<T>(products.keys.below[half], operand(keys), run);
      mma<T>(products.queries.below[half], operand(queries), run);
    }
    store_fragment_a(tiles_.written_keys(step, 0),
                     operand(times(earlier.keys, whole_subchunk(from_cut))));
    store_fragment_a(tiles_.keys(step, 1), operand(times(keys, earlier.decay)));
    store_fragment_a(tiles_.queries(step, 1), operand(times(queries, earlier.decay)));
    store_fragment_a(tiles_.written_keys(step, 1),
                     operand(times(tile.keys, decay(tile, sums_.to_end()))));
    multiply_within_subchunk(tile, 1);
  }

  PanelTiles tiles_;
  const TokenScales<T>& scales_;
  LevelSums sums_;

  // Two products of keys, and then two of queries, as multiply_runs gives them.
  std::array<std::array<FragmentC, 2>, kSubchunks> runs_{};
  std::array<FragmentC, kSubchunks> between_runs_{};
};

}  // namespace onepass
