// The producer warps of the experts' kernel, products_sm90a.cu.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/counters.cuh"
#include "device/mxfp4_scales.cuh"
#include "math/mxfp4.h"
#include "ops/matmul/block_scales.cuh"
#include "ops/moe/products_config_sm90a.cuh"

namespace onepass::by_expert {

// One warp's rows of a tile. A place without a route holds the warp's first row or stale bytes,
// which reach only results that are never stored.
//
// A copy holds its address registers until shared memory has time for it between the wgmmas, and
// copies that share those wait for each other. So addresses are made for a *run* of panels, which
// obliges the compiler to keep each in registers of its own.
class RowGather {
 public:
  static constexpr int kRowsAtOnce = kWarpSize / 8;
  static constexpr int kRunPanels = 2;

  // Lane l has the route of the warp's place l.
  __device__ RowGather(const Product& product, int route)
      : x_(product.x), has_rows_(any_lane(route >= 0)) {
    const int first_route = max(uniform(route), 0);
    const int row = product.first_row +
                    product.routes_per_row.divide(route >= 0 ? route : first_route).quotient;
    scale_ = x_.scales.row<const float>(row);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows_[i] = from_lane(row, i * kRowsAtOnce + lane_index() / 8);
  }

  [[nodiscard]] __device__ bool has_rows() const { return has_rows_; }

  __device__ void start_run(int panel) {
    const uint64_t first =
        opaque(std::bit_cast<uint64_t>(x_.data) + panel * kKBlockBytes + lane_index() % 8 * 16);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources_[i] = opaque(first + rows_[i] * x_.pitch);
  }

  // Eight lanes copy each row. The swizzle repeats after eight rows. A panel that does not
  // exist becomes zeros.
  __device__ void copy_rows(const std::array<SharedAddress, 2>& destinations, int in_run,
                            bool exists) const {
    if (!has_rows_) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      copy_async(destinations[i % 2] + i / 2 * 8 * kKBlockBytes,
                 std::bit_cast<const std::byte*>(sources_[i]) + in_run * kKBlockBytes, exists);
    }
  }

  __device__ void copy_scale(SharedAddress destination, int k_block) const {
    if (has_rows_) copy_word_async(destination, scale_ + k_block * x_.group_stride);
  }

 private:
  static constexpr int kCopies = kWarpSize / kRowsAtOnce;

  const MatmulOperand& x_;
  bool has_rows_;
  std::array<uint32_t, kCopies> rows_;
  std::array<uint64_t, kCopies> sources_;
  const float* scale_;
};

