// Chooses linear's kernel, and divides the products among its blocks.
#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <utility>

#include "ops/linear/linear.h"

namespace onepass {
namespace {

constexpr int kTileTokens = 8;

std::span<const Projection> projections_of(const LinearParams& params) {
  return std::span(params.projections).first(params.count);
}

// Over all projections and groups.
int64_t count_row_blocks(const LinearParams& params, int rows) {
  int64_t blocks = 0;
  for (const Projection& projection : projections_of(params))
    blocks += int64_t{params.groups} * ceil_div(projection.rows, rows);
  return blocks;
}

int count_k_blocks(const LinearParams& params, const Projection& projection) {
  return ceil_div(params.k, kWarpTileRowBytes / element_bytes(projection.weight_dtype));
}

// Of the projection that has the most.
int count_k_blocks(const LinearParams& params) {
  int most = 1;
  for (const Projection& projection : projections_of(params))
    most = std::max(most, count_k_blocks(params, projection));
  return most;
}

int count_parts(int k_blocks) { return std::min(k_blocks, LinearLayout::kParts); }
int next_power_of_two(int value) { return static_cast<int>(std::bit_ceil<unsigned>(value)); }

int count_warps(const LinearLayout& layout, int k_blocks) {
  return layout.is_cluster() ? LinearLayout::kWarps : count_parts(k_blocks);
}

int count_shared_bytes(const LinearLayout& layout, int k_blocks) {
  const int slots = std::min(ceil_div(k_blocks, LinearLayout::kParts), layout.stages);
  return layout.stage_offset(slots - 1, count_warps(layout, k_blocks));
}

// Returns nothing if the GPU lacks the clusters or the shared memory.
std::optional<LinearLayout> split_k_layout(const LinearParams& params, int k_blocks,
                                           int token_tiles, const Gpu& gpu) {
  const int parts = count_parts(k_blocks);
  if (gpu.arch < Arch::kSm90 || gpu.largest_cluster < next_power_of_two(parts)) return std::nullopt;
  LinearLayout layout = LinearLayout::split_k(1, token_tiles);
  // Two tiles share their tokens, but one leaves fewer multiprocessors idle. With the most tokens,
  // preparing them twice on one multiprocessor costs more than that.
  const int resident = layout.tokens() == ONEPASS_MAX_LINEAR_TOKENS ? 1 : 2;
  if (count_row_blocks(params, layout.rows()) * parts > int64_t{resident} * gpu.multiprocessors)
    layout = LinearLayout::split_k(2, token_tiles);
  if (count_shared_bytes(layout, k_blocks) > gpu.block_shared_bytes) return std::nullopt;
  return layout;
}

// Whether one more launch costs less than what the blocks of linear_few_tokens would repeat.
bool pays_to_prepare(const LinearParams& params, const Gpu& gpu) {
  const int tiles = ceil_div(params.tokens, kTileTokens);
  const int64_t blocks = count_row_blocks(params, kWarpTileRows) * tiles;
  // Ampere rounds to FP8 in software, so there a few tokens outweigh a block's weights. Ada has the
  // instruction, but follows the same rule, since Arch does not tell the two apart.
  const bool is_slow_to_quantize = gpu.arch == Arch::kSm80 && params.tokens > 2 &&
                                   std::ranges::any_of(projections_of(params), &Projection::is_fp8);
  if (is_slow_to_quantize) return blocks > gpu.multiprocessors;
  return tiles > 1 && blocks > 2 * int64_t{gpu.multiprocessors};
}

LinearLayout choose_layout(const LinearParams& params, int k_blocks, const Gpu& gpu) {
  const int tiles = ceil_div(params.tokens, kTileTokens);
  const int token_tiles = next_power_of_two(tiles);
  if (tiles > 1) {
    if (const auto layout = split_k_layout(params, k_blocks, token_tiles, gpu)) return *layout;
  }
  if (gpu.arch != Arch::kSm90a && pays_to_prepare(params, gpu))
    return LinearLayout::prepared(std::min(token_tiles, LinearLayout::kMostPreparedTiles));
  const LinearLayout deep = LinearLayout::few_tokens(LinearLayout::kDeepStages);
  const bool has_room = 2 * count_shared_bytes(deep, k_blocks) < gpu.multiprocessor_shared_bytes;
  return has_room ? deep : LinearLayout::few_tokens(LinearLayout::kShallowStages);
}

// A small float32 weight, such as a gate's, would otherwise leave its few blocks the last to end.
int block_rows(const Projection& projection, const LinearLayout& layout) {
  constexpr int kFewRows = 128;
  const bool is_small_float32 =
      projection.weight_dtype == ONEPASS_FLOAT32 && projection.rows <= kFewRows;
  return is_small_float32 && layout.kernel == LinearKernel::kFewTokens ? 4 : layout.rows();
}

void plan_preparation(LinearPlan& plan, const LinearParams& params, const Gpu& gpu) {
  LinearPreparation& preparation = plan.preparation;
  const int token_tiles = ceil_div(params.tokens, kTileTokens);
  preparation.schedule.token_blocks = Divisor(token_tiles);
  std::array<bool, LinearPreparation::kTypes> is_planned{};
  int64_t blocks = 0;
  int64_t tiles = 0;
  for (int index = 0; const Projection& projection : projections_of(params)) {
    const int k_blocks = count_k_blocks(params, projection);
    const int turns = ceil_div(k_blocks, LinearLayout::kParts);
    preparation.schedule.blocks.at(index++) = {
        .first = static_cast<int>(blocks), .in_group = Divisor(turns), .rows = 1};
    const int type = LinearPreparation::type_of(element_bytes(projection.weight_dtype));
    if (std::exchange(is_planned.at(type), true)) continue;
    preparation.first_tiles.at(type) = tiles;
    blocks += int64_t{params.groups} * turns;
    tiles += int64_t{params.groups} * token_tiles * k_blocks;
  }
  preparation.launch = gpu.accept({.blocks = blocks * token_tiles,
                                   .threads = LinearLayout::kWarps * kWarpSize,
                                   .shared_bytes = LinearPreparation::kLayout.stage_offset(0, 0),
                                   .makes_room_for_next = true});
  plan.workspace_bytes = static_cast<size_t>(tiles) * LinearPreparation::kTileBytes;
}

}  // namespace

LinearPlan plan_linear(const LinearParams& params, const Gpu& gpu) {
  const int k_blocks = count_k_blocks(params);
  const LinearLayout layout = choose_layout(params, k_blocks, gpu);

  LinearSchedule schedule{.blocks = {},
                          .token_blocks = Divisor(ceil_div(params.tokens, layout.tokens()))};
  int64_t blocks = 0;
  for (int index = 0; const Projection& projection : projections_of(params)) {
    const int rows = block_rows(projection, layout);
    const int in_group = ceil_div(projection.rows, rows);
    schedule.blocks.at(index++) = {.first = static_cast<int>(blocks),
                                   .in_group = Divisor(std::max(in_group, 1)),
                                   .rows = rows};
    blocks += int64_t{params.groups} * in_group;
  }

  const int cluster = layout.is_cluster() ? next_power_of_two(count_parts(k_blocks)) : 1;
  const bool is_prepared = layout.kernel == LinearKernel::kPrepared;
  LinearPlan plan{.schedule = schedule,
                  .layout = layout,
                  .launch = gpu.accept({.arch = layout.is_cluster() ? Arch::kSm90 : Arch::kSm80,
                                        .blocks = blocks * schedule.token_blocks.value() * cluster,
                                        .threads = count_warps(layout, k_blocks) * kWarpSize,
                                        .cluster_size = cluster,
                                        .shared_bytes = count_shared_bytes(layout, k_blocks),
                                        .overlaps_previous = is_prepared,
                                        .makes_room_for_next = true})};
  if (is_prepared) plan_preparation(plan, params, gpu);
  return plan;
}

}  // namespace onepass
