// The grouped GEMM: the gate-up or the down product of routes that are sorted by expert.
//
// A persistent thread block multiplies a row tile by two of its expert's weight blocks, with the
// consumers of wide_tile_sm90a.cuh. Rows are gathered from, and stored to, the places of their
// tokens or routes, so nothing is ever copied into the experts' order. A warpgroup without rows
// skips its products, and one alone still multiplies faster than memory can deliver the weights.
//
//   Warps 0-7   consumers: two warpgroups with 64 rows each, which also run the epilogue
//   Warps 8-11  producers: each gathers 32 rows and their scales, by cp.async. The first two also
//               copy the weights' scales. The last, which most often has no rows, loads the weights
//               by TMA.
//
//   Barrier   Count    Arrives                                    Waits
//   full[s]   128 + 1  each producer lane, after its copies;      consumers
//                      one of them again, with TMA's bytes
//   empty[s]  8        each consumer warp, after its last wgmma   producers
//
// One __syncthreads publishes the barriers. The down product loads its first weights before it
// waits for the previous kernel, while that one's last blocks still run.
#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "ops/matmul/wide_tile_sm90a.cuh"
#include "ops/moe/moe_plan.h"

namespace onepass::by_expert {
namespace {

using namespace persistent;

constexpr int kWarpgroupRows = kTileRows / 2;

// ---- Shared memory and work ---------------------------------------------------------------------

struct SharedStorage {
  static constexpr int kStages = by_expert::kStages;
  static constexpr bool kGathersRows = true;

  std::array<Stage, kStages> stages;
  std::array<Panel, kConsumerWarps> staging;
  std::array<StageScales, kStages> scales;
  std::array<std::array<int, kTileRows>, kStages> routes;  // In a tile's first stage.
  std::array<uint64_t, kStages> full;
  std::array<uint64_t, kStages> empty;

  __device__ static SharedStorage& get() { return *dynamic_shared<SharedStorage>(); }
};

static_assert(sizeof(SharedStorage) == kSharedBytes);

struct Product {
  SortedRoutes sorted;
  MatmulOperand x;
  Divisor routes_per_row;  // Of x: k for tokens, and 1 for activations.
  ExpertWeights weights;
  Divisor column_tiles;
  int k_blocks;

  // The halves of column tile c are the weight blocks first_block + c * tile_stride, and
  // half_stride after that. The last tile's second half may lie past last_block.
  int first_block;
  int tile_stride;
  int half_stride;
  int last_block;

  [[nodiscard]] __device__ int weight_block(int column_tile, int half) const {
    return first_block + column_tile * tile_stride + half * half_stride;
  }

  // Blocks take the tiles in turn, so those that share an expert's weights run side by side. This
  // calls body(row tile, column tile, look_up(row tile)), and looks up one tile ahead.
  template <typename LookUp, typename Body>
  __device__ __forceinline__ void for_each_tile(LookUp look_up, Body body) const {
    const int tiles = __ldcg(sorted.tile_count) * column_tiles.value();
    const auto ahead = [&](int index) {
      return look_up(column_tiles.divide(min(index, tiles - 1)).quotient);
    };
    const auto grid = static_cast<int>(gridDim.x);
    if (block_index() >= tiles) return;
    auto next = ahead(block_index());
#pragma unroll 1
    for (int index = block_index(); index < tiles; index += grid) {
      const auto found = next;
      next = ahead(index + grid);
      const auto [row_tile, column_tile] = column_tiles.divide(index);
      body(row_tile, column_tile, found);
    }
  }

  [[nodiscard]] __device__ RowTile tile(int index) const {
    return std::bit_cast<RowTile>(__ldcg(reinterpret_cast<const int2*>(sorted.tiles + index)));
  }
};

// ---- Producers ----------------------------------------------------------------------------------

// One warp's rows of a tile. A place without a route holds the warp's first row or stale bytes,
// which reach only results that are never stored.
//
// A copy holds its address registers until shared memory has time for it between the wgmmas, and
// copies that share those wait for each other. So addresses are made for a *run* of K blocks, which
// obliges the compiler to keep each in registers of its own.
class RowGather {
 public:
  static constexpr int kRowsAtOnce = kWarpSize / 8;
  static constexpr int kRunBlocks = 2;

