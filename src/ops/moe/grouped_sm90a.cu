// The grouped GEMM: the gate-up or the down product of routes that are sorted by expert.
//
// A persistent thread block multiplies a row tile by two of its expert's weight blocks, with the
// consumers of wide_tile_sm90a.cuh. Rows are gathered from, and stored to, the places of their
// tokens or routes, so nothing is ever copied into the experts' order. A warpgroup without rows
// skips its products, and one alone still multiplies faster than memory can deliver the weights.
//
//   Warps 0-7  consumers: two warpgroups with 64 rows each, which also run the epilogue
//   Warps 8-9  row producers: each gathers a warpgroup's rows and their scales, by cp.async
//   Warp 10    weight producer: one lane issues TMA loads
//   Warp 11    relay: one lane fences the gathered rows for wgmma. In a consumer, that fence would
//              also wait for the last tile's stores.
//
//   Barrier      Count  Arrives                                      Waits
//   gathered[s]  64     each row producer's lane, after its copies   relay
//   full[s]      2      relay; weight producer, with TMA's bytes     consumers
//   empty[s]     8      each consumer warp, after its last wgmma     row and weight producers
//
// One __syncthreads publishes the barriers.
// In the down product only the row producers wait for the previous kernel, so the first weights
// load while that one's last blocks still run.
#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>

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

  std::array<Stage, kStages> stages;
  std::array<Panel, kConsumerWarps> staging;
  std::array<StageScales, kStages> scales;
  std::array<std::array<int, kTileRows>, kStages> routes;  // In a tile's first stage.
  std::array<uint64_t, kStages> gathered;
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

  template <typename Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    for_each_tile([](int /*row_tile*/) { return 0; },
                  [&](int /*row_tile*/, int column_tile, int /*found*/) { body(column_tile); });
  }

  [[nodiscard]] __device__ RowTile tile(int index) const {
    return std::bit_cast<RowTile>(__ldcg(reinterpret_cast<const int2*>(sorted.tiles + index)));
  }
};

// ---- Producers ----------------------------------------------------------------------------------

__device__ void produce_weights(const Product& product, const CUtensorMap& map) {
  SharedStorage& storage = SharedStorage::get();
  PipelineState state(kStages, 0, 1);
  const auto look_up = [&](int row_tile) { return product.tile(row_tile); };
  product.for_each_tile(look_up, [&](int /*row_tile*/, int column_tile, RowTile tile) {
    const L2Policy policy = tile.is_experts_only != 0 ? L2Policy::kEvictFirst : L2Policy::kNormal;
#pragma unroll 1
    for (int k_block = 0; k_block < product.k_blocks; ++k_block, state.advance()) {
      PipelineBarriers(storage.empty).wait_for_previous(state);
      const Mbarrier full = PipelineBarriers(storage.full)[state.slot()];
      full.arrive_expecting(2 * kWeightTileBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = product.weight_block(column_tile, half) * kWeightBlock;
        tma_load(shared_address(&storage.stages[state.slot()].weights[half]), map,
                 {0, tile.expert, row, k_block * kPanelChannels}, full, policy);
      }
    }
  });
}

// One warp's rows of a tile. A place without a route holds zeros or stale bytes, which reach only
// results that are never stored.
//
// The warp has about 1000 cycles for a stage, so a copy costs no more than one wide multiply-add.
class RowGather {
 public:
  struct Found {
    int expert;
    std::array<int, 2> routes;  // Of places lane and lane + 32.
  };

