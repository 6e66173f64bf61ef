// Normalises and rotates a prompt's keys, and appends them and its values.
#include "core/divisor.h"
#include "device/launch.cuh"
#include "ops/attention/gqa/head_chunk.cuh"
#include "ops/attention/gqa/variants.h"

namespace onepass {
namespace {

constexpr int kThreads = 256;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    gqa_append(const __grid_constant__ GqaParams params, Divisor kv_heads, Divisor tokens,
               int heads) {
  using Chunk = HeadChunks<T, kSize>;
  follow_previous_launch();

  // Lanes beyond the last head repeat it, since their warp still shuffles.
  const int head = block_index() * (kThreads / Chunk::kLanes) + thread_index() / Chunk::kLanes;
  const auto [row, kv_head] = kv_heads.divide(min(head, heads - 1));
  const auto [padded_batch, place] = tokens.divide(row);
  Chunk key;
  Chunk value;
  key.place(params, /*is_value=*/false);
  value.place(params, /*is_value=*/true);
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

  const auto append = [&, kv_head = kv_head]<bool kQuantized>(const Chunk& chunk, Operand operand) {
    std::byte* cached = params.cache.row(operand, slot, kv_head);
    chunk.template encode<kQuantized>(params, operand, kv_head, [&](int byte, auto words) {
      store_in_row(params.cache, cached, byte, words);
    });
  };
  if (params.cache.is_quantized()) {
    append.template operator()<true>(key, Operand::kKeys);
    append.template operator()<true>(value, Operand::kValues);
  } else {
    append.template operator()<false>(key, Operand::kKeys);
    append.template operator()<false>(value, Operand::kValues);
  }
}

}  // namespace

void gqa_append_cuda(const GqaParams& params, void* stream) {
  const AttentionParams& attention = params.attention;
  const int heads =
      (params.has.packed ? 1 : attention.batch) * params.offsets.tokens * attention.kv_heads;
  with_gqa_variant(attention, [&]<typename T, int kSize>() {
    const int blocks = ceil_div(heads, kThreads / HeadChunks<T, kSize>::kLanes);
    launch<gqa_append<T, kSize>>({.blocks = blocks, .threads = kThreads}, stream, params,
                                 Divisor(attention.kv_heads), Divisor(params.offsets.tokens),
                                 heads);
  });
}

}  // namespace onepass
