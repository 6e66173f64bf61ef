// The experts' kernel: the gate-up and the down product of routes that are sorted by expert.
//
// A persistent thread block multiplies a row tile by two of its expert's weight blocks. Rows are
// gathered from, and stored to, the places of their tokens or routes, so nothing is ever copied
// into the experts' order. Blocks form clusters of two, which share the weights by multicast where
// an expert has two row tiles. products_scheduler_sm90a.cuh says which tiles they take.
//
//   Warps 0-7   consumers: two warpgroups, which also run the epilogues
//   Warps 8-11  producers: each gathers 32 rows and their scales by cp.async, and helps with the
//               weights' scales. The last, which most often has no rows, loads the weights by TMA,
//               and in the first block it claims the tickets.
//
//   Barrier          Count       Arrives                                Waits
//   full[s]          128 + 1     each producer lane, after its copies;  consumers
//                                one of them again, with TMA's bytes
//   empty[s]         8 a block   each consumer warp of the cluster,     producers
//                                after its last wgmma on the stage
//   tickets.sent[s]  1           the claiming lane, with the number     producers
//   unfinished[t]    in global   each consumer warp, after its stores   producers that gather the
//                    memory      of the gate-up of t or its pair        down product's rows
//   cluster, first   all         once the mbarriers are initialised     all, before they use any
//   cluster, second  all         after the last tile                    all, before they exit
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/counters.cuh"
#include "device/launch.cuh"
#include "ops/moe/products_config_sm90a.cuh"
#include "ops/moe/products_mxfp4_sm90a.cuh"
#include "ops/moe/products_producer_sm90a.cuh"

namespace onepass::by_expert {
namespace {

using namespace persistent;

// ---- Consumers of 16-bit and FP8 weights --------------------------------------------------------

// Each warpgroup takes 64 rows, with the main loops of wide_tile_sm90a.cuh. One without rows skips
// its products, and one alone still multiplies faster than memory can deliver the weights.
template <typename T, typename Element>
class RowConsumer {
 public:
  using Storage = SharedStorage<Element>;

  __device__ explicit RowConsumer(int warp) : warp_(warp), consumer_(warp) {}

  __device__ StageReader<Storage>& reader() { return consumer_.reader(); }

  // A tile's routes come first, and then its padding.
  __device__ __forceinline__ void take(const Products& products, const WorkTile& tile,
                                       const std::array<int, kTileRows>& routes) {
    const Product& product = products.of(tile.work);
    const int k_blocks = product.k_blocks;
    const int own_route = routes[16 * warp_ + lane_index() % 16];
    if (uniform(routes[warp_ / kWarpgroupWarps * (kTileRows / 2)]) < 0) {
      reader().skip_tile(k_blocks);
      return;
    }
    // This ends the read before the stage's release.
    const bool has_rows = any_lane(own_route >= 0);
    TileSums sums = consumer_.main_loop(k_blocks);
    if (!has_rows) return;
    if (!kFp8 && product.has_bias()) add_biases(product, tile, sums);
    const auto row_of = [&](int row) { return from_lane(own_route, row); };
    if (tile.work == Work::kGateUp) {
      store_swiglu(products, tile.column_tile, sums, row_of);
    } else {
      store_results(products, tile.column_tile, sums, row_of);
    }
  }

 private:
  static constexpr bool kFp8 = std::is_same_v<Element, Float8>;

  // A lane loads the biases of the columns that are equal to it modulo 32.
  __device__ __forceinline__ static void add_biases(const Product& product, const WorkTile& tile,
                                                    TileSums& sums) {
    std::array<StoredFloat<T>, 2 * kWeightBlock / kWarpSize> biases;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      biases[i] = product.load_bias<T>(tile, i / 4, i % 4 * kWarpSize + lane_index());
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float own = biases[i / 4].value(product.halves[0].bias_dtype);
      FragmentC& fragment = sums[i / 16][i % 16];
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const float bias = from_lane(own, i % 4 * 8 + lane_index() % 4 * 2 + column);
        fragment[column] += bias;
        fragment[2 + column] += bias;
      }
    }
  }

  [[nodiscard]] __device__ SharedAddress staging() const {
    return shared_address(&Storage::get().staging[warp_]);
  }

