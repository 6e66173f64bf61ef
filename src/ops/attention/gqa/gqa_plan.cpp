#include "ops/attention/gqa/gqa_plan.h"

#include <algorithm>
#include <cmath>

#include "ops/attention/gqa/gqa_values.h"

namespace onepass {
namespace {

// Each tile of the decode kernel's rows fetches the keys anew, and one tile holds the new tokens.
bool has_few_rows(const GqaParams& params) {
  constexpr int kMostRows = 4 * kRowsPerFragment;
  const int tokens = params.attention.queries;
  const int64_t heads =
      int64_t{params.attention.batch} * params.attention.kv_heads * params.attention.group;
  // A packed batch may have no requests, or far more than tokens.
  if (heads == 0 || heads > kMaxCount / tokens) return false;
  return tokens == 1 || (tokens <= kTileKeys && tokens * params.attention.group <= kMostRows);
}

GqaPlan plan_decode(const GqaParams& params, const Gpu& gpu) {
  constexpr int kLeastKeysPerBlock = 512;  // Fewer cost more to merge than they save.
  constexpr int kMostShares = 64;
  constexpr int kPiecesPerMultiprocessor = 4;

  AttentionParams attention = params.attention;
  const int size = padded_head_size(attention.sizes.key);
  attention.sizes = {size, size};
  const int keys = params.most_visible(attention.queries);
  const int keys_per_round = FewRowsLayout{.sizes = attention.sizes}.teams() * kTileKeys;
  const bool coded = params.cache.is_quantized();
  // Widening gives a warp more to do for each byte than one block can hide.
  const SplitPlan split = plan_few_rows(attention,
                                        {.key_sets = attention.batch * attention.kv_heads,
                                         .rows_per_set = attention.queries * attention.group,
                                         .max_splits = std::max(ceil_div(keys, keys_per_round), 1),
                                         .source_bytes = sizeof(TileBarriers),
                                         .values_in_keys = false,
                                         .quantized = coded,
                                         .blocks_per_multiprocessor = coded ? 2 : 1,
                                         .fills_multiprocessor = true},
                                        gpu);

  // With no more pieces than requests, equal lengths are never cut.
  const int request_blocks = split.blocks / attention.batch;
  const int shortest = kLeastKeysPerBlock * split.splits.value();
  int pieces =
      std::min(attention.batch, kPiecesPerMultiprocessor * gpu.multiprocessors / request_blocks);
  if (pieces < 2 || keys / 2 < shortest) pieces = 1;

  const size_t merged_shares =
      (split.clusters > 1 ? attention.batch : 0) + (pieces > 1 ? pieces : 0);
  const size_t merged_items = merged_shares * attention.kv_heads * split.row_tiles.value();
  return {.decodes = true,
          .decode = {.split = split,
                     .balance = {pieces, shortest, kMostShares},
                     .request_blocks = Divisor(request_blocks)},
          .workspace_bytes = merged_items * split.clusters *
                             cluster_result_bytes(split.row_fragments * kRowsPerFragment, size),
          .counter_bytes = merged_items * split.cluster_size.value() * sizeof(uint32_t)};
}

constexpr int kLeastSteps = 8;  // Of a share of a prefill item.

int most_prefill_shares(const AttentionParams& attention, int64_t row_tiles, int steps,
                        const Gpu& gpu) {
  // One warpgroup merges all shares, and takes about as long for each as for a step.
  constexpr int kMostShares = 32;
  const int most = std::min({steps / kLeastSteps, static_cast<int>(std::sqrt(steps)), kMostShares});

  // A lone request has no skew to even out, so one wave will do if it is nearly full.
  const int64_t items = std::max<int64_t>(row_tiles * attention.kv_heads, 1);
  const auto in_one_wave = static_cast<int>(gpu.multiprocessors / items);
  const bool fills = attention.batch == 1 && in_one_wave > 1 &&
                     5 * in_one_wave * items >= int64_t{4} * gpu.multiprocessors;
  return std::max(fills ? std::min(most, in_one_wave) : most, 1);
}

GqaPlan plan_prefill(const GqaParams& params, const Gpu& gpu) {
  constexpr int kPiecesPerMultiprocessor = 2;

  const AttentionParams& attention = params.attention;
  const PrefillShape shape{padded_head_size(attention.sizes.key)};
  // If cu_seqlens decreases, each request can have all the tokens.
  const int64_t row_tiles = ceil_div(params.offsets.tokens * attention.group, shape.rows());
  const int64_t items =
      row_tiles * attention.kv_heads * (attention.batch + (params.has.packed ? 2 : 0));
  const int item_tokens = ceil_div(shape.rows(), attention.group);
  const int steps = ceil_div(params.most_visible(item_tokens), shape.keys());
  const Balance balance{.pieces = kPiecesPerMultiprocessor * gpu.multiprocessors,
                        .shortest_share = kLeastSteps,
                        .most_shares = most_prefill_shares(attention, row_tiles, steps, gpu)};
  const auto few_items = static_cast<int>(std::min<int64_t>(items, balance.pieces));
  const int pieces = std::min(few_items * balance.most_shares, balance.pieces);
  const size_t results = balance.most_shares > 1 ? pieces * PrefillShape::kWarpgroups : 0;
  return {.prefill = {.blocks = std::min(pieces, gpu.multiprocessors),
                      .balance = balance,
                      .group = Divisor(attention.group),
                      .item_keys = params.most_visible(item_tokens)},
          .workspace_bytes = results * shape.result_bytes(),
          .counter_bytes = sizeof(PrefillCounters) + results * sizeof(uint32_t)};
}

bool has_queries(const GqaParams& params) {
  const AttentionParams& attention = params.attention;
  return (attention.batch > 0 || params.has.packed) && attention.queries > 0 && attention.group > 0;
}

}  // namespace

GqaPlan plan_gqa(const GqaParams& params, const Gpu& gpu) {
  if (!has_queries(params)) return {};
  return has_few_rows(params) ? plan_decode(params, gpu) : plan_prefill(params, gpu);
}

#ifdef ONEPASS_WITH_CUDA
void gqa_cuda(const GqaParams& params, const GqaPlan& plan, const onepass_context& context) {
  if (params.past.is_separate) gqa_copy_past_cuda(params, context.stream);
  if (!has_queries(params)) return;
  const bool coded = params.cache.is_quantized();
  if (plan.decodes) {
    (coded ? gqa_decode_coded_cuda : gqa_decode_cuda)(params, plan.decode, context);
  } else {
    if (params.has.new_keys) gqa_append_cuda(params, context.stream);
    (coded ? gqa_prefill_coded_cuda : gqa_prefill_cuda)(params, plan.prefill, context);
    if (params.has_tables() || may_collide(params)) gqa_audit_cuda(params, context.stream);
  }
}
#endif

}  // namespace onepass
