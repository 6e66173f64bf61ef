// mtp_norm. A token's two halves are independent, so each gets its own block.
#include "ops/norm/row_norm.cuh"

namespace onepass {
namespace {

template <typename T, typename Weight, bool kAligned>
__global__ void __launch_bounds__(kMaxNormThreads)
    mtp_norm_rows(const __grid_constant__ MtpNormParams params) {
  __shared__ std::array<WarpSums, 2> warp_sums;
  follow_previous_launch();
  const int row = own_row(static_cast<int>(blockIdx.x / 2));
  if (row >= params.rows) return;
  const auto slice = own_slice<kAligned>(params.formula.width);
  const auto load_weight = [&](FloatArray weight) {
    return slice.load(static_cast<const Weight*>(weight.data));
  };
  const auto norm = [&](const StoredSlice<T>& x, const StoredSlice<Weight>& weight, int which) {
    return pack_slice<T>(normalize_row(x, weight, params.formula, warp_sums[which]));
  };
  const auto store = [&](const StoredSlice<T>& result, T* input, int column) {
    slice.store(params.out.row<T>(row) + column, result);
    if (params.write_back) slice.store(input, result);
  };

  if (blockIdx.x % 2 == 0) {
    T* input = params.hidden.row<T>(row);
    StoredSlice<T> x = slice.load(input);
    const auto weight = load_weight(params.hidden_weight);
    const auto final_weight =
        load_weight(params.final_weight ? params.final_weight : params.hidden_weight);
    issue_loads_now();
    if (params.final_weight) x = norm(x, final_weight, 0);
    store(norm(x, weight, 1), input, params.formula.width);
  } else {
    T* input = params.embeddings.row<T>(row);
    StoredSlice<T> x = slice.load(input);
    const auto weight = load_weight(params.embedding_weight);
    issue_loads_now();
    if (params.positions && params.positions[row] == 0) x = {};
    store(norm(x, weight, 0), input, 0);
  }
}

}  // namespace

void mtp_norm_cuda(const MtpNormParams& params, const NormPlan& plan, void* stream) {
  const auto run = [&]<typename T, typename Weight, bool kAligned>() {
    launch<mtp_norm_rows<T, Weight, kAligned>>(plan.launch, stream, params);
  };
  with_norm_variant(params.dtype, params.embedding_weight, plan, run);
}

}  // namespace onepass
