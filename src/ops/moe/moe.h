// The checked form of moe and grouped_ffn, and their definitions. moe_plan.h leads to the kernels.
//
// To the kernels, grouped_ffn is a moe whose tokens have one route each and come sorted.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "math/fp8.h"
#include "ops/common/swiglu_steps.h"
#include "ops/matmul/matmul.h"
#include "ops/moe/token_count.h"
#include "runtime/bad_value_log.h"

namespace onepass {

// A *route* is a token's choice of one expert. Route r is slot r % k of token r / k.
struct Routing {
  Integers ids;
  Integers expert_map;
  TokenCount token_count;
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
    const int64_t real_tokens = token_count.value();
    const int64_t id = id_at(token, slot);
    return expert_of(token < real_tokens ? id : -1);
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

enum class GroupRule : uint8_t { kCount, kEnd };

// Which rows of grouped_ffn belong to each expert.
struct RowGroups {
  struct Range {
    int first;
    int end;
    bool is_bad;  // It is then empty.
  };

  Integers table;  // The counts or the ends.
  GroupRule rule;
  int rows;
  int spacing;  // With counts, the rows that an expert has room for. With ends, their alignment.
  BadValueLog log;

  [[nodiscard]] ONEPASS_INLINE Range of(int expert) const {
    const int64_t entry = table.at(expert);
    if (rule == GroupRule::kCount) {
      const bool is_bad = entry < 0 || entry > spacing;
      return {expert * spacing, expert * spacing + (is_bad ? 0 : static_cast<int>(entry)), is_bad};
    }
    const int64_t before = expert > 0 ? std::clamp<int64_t>(table.at(expert - 1), 0, INT32_MAX) : 0;
    const int64_t first = round_up<uint32_t>(before, spacing);
    // An expert without rows may end at its aligned start even if that is past the last row.
    if (entry <= first || entry > rows) return {0, 0, entry != first && entry != before};
    return {static_cast<int>(first), static_cast<int>(entry), false};
  }
};

enum class WeightFormat : uint8_t { k16Bit, kFp8, kMxfp4 };

// One matrix for each expert.
struct ExpertWeights {
  Strided rows;  // [expert, row], in bytes.

  // In bytes too: [expert, weight block, K block] for FP8, and [expert, row] for MXFP4.
  Strided scales;
  onepass_dtype scale_dtype;

  Strided biases;  // [expert, row], in bytes. FP8 has none.
  onepass_dtype bias_dtype;

  [[nodiscard]] ONEPASS_INLINE bool has_bias() const { return biases.data != nullptr; }

  [[nodiscard]] ONEPASS_INLINE FloatArray bias(int expert, int index) const {
    return {biases.at<const std::byte>(expert, index), bias_dtype};
  }

  [[nodiscard]] ONEPASS_INLINE const std::byte* row(int expert, int index) const {
    return rows.at<const std::byte>(expert, index);
  }

  [[nodiscard]] ONEPASS_INLINE ScaleRow block_scales(int expert, int block) const {
    return {scales.at<const std::byte>(expert, block), scales.strides[2], scale_dtype};
  }

  [[nodiscard]] ONEPASS_INLINE const uint8_t* row_scales(int expert, int index) const {
    return scales.at<const uint8_t>(expert, index);
  }
};

// The weight blocks of a matrix. Except in FP8, the last may be half of one.
ONEPASS_INLINE int weight_blocks(int rows) { return ceil_div(rows, kWeightBlock); }

struct MoeShape {
  int tokens;
  int top_k;
  int experts;
  int known_ids;
  int hidden;
  int width;
  WeightFormat format;
  bool is_x_fp8;
  bool is_grouped;  // The call is grouped_ffn's.

  [[nodiscard]] ONEPASS_INLINE bool is_fp8() const { return format == WeightFormat::kFp8; }
  [[nodiscard]] ONEPASS_INLINE bool quantizes_x() const { return is_fp8() && !is_x_fp8; }

  // Of that many weights in a row, without their scales.
  [[nodiscard]] ONEPASS_INLINE int64_t weight_bytes(int64_t columns) const {
    if (format == WeightFormat::kMxfp4) return columns / 2;
    return is_fp8() ? columns : 2 * columns;
  }

  // The columns that kernels take at a time: 128 bytes of weights, but 64 in MXFP4.
  [[nodiscard]] ONEPASS_INLINE int k_block_columns() const {
    return format == WeightFormat::k16Bit ? 64 : 128;
  }

  // In MXFP4 the last may be half of one.
  [[nodiscard]] ONEPASS_INLINE int k_blocks(int columns) const {
    return ceil_div(columns, k_block_columns());
  }
};

struct MoeParams {
  MoeShape shape;
  Routing routing;  // For grouped_ffn it has no ids.
  RowGroups groups;
  MatmulOperand x;
  Rows shared;
  Rows out;
  ExpertWeights gate;  // These two are views of one tensor, and have the same strides.
  ExpertWeights up;
  ExpertWeights down;
  SwigluSteps swiglu;
  Fp8Options fp8;
  float scale;
  onepass_dtype dtype;

  template <typename Element>
  [[nodiscard]] ONEPASS_INLINE const Element* token(int index) const {
    return reinterpret_cast<const Element*>(static_cast<const std::byte*>(x.data) +
                                            static_cast<uint32_t>(index) * x.pitch);
  }

  // A result before its rounding, from the routes' weighted sum and the shared expert's result.
  [[nodiscard]] ONEPASS_INLINE float finish(float routed, float shared_value) const {
    return std::fma(scale, routed, shared_value);
  }
};

// Calls body<T, the type of the weights>().
template <typename Body>
void with_expert_types(const MoeParams& params, Body body) {
  with_activation_type(params.dtype, [&]<typename T>() {
    switch (params.shape.format) {
      case WeightFormat::k16Bit:
        return body.template operator()<T, T>();
      case WeightFormat::kFp8:
        return body.template operator()<T, Float8>();
      case WeightFormat::kMxfp4:
        return body.template operator()<T, Float4Pair>();
    }
  });
}

void moe_cpu(const MoeParams& params);
void grouped_ffn_cpu(const MoeParams& params);

}  // namespace onepass
