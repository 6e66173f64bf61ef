// The two ways from a cache to shared memory: boxes of rows by TMA, or *runs* of 16 rows by a
// warp's cp.async.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>

#include "device/async_copy.cuh"
#include "device/tma_sm90.cuh"
#include "ops/attention/gqa/gqa.h"

namespace onepass {

inline constexpr int kRunKeys = 16;

// The tensor maps of K and V. Their elements are pairs of bytes, whatever the cache's type. A box
// of CacheLocation::kNoPage lies outside the tensor, and arrives as zeros.
struct CacheMaps {
  std::array<CUtensorMap, 2> maps;
  int box_rows;   // 0 if the pages are too small or uneven for boxes.
  int alignment;  // Boxes that start at multiples of this many slots stay within a page.

  // `most_rows` is a power of two. A box is `box_pairs` pairs of bytes wide.
  static CacheMaps of(const GqaParams& params, int most_rows, int box_pairs = kPanelChannels) {
    const KvCache& cache = params.cache;
    const bool has_pages = cache.pages_per_request > 1;
    const int rows = has_pages ? std::gcd(cache.page_size.value(), most_rows) : most_rows;
    if (params.max_length == 0 || rows < kRunKeys) return {.alignment = 1};
    const std::array shape{cache.pages, params.attention.kv_heads, cache.page_size.value(),
                           cache.row_bytes / 2};
    return {.maps = {make_tensor_map(cache.k, shape, {.rows = rows, .channels = box_pairs}),
                     make_tensor_map(cache.v, shape, {.rows = rows, .channels = box_pairs})},
            .box_rows = rows,
            .alignment = has_pages ? rows : 1};
  }

  __device__ const CUtensorMap& operator[](Operand operand) const {
    return maps[static_cast<int>(operand)];
  }
};

// A lane's part of the 16-byte vectors in kBytes of each of a run's rows.
template <int kBytes>
class RunVectors {
 public:
  static constexpr int kCount = kRunKeys * kBytes / 16 / kWarpSize;

  [[nodiscard]] __device__ int row(int i) const {
    return kRowVectors <= kWarpSize ? i * (kWarpSize / kRowVectors) + lane_ / kRowVectors : i / 2;
  }

  [[nodiscard]] __device__ int byte(int i) const {
    return (kRowVectors <= kWarpSize ? lane_ % kRowVectors : i % 2 * kWarpSize + lane_) * 16;
  }

  // Starts copying from source(row) to destination(row, byte). Null rows, and a row's bytes from
  // `bytes` on, arrive as zeros. It looks up kAtOnce rows together, which is quicker but takes more
  // registers.
  template <int kAtOnce = 1, typename Source, typename Destination>
  __device__ void copy(Source source, int bytes, Destination destination) const {
    constexpr int kBatch = std::min(kCount, kAtOnce);
    constexpr int kUnrolled = 4 / kAtOnce;
#pragma unroll kUnrolled
    for (int first = 0; first < kCount; first += kBatch) {
      std::array<const std::byte*, kBatch> rows;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = source(row(first + i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int own = byte(first + i);
        copy_part_async(destination(row(first + i), own), rows[i] + own,
                        rows[i] != nullptr ? max(min(bytes - own, 16), 0) : 0);
      }
    }
  }

 private:
  static constexpr int kRowVectors = kBytes / 16;
  static_assert(kRowVectors <= 2 * kWarpSize);

  int lane_ = late_lane_index();
};

}  // namespace onepass
