// The plan of gqa, and its launches.
//
// A few new tokens take the *decode* kernel, which also appends them. More take a *prefill* kernel.
// Hopper's appends them too unless the cache has 8 bits, and the other GPUs' follows a kernel that
// does. The host sees no lengths, so all three schedule their own work: they divide the keys of a
// request that is long beside the others into more KV splits.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "ops/attention/few_rows/few_rows_plan.h"
#include "ops/attention/gqa/gqa.h"
#include "runtime/gpu.h"

namespace onepass {

// Kernels are compiled for these sizes. A smaller head is padded with zeros on the chip.
constexpr int padded_head_size(int size) {
  return std::max(static_cast<int>(std::bit_ceil(static_cast<unsigned>(size))), kPanelChannels);
}

// Calls body<T, kSize>() with the activation type and the padded head size.
template <typename Body>
void with_gqa_variant(const AttentionParams& params, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<64, 128, 256, 512>(padded_head_size(params.sizes.key),
                                     [&]<int kSize>() { body.template operator()<T, kSize>(); });
  });
}

// How a kernel chooses KV splits from the lengths. All work that is split has at most
// `total_splits` splits together, which bounds the workspace whatever the lengths are.
struct SplitBudget {
  int total_splits;
  int shortest_split;
  int most_splits;  // Of one length.

  [[nodiscard]] ONEPASS_INLINE int split_length(int64_t total_length) const {
    const auto even = ceil_div<uint64_t>(total_length, total_splits);
    return static_cast<int>(std::clamp<uint64_t>(even, shortest_split, INT32_MAX));
  }

  // The least total length at which `length` is not split, whatever else the total holds.
  [[nodiscard]] ONEPASS_INLINE int64_t total_that_leaves_whole(int length) const {
    return int64_t{length / 2} * total_splits + 1;
  }

  [[nodiscard]] ONEPASS_INLINE int splits(int length, int split_length) const {
    return length / 2 < split_length ? 1 : std::min(length / split_length, most_splits);
  }
};

// ---- Decode -------------------------------------------------------------------------------------

// With TMA, a full barrier for each team and stage of the few-rows core.
using TileBarriers = std::array<uint64_t, size_t{kFewRowsWarps} * kMaxStages>;

// A parameter of the kernel. `split` gives every request one *split set*: `split.splits` KV splits
// of each of its work tiles. A long request takes further sets, whose blocks follow in the grid.
// The budget counts sets, and its lengths are in keys.
struct DecodePlan {
  SplitPlan split;
  SplitBudget budget;
  Divisor set_blocks;

  [[nodiscard]] ONEPASS_INLINE int attention_blocks() const {
    return split.blocks + (budget.total_splits - 1) * set_blocks.value();
  }
};

// ---- Prefill ------------------------------------------------------------------------------------

// A KV split's result for 64 rows in the workspace: their output, and four totals for each thread.
constexpr size_t quad_partial_bytes(int channels) { return sizeof(float) * 64 * (channels + 8); }

// Of Hopper's kernel. A work tile is rows() query rows of one KV head, which take their keys in
// steps of keys(). Each consumer warpgroup has 64 of the rows or, where its registers cannot hold
// that much output, half of the channels.
struct PrefillShape {
  static constexpr int kConsumerWarpgroups = 2;
  static constexpr int kWarpgroupRows = 64;
  static constexpr int kThreads = 128 * (kConsumerWarpgroups + 1);
  static constexpr int kWorkStages = 4;       // Of the pipeline of work tiles.
  static constexpr int kLandingBarriers = 8;  // Two for each producer warp.

  int head_size;

  [[nodiscard]] constexpr int channels() const { return std::min(head_size, 256); }
  [[nodiscard]] constexpr int rows() const {
    return kConsumerWarpgroups * kWarpgroupRows * channels() / head_size;
  }
  [[nodiscard]] constexpr int keys() const { return std::min(128 * 128 / head_size, 128); }

  // See AppendPlan. The consumers have a thread for each 16 channels of a bundle.
  [[nodiscard]] constexpr int bundles_in_share() const {
    return 128 * kConsumerWarpgroups * 16 / head_size;
  }

  // The K or V tiles that fit beside Q.
  [[nodiscard]] constexpr int tile_buffers() const {
    return std::min((224 * 1024 - 2 * rows() * head_size) / (2 * keys() * head_size), 9);
  }

  // An 8-bit cache takes one buffer for staging.
  [[nodiscard]] constexpr int ring_buffers(bool is_quantized) const {
    return is_quantized ? tile_buffers() - 1 : tile_buffers();
  }

  // The size of PrefillSharedMemory, which the kernel asserts.
  [[nodiscard]] constexpr int shared_bytes(bool is_quantized) const {
    constexpr int kStateBytes = 344;  // Of the scheduler and the append.
    const int matrices = 2 * (rows() + tile_buffers() * keys()) * head_size;
    const int barriers = 8 * (2 * ring_buffers(is_quantized) + kLandingBarriers + 2 * kWorkStages);
    const int query_scales = 4 * rows();
    return matrices + barriers + kStateBytes + query_scales;
  }

  // Of a work tile's KV split.
  [[nodiscard]] constexpr size_t partial_bytes() const {
    return kConsumerWarpgroups * quad_partial_bytes(channels());
  }
};

