// What the persistent kernel's roles share: its parameters, its schedule and its shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/pipeline_sm90.cuh"
#include "ops/hyper/projection.cuh"

namespace onepass::persistent_hyper {

// A *panel* is 64 columns of a tile, which TMA moves as rows of 128 swizzled bytes.
inline constexpr int kPanelStrips = kPanelChannels / HyperPlan::kStripColumns;
inline constexpr int kPanels = HyperPlan::kGroupStrips / kPanelStrips;
inline constexpr int kGroupColumns = kPanels * kPanelChannels;
inline constexpr int kStages = 3;

inline constexpr int kProducerWarp = 0;
inline constexpr int kSinkhornWarp = 1;
inline constexpr int kFirstReducerWarp = 2;
inline constexpr int kReducerWarps = 2;
inline constexpr int kFirstPanelWarp = kFirstReducerWarp + kReducerWarps;
static_assert(kFirstPanelWarp + kPanels == HyperLaunchPlan::kPersistentWarps);

// Each box is a panel: of all streams, of the update, or of 8 rows of the projection.
struct TensorMaps {
  CUtensorMap streams;
  CUtensorMap update;
  CUtensorMap new_streams;
  CUtensorMap projection;
};

// Deals the tiles of tokens to the clusters in turn. A cluster starts one tile in each round.
struct TileScheduler {
  int clusters;
  int tokens;

  [[nodiscard]] __device__ int first_token(int round) const {
    return (round * clusters + cluster_index()) * kTileTokens;
  }
  [[nodiscard]] __device__ bool has_tile(int round) const { return first_token(round) < tokens; }
};

// The token of a tile that a column of mma's B operand holds. Adjacent columns' lanes load
// together, and with this order the swizzle sends them to different banks.
__device__ inline int token_at(int place) { return place / 2 + place % 2 * (kTileTokens / 2); }

// A token's sums have one more row, with the squares of the previous round's collapsed streams.
inline constexpr int kOutSquaresRow = kSquaresRow + 1;
inline constexpr int kSumQuads = kOutSquaresRow / 4 + 1;

using TileSums = std::array<std::array<float, 4 * kSumQuads>, kTileTokens>;  // By place, then row.

struct alignas(1024) Panel {
  std::array<std::byte, size_t{kTileTokens} * kPanelChannels * 2> bytes;
};

using StreamPanels = std::array<Panel, kStreams>;

struct Stage {
  std::array<StreamPanels, kPanels> streams;  // The new ones replace the old.
  std::array<Panel, kPanels> update;          // The previous tile's collapse replaces it.
};

// Eight rows of the projection, for each strip of the block.
using LogitTile = std::array<StreamPanels, HyperPlan::kGroupStrips>;

// The panel warps keep these first logit tiles in registers.
inline constexpr int kRegisterTiles = kLogitTiles - 1;

// Arrays of two are double buffers.
struct Storage {
  struct Tokens {
    std::array<Stage, kStages> stages;
    std::array<TileSums, kPanels> panel_sums;
  };

  union {
    Tokens tokens;
    std::array<LogitTile, kRegisterTiles> passing_weights;  // On their way to the registers.
  };
  LogitTile resident_weights;

  std::array<std::array<TokenWeights, kTileTokens>, kStages> write_weights;
  std::array<std::array<Quad, kGroupColumns / kVectorSize>, 2> norm_weights;  // By half vector.
  std::array<std::array<TileSums, HyperPlan::kMaxGroups>, 2> group_sums;
  std::array<std::array<StreamMatrix, kTileTokens>, 2> comb_logits;
  std::array<PerStream, kTileTokens> pre;
  std::array<float, kTileTokens> inverse_rms;

  std::array<uint64_t, kLogitTiles> weights_full;
  std::array<uint64_t, kStages> tile_full;
  std::array<uint64_t, kStages> round_done;
  std::array<uint64_t, 2> group_sums_full;
  uint64_t weights_taken;
  uint64_t mix_full;

  __device__ static Storage& get() { return *dynamic_shared<Storage>(); }

  __device__ LogitTile& logit_tile(int tile) {
    return tile < kRegisterTiles ? passing_weights[tile] : resident_weights;
  }
};
static_assert(sizeof(Storage) == HyperLaunchPlan::kPersistentMemoryBytes);

__device__ inline Mbarrier barrier(const uint64_t& word) { return {shared_address(&word)}; }

__device__ inline int first_block_column() { return cluster_rank() * kGroupColumns; }

}  // namespace onepass::persistent_hyper
