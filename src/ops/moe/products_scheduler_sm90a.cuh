// How the clusters of the experts' kernel share out their work.
//
// A *ticket* gives each of a cluster's two blocks one tile of the gate-up or the down product.
// Clusters claim tickets in order from a counter, and a down tile depends only on lower tickets. So
// whatever a block waits for is in the hands of a running block, however few of those there are.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/divisor.h"
#include "device/pipeline_sm90.cuh"
#include "ops/moe/moe_plan.h"

namespace onepass::by_expert {

// The first two index the products.
enum class Work : uint8_t { kGateUp, kDown, kNone };

struct Ticket {
  Work work;
  int row_tile;
  int column_pair;
};

// All gate-up tickets come first, so a down tile seldom has to wait. Within a product, a row tile's
// tickets are adjacent, so that its rows are still in L2 for each of them.
class TicketOrder {
 public:
  TicketOrder(int gate_up_columns, int down_columns)
      : gate_up_(ceil_div(gate_up_columns, kCluster)),
        by_gate_up_(std::max(gate_up_, 1)),
        by_down_(ceil_div(down_columns, kCluster)) {}

  [[nodiscard]] __device__ Ticket decode(int number, int row_tiles) const {
    if (number < row_tiles * gate_up_) {
      const auto [tile, pair] = by_gate_up_.divide(number);
      return {Work::kGateUp, tile, pair};
    }
    const auto [tile, pair] = by_down_.divide(number - row_tiles * gate_up_);
    return {tile < row_tiles ? Work::kDown : Work::kNone, tile, pair};
  }

 private:
  int gate_up_;  // A row tile's tickets of that product.
  Divisor by_gate_up_;
  Divisor by_down_;
};

// One block's share of a ticket.
//
// A row tile that is alone is taken by both blocks, each with one of the two columns. A pair's
// first ticket takes the first column of both row tiles, and its second ticket the second, so that
// the blocks have the same weights.
struct alignas(16) WorkTile {
  int row_tile;
  int column_tile;
  RowTile rows;
  Work work;
  bool is_idle;  // The column is past the last.

  // The only row tile but the ticket's that this block may get.
  __device__ static int neighbour(const Ticket& ticket) {
    return ticket.row_tile + 2 * cluster_rank() - 1;
  }

  __device__ static WorkTile of(const Ticket& ticket, RowTile rows, int column_tiles) {
    WorkTile tile{.row_tile = ticket.row_tile,
                  .column_tile = kCluster * ticket.column_pair + cluster_rank(),
                  .rows = rows,
                  .work = ticket.work};
    if (tile.is_paired()) {
      const int shift = cluster_rank() - (rows.pairing == Pairing::kSecond ? 1 : 0);
      tile.row_tile += shift;
      tile.column_tile -= shift;
    }
    tile.is_idle = tile.column_tile >= column_tiles;
    return tile;
  }

  [[nodiscard]] __device__ bool is_paired() const { return rows.pairing != Pairing::kAlone; }
};

// The first block's claiming warp sends each ticket's number to the producers of both blocks.
//
// No barrier guards a slot's reuse. That warp is never more than kStages tiles ahead of any
// consumer, and a consumer is behind the producers of its block.
struct TicketRing {
  static constexpr int kSlots = 2 * kStages;

  std::array<uint32_t, kSlots> numbers;
  std::array<uint64_t, kSlots> sent;
};

// A producer warp's end of the ring.
class TicketQueue {
 public:
  __device__ TicketQueue(TicketRing& ring, bool claims) : ring_(ring), claims_(claims) {}

  // Starts the trip to the counter. An add would be gathered across the warp, and waited for here.
  __device__ void claim(uint32_t* counter) {
    if (claims_ && lane_index() == 0) claimed_ = atomicInc(counter, INT32_MAX);
  }

  // Follows one claim().
  __device__ int next() {
    const Mbarrier sent = PipelineBarriers(ring_.sent)[state_.slot()];
    const SharedAddress number = shared_address(&ring_.numbers[state_.slot()]);
    if (claims_ && lane_index() == 0) {
#pragma unroll
      for (int rank = 0; rank < kCluster; ++rank)
        RemoteMbarrier(sent, rank).arrive_with_word({number, rank}, claimed_);
    }
    __syncwarp();
    sent.wait(state_.phase());
    state_.advance();
    return uniform(static_cast<int>(load_shared_word(number)));
  }

 private:
  TicketRing& ring_;
  bool claims_;
  uint32_t claimed_ = 0;
  PipelineState state_{TicketRing::kSlots, 0, 1};
};

}  // namespace onepass::by_expert
