// Divides linear's products among blocks, and their shared memory among stages.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <span>

#include "ops/linear/linear.h"

namespace onepass {
namespace {

using Schedule = LinearSchedule;

constexpr int kWarpThreads = 32;
constexpr int kTileTokens = 8;

int knob(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

std::span<const Projection> projections_of(const LinearParams& params) {
  return std::span(params.projections).first(params.count);
}

int64_t count_tiles(const LinearParams& params) {
  int64_t tiles = 0;
  for (const Projection& projection : projections_of(params))
    tiles += int64_t{params.groups} * ceil_div(projection.rows, kWarpTileRows);
  return tiles;
}

}  // namespace

LinearPlan plan_linear(const LinearParams& params, const Gpu& gpu) {
  const bool has_fp8 = std::ranges::any_of(projections_of(params), &Projection::is_fp8);
  const int most_tokens = has_fp8 ? Schedule::kMaxFp8BlockTokens : Schedule::kMaxBlockTokens;
  const int token_blocks = ceil_div(params.tokens, std::min(most_tokens, knob("LT", 32)));
  Schedule schedule{.parts = {},
                    .token_blocks = Divisor(token_blocks),
                    .block_tokens = ceil_div(params.tokens, token_blocks),
                    .prefetched_turns = knob("LP", 0)};
  // Two tiles share their tokens, but one leaves fewer multiprocessors idle.
  const bool has_many_tiles = count_tiles(params) * token_blocks > gpu.multiprocessors * 5 / 4;
  const LinearLayout layout{
      .row_tiles = knob("LR", has_many_tiles ? 2 : 1),
      .token_tiles =
          static_cast<int>(std::bit_ceil<unsigned>(ceil_div(schedule.block_tokens, kTileTokens)))};

  int64_t blocks = 0;
  int64_t k_blocks = 1;
  for (int index = 0; const Projection& projection : projections_of(params)) {
    const int row_blocks = ceil_div(projection.rows, layout.rows());
    schedule.parts.at(index++) = {.first_block = static_cast<int>(blocks),
                                  .row_blocks = Divisor(std::max(row_blocks, 1))};
    blocks += int64_t{params.groups} * row_blocks;
    const int64_t row_bytes = int64_t{params.k} * element_bytes(projection.weight_dtype);
    k_blocks = std::max(k_blocks, ceil_div<int64_t>(row_bytes, kWarpTileRowBytes));
  }
  const auto warps = static_cast<int>(std::min<int64_t>(k_blocks, LinearLayout::kMaxWarps));
  const auto slots =
      static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(k_blocks, warps), layout.stages()));
  return {.schedule = schedule,
          .layout = layout,
          .launch = gpu.accept({.blocks = blocks * token_blocks,
                                .threads = warps * kWarpThreads,
                                .shared_bytes = layout.stage_offset(slots - 1, warps),
                                .makes_room_for_next = true})};
}

}  // namespace onepass
