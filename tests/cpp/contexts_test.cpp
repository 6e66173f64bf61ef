// What the library keeps for each context and stream, and how it leaves the calling thread.
#include <gmock/gmock.h>

#include <set>
#include <tuple>

#include "fake_cuda.h"
#include "onepass/core.h"
#include "runtime/bad_value_log.h"
#include "runtime/occupancy.h"
#include "runtime/runtime.h"

namespace onepass {
namespace {

using testing::ElementsAre;

struct Contexts : testing::Test {
  Contexts() { fake_cuda() = {}; }

  static void* counters_of(FakeStream* stream, int device = 0) {
    void* counters = nullptr;
    EXPECT_EQ(onepass_stream_counters({ONEPASS_CUDA, device}, stream, &counters), ONEPASS_OK)
        << onepass_last_error();
    return counters;
  }

  FakeContext& primary = fake_cuda().primary[0];
  FakeContext green{.is_green = true, .multiprocessors = 24, .largest_cluster = 8};
};

auto sizes_of(const Gpu& gpu) {
  return std::tuple(gpu.multiprocessors, gpu.largest_cluster, gpu.hardware_cluster);
}

TEST_F(Contexts, AThreadWithoutOneCreatesNoneOnAnotherGpu) {
  counters_of(nullptr, 1);
  EXPECT_THAT(fake_cuda().devices_in_use, ElementsAre(1));
  EXPECT_EQ(fake_cuda().current, nullptr);
}

TEST_F(Contexts, AGreenOneStaysCurrentWhicheverGpuIsCalled) {
  fake_cuda().current = &green;
  for (const int device : {0, 1}) {
    counters_of(nullptr, device);
    EXPECT_EQ(fake_cuda().current, &green);
  }
  EXPECT_THAT(fake_cuda().devices_in_use, ElementsAre(1));
}

TEST_F(Contexts, AResetDeviceGetsNewCounters) {
  fake_cuda().current = &primary;
  const void* before = counters_of(nullptr);
  primary.is_destroyed = true;
  EXPECT_NE(counters_of(nullptr), before);
}

TEST_F(Contexts, EachDefaultStreamHasItsOwnCounters) {
  FakeContext other{.is_green = true};
  std::set<void*> lent;
  for (FakeContext* context : {&primary, &green, &other, &green, &primary}) {
    fake_cuda().current = context;
    lent.insert(counters_of(nullptr));
  }
  EXPECT_EQ(lent.size(), 3);
}

TEST_F(Contexts, AStreamDoesNotInheritCountersWithItsHandle) {
  FakeStream stream{&primary};
  const void* first = counters_of(&stream);
  EXPECT_EQ(counters_of(&stream), first);
  stream = {&primary};
  EXPECT_NE(counters_of(&stream), first);
}

TEST_F(Contexts, EachBranchOfEachCaptureHasItsOwnCounters) {
  FakeStream origin{&primary};
  FakeStream branch{&primary};
  std::set lent{counters_of(&origin)};
  for (int graph = 0; graph < 2; ++graph) {
    origin.capture = branch.capture = next_id();
    for (FakeStream* stream : {&origin, &branch, &origin}) lent.insert(counters_of(stream));
  }
  EXPECT_EQ(lent.size(), 5);
}

TEST_F(Contexts, AStreamIsDescribedByItsOwnEvenDuringCapture) {
  fake_cuda().current = &primary;
  FakeStream stream{.context = &green, .capture = next_id()};
  EXPECT_THAT(sizes_of(describe_gpu(nullptr)), testing::FieldsAre(132, 16, 16));
  EXPECT_THAT(sizes_of(describe_gpu(&stream)), testing::FieldsAre(24, 8, 8));
  EXPECT_EQ(fake_cuda().current, &primary);

  green = {.is_green = true, .multiprocessors = 4, .largest_cluster = 2};
  fake_cuda().current = &green;
  EXPECT_THAT(sizes_of(describe_gpu(nullptr)), testing::FieldsAre(4, 2, 2));
}

TEST_F(Contexts, EachLiftsAKernelsLimitsForItself) {
  const int kernel = 0;
  FakeContext created;
  for (FakeContext* context : {&primary, &created}) {
    fake_cuda().current = context;
    allow_large_launches(&kernel);
    EXPECT_THAT(context->large_kernels, ElementsAre(&kernel));
  }
}

TEST_F(Contexts, EachMapsItsOwnReportWhichItsDeviceFinds) {
  static constexpr ValueRule kRule{"gqa", "seq_lens", "within the cache"};
  FakeContext created{.device = 1};
  for (FakeContext* context : {&fake_cuda().primary[1], &created}) {
    fake_cuda().current = context;
    *current_report() = {.rule = &kRule, .element = 3, .value = 257};
    EXPECT_THAT(context->pinned, ElementsAre(current_report()));
  }
  fake_cuda().current = nullptr;
  EXPECT_EQ(onepass_check_bad_values({ONEPASS_CUDA, 0}), ONEPASS_OK);
  for (const auto status : {ONEPASS_EARLIER_BAD_VALUE, ONEPASS_EARLIER_BAD_VALUE, ONEPASS_OK})
    EXPECT_EQ(onepass_check_bad_values({ONEPASS_CUDA, 1}), status);
  EXPECT_THAT(onepass_last_error(), testing::HasSubstr("257 as element 3 of seq_lens"));
  EXPECT_THAT(fake_cuda().devices_in_use, testing::IsEmpty());
}

}  // namespace
}  // namespace onepass
