// gqa on the few-rows core.
//
// A short call is a chain of trips to memory: the length, then the angles and keys that it selects.
// Queries are requested before the keys, or they would queue behind them, and are rotated after.
#include <array>

#include "ops/attention/cached_keys_hopper.cuh"
#include "ops/attention/rotary.cuh"

namespace onepass {
namespace {

// One chunk of a row that a block brings into shared memory. The rows are its queries and then, in
// the block that has the tile of new tokens, each new key and value in turn.
template <typename T, int kSize, typename Core>
class StagedChunk {
 public:
  static constexpr int kPerRow = kSize / kChunkChannels;

  __device__ StagedChunk(const GqaParams& params, const ItemSplit& item, const Core& core,
                         GqaRequest request)
      : params_(params), item_(item), core_(core), request_(request) {}

  __device__ void load(unsigned index) {
    row_ = static_cast<int>(index / kPerRow);
    token_ = is_query() ? core_.query_of(row_) : (row_ - core_.rows()) >> 1;
    if (token_ >= request_.tokens) return;
    const T* new_row = is_value() ? params_.v.at<const T>(item_.key_set, token_, item_.kv_head)
                                  : params_.k.at<const T>(item_.key_set, token_, item_.kv_head);
    const T* head = is_query() ? core_.query_row(row_) : new_row;
    chunk_.load(head, index % kPerRow, params_.rotary, is_value());
    chunk_.load_angles(params_.rotary, params_.table_row(item_.key_set, request_, token_));
  }

  __device__ void rotate_and_store() {
    if (token_ >= request_.tokens) return;
    chunk_.rotate(params_.rotary);
    const auto tile = core_.tile_of(Core::kTeams - 1, 0);
    chunk_.store_with([&](int channel, const Vector<T>& vector) {
      const SharedAddress in_tile =
          (is_value() ? tile.values : tile.keys) + swizzled(token_, channel);
      store_shared(is_query() ? core_.staged_query(row_, channel) : in_tile, vector);
    });
    if (!is_query() && item_.first_row == 0) {
      const int slot = request_.past + token_;
      chunk_.store(is_value() ? params_.v_cache.at<T>(item_.key_set, item_.kv_head, slot)
                              : params_.k_cache.at<T>(item_.key_set, item_.kv_head, slot));
    }
  }

 private:
  [[nodiscard]] __device__ bool is_query() const { return row_ < core_.rows(); }
  [[nodiscard]] __device__ bool is_value() const {
    return !is_query() && ((row_ - core_.rows()) & 1) != 0;
  }

  const GqaParams& params_;
  const ItemSplit& item_;
  const Core& core_;
  GqaRequest request_;
  RotaryChunk<T> chunk_;
  int row_ = 0;
  int token_ = INT32_MAX;  // Until a load, it acts as padding.
};

template <typename T, int kSize, int kFragments>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    gqa_decode(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
               const __grid_constant__ GqaParams params, const __grid_constant__ CacheMaps maps) {
  using Core = FewRowsAttention<T, kSize, kSize, kFragments>;
  const auto item = ItemSplit::of_block(plan, Core::kRows);
  const int batch = item.key_set;
  const int queries = params.attention.queries;

  const bool has_new_tile = params.appends_in_place() && item.split + 1 == plan.splits.value();
  Core core(params.attention, plan, item, {.batch = batch, .first = 0, .count = queries},
            /*values_in_keys=*/false);
  CachedKeys<T, kSize, kFragments> keys(params, maps, plan, item, core, has_new_tile);
  const GqaRequest request = params.request_of_length(params.seq_lens[batch]);
  if constexpr (Core::kTeamWarps > 1) __syncthreads();

  StagedChunk<T, kSize, Core> staged(params, item, core, request);
  const int chunks = (core.rows() + (has_new_tile ? 2 * queries : 0)) * staged.kPerRow;
  if (thread_index() < chunks) staged.load(thread_index());
  const int rows = min(request.tokens * params.attention.group - item.first_row, core.rows());
  keys.select(request, rows, plan, core);
  core.fetch_first_tiles(keys);

  for (int next = thread_index() + kFewRowsThreads;; next += kFewRowsThreads) {
    staged.rotate_and_store();
    if (next >= chunks) break;
    staged.load(next);
  }
  __syncthreads();
  core.take_queries();
  core.attend(keys);
  core.finish(scratch);
}

CacheMaps map_caches(const GqaParams& params) {
  if (params.max_length == 0) return {};  // No tile is ever fetched.
  const AttentionParams& attention = params.attention;
  const std::array shape{attention.batch, attention.kv_heads, params.max_length,
                         attention.sizes.key};
  return {.keys = make_tensor_map(params.k_cache, shape, kTileKeys),
          .values = make_tensor_map(params.v_cache, shape, kTileKeys)};
}

}  // namespace

void gqa_attend_cuda(const GqaParams& params, const SplitPlan& plan,
                     const onepass_context& context) {
  const CacheMaps maps = map_caches(params);
  with_few_rows_variant<64, 96, 128, 256>(
      params.attention, plan, [&]<typename T, int kSize, int, int kFragments>() {
        launch_few_rows<gqa_decode<T, kSize, kFragments>>(plan, context, params, maps);
      });
}

}  // namespace onepass