  // Lane l has the route of the warp's place l.
  __device__ RowGather(const Product& product, int route)
      : x_(product.x), has_rows_(any_lane(route >= 0)) {
    const int first_route = max(uniform(route), 0);
    own_row_ = product.routes_per_row.divide(route >= 0 ? route : first_route).quotient;
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      rows_[i] = from_lane(own_row_, i * kRowsAtOnce + lane_index() / 8);
  }

  __device__ void start_run(int k_block) {
    const uint64_t first =
        opaque(std::bit_cast<uint64_t>(x_.data) + k_block * kKBlockBytes + lane_index() % 8 * 16);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources_[i] = opaque(first + rows_[i] * x_.pitch);
    scales_ = x_.scales.row<const float, true>(own_row_) + k_block;
  }

  // Eight lanes copy each row. The swizzle repeats after eight rows.
  __device__ void copy_rows(const std::array<SharedAddress, 2>& destinations, int in_run) const {
    if (!has_rows_) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_async(destinations[i % 2] + i / 2 * 8 * kKBlockBytes,
                 std::bit_cast<const std::byte*>(sources_[i]) + in_run * kKBlockBytes);
    }
  }

  __device__ void copy_scale(SharedAddress destination, int in_run) const {
    if (has_rows_) copy_word_async(destination, scales_ + in_run);
  }

 private:
  static constexpr int kCopies = kWarpSize / kRowsAtOnce;

  const MatmulOperand& x_;
  bool has_rows_;
  int own_row_;
  std::array<uint32_t, kCopies> rows_;
  std::array<uint64_t, kCopies> sources_;
  const float* scales_ = nullptr;
};

template <bool kScaled>
class Producer {
 public:
  __device__ Producer(const Product& product, const CUtensorMap& map, int warp)
      : product_(product), map_(map), warp_(warp), place_(opaque(warp * kWarpSize + lane_index())) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = warp * kWarpSize + i * RowGather::kRowsAtOnce + lane_index() / 8;
      row_offsets_[i] =
          opaque(static_cast<int>(swizzled_offset<kTileRows>(place, lane_index() % 8 * 8)));
    }
  }

  // The weights depend only on the sort, so the first stages' can load ahead of their rows.
  __device__ void load_first_weights() {
    early_stages_ = kStages;
    if (warp_ != kWeightWarp || !elect_one()) return;
    const int row_tiles = __ldcg(product_.sorted.tile_count);
    for (int slot = 0; slot < kStages; ++slot) {
      const int index = block_index() + slot / product_.k_blocks * static_cast<int>(gridDim.x);
      const auto [row_tile, column_tile] = product_.column_tiles.divide(index);
      if (row_tile >= row_tiles) return;
      load_weights(product_.tile(row_tile), column_tile, slot % product_.k_blocks, slot);
    }
  }

  __device__ __forceinline__ void run() {
    const auto look_up = [&](int row_tile) {
      return std::pair(product_.tile(row_tile), __ldcg(own_route(row_tile)));
    };
    product_.for_each_tile(look_up, [&](int row_tile, int column_tile, const auto& found) {
      load_tile(found.first, column_tile, own_route(row_tile), RowGather(product_, found.second));
    });
    wait_for_all_copies();
  }

 private:
  static constexpr int kWeightWarp = kWarpgroupWarps - 1;

  [[nodiscard]] __device__ const int* own_route(int row_tile) const {
    return product_.sorted.routes + row_tile * kTileRows + place_;
  }

  __device__ __forceinline__ void load_tile(RowTile tile, int column_tile, const int* route,
                                            RowGather gather) {
    SharedStorage& storage = SharedStorage::get();
#pragma unroll 1
    for (int first = 0; first < product_.k_blocks; first += RowGather::kRunBlocks) {
      gather.start_run(first);
#pragma unroll
      for (int i = 0; i < RowGather::kRunBlocks; ++i, state_.advance()) {
        if (i > 0 && first + i >= product_.k_blocks) break;
        PipelineBarriers(storage.empty).wait_for_previous(state_);
        const int slot = state_.slot();
        if (early_stages_ > 0) {
          --early_stages_;
        } else if (warp_ == kWeightWarp && elect_one()) {
          load_weights(tile, column_tile, first + i, slot);
        }
        const SharedAddress rows = shared_address(&storage.stages[slot].x);
        gather.copy_rows({rows + row_offsets_[0], rows + row_offsets_[1]}, i);
        if constexpr (kScaled)
          gather.copy_scale(shared_address(&storage.scales[slot].tokens[place_]), i);
        if (first + i == 0) copy_word_async(shared_address(&storage.routes[slot][place_]), route);
        if (kScaled && warp_ < 2) copy_weight_scale(tile, column_tile, first + i);
        PipelineBarriers(storage.full)[slot].arrive_after_copies();
      }
    }
  }

  // Each of the first two warps serves one half.
  __device__ void copy_weight_scale(RowTile tile, int column_tile, int k_block) const {
    const int block = min(product_.weight_block(column_tile, warp_), product_.last_block);
    if (!elect_one()) return;
    copy_word_async(shared_address(&SharedStorage::get().scales[state_.slot()].weights[warp_]),
                    product_.weights.scale(tile.expert, block, k_block));
  }

  __device__ void load_weights(RowTile tile, int column_tile, int k_block, int slot) const {
    SharedStorage& storage = SharedStorage::get();
    const L2Policy policy = tile.is_experts_only != 0 ? L2Policy::kEvictFirst : L2Policy::kNormal;
    const Mbarrier full = PipelineBarriers(storage.full)[slot];
    full.arrive_expecting(2 * kWeightTileBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = product_.weight_block(column_tile, half) * kWeightBlock;
      tma_load(shared_address(&storage.stages[slot].weights[half]), map_,
               {0, tile.expert, row, k_block * kPanelChannels}, full, policy);
    }
  }

  const Product& product_;
  const CUtensorMap& map_;
  int warp_;
  int place_;
  int early_stages_ = 0;  // Whose weights are already on their way.
  std::array<int, 2> row_offsets_;
  PipelineState state_{kStages, 0, 1};
};

