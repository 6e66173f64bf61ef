#include "ops/attention/gqa/gqa_plan.h"

#include <algorithm>
#include <cmath>

#include "ops/attention/gqa/gqa_values.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

// The decode kernel fetches the keys anew for each tile of rows, and one key tile must hold all of
// a request's new tokens.
bool suits_decode(const GqaParams& params) {
  constexpr int kMostRows = 4 * kRowsPerFragment;
  const int tokens = params.attention.queries;
  const int64_t heads =
      int64_t{params.attention.batch} * params.attention.kv_heads * params.attention.group;
  // A packed batch may have no requests, or far more requests than tokens.
  if (heads == 0 || heads > kMaxCount / tokens) return false;
  return tokens == 1 || (tokens <= kTileKeys && tokens * params.attention.group <= kMostRows);
}

GqaPlan plan_decode(const GqaParams& params, const Gpu& gpu) {
  constexpr int kLeastKeysPerBlock = 512;  // Fewer cost more to merge than they save.
  constexpr int kMostSets = 64;
  constexpr int kExtraBlocksPerMultiprocessor = 4;

  AttentionParams attention = params.attention;
  const int size = padded_head_size(attention.sizes.key);
  attention.sizes = {size, size};
  const int keys = params.most_visible(attention.queries);
  const int keys_per_round = FewRowsLayout{.sizes = attention.sizes}.teams() * kTileKeys;
  const bool quantized = params.cache.is_quantized();
  // Dequantising gives a warp more work for each byte than one block on a multiprocessor can hide.
  // And unsplit sets that fill over half of the GPU would leave the rest of it idle.
  const int key_sets = attention.batch * attention.kv_heads;
  const bool needs_two_blocks = quantized || key_sets > gpu.multiprocessors / 2;
  const SplitPlan split = plan_few_rows(attention,
                                        {.key_sets = key_sets,
                                         .rows_per_set = attention.queries * attention.group,
                                         .max_splits = std::max(ceil_div(keys, keys_per_round), 1),
                                         .source_bytes = sizeof(TileBarriers),
                                         .values_in_keys = false,
                                         .quantized = quantized,
                                         .blocks_per_multiprocessor = needs_two_blocks ? 2 : 1,
                                         .fills_multiprocessor = true},
                                        gpu);

  // With a budget of no more sets than requests, a batch of equal lengths takes no further sets.
  const int set_blocks = split.blocks / attention.batch;
  const int shortest = kLeastKeysPerBlock * split.splits.value();
  int sets =
      std::min(attention.batch, kExtraBlocksPerMultiprocessor * gpu.multiprocessors / set_blocks);
  if (sets < 2 || keys / 2 < shortest) sets = 1;
  const DecodePlan decode{
      .split = split, .budget = {sets, shortest, kMostSets}, .set_blocks = Divisor(set_blocks)};

  LaunchShape shape = few_rows_shape(split);
  if (gpu.arch >= Arch::kSm90) shape.arch = Arch::kSm90;
  if (may_collide(params)) shape.shared_bytes = std::max(shape.shared_bytes, kCollisionBitmapBytes);
  shape.blocks =
      decode.attention_blocks() + round_up<int64_t>(collision_blocks(params), shape.cluster_size);

  const size_t merged_sets = (split.clusters > 1 ? attention.batch : 0) + (sets > 1 ? sets : 0);
  const size_t merged_tiles = merged_sets * attention.kv_heads * split.row_tiles.value();
  return {.kernel = GqaKernel::kDecode,
          .decode = decode,
          .attention = gpu.accept(shape),
          .workspace_bytes = merged_tiles * split.clusters *
                             cluster_result_bytes(split.row_fragments * kRowsPerFragment, size),
          .counter_bytes = merged_tiles * split.cluster_size.value() * sizeof(uint32_t)};
}

#ifdef ONEPASS_WITH_CUDA
void launch_decode(const GqaParams& params, const GqaPlan& plan, const onepass_context& context) {
  const bool has_tma = plan.attention.shape().arch == Arch::kSm90;
  if (params.cache.is_quantized()) {
    has_tma ? if_built<Suffix::kSm90, gqa_decode_8bit_sm90>(params, plan, context)
            : if_built<Suffix::kSm8x, gqa_decode_8bit_sm8x>(params, plan, context);
  } else {
    has_tma ? if_built<Suffix::kSm90, gqa_decode_16bit_sm90>(params, plan, context)
            : if_built<Suffix::kSm8x, gqa_decode_16bit_sm8x>(params, plan, context);
  }
}
#endif

constexpr int kLeastSteps = 8;  // Of a KV split in a prefill kernel.
constexpr int kSplitsPerMultiprocessor = 2;

