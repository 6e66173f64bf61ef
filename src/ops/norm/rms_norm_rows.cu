// rms_norm. Each row is read once, with all loads issued before its sum is needed.
#include "math/activations.h"
#include "ops/norm/row_norm.cuh"

namespace onepass {
namespace {

template <typename T>
__device__ Vector<T> add_rounded(const Vector<T>& a, const Vector<T>& b) {
  Floats sum = unpack(a);
  const Floats addend = unpack(b);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sum[i] += addend[i];
  return pack<T>(sum);
}

__device__ void apply_gate(Floats& values, const Floats& gate, bool sigmoid) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    values[i] *= sigmoid ? sigmoid_approx(gate[i]) : silu_approx(gate[i]);
  }
}

template <typename T, typename Weight, bool kAligned>
__global__ void __launch_bounds__(kMaxNormThreads)
    rms_norm_rows(const __grid_constant__ RmsNormParams params) {
  __shared__ WarpSums warp_sums;
  follow_previous_launch();
  const int row = own_row(block_index());
  if (row >= params.rows) return;
  const auto slice = own_slice<kAligned>(params.formula.width);

  StoredSlice<T> x = slice.load(params.x.row<const T>(row));
  const auto weight = slice.load(static_cast<const Weight*>(params.weight.data));
  StoredSlice<T> gate{};
  if (params.gate) gate = slice.load(params.gate.row<const T>(row));
  StoredSlice<T> residual{};
  if (params.residual) residual = slice.load(params.residual.row<const T>(row));
  issue_loads_now();
  if (params.residual) {
    x = {add_rounded(x[0], residual[0]), add_rounded(x[1], residual[1])};
    slice.store(params.residual.row<T>(row), x);
  }

  SliceValues values = normalize_row(x, weight, params.formula, warp_sums);
  if (params.gate) {
    apply_gate(values[0], unpack(gate[0]), params.sigmoid_gate);
    apply_gate(values[1], unpack(gate[1]), params.sigmoid_gate);
  }

  const StoredSlice<T> rounded = pack_slice<T>(values);
  const auto& [out, scales] = params.out;
  if (scales) {
    slice.quantize({unpack(rounded[0]), unpack(rounded[1])}, out, scales, row);
  } else {
    slice.store(out.row<T>(row), rounded);
  }
}

}  // namespace

void rms_norm_cuda(const RmsNormParams& params, const NormPlan& plan, void* stream) {
  const auto run = [&]<typename T, typename Weight, bool kAligned>() {
    launch<rms_norm_rows<T, Weight, kAligned>>(plan.launch, stream, params);
  };
  with_norm_variant(params.dtype, params.weight, plan, run);
}

}  // namespace onepass
