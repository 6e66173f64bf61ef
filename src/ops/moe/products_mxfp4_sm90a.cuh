// The consumers of the experts' kernel for MXFP4 weights.
//
// Hopper has no 4-bit products, and only wgmma's left operand can come from registers. So the
// product is transposed: a warp widens 32 rows of the weights, and multiplies them by all of the
// tile's routes. Its width is then the least of 32, 64 and 128 that holds those.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "device/mxfp4.cuh"
#include "device/mxfp4_scales.cuh"
#include "ops/moe/products_config_sm90a.cuh"

namespace onepass::by_expert {

template <typename T>
class Mxfp4Consumer {
 public:
  using Storage = SharedStorage<Float4Pair>;

  __device__ explicit Mxfp4Consumer(int warp) : warp_(warp) {}

  __device__ persistent::StageReader<Storage>& reader() { return reader_; }

  // A tile's routes come first, and then its padding.
  __device__ __forceinline__ void take(const Products& products, const WorkTile& tile,
                                       const std::array<int, kTileRows>& routes) {
    lane_ = late_lane_index();
    LaneRoutes own;
#pragma unroll
    for (int i = 0; i < kTileRows / kWarpSize; ++i) own[i] = routes[i * kWarpSize + lane_];
    if (uniform(own[1]) < 0) {
      multiply<32>(products, tile, own);
    } else if (uniform(own[2]) < 0) {
      multiply<64>(products, tile, own);
    } else {
      multiply<kTileRows>(products, tile, own);
    }
  }

 private:
  static constexpr int kRows = 4;    // Of the weights, in a lane: two in each of two products.
  static constexpr int kGroups = 4;  // Of 32 columns, in a stage.

  using LaneRoutes = std::array<int, kTileRows / kWarpSize>;  // Of places l, 32 + l and so on.
  using LaneRows = std::array<int, kRows>;

  template <int kRoutes>
  using Sums = std::array<Accumulator<kRoutes>, 2>;

  template <int kRoutes>
  __device__ __forceinline__ void multiply(const Products& products, const WorkTile& tile,
                                           const LaneRoutes& routes) {
    const Product& product = products.of(tile.work);
    const LaneRows rows = rows_for(tile.work);
    Sums<kRoutes> sums = main_loop<kRoutes>(product.k_blocks, rows, skews_of(product, tile, rows));
    if (product.has_bias()) add_biases<kRoutes>(product, tile, rows, sums);
    if (tile.work == Work::kGateUp) {
      store_swiglu<kRoutes>(products, tile.column_tile, sums, routes);
    } else {
      store_results<kRoutes>(products, tile.column_tile, sums, routes);
    }
  }

  // A lane takes adjacent rows, so that it can store its results as they are: four of the down
  // weights, or two of the gate and the same two of the up. Lanes take theirs in different orders,
  // which keeps their loads out of each other's banks.
  [[nodiscard]] __device__ int order(Work work) const {
    return lane_ / (work == Work::kDown ? 8 : 16);
  }

  [[nodiscard]] __device__ LaneRows rows_for(Work work) const {
    const int lane_group = 8 * warp_ + lane_ / 4;
    LaneRows rows;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows[i] = work == Work::kDown ? 4 * lane_group + (i ^ order(work))
                                    : i / 2 * kWeightBlock + 2 * lane_group + (i % 2 ^ order(work));
    }
    return rows;
  }

  __device__ static LaneRows skews_of(const Product& product, const WorkTile& tile,
                                      const LaneRows& rows) {
    LaneRows skews{};
    if (product.has_whole_scale_words) return skews;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      skews[i] = skew_of(product.row_scales(tile, rows[i] / kWeightBlock, rows[i] % kWeightBlock));
    return skews;
  }

  // ---- Main loop --------------------------------------------------------------------------------

  using Operands = std::array<std::array<FragmentA, 2>, 2>;  // [product][step]

