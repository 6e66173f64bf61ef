// gqa on the few-rows core.
//
// A short call is a chain of trips to memory: the length, then the angles and keys that it selects.
// Queries are requested before the keys, or they would queue behind them, and are rotated after.
#pragma once

#include <type_traits>

#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/coded_rows.cuh"
#include "ops/attention/gqa/decode_keys_sm90.cuh"
#include "ops/attention/gqa/head_chunk.cuh"
#include "ops/attention/gqa/variants.h"

namespace onepass {

// One chunk of a row that a block brings into shared memory. The rows are its queries and then, in
// the block that has the tile of new tokens, each new key and value in turn.
template <typename T, int kSize, typename Core>
class StagedChunk {
 public:
  static constexpr int kPerRow = HeadChunks<T, kSize>::kLanes;

  __device__ StagedChunk(const GqaParams& params, const WorkTile& item, const Core& core,
                         const GqaRequest& request, bool has_new_tile)
      : params_(params),
        item_(item),
        core_(core),
        request_(request),
        rows_(core.rows() + (has_new_tile ? 2 * params.attention.queries : 0)) {}

  // Whether any lane of the warp has a chunk in the round that starts at `first`.
  [[nodiscard]] __device__ bool has_round(int first) const {
    return first + warp_index() * kWarpSize < rows_ * kPerRow;
  }

  __device__ void load(int first) {
    row_ = not_negative(first + thread_index()) / kPerRow;
    token_ = is_query() ? core_.query_of(row_) : (row_ - core_.rows()) >> 1;
    chunk_.place(params_, is_value());
    if (!exists()) return;
    const T* query = request_.in<const T>(params_.attention.q, token_, core_.head_of(row_));
    const T* key = request_.in<const T>(params_.k, token_, item_.kv_head);
    const T* value = request_.in<const T>(params_.v, token_, item_.kv_head);
    const T* new_row = is_value() ? value : key;
    chunk_.load(params_, {is_query() ? query : new_row});
    chunk_.load_angles(params_.rotary, {params_.table_row(request_, token_)});
    if (!is_query()) place_ = params_.destination(request_, token_);
  }

  __device__ void transform_and_store(float score_factor) {
    if (params_.has.norms) {
      const FloatArray weight = is_query() ? params_.q_norm_weight : params_.k_norm_weight;
      chunk_.normalize(params_, is_value() ? FloatArray{} : weight);
    }
    if (!exists()) return;
    chunk_.rotate(params_.rotary);
    if (is_query()) {
      if constexpr (Core::kQuantized) chunk_.take_key_scales(params_, item_.kv_head, score_factor);
      chunk_.for_each([&](int /*head*/, int channel, const Vector<T>& vector) {
        store_shared(core_.staged_query(row_, channel), vector);
      });
      return;
    }
    const Operand operand = is_value() ? Operand::kValues : Operand::kKeys;
    std::byte* cached = params_.cache.row(operand, place_, item_.kv_head);
    const auto tile = core_.tile_of(Core::kTeams - 1, 0);
    chunk_.template encode<Core::kQuantized>(
        params_, operand, item_.kv_head, [&](int byte, auto words) {
          store_shared(CachedKeys<T, Core>::in_tile(tile, operand, token_, byte),
                       place_ ? words : decltype(words){});
          if (item_.first_row == 0) store_in_row(params_.cache, cached, byte, words);
        });
  }

 private:
  [[nodiscard]] __device__ bool exists() const { return row_ < rows_ && token_ < request_.tokens; }
  [[nodiscard]] __device__ bool is_query() const { return row_ < core_.rows(); }
  [[nodiscard]] __device__ bool is_value() const {
    return !is_query() && ((row_ - core_.rows()) & 1) != 0;
  }

  const GqaParams& params_;
  const WorkTile& item_;
  const Core& core_;
  const GqaRequest& request_;
  int rows_;
  HeadChunks<T, kSize> chunk_;
  int row_ = 0;
  int token_ = 0;
  CacheLocation place_;
};

template <typename T, typename Core>
__device__ void store_decoded(const GqaParams& params, const Core& core, const WorkTile& item,
                              const GqaRequest& request, int row, int channel, PartialQuad total) {
  const AttentionParams& attention = params.attention;
  const int token = core.query_of(row);
  const int head = core.head_of(row);
  if (channel >= attention.sizes.value || token >= request.span) return;
  if constexpr (Core::kQuantized) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      total.values[i] *= params.cache.v_scale.at(item.kv_head, channel + i);
  }
  store_normalized(request.in<T>(attention.out, token, head) + channel, total,
                   attention.sink(head));
  if (channel == 0 && params.has.log_sum_exp)
    *request.in<float>(params.log_sum_exp, token, head) = total.max + log_approx(total.sum);
}

