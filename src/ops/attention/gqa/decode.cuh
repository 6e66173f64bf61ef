// gqa's decode kernel: split-KV attention for a few new tokens, which it also appends.
//
// Its main loop, softmax and merge are the few-rows core's (few_rows/mainloop.cuh, which lists the
// core's barriers). Its key source is tma_keys_sm90.cuh or copied_keys_sm8x.cuh. It adds these
// barriers:
//
//   Barrier             Count            Who arrives                  Who waits
//   __syncthreads       128              the block, if a team has     the block, for the TMA
//                                        several warps, with TMA      barriers' initialisation
//   any_thread          128              the block                    the block, for Q and the new
//                                                                     tokens in shared memory
//
// A short call is a chain of trips to memory: the length, then the angles and keys that it selects.
// Queries are requested before the keys, or they would queue behind them, and are rotated after.
#pragma once

#include <type_traits>

#include "device/launch.cuh"
#include "ops/attention/few_rows/mainloop.cuh"
#include "ops/attention/few_rows/rows_8bit.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/gqa/norm_rope.cuh"
#include "ops/attention/gqa/paged_keys.cuh"

namespace onepass {

// ---- Scheduler: which split set of which request a block takes ----------------------------------
//
// gqa_plan.h describes split sets. Every warp works out its own from the lengths, so there is no
// planning launch and no barrier. Most read only enough lengths to know that their request has one.

struct SplitSet {
  static constexpr int kNoRequest = -1;

  int batch;
  int index;  // Among the request's sets.
  int count;
  int earlier_merged;  // The sets of earlier requests that merge through the workspace.

  __device__ static SplitSet whole(int batch) { return {batch, 0, 1, batch}; }

  // `work_tile` is counted within the request.
  [[nodiscard]] __device__ MergeSlot merge_slot(const DecodePlan& plan, int work_tile) const {
    const SplitPlan& split = plan.split;
    const int first = earlier_merged * split.kv_heads.value() * split.row_tiles.value();
    return {.clusters = count * split.clusters,
            .first_result = (first + work_tile * count) * split.clusters,
            .work_tile = first + work_tile};
  }
};

class DecodeScheduler {
 public:
  __device__ DecodeScheduler(const GqaParams& params, const DecodePlan& plan)
      : params_(params), plan_(plan) {}

  [[nodiscard]] __device__ SplitSet first_set(const GqaRequest& request) const {
    const SplitBudget& budget = plan_.budget;
    const int keys = params_.visible(request).size();
    const auto stays_whole = [&](int each) {
      return plan_.split.clusters == 1 && budget.splits(keys, each) == 1;
    };
    if (budget.total_splits == 1 || stays_whole(budget.shortest_split))
      return SplitSet::whole(request.batch);
    const int64_t enough =
        plan_.split.clusters == 1 ? budget.total_that_leaves_whole(keys) : INT64_MAX;
    const int length = set_length(request.batch, enough);
    if (stays_whole(length)) return SplitSet::whole(request.batch);
    return find(length,
                [&](int batch, int /*earlier*/) { return batch == request.batch ? 0 : -1; });
  }

  // A request's sets after its first are *extra*. Those of all requests are numbered in order.
  [[nodiscard]] __device__ SplitSet extra_set(int number) const {
    return find(set_length(0, INT64_MAX), [&](int /*batch*/, int earlier) {
      return number >= earlier ? number - earlier + 1 : -1;
    });
  }

 private:
  [[nodiscard]] __device__ int keys_of(int batch) const {
    return params_.visible(params_.request(batch)).size();
  }

  // The keys for each set, from the sum of all lengths. It stops once the sum is `enough`, with a
  // result that may be too low. The sum wraps round from `start`, the caller's own request, so that
  // a run of short requests is not read by all the others.
  [[nodiscard]] __device__ int set_length(int start, int64_t enough) const {
    const int requests = params_.attention.batch;
    int64_t total = 0;
#pragma unroll 1
    for (int first = 0; first < requests && any_lane(total < enough); first += kWarpSize) {
      const int distance = first + lane_index();
      const int batch = start + distance - (distance < requests - start ? 0 : requests);
      total += sum_warp(int64_t{distance < requests ? keys_of(batch) : 0});
    }
    return plan_.budget.split_length(total);
  }

