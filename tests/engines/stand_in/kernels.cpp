#include "kernels.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "device.h"

namespace stand_in {
namespace {

constexpr size_t kTotalLength = 6;

void copy_tensor(Ort::KernelContext context) {
  const Ort::ConstValue from = context.GetInput(0);
  Ort::UnownedValue to = context.GetOutput(0, from.GetTensorTypeAndShapeInfo().GetShape());
  copy(to.GetTensorMutableRawData(), from.GetTensorRawData(), from.GetTensorSizeInBytes());
}

void report_attention(Ort::KernelContext context) {
  const auto place = [&](size_t index) {
    const auto type = context.GetInput(index).GetTensorMemoryInfo().GetDeviceType();
    return std::string(type == OrtMemoryInfoDeviceType_GPU ? "device" : "host");
  };
  const bool on_stream = context.GetGPUComputeStream() == stream();
  throw std::runtime_error("the stand-in's own kernel got query on the " + place(0) +
                           ", total_sequence_length on the " + place(kTotalLength) + " and " +
                           (on_stream ? "its" : "another") + " stream");
}

void refuse(Ort::KernelContext /*context*/) {
  throw std::runtime_error("the stand-in has no product");
}

template <void (*kCompute)(Ort::KernelContext)>
OrtStatus* create_kernel(void* /*state*/, const OrtKernelInfo* /*info*/, OrtKernelImpl** kernel) {
  *kernel =
      new OrtKernelImpl{.ort_version_supported = ORT_API_VERSION,
                        .Compute =
                            [](OrtKernelImpl*, OrtKernelContext* context) noexcept {
                              return status_of([&] { kCompute(Ort::KernelContext(context)); });
                            },
                        .Release = [](OrtKernelImpl* self) noexcept { delete self; }};
  return nullptr;
}

Ort::KernelDefBuilder define(const char* domain, const char* name) {
  Ort::KernelDefBuilder builder;
  builder.SetDomain(domain).SetOperatorType(name).SetSinceVersion(1, 1);
  builder.SetExecutionProvider(kProvider);
  return builder;
}

const OrtDataType* tensor_of(ONNXTensorElementDataType element) {
  const OrtDataType* type = nullptr;
  Ort::ThrowOnError(Ort::GetEpApi().GetTensorDataType(element, &type));
  return type;
}

}  // namespace

Ort::KernelRegistry make_kernels() {
  Ort::KernelRegistry registry;
  const auto add = [&](Ort::KernelDefBuilder& builder, OrtKernelCreateFunc create) {
    Ort::ThrowOnError(registry.AddKernel(builder.Build(), create, nullptr));
  };
  add(define("", "MemcpyFromHost").SetInputMemType(0, OrtMemTypeCPUInput),
      create_kernel<copy_tensor>);
  add(define("", "MemcpyToHost").SetOutputMemType(0, OrtMemTypeCPUOutput),
      create_kernel<copy_tensor>);

  // Like the real one, it names the built-in schema's types and has no float32.
  add(define("com.microsoft", "GroupQueryAttention")
          .AddTypeConstraint("T", {tensor_of(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
                                   tensor_of(ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16)})
          .SetInputMemType(kTotalLength, OrtMemTypeCPUInput),
      create_kernel<report_attention>);

  // A fusion into the attention node puts its product on this provider, which must load with it.
  add(define("", "MatMul").SetSinceVersion(13, 13), create_kernel<refuse>);
  return registry;
}

}  // namespace stand_in
