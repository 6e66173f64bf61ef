#include "ops/attention/masked/mask_to_indices.h"

#include <algorithm>

#include "onepass/attention.h"
#include "ops/attention/common/attention.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

class MaskToIndices {
 public:
  MaskToIndices(const onepass_mask_to_indices_args& args, Call& call) {
    const Tensor mask = call.required("mask", args.mask);
    const Tensor indices = call.required("indices", args.indices, Access::kWrite);
    const Tensor counts = call.required("counts", args.counts, Access::kWrite);

    mask.expect_shape({Tensor::kAny, Tensor::kAny});
    check_mask_format(mask);
    if (args.group < 1) reject("group", "at least 1", args.group);
    const int rows = mask.count(0);
    const int group = std::min(args.group, std::max(rows, 1));
    const auto lists = static_cast<int>(ceil_div<int64_t>(rows, group));
    indices.expect_dtype({ONEPASS_INT32})
        .expect_shape({lists, Tensor::kAny})
        .expect_contiguous_rows();
    counts.expect_dtype({ONEPASS_INT32}).expect_shape({lists});

    params_ = {.mask = mask.float_array(),
               .mask_stride = mask.stride(0),
               .indices = indices.strided(),
               .counts = counts.strided(),
               .rows = rows,
               .columns = mask.count(1),
               .group = group,
               .lists = lists,
               .capacity = indices.count(1)};
    whole_vectors_ =
        mask.dtype() != ONEPASS_FLOAT32 && mask.size(1) % 8 == 0 && all_rows_aligned({mask});
  }

  [[nodiscard]] bool empty() const { return params_.lists == 0; }
  void run_cpu() const { mask_to_indices_cpu(params_); }

  [[nodiscard]] MaskToIndicesPlan plan(const Gpu& gpu) const {
    // A block should take its slice in about one round of loads; more blocks help only while the
    // GPU has room for them.
    constexpr int kSliceOfOneRound = 16384;
    constexpr int kLeastSlice = 2048;
    constexpr int kMaxClusterSize = 8;
    const int to_fill_gpu =
        std::min(gpu.multiprocessors / params_.lists, params_.columns / kLeastSlice);
    const int cluster_size =
        std::clamp(std::max(ceil_div(params_.columns, kSliceOfOneRound), to_fill_gpu), 1,
                   std::min(kMaxClusterSize, gpu.largest_cluster));
    const int slice =
        std::min(round_up(ceil_div(params_.columns, cluster_size), 32), kMaxScanSlice);
    const int threads = params_.group > 1 ? kMaxScanThreads : kMaxScanThreads / 2;
    return {.slices = {.cluster_size = Divisor(cluster_size),
                       .threads = threads,
                       .slice = slice,
                       .words_per_thread = ceil_div(slice / 32, threads),
                       .whole_vectors = whole_vectors_},
            .launch = gpu.accept({.blocks = int64_t{params_.lists} * cluster_size,
                                  .threads = threads,
                                  .cluster_size = cluster_size})};
  }

  void run_cuda(const MaskToIndicesPlan& plan, const onepass_context& context) const {
    mask_to_indices_cuda(params_, plan, context.stream);
  }

 private:
  MaskToIndicesParams params_{};
  bool whole_vectors_ = false;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_mask_to_indices_query(const onepass_mask_to_indices_args* args,
                                             onepass_needs* needs) {
  return onepass::query_op<onepass::MaskToIndices>("mask_to_indices", args, needs);
}

onepass_status onepass_mask_to_indices(const onepass_mask_to_indices_args* args,
                                       const onepass_context* context) {
  return onepass::run_op<onepass::MaskToIndices>("mask_to_indices", args, context);
}
