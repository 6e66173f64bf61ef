#include "operation.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace onepass::torch_bridge {
namespace {

// CPU builds of PyTorch lack this function, so it is looked up rather than linked.
void* current_cuda_stream(int32_t device_index) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto kGetStream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* symbol =
        library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr)
      throw std::runtime_error("onepass: PyTorch's CUDA library is not loaded");
    return reinterpret_cast<GetStream>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(kGetStream(device_index, &stream));
  return stream;
}

}  // namespace

void* current_stream(onepass_device device) {
  return device.backend == ONEPASS_CUDA ? current_cuda_stream(device.index) : nullptr;
}

std::optional<torch::stable::Tensor> provide_scratch(const onepass_needs& needs,
                                                     onepass_device device,
                                                     onepass_context& context) {
  if (needs.workspace_bytes == 0) return std::nullopt;
  const auto size = static_cast<int64_t>(needs.workspace_bytes);
  const int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                               aoti_torch_device_type_cuda(), device.index, &handle) != 0) {
    // The stable ABI drops the allocator's exception. Python repeats the request to recover it.
    throw Failure(
        {.status = ONEPASS_CUDA_ERROR, .device_index = device.index, .workspace_bytes = size},
        "onepass: could not allocate a workspace of " + std::to_string(size) +
            " bytes on cuda:" + std::to_string(device.index));
  }
  torch::stable::Tensor workspace(handle);
  context.workspace = workspace.data_ptr();
  context.workspace_bytes = needs.workspace_bytes;
  return workspace;
}

}  // namespace onepass::torch_bridge
