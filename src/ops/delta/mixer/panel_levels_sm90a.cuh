// Does the work of panel_decay_sm90a.cuh for decays of any strength, with no factor above 1.
//
// Halve a chunk, and its halves, down to single tokens. Two tokens are first parted at one of those
// *levels*, and the decay between them is that from the earlier one to the cut times that from the
// cut to the later one. So each level scales every token by its decay to or from its cut, and keeps
// the products of the pairs that it parts. That takes four times the exponentials.
#pragma once

#include <array>

#include "ops/delta/mixer/panel_decay_sm90a.cuh"

namespace onepass {

// The left operands whose products with a block of stored decays are each token's exponent.
class LevelSums {
 public:
  static constexpr int kLevels = 4;  // Within a block.

  __device__ LevelSums()
      : all_(weights([](int, int) { return true; })),
        prefix_(weights([](int token, int other) { return other <= token; })),
        suffix_(weights([](int token, int other) { return other > token; })) {
#pragma unroll
    for (int level = 0; level < kLevels - 1; ++level) {
      within_run_[level] = weights([level](int token, int other) {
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
  __device__ static uint32_t weights(Includes includes) {
    const int lane = late_lane_index();
    const auto weight = [&](int e) {
      return includes(lane / 4, lane % 4 * 2 + e) ? 1 / kDecayScale : 0;
    };
    return pack_pair<Float16>(weight(0), weight(1));
  }

  uint32_t all_;
  uint32_t prefix_;
  uint32_t suffix_;
  std::array<uint32_t, kLevels - 1> within_run_;
};

template <typename T>
class PanelLevels {
 public:
  __device__ PanelLevels(const ChunkFactors& factors, int panel, const TokenScales<T>& scales)
      : tiles_(factors, panel), scales_(scales) {}

  __device__ TokenProducts apply() {
    TokenProducts products;
#pragma unroll 1
    for (int step = 0; step < kPanelSteps; ++step) {
      take_lower_block(products, step, take_upper_block(step));
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto assemble = [&](int e) -> Block {
        const auto& [top, bottom] = runs_[block];
        const FragmentC& between = between_runs_[block];
        return {
            {{top[e], top[e + 1], between[e], between[e + 1]}, {0, 0, bottom[e], bottom[e + 1]}}};
      };
      products.keys.diagonal[block] = assemble(0);
      products.queries.diagonal[block] = assemble(2);
    }
    return products;
  }

 private:
  struct Tile {
    Floats keys;
    Floats queries;
    FragmentA decays;
  };

  // What the upper block leaves for the lower.
  struct Earlier {
    Floats keys;   // Decayed to the cut between the blocks.
    Floats decay;  // Over the whole block.
  };

  [[nodiscard]] __device__ Tile load_tile(int step, int block) const {
    // Holding all runs' scales throughout would spill.
    const auto key_scales = scales_.in_block(kKey, block);
    const auto query_scales = scales_.in_block(kQuery, block);
    Tile tile{.keys = unpack(Vector<T>{load_fragment_a(tiles_.keys(step, block))}),
              .queries = unpack(Vector<T>{load_fragment_a(tiles_.queries(step, block))}),
              .decays = load_fragment_a_transposed(tiles_.written_keys(step, block))};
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

  // Adds to the pairs of each run whose places differ in `bits` bits: 0 for a token with itself.
  __device__ void multiply_within_runs(const FragmentA& keys, const FragmentA& queries, int block,
                                       int bits) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      FragmentC& kept = runs_[block][run];
      FragmentC all = kept;
      multiply_runs(all, keys, queries, run, run);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int difference = lane_index() / 4 ^ (lane_index() % 4 * 2 + e % 2);
        if (bits == 0 ? difference == 0 : difference >> (bits - 1) == 1) kept[e] = all[e];
      }
    }
  }

  __device__ void multiply_within_block(const Tile& tile, int block) {
    multiply_within_runs(operand(tile.keys), operand(tile.queries), block, 0);
#pragma unroll
    for (int level = 0; level < LevelSums::kLevels; ++level) {
      const Floats factors = decay(tile, sums_.to_cut(level));
      const FragmentA keys = operand(times(tile.keys, factors));
      const FragmentA queries = operand(times(tile.queries, factors));
      if (level < LevelSums::kLevels - 1) {
        multiply_within_runs(keys, queries, block, level + 1);
      } else {
        multiply_runs(between_runs_[block], keys, queries, 1, 0);
      }
    }
  }

  // Each channel's decay over a whole block is that from the start to its last token.
  __device__ static Floats whole_block(const Floats& from_start) {
    Floats whole;
#pragma unroll
    for (const int e : {0, 1, 4, 5})
      whole[e] = whole[e + 2] = from_lane(from_start[e + 2], kWarpSize - 4 + lane_index() % 4);
    return whole;
  }

  __device__ Earlier take_upper_block(int step) {
    const Tile tile = load_tile(step, 0);
    multiply_within_block(tile, 0);
    const Floats from_start = decay(tile, sums_.from_start());
    store_fragment_a(tiles_.keys(step, 0), operand(times(tile.keys, from_start)));
    store_fragment_a(tiles_.queries(step, 0), operand(times(tile.queries, from_start)));
    return {times(tile.keys, decay(tile, sums_.to_end())), whole_block(from_start)};
  }

  // Also takes the level between the blocks.
  __device__ void take_lower_block(TokenProducts& products, int step, const Earlier& earlier) {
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
                     operand(times(earlier.keys, whole_block(from_cut))));
    store_fragment_a(tiles_.keys(step, 1), operand(times(keys, earlier.decay)));
    store_fragment_a(tiles_.queries(step, 1), operand(times(queries, earlier.decay)));
    store_fragment_a(tiles_.written_keys(step, 1),
                     operand(times(tile.keys, decay(tile, sums_.to_end()))));
    multiply_within_block(tile, 1);
  }

  PanelTiles tiles_;
  const TokenScales<T>& scales_;
  LevelSums sums_;

  // Two products of keys, and then two of queries, as multiply_runs gives them.
  std::array<std::array<FragmentC, 2>, kBlocks> runs_{};
  std::array<FragmentC, kBlocks> between_runs_{};
};

}  // namespace onepass
