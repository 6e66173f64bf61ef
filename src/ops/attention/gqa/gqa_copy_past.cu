// Starts a cache from a separate past: its rows, and then zeros.
#include <cstddef>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kBlockRows = kThreads / kRowLanes;

// Both caches' rows move in Words, which divide them.
template <typename Words>
__global__ void __launch_bounds__(kThreads)
    gqa_copy_past(const __grid_constant__ GqaParams params, Divisor blocks_per_head,
                  Divisor kv_heads) {
  follow_previous_launch();
  const auto [head, part] = blocks_per_head.divide(block_index());
  const auto [batch, kv_head] = kv_heads.divide(head);
  const int slot = part * kBlockRows + thread_index() / kRowLanes;
  if (slot >= params.cache.capacity) return;
  const auto row_of = [&, batch = batch, kv_head = kv_head](const Strided& tensor) {
    return reinterpret_cast<Words*>(tensor.at<std::byte>(batch, kv_head, slot));
  };
  const int count = params.cache.row_bytes / static_cast<int>(sizeof(Words));
  for (int i = thread_index() % kRowLanes; i < count; i += kRowLanes) {
    const bool is_past = slot < params.past.capacity;
    const Words key = is_past ? row_of(params.past.k)[i] : Words{};
    const Words value = is_past ? row_of(params.past.v)[i] : Words{};
    store_words(row_of(params.cache.k) + i, key);
    store_words(row_of(params.cache.v) + i, value);
  }
}

}  // namespace

void gqa_copy_past_cuda(const GqaParams& params, void* stream) {
  const int kv_heads = params.attention.kv_heads;
  const int blocks_per_head = ceil_div(params.cache.capacity, kBlockRows);
  const LaunchShape shape{.blocks = int64_t{params.cache.pages} * kv_heads * blocks_per_head,
                          .threads = kThreads};
  const auto copy_in = [&]<typename Words>() {
    launch<gqa_copy_past<Words>>(shape, stream, params, Divisor(blocks_per_head),
                                 Divisor(kv_heads));
  };
  params.cache.row_bytes % 16 == 0 ? copy_in.operator()<uint4>() : copy_in.operator()<uint2>();
}

}  // namespace onepass
