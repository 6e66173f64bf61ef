// The checked form of sparse_append, and its backends.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/views.h"
#include "ops/attention/common/row_formats.h"
#include "runtime/bad_value_log.h"

namespace onepass {

enum class SparseAppendRule : uint8_t { kSlot };

struct SparseAppendParams {
  Integers slots;
  Strided rows;  // [token, kv_head]
  PagedRows cache;
  Divisor kv_heads;
  int tokens;
  int width;
  onepass_row_format format;
  bool ue8m0;
  BadValueLog log;
};

struct SparseAppendPlan {
  bool aligned;  // Whether the new rows can be read 16 bytes at a time.
};

inline constexpr int kMaxAppendWidth = 8192;

void sparse_append_cpu(const SparseAppendParams& params);
void sparse_append_cuda(const SparseAppendParams& params, const SparseAppendPlan& plan,
                        void* stream);

}  // namespace onepass