template <typename Element>
class Producer {
 public:
  __device__ Producer(const Products& products, int warp)
      : products_(products),
        warp_(warp),
        place_(opaque(warp * kWarpSize + lane_index())),
        tickets_(Storage::get().tickets, warp == kWeightWarp && cluster_rank() == 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = warp * kWarpSize + i * RowGather::kRowsAtOnce + lane_index() / 8;
      row_offsets_[i] =
          opaque(static_cast<int>(swizzled_offset<kTileRows>(place, lane_index() % 8 * 8)));
    }
  }

  __device__ __forceinline__ void run() {
    claim_ticket();
    const int row_tiles = uniform(__ldcg(&products_.sorted.schedule->row_tiles));
#pragma unroll 1
    for (;;) {
      const Ticket ticket = products_.order.decode(tickets_.next(), row_tiles);
      if (ticket.work == Work::kNone) break;
      take(ticket, row_tiles);
    }
    const int slot = acquire_stage();
    if (warp_ == kWeightWarp && elect_one()) {
      Storage::get().tiles[slot] = {.work = Work::kNone};
      full(slot).arrive();
    }
    full(slot).arrive_after_copies();
    wait_for_all_copies();
  }

 private:
  using Storage = SharedStorage<Element>;

  static constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  static constexpr int kWeightWarp = kWarpgroupWarps - 1;
  static constexpr int kStagePanels = kIsMxfp4<Element> ? 2 : 1;
  static constexpr int kRunBlocks = RowGather::kRunPanels / kStagePanels;

  __device__ static Mbarrier full(int slot) { return PipelineBarriers(Storage::get().full)[slot]; }

  __device__ void claim_ticket() {
    tickets_.claim(&products_.sorted.schedule->claimed[products_.slab.index]);
  }

  __device__ int acquire_stage() {
    PipelineBarriers(Storage::get().empty).wait_for_previous(state_);
    const int slot = state_.slot();
    state_.advance();
    return slot;
  }

  [[nodiscard]] __device__ const int* own_route(int row_tile) const {
    return products_.sorted.routes + row_tile * kTileRows + place_;
  }

  // Which of two row tiles is this block's is not known yet, so both are looked up in one trip.
  __device__ __forceinline__ void take(const Ticket& ticket, int row_tiles) {
    const SortedRoutes& sorted = products_.sorted;
    const int rows = __ldcg(reinterpret_cast<const int*>(sorted.tiles + ticket.row_tile));
    const int route = __ldcg(own_route(ticket.row_tile));
    const int other = __ldcg(own_route(min(max(WorkTile::neighbour(ticket), 0), row_tiles - 1)));
    const int* const counter = sorted.unfinished + ticket.row_tile;
    int unfinished = ticket.work == Work::kDown ? load_counter(counter) : 0;

    const Product& product = products_.of(ticket.work);
    const WorkTile tile =
        WorkTile::of(ticket, std::bit_cast<RowTile>(uniform(rows)), product.column_tiles);
    const int own = tile.row_tile == ticket.row_tile ? route : other;
    RowGather gather(product, tile.is_idle ? -1 : own);
    while (gather.has_rows() && unfinished > 0) unfinished = load_counter(counter);
    __syncwarp();
    load_tile(product, tile, gather);
  }

  // The next ticket is claimed as late as its trip allows, since a tile that waits behind a long
  // one is late for the tiles that share its weights or need its result.
  __device__ __forceinline__ void load_tile(const Product& product, const WorkTile& tile,
                                            RowGather& gather) {
#pragma unroll 1
    for (int first = 0; first < product.k_blocks; first += kRunBlocks) {
      if (first + kRunBlocks >= product.k_blocks) claim_ticket();
      if constexpr (kFp8) prepare_block_scales(product, tile, first);
      gather.start_run(first * kStagePanels);
#pragma unroll
      for (int i = 0; i < kRunBlocks; ++i) {
        if (i > 0 && first + i >= product.k_blocks) break;
        load_stage(product, tile, gather, first + i, i);
      }
    }
  }

  __device__ __forceinline__ void load_stage(const Product& product, const WorkTile& tile,
                                             const RowGather& gather, int k_block, int in_run) {
    Storage& storage = Storage::get();
    const int slot = acquire_stage();
    if (warp_ == kWeightWarp && elect_one()) {
      if (k_block == 0) storage.tiles[slot] = tile;
      load_weights(product, tile, k_block, slot);
    }
#pragma unroll
    for (int panel = 0; panel < kStagePanels; ++panel) {
      const SharedAddress rows =
          shared_address(&storage.stages[slot].x) + panel * kTileRows * kKBlockBytes;
      const bool exists =
          panel == 0 || (k_block * kStagePanels + panel) * kPanelChannels < product.columns;
      gather.copy_rows({rows + row_offsets_[0], rows + row_offsets_[1]}, in_run + panel, exists);
    }
    if constexpr (kFp8)
      gather.copy_scale(shared_address(&storage.scales[slot].tokens[place_]), k_block);
    if (k_block == 0)
      copy_word_async(shared_address(&storage.routes[slot][place_]), own_route(tile.row_tile));
    if constexpr (kFp8) copy_block_scale(product, k_block, slot);
    if constexpr (kIsMxfp4<Element>) copy_row_scales(product, tile, k_block, slot);
    arrive_after_scales(full(slot), kFp8 ? product.halves[0].scale_dtype : ONEPASS_FLOAT32);
  }

  // In FP8, each of the first two warps serves one half. Its lanes prepare the scales of 32 K
  // blocks at once, since narrow ones must pass through registers.
  __device__ void prepare_block_scales(const Product& product, const WorkTile& tile, int first) {
    if (warp_ >= 2 || first % kWarpSize != 0) return;
    const int block = not_negative(product.weight_row(tile.column_tile, warp_, 0)) / kWeightBlock;
    const ScaleRow row = product.halves[warp_].block_scales(tile.rows.expert, block);
    scale_source_ = row.address(min(first + lane_index(), product.k_blocks - 1));
    if (is_narrow(row.dtype)) narrow_scale_ = load_narrow_scale(scale_source_, row.dtype);
  }

  __device__ void copy_block_scale(const Product& product, int k_block, int slot) const {
    float& staged = Storage::get().scales[slot].weights[warp_ % 2];
    const bool is_own = warp_ < 2 && lane_index() == k_block % kWarpSize;
    if (is_narrow(product.halves[0].scale_dtype)) {
      if (is_own) staged = narrow_scale_;
    } else {
      if (is_own) copy_word_async(shared_address(&staged), scale_source_);
    }
    __syncwarp();
  }

  // In MXFP4, a lane serves a row of each half.
  __device__ void copy_row_scales(const Product& product, const WorkTile& tile, int k_block,
                                  int slot) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress words =
          shared_address(&Storage::get().scales[slot][half * kWeightBlock + place_]);
      const uint8_t* first = product.row_scales(tile, half, place_) + 4 * k_block;
      if (product.has_whole_scale_words) {
        copy_word_async(words, first);
        continue;
      }
      const int skew = skew_of(first);
      const int left = skew + product.columns / kMxfp4GroupSize - 4 * k_block;
      copy_scale_word(words, first - skew, left);
      if (skew != 0) copy_scale_word(words + 4, first - skew + 4, left - 4);
    }
  }

  // The blocks of a pair each load one half, for both.
  __device__ void load_weights(const Product& product, const WorkTile& tile, int k_block,
                               int slot) const {
    constexpr int kChannels = kIsMxfp4<Element> ? Mxfp4Stage::kRowBytes / 2 : kPanelChannels;
    const auto& weights = Storage::get().stages[slot].weights;
    full(slot).arrive_expecting(tile.is_idle ? 0 : sizeof(weights));
    if (tile.is_idle) return;
    const auto& maps = products_.maps[static_cast<int>(tile.work)];
    const L2Policy policy = tile.rows.is_only_reader ? L2Policy::kEvictFirst : L2Policy::kNormal;
    const auto corner = [&](int half) -> TmaCoordinates {
      const int row = product.weight_block(tile.column_tile, half) * kWeightBlock;
      return {0, tile.rows.expert, row, k_block * kChannels};
    };
    if (tile.is_paired()) {
      tma_load_multicast<kCluster>(shared_address(&weights[cluster_rank()]), maps[cluster_rank()],
                                   corner(cluster_rank()), full(slot), policy);
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tma_load(shared_address(&weights[half]), maps[half], corner(half), full(slot), policy);
  }

  const Products& products_;
  int warp_;
  int place_;
  std::array<int, 2> row_offsets_;
  const void* scale_source_ = nullptr;
  float narrow_scale_ = 0;
  TicketQueue tickets_;
  PipelineState state_{kStages, 0, 1};
};

}  // namespace onepass::by_expert
