// What a caller is told when the machine, rather than a tensor, is at fault.
#include <gmock/gmock.h>

#include "core/error.h"
#include "named_call.h"

#ifdef ONEPASS_WITH_CUDA
#include "runtime/cuda_check.h"
#endif

namespace onepass {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

// The query, the run and the device's check agree.
void expect_refusal(const std::string& reason) {
  NamedCall call("gqa", {});
  ASSERT_EQ(call.query(), "gqa: " + reason);
  EXPECT_EQ(call.status, ONEPASS_UNSUPPORTED);
  EXPECT_EQ(call.run(), "gqa: " + reason);
  EXPECT_EQ(onepass_check_device({.backend = ONEPASS_CUDA}), ONEPASS_UNSUPPORTED);
  EXPECT_EQ(onepass_last_error(), "check_device: " + reason);
}

using Machines = StandInTest;

TEST_F(Machines, NoDriver) {
  stand_in().machine = {.driver = 0, .toolkit = 13000};
  expect_refusal("no NVIDIA driver is installed");
}

TEST_F(Machines, AnOldDriver) {
  stand_in().machine = {.driver = 12080, .toolkit = 13000};
  expect_refusal("driver: expected one for CUDA 13 or later, got one for CUDA 12.8");
}

TEST_F(Machines, AnEarlierMinorVersionOfTheDriverWillDo) {
  stand_in().machine.toolkit = 13020;
  EXPECT_EQ(NamedCall("gqa", {}).query(), "ok");
}

TEST_F(Machines, NoGpu) {
  stand_in().machine.devices.clear();
  expect_refusal("no GPU is visible; check CUDA_VISIBLE_DEVICES");
}

TEST_F(Machines, AGpuBeforeAmpere) {
  stand_in().machine.devices = {{.capability = 75}};
  expect_refusal("device: expected compute capability 8.0 (Ampere) or later, got 7.5");
}

TEST_F(Machines, ATargetServesTheLaterGpusOfItsMajorVersion) {
  stand_in().machine.targets = {86, 100};
  for (const int capability : {86, 89, 100, 103}) {
    stand_in().machine.devices = {nominal_facts(capability, 64)};
    int32_t found = 0;
    EXPECT_EQ(onepass_compute_capability({.backend = ONEPASS_CUDA}, &found), ONEPASS_OK);
    EXPECT_EQ(found, capability);
  }
  for (const int capability : {80, 90, 120}) {
    stand_in().machine.devices = {nominal_facts(capability, 64)};
    expect_refusal(concat("this build has no kernels for compute capability ", capability / 10,
                          ".0; rebuild with ONEPASS_CUDA_ARCHS=", capability));
  }
}

TEST(Clusters, AnUnknownChipGetsThoseThatAllOfItsKindHave) {
  EXPECT_EQ(largest_cluster_of(87), 1);
  EXPECT_EQ(largest_cluster_of(90), 16);
  EXPECT_EQ(largest_cluster_of(110), 8);
  EXPECT_EQ(largest_cluster_of(120), 8);
}

TEST_F(Machines, ASimulatedGpuKeepsOnlyItsMultiprocessors) {
  simulate(stand_in().machine, true, "86");
  EXPECT_THAT(describe_gpu(nullptr),
              testing::FieldsAre(132, 1, 1, Arch::kSm80, 99 << 10, 100 << 10));
}

TEST_F(Machines, ASimulationNeedsItsLibraryItsSettingAndHopper) {
  const auto refuses = [](bool is_simulated_library, const char* setting, const char* reason) {
    EXPECT_THAT([&] { simulate(stand_in().machine, is_simulated_library, setting); },
                testing::ThrowsMessage<Error>(HasSubstr(reason)));
  };
  refuses(false, "86", "a library from `make simulated`");
  refuses(true, "", "the compute capability to simulate");
  refuses(true, "sm_86", "the compute capability to simulate");
  stand_in().machine.targets = {80};
  refuses(true, "89", "SIMULATED=89");
  stand_in().machine.devices.push_back(nominal_facts(89, 128));
  refuses(true, "86", "only Hopper GPUs, got compute capability 8.9");
}

TEST_F(Machines, EachGpuIsJudgedByItself) {
  stand_in().machine.devices = {{.capability = 70}, nominal_facts(90, 132)};
  NamedCall call("gqa", {});
  call.draft().move_to({ONEPASS_CUDA, 1});
  EXPECT_EQ(call.query(), "ok");
  call.draft().move_to({ONEPASS_CUDA, 2});
  EXPECT_EQ(call.query(), "gqa: device: expected an index below 2, got 2");
}

TEST_F(Machines, ShortScratchIsRefusedBeforeAnyLaunch) {
  NamedCall call("gqa", {{"slots", 1 << 17}});
  ASSERT_EQ(call.query(), "ok");
  const size_t workspace = call.needs.workspace_bytes;
  const size_t counters = call.needs.counter_bytes;
  ASSERT_GT(workspace, 0);
  ASSERT_GT(counters, 0);
  const auto run = [&](size_t workspace_bytes, size_t counter_bytes) {
    const onepass_context context{.struct_size = sizeof(context),
                                  .workspace = nowhere(100),
                                  .workspace_bytes = workspace_bytes,
                                  .counters = nowhere(101),
                                  .counter_bytes = counter_bytes};
    return call.run(&context);
  };
  const auto asked = [](size_t bytes) {
    return concat(": expected the ", bytes, " bytes that the query asks for, got ");
  };
  EXPECT_EQ(run(workspace - 1, counters),
            concat("gqa: workspace", asked(workspace), workspace - 1));
  EXPECT_EQ(run(workspace, counters - 1), concat("gqa: counters", asked(counters), counters - 1));
  EXPECT_EQ(call.run(), concat("gqa: workspace", asked(workspace), "null"));
}

template <typename Failure>
std::string message_of(Failure failure) {
  EXPECT_EQ(guarded("gqa", failure), ONEPASS_CUDA_ERROR);
  return onepass_last_error();
}

TEST(FailedLaunch, SaysWhatFailedAndWhatToTry) {
  for (const auto& each : {std::pair{Cause::kKernelFault, "CUDA_LAUNCH_BLOCKING=1"},
                           {Cause::kOutOfMemory, "free some GPU memory"},
                           {Cause::kStream, "belongs to the tensors' device"},
                           {Cause::kCapture, "end the graph capture"},
                           {Cause::kDriver, "nvidia-smi"},
                           {Cause::kOther, "CUDA_LOG_FILE=stderr"}}) {
    EXPECT_THAT(
        message_of([&] { report_cuda_failure("launch the kernel", "why", each.first); }),
        AllOf(StartsWith("gqa: could not launch the kernel: why; "), HasSubstr(each.second)));
  }
}

#ifdef ONEPASS_WITH_CUDA
TEST(FailedLaunch, TheAdviceSuitsCudasError) {
  for (const auto& each : {std::pair{cudaErrorIllegalAddress, "restarted"},
                           {cudaErrorMemoryAllocation, "free some GPU memory"},
                           {cudaErrorInvalidResourceHandle, "the stream still exists"},
                           {cudaErrorStreamCaptureInvalidated, "end the graph capture"},
                           {cudaErrorSystemDriverMismatch, "reboot"},
                           {cudaErrorInvalidValue, "CUDA_LOG_FILE"}}) {
    EXPECT_THAT(message_of([&] { cuda_check(each.first, "launch the kernel"); }),
                AllOf(HasSubstr(cudaGetErrorString(each.first)), HasSubstr(each.second)));
  }
}
#endif

}  // namespace
}  // namespace onepass
