// The checked form of sparse_append, and its backends.
#pragma once

#include "core/divisor.h"
#include "core/views.h"
#include "ops/attention/row_formats.h"

namespace onepass {

struct SparseAppendParams {
  Integers slots;
  Strided rows;  // [token, kv_head]
  PagedRows cache;
  Divisor kv_heads;
  int tokens;
  int width;
  onepass_row_format format;
  bool ue8m0;
};

struct SparseAppendPlan {
  bool aligned;  // Whether the new rows can be read 16 bytes at a time.
};

// A plain row is copied by one block, with 8 channels to a thread.
inline constexpr int kMaxAppendWidth = 8192;

void sparse_append_cpu(const SparseAppendParams& params);
void sparse_append_cuda(const SparseAppendParams& params, const SparseAppendPlan& plan,
                        void* stream);

}  // namespace onepass
