// The checked form of hyper_connection, its plan and its backends.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "math/rms.h"
#include "ops/hyper/mixing.h"
#include "runtime/runtime.h"

namespace onepass {

inline constexpr int kMaxHyperWidth = 8192;

// post and comb, by token.
struct WriteWeights {
  Strided post;
  Strided comb;

  ONEPASS_INLINE explicit operator bool() const { return post.data != nullptr; }
};

// The activations are by token, and then by stream.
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

  [[nodiscard]] ONEPASS_INLINE bool reads() const { return out.data != nullptr; }
};

// A warp takes a strip of columns, in all streams of a tile of tokens. A sum over a token's columns
// adds the strips of each group, and then the groups. Only the width decides what those are.
struct HyperPlan {
  static constexpr int kTileTokens = 8;
  static constexpr int kStripColumns = 32;
  static constexpr int kMostGroupStrips = 16;
  static constexpr int kMostGroups = 16;
  static constexpr int kStripTerms = 32;  // Floats of workspace for a strip of a token.

  int strips;
  int groups;  // A power of two.
  int group_strips;
  bool is_split;        // Into two kernels.
  int multiprocessors;  // That the persistent kernel may fill.
  size_t workspace_bytes;
  size_t counter_bytes;

  // Zero or less for a group beyond the width.
  [[nodiscard]] ONEPASS_INLINE int strips_of(int group) const {
    const int left = strips - group * group_strips;
    return left < group_strips ? left : group_strips;
  }
};

HyperPlan plan_hyper_connection(int tokens, int width, bool has_projection, const Gpu& gpu);

void hyper_connection_cpu(const HyperParams& params);
void hyper_split_cuda(const HyperParams& params, const HyperPlan& plan, void* workspace,
                      void* stream);
void hyper_tiles_cuda(const HyperParams& params, const HyperPlan& plan, void* stream);

}  // namespace onepass
