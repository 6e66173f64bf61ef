// The checked form of kda_prepare, and its backends.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/delta/delta.h"
#include "runtime/gpu.h"

namespace onepass {

// One sequence, with its device-side values made safe.
struct ConvSequence {
  int start;
  int length;
  int source;       // -1 for padding, or if one of its values is bad.
  int destination;  // -1 if the history is not stored.
  bool has_history;
};

struct KdaPrepareParams {
  Strided x;
  FloatArray weight;
  FloatArray bias;
  HistoryPool conv_states;
  PackedOffsets offsets;
  Integers slots;
  Integers dst_slots;
  Integers has_history;
  Strided q;
  Strided k;
  Strided v;
  int slot_count;
  int qk_heads;
  int heads;  // Of q, k and v together.
  onepass_dtype dtype;
  bool activation;
  bool normalize;

  [[nodiscard]] ONEPASS_INLINE ConvSequence sequence(int index) const {
    const int start = offsets[index];
    const int length = std::max(offsets[index + 1] - start, 0);
    const int source = offsets.is_bad(index) ? -1 : slot_in_pool(slots[index], slot_count);
    const int destination = slot_in_pool(dst_slots[index], slot_count);
    const bool unchanged = source < 0 || (length == 0 && destination == source);
    return {.start = start,
            .length = length,
            .source = source,
            .destination = unchanged ? -1 : destination,
            .has_history = has_history[index] > 0};
  }

  [[nodiscard]] ONEPASS_INLINE bool is_normalized(int head) const {
    return normalize && head < 2 * qk_heads;
  }

  // The [token, channel] outputs of one of the `heads`.
  template <typename T>
  [[nodiscard]] ONEPASS_INLINE Strided output_of(int head) const {
    if (head < qk_heads) return {q.at<T>(0, head), {q.strides[0], 1, 0}};
    if (head < 2 * qk_heads) return {k.at<T>(0, head - qk_heads), {k.strides[0], 1, 0}};
    return {v.at<T>(0, head - 2 * qk_heads), {v.strides[0], 1, 0}};
  }
};

inline constexpr int kKdaHeadsPerBlock = 8;
inline constexpr int kKdaThreads = 128;

// Longer tiles would re-read fewer boundary rows from L2, but scatter the traffic to DRAM.
inline constexpr int kKdaTileTokens = 8;

// kAligned needs every row to be accessible in 16-byte vectors.
enum class KdaPrepareKernel : uint8_t { kAligned, kUnaligned };

struct KdaPreparePlan {
  KdaPrepareKernel kernel;
  int head_blocks;  // For each tile, and for each sequence's start.
  Launch launch;
};

void kda_prepare_cpu(const KdaPrepareParams& params);
void kda_prepare_cuda(const KdaPrepareParams& params, const KdaPreparePlan& plan, void* stream);

}  // namespace onepass