// In a packed batch, no item holds the end of a request that is too long, or the batch's two ends.
template <typename T>
__device__ void pad_beyond_items(const GqaParams& params, const GqaRequest& request, int kv_head) {
  const AttentionParams& attention = params.attention;
  const int first = request.offset + min(request.span, attention.queries);
  const int end =
      request.batch + 1 == attention.batch ? params.offsets.tokens : request.offset + request.span;
  const int leading = request.batch == 0 ? request.offset : 0;
#pragma unroll 1
  for (int i = warp_index(); i < leading + end - first; i += kFewRowsWarps) {
    const int token = i < leading ? i : first + i - leading;
    const bool is_own = i >= leading && token < request.offset + request.span;
#pragma unroll 1
    for (int head = kv_head * attention.group; head < (kv_head + 1) * attention.group; ++head)
      fill_results<T>(params, 0, token, head, /*is_bad=*/is_own);
  }
}

// The blocks after those of all shares look for collisions.
__device__ inline void watch_for_collisions(const GqaParams& params, int block) {
  const int queries = params.attention.queries;
  CollisionWatch::run(params, block, params.attention.batch * queries, [&](int index) {
    return GqaToken{params.request(index / queries), index % queries};
  });
}

template <typename T, int kSize, int kFragments, bool kQuantized>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    gqa_decode(const __grid_constant__ DecodePlan plan, MergeScratch scratch,
               const __grid_constant__ GqaParams params, const __grid_constant__ CacheMaps maps) {
  using Format = std::conditional_t<kQuantized, CodedRows<T, kSize, kFragments>,
                                    PlainRows<T, kSize, kSize, kFragments>>;
  using Core = FewRowsAttention<T, kSize, kSize, kFragments, Format>;
  static_assert(Core::layout_of(false).queries_offset() >= CollisionWatch::kSharedBytes);
  follow_previous_launch();
  const SplitPlan& split = plan.split;
  const DecodeShares shares(params, plan);

  const auto [place, block] = plan.request_blocks.divide(block_index());
  const bool is_first_share = place < params.attention.batch;
  DecodeShare share = DecodeShare::whole(place);
  if (!is_first_share) [[unlikely]] {
    if (block_index() >= plan.share_blocks()) {
      watch_for_collisions(params, block_index() - plan.share_blocks());
      return;
    }
    share = shares.later(place - params.attention.batch);
    if (share.batch == DecodeShare::kNoRequest) return;
  }
  if (params.seq_lens) prefetch_to_l1(params.seq_lens.address(share.batch));
  WorkTile item = WorkTile::of_block(split, Core::kRows, block);
  item.key_set = share.batch;
  item.split += share.share * split.splits.value();

  const bool has_new_tile = params.has.new_keys && item.split + 1 == split.splits.value();
  Core core(params.attention, split, item,
            {.batch = share.batch, .first = 0, .count = params.attention.queries},
            /*values_in_keys=*/false);
  CachedKeys<T, Core> keys(params, maps, split, item, core, has_new_tile);
  const GqaRequest request = params.request(share.batch);
  if constexpr (Core::kTeamWarps > 1) __syncthreads();
  __syncwarp();

  StagedChunk<T, kSize, Core> staged(params, item, core, request, has_new_tile);
  if (staged.has_round(0)) staged.load(0);
  if (is_first_share) share = shares.first_of(request);
  keys.select(request, share.shares, split, core);
  keys.fetch_first_tiles(core);
  keys.prepare_masks(core);

  // The item's blocks share this search, while their first tiles are on their way.
  const Searcher searcher{item.split * kFewRowsThreads + thread_index(),
                          share.shares * split.splits.value() * kFewRowsThreads};
  const bool is_bad = !is_sound(params, request, searcher, ReportBadValue{params.log});

  const float factor = kQuantized ? score_factor(params, item.kv_head) : 1;
  if constexpr (kQuantized) core.format().set_coding(params.cache.dtype, factor);
  for (int first = 0; staged.has_round(first); first += kFewRowsThreads) {
    if (first > 0) staged.load(first);
    staged.transform_and_store(factor);
  }
  if (any_thread(is_bad)) core.format().poison();
  core.load_query_fragments();
  core.attend(keys);
  core.merge(scratch, share.meeting(plan, item.index),
             [&](int row, int channel, const PartialQuad& total) {
               store_decoded<T>(params, core, item, request, row, channel, total);
             });
  if (params.has.packed && item.split == 0 && item.first_row == 0) [[unlikely]]
    pad_beyond_items<T>(params, request, item.kv_head);
}

template <bool kQuantized>
void launch_gqa_decode(const GqaParams& params, const DecodePlan& plan,
                       const onepass_context& context) {
  const CacheMaps maps = CacheMaps::of(params, kTileKeys);
  const int64_t watchers = CollisionWatch::blocks(params);
  const LaunchShape shape{
      .blocks = plan.share_blocks() + round_up<int64_t>(watchers, plan.split.cluster_size.value()),
      .threads = kFewRowsThreads,
      .cluster_size = plan.split.cluster_size.value(),
      .shared_bytes = plan.split.shared_bytes};
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    with_constant<1, 2>(plan.split.row_fragments, [&]<int kFragments>() {
      launch<gqa_decode<T, kSize, kFragments, kQuantized>>(shape, context.stream, plan,
                                                           MergeScratch::of(context), params, maps);
    });
  });
}

}  // namespace onepass