  __device__ static FragmentA rounded_step(const Accumulator<kWeightBlock>& sums, int step) {
    return to_fragment_a<T>(sums[2 * step], sums[2 * step + 1]);
  }

  // Stores 128 columns in 16 bits, from `column` on, or 64 if only so many are `left`.
  // fragment(step) makes 16 of them.
  template <typename Fragment>
  __device__ __forceinline__ void store_block(const RowPointers& rows, int column, int left,
                                              Fragment fragment) const {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      if (!kFp8 && panel > 0 && left < kWeightBlock) break;
      Panel::Fragments fragments;
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[i] = fragment(4 * panel + i);
      store_panel(staging(), fragments, rows, 2 * column + panel * 128,
                  [&](std::byte* address, uint4 words) { store_words(address, words); });
    }
  }

  template <typename RowOf>
  __device__ static RowPointers pointers(const Rows& rows, int column, RowOf row_of) {
    return row_pointers(rows.row<T, true>(0) + column, rows.stride * int64_t{sizeof(T)}, row_of);
  }

  template <typename RowOf>
  __device__ __forceinline__ void store_swiglu(const Products& products, int column_tile,
                                               const TileSums& sums, RowOf row_of) const {
    const RowOutput& out = products.activated;
    if constexpr (kFp8) {
      store_quantized_swiglu<T, false>(sums, products.swiglu, staging(), out, column_tile, row_of);
    } else {
      const int first_column = column_tile * kWeightBlock;
      const RowPointers rows = pointers(out.values, first_column, row_of);
      store_block(rows, 0, products.of(Work::kGateUp).rows - first_column, [&](int step) {
        const Vector<T> gate{rounded_step(sums[0], step)};
        const Vector<T> up{rounded_step(sums[1], step)};
        return pack<T>(swiglu_in_float(gate, up, products.swiglu)).words;
      });
    }
  }

  template <typename RowOf>
  __device__ __forceinline__ void store_results(const Products& products, int column_tile,
                                                TileSums& sums, RowOf row_of) const {
    if (products.weights_results) {
      const std::array weights{products.result_weight(row_of(lane_index() / 4)),
                               products.result_weight(row_of(8 + lane_index() / 4))};
#pragma unroll
      for (int e = 0; e < kWeightBlock; ++e) {
        float& sum = sums[e / 64][e / 4 % 16][e % 4];
        sum = weights[e / 2 % 2] * round_to<T>(sum);
      }
    }
    const int first_column = 2 * column_tile * kWeightBlock;
    const RowPointers rows = pointers(products.slab.results, first_column, row_of);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int left = products.slab.columns - first_column - half * kWeightBlock;
      if (left <= 0) break;
      store_block(rows, half * kWeightBlock, left,
                  [&](int step) { return rounded_step(sums[half], step); });
    }
  }

  int warp_;
  Consumer<Storage, Element> consumer_;
};

// ---- Kernel -------------------------------------------------------------------------------------

// A ticket does not say which of a pair's row tiles a block will get, so both counters cover both.
__device__ void finish_gate_up(const SortedRoutes& sorted, const WorkTile& tile) {
  const int to_other = 1 - 2 * cluster_rank();
  __syncwarp();
  if (lane_index() < (tile.is_paired() ? 2 : 1))
    count_down(sorted.unfinished + tile.row_tile + lane_index() * to_other);
  __syncwarp();  // Or the compiler takes the whole loop over the tiles to diverge.
}

// The shuffles let the compiler keep the main loop's state in uniform registers.
__device__ WorkTile read_tile(const WorkTile& stored) {
  auto words = std::bit_cast<std::array<int, 4>>(load_shared_words<uint4>(shared_address(&stored)));
#pragma unroll
  for (int& word : words) word = uniform(word);
  return std::bit_cast<WorkTile>(words);
}

