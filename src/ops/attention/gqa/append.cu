// The kernels that write gqa's cache before the attention kernel starts.
#include <cstddef>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/gqa/norm_rope.cuh"

namespace onepass {
namespace {

// Normalises and rotates a prompt's keys, and appends them and its values to the cache.
template <typename T, int kSize, bool kQuantized>
__global__ void __launch_bounds__(kAppendThreads)
    gqa_append(const __grid_constant__ GqaParams params, Divisor kv_heads, Divisor tokens,
               int heads) {
  using Chunk = HeadChunks<T, kSize>;
  static_assert(Chunk::kLanes * kAppendThreadChannels == kSize);
  follow_previous_launch();

  // Lanes beyond the last head repeat it, since their warp still shuffles.
  const int head =
      block_index() * (kAppendThreads / Chunk::kLanes) + thread_index() / Chunk::kLanes;
  const auto [row, kv_head] = kv_heads.divide(min(head, heads - 1));
  const auto [padded_batch, place] = tokens.divide(row);
  Chunk key;
  Chunk value;
  key.choose_channels(params, /*is_value=*/false);
  value.choose_channels(params, /*is_value=*/true);
  key.load(params, {params.k.at<const T>(padded_batch, place, kv_head)});
  value.load(params, {params.v.at<const T>(padded_batch, place, kv_head)});

  const auto [request, token] = params.token_at(padded_batch, place);
  CacheLocation slot;
  if (head < heads && request.appends(token)) {
    key.load_angles(params.rotary, {params.table_row(request, token)});
    slot = params.destination(request, token);
  }
  if (params.k_norm_weight) key.normalize(params, params.k_norm_weight);
  if (!slot) return;
  key.rotate(params.rotary);

  const auto append = [&, kv_head = kv_head](const Chunk& chunk, Operand operand) {
    std::byte* cached = params.cache.row(operand, slot, kv_head);
    chunk.template encode<kQuantized>(params, operand, kv_head, [&](int byte, auto words) {
      store_in_row(params.cache, cached, byte, words);
    });
  };
  append(key, Operand::kKeys);
  append(value, Operand::kValues);
}

constexpr int kRowLanes = kAppendThreads / kCopyBlockRows;

// Starts a cache from a separate past: its rows, and then zeros. The size of Words divides a row's.
template <typename Words>
__global__ void __launch_bounds__(kAppendThreads)
    gqa_copy_past(const __grid_constant__ GqaParams params, Divisor blocks_per_head,
                  Divisor kv_heads) {
  follow_previous_launch();
  const auto [head, part] = blocks_per_head.divide(block_index());
  const auto [batch, kv_head] = kv_heads.divide(head);
  const int slot = part * kCopyBlockRows + thread_index() / kRowLanes;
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

void gqa_append_cuda(const GqaParams& params, const Launch& planned, void* stream) {
  with_gqa_variant(params.attention, [&]<typename T, int kSize>() {
    const auto append = [&]<bool kQuantized>() {
      launch<gqa_append<T, kSize, kQuantized>>(
          planned, stream, params, Divisor(params.attention.kv_heads),
          Divisor(params.offsets.tokens), appended_heads(params));
    };
    params.cache.is_quantized() ? append.template operator()<true>()
                                : append.template operator()<false>();
  });
}

void gqa_copy_past_cuda(const GqaParams& params, const Launch& planned, void* stream) {
  const Divisor blocks_per_head(ceil_div(params.cache.capacity, kCopyBlockRows));
  const auto copy_in = [&]<typename Words>() {
    launch<gqa_copy_past<Words>>(planned, stream, params, blocks_per_head,
                                 Divisor(params.attention.kv_heads));
  };
  params.cache.row_bytes % 16 == 0 ? copy_in.operator()<uint4>() : copy_in.operator()<uint2>();
}

}  // namespace onepass
