// Checks a prompt's positions and pages, and puts NaN over the results of a request with a bad one.
//
// A prefill kernel has neither the registers nor the time to check them for each work tile. So
// this kernel follows it, and checks while the prefill ends. It need not wait to read, since no
// kernel of the call writes an index tensor.
#include "core/divisor.h"
#include "core/formats.h"
#include "device/launch.cuh"
#include "ops/attention/gqa/audit.cuh"
#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {
namespace {

// The blocks that look for collisions come first, and then one for each request.
template <typename T>
__global__ void __launch_bounds__(kAuditThreads)
    gqa_audit(const __grid_constant__ GqaParams params, Divisor tokens, int rows,
              int first_request_block) {
  GqaRequest request{};
  bool is_bad = false;
  if (block_index() < first_request_block) {
    CollisionCheck::run(params, block_index(), rows * tokens.value(), [&](int index) {
      const auto [row, place] = tokens.divide(index);
      return params.token_at(row, place);
    });
  } else {
    request = params.request(block_index() - first_request_block);
    is_bad = any_thread(
        !is_sound(params, request, {thread_index(), kAuditThreads}, ReportBadValue{params.log}));
  }

  // One block's wait keeps the stream in order, and the other blocks exit to make room.
  if (!is_bad && block_index() > 0) return;
  follow_previous_launch();
  if (is_bad) poison_results<T>(params, request, warp_index(), kAuditThreads / kWarpSize);
}

}  // namespace

void gqa_audit_cuda(const GqaParams& params, const Launch& planned, void* stream) {
  with_activation_type(params.attention.dtype, [&]<typename T>() {
    launch<gqa_audit<T>>(planned, stream, params, Divisor(params.offsets.tokens),
                         params.has.packed ? 1 : params.attention.batch,
                         static_cast<int>(collision_blocks(params)));
  });
}

}  // namespace onepass
