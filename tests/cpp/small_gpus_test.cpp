// Calls that have only a part of the GPU, through their stream or through limits.
#include <gmock/gmock.h>

#include <algorithm>
#include <tuple>

#include "core/error.h"
#include "gpus.h"
#include "named_call.h"

namespace onepass {
namespace {

using testing::FieldsAre;
using testing::HasSubstr;

struct SmallGpus : StandInTest {
  void* green_stream = &stand_in().green_part;
  NamedCall wide{"hyper_connection", {{"tokens", 1024}, {"width", 7168}}};
};

TEST_F(SmallGpus, LimitsOnlyShrinkAGpu) {
  constexpr Gpu kPart{.multiprocessors = 64, .largest_cluster = 8, .hardware_cluster = 8};
  const auto limited = [&](int multiprocessors, int cluster_size) {
    EXPECT_EQ(onepass_set_gpu_limits(multiprocessors, cluster_size), ONEPASS_OK);
    const Gpu gpu = kPart.limited();
    return std::tuple(gpu.multiprocessors, gpu.largest_cluster, gpu.hardware_cluster);
  };
  EXPECT_THAT(limited(0, 0), FieldsAre(64, 8, 8));
  EXPECT_THAT(limited(100, 16), FieldsAre(64, 8, 8));
  EXPECT_THAT(limited(32, 7), FieldsAre(32, 4, 8));
  EXPECT_THAT(limited(3, 0), FieldsAre(3, 2, 8));
  EXPECT_THAT(limited(0, 1), FieldsAre(64, 1, 8));
}

TEST_F(SmallGpus, AcceptOnlyLaunchesWithinTheirCapabilities) {
  const Gpu ampere{.multiprocessors = 84,
                   .largest_cluster = 1,
                   .hardware_cluster = 1,
                   .arch = Arch::kSm80,
                   .block_shared_bytes = 99 << 10};
  const auto refuses = [&](const LaunchShape& shape, const char* reason) {
    EXPECT_THAT([&] { return ampere.accept(shape); },
                testing::ThrowsMessage<Error>(HasSubstr(reason)));
  };
  refuses({.arch = Arch::kSm90, .blocks = 1}, "the instructions of sm_90, got those of sm_80");
  refuses({.blocks = 1, .shared_bytes = 100 << 10}, "102400 bytes of shared memory");
  refuses({.blocks = 2, .cluster_size = 2}, "a cluster of 2");
  refuses({.blocks = int64_t{1} << 31}, "fewer than 2^31");

  const LaunchShape follower{.blocks = 1, .shared_bytes = 99 << 10, .overlaps_previous = true};
  EXPECT_FALSE(ampere.accept(follower).may_start_early());
  EXPECT_TRUE(Gpu{.multiprocessors = 132}.accept(follower).may_start_early());
}

TEST_F(SmallGpus, ANegativeLimitChangesNothing) {
  ASSERT_EQ(onepass_set_gpu_limits(100, 4), ONEPASS_OK);
  EXPECT_EQ(onepass_set_gpu_limits(-1, 2), ONEPASS_INVALID_ARGUMENT);
  EXPECT_EQ(onepass_set_gpu_limits(8, -1), ONEPASS_INVALID_ARGUMENT);
  EXPECT_STREQ(onepass_last_error(), "set_gpu_limits: cluster_size: expected 0 or more, got -1");
  int32_t multiprocessors = 0;
  int32_t cluster_size = 0;
  onepass_gpu_limits(&multiprocessors, nullptr);
  onepass_gpu_limits(nullptr, &cluster_size);
  EXPECT_EQ(multiprocessors, 100);
  EXPECT_EQ(cluster_size, 4);
}

// Without clusters of 16, that call takes two kernels and a workspace between them.
TEST_F(SmallGpus, AQueryPlansForItsStreamAndTheLimits) {
  const auto workspace = [&] {
    EXPECT_EQ(wide.query(), "ok");
    return wide.needs.workspace_bytes;
  };
  EXPECT_EQ(workspace(), 0);
  wide.needs.stream = green_stream;
  EXPECT_GT(workspace(), 0);
  wide.needs.struct_size = offsetof(onepass_needs, stream);
  EXPECT_EQ(workspace(), 0) << "An older struct has no stream.";
  onepass_set_gpu_limits(0, 8);
  EXPECT_GT(workspace(), 0);
}

TEST_F(SmallGpus, ARunAfterAQueryAboutAnotherStreamSaysSo) {
  const onepass_context context{.struct_size = sizeof(context), .stream = green_stream};
  EXPECT_THAT(wide.run(&context), HasSubstr("asks for when needs->stream is the call's stream"));
}

TEST_F(SmallGpus, OnlyTheHardwareRefusesAClusterThatACallNeeds) {
  NamedCall longest("top_k", {{"keys", 1 << 22}});
  onepass_set_gpu_limits(1, 1);
  EXPECT_EQ(longest.query(), "ok");
  stand_in().largest_cluster = 4;
  const std::string refusal =
      "top_k: stream: expected room for a cluster of 8 thread blocks, got room for 4";
  EXPECT_EQ(longest.query(), refusal);
  EXPECT_EQ(longest.status, ONEPASS_UNSUPPORTED);
  EXPECT_EQ(longest.run(), refusal);
  EXPECT_EQ(NamedCall("top_k", {{"keys", 1 << 21}}).query(), "ok");
}

TEST_F(SmallGpus, EveryOperationHasAPlanOnEachOfThem) {
  std::vector<std::pair<std::string_view, Form>> calls;
  for (const ValidCall& call : valid_calls()) calls.push_back({call.op, {}});
  for (const int64_t count : {1, 3, 17, 40, 133, 600}) {
    calls.push_back({"gqa", {{"batch", count}, {"slots", 1 << 17}}});
    calls.push_back({"gqa", {{"tokens", 64 * count}, {"slots", 1 << 17}}});
    calls.push_back({"select_keys", {{"tokens", count}, {"keys", 1 << 17}}});
    for (const char* op : {"top_k", "select_keys"})
      calls.push_back({op, {{"tokens", count}, {"keys", 1 << 22}}});
    calls.push_back({"mask_to_indices", {{"tokens", count}, {"keys", 1 << 20}}});
    calls.push_back({"linear", {{"tokens", std::min<int64_t>(count, ONEPASS_MAX_LINEAR_TOKENS)}}});
    calls.push_back({"linear", {{"tokens", 1024 * count}, {"format_0", ONEPASS_FLOAT8_E4M3}}});
    calls.push_back({"fp8_ffn", {{"tokens", count}, {"width", 4096}}});
    calls.push_back({"fp8_gate_up", {{"tokens", 64 * count}, {"width", 1 << 16}}});
    calls.push_back({"moe", {{"tokens", count}, {"experts", 288}, {"top_k", 8}}});
    calls.push_back({"grouped_ffn", {{"tokens", count}, {"experts", 36}, {"counts", 1}}});
    for (const int64_t experts : {288, 1024})
      calls.push_back({"route", {{"tokens", count}, {"experts", experts}, {"depth", 4096}}});
    for (const char* op : {"delta_mixer", "delta_step"}) calls.push_back({op, {{"heads", count}}});
    calls.push_back({"delta_step", {{"heads", count}, {"gate_weight", 1}}});
    calls.push_back({"hyper_connection", {{"tokens", count}, {"width", 4096}}});
    calls.push_back({"hyper_connection", {{"tokens", 128 * count}, {"width", 8192}}});
    calls.push_back({"route", {{"tokens", 1000 * count}, {"experts", 1024}, {"depth", 4096}}});
    calls.push_back({"linear", {{"tokens", count % 64}, {"depth", 1 << 16}, {"weights", 4}}});
  }
  for (const Gpu& gpu : every_gpu()) {
    stand_in().green_part = gpu;
    for (const auto& [op, form] : calls) {
      SCOPED_TRACE(concat(op, " on ", gpu.multiprocessors, " of ", gpu.block_shared_bytes,
                          " bytes in clusters of ", gpu.largest_cluster));
      NamedCall call(op, form);
      call.needs.stream = green_stream;
      EXPECT_EQ(call.query(), "ok");
      EXPECT_LE(call.needs.counter_bytes, ONEPASS_COUNTER_BYTES);
    }
  }
}

}  // namespace
}  // namespace onepass
