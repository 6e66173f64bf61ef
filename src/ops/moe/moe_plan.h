// Chooses the kernels of moe and grouped_ffn, and lays out their workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "onepass/core.h"
#include "ops/matmul/matmul_plan.h"
#include "ops/moe/moe.h"
#include "runtime/gpu.h"

namespace onepass {

// With few tokens, routes seldom share an expert. So each is a product with a vector, and nothing
// is sorted.
namespace by_route {

inline constexpr int kMaxRoutes = 128;
inline constexpr int kMaxWarps = 8;
inline constexpr int kRows = 16;          // Of weights, that a block multiplies at a time.
inline constexpr int kWarpSegments = 4;   // K blocks of those rows, that a warp loads at once.
inline constexpr int kMaxSegments = 256;  // Whose sums a block keeps.

// Of one row.
constexpr int segment_bytes(bool is_mxfp4) { return is_mxfp4 ? 64 : 128; }

}  // namespace by_route

// Otherwise, the routes are sorted into *row tiles*, each of which has one expert.
namespace by_expert {

inline constexpr int kTileRows = persistent::kBlockTokens;
inline constexpr int kCluster = 2;  // These three are for Hopper's products.
inline constexpr int kStages = 4;
inline constexpr int kSharedBytes = 218112;
inline constexpr int kTiledSharedBytes = tiled::kPipelineBytes + 1024;  // For those of other GPUs.
inline constexpr int kMaxSlabs = 4;
inline constexpr int kSpanRoutes = 4096;  // That one block sorts.
inline constexpr int kSortWarps = 16;
inline constexpr int kResidentSortBlocks = 2;  // On a multiprocessor.
inline constexpr int kCombineWarps = 4;
inline constexpr int kRunColumns = 256;
inline constexpr int kCombineRuns = 4;  // For each warp, if there are many tokens.

// The FP8 groups of a token that one warp quantises, in the blocks beside the sort's.
inline constexpr int kWarpGroups = 8;

// Hopper takes an expert's tiles in pairs, which share their weights. Its last may be alone.
enum class Pairing : uint8_t { kAlone, kFirst, kSecond };

struct alignas(4) RowTile {
  int16_t expert;
  Pairing pairing;
  bool is_only_reader;  // No tile outside its pair reads the same weights.

  // What each block of the gate-up's columns takes off the tile's `unfinished`. On Hopper, that is
  // one for each consumer warp of the tile and of its partner. The sort counts on as many.
  [[nodiscard]] ONEPASS_INLINE int arrivals_per_block() const {
    return (pairing == Pairing::kAlone ? 1 : 2) * persistent::kConsumerWarps;
  }
};

struct Schedule {
  int row_tiles;
  std::array<uint32_t, kMaxSlabs> claimed;  // The tickets that each slab's launch has handed out.
};

// What the sort leaves for the products. Its routes count from the chunk's first token.
struct SortedRoutes {
  Schedule* schedule;
  RowTile* tiles;
  int* unfinished;   // For each tile, the arrivals that its gate-up still lacks.
  int* routes;       // kTileRows for each tile, of which the last may be -1.
  int* span_counts;  // [spans, experts], if there are several.
  int spans;

  // Blocks beyond the spans only help to fill up the tiles.
  [[nodiscard]] ONEPASS_INLINE static int sorters(int spans) { return spans > 16 ? spans : 16; }
};

// The tokens that are sorted and multiplied together.
struct Chunk {
  int first_token;
  int tokens;
};

// The columns of the down product that are stored before they are combined. The first slab's launch
// also makes the gate-up.
struct Slab {
  int index;
  int first_column;
  int columns;
  Rows results;  // For each route of the chunk.
};

enum class ProductsKernel : uint8_t { kPaired, kTiled };  // The first is Hopper's.

struct SlabLaunches {
  ProductsKernel kernel;
  Launch products;
  int run_blocks;  // For kTiled only: those of the down weights that a ticket takes.
  Launch combine;
  int warp_runs;  // These two are for the combine.
  int token_warps;
};

struct ChunkLaunches {
  Launch count;
  Launch sort;
  SlabLaunches whole;
  SlabLaunches last;  // The last slab may be narrower.
};

// Offsets are in the workspace, which begins with the Schedule.
struct Plan {
  int chunk_tokens;
  int slab_columns;
  size_t tiles_offset;
  size_t unfinished_offset;
  size_t routes_offset;
  size_t counts_offset;
  size_t x_offset;  // Of the quantised tokens.
  size_t activated_offset;
  size_t results_offset;
  ChunkLaunches whole;
  ChunkLaunches last;  // The last chunk may be shorter.
};

// The rows that a chunk's products read and write, besides the results.
struct ChunkRows {
  MatmulOperand x;
  int first_token;  // The row of x at which the chunk starts.
  RowOutput activated_out;
  MatmulOperand activated;
};

}  // namespace by_expert

enum class MoeKernels : uint8_t { kByRoute, kByExpert };

struct MoePlan {
  static constexpr size_t kMaxWorkspaceBytes = size_t{480} << 20;

  MoeKernels kernels;
  Launch gate_up;  // These two are for kByRoute.
  Launch down;
  by_expert::Plan sorted;
  size_t workspace_bytes;
  size_t counter_bytes;
};

MoePlan plan_moe(const MoeShape& shape, const Gpu& gpu);

void moe_cuda(const MoeParams& params, const MoePlan& plan, const onepass_context& context);

// The launchers that moe_cuda calls.
void moe_by_route_cuda(const MoeParams& params, const MoePlan& plan, void* activated, void* stream);

namespace by_expert {

// `x` takes the chunk's tokens in FP8, if they are to be quantised.
void sort_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
               const RowOutput& x, const ChunkLaunches& planned, void* stream);
void products_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
                   const ChunkRows& rows, const Slab& slab, const Launch& planned, void* stream);
void tiled_products_cuda(const MoeParams& params, const Chunk& chunk, const SortedRoutes& sorted,
                         const ChunkRows& rows, const Slab& slab, const SlabLaunches& planned,
                         void* stream);
void combine_cuda(const MoeParams& params, const Chunk& chunk, const Slab& slab,
                  const SlabLaunches& planned, void* stream);

}  // namespace by_expert

}  // namespace onepass