  // index_in(batch, the extra sets of earlier requests) gives the index that the wanted set would
  // have in that request. The first request that has such a set is the one.
  template <typename IndexIn>
  [[nodiscard]] __device__ SplitSet find(int length, IndexIn index_in) const {
    int earlier_extra = 0;
    int earlier_merged = 0;
#pragma unroll 1
    for (int first = 0; first < params_.attention.batch; first += kWarpSize) {
      const int batch = first + lane_index();
      const int count =
          batch < params_.attention.batch ? plan_.budget.splits(keys_of(batch), length) : 0;
      const PrefixSum extra = warp_prefix_sum(max(count - 1, 0));
      const PrefixSum merged = warp_prefix_sum(count * plan_.split.clusters > 1 ? count : 0);
      const int index = index_in(batch, earlier_extra + extra.before);
      if (uint32_t owners = ballot(index >= 0 && index < count); owners != 0) {
        const bool is_owner = lane_index() == pop_lowest_bit(owners);
        const auto owned = [&](int value) { return sum_warp(is_owner ? value : 0); };
        return {owned(batch), owned(index), owned(count), earlier_merged + owned(merged.before)};
      }
      earlier_extra += extra.total;
      earlier_merged += merged.total;
    }
    return {.batch = SplitSet::kNoRequest};
  }

  const GqaParams& params_;
  const DecodePlan& plan_;
};

// ---- Prologue: the queries and the new tokens ---------------------------------------------------

// One chunk of a row that a block brings into shared memory. The rows are its queries and then, in
// the block that has the tile of new tokens, each new key and value in turn.
template <typename T, int kSize, typename Core>
class StagedChunk {
 public:
  static constexpr int kPerRow = HeadChunks<T, kSize>::kLanes;

  __device__ StagedChunk(const GqaParams& params, const WorkTile& work, const Core& core,
                         const GqaRequest& request, bool has_new_tile)
      : params_(params),
        work_(work),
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
    chunk_.choose_channels(params_, is_value());
    if (!exists()) return;
    const T* query = request_.in<const T>(params_.attention.q, token_, core_.head_of(row_));
    const T* key = request_.in<const T>(params_.k, token_, work_.kv_head);
    const T* value = request_.in<const T>(params_.v, token_, work_.kv_head);
    const T* new_row = is_value() ? value : key;
    chunk_.load(params_, {is_query() ? query : new_row});
    chunk_.load_angles(params_.rotary, {params_.table_row(request_, token_)});
    if (!is_query()) destination_ = params_.destination(request_, token_);
  }

  __device__ void transform_and_store(float score_factor) {
    if (params_.has.norms) {
      const FloatArray weight = is_query() ? params_.q_norm_weight : params_.k_norm_weight;
      chunk_.normalize(params_, is_value() ? FloatArray{} : weight);
    }
    if (!exists()) return;
    chunk_.rotate(params_.rotary);
    if (is_query()) {
      if constexpr (Core::kQuantized) chunk_.fold_key_scales(params_, work_.kv_head, score_factor);
      chunk_.for_each([&](int /*head*/, int channel, const Vector<T>& vector) {
        store_shared(core_.staged_query(row_, channel), vector);
      });
      return;
    }
    const Operand operand = is_value() ? Operand::kValues : Operand::kKeys;
    std::byte* cached = params_.cache.row(operand, destination_, work_.kv_head);
    const auto tile = core_.tile_of(Core::kTeams - 1, 0);
    chunk_.template encode<Core::kQuantized>(
        params_, operand, work_.kv_head, [&](int byte, auto words) {
          store_shared(CachedKeys<T, Core>::in_tile(tile, operand, token_, byte),
                       destination_ ? words : decltype(words){});
          if (work_.first_row == 0) store_in_row(params_.cache, cached, byte, words);
        });
  }

 private:
  [[nodiscard]] __device__ bool exists() const { return row_ < rows_ && token_ < request_.tokens; }
  [[nodiscard]] __device__ bool is_query() const { return row_ < core_.rows(); }
  [[nodiscard]] __device__ bool is_value() const {
    return !is_query() && ((row_ - core_.rows()) & 1) != 0;
  }

  const GqaParams& params_;
  const WorkTile& work_;
  const Core& core_;
  const GqaRequest& request_;
  int rows_;
  HeadChunks<T, kSize> chunk_;
  int row_ = 0;
  int token_ = 0;
  CacheLocation destination_;
};

// ---- Epilogue -----------------------------------------------------------------------------------

// Stores four channels of a row, once all of its KV splits are merged.
template <typename T, typename Core>
__device__ void store_decoded(const GqaParams& params, const Core& core, const WorkTile& work,
                              const GqaRequest& request, int row, int channel, PartialQuad total) {
  const AttentionParams& attention = params.attention;
  const int token = core.query_of(row);
  const int head = core.head_of(row);
  if (channel >= attention.sizes.value || token >= request.span) return;
  if constexpr (Core::kQuantized) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      total.values[i] *= params.cache.v_scale.at(work.kv_head, channel + i);
  }
  store_normalized(request.in<T>(attention.out, token, head) + channel, total,
                   attention.sink(head));
  if (channel == 0 && params.has.log_sum_exp)
    *request.in<float>(params.log_sum_exp, token, head) = total.max + log_approx(total.sum);
}

