// The checked form of hyper_connection, its plan and its backends.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "math/rms.h"
#include "ops/common/row_output.h"
#include "ops/hyper/mixing.h"
#include "runtime/gpu.h"

namespace onepass {

inline constexpr int kMaxHyperWidth = 8192;

// The write-back's weights, post and comb, indexed by token.
struct WriteWeights {
  Strided post;
  Strided comb;

  ONEPASS_INLINE explicit operator bool() const { return post.data != nullptr; }
};

// The activations are indexed by token, and then by stream.
struct HyperParams {
  Strided streams;
  Strided update;
  Strided new_streams;
  Strided out;
  WriteWeights weights;  // Absent without the write-back.
  WriteWeights next_weights;
  FloatArray projection;
  int64_t projection_stride;
  int logits;  // The projection's rows: 0, kStreams or kMixLogits.
  MixFormula mix;
  RmsFormula streams_norm;
  RmsFormula out_norm;
  FloatArray norm_weight;
  int tokens;
  int width;
  onepass_dtype dtype;
  RowOutput quantized;  // `out` once more, in FP8. It may be absent.

  [[nodiscard]] ONEPASS_INLINE bool reads() const { return out.data != nullptr; }
};

enum class HyperKernel : uint8_t {
  kFewTokens,   // One kernel, whose last blocks each read a token.
  kSplit,       // Two kernels, with the projection's partial sums in the workspace between them.
  kPersistent,  // Clusters that keep the projection on chip.
  kPanels,      // Three kernels, which stand in for that one on GPUs other than Hopper.
};

// A warp takes a *strip* of columns at a time, in all streams of a tile of tokens. A sum over a
// token's columns adds the strips of each *group* pairwise, and then the groups. So every kernel
// adds in the same order. The kernels take this struct as a parameter.
struct HyperPlan {
  static constexpr int kTileTokens = 8;
  static constexpr int kStripColumns = 32;
  static constexpr int kGroupStrips = 16;
  static constexpr int kMaxGroups = 16;
  static constexpr int kStripSums = 32;  // Floats of workspace for a strip of a token.

  int strips;
  int groups;
  HyperKernel kernel;
  size_t workspace_bytes;
  size_t counter_bytes;

  // Zero or less for a group beyond the width.
  [[nodiscard]] ONEPASS_INLINE int strips_of(int group) const {
    const int left = strips - group * kGroupStrips;
    return left < kGroupStrips ? left : kGroupStrips;
  }
};

// How HyperKernel::kPanels divides a call. It launches its kernels once for each chunk of tiles.
struct HyperPanels {
  static constexpr int kPanelStrips = 8;  // A block has a warp for each.
  static constexpr int kTileSums = (kMixLogits + 1) * HyperPlan::kTileTokens;  // Of a panel.
  static constexpr int kMixThreads = round_up(kTileSums, kWarpSize);
  static constexpr int kWriteMemoryBytes = 78848;

  int count;
  int panel_blocks;
  int chunk_tiles;
  Launch mix;  // Between the plan's `write` and `read`.
};

// The plan with its launches. Those that a call does not use are empty.
struct HyperLaunchPlan : HyperPlan {
  static constexpr int kStripLanes = 4;  // The lanes of a warp that hold one token's strip.
  static constexpr int kWriteWarps = 12;
  static constexpr int kMaxReadThreads = 1024;
  static constexpr int kPersistentWarps = 12;

  // Bytes of shared memory, which the kernels check against their structs.
  static constexpr int kStripProjectionBytes = 12288;
  static constexpr int kTileStripBytes = 2048;  // A strip of all streams, for a tile of tokens.
  static constexpr int kReadMemoryBytes = 3840;
  static constexpr int kFewTokensMemoryBytes = kReadMemoryBytes + kStripProjectionBytes;
  static constexpr int kPersistentMemoryBytes = 231424;

  Launch few_tokens;
  Launch write;
  Launch read;
  Launch persistent;  // Its grid is an upper bound, which shrinks to the resident clusters.
  HyperPanels panels;
};

// All that a plan needs to know of a call.
struct HyperShape {
  int tokens;
  int width;
  int logits;
  bool writes_back;
  bool reads;
};

HyperLaunchPlan plan_hyper_connection(const HyperShape& shape, const Gpu& gpu);

void hyper_connection_cpu(const HyperParams& params);
void hyper_few_tokens_cuda(const HyperParams& params, const HyperLaunchPlan& plan,
                           const onepass_context& context);
void hyper_split_cuda(const HyperParams& params, const HyperLaunchPlan& plan, void* workspace,
                      void* stream);
void hyper_panels_cuda(const HyperParams& params, const HyperLaunchPlan& plan,
                       const onepass_context& context);
void hyper_persistent_cuda(const HyperParams& params, const HyperLaunchPlan& plan, void* stream);

}  // namespace onepass
