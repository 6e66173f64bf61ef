// The checked form of route, its plan and its backends.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/views.h"
#include "math/activations.h"
#include "math/rounding.h"
#include "onepass/moe.h"
#include "ops/moe/token_count.h"
#include "runtime/gpu.h"

namespace onepass {

struct RouteShape {
  int tokens;
  int hidden;
  int experts;
  bool is_weight_float32;
};

struct RouteParams {
  RouteShape shape;
  Rows x;
  Rows weight;
  FloatArray bias;
  FloatArray logit_bias;
  Strided table;  // In bytes.
  onepass_dtype table_dtype;
  int vocabulary;
  Integers token_ids;
  TokenCount token_count;
  Rows weights;
  Rows ids;
  Rows logits;
  int top_k;
  int groups;
  int top_groups;
  Divisor group_size;
  onepass_score score;
  float scale;
  float shared_weight;
  bool normalize;
  bool round_logits;
  onepass_dtype dtype;

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE float rounded(float value) const {
    return round_logits ? round_to<T>(value) : value;
  }

  // log(1 + exp(x)) to a few steps of its own size, and without a branch. For e up to 1, the series
  // of log(1 + e) = 2 atanh(e / (2 + e)) needs seven terms.
  [[nodiscard]] ONEPASS_INLINE static float softplus(float x) {
    const float e = exp_approx(-std::fabs(x));
    const float z = e * reciprocal_approx(2 + e);
    float series = 0;
    ONEPASS_UNROLL
    for (int power = 13; power > 0; power -= 2)
      series = std::fma(series, z * z, 2.0F / static_cast<float>(power));
    return std::fma(z, series, max_or_nan(x, 0));
  }

  // Turns logits into scores. A softmax needs all of a token's, so they pass through.
  template <typename T, typename Logits>
  ONEPASS_INLINE void apply_score(Logits& values) const {
    if (score == ONEPASS_SCORE_SIGMOID) {
      ONEPASS_UNROLL
      for (float& value : values) value = sigmoid_approx(value);
    } else if (score == ONEPASS_SCORE_SQRT_SOFTPLUS) {
      ONEPASS_UNROLL
      for (float& value : values) value = rounded<T>(sqrt_approx(rounded<T>(softplus(value))));
    }
  }

  // What experts and groups are ranked by. Only NaN gives minus infinity.
  [[nodiscard]] ONEPASS_INLINE static float merit(float value) {
    return std::fmax(max_or_nan(value, std::numeric_limits<float>::lowest()), -kInfinity);
  }

  // A route of hash routing, or -1 if it is absent.
  [[nodiscard]] ONEPASS_INLINE int listed_expert(int token, int slot) const {
    const int64_t row = token_ids.at(token);
    if (row < 0 || row >= vocabulary) return -1;
    const void* entry = table.at<const std::byte>(static_cast<uint32_t>(row), slot);
    const int64_t id = table_dtype == ONEPASS_INT64 ? *static_cast<const int64_t*>(entry)
                                                    : *static_cast<const int32_t*>(entry);
    return id >= 0 && id < shape.experts ? static_cast<int>(id) : -1;
  }

  // `sum` is that of the scores of the token's routes.
  [[nodiscard]] ONEPASS_INLINE float weight_of(float route_score, float sum) const {
    return scale * (normalize ? route_score / (sum + 1e-20F) : route_score);
  }

  ONEPASS_INLINE void store(int token, int slot, int id, float route_weight) const {
    ids.row<int32_t, true>(token)[slot] = id;
    weights.row<float, true>(token)[slot] = id >= 0 ? route_weight : 0;
  }
};

// A warp chooses a token's routes, with this many experts in each lane. The odd numbers spread the
// lanes over the banks of shared memory.
constexpr int lane_experts(int experts) {
  if (experts <= 288) return 9;
  return experts <= 512 ? 17 : 32;
}

// A block multiplies 32 tokens by 16 experts over a part of the hidden size.
namespace few_tokens {

inline constexpr int kWarps = 7;  // For the product. A block has one more.
inline constexpr int kTokens = 32;
inline constexpr int kExperts = 16;
inline constexpr int kStepColumns = 32;  // That a warp loads with one instruction.
inline constexpr int kMaxSplits = 8;
inline constexpr int kFinishedTokens = 2;  // That a block chooses for at a time.
inline constexpr int kChunkTokens = 2048;  // Of one launch.

}  // namespace few_tokens

// A cluster takes 128 tokens. Its blocks divide the experts into tiles, and the hidden size.
namespace many_tokens {

inline constexpr int kWarps = 16;
inline constexpr int kTokens = 128;
inline constexpr int kKBlockColumns = 64;
inline constexpr int kStages = 4;
inline constexpr int kMaxCluster = 8;
inline constexpr int kMaxTileExperts = 288;
inline constexpr int kSharedBytes = 217 << 10;

}  // namespace many_tokens

// On other GPUs than Hopper, a block multiplies 128 tokens by 96 experts over a part of the hidden
// size. In a second kernel, each of a block's warps chooses for a token.
namespace route_tiles {

inline constexpr int kWarps = 8;
inline constexpr int kTokens = 128;
inline constexpr int kExperts = 96;
inline constexpr int kKBlockColumns = 64;
inline constexpr int kMaxSplits = 8;
inline constexpr int kSharedBytes = 84 << 10;

}  // namespace route_tiles

enum class RouteKernel : uint8_t { kFewTokens, kManyTokens, kTiled };

struct RoutePlan {
  RouteKernel kernel;
  int tile_experts;  // For kManyTokens.
  int expert_tiles;
  int splits;        // Of the hidden size.
  int finishers;     // For kFewTokens: at most this many blocks choose a tile of tokens' routes.
  int chunk_tokens;  // For kTiled: of each pair of launches.
  Launch launch;
  Launch last;    // For the last chunk of kFewTokens, which may be shorter.
  Launch select;  // The second kernel of kTiled.
  size_t workspace_bytes;
  size_t counter_bytes;
};

RoutePlan plan_route(const RouteShape& shape, const Gpu& gpu);

void route_cpu(const RouteParams& params);
void route_few_tokens_cuda(const RouteParams& params, const RoutePlan& plan,
                           const onepass_context& context);
void route_tiled_cuda(const RouteParams& params, const RoutePlan& plan,
                      const onepass_context& context);
void route_many_tokens_cuda(const RouteParams& params, const RoutePlan& plan, void* stream);

}  // namespace onepass