int most_prefill_splits(const AttentionParams& attention, int64_t row_tiles, int steps,
                        const Gpu& gpu) {
  // One block merges all splits, and takes about as long for each as for a step.
  constexpr int kMostSplits = 32;
  const int most = std::min({steps / kLeastSteps, static_cast<int>(std::sqrt(steps)), kMostSplits});

  // A lone request has no skew to even out, so one wave will do if it is nearly full.
  const int64_t tiles = std::max<int64_t>(row_tiles * attention.kv_heads, 1);
  const auto in_one_wave = static_cast<int>(gpu.multiprocessors / tiles);
  const bool fills = attention.batch == 1 && in_one_wave > 1 &&
                     5 * in_one_wave * tiles >= int64_t{4} * gpu.multiprocessors;
  return std::max(fills ? std::min(most, in_one_wave) : most, 1);
}

Launch plan_append_kernel(const GqaParams& params, const Gpu& gpu) {
  const int block_heads =
      kAppendThreads * kAppendThreadChannels / padded_head_size(params.attention.sizes.key);
  return gpu.accept(
      {.blocks = ceil_div(appended_heads(params), block_heads), .threads = kAppendThreads});
}

AppendPlan plan_own_append(const GqaParams& params, PrefillShape shape, const Gpu& gpu) {
  const int in_token = ceil_div(params.attention.kv_heads, AppendPlan::kBundleHeads);
  const int bundles = appended_tokens(params) * in_token;
  const int shares = ceil_div(bundles, shape.bundles_in_share());
  // A share takes half as long as the shortest work tile, and supplies `group` of those. So this
  // many blocks stay well ahead of the rest. But their own first work tiles must not wait too long.
  constexpr int kMostRounds = 12;
  const int keeping_ahead = ceil_div(gpu.multiprocessors, params.attention.group + 1);
  return {.shares = shares,
          .bundles = bundles,
          .finishing_blocks = std::max(keeping_ahead, ceil_div(shares, kMostRounds)),
          .shares_in_segment = Divisor(std::max(ceil_div(shares, AppendPlan::kSegments), 1)),
          .bundles_in_token = Divisor(in_token),
          .tokens = Divisor(params.offsets.tokens)};
}

Launch plan_audit(const GqaParams& params, const Gpu& gpu) {
  if (params.attention.batch == 0 || (!params.has_tables() && !may_collide(params))) return {};
  return gpu.accept({.blocks = collision_blocks(params) + params.attention.batch,
                     .threads = kAuditThreads,
                     .shared_bytes = kCollisionBitmapBytes,
                     .overlaps_previous = true});
}

// The work tiles of either prefill kernel.
struct PrefillTiling {
  PrefillPlan plan;
  size_t partials;  // The most KV splits that leave a result in the workspace.
};

PrefillTiling tile_prefill(const GqaParams& params, int rows, int keys, int total_splits,
                           const Gpu& gpu) {
  const AttentionParams& attention = params.attention;
  // If cu_seqlens decreases, each request can have all the tokens.
  const int64_t row_tiles = ceil_div(params.offsets.tokens * attention.group, rows);
  const int64_t tiles =
      row_tiles * attention.kv_heads * (attention.batch + (params.has.packed ? 2 : 0));
  const int tile_keys = params.most_visible(ceil_div(rows, attention.group));
  const int steps = ceil_div(tile_keys, keys);
  const SplitBudget budget{.total_splits = total_splits,
                           .shortest_split = kLeastSteps,
                           .most_splits = most_prefill_splits(attention, row_tiles, steps, gpu)};
  const auto few_tiles = static_cast<int>(std::min<int64_t>(tiles, budget.total_splits));
  const int splits = std::min(few_tiles * budget.most_splits, budget.total_splits);
  return {.plan = {.blocks = std::min(splits, gpu.multiprocessors),
                   .budget = budget,
                   .group = Divisor(attention.group),
                   .work_tile_keys = tile_keys},
          .partials = static_cast<size_t>(budget.most_splits > 1 ? splits : 0)};
}

