// The end of the streaming kernel. The blocks of a cluster share out its tokens, add up everyone's
// sums in the order of their ranks, and store the result.
#pragma once

#include <array>

#include "device/cluster_sm90.cuh"
#include "device/fp8_group.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/common/swiglu_steps.cuh"
#include "ops/matmul/matmul.h"

namespace onepass {

inline constexpr int kStreamWarps = 2 * kWarpgroupWarps;  // Those that multiply and merge.

// A token's sums over one block of weights. Each of 16 lanes reads 8 columns in two runs of 4, and
// a run lies next to the following lane's, as another block's memory is slow to read otherwise.
class alignas(16) TokenSums {
 public:
  __device__ float& operator[](int column) {
    return values_[column / 8 * 4 + column / 4 % 2 * kSecondRun + column % 4];
  }

  [[nodiscard]] __device__ Floats load_from(int rank) const {
    const ClusterAddress first(shared_address(&values_[lane_index() % 16 * 4]), rank);
    const float4 low = first.load_float4(0);
    const float4 high = first.load_float4(kSecondRun * sizeof(float));
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

 private:
  static constexpr int kSecondRun = 68;  // The gap spreads a fragment's stores over the banks.

  std::array<float, kSecondRun + 64> values_;
};

// Over the even ranks and over the odd ones, which in a gated product are the gate and the up.
using RankSums = std::array<Floats, 2>;

template <int kRanks>
__device__ RankSums add_ranks(const TokenSums& sums) {
  std::array<Floats, std::max(kRanks, 2)> parts{};
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) parts[rank] = sums.load_from(rank);
#pragma unroll
  for (int e = 2 * kVectorSize; e < kRanks * kVectorSize; ++e)
    parts[e / kVectorSize % 2][e % kVectorSize] += parts[e / kVectorSize][e % kVectorSize];
  return {parts[0], parts[1]};
}

__device__ inline RankSums add_ranks(const TokenSums& sums, int ranks) {
  static_assert(kMaxStreamCluster == 8);
  if (ranks > 2) return ranks == 4 ? add_ranks<4>(sums) : add_ranks<8>(sums);
  return ranks == 2 ? add_ranks<2>(sums) : add_ranks<1>(sums);
}

template <typename T>
__device__ void store_token(const MatmulParams& params, int token, int weight_block,
                            RankSums sums) {
  const Fp8GroupSlice<1, true> columns(weight_block,
                                       token < params.shape.tokens ? params.shape.width : 0);
  const auto& [values, scales] = params.out;
  if (params.shape.is_gated) {
    const Floats activated = swiglu_in_float(pack<T>(sums[0]), pack<T>(sums[1]), params.swiglu);
    columns.quantize({activated}, values, scales, token);
    return;
  }
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sums[0][i] += sums[1][i];
  columns.store(values.row<T, true>(token), {pack<T>(sums[0])});
}

// A warp takes two tokens at a time.
__device__ inline void merge_and_store(const MatmulParams& params, const TokenSums* by_token,
                                       int tokens, int first_token, int weight_block) {
  const int ranks = cluster_size();
#pragma unroll 1
  for (int pair = uniform_warp_index() * ranks + cluster_rank(); 2 * pair < tokens;
       pair += kStreamWarps * ranks) {
    const int token = 2 * pair + lane_index() / 16;
    const RankSums sums = add_ranks(by_token[token], ranks);
    if (params.dtype == ONEPASS_FLOAT16) {
      store_token<Float16>(params, first_token + token, weight_block, sums);
    } else {
      store_token<BFloat16>(params, first_token + token, weight_block, sums);
    }
  }
}

}  // namespace onepass