// Of the other GPUs' kernel. Each warp has slabs() slabs of 16 rows by channels() channels of the
// output, which is as much as its registers hold. Q takes up to 64 KB, and a K or V tile up to 16.
struct MmaPrefillShape {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpSize;

  int head_size;

  [[nodiscard]] constexpr int channels() const { return std::min(head_size, 256); }
  [[nodiscard]] constexpr int slabs() const { return head_size <= 128 ? 2 : 1; }
  [[nodiscard]] constexpr int rows() const {
    return kWarps * slabs() * 16 * channels() / head_size;
  }
  [[nodiscard]] constexpr int keys() const { return std::min(64 * 128 / head_size, 64); }
  [[nodiscard]] constexpr int quads() const { return kWarps / 4 * slabs(); }

  // The size of MmaPrefillSharedMemory, which the kernel asserts.
  [[nodiscard]] constexpr int shared_bytes() const {
    constexpr int kStateBytes = 344;  // Of the scheduler and the warps.
    const int matrices = 2 * (rows() + 2 * keys()) * head_size;
    const int row_addresses = 8 * 4 * keys();
    return matrices + row_addresses + kStateBytes;
  }

  // Of a work tile's KV split.
  [[nodiscard]] constexpr size_t partial_bytes() const {
    return quads() * quad_partial_bytes(channels());
  }
};

// The append within Hopper's kernel. The new tokens, padding included, come in *bundles* of
// adjacent KV heads of one token. A block takes a *share* of bundles at a time, and progress is
// counted in *segments* of shares.
struct AppendPlan {
  static constexpr int kBundleHeads = 4;
  static constexpr int kSegments = 32;

  int shares;  // 0 if the kernel appends nothing.
  int bundles;
  int finishing_blocks;  // So many go on until no share is left.
  Divisor shares_in_segment;
  Divisor bundles_in_token;
  Divisor tokens;  // In a row of the tensors.
};

// The scheduler's and the append's counters. The merge's follow them.
struct PrefillCounters {
  std::array<int, AppendPlan::kSegments> stored_shares;
  uint32_t claimed;
  uint32_t finished_blocks;
  int claimed_shares;
  uint32_t blocks_past_append;
};

// A parameter of either kernel. The budget's lengths are in steps.
struct PrefillPlan {
  int blocks;
  SplitBudget budget;
  Divisor group;
  int work_tile_keys;  // About the most that a work tile sees.
  AppendPlan append;
};

// ---- The kernels around those two ---------------------------------------------------------------

inline constexpr int kAppendThreads = 256;  // Also of gqa_copy_past.
inline constexpr int kAppendThreadChannels = 16;
inline constexpr int kCopyBlockRows = 32;
inline constexpr int kAuditThreads = 1024;

// Padding included.
inline int appended_tokens(const GqaParams& params) {
  return (params.has.packed ? 1 : params.attention.batch) * params.offsets.tokens;
}

inline int appended_heads(const GqaParams& params) {
  return appended_tokens(params) * params.attention.kv_heads;
}

// Extra blocks of the decode or audit kernel look for two tokens that claim one row of the cache.
// Each has a bitmap of some of the rows in shared memory.
inline constexpr int kCollisionBitmapBytes = 32 << 10;
inline constexpr int64_t kCollisionBlockRows = int64_t{8} * kCollisionBitmapBytes;

int64_t collision_blocks(const GqaParams& params);

// ---- The plan -----------------------------------------------------------------------------------

enum class GqaKernel : uint8_t { kNone, kDecode, kPrefill, kMmaPrefill };

struct GqaPlan {
  GqaKernel kernel = GqaKernel::kNone;
  DecodePlan decode;
  PrefillPlan prefill;

  // In the stream's order. A call may lack any of them.
  Launch copy_past;
  Launch append;
  Launch attention;  // Of `kernel`.
  Launch audit;

  size_t workspace_bytes;
  size_t counter_bytes;
};

GqaPlan plan_gqa(const GqaParams& params, const Gpu& gpu);
void gqa_cuda(const GqaParams& params, const GqaPlan& plan, const onepass_context& context);

void gqa_copy_past_cuda(const GqaParams& params, const Launch& planned, void* stream);
void gqa_append_cuda(const GqaParams& params, const Launch& planned, void* stream);
void gqa_audit_cuda(const GqaParams& params, const Launch& planned, void* stream);
void gqa_decode_16bit_sm8x(const GqaParams& params, const GqaPlan& plan,
                           const onepass_context& context);
void gqa_decode_8bit_sm8x(const GqaParams& params, const GqaPlan& plan,
                          const onepass_context& context);
void gqa_decode_16bit_sm90(const GqaParams& params, const GqaPlan& plan,
                           const onepass_context& context);
void gqa_decode_8bit_sm90(const GqaParams& params, const GqaPlan& plan,
                          const onepass_context& context);
void gqa_prefill_16bit_cuda(const GqaParams& params, const GqaPlan& plan,
                            const onepass_context& context);
void gqa_prefill_8bit_cuda(const GqaParams& params, const GqaPlan& plan,
                           const onepass_context& context);
void gqa_mma_prefill_cuda(const GqaParams& params, const GqaPlan& plan,
                          const onepass_context& context);

}  // namespace onepass