  __device__ RowGather(const Product& product, int warp, const Found& found)
      : x_(product.x), first_place_(warp * kWarpgroupRows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int route = found.routes[i];
      scale_rows_[i] = product.routes_per_row.divide(max(route, 0)).quotient;
      count_ += __popc(ballot(route >= 0));
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int first = i * kRowsAtOnce;
      rows_[i] = from_lane(scale_rows_[first / kWarpSize], first % kWarpSize + lane_index() / 8);
    }
  }

  // Eight lanes copy each row. The swizzle repeats after eight rows.
  __device__ void copy_rows(const Stage& stage, int k_block) const {
    constexpr int kBatch = 4;
    const int vector = lane_index() % 8;
    const auto* source =
        static_cast<const std::byte*>(x_.data) + k_block * kKBlockBytes + vector * 16;
    const auto destination = [&](int copy) {
      const int place = first_place_ + copy % 2 * kRowsAtOnce + lane_index() / 8;
      return shared_address(&stage.x) + swizzled_offset<kTileRows>(place, 8 * vector) +
             copy / 2 * 8 * kKBlockBytes;
    };
    const int own_count = count_ - lane_index() / 8;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i % kBatch == 0 && i * kRowsAtOnce >= count_) break;
      copy_async(destination(i), source + rows_[i] * x_.pitch, i * kRowsAtOnce < own_count);
    }
  }

  __device__ void copy_scales(const StageScales& scales, int k_block) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = i * kWarpSize + lane_index();
      if (place >= count_) continue;
      copy_word_async(shared_address(&scales.tokens[first_place_ + place]),
                      x_.scales.row<const float, true>(scale_rows_[i]) + k_block);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kWarpSize / 8;
  static constexpr int kCopies = kWarpgroupRows / kRowsAtOnce;

  const MatmulOperand& x_;
  int first_place_;
  int count_ = 0;
  std::array<int, 2> scale_rows_;
  std::array<uint32_t, kCopies> rows_;
};

// The warp also copies the scales of one half of the weights.
template <bool kScaled>
__device__ void produce_rows(const Product& product, int warp) {
  SharedStorage& storage = SharedStorage::get();
  const int own_place = warp * kWarpgroupRows + lane_index();
  const auto own_routes = [&](int row_tile) {
    return product.sorted.routes + row_tile * kTileRows + own_place;
  };
  const auto look_up = [&](int row_tile) -> RowGather::Found {
    const int* routes = own_routes(row_tile);
    return {product.tile(row_tile).expert, {__ldcg(routes), __ldcg(routes + kWarpSize)}};
  };
  PipelineState state(kStages, 0, 1);
  product.for_each_tile(look_up, [&](int row_tile, int column_tile, const RowGather::Found& found) {
    const RowGather gather(product, warp, found);
    const int block = min(product.weight_block(column_tile, warp), product.last_block);
#pragma unroll 1
    for (int k_block = 0; k_block < product.k_blocks; ++k_block, state.advance()) {
      PipelineBarriers(storage.empty).wait_for_previous(state);
      if (k_block == 0) {
        const SharedAddress routes = shared_address(&storage.routes[state.slot()][own_place]);
        copy_word_async(routes, own_routes(row_tile));
        copy_word_async(routes + kWarpSize * sizeof(int), own_routes(row_tile) + kWarpSize);
      }
      gather.copy_rows(storage.stages[state.slot()], k_block);
      if constexpr (kScaled) {
        const StageScales& scales = storage.scales[state.slot()];
        gather.copy_scales(scales, k_block);
        if (lane_index() == 0) {
          copy_word_async(shared_address(&scales.weights[warp]),
                          product.weights.scale(found.expert, block, k_block));
        }
      }
      PipelineBarriers(storage.gathered)[state.slot()].arrive_after_copies();
    }
  });
  wait_for_all_copies();
}

__device__ void relay_rows(const Product& product) {
  SharedStorage& storage = SharedStorage::get();
  PipelineState state(kStages, 0, 1);
  product.for_each_tile([&](int /*column_tile*/) {
#pragma unroll 1
    for (int k_block = 0; k_block < product.k_blocks; ++k_block, state.advance()) {
      PipelineBarriers(storage.gathered).wait(state);
      fence_async_proxy();
      PipelineBarriers(storage.full)[state.slot()].arrive();
    }
  });
}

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
  product.for_each_tile([&](int column_tile) {
    // A tile's routes come first, and then its padding.
    const auto& routes = storage.routes[consumer.wait_for_tile()];
    const int own_route = routes[16 * warp + lane_index() % 16];
    if (uniform(routes[warp / kWarpgroupWarps * kWarpgroupRows]) < 0) {
      consumer.skip_tile(product.k_blocks);
      return;
    }
    const TileSums sums = consumer.main_loop(product.k_blocks);
    if (!any_lane(own_route >= 0)) return;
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
    initialize_pipeline(SharedStorage::get().gathered, 2 * kWarpSize);
    initialize_pipeline(SharedStorage::get().full, 2);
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
    if (const int producer = warp - kConsumerWarps; producer < 2) {
      if constexpr (!Epilogue::kFollowsSort) follow_previous_launch();
      produce_rows<std::is_same_v<Element, Float8>>(product, producer);
    } else if (elect_one()) {
      producer == 2 ? produce_weights(product, map) : relay_rows(product);
    }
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
