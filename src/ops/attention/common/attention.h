// What all attention operations share, wherever their keys come from.
#pragma once

#include <initializer_list>
#include <string_view>

#include "core/tensor.h"
#include "core/views.h"
#include "math/rounding.h"

namespace onepass {

inline constexpr int kNoKey = -1;

struct HeadSizes {
  int key;
  int value;

  bool operator==(const HeadSizes&) const = default;
};

struct AttentionParams {
  Strided q;    // [batch, query, head]
  Strided out;  // [batch, query, head]
  FloatArray sinks;
  int batch;
  int queries;
  int kv_heads;
  int group;  // Query heads per KV head.
  HeadSizes sizes;
  float scale;
  float softcap;        // 0 for none.
  onepass_dtype dtype;  // Of the products' operands.
  bool smooth_softmax;
  bool is_fp32;  // q and out are float32.

  [[nodiscard]] ONEPASS_INLINE float sink(int head) const {
    if (sinks) return load_float(sinks, head);
    return smooth_softmax ? 0.0F : -kInfinity;
  }

  [[nodiscard]] bool empty() const { return batch == 0 || queries == 0 || group == 0; }
};

// The checks that they share. check_group returns the query heads per KV head.
void check_head_sizes(HeadSizes sizes, std::initializer_list<HeadSizes> supported);
int check_group(int heads, int kv_heads, std::string_view keys = "k");
FloatArray check_sinks(const Tensor& sinks, onepass_dtype dtype, int heads);

// Checks that a mask has a floating-point type, contiguous rows and a size that a grid can cover.
void check_mask_format(const Tensor& mask);

}  // namespace onepass