GqaPlan plan_prefill(const GqaParams& params, const Gpu& gpu) {
  const PrefillShape shape{padded_head_size(params.attention.sizes.key)};
  const int total_splits = kSplitsPerMultiprocessor * gpu.multiprocessors;
  auto [prefill, partials] = tile_prefill(params, shape.rows(), shape.keys(), total_splits, gpu);
  // Quantising needs more warps than the prefill kernel has, to hide its divisions.
  const bool quantized = params.cache.is_quantized();
  const bool follows_append = params.has.new_keys && quantized;
  if (params.has.new_keys && !quantized) {
    prefill.append = plan_own_append(params, shape, gpu);
    prefill.blocks = std::clamp(prefill.append.shares, prefill.blocks, gpu.multiprocessors);
  }
  const size_t merge_counters = partials * PrefillShape::kConsumerWarpgroups;
  return {.kernel = GqaKernel::kPrefill,
          .prefill = prefill,
          .append = follows_append ? plan_append_kernel(params, gpu) : Launch{},
          .attention = gpu.accept({.arch = Arch::kSm90a,
                                   .blocks = prefill.blocks,
                                   .threads = PrefillShape::kThreads,
                                   .shared_bytes = shape.shared_bytes(quantized),
                                   .overlaps_previous = follows_append}),
          .audit = plan_audit(params, gpu),
          .workspace_bytes = partials * shape.partial_bytes(),
          .counter_bytes = sizeof(PrefillCounters) + merge_counters * sizeof(uint32_t)};
}

GqaPlan plan_mma_prefill(const GqaParams& params, const Gpu& gpu) {
  const MmaPrefillShape shape{padded_head_size(params.attention.sizes.key)};
  // A split's result is up to twice as large as on Hopper. This many take 30 MiB.
  constexpr int kMostTotalSplits = 224;
  const int total_splits =
      std::max(std::min(kSplitsPerMultiprocessor * gpu.multiprocessors, kMostTotalSplits),
               gpu.multiprocessors);
  const auto [prefill, partials] =
      tile_prefill(params, shape.rows(), shape.keys(), total_splits, gpu);
  return {.kernel = GqaKernel::kMmaPrefill,
          .prefill = prefill,
          .append = params.has.new_keys ? plan_append_kernel(params, gpu) : Launch{},
          .attention = gpu.accept({.blocks = prefill.blocks,
                                   .threads = MmaPrefillShape::kThreads,
                                   .shared_bytes = shape.shared_bytes(),
                                   .overlaps_previous = params.has.new_keys}),
          .audit = plan_audit(params, gpu),
          .workspace_bytes = partials * shape.partial_bytes(),
          .counter_bytes = sizeof(PrefillCounters) + partials * sizeof(uint32_t)};
}

GqaPlan plan_attention(const GqaParams& params, const Gpu& gpu) {
  if (suits_decode(params)) return plan_decode(params, gpu);
  return gpu.arch == Arch::kSm90a ? plan_prefill(params, gpu) : plan_mma_prefill(params, gpu);
}

Launch plan_copy_past(const GqaParams& params, const Gpu& gpu) {
  if (!params.past.is_separate) return {};
  const int64_t heads = int64_t{params.cache.pages} * params.attention.kv_heads;
  return gpu.accept({.blocks = heads * ceil_div(params.cache.capacity, kCopyBlockRows),
                     .threads = kAppendThreads});
}

bool has_queries(const GqaParams& params) {
  const AttentionParams& attention = params.attention;
  return (attention.batch > 0 || params.has.packed) && attention.queries > 0 && attention.group > 0;
}

}  // namespace

int64_t collision_blocks(const GqaParams& params) {
  return may_collide(params) ? ceil_div(params.cache.rows(), kCollisionBlockRows) : 0;
}

GqaPlan plan_gqa(const GqaParams& params, const Gpu& gpu) {
  GqaPlan plan = has_queries(params) ? plan_attention(params, gpu) : GqaPlan{};
  plan.copy_past = plan_copy_past(params, gpu);
  return plan;
}

#ifdef ONEPASS_WITH_CUDA
void gqa_cuda(const GqaParams& params, const GqaPlan& plan, const onepass_context& context) {
  const bool quantized = params.cache.is_quantized();
  if (plan.copy_past) gqa_copy_past_cuda(params, plan.copy_past, context.stream);
  if (plan.append) gqa_append_cuda(params, plan.append, context.stream);
  switch (plan.kernel) {
    case GqaKernel::kNone:
      break;
    case GqaKernel::kDecode:
      launch_decode(params, plan, context);
      break;
    case GqaKernel::kPrefill:
      if (quantized) {
        if_built<Suffix::kSm90a, gqa_prefill_8bit_cuda>(params, plan, context);
      } else {
        if_built<Suffix::kSm90a, gqa_prefill_16bit_cuda>(params, plan, context);
      }
      break;
    case GqaKernel::kMmaPrefill:
      if_built<Suffix::kSm80, gqa_mma_prefill_cuda>(params, plan, context);
      break;
  }
  if (plan.audit) gqa_audit_cuda(params, plan.audit, context.stream);
}
#endif

}  // namespace onepass
