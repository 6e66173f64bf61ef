#include "fake_cuda.h"

#include <cstddef>
#include <deque>
#include <type_traits>
#include <vector>

#include "runtime/cluster_probe.h"
#include "runtime/driver.h"
#include "runtime/occupancy.h"

namespace onepass {
namespace {

// As in the runtime, a thread without a context gets that of device 0.
FakeContext& context_in_use() {
  if (fake_cuda().current == nullptr) cudaSetDevice(0);
  return *fake_cuda().current;
}

FakeStream stream_at(cudaStream_t handle) {
  if (handle != nullptr) return *reinterpret_cast<FakeStream*>(handle);
  return {.context = &context_in_use(), .id = context_in_use().default_stream};
}

template <typename Value, typename Status>
Status give(Value* place, std::type_identity_t<Value> value, Status status) {
  *place = value;
  return status;
}

}  // namespace

uint64_t next_id() {
  static uint64_t last = 0;
  return ++last;
}

FakeCuda& fake_cuda() {
  static FakeCuda instance;
  return instance;
}

const Driver& driver() {
  static constexpr Driver kDriver{
      .ctx_get_current =
          [](CUcontext* handle) {
            return give(handle, reinterpret_cast<CUcontext>(fake_cuda().current), CUDA_SUCCESS);
          },
      .ctx_set_current =
          [](CUcontext handle) {
            return give(&fake_cuda().current, reinterpret_cast<FakeContext*>(handle), CUDA_SUCCESS);
          },
      .ctx_get_id =
          [](CUcontext handle, unsigned long long* id) {
            const auto* context = reinterpret_cast<FakeContext*>(handle);
            if (context == nullptr || context->is_destroyed) return CUDA_ERROR_INVALID_CONTEXT;
            return give(id, context->id, CUDA_SUCCESS);
          },
      .stream_get_ctx =
          [](CUstream stream, CUcontext* handle) {
            return give(handle, reinterpret_cast<CUcontext>(stream_at(stream).context),
                        CUDA_SUCCESS);
          },
      .stream_get_green_ctx =
          [](CUstream stream, CUgreenCtx* handle) {
            if (stream_at(stream).capture != 0) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
            FakeContext* context = stream_at(stream).context;
            return give(handle, context->is_green ? reinterpret_cast<CUgreenCtx>(context) : nullptr,
                        CUDA_SUCCESS);
          },
      .green_ctx_get_dev_resource =
          [](CUgreenCtx handle, CUdevResource* resource, CUdevResourceType /*type*/) {
            return give(&resource->sm.smCount,
                        reinterpret_cast<FakeContext*>(handle)->multiprocessors, CUDA_SUCCESS);
          }};
  return kDriver;
}

// The real one needs nvcc, for its kernel.
int find_largest_cluster(const DeviceFacts& device, void* stream) {
  int size = device.largest_cluster;
  while (occupancy(&fake_cuda(), {.blocks = size}, stream).clusters == 0) size /= 2;
  return size;
}

}  // namespace onepass

using onepass::context_in_use;
using onepass::fake_cuda;
using onepass::FakeStream;
using onepass::give;
using onepass::stream_at;

// NOLINTBEGIN(readability-identifier-naming,readability-named-parameter,readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDriverGetVersion(int* version) {
  return give(version, CUDART_VERSION, cudaSuccess);
}
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 2, cudaSuccess); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the fake refuses"; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrMultiProcessorCount) return give(value, 132, cudaSuccess);
  return give(value, attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0, cudaSuccess);
}

cudaError_t cudaGetDevice(int* device) {
  return give(device, fake_cuda().current != nullptr ? fake_cuda().current->device : 0,
              cudaSuccess);
}

cudaError_t cudaSetDevice(int device) {
  onepass::FakeContext& primary = fake_cuda().primary.at(device);
  if (primary.is_destroyed) primary = {.device = device};
  fake_cuda().devices_in_use.insert(device);
  return give(&fake_cuda().current, &primary, cudaSuccess);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned) {
  return give(handle, reinterpret_cast<cudaStream_t>(new FakeStream{&context_in_use()}),
              cudaSuccess);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  delete reinterpret_cast<FakeStream*>(handle);
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long* id) {
  if (stream_at(handle).capture != 0) return cudaErrorStreamCaptureUnsupported;
  return give(id, stream_at(handle).id, cudaSuccess);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  const bool captures = stream_at(handle).capture != 0;
  return give(status, captures ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone,
              cudaSuccess);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  *id = stream_at(handle).capture;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  static std::deque<std::vector<std::byte>> allocations;
  *memory = allocations.emplace_back(bytes).data();
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t, unsigned) {
  const bool is_new = context_in_use().pinned.insert(memory).second;
  return is_new ? cudaSuccess : cudaErrorHostMemoryAlreadyRegistered;
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* memory, unsigned) {
  return give(mapped, memory, cudaSuccess);
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int) {
  context_in_use().large_kernels.insert(kernel);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  const FakeStream stream = stream_at(config->stream);
  if (stream.capture != 0) return cudaErrorStreamCaptureUnsupported;
  const auto blocks = static_cast<int>(config->attrs[0].val.clusterDim.x);
  if (!stream.context->large_kernels.contains(kernel) || blocks > stream.context->largest_cluster)
    return cudaErrorInvalidClusterSize;
  return give(count, stream.context->multiprocessors / blocks, cudaSuccess);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void*, int, size_t) {
  return give(count, 1, cudaSuccess);
}

// These have no effect that the tests look at.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t) {
  return cudaSuccess;
}
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming,readability-named-parameter,readability-inconsistent-declaration-parameter-name)