// ---- Epilogues ----------------------------------------------------------------------------------
//
// Each stores a warp's sums to the rows of their routes.

// Stores 128 columns in 16 bits, from `column` on. fragment(step) makes 16 of them.
template <typename Fragment>
__device__ __forceinline__ void store_block(SharedAddress staging, const RowPointers& rows,
                                            int column, Fragment fragment) {
#pragma unroll
  for (int panel = 0; panel < 2; ++panel) {
    Panel::Fragments fragments;
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[i] = fragment(4 * panel + i);
    store_panel(staging, fragments, rows, 2 * column + panel * 128,
                [](uint4 words) { return words; });
  }
}

template <typename T>
__device__ FragmentA rounded_step(const Accumulator<kWeightBlock>& sums, int step) {
  return to_fragment_a<T>(sums[2 * step], sums[2 * step + 1]);
}

template <typename T, typename Element>
struct GateUpEpilogue {
  static constexpr bool kFollowsSort = true;

  SwigluSteps steps;
  RowOutput out;

  template <typename RowOf>
  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int column_tile, RowOf row_of) const {
    if constexpr (std::is_same_v<Element, Float8>) {
      store_quantized_swiglu<T, false>(sums, steps, staging, out, column_tile, row_of);
    } else {
      const RowPointers rows = row_pointers(out.values.row<T, true>(0) + column_tile * kWeightBlock,
                                            out.values.stride * int64_t{sizeof(T)}, row_of);
      store_block(staging, rows, 0, [&](int step) {
        const Vector<T> gate{rounded_step<T>(sums[0], step)};
        const Vector<T> up{rounded_step<T>(sums[1], step)};
        return pack<T>(swiglu_in_float(gate, up, steps)).words;
      });
    }
  }
};

template <typename T>
struct DownEpilogue {
  static constexpr bool kFollowsSort = false;

  Slab slab;

  template <typename RowOf>
  __device__ __forceinline__ void store(const TileSums& sums, SharedAddress staging,
                                        int column_tile, RowOf row_of) const {
    const int first_column = 2 * column_tile * kWeightBlock;
    const RowPointers rows = row_pointers(static_cast<T*>(slab.results) + first_column,
                                          slab.columns * int64_t{sizeof(T)}, row_of);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_column + half * kWeightBlock >= slab.columns) break;
      store_block(staging, rows, half * kWeightBlock,
                  [&](int step) { return rounded_step<T>(sums[half], step); });
    }
  }
};

// ---- Consumers ----------------------------------------------------------------------------------

