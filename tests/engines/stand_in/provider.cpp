// A plugin provider that takes the CUDA provider's name, so that the CPU build of ONNX Runtime runs
// our CUDA op with device memory and a stream. Other nodes stay on the CPU provider.
//
// It has no state of its own, so each of its interfaces is one static table of functions.
#include <tuple>

#include "device.h"
#include "kernels.h"

namespace stand_in {
namespace {

constexpr uint32_t kNvidia = 0x10DE;

constexpr auto kSucceed = [](auto...) noexcept -> OrtStatus* { return nullptr; };
constexpr auto kKeep = [](auto...) noexcept {};
constexpr auto kSynchronise = [](auto...) noexcept { return status_of(synchronise); };

const OrtMemoryInfo* device_memory() {
  static const OrtMemoryInfo* const kMemory =
      Ort::MemoryInfo("Cuda", OrtMemoryInfoDeviceType_GPU, kNvidia, 0, OrtDeviceMemoryType_DEFAULT,
                      0, OrtDeviceAllocator)
          .release();
  return kMemory;
}

OrtAllocator* allocator() {
  static OrtAllocator table = {.version = ORT_API_VERSION,
                               .Alloc = [](OrtAllocator*, size_t bytes) { return allocate(bytes); },
                               .Free = [](OrtAllocator*, void* block) { release(block); },
                               .Info = [](const OrtAllocator*) { return device_memory(); }};
  return &table;
}

bool can_copy(const OrtDataTransferImpl* /*self*/, const OrtMemoryDevice* from,
              const OrtMemoryDevice* to) noexcept {
  const auto type_of = Ort::GetApi().GetEpApi()->MemoryDevice_GetDeviceType;
  return type_of(from) == OrtMemoryInfoDeviceType_GPU || type_of(to) == OrtMemoryInfoDeviceType_GPU;
}

OrtStatus* copy_tensors(OrtDataTransferImpl* /*self*/, const OrtValue** from, OrtValue** to,
                        OrtSyncStream** /*streams*/, size_t count) noexcept {
  return status_of([&] {
    for (size_t i = 0; i < count; ++i) {
      const Ort::ConstValue source(from[i]);
      copy(Ort::UnownedValue(to[i]).GetTensorMutableRawData(), source.GetTensorRawData(),
           source.GetTensorSizeInBytes());
    }
  });
}

OrtDataTransferImpl* transfer() {
  static OrtDataTransferImpl table = {.ort_version_supported = ORT_API_VERSION,
                                      .Release = kKeep,
                                      .CanCopy = can_copy,
                                      .CopyTensors = copy_tensors};
  return &table;
}

// With one stream, only the host ever has to wait.
OrtSyncNotificationImpl* notification() {
  static OrtSyncNotificationImpl table = {.ort_version_supported = ORT_API_VERSION,
                                          .Release = kKeep,
                                          .Activate = kSucceed,
                                          .WaitOnDevice = kSucceed,
                                          .WaitOnHost = kSynchronise};
  return &table;
}

// A factory function that hands out a table through its last parameter.
template <auto kTable, typename... Parameters>
OrtStatus* hand_out(Parameters... parameters) noexcept {
  *std::get<sizeof...(parameters) - 1>(std::tuple(parameters...)) = kTable();
  return nullptr;
}

OrtSyncStreamImpl* sync_stream() {
  static OrtSyncStreamImpl table = {
      .ort_version_supported = ORT_API_VERSION,
      .Release = kKeep,
      .GetHandle = [](OrtSyncStreamImpl*) noexcept { return stream(); },
      .CreateNotification = hand_out<notification>,
      .Flush = kSynchronise,
      .OnSessionRunEnd = kSucceed};
  return &table;
}

const OrtKernelRegistry* kernels() {
  static const OrtKernelRegistry* const kKernels = make_kernels().release();
  return kKernels;
}

// As the real provider does, it claims each node for which it has a kernel, custom ones included.
OrtStatus* claim_nodes(OrtEp* /*self*/, const OrtGraph* graph,
                       OrtEpGraphSupportInfo* claims) noexcept {
  return status_of([&] {
    const OrtEpApi& api = Ort::GetEpApi();
    for (const Ort::ConstNode& node : Ort::ConstGraph(graph).GetNodes()) {
      if (node.GetOperatorType() == "MatMul") continue;  // That kernel cannot run.
      const OrtKernelDef* kernel = nullptr;
      Ort::ThrowOnError(api.EpGraphSupportInfo_LookUpKernel(claims, node, &kernel));
      if (kernel != nullptr) Ort::ThrowOnError(api.EpGraphSupportInfo_AddSingleNode(claims, node));
    }
  });
}

OrtEp* provider() {
  static OrtEp table = {.ort_version_supported = ORT_API_VERSION,
                        .GetName = [](const OrtEp*) noexcept { return kProvider; },
                        .GetCapability = claim_nodes,
                        .GetKernelRegistry = hand_out<kernels>};
  return &table;
}

// The CPU build may list no GPU, so the first piece of hardware carries the device's memory.
OrtStatus* list_devices(OrtEpFactory* factory, const OrtHardwareDevice* const* hardware,
                        size_t /*hardware_count*/, OrtEpDevice** devices, size_t /*capacity*/,
                        size_t* count) noexcept {
  return status_of([&] {
    const OrtEpApi& api = Ort::GetEpApi();
    Ort::ThrowOnError(api.CreateEpDevice(factory, hardware[0], nullptr, nullptr, devices));
    Ort::ThrowOnError(api.EpDevice_AddAllocatorInfo(devices[0], device_memory()));
    *count = 1;
  });
}

OrtEpFactory* factory() {
  static OrtEpFactory table = {.ort_version_supported = ORT_API_VERSION,
                               .GetName = [](const OrtEpFactory*) noexcept { return kProvider; },
                               .GetVendor = [](const OrtEpFactory*) noexcept { return "onepass"; },
                               .GetSupportedDevices = list_devices,
                               .CreateEp = hand_out<provider>,
                               .ReleaseEp = kKeep,
                               .GetVendorId = [](const OrtEpFactory*) noexcept { return kNvidia; },
                               .GetVersion = [](const OrtEpFactory*) noexcept { return "1.0.0"; },
                               .CreateAllocator = hand_out<allocator>,
                               .ReleaseAllocator = kKeep,
                               .CreateDataTransfer = hand_out<transfer>,
                               .IsStreamAware = [](const OrtEpFactory*) noexcept { return true; },
                               .CreateSyncStreamForDevice = hand_out<sync_stream>};
  return &table;
}

}  // namespace
}  // namespace stand_in

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-identifier-naming): ONNX Runtime looks for these names.
OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base,
                             const OrtLogger* /*logger*/, OrtEpFactory** factories,
                             size_t /*capacity*/, size_t* count) {
  Ort::InitApi(base->GetApi(ORT_API_VERSION));
  factories[0] = stand_in::factory();
  *count = 1;
  return nullptr;
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* /*factory*/) { return nullptr; }
// NOLINTEND(readability-identifier-naming)

// For the tests.
void* stand_in_stream() { return stand_in::stream(); }
size_t stand_in_blocks_in_use() { return stand_in::blocks_in_use(); }
size_t stand_in_allocations() { return stand_in::allocations(); }
}
#pragma GCC visibility pop
