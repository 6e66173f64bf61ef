// Merges the lists of each group of neighbouring queries, where that makes them short enough to
// share.
//
// A block takes a group. It marks the keys in a map with a byte for each row of a *window* of the
// cache, and lists the marked rows in order, so the union does not depend on who marks first.
#include <array>
#include <cstdint>

#include "device/launch.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"
#include "ops/attention/many_rows_plan.h"
#include "ops/attention/sparse_entries.cuh"
#include "ops/attention/sparse_plan.h"

namespace onepass {
namespace {

constexpr int kThreads = 512;
constexpr int kVectorsEach = 7;  // Odd, so that the threads' runs start in different banks.
constexpr uint32_t kWindowRows = kThreads * kVectorsEach * sizeof(uint4);
constexpr auto kNoWindow = static_cast<uint32_t>(kNoKey);

struct Memory {
  std::array<uint4, size_t{kThreads} * kVectorsEach> viewers;
  std::array<int, kThreads / kWarpSize> scan_scratch;
  uint32_t next_window;  // The lowest key beyond this one.
  int marks;
};

// Marks the keys in the window from `start` on. Returns whether a query has one twice.
__device__ bool mark_window(Memory& memory, const SparseAttentionParams& params, int query_bits,
                            uint32_t start) {
  constexpr int kBatch = 8;
  const int threads_each = kThreads >> query_bits;
  const int own = thread_index() / threads_each;
  const int query = (block_index() << query_bits) + own;
  if (query >= params.attention.queries) return false;
  const int row_groups = kManyRows / kRowsPerFragment >> query_bits;
  const uint32_t bits = ((1U << row_groups) - 1) << own * row_groups;

  const SparseEntries entries(params, query);
  auto* words = reinterpret_cast<uint32_t*>(memory.viewers.data());
  uint32_t beyond = kNoWindow;
  uint32_t repeats = 0;
  int marks = 0;
  for (int first = thread_index() % threads_each; first < entries.width();
       first += kBatch * threads_each) {
    std::array<int, kBatch> indices;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) indices[i] = entries.load(first + i * threads_each);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto key = static_cast<uint32_t>(entries.key(first + i * threads_each, indices[i]));
      if (key == kNoWindow || key < start) continue;
      const uint32_t row = key - start;
      if (row >= kWindowRows) {
        beyond = min(beyond, key);
        continue;
      }
      const uint32_t mark = bits << row % 4 * 8;
      repeats |= atomicOr(&words[row / 4], mark) & mark;
      ++marks;
    }
  }
  beyond = __reduce_min_sync(kAllLanes, beyond);
  marks = sum_warp(marks);
  if (lane_index() == 0) atomicMin(&memory.next_window, beyond), atomicAdd(&memory.marks, marks);
  return repeats != 0;
}

__device__ int count_marked(const uint4& vector) {
  const auto count = [](uint32_t word) {
    return __popc((word | (word & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080);
  };
  return count(vector.x) + count(vector.y) + count(vector.z) + count(vector.w);
}

__global__ void __launch_bounds__(kThreads, 3)
    sparse_unions(const __grid_constant__ SparseAttentionParams params, SharedQueries shared) {
  Memory& memory = *dynamic_shared<Memory>();
  uint4* own = &memory.viewers[size_t{kVectorsEach} * thread_index()];
  int32_t* keys = shared.keys + int64_t{block_index()} * shared.capacity;
  uint8_t* viewers = shared.viewers + int64_t{block_index()} * shared.capacity;
  if (thread_index() == 0) memory.marks = 0;

  int size = 0;
  for (uint32_t start = 0; start != kNoWindow;) {
#pragma unroll
    for (int i = 0; i < kVectorsEach; ++i) own[i] = {};
    if (thread_index() == 0) memory.next_window = kNoWindow;
    __syncthreads();
    const bool repeats =
        __syncthreads_or(static_cast<int>(mark_window(memory, params, shared.query_bits, start))) !=
        0;
    const uint32_t next = memory.next_window;
    const int marks = memory.marks;
    int count = 0;
#pragma unroll
    for (int i = 0; i < kVectorsEach; ++i) count += count_marked(own[i]);
    const PrefixSum found = block_prefix_sum(count, memory.scan_scratch.data());

    int place = size + found.before;
    size += found.total;
    // A mask cannot count a key twice. A union that is too long so far will seldom recover.
    const bool judges = next == kNoWindow || marks >= params.lists[0].width;
    if (repeats || size > shared.capacity || (judges && size > shared.longest_union(marks))) {
      size = SharedQueries::kNotShared;
      break;
    }
    const auto* words = reinterpret_cast<const uint32_t*>(own);
    const uint32_t first_key = start + thread_index() * kVectorsEach * sizeof(uint4);
    for (int i = 0; i < 4 * kVectorsEach; ++i) {
      for (uint32_t word = words[i]; word != 0; ++place) {
        const int byte = (__ffs(static_cast<int>(word)) - 1) / 8;
        keys[place] = static_cast<int32_t>(first_key + 4 * i + byte);
        viewers[place] = static_cast<uint8_t>(word >> 8 * byte);
        word &= ~(0xFFU << 8 * byte);
      }
    }
    start = next;
  }
  if (thread_index() == 0) shared.sizes[block_index()] = size;
}

}  // namespace

void sparse_unions_cuda(const SparseAttentionParams& params, const SharedQueries& shared,
                        void* stream) {
  launch<sparse_unions>(
      {.blocks = shared.groups, .threads = kThreads, .shared_bytes = sizeof(Memory)}, stream,
      params, shared);
}

}  // namespace onepass
