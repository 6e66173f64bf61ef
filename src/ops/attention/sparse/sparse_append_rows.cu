// sparse_append. A warp copies a piece of a plain row, or encodes an FP8 one. Both load the row
// without waiting for its slot, which leaves one trip to memory before the stores.
#include <algorithm>
#include <array>
#include <cstddef>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/fp8.h"
#include "ops/attention/sparse/last_writers.cuh"
#include "ops/attention/sparse/sparse_append.h"

namespace onepass {
namespace {

// So many codes make one 16-byte store.
constexpr int kLaneChannels = 2 * kVectorSize;
constexpr int kWarpChannels = kWarpSize * kLaneChannels;
constexpr int kMostThreads = TokenRun::kMostWarps * kWarpSize;

constexpr int kPieceVectors = 3;  // For a lane, so that a latent row is one piece.
constexpr int kPieceChannels = kPieceVectors * kWarpSize * kVectorSize;

// Moves bits, so it serves float16 too. `pieces` are those of one head.
template <bool kAligned>
__global__ void __launch_bounds__(kMostThreads, 1)
    copy_rows(const __grid_constant__ SparseAppendParams params, TokenRun run, Divisor pieces) {
  follow_previous_launch();
  const auto [block_and_head, piece] = pieces.divide(block_index());
  const auto [block, head] = params.kv_heads.divide(block_and_head);
  const auto channel = [piece](int i) {
    return piece * kPieceChannels + (i * kWarpSize + lane_index()) * kVectorSize;
  };
  const LastWriters writers(params, run, block);
  const auto* source = params.rows.at<const BFloat16>(min(writers.own_token(), run.end - 1), head);
  std::array<Vector<BFloat16>, kPieceVectors> vectors{};
#pragma unroll
  for (int i = 0; i < kPieceVectors; ++i) {
    if (channel(i) < params.width) vectors[i] = load_vector<kAligned>(source + channel(i));
  }
  issue_loads_now();

  const int slot = writers.own_slot();
  if (slot < 0) return;
  std::byte* row = params.cache.body(slot) + head * params.cache.head_stride;
#pragma unroll
  for (int i = 0; i < kPieceVectors; ++i) {
    if (channel(i) < params.width)
      store_vector(reinterpret_cast<BFloat16*>(row) + channel(i), vectors[i]);
  }
}

// Of the group that kLanes adjacent lanes hold.
template <int kLanes>
__device__ float group_scale(const std::array<Floats, 2>& values, bool ue8m0) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    amax = max_or_nan(amax, max_or_nan(fabsf(values[0][i]), fabsf(values[1][i])));
  }
  return fp8_scale(reduce_lanes<kLanes>(amax, max_or_nan), kDefaultAmaxFloor, ue8m0);
}

__device__ uint4 encode(const std::array<Floats, 2>& values, float scale) {
  const float reciprocal = 1.0F / scale;
  const auto pair = [&](const float* two) -> uint32_t {
    return to_e4m3_pair(divide_with_reciprocal(two[0], scale, reciprocal),
                        divide_with_reciprocal(two[1], scale, reciprocal));
  };
  const auto word = [&](const float* four) { return pair(four) | pair(four + 2) << 16; };
  const float* low = values[0].data();
  const float* high = values[1].data();
  return {word(low), word(low + 4), word(high), word(high + 4)};
}

template <onepass_row_format kFormat, bool kAligned>
__global__ void __launch_bounds__(kMostThreads, 1)
    encode_rows(const __grid_constant__ SparseAppendParams params, TokenRun run) {
  constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  constexpr int kGroupLanes = kLayout.group_channels / kLaneChannels;
  follow_previous_launch();
  const LastWriters writers(params, run, block_index());

  // The bfloat16 channels are either the last lanes' own, or a tail beyond the warp's.
  const int channel = lane_index() * kLaneChannels;
  const int tail_channel = kWarpChannels + lane_index() * kVectorSize;
  const bool is_quantized = channel < kLayout.fp8_channels;
  const bool has_tail = tail_channel < kLayout.channels();

  const auto* row = params.rows.at<const BFloat16>(min(writers.own_token(), run.end - 1), 0);
  const auto low = load_vector<kAligned>(row + channel);
  const auto high = load_vector<kAligned>(row + channel + kVectorSize);
  const auto tail = has_tail ? load_vector<kAligned>(row + tail_channel) : Vector<BFloat16>{};
  issue_loads_now();

  const int slot = writers.own_slot();
  if (slot < 0) return;
  const std::array values{unpack(low), unpack(high)};
  const float scale = group_scale<kGroupLanes>(values, params.ue8m0);

  std::byte* body = params.cache.body(slot);
  const auto store_plain = [&](int first, const Vector<BFloat16>& vector) {
    auto* plain = reinterpret_cast<BFloat16*>(body + kLayout.plain_offset);
    store_vector(plain + (first - kLayout.fp8_channels), vector);
  };
  if (is_quantized) {
    store_words(body + channel, encode(values, scale));
  } else {
    store_plain(channel, low);
    store_plain(channel + kVectorSize, high);
  }
  if (has_tail) store_plain(tail_channel, tail);

  if (lane_index() % kGroupLanes != 0) return;
  std::byte* scales = params.cache.scales(slot, kLayout);
  const int group = lane_index() / kGroupLanes;
  if constexpr (kLayout.scales_apart) {
    scales[group] = is_quantized ? std::byte{to_e8m0(scale)} : std::byte{0};
  } else {
    reinterpret_cast<float*>(scales)[group] = scale;
  }
}

template <bool kAligned>
void append_run(const SparseAppendParams& params, TokenRun run, void* stream) {
  LaunchShape shape{.blocks = run.blocks(), .threads = dim3(run.warps_per_block() * kWarpSize)};
  if (params.format == ONEPASS_ROWS_PLAIN) {
    const int pieces = ceil_div(params.width, kPieceChannels);
    shape.blocks *= int64_t{params.kv_heads.value()} * pieces;
    launch<copy_rows<kAligned>>(shape, stream, params, run, Divisor(pieces));
    return;
  }
  with_constant<ONEPASS_ROWS_FP8_656, ONEPASS_ROWS_FP8_584, ONEPASS_ROWS_FP8_528>(
      params.format, [&]<onepass_row_format kFormat>() {
        launch<encode_rows<kFormat, kAligned>>(shape, stream, params, run);
      });
}

}  // namespace

void sparse_append_cuda(const SparseAppendParams& params, const SparseAppendPlan& plan,
                        void* stream) {
  for (int first = 0; first < params.tokens; first += TokenRun::kMostTokens) {
    const TokenRun run{first, std::min(first + TokenRun::kMostTokens, params.tokens)};
    (plan.aligned ? append_run<true> : append_run<false>)(params, run, stream);
  }
}

}  // namespace onepass
