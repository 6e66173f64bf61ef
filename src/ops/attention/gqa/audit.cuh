// How gqa's kernels look for bad values. gqa_values.h says which those are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "device/shared_memory.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "ops/attention/gqa/gqa_plan.h"
#include "ops/attention/gqa/gqa_values.h"

namespace onepass {

inline constexpr float kBadResult = std::numeric_limits<float>::quiet_NaN();

struct ReportBadValue {
  const BadValueLog& log;

  __device__ void operator()(const GqaValue& bad) const {
    log.report(bad.rule, bad.element, bad.value);
  }
};

// A warp gives one head of a token the results of padding, or of a bad request.
template <typename T>
__device__ void fill_results(const GqaParams& params, int batch, int place, int head, bool is_bad) {
  Floats values;
  values.fill(is_bad ? kBadResult : 0);
  T* out = params.attention.out.at<T>(batch, place, head);
#pragma unroll 1
  for (int channel = lane_index() * kVectorSize; channel < params.attention.sizes.value;
       channel += kWarpSize * kVectorSize)
    store_vector(out + channel, pack<T>(values));
  if (params.has.log_sum_exp)
    *params.log_sum_exp.at<float>(batch, place, head) = is_bad ? kBadResult : -kInfinity;
}

// Makes all of a request's results NaN. `warps` warps do so together, and this is number `warp`.
template <typename T>
__device__ void poison_results(const GqaParams& params, const GqaRequest& request, int warp,
                               int warps) {
  const int heads = params.attention.kv_heads * params.attention.group;
#pragma unroll 1
  for (int token = warp; token < request.span; token += warps) {
#pragma unroll 1
    for (int head = 0; head < heads; ++head)
      fill_results<T>(params, request.batch, request.offset + token, head, /*is_bad=*/true);
  }
}

// A request with a bad length, count or offset has no work tiles in a prefill. kWarps warps of each
// block report it and make its results NaN, while they wait for their first work tile.
template <typename T, int kWarps>
__device__ void poison_bad_requests(const GqaParams& params, const PrefillPlan& plan, int warp) {
  const int requests = params.attention.batch;
#pragma unroll 1
  for (int first = (block_index() * kWarps + warp) * kWarpSize; first < requests;
       first += plan.blocks * kWarps * kWarpSize) {
    const int own = first + lane_index();
    uint32_t bad =
        ballot(own < requests && params.request(own, ReportBadValue{params.log}).is_bad());
    while (bad != 0) poison_results<T>(params, params.request(first + pop_lowest_bit(bad)), 0, 1);
  }
}

// Finds two tokens that claim one row. Each of the grid's collision_blocks() checks a
// part of the cache, with a bit in shared memory for each row.
class CollisionCheck {
 public:
  // The whole block calls this together. token_of(i) gives the call's tokens, for i below `tokens`.
  template <typename TokenOf>
  __device__ static void run(const GqaParams& params, int block, int tokens, TokenOf token_of) {
#pragma unroll 1
    for (int i = thread_index(); i < kCollisionBitmapBytes / 16; i += block_size())
      dynamic_shared<uint4>()[i] = {};
    __syncthreads();
#pragma unroll 1
    for (int i = thread_index(); i < tokens; i += block_size()) {
      const GqaToken at = token_of(i);
      const RowRange rows = claimed_rows(params, at);
      const auto in_bitmap = [&](int64_t row) {
        return static_cast<int>(std::clamp<int64_t>(row - block * kRows, 0, int64_t{kRows}));
      };
      if (claim(in_bitmap(rows.begin), in_bitmap(rows.end))) continue;
      ReportBadValue{params.log}(collision(params, at));
      return;
    }
  }

 private:
  static constexpr int64_t kRows = kCollisionBlockRows;

  // Sets the rows' bits, and returns whether all were clear.
  __device__ static bool claim(int begin, int end) {
    uint32_t taken = 0;
    for (int row = begin; row < end; row = (row | 31) + 1) {
      const uint32_t bits = ~0U >> (32 - min(end - row, 32)) << row % 32;
      taken |= atomicOr(dynamic_shared<uint32_t>() + row / 32, bits) & bits;
    }
    return taken == 0;
  }
};

}  // namespace onepass
