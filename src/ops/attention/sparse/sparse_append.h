// The checked form of sparse_append, and its backends.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/views.h"
#include "ops/attention/common/row_formats.h"
#include "ops/common/row_norm.h"
#include "ops/common/slots.h"
#include "runtime/bad_value_log.h"
#include "runtime/gpu.h"

namespace onepass {

enum class SparseAppendRule : uint8_t { kSlot };

struct SparseAppendParams {
  Integers slots;
  PaddingSlot padding;
  Strided rows;  // [token, kv_head]
  PagedRows cache;
  RowNorm norm;
  Divisor kv_heads;
  int tokens;
  int width;
  onepass_row_format format;
  onepass_dtype dtype;
  bool ue8m0;
  BadValueLog log;
};

// The tokens of one launch. A warp takes one token, and a block must be able to load the slots of
// all the run's tokens at once.
struct TokenRun {
  static constexpr int kSlotsPerThread = 8;
  static constexpr int kFewestWarps = 4;
  static constexpr int kMostWarps = 32;
  static constexpr int kMostTokens = kMostWarps * 32 * kSlotsPerThread;

  int first;
  int end;
};

// A warp copies this much of a plain row, so that a latent row is one piece.
inline constexpr int kAppendPieceChannels = 768;

enum class SparseAppendKernel : uint8_t { kCopy, kQuantize };

struct SparseAppendPlan {
  SparseAppendKernel kernel;
  bool aligned;     // Whether the new rows can be read 16 bytes at a time.
  Divisor pieces;   // Of a plain row.
  Launch full_run;  // For each run but the last.
  Launch last_run;
};

inline constexpr int kMaxAppendWidth = 8192;

void sparse_append_cpu(const SparseAppendParams& params);
void sparse_append_cuda(const SparseAppendParams& params, const SparseAppendPlan& plan,
                        void* stream);

}  // namespace onepass
