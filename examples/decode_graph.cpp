// Captures one decode step of grouped-query attention in a CUDA graph, and replays it as the cache
// grows. The length is on the device, so one graph serves every step.
//
// The queries are zero and token i has the value i + 1, so the output is the mean of 1 to i + 1.
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include "onepass/onepass.h"

namespace {

constexpr onepass_device kGpu = {ONEPASS_CUDA, 0};
constexpr int64_t kHeads = 32;
constexpr int64_t kKvHeads = 8;
constexpr int64_t kHeadSize = 128;
constexpr int32_t kCapacity = 1024;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void check(onepass_status status) {
  if (status != ONEPASS_OK) throw std::runtime_error(onepass_last_error());
}

template <typename T>
using Owner = std::unique_ptr<T, cudaError_t (*)(T*)>;

// Calls a CUDA function that writes a handle through its first parameter.
template <typename T, typename Create>
Owner<T> own(const Create& create, cudaError_t (*destroy)(T*)) {
  T* handle = nullptr;
  check(create(&handle));
  return {handle, destroy};
}

Owner<void> zeros(size_t bytes, cudaStream_t stream) {
  Owner<void> memory = own([&](void** data) { return cudaMalloc(data, bytes); }, cudaFree);
  if (bytes > 0) check(cudaMemsetAsync(memory.get(), 0, bytes, stream));
  return memory;
}

// A contiguous float16 [1, outer, inner, kHeadSize].
struct Heads {
  Heads(int64_t outer, int64_t inner, cudaStream_t stream)
      : memory(zeros(outer * inner * kHeadSize * sizeof(half), stream)),
        view{.data = memory.get(),
             .dtype = ONEPASS_FLOAT16,
             .rank = 4,
             .device = kGpu,
             .shape = {1, outer, inner, kHeadSize},
             .strides = {outer * inner * kHeadSize, inner * kHeadSize, kHeadSize, 1}} {}

  Owner<void> memory;
  onepass_tensor view;
};

Owner<CUgraphExec_st> capture(const onepass_gqa_args& args, const onepass_context& context) {
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(onepass_gqa(&args, &context));
  const auto graph =
      own([&](cudaGraph_t* out) { return cudaStreamEndCapture(stream, out); }, cudaGraphDestroy);
  return own([&](cudaGraphExec_t* out) { return cudaGraphInstantiate(out, graph.get()); },
             cudaGraphExecDestroy);
}

void decode(cudaStream_t stream) {
  const Heads q(1, kHeads, stream);
  const Heads k(1, kKvHeads, stream);
  const Heads v(1, kKvHeads, stream);
  const Heads k_cache(kKvHeads, kCapacity, stream);
  const Heads v_cache(kKvHeads, kCapacity, stream);
  const Heads out(1, kHeads, stream);
  const Owner<void> seq_lens = zeros(sizeof(int32_t), stream);
  const onepass_gqa_args args = {.struct_size = sizeof(args),
                                 .q = q.view,
                                 .k = k.view,
                                 .v = v.view,
                                 .k_cache = k_cache.view,
                                 .v_cache = v_cache.view,
                                 .seq_lens = {seq_lens.get(), ONEPASS_INT32, 1, kGpu, {1}, {1}},
                                 .out = out.view,
                                 .scale = 0.088F};

  // The counters are zeroed once, and every call leaves them so.
  onepass_needs needs = {.struct_size = sizeof(needs), .stream = stream};
  check(onepass_gqa_query(&args, &needs));
  const Owner<void> workspace = zeros(needs.workspace_bytes, stream);
  const Owner<void> counters = zeros(needs.counter_bytes, stream);
  const auto step = capture(args, {.struct_size = sizeof(onepass_context),
                                   .stream = stream,
                                   .workspace = workspace.get(),
                                   .workspace_bytes = needs.workspace_bytes,
                                   .counters = counters.get(),
                                   .counter_bytes = needs.counter_bytes});

  const auto copy = [&](void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  };
  for (int32_t length = 1; length <= kCapacity; ++length) {
    const std::vector values(kKvHeads * kHeadSize, __float2half(static_cast<float>(length)));
    copy(v.view.data, values.data(), values.size() * sizeof(half));
    copy(seq_lens.get(), &length, sizeof(length));
    check(cudaGraphLaunch(step.get(), stream));

    half first{};
    copy(&first, out.view.data, sizeof(first));
    check(cudaStreamSynchronize(stream));

    // A replay makes no call that could report a bad length, such as one beyond the capacity.
    check(onepass_check_bad_values(kGpu));
    if (length % 256 == 0) std::cout << length << " tokens: " << __half2float(first) << '\n';
  }
}

}  // namespace

int main() {
  try {
    check(onepass_check_device(kGpu));
    decode(own(cudaStreamCreate, cudaStreamDestroy).get());
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "decode_graph: " << error.what() << '\n';
    return 1;
  }
}
