// masked_attention on the few-rows core, whose barriers are in few_rows/mainloop.cuh.
//
// Each KV split scans its own slice of the query's mask row, lists the visible columns in shared
// memory, and attends to them whenever the list is full. No list is global, so none can overflow,
// and any mask is exact.
#include <array>
#include <cstdint>
#include <type_traits>

#include "ops/attention/few_rows/gathered_keys.cuh"
#include "ops/attention/gather/core_launch.cuh"
#include "ops/attention/masked/mask_bits.cuh"
#include "ops/attention/masked/masked_plan.h"
#include "ops/attention/masked/q8_rows.h"

namespace onepass {
namespace {

// ---- Gathering q8_0 rows ------------------------------------------------------------------------

// These rows are too loosely aligned for cp.async, so they pass through registers, where they are
// dequantised to float16.

// Eight channels of a row, as stored. Until they are loaded, they are zeros.
class Q8Vector {
 public:
  __device__ void load(const uint8_t* row, int channel) {
    const Q8Block& block = reinterpret_cast<const Q8Block*>(row)[channel / Q8Block::kChannels];
    const auto* pairs = reinterpret_cast<const char2*>(&block.codes[channel % Q8Block::kChannels]);
    scale_ = block.scale;
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) pairs_[i] = pairs[i];
  }

  [[nodiscard]] __device__ Vector<Float16> dequantize() const {
    const float scale = to_float(scale_);
    Vector<Float16> values;
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) {
      values.words[i] = pack_pair<Float16>(scale * static_cast<float>(pairs_[i].x),
                                           scale * static_cast<float>(pairs_[i].y));
    }
    return values;
  }

 private:
  Float16 scale_{};
  std::array<char2, kVectorSize / 2> pairs_{};
};

// Like KeyTile::gather, but done when it returns. Four lanes take a block.
template <typename Tile, typename RowOf>
__device__ void gather_q8(const Tile& tile, RowOf row_of) {
  constexpr int kLanes = Q8Block::kChannels / kVectorSize;
  constexpr int kBlocks = Tile::kSlice / Q8Block::kChannels;
  const int own = lane_index() % kLanes * kVectorSize;
  const int extra = Tile::key_channel(Tile::kValueSteps) + own;
  const auto channel = [&](int block) {
    return Tile::key_channel(0) + block * Q8Block::kChannels + own;
  };
  const bool has_values = tile.values != tile.keys;
#pragma unroll 1
  for (int key = lane_index() / kLanes; key < kTileKeys; key += kWarpSize / kLanes) {
    const KeyRow<uint8_t> row = row_of(key);
    std::array<Q8Vector, kBlocks> keys;
    std::array<Q8Vector, kBlocks> values;
    Q8Vector beyond_values;
    if (row.exists) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        keys[block].load(row.key, channel(block));
        if (has_values) values[block].load(row.value, channel(block));
      }
      if (own < Tile::kExtraSlice) beyond_values.load(row.key, extra);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint32_t offset = swizzled(key, channel(block));
      store_shared(tile.keys + offset, keys[block].dequantize());
      if (has_values) store_shared(tile.values + offset, values[block].dequantize());
    }
    if (own < Tile::kExtraSlice)
      store_shared(tile.keys + swizzled(key, extra), beyond_values.dequantize());
  }
}

// ---- The key source -----------------------------------------------------------------------------

// Walks a split's slice of a mask row in rounds, in which each thread takes one run of columns.
class MaskScan {
 public:
  using Queue = ColumnQueue;

  __device__ MaskScan(FloatArray row, int width, int split, int splits)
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
  __device__ int fill(Queue& queue) {
    int count = 0;
    while (!done()) {
      uint32_t bits = visible_bits(vectors_[0], row_.dtype) | visible_bits(vectors_[1], row_.dtype)
                                                                  << kVectorSize;
      const PrefixSum found = block_prefix_sum(__popc(bits), queue.scan_scratch.data());
      if (count + found.total > Queue::kCapacity) break;

      const int first_column = round_start_ + thread_offset_;
      round_start_ += round_stride_;
      if (!done()) load_round();
      for (int index = count + found.before; bits != 0; ++index) {
        queue.columns[index] = first_column + pop_lowest_bit(bits);
      }
      count += found.total;
      __syncthreads();
    }
    return count;
  }