  // A step's 16 columns are two words, and a lane needs the same byte of each.
  [[nodiscard]] __device__ Operands widen(const std::array<uint4, kRows>& codes,
                                          const std::array<uint32_t, kRows>& scales,
                                          int group) const {
    const uint32_t own_bytes = 0x40 + lane_ % 4 * 0x11;
    Operands operands;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Mxfp4Scale<T> scale(__dp4a(scales[i], 1U << 8 * group, 0U));
      const std::array steps{__byte_perm(codes[i].x, codes[i].y, own_bytes),
                             __byte_perm(codes[i].z, codes[i].w, own_bytes)};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint2 pairs = scale.dequantize(table_.biased(steps[step]));
        operands[i / 2][step][i % 2] = pairs.x;
        operands[i / 2][step][2 + i % 2] = pairs.y;
      }
    }
    return operands;
  }

  // Each group is widened while the one before it is multiplied.
  template <int kRoutes>
  __device__ __forceinline__ Sums<kRoutes> main_loop(int k_blocks, const LaneRows& rows,
                                                     const LaneRows& skews) {
    Sums<kRoutes> sums{};
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, reader_.advance()) {
      reader_.wait_for_operands();
      const Mxfp4Stage& stage = Storage::get().stages[reader_.slot()];
      std::array<uint32_t, kRows> scales;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        scales[i] = four_scales(Storage::get().scales[reader_.slot()][rows[i]], skews[i]);
      std::array<uint4, kRows> codes = load_codes(stage, rows, 0);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Operands operands = widen(codes, scales, group);
        if (group + 1 < kGroups) codes = load_codes(stage, rows, group + 1);
        issue_wgmmas<kRoutes>(sums, operands, stage, group);
        if (group + 1 < kGroups) wgmma_wait<1>();
      }
      const RemoteMbarrier empty = reader_.empty_barrier();
      wgmma_wait<0>(std::span(sums[0]), std::span(sums[1]));
      empty.arrive_if(lane_ < kCluster);
    }
    return sums;
  }

  __device__ static std::array<uint4, kRows> load_codes(const Mxfp4Stage& stage,
                                                        const LaneRows& rows, int group) {
    std::array<uint4, kRows> codes;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const uint32_t row = rows[i];
      const SharedAddress first =
          shared_address(&stage.weights) + (row * Mxfp4Stage::kRowBytes + row / 2 % 4 * 16);
      codes[i] = load_shared_words<uint4>(first ^ group * 16);
    }
    return codes;
  }

  template <int kRoutes>
  __device__ static void issue_wgmmas(Sums<kRoutes>& sums, const Operands& operands,
                                      const Mxfp4Stage& stage, int group) {
    const auto x = SharedTiles(shared_address(&stage.x))
                       .at<SumOver::kColumns>(group / 2 * kTileRows * kKBlockBytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma<T>(std::span(sums[i % 2]), operands[i % 2][i / 2], x, group % 2 * 2 + i / 2);
    wgmma_commit();
  }

  // ---- Epilogues --------------------------------------------------------------------------------
  //
  // A lane has the sums of two places in each eight. Its n-th place is called its column n.

  template <typename Value>
  __device__ Value of_column(const std::array<Value, kTileRows / kWarpSize>& by_place,
                             int n) const {
    return from_lane(by_place[n / 8], n / 2 % 4 * 8 + lane_ % 4 * 2 + n % 2);
  }

  template <size_t kTiles>
  __device__ static uint32_t rounded_rows(const std::array<FragmentC, kTiles>& sums, int n) {
    return pack_pair<T>(sums[n / 2][n % 2], sums[n / 2][2 + n % 2]);
  }

  template <int kRoutes>
  __device__ __forceinline__ static void add_biases(const Product& product, const WorkTile& tile,
                                                    const LaneRows& rows, Sums<kRoutes>& sums) {
    std::array<StoredFloat<T>, kRows> biases;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      biases[i] = product.load_bias<T>(tile, rows[i] / kWeightBlock, rows[i] % kWeightBlock);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float bias = biases[i].value(product.halves[0].bias_dtype);
#pragma unroll
      for (int n = 0; n < kRoutes / 4; ++n) sums[i / 2][n / 2][i % 2 * 2 + n % 2] += bias;
    }
  }

  template <int kRoutes>
  __device__ __forceinline__ void store_swiglu(const Products& products, int column_tile,
                                               const Sums<kRoutes>& sums,
                                               const LaneRoutes& routes) const {
    const int first_column = column_tile * kWeightBlock + 16 * warp_;
    if (first_column >= products.of(Work::kGateUp).rows) return;
    const int column = first_column + lane_ / 4 * 2;
    const uint32_t in_order = 0x3210 ^ order(Work::kGateUp) * 0x2222;
#pragma unroll
    for (int first = 0; first < kRoutes / 4; first += 4) {
      Vector<T> gate;
      Vector<T> up;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        gate.words[i] = rounded_rows(sums[0], first + i);
        up.words[i] = rounded_rows(sums[1], first + i);
      }
      const Vector<T> values = pack<T>(swiglu_in_float(gate, up, products.swiglu));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int route = of_column(routes, first + i);
        T* const row = products.activated.values.row<T, true>(route);
        if (route >= 0) store_words(row + column, __byte_perm(values.words[i], 0, in_order));
      }
    }
  }

  template <int kRoutes>
  __device__ __forceinline__ void store_results(const Products& products, int column_tile,
                                                Sums<kRoutes>& sums,
                                                const LaneRoutes& routes) const {
    const int first_column = column_tile * 2 * kWeightBlock + 32 * warp_;
    if (first_column >= products.slab.columns) return;
    if (products.weights_results) apply_weights<kRoutes>(products, sums, routes);
    const uint32_t shuffled = order(Work::kDown) * 0x2222;
    Rows results = products.slab.results;
    results.data = results.row<T, true>(0) + first_column + lane_ / 4 * 4;
#pragma unroll
    for (int n = 0; n < kRoutes / 4; ++n) {
      const int route = of_column(routes, n);
      const uint32_t low = rounded_rows(sums[0], n);
      const uint32_t high = rounded_rows(sums[1], n);
      const uint2 words{__byte_perm(low, high, 0x3210 ^ shuffled),
                        __byte_perm(low, high, 0x7654 ^ shuffled)};
      if (route >= 0) store_words(results.row<T, true>(route), words);
    }
  }

  template <int kRoutes>
  __device__ __forceinline__ void apply_weights(const Products& products, Sums<kRoutes>& sums,
                                                const LaneRoutes& routes) const {
    std::array<float, kTileRows / kWarpSize> weights;
#pragma unroll
    for (int i = 0; i < kRoutes / kWarpSize; ++i) weights[i] = products.result_weight(routes[i]);
#pragma unroll
    for (int n = 0; n < kRoutes / 4; ++n) {
      const float weight = of_column(weights, n);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float& sum = sums[i / 2][n / 2][i % 2 * 2 + n % 2];
        sum = weight * round_to<T>(sum);
      }
    }
  }

  int warp_;
  int lane_ = 0;
  Mxfp4Table table_;
  persistent::StageReader<Storage> reader_;
};

}  // namespace onepass::by_expert
