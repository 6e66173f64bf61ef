// masked_attention on the few-rows core.
//
// Each split scans its own slice of the query's mask row, lists the visible columns in shared
// memory, and attends to them whenever the list is full. No list is global, so none can overflow,
// and any mask is exact.
#include <array>

#include "ops/attention/few_rows.cuh"
#include "ops/attention/mask_bits.cuh"
#include "ops/attention/masked_attention.h"

namespace onepass {
namespace {

// Walks a split's slice of a mask row in rounds, in which each thread takes one run of columns.
class MaskScan {
 public:
  __device__ MaskScan(Reals row, int width, int split, int splits)
      : row_(row),
        width_(width),
        round_start_(split * kMaskRun),
        thread_offset_(thread_index() * splits * kMaskRun),
        round_stride_(kFewRowsThreads * splits * kMaskRun) {
    load_round();
  }

  [[nodiscard]] __device__ bool done() const { return round_start_ >= width_; }

  // Lists the visible columns of as many rounds as fit, and returns their number. The whole block
  // calls this together.
  __device__ int fill(ColumnList& list) {
    int count = 0;
    while (!done()) {
      uint32_t bits = finite_bits(vectors_[0], row_.dtype) |
                      finite_bits(vectors_[1], row_.dtype) << kVectorSize;
      const PrefixSum found = block_prefix_sum(__popc(bits), list.scan_scratch.data());
      if (count + found.total > ColumnList::kCapacity) break;

      const int first_column = round_start_ + thread_offset_;
      round_start_ += round_stride_;
      load_round();
      for (int place = count + found.before; bits != 0; ++place) {
        list.columns[place] = first_column + pop_lowest_bit(bits);
      }
      count += found.total;
      __syncthreads();
    }
    return count;
  }

 private:
  __device__ void load_round() {
    const int column = round_start_ + thread_offset_;
    vectors_ = {load_mask_vector(row_, column, width_),
                load_mask_vector(row_, column + kVectorSize, width_)};
  }

  Reals row_;
  int width_;
  int round_start_;
  int thread_offset_;
  int round_stride_;
  std::array<MaskVector, kMaskRun / kVectorSize> vectors_;
};

// The key source: the listed columns, dealt to the block's teams a tile at a time.
template <typename T, int kTeams>
struct ListedKeys {
  const T* k;  // Column 0 of the item's KV head.
  const T* v;
  int64_t k_stride;
  int64_t v_stride;
  Reals mask_row;
  const ColumnList& list;
  int team;
  int count;

  [[nodiscard]] __device__ int steps() const {
    return ceil_div(ceil_div(count, kTileKeys) - team, kTeams);
  }

  // -1 past the end of the list.
  [[nodiscard]] __device__ int column_at(int step, int key) const {
    const int place = (step * kTeams + team) * kTileKeys + key;
    return place < count ? list.columns[place] : -1;
  }

  [[nodiscard]] __device__ KeyRow<T> row(int step, int key) const {
    const int column = column_at(step, key);
    return {k + column * k_stride, v + column * v_stride, column >= 0};
  }

  __device__ void arrived(int /*step*/, SharedRows<T> /*tile*/) const {}

  [[nodiscard]] __device__ auto mask(int step, int key) const {
    const int column = column_at(step, key);
    const float bias = column >= 0 ? load_real(mask_row, column) : -kInfinity;
    return [bias](float score, int /*query*/) {
      return bias == -kInfinity ? -kInfinity : score + bias;
    };
  }
};

template <typename T, int kKeySize, int kValueSize, int kFragments>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    masked_attention_gather(const __grid_constant__ MaskedAttentionParams params,
                            const __grid_constant__ FewRowsPlan plan, MergeScratch scratch) {
  using Core = FewRowsAttention<T, kKeySize, kValueSize, kFragments>;
  const FewRowsItem item = Core::find_item(plan);
  const auto [batch, query] = params.queries.divide(item.sequence);
  Core core(params.attention, plan, item, plan.values_in_keys, batch, query, /*queries=*/1);
  auto& list = *static_cast<ColumnList*>(core.source_memory());
  ListedKeys<T, Core::kTeams> keys{.k = params.k.at<const T>(batch, 0, item.kv_head),
                                   .v = params.v.at<const T>(batch, 0, item.kv_head),
                                   .k_stride = params.k.strides[1],
                                   .v_stride = params.v.strides[1],
                                   .mask_row = params.mask_row(batch, query),
                                   .list = list,
                                   .team = Core::team(),
                                   .count = 0};

  MaskScan scan(keys.mask_row, params.columns, item.split, plan.splits.value());
  core.fetch_queries();
  for (bool first = true; first || !scan.done(); first = false) {
    if (!first) __syncthreads();  // The list is about to be overwritten.
    keys.count = scan.fill(list);
    core.fetch_first_tiles(keys);
    if (first) {
      wait_for_copies<kStages>();
      __syncthreads();
      core.take_queries();
    }
    core.attend(keys);
  }
  core.finish(scratch);
}

}  // namespace

void masked_attention_cuda(const MaskedAttentionParams& params, const FewRowsPlan& plan,
                           const onepass_context& context) {
  with_few_rows_variant<64, 96, 128, 256, 512, 576>(
      params.attention, plan, [&]<typename T, int kKeySize, int kValueSize, int kFragments>() {
        launch_few_rows<masked_attention_gather<T, kKeySize, kValueSize, kFragments>>(params, plan,
                                                                                      context);
      });
}

}  // namespace onepass