template <typename Element, typename Epilogue>
__device__ __forceinline__ void consume(const Product& product, const Epilogue& epilogue,
                                        int warp) {
  SharedStorage& storage = SharedStorage::get();
  Consumer<SharedStorage, Element> consumer(warp);
  const auto nothing = [](int /*row_tile*/) { return 0; };
  product.for_each_tile(nothing, [&](int /*row_tile*/, int column_tile, int /*nothing*/) {
    // A tile's routes come first, and then its padding.
    const auto& routes = storage.routes[consumer.wait_for_tile()];
    const int own_route = routes[16 * warp + lane_index() % 16];
    if (uniform(routes[warp / kWarpgroupWarps * kWarpgroupRows]) < 0) {
      consumer.skip_tile(product.k_blocks);
      return;
    }
    const bool has_rows =
        any_lane(own_route >= 0);  // This ends the read before the stage's release.
    const TileSums sums = consumer.main_loop(product.k_blocks);
    if (!has_rows) return;
    epilogue.store(sums, shared_address(&storage.staging[warp]), column_tile,
                   [&](int row) { return from_lane(own_route, row); });
  });
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename Element, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    moe_grouped(const __grid_constant__ Product product, const __grid_constant__ CUtensorMap map,
                const __grid_constant__ Epilogue epilogue) {
  if (thread_index() == kWarpSize) prefetch_tensor_map(map);
  set_up_barriers([] {
    initialize_pipeline(SharedStorage::get().full, kWarpgroupSize + 1);
    initialize_pipeline(SharedStorage::get().empty, kConsumerWarps);
  });
  __syncthreads();
  if constexpr (Epilogue::kFollowsSort) follow_previous_launch();

  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    grow_registers_to<224>();
    consume<Element>(product, epilogue, warp);
  } else {
    shrink_registers_to<56>();
    Producer<std::is_same_v<Element, Float8>> producer(product, map, warp - kConsumerWarps);
    if constexpr (!Epilogue::kFollowsSort) {
      producer.load_first_weights();
      follow_previous_launch();
    }
    producer.run();
  }
}

// TMA takes FP8 values two at a time, as 16-bit elements.
CUtensorMap map_of(const ExpertWeights& weights, const MoeShape& shape, int rows, int k) {
  const auto& [data, strides] = weights.rows;
  return make_tensor_map({data, {0, strides[0], strides[1]}},
                         {1, shape.experts, rows, shape.is_fp8 ? k / 2 : k}, kWeightBlock);
}

// Calls body<T, the type of the weights>().
template <typename Body>
void with_types(const MoeParams& params, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    params.shape.is_fp8 ? body.template operator()<T, Float8>() : body.template operator()<T, T>();
  });
}

}  // namespace

void gate_up_cuda(const MoeParams& params, const SortedRoutes& sorted, const MatmulOperand& x,
                  const RowOutput& activated, const Launch& planned, void* stream) {
  const MoeShape& shape = params.shape;
  const int blocks = shape.width / kWeightBlock;
  const Product product{.sorted = sorted,
                        .x = x,
                        .routes_per_row = params.routing.top_k,
                        .weights = params.gate_up,
                        .column_tiles = Divisor(blocks),
                        .k_blocks = shape.hidden / kKBlockBytes * shape.weight_bytes(),
                        .first_block = 0,
                        .tile_stride = 1,
                        .half_stride = blocks,
                        .last_block = 2 * blocks - 1};
  const CUtensorMap map = map_of(params.gate_up, shape, 2 * shape.width, shape.hidden);
  with_types(params, [&]<typename T, typename Element>() {
    using Epilogue = GateUpEpilogue<T, Element>;
    launch<moe_grouped<Element, Epilogue>>(planned, stream, product, map,
                                           Epilogue{params.swiglu, activated});
  });
}

void down_cuda(const MoeParams& params, const SortedRoutes& sorted, const MatmulOperand& activated,
               const Slab& slab, const Launch& planned, void* stream) {
  const MoeShape& shape = params.shape;
  const Product product{.sorted = sorted,
                        .x = activated,
                        .routes_per_row = Divisor(1),
                        .weights = params.down,
                        .column_tiles = Divisor(ceil_div(slab.columns, 2 * kWeightBlock)),
                        .k_blocks = shape.width / kKBlockBytes * shape.weight_bytes(),
                        .first_block = slab.first_column / kWeightBlock,
                        .tile_stride = 2,
                        .half_stride = 1,
                        .last_block = shape.hidden / kWeightBlock - 1};
  const CUtensorMap map = map_of(params.down, shape, shape.hidden, shape.width);
  with_types(params, [&]<typename T, typename Element>() {
    launch<moe_grouped<Element, DownEpilogue<T>>>(planned, stream, product, map,
                                                  DownEpilogue<T>{slab});
  });
}

}  // namespace onepass::by_expert
