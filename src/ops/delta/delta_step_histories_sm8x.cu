// The convolution histories that delta_step's V heads share, on a GPU without clusters. Only the
// end of the main kernel shows there that all of a group have read the old one.
//
// A block takes one Q/K head of one request, and a thread one channel of q or k.
#include <array>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "ops/delta/delta_step.h"

namespace onepass {
namespace {

static_assert(kQuery == 0 && kKey == 1 && kStepHistoryThreads == 2 * kDeltaHeadSize);

template <typename T, typename Stored>
__device__ void store_history(const DeltaStepParams& params, const StepRequest& request, int index,
                              int qk_head) {
  constexpr int kKept = kHistoryLength - 1;  // Of the old columns.
  const DeltaParams& layer = params.layer;
  const int stream = thread_index() / kDeltaHeadSize;
  const int in_head = thread_index() % kDeltaHeadSize;
  const int channel = layer.first_conv_channel(stream, qk_head * layer.group.value()) + in_head;
  const Strided& pool = layer.conv_states.columns;
  std::array<T, kKept + kMaxStepTokens> columns{};
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    columns[i] = convert_history<T>(
        *pool.at<const Stored>(request.conv_slot, channel, request.first_column + 1 + i));
  }
#pragma unroll
  for (int t = 0; t < kMaxStepTokens; ++t) {
    if (t < request.length)
      columns[kKept + t] = layer.inputs[stream].at<const T>(request.start + t, qk_head)[in_head];
  }

  const auto store = [&](int slot) {
#pragma unroll
    for (int i = 0; i < kKept + kMaxStepTokens; ++i) {
      if (i < kKept + request.length)
        *pool.at<Stored>(slot, channel, i) = convert_history<Stored>(columns[i]);
    }
  };
  const int checkpoint = params.checkpoints ? params.checkpoint(index).conv_slot : -1;
  store(request.conv_slot);
  if (checkpoint >= 0) store(checkpoint);
}

template <typename T>
__global__ void __launch_bounds__(kStepHistoryThreads)
    delta_step_histories(const __grid_constant__ DeltaStepParams params, Divisor qk_heads) {
  follow_previous_launch();
  const auto [index, qk_head] = qk_heads.divide(block_index());
  const StepRequest request = params.request(index, /*has_drafts=*/false);
  if (request.is_skipped) return;
  params.layer.conv_states.with_type<T>(
      [&]<typename Stored>() { store_history<T, Stored>(params, request, index, qk_head); });
}

}  // namespace

void delta_step_histories_cuda(const DeltaStepParams& params, const DeltaStepPlan& plan,
                               void* stream) {
  with_activation_type(params.layer.dtype, [&]<typename T>() {
    launch<delta_step_histories<T>>(plan.histories, stream, params, Divisor(params.layer.qk_heads));
  });
}

}  // namespace onepass
