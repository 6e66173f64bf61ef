// The checked form of moe, and its definition. moe_plan.h leads to the kernels.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "math/fp8.h"
#include "ops/common/swiglu_steps.h"
#include "ops/matmul/matmul.h"

namespace onepass {

// A *route* is a token's choice of one expert. Route r is slot r % k of token r / k.
struct Routing {
  Integers ids;
  Integers expert_map;
  Rows weights;
  Divisor top_k;
  int experts;
  int known_ids;  // The size of the map, or else the number of experts.
  onepass_dtype weight_dtype;

  [[nodiscard]] ONEPASS_INLINE int64_t id_at(int token, int slot) const {
    return ids.at(token * top_k.value() + slot, token);
  }

  // These give -1 if the route is absent.
  [[nodiscard]] ONEPASS_INLINE int expert(int token, int slot) const {
    return expert_of(id_at(token, slot));
  }

  [[nodiscard]] ONEPASS_INLINE int expert_of(int64_t id) const {
    if (id < 0 || id >= known_ids) return -1;
    if (expert_map) id = expert_map.at(static_cast<uint32_t>(id));
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  [[nodiscard]] ONEPASS_INLINE float weight(int token, int slot) const {
    return weight_dtype == ONEPASS_FLOAT32
               ? weights.row<const float>(token)[slot]
               : load_float({weights.row<const uint16_t>(token), weight_dtype}, slot);
  }
};

// One matrix for each expert.
struct ExpertWeights {
  Strided rows;    // [expert, row], in bytes.
  Strided scales;  // [expert, weight block, K block], for FP8.

  [[nodiscard]] ONEPASS_INLINE const std::byte* row(int expert, int index) const {
    return rows.at<const std::byte>(expert, index);
  }

  [[nodiscard]] ONEPASS_INLINE const float* scale(int expert, int block, int k_block) const {
    return scales.at<const float>(expert, block, k_block);
  }
};

struct MoeShape {
  int tokens;
  int top_k;
  int experts;
  int known_ids;
  int hidden;
  int width;
  bool is_fp8;

  [[nodiscard]] ONEPASS_INLINE int weight_bytes() const { return is_fp8 ? 1 : 2; }
};

struct MoeParams {
  MoeShape shape;
  Routing routing;
  Rows x;
  Rows shared;
  Rows out;
  ExpertWeights gate_up;
  ExpertWeights down;
  SwigluSteps swiglu;
  Fp8Options fp8;
  float scale;
  onepass_dtype dtype;

  // A result before its rounding, from the routes' weighted sum and the shared expert's result.
  [[nodiscard]] ONEPASS_INLINE float finish(float routed, float shared_value) const {
    return std::fma(scale, routed, shared_value);
  }
};

void moe_cpu(const MoeParams& params);

}  // namespace onepass