  [[nodiscard]] __device__ float bias(const Queue& queue, int index) const {
    return load_float(row_, queue.columns[index]);
  }

 private:
  __device__ void load_round() {
    const int column = round_start_ + thread_offset_;
    vectors_ = {load_mask_vector(row_, column, width_),
                load_mask_vector(row_, column + kVectorSize, width_)};
  }

  FloatArray row_;
  int width_;
  int round_start_;
  int thread_offset_;
  int round_stride_;
  std::array<MaskVector, kMaskRun / kVectorSize> vectors_;
};

// Stored is uint8_t for q8_0.
template <typename Stored>
struct MaskedKeys : MaskScan {
  const Stored* k;  // Column 0 of the work tile's KV head.
  const Stored* v;
  int64_t k_stride;
  int64_t v_stride;

  template <typename Tile>
  __device__ void gather(const Tile& tile, const Queue& queue, int first, int count) const {
    const auto row_of = [&](int key) {
      const int column = first + key < count ? queue.columns[first + key] : kNoKey;
      const auto row = static_cast<uint32_t>(column);  // Cheaper to multiply.
      return KeyRow<Stored>{k + row * k_stride, v + row * v_stride, column >= 0};
    };
    if constexpr (std::is_same_v<Stored, uint8_t>) {
      gather_q8(tile, row_of);
    } else {
      tile.gather(row_of);
    }
  }
};

// ---- The kernel ---------------------------------------------------------------------------------

template <typename T, typename Stored, int kKeySize, int kValueSize, int kFragments>
__global__ void __launch_bounds__(kFewRowsThreads, 2)
    masked_attention_few_rows(const __grid_constant__ SplitPlan plan, MergeScratch scratch,
                              const __grid_constant__ MaskedAttentionParams params,
                              QueryGroups groups) {
  using Core = FewRowsAttention<T, kKeySize, kValueSize, kFragments>;
  follow_previous_launch();
  const auto work = WorkTile::of_block(plan, Core::kRows);
  const auto [batch, query] = groups.queries_per_batch.divide(work.key_set);
  if (groups.has_finished(batch, query)) return;
  const MaskScan scan(params.mask_row(batch, query), params.columns, work.split,
                      plan.splits.value());
  Core core(params.attention, plan, work, {.batch = batch, .first = query, .count = 1},
            plan.values_in_keys);
  MaskedKeys<Stored> keys{scan, params.k.at<const Stored>(batch, 0, work.kv_head),
                          params.v.at<const Stored>(batch, 0, work.kv_head), params.k.strides[1],
                          params.v.strides[1]};
  params.attention.is_fp32 ? stage_fp32_queries<T, kKeySize>(core) : stage_queries<kKeySize>(core);
  attend_to_scan(core, keys);
  core.template finish</*kMayBeFp32=*/true>(scratch);
}

}  // namespace

void masked_attention_few_rows_cuda(const MaskedAttentionParams& params, const CoreLaunch& plan,
                                    const QueryGroups& groups, const onepass_context& context) {
  const auto run = [&]<typename T, int kKeySize, int kValueSize, int kFragments>() {
    const auto run_on = [&]<typename Stored>() {
      launch_core<masked_attention_few_rows<T, Stored, kKeySize, kValueSize, kFragments>>(
          plan, context, params, groups);
    };
    if constexpr (std::is_same_v<T, Float16>) {
      if (params.is_q8) return run_on.template operator()<uint8_t>();
    }
    run_on.template operator()<T>();
  };
  if (params.attention.sizes == HeadSizes{128, 96}) {
    with_few_rows_variant<128>(params.attention, plan.split,
                               [&]<typename T, int, int, int kFragments>() {
                                 run.template operator()<T, 128, 96, kFragments>();
                               });
  } else {
    with_few_rows_variant<64, 96, 128, 256, 512, 576>(params.attention, plan.split, run);
  }
}

}  // namespace onepass
