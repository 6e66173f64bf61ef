// Chooses linear's kernel, and divides the products among its blocks.
#include <algorithm>
#include <bit>
#include <span>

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

// Of the projection that has the most.
int count_k_blocks(const LinearParams& params) {
  int most = 1;
  for (const Projection& projection : projections_of(params))
    most = std::max(most,
                    ceil_div(params.k, kWarpTileRowBytes / element_bytes(projection.weight_dtype)));
  return most;
}

LinearLayout choose_layout(const LinearParams& params, int parts, const Gpu& gpu) {
  const int tiles = ceil_div(params.tokens, kTileTokens);
  const bool has_clusters = gpu.arch >= Arch::kSm90 &&
                            gpu.largest_cluster >= static_cast<int>(std::bit_ceil<unsigned>(parts));
  if (tiles == 1 || !has_clusters) return {.row_tiles = 1, .token_tiles = 1};
  LinearLayout layout{.row_tiles = 1,
                      .token_tiles = static_cast<int>(std::bit_ceil<unsigned>(tiles))};
  // Two tiles share their tokens, but one leaves fewer multiprocessors idle. With the most tokens,
  // preparing them twice on one multiprocessor costs more than that.
  const int resident = layout.tokens() == ONEPASS_MAX_LINEAR_TOKENS ? 1 : 2;
  if (count_row_blocks(params, layout.rows()) * parts > int64_t{resident} * gpu.multiprocessors)
    layout.row_tiles = 2;
  return layout;
}

// A small float32 weight, such as a gate's, would otherwise leave its few blocks the last to end.
int block_rows(const Projection& projection, const LinearLayout& layout) {
  constexpr int kFewRows = 128;
  const bool is_small_float32 =
      projection.weight_dtype == ONEPASS_FLOAT32 && projection.rows <= kFewRows;
  return is_small_float32 && !layout.is_cluster() ? 4 : layout.rows();
}

}  // namespace

LinearPlan plan_linear(const LinearParams& params, const Gpu& gpu) {
  const int k_blocks = count_k_blocks(params);
  const int parts = std::min(k_blocks, LinearLayout::kParts);
  const LinearLayout layout = choose_layout(params, parts, gpu);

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

  const int cluster = layout.is_cluster() ? static_cast<int>(std::bit_ceil<unsigned>(parts)) : 1;
  const int warps = layout.is_cluster() ? LinearLayout::kWarps : parts;
  const int slots = std::min(ceil_div(k_blocks, parts), layout.stages());
  return {.schedule = schedule,
          .layout = layout,
          .launch = gpu.accept({.arch = layout.is_cluster() ? Arch::kSm90 : Arch::kSm80,
                                .blocks = blocks * schedule.token_blocks.value() * cluster,
                                .threads = warps * kWarpSize,
                                .cluster_size = cluster,
                                .shared_bytes = layout.stage_offset(slots - 1, warps),
                                .makes_room_for_next = true})};
}

}  // namespace onepass
