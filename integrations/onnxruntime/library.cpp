// The entry point of the custom-op library, and the ops that it registers.
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "infer_shape.h"
#include "kernel.h"
#include "onepass/core.h"
#include "schema.h"

namespace onepass::ort {
namespace {

constexpr const char* kCpuProvider = "CPUExecutionProvider";
constexpr const char* kCudaProvider = "CUDAExecutionProvider";
constexpr const char* kNoProvider = "NoExecutionProvider";

template <typename Work>
OrtStatus* status_of(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Ort::Exception& error) {
    return Ort::GetApi().CreateStatus(error.GetOrtErrorCode(), error.what());
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, error.what());
  }
}

// Of "1.minor.patch". Another major version is newer than every release.
int release_of(const std::string& version) {
  return version.starts_with("1.") ? std::stoi(version.substr(2)) : INT32_MAX;
}

// Our schema replaces the built-in one, and graph rewrites look for its version, 1. But
// before 1.32, matching a built-in kernel's types against our schema throws. A provider gets that
// far if we have no variant for a node, as with float32 on CUDA. At version 0 its kernels are
// passed over instead, and the node moves on to the CPU.
constexpr int schema_version(int release) { return release < 32 ? 0 : 1; }

// This is the one rewrite that a result depends on: it transposes the caller's value caches.
void refuse_value_layout(Ort::ConstKernelInfo info) {
  constexpr const char* kOption = "session.gqa_value_layout";
  const Ort::KeyValuePairs options = info.GetConfigEntries();
  const char* const layout = options.GetValue(kOption);
  if (layout == nullptr || std::string_view(layout) == "BNSH") return;
  throw Ort::Exception(std::string("onepass: ") + kOption + "=" + layout +
                           " needs ONNX Runtime 1.32, or a session without onepass's library",
                       ORT_NOT_IMPLEMENTED);
}

constexpr OrtCustomOpInputOutputCharacteristic required_if(bool is_required) {
  return is_required ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
}

class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const Variant& variant, int release, const char* provider)
      : OrtCustomOp{.version = ORT_API_VERSION},
        variant_(variant),
        release_(release),
        provider_(provider) {
    describe_operator();
    describe_tensors();
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                        void** kernel) {
      return status_of([&] {
        const int release = self(op).release_;
        if (schema_version(release) == 0) refuse_value_layout(Ort::ConstKernelInfo(info));
        *kernel = new Kernel(self(op).variant_, Ort::ConstKernelInfo(info), release);
      });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return status_of([&] { static_cast<Kernel*>(kernel)->run(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  static const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

  void describe_operator() {
    GetName = [](const OrtCustomOp*) { return kOperator; };
    GetExecutionProviderType = [](const OrtCustomOp* op) { return self(op).provider_; };
    GetStartVersion = [](const OrtCustomOp* op) { return schema_version(self(op).release_); };
  }

  void describe_tensors() {
    GetInputTypeCount = [](const OrtCustomOp*) -> size_t { return kInputCount; };
    GetInputType = [](const OrtCustomOp* op, size_t i) { return self(op).variant_.input_type(i); };
    GetInputCharacteristic = [](const OrtCustomOp*, size_t i) {
      return required_if(i == kQuery || i == kSeqlensK || i == kTotalLength);
    };
    GetInputMemoryType = [](const OrtCustomOp* op, size_t i) {
      return self(op).variant_.on_cuda && i == kTotalLength ? OrtMemTypeCPUInput
                                                            : OrtMemTypeDefault;
    };
    GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return kOutputCount; };
    GetOutputType = [](const OrtCustomOp* op, size_t i) {
      return self(op).variant_.output_type(i);
    };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t i) {
      return required_if(i == kAttention);
    };
    InferOutputShapeFn = [](const OrtCustomOp*, OrtShapeInferContext* context) {
      return status_of([&] { infer_shape(context); });
    };
  }

  Variant variant_;
  int release_;
  const char* provider_;
};

// Every type that a built-in kernel takes needs an op, or its models would no longer load. A node
// without a past gets the first cache type that is listed.
std::vector<CustomOp> make_ops(int release) {
  std::vector<CustomOp> ops;
  for (const auto activations :
       {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}) {
    for (const auto cache :
         {activations, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
          ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN}) {
      ops.emplace_back(Variant{false, activations, cache}, release, kCpuProvider);
      if (activations == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) continue;
      ops.emplace_back(Variant{true, activations, cache}, release, kCudaProvider);
    }
  }
  // No kernel mixes float16 and float32, so ONNX Runtime casts such a node to float32. It must get
  // through type inference first, which takes an op, and then find no provider for that op.
  constexpr auto kHalf = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
  constexpr auto kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  ops.emplace_back(Variant{false, kHalf, kFloat}, release, kNoProvider);
  ops.emplace_back(Variant{false, kFloat, kHalf}, release, kNoProvider);
  return ops;
}

// Sessions keep pointers to the domain and its ops, so these live as long as the process.
OrtCustomOpDomain* make_domain(const OrtApiBase& base) {
  Ort::InitApi(base.GetApi(ORT_API_VERSION));
  static const auto* const kOps = new std::vector(make_ops(release_of(base.GetVersionString())));
  Ort::CustomOpDomain domain(kDomain);
  for (const CustomOp& op : *kOps) domain.Add(&op);
  return domain.release();
}

}  // namespace
}  // namespace onepass::ort

// NOLINTNEXTLINE(readability-identifier-naming): ONNX Runtime looks for this name.
extern "C" ONEPASS_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                    const OrtApiBase* base) {
  // A custom op cannot list a node's attributes, so it would miss one that is newer than itself,
  // and could not hand it to the built-in kernel either. There is no logger yet.
  if (onepass::ort::release_of(base->GetVersionString()) > onepass::ort::kNewestKnownRelease) {
    std::cerr << "onepass: this library knows ONNX Runtime up to 1."
              << onepass::ort::kNewestKnownRelease << ", so it leaves all nodes to "
              << base->GetVersionString() << "'s own kernels\n";
    return nullptr;
  }
  if (base->GetApi(ORT_API_VERSION) == nullptr) {
    const std::string message = "onepass was built for ONNX Runtime 1." +
                                std::to_string(ORT_API_VERSION) + " or later, but this is " +
                                base->GetVersionString();
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
  }
  return onepass::ort::status_of([&] {
    static OrtCustomOpDomain* const kOps = onepass::ort::make_domain(*base);
    Ort::ThrowOnError(Ort::GetApi().AddCustomOpDomain(options, kOps));
  });
}
