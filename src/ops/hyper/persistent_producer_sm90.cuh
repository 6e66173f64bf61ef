// The persistent kernel's producer warp, which moves the projection and the streams by TMA.
#pragma once

#include "device/async_copy.cuh"
#include "ops/hyper/persistent_config_sm90.cuh"

namespace onepass::persistent_hyper {

class Producer {
 public:
  // Each lane arrives for its copies of the write-back's weights, and one for the TMA loads.
  static constexpr int kTileArrivals = kWarpSize + 1;

  __device__ Producer(const HyperParams& params, const TensorMaps& maps, TileScheduler scheduler)
      : params_(&params), maps_(&maps), scheduler_(scheduler) {}

  // A strip of float32 weights fills a panel's row. Of 16-bit ones, the second half is unused.
  __device__ void load_projection() const {
    if (!elect_one()) return;
    Storage& storage = Storage::get();
    const int halves = params_->projection.dtype == ONEPASS_FLOAT32 ? 2 : 1;
#pragma unroll
    for (int tile = 0; tile < kLogitTiles; ++tile) {
      if (tile == 1) prefetch_first_tiles();
      const Mbarrier full = barrier(storage.weights_full[tile]);
      full.arrive_expecting(sizeof(LogitTile));
#pragma unroll 1
      for (int strip = 0; strip < HyperPlan::kGroupStrips; ++strip) {
        const int column = first_block_column() + strip * HyperPlan::kStripColumns;
        tma_load(shared_address(&storage.logit_tile(tile)[strip]), maps_->projection,
                 {0, 0, 8 * tile, halves * column}, full);
      }
    }
  }

  __device__ void run() const {
    const Storage& storage = Storage::get();
    barrier(storage.weights_taken).wait(0);
    for (int round = 0; round < kFirstTiles; ++round) load_tile(round, round);

    // A round's end leaves its tile ready to store, and frees the stage of the tile before it. One
    // fence here covers the panel warps' stores, and is off their path.
    PipelineState state(kStages, 0, 1);
#pragma unroll 1
    for (int round = 0; scheduler_.has_tile(round); ++round, state.advance()) {
      PipelineBarriers(storage.round_done).wait(state);
      fence_async_proxy();
      wait_for_stores();
      load_tile(round - 1 + kStages, state.behind(1).slot());
      store_tile(round, state.slot());
    }
    wait_for_stores();
  }

 private:
  static constexpr int kFirstTiles = kStages - 1;  // Those that load before any round has ended.

  [[nodiscard]] __device__ TmaCoordinates corner(int round, int panel) const {
    return {0, 0, scheduler_.first_token(round), first_block_column() + panel * kPanelChannels};
  }

  // Keeps the memory busy while the projection takes up the stages. A prefetch into L2 is safe even
  // while the previous kernel writes.
  __device__ void prefetch_first_tiles() const {
#pragma unroll 1
    for (int round = 0; round < kFirstTiles && scheduler_.has_tile(round); ++round) {
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        tma_prefetch(maps_->streams, corner(round, panel));
        if (params_->weights) tma_prefetch(maps_->update, corner(round, panel));
      }
    }
  }

  __device__ void load_tile(int round, int slot) const {
    if (!scheduler_.has_tile(round)) return;
    const Stage& stage = Storage::get().tokens.stages[slot];
    const Mbarrier full = barrier(Storage::get().tile_full[slot]);
    if (params_->weights) copy_write_weights(round, slot);
    full.arrive_after_copies();
    if (elect_one()) {
      full.arrive_expecting(params_->weights ? sizeof(stage) : sizeof(stage.streams));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        tma_load(shared_address(&stage.streams[panel]), maps_->streams, corner(round, panel), full);
      if (params_->weights) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel)
          tma_load(shared_address(&stage.update[panel]), maps_->update, corner(round, panel), full);
      }
    }
    __syncwarp();
  }

  __device__ void copy_write_weights(int round, int slot) const {
    const int row = lane_index() % kStreams;
    const int token = scheduler_.first_token(round) + lane_index() / kStreams;
    const bool exists = token < params_->tokens;
    const TokenWeights& weights = Storage::get().write_weights[slot][lane_index() / kStreams];
    const WriteWeights& source = params_->weights;
    copy_async(shared_address(&weights[row]), source.comb.at<const float>(token, row), exists);
    if (row == 0)
      copy_async(shared_address(&weights[kStreams]), source.post.at<const float>(token, 0), exists);
  }

  __device__ void store_tile(int round, int slot) const {
    const Stage& stage = Storage::get().tokens.stages[slot];
    if (params_->weights && elect_one()) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        tma_store(maps_->new_streams, corner(round, panel), shared_address(&stage.streams[panel]));
    }
    __syncwarp();
  }

  // All lanes wait, so that it does not matter which of them was elected.
  __device__ static void wait_for_stores() {
    wait_for_tma_stores();
    __syncwarp();
  }

  const HyperParams* params_;
  const TensorMaps* maps_;
  TileScheduler scheduler_;
};

}  // namespace onepass::persistent_hyper