// Fills the rows of a packed batch that no work tile holds: the padding before the first request
// and after the last, and the end of a request that has more than max_tokens.
template <typename T>
__device__ void fill_beyond_work_tiles(const GqaParams& params, const GqaRequest& request,
                                       int kv_head) {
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

// ---- The kernel and its launch ------------------------------------------------------------------

// The grid is each request's first split set, then the extra sets, then the blocks that do this.
__device__ inline void check_collisions(const GqaParams& params, int block) {
  const int queries = params.attention.queries;
  CollisionCheck::run(params, block, params.attention.batch * queries, [&](int index) {
    return GqaToken{params.request(index / queries), index % queries};
  });
}

template <template <typename, typename> typename Source, typename Maps, typename T, int kSize,
          int kFragments, bool kQuantized>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    gqa_decode(const __grid_constant__ DecodePlan plan, MergeScratch scratch,
               const __grid_constant__ GqaParams params, const __grid_constant__ Maps maps) {
  using Format = std::conditional_t<kQuantized, QuantizedRows<T, kSize, kFragments>,
                                    PlainRows<T, kSize, kSize, kFragments>>;
  using Core = FewRowsAttention<T, kSize, kSize, kFragments, Format>;
  using Keys = Source<T, Core>;
  follow_previous_launch();

  // Find the block's work.
  const SplitPlan& split = plan.split;
  const DecodeScheduler scheduler(params, plan);

  const auto [set_number, block] = plan.set_blocks.divide(block_index());
  const bool is_first_set = set_number < params.attention.batch;
  SplitSet set = SplitSet::whole(set_number);
  if (!is_first_set) [[unlikely]] {
    if (block_index() >= plan.attention_blocks()) {
      check_collisions(params, block_index() - plan.attention_blocks());
      return;
    }
    set = scheduler.extra_set(set_number - params.attention.batch);
    if (set.batch == SplitSet::kNoRequest) return;
  }
  if (params.seq_lens) prefetch_to_l1(params.seq_lens.address(set.batch));
  WorkTile work = WorkTile::of_block(split, Core::kRows, block);
  work.key_set = set.batch;
  work.split += set.index * split.splits.value();

  const bool has_new_tile = params.has.new_keys && work.split + 1 == split.splits.value();
  Core core(params.attention, split, work,
            {.batch = set.batch, .first = 0, .count = params.attention.queries},
            /*values_in_keys=*/false);
  Keys keys(params, maps, split, work, core, has_new_tile);
  const GqaRequest request = params.request(set.batch);
  if constexpr (Keys::kUsesTma && Core::kTeamWarps > 1) __syncthreads();
  __syncwarp();

  // Start the loads: queries and new tokens first, then the first key tiles.
  StagedChunk<T, kSize, Core> staged(params, work, core, request, has_new_tile);
  if (staged.has_round(0)) staged.load(0);
  if (is_first_set) set = scheduler.first_set(request);
  keys.select(request, set.count, split, core);
  keys.fetch_first_tiles(core);
  keys.prepare_masks(core);

  // The work tile's blocks check the request's values together, while their first tiles load.
  const Searcher searcher{work.split * kFewRowsThreads + thread_index(),
                          set.count * split.splits.value() * kFewRowsThreads};
  const bool is_bad = !is_sound(params, request, searcher, ReportBadValue{params.log});

  // Normalise and rotate into shared memory, and append.
  const float factor = kQuantized ? score_factor(params, work.kv_head) : 1;
  if constexpr (kQuantized) core.format().set_quantization(params.cache.dtype, factor);
  for (int first = 0; staged.has_round(first); first += kFewRowsThreads) {
    if (first > 0) staged.load(first);
    staged.transform_and_store(factor);
  }
  if (any_thread(is_bad)) core.format().poison();
  core.load_query_fragments();

  // The main loop, and then the merge with the epilogue.
  core.attend(keys);
  core.merge(scratch, set.merge_slot(plan, work.index),
             [&](int row, int channel, const PartialQuad& total) {
               store_decoded<T>(params, core, work, request, row, channel, total);
             });
  if (params.has.packed && work.split == 0 && work.first_row == 0) [[unlikely]]
    fill_beyond_work_tiles<T>(params, request, work.kv_head);
}

template <template <typename, typename> typename Source, typename Maps, bool kQuantized>
void launch_gqa_decode(const GqaParams& params, const GqaPlan& plan,
                       const onepass_context& context) {
  const Maps maps = Maps::of(params, kTileKeys);
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    with_constant<1, 2>(plan.decode.split.row_fragments, [&]<int kFragments>() {
      launch<gqa_decode<Source, Maps, T, kSize, kFragments, kQuantized>>(
          plan.attention, context.stream, plan.decode, MergeScratch::of(context), params, maps);
    });
  });
}

}  // namespace onepass
