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
      uint32_t bits = finite_bits(vectors_[0], row_.dtype) | finite_bits(vectors_[1], row_.dtype)
                                                                 << kVectorSize;
      const PrefixSum found = block_prefix_sum(__popc(bits), list.scan_scratch.data());
      if (count + found.total > ColumnList::kCapacity) break;

      const int first_column = round_start_ + thread_offset_;
      round_start_ += round_stride_;
      if (!done()) load_round();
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
    return not_negative(count + (kTeams - team) * kTileKeys - 1) / (kTeams * kTileKeys);
  }

  // -1 past the end of the list.
  [[nodiscard]] __device__ int column_at(int step, int key) const {
    const int place = (step * kTeams + team) * kTileKeys + key;
    return place < count ? list.columns[place] : -1;
  }

  template <typename Tile>
  __device__ void fetch(const Turn& turn, const Tile& tile) const {
    if (turn.step < steps()) {
      __syncwarp();
      tile.gather([&](int key) {
        const int column = column_at(turn.step, key);
        const auto row = static_cast<uint32_t>(column);  // Cheaper to multiply.
        return KeyRow<T>{k + row * k_stride, v + row * v_stride, column >= 0};
      });
    }
    commit_copies();
  }

  template <typename Tile>
  __device__ void wait(const Turn& /*turn*/, const Tile& /*tile*/) const {
    wait_for_copies<kStages - 1>();
    __syncwarp();
  }

  [[nodiscard]] __device__ auto mask(int step, int key) const {
    const int column = column_at(step, key);
    const float bias = column >= 0 ? load_real(mask_row, column) : -kInfinity;
    return [bias](float score, int /*query*/) {
      return bias == -kInfinity ? -kInfinity : score + bias;
    };
  }
};

// Starts copying the queries to where the core expects them, as one group of copies.
template <int kKeySize, typename Core>
__device__ void stage_queries(const Core& core) {
  constexpr int kThreadsPerRow = kFewRowsThreads / Core::kRows;
  const int row = thread_index() / kThreadsPerRow;
  const auto* source = core.query_row(row);
#pragma unroll
  for (int first = 0; first < kKeySize; first += kThreadsPerRow * kVectorSize) {
    const int channel = first + thread_index() % kThreadsPerRow * kVectorSize;
    if (channel < kKeySize) {
      copy_async(core.staged_query(row, channel), source + channel, row < core.rows());
    }
  }
  commit_copies();
}

template <typename T, int kKeySize, int kValueSize, int kFragments>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    masked_attention_gather(const __grid_constant__ FewRowsPlan plan, MergeScratch scratch,
                            const __grid_constant__ MaskedAttentionParams params) {
  using Core = FewRowsAttention<T, kKeySize, kValueSize, kFragments>;
  const auto item = FewRowsItem::of_block(plan, Core::kRows);
  const auto [batch, query] = params.queries.divide(item.key_set);
  MaskScan scan(params.mask_row(batch, query), params.columns, item.split, plan.splits.value());
  Core core(params.attention, plan, item, {.batch = batch, .first = query, .count = 1},
            plan.values_in_keys);
  stage_queries<kKeySize>(core);

  auto& list = core.template source_memory<ColumnList>();
  ListedKeys<T, Core::kTeams> keys{.k = params.k.at<const T>(batch, 0, item.kv_head),
                                   .v = params.v.at<const T>(batch, 0, item.kv_head),
                                   .k_stride = params.k.strides[1],
                                   .v_stride = params.v.strides[1],
                                   .mask_row = params.mask_row(batch, query),
                                   .list = list,
                                   .team = core.team(),
                                   .count = 0};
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
        launch_few_rows<masked_attention_gather<T, kKeySize, kValueSize, kFragments>>(plan, context,
                                                                                      params);
      });
}

}  // namespace onepass
