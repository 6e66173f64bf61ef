// The checked form of mask_to_indices, and its backends.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/views.h"
#include "runtime/gpu.h"

namespace onepass {

struct MaskToIndicesParams {
  FloatArray mask;
  int64_t mask_stride;
  Strided indices;
  Strided counts;
  int rows;
  int columns;
  int group;  // At most `rows`.
  int lists;
  int capacity;
};

inline constexpr int kMaxScanThreads = 512;
inline constexpr int kMaxScanSlice = 1 << 16;

// A cluster makes one list. In each pass, its blocks take consecutive slices of the columns.
struct MaskSlices {
  Divisor cluster_size;
  int threads;
  int slice;             // A multiple of 32 columns, up to kMaxScanSlice.
  int words_per_thread;  // Of the slice's bitmap.
  bool whole_vectors;    // The mask is 16-bit, and its rows are whole, aligned vectors of 8.
};

struct MaskToIndicesPlan {
  MaskSlices slices;
  Launch launch;
};

void mask_to_indices_cpu(const MaskToIndicesParams& params);
void mask_to_indices_cuda(const MaskToIndicesParams& params, const MaskToIndicesPlan& plan,
                          void* stream);

}  // namespace onepass
