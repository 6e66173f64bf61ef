// Judges a prompt's positions and pages, and puts NaN over the results of a request with a bad one.
//
// The prefill kernel has neither the registers nor the time to search them for each item, so this
// follows it, and searches while that ends. The kernels of the call write no index tensor.
#include "core/divisor.h"
#include "core/formats.h"
#include "device/launch.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {
namespace {

constexpr int kThreads = 1024;

// The blocks that watch for collisions come first, and then one for each request.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    gqa_audit(const __grid_constant__ GqaParams params, Divisor tokens, int rows, int watchers) {
  GqaRequest request{};
  bool is_bad = false;
  if (block_index() < watchers) {
    CollisionWatch::run(params, block_index(), rows * tokens.value(), [&](int index) {
      const auto [row, place] = tokens.divide(index);
      return params.token_at(row, place);
    });
  } else {
    request = params.request(block_index() - watchers);
    is_bad = any_thread(
        !is_sound(params, request, {thread_index(), kThreads}, ReportBadValue{params.log}));
  }

  // One block's wait keeps the stream in order, and the others make room.
  if (!is_bad && block_index() > 0) return;
  follow_previous_launch();
  if (is_bad) spoil_results<T>(params, request, warp_index(), kThreads / kWarpSize);
}

}  // namespace

void gqa_audit_cuda(const GqaParams& params, void* stream) {
  const int batch = params.attention.batch;
  if (batch == 0) return;
  const int64_t watchers = CollisionWatch::blocks(params);
  const LaunchShape shape{.blocks = watchers + batch,
                          .threads = kThreads,
                          .shared_bytes = CollisionWatch::kSharedBytes,
                          .overlaps_previous = true};
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    launch<gqa_audit<T>>(shape, stream, params, Divisor(params.offsets.tokens),
                         params.has.packed ? 1 : batch, static_cast<int>(watchers));
  });
}

}  // namespace onepass
