// Normalises and quantises the tokens for linear's GEMMs. A block takes a token, and 8 lanes each
// of its groups. The codes and scales are those that linear's own kernels make.
#include <array>

#include "device/fp8_group.cuh"
#include "device/launch.cuh"
#include "ops/linear/linear_gemm.h"
#include "ops/linear/token_items.cuh"

namespace onepass {
namespace {

using Slice = Fp8GroupSlice<2, true>;

constexpr int kThreads = LinearGemmPlan::kQuantizeThreads;
constexpr int kGroupsAtOnce = kThreads / Slice::kLanes;

template <typename T>
__device__ void normalize(Slice::Stored<T>& vectors, const Slice& slice, const RowNorm& norm,
                          float inverse_rms) {
  const auto apply = [&](const auto& weights) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      vectors[i] = normalize_vector(vectors[i], norm.formula, inverse_rms, unpack(weights[i]));
  };
  if (norm.weight.dtype == ONEPASS_FLOAT32) {
    apply(slice.load(static_cast<const float*>(norm.weight.data)));
  } else {
    apply(slice.load(static_cast<const T*>(norm.weight.data)));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    linear_quantize(const __grid_constant__ LinearParams params, int group, int first_token,
                    const __grid_constant__ RowOutput out) {
  __shared__ float inverse_rms;
  const T* row = params.x.row<const T>(first_token + block_index(), group);
  follow_previous_launch();
  if (params.norm) {
    if (uniform_warp_index() == 0) {
      const float own = find_inverse_rms(params, row);
      if (lane_index() == 0) inverse_rms = own;
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int first = 0; first < out.scales.groups; first += kGroupsAtOnce) {
    const Slice slice(first + thread_index() / Slice::kLanes, params.k);
    Slice::Stored<T> vectors = slice.load(row);
    if (params.norm) normalize<T>(vectors, slice, params.norm, inverse_rms);
    slice.quantize<true>({unpack(vectors[0]), unpack(vectors[1])}, out.values, out.scales,
                         block_index());
  }
}

}  // namespace

void linear_quantize_cuda(const LinearParams& params, int group, int first_token,
                          const RowOutput& out, const Launch& planned, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    launch<linear_quantize<T>>(planned, stream, params, group, first_token, out);
  });
}

}  // namespace onepass
