// Rotates a prompt's keys and appends them and its values, a chunk of a head to a thread.
#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/attention/gqa.h"
#include "ops/attention/rotary.cuh"

namespace onepass {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gqa_append(const __grid_constant__ GqaParams params, Divisor chunks_per_head, Divisor kv_heads,
               Divisor tokens, int heads_per_block) {
  const auto [head_in_block, chunk] = chunks_per_head.divide(thread_index());
  const auto [row, kv_head] = kv_heads.divide(block_index() * heads_per_block + head_in_block);
  const auto [batch, token] = tokens.divide(row);
  if (head_in_block >= heads_per_block || batch >= params.attention.batch) return;
  const GqaRequest request = params.request_of_length(params.seq_lens[batch]);
  if (token >= request.tokens) return;

  RotaryChunk<T> key;
  RotaryChunk<T> value;
  key.load(params.k.at<const T>(batch, token, kv_head), chunk, params.rotary, /*is_value=*/false);
  value.load(params.v.at<const T>(batch, token, kv_head), chunk, params.rotary, /*is_value=*/true);
  key.load_angles(params.rotary, params.table_row(batch, request, token));
  key.rotate(params.rotary);
  key.store(params.k_cache.at<T>(batch, kv_head, request.past + token));
  value.store(params.v_cache.at<T>(batch, kv_head, request.past + token));
}

}  // namespace

void gqa_append_cuda(const GqaParams& params, void* stream) {
  const AttentionParams& attention = params.attention;
  const int chunks_per_head = attention.sizes.key / kChunkChannels;
  const int heads_per_block = kThreads / chunks_per_head;
  const int heads = attention.batch * attention.queries * attention.kv_heads;
  with_activation_type(attention.dtype, [&]<typename T>() {
    launch<gqa_append<T>>({.blocks = ceil_div(heads, heads_per_block), .threads = kThreads}, stream,
                          params, Divisor(chunks_per_head), Divisor(attention.kv_heads),
                          Divisor(attention.queries), heads_per_block);
  });
}

}  // namespace onepass