template <typename T, typename Element>
__device__ __forceinline__ void consume(const Products& products, int warp) {
  const auto& storage = SharedStorage<Element>::get();
  std::conditional_t<kIsMxfp4<Element>, Mxfp4Consumer<T>, RowConsumer<T, Element>> consumer(warp);
#pragma unroll 1
  for (;;) {
    const int slot = consumer.reader().wait_for_tile();
    const WorkTile tile = read_tile(storage.tiles[slot]);
    if (tile.work == Work::kNone) return;
    if (tile.is_idle) {
      consumer.reader().skip_tile(products.of(tile.work).k_blocks);
      continue;
    }
    consumer.take(products, tile, storage.routes[slot]);
    if (tile.work == Work::kGateUp) finish_gate_up(products.sorted, tile);
  }
}

template <typename T, typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    moe_products(const __grid_constant__ Products products) {
  if (warp_index() == 1 && lane_index() < 4)
    prefetch_tensor_map(products.maps[lane_index() / 2][lane_index() % 2]);
  set_up_barriers([] {
    const auto& storage = SharedStorage<Element>::get();
    initialize_pipeline(storage.full, kWarpgroupSize + 1);
    initialize_pipeline(storage.empty, kCluster * kConsumerWarps);
    initialize_pipeline(storage.tickets.sent, 1);
  });
  publish_to_cluster();
  follow_previous_launch();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers_to<224>();
    consume<T, Element>(products, warp);
  } else {
    shrink_registers_to<56>();
    Producer<Element>(products, warp - kConsumerWarps).run();
  }
  sync_cluster();
}

// TMA takes the weights as 16-bit elements.
CUtensorMap map_of(const Product& product, int half, const MoeShape& shape) {
  const auto& [data, strides] = product.halves.at(half).rows;
  const auto elements = [&](int count) { return static_cast<int>(shape.weight_bytes(count) / 2); };
  return make_tensor_map({data, {0, strides[0], strides[1]}},
                         {1, shape.experts, product.rows, elements(product.columns)},
                         {.rows = kWeightBlock, .channels = elements(shape.k_block_columns())});
}

bool has_whole_scale_words(const ExpertWeights& weights, int columns) {
  const auto& [data, strides] = weights.scales;
  return reinterpret_cast<uintptr_t>(data) % 4 == 0 && strides[0] % 4 == 0 && strides[1] % 4 == 0 &&
         columns / kMxfp4GroupSize % 4 == 0;
}

}  // namespace

void products_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
                   const ChunkRows& rows, const Slab& slab, const Launch& planned, void* stream) {
  const MoeShape& shape = params.shape;
  // The gate's scales start with a word, and have the strides of the up's.
  const Product gate_up{.x = rows.x,
                        .first_row = rows.first_token,
                        .routes_per_row = params.routing.top_k,
                        .halves = {params.gate, params.up},
                        .rows = shape.width,
                        .columns = shape.hidden,
                        .column_tiles = slab.index == 0 ? weight_blocks(shape.width) : 0,
                        .k_blocks = shape.k_blocks(shape.hidden),
                        .has_whole_scale_words = has_whole_scale_words(params.up, shape.hidden),
                        .first_block = 0,
                        .tile_stride = 1,
                        .half_stride = 0};
  const Product down{.x = rows.activated,
                     .first_row = 0,
                     .routes_per_row = Divisor(1),
                     .halves = {params.down, params.down},
                     .rows = shape.hidden,
                     .columns = shape.width,
                     .column_tiles = ceil_div(slab.columns, 2 * kWeightBlock),
                     .k_blocks = shape.k_blocks(shape.width),
                     .has_whole_scale_words = has_whole_scale_words(params.down, shape.width),
                     .first_block = slab.first_column / kWeightBlock,
                     .tile_stride = 2,
                     .half_stride = 1};
  const CUtensorMap down_map = map_of(down, 0, shape);
  const Products products{
      .maps = {{{map_of(gate_up, 0, shape), map_of(gate_up, 1, shape)}, {down_map, down_map}}},
      .each = {gate_up, down},
      .sorted = sorted,
      .order = TicketOrder(gate_up.column_tiles, down.column_tiles),
      .swiglu = params.swiglu,
      .activated = rows.activated_out,
      .slab = slab,
      .routing = params.routing,
      .first_token = chunk.first_token,
      .weights_results = shape.is_grouped && params.routing.weights};
  with_expert_types(params, [&]<typename T, typename Element>() {
    launch<moe_products<T, Element>>(planned, stream, products);
  });
}

}  // namespace onepass::by_expert
