// mask_to_indices. A cluster makes one list. Each of its blocks turns a slice of the columns into a
// bitmap and counts it; the counts of the blocks before it then say where its indices go.
#include <array>

#include "device/cluster.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/attention/masked/mask_bits.cuh"
#include "ops/attention/masked/mask_to_indices.h"

namespace onepass {
namespace {

using Bitmap = std::array<uint32_t, kMaxScanSlice / 32>;

// What a thread loads at a time: kVectors vectors from each of kRows rows.
template <int kRowCount, int kVectorCount, bool kWholeVectors>
struct LoadBatch {
  static constexpr int kRows = kRowCount;
  static constexpr int kVectors = kVectorCount;

  __device__ static MaskVector load(const MaskToIndicesParams& params, int row, int column,
                                    int end) {
    const int64_t offset = row * params.mask_stride;
    if constexpr (kWholeVectors) {
      return load_whole_mask_vector(
          {static_cast<const Float16*>(params.mask.data) + offset, params.mask.dtype}, column, end);
    } else {
      return load_mask_vector(params.mask.from(offset), column, end);
    }
  }
};

template <typename Batch>
__device__ void fill_bitmap(Bitmap& bitmap, const MaskToIndicesParams& params, int list,
                            int first_column, int slice) {
  constexpr int kRows = Batch::kRows;
  constexpr int kVectors = Batch::kVectors;
  const int first_row = list * params.group;
  const int end_row = min(first_row + params.group, params.rows);
  const int end_column = min(first_column + slice, params.columns);
  const int vectors = slice / kVectorSize;

  for (int first = thread_index(); first < vectors; first += kVectors * block_size()) {
    std::array<VisibleBits, kVectors> visible;
    int row = first_row;
    do {
      std::array<MaskVector, size_t{kRows} * kVectors> loaded;
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int column = first_column + (first + i / kRows * block_size()) * kVectorSize;
        // Past the group's end, its last row is taken again.
        loaded[i] = Batch::load(params, min(row + i % kRows, end_row - 1), column, end_column);
      }
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i)
        visible[i / kRows].add(loaded[i], params.mask.dtype);
      row += kRows;
    } while (kRows > 1 && row < end_row);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = first + i * block_size();
      if (vector < vectors) reinterpret_cast<uint8_t*>(bitmap.data())[vector] = visible[i].bits();
    }
  }
}

// The prefix sum over the cluster's blocks. Pair it with wait_for_cluster_reads.
__device__ PrefixSum cluster_prefix_sum(int block_total, int rank, int cluster_size) {
  __shared__ int published;
  if (thread_index() == 0) published = block_total;
  publish_to_cluster();
  const int lane = lane_index();
  const int theirs =
      lane < cluster_size ? ClusterAddress(shared_address(&published), lane).load_int() : 0;
  const PrefixSum sum{.before = sum_warp(lane < rank ? theirs : 0), .total = sum_warp(theirs)};
  finish_cluster_reads();
  return sum;
}

template <typename Batch>
__global__ void __launch_bounds__(kMaxScanThreads, Batch::kRows > 1 ? 1 : 2)
    mask_to_indices_scan(const __grid_constant__ MaskToIndicesParams params,
                         const __grid_constant__ MaskSlices plan) {
  __shared__ Bitmap bitmap;
  __shared__ std::array<int, kMaxScanThreads / kWarpSize> scan_scratch;
  follow_previous_launch();
  const int cluster_size = plan.cluster_size.value();
  const auto [list, rank] = plan.cluster_size.divide(block_index());
  auto* indices = params.indices.at<int32_t>(list, 0);
  const int first_word = thread_index() * plan.words_per_thread;
  const int end_word = min(first_word + plan.words_per_thread, plan.slice / 32);

  int count = 0;
  for (int pass = 0; pass < params.columns; pass += cluster_size * plan.slice) {
    const int first_column = pass + rank * plan.slice;
    fill_bitmap<Batch>(bitmap, params, list, first_column, plan.slice);
    __syncthreads();

    int found = 0;
#pragma unroll 1
    for (int word = first_word; word < end_word; ++word) found += __popc(bitmap[word]);
    const PrefixSum in_block = block_prefix_sum(found, scan_scratch.data());
    const PrefixSum in_cluster = cluster_prefix_sum(in_block.total, rank, cluster_size);

    int position = count + in_cluster.before + in_block.before;
#pragma unroll 1
    for (int word = first_word; word < end_word; ++word) {
      for (uint32_t bits = bitmap[word]; bits != 0 && position < params.capacity; ++position) {
        indices[position] = first_column + word * 32 + pop_lowest_bit(bits);
      }
    }
    count += in_cluster.total;
    wait_for_cluster_reads();
    __syncthreads();
  }

  const int cluster_thread = rank * block_size() + thread_index();
#pragma unroll 1
  for (int position = count + cluster_thread; position < params.capacity;
       position += cluster_size * block_size()) {
    indices[position] = -1;
  }
  if (cluster_thread == 0) *params.counts.at<int32_t>(list, 0) = count;
}

}  // namespace

void mask_to_indices_cuda(const MaskToIndicesParams& params, const MaskToIndicesPlan& plan,
                          void* stream) {
  const auto run = [&]<typename Batch>(Batch) {
    launch<mask_to_indices_scan<Batch>>(plan.launch, stream, params, plan.slices);
  };
  if (params.group == 1) {
    plan.slices.whole_vectors ? run(LoadBatch<1, 8, true>()) : run(LoadBatch<1, 2, false>());
  } else {
    plan.slices.whole_vectors ? run(LoadBatch<8, 2, true>()) : run(LoadBatch<2, 1, false>());
  }
}

}  // namespace onepass
